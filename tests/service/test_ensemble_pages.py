"""The ensemble page and an ensemble job's report: files, backtest, outliers and agreement."""

import io
import json
from pathlib import Path

import polars as pl
import pytest

from hubscore.engine import synthetic_hub
from tests.support.browser_helpers import download_records, find_table, get_stat, visit_page
from tests.support.harness import encode_parquet, lock_table
from tests.support.page_cases import (
    HARMFUL,
    SEASONS_HUB,
    create_analysed_hub,
    get_faults_hub,
    get_seasons_hub,
)

ROWS, ORACLE = synthetic_hub(models=4, locations=2, rounds=8)
IS_LATEST = pl.col("reference_date") == pl.max("reference_date")


def download_file(page, recipe):
    with page.expect_download() as download:
        page.get_by_role("link", name=f"File of {recipe}").click()
    content = io.BytesIO(Path(download.value.path()).read_bytes())
    return download.value.suggested_filename, pl.read_csv(content, infer_schema=False)


def test_file_is_of_the_round_shown(api, page):
    hub, rounds = get_seasons_hub(api), SEASONS_HUB.rounds
    for query, round_ in (("", rounds[-1]), (f"?to={rounds[-4]}&horizon=1", rounds[-4]), ("?season=2025", rounds[17])):
        text = visit_page(page, f"{hub}/ensemble{query}")
        name, rows = download_file(page, "trained")
        assert name.startswith(round_) and name in text and set(rows["reference_date"]) == {round_}
        assert rows["horizon"].n_unique() == 4
        assert ("not the hub's latest round" in text) == ("This week's ensemble" not in text) == bool(query)


def test_late_submission_reaches_the_file_and_supersedes_the_report(api, page):
    hub = create_analysed_hub(api, ROWS, ORACLE)
    job = api.run_job(f"/v1{hub}", {"kind": "ensemble"})
    assert "This week's ensemble" in visit_page(page, job["links"]["report"])
    before = download_file(page, "equal")[1]
    visit_page(page, f"{hub}/ensemble")
    late = ROWS.filter(IS_LATEST).group_by(pl.exclude("model_id", "value")).agg(pl.max("value") * 2)
    api.upload_rows(f"/v1{hub}", late.with_columns(model_id=pl.lit("late-model")))
    after = download_file(page, "equal")[1]  # from the page as it was loaded before the upload
    assert after["value"].cast(float).sum() > before["value"].cast(float).sum()
    text = visit_page(page, job["links"]["report"])
    assert "This week's ensemble" not in text and "These files are superseded" in text
    assert download_file(page, "equal")[1].equals(before)


def test_stale_analysis_and_omitted_tasks_are_stated_beside_the_file(api, page, shared):
    is_alone = (
        IS_LATEST & (pl.col("location") == "02") & (pl.col("model_id") != pl.col("model_id").filter(IS_LATEST).first())
    )
    hub = create_analysed_hub(api, ROWS.filter(~is_alone), ORACLE)
    visit_page(page, f"{hub}/ensemble")
    assert "4 tasks" in page.inner_text("#latest-file") and set(download_file(page, "equal")[1]["location"]) == {"01"}
    with lock_table(shared):  # keeps the next run from finishing
        api.upload_rows(f"/v1{hub}", ROWS.filter(IS_LATEST))
        visit_page(page, f"{hub}/ensemble")
        assert "The charts below are of revision" in page.inner_text("#latest-file")
        assert "4 tasks" not in page.inner_text("#latest-file")


@pytest.mark.parametrize("path", ["{}/ensemble", "/v1{}/analyses/ensemble/report"])
def test_outliers_are_named_beside_the_file_and_tabulated(api, page, path):
    visit_page(page, path.format(get_faults_hub(api)))
    assert HARMFUL in page.inner_text("section:has(.files)") and HARMFUL in download_records(page, "Outliers")
    assert (
        HARMFUL
        in page.request.get(page.get_by_role("link", name="The table outliers").first.get_attribute("href")).text()
    )


def test_note_on_outliers_links_the_table(api, page):
    assert "the table outliers" in visit_page(page, f"{get_faults_hub(api)}/data")
    assert page.request.get(page.get_by_role("link", name="The table outliers").get_attribute("href")).ok


@pytest.mark.parametrize("path", ["{}/ensemble", "/v1{}/analyses/ensemble/report"])
def test_backtest_states_its_horizons_and_that_it_is_flattered(api, page, path):
    visit_page(page, path.format(get_faults_hub(api)))
    assert "horizons 1, 2;" in page.inner_text("#backtest .scope")
    assert "The backtest is flattered" in page.inner_text("#backtest")
    assert "flattered" in page.get_attribute("#backtest .download", "download")
    visit_page(page, get_faults_hub(api))
    assert "flattered backtest" in get_stat(page, "Latest file")[1]


def test_backtest_of_the_chosen_season_matches_a_job_on_it(api, page):
    hub = get_seasons_hub(api)
    assert "season 2025 · natural scale · flattered" in visit_page(page, f"{hub}/ensemble?season=2025")
    request = {"kind": "ensemble", "recipes": {"equal": "equal"}, "season": "2025", "exclude": {"location": ["04"]}}
    expected = api.get_table(api.run_job(f"/v1{hub}", request), "backtest").row(0, named=True)
    actual = download_records(page, "Recipes in the chosen tasks")["equal"]
    assert (actual["Rounds"], actual["Tasks"]) == (str(expected["n_rounds"]), str(expected["n_tasks"]))
    assert float(actual["WIS over the benchmark's (lower is better): Ratio"]) == pytest.approx(
        expected["ratio"], abs=0.0051
    )


def test_backtest_on_versioned_observations_is_not_flattered(api, page):
    hub = api.create_hub(ROWS, public=True).removeprefix("/v1")
    series = ORACLE.select("target", "location", "target_end_date", observation="oracle_value", as_of="target_end_date")
    api.request_json("PUT", f"/v1{hub}/time-series", content=encode_parquet(series))
    api.request_json("PUT", f"/v1{hub}/analyses/ensemble", json={"kind": "ensemble"}, params={"wait": 120})
    for path in (hub, f"{hub}/ensemble"):
        text = visit_page(page, path)
        assert "acktest" in text and "flattered" not in text


@pytest.mark.parametrize("recipes", [None, {"equal": "equal", "skill": "skill", "top": "top"}])
def test_recipe_has_one_colour_in_all_charts(api, page, recipes):
    hub = api.create_hub(ROWS, ORACLE, public=True)  # no published ensemble, so equal is the benchmark
    visit_page(page, api.run_job(hub, {"kind": "ensemble", "recipes": recipes})["links"]["report"])
    traces = page.locator(".chart").evaluate_all(
        "charts => charts.flatMap(chart => chart.data.map(t => [t.name, t.line?.color ?? t.marker?.color]))"
    )
    colors = pl.DataFrame(traces, ["name", "color"], orient="row").filter(name="top")["color"]
    assert len(colors) == 3 and colors.n_unique() == 1


def test_loss_of_trained_is_stated_beside_its_file(api, page, shared):
    hub = create_analysed_hub(api, ROWS, ORACLE)
    loss = "recipe trained has clearly lost to equal for wk inc hosp"
    statement = "UPDATE jobs SET summary = jsonb_set(summary::jsonb, '{trained_losses}', %s) WHERE id = %s"
    job_id = api.request_json("GET", f"/v1{hub}/analyses/ensemble")["job_id"]
    shared.execute_sql(statement, json.dumps({"wk inc hosp": loss}), job_id)
    for path in (f"{hub}/ensemble", f"/v1/jobs/{job_id}/report"):
        visit_page(page, path)
        entries = page.locator(".files li").all_inner_texts()
        assert [entry.split()[2] for entry in entries if loss[1:] in entry] == ["trained:"]
    visit_page(page, hub)
    assert "clearly lost to equal" in get_stat(page, "Latest file")[1]


def test_agreement_by_round_matches_the_api(api, page):
    hub = get_seasons_hub(api)
    visit_page(page, f"{hub}/ensemble?season=all")
    expected = api.get_frame(f"/v1{hub}/agreement").select(pl.col("round").cast(str), 100 * pl.col("agreement"))
    actual = {round_: float(row["Agreement, %"]) for round_, row in download_records(page, "Rounds").items()}
    assert len(actual) == len(SEASONS_HUB.rounds) and actual == pytest.approx(dict(expected.rows()), abs=0.051)
    visit_page(page, hub)
    assert page.get_by_label("Chart: Agreement by round").locator(".point").count() == 26
    assert get_stat(page, "Agreement")[0] == "100.0%" and find_table(page, "Rounds").count() == 0
