"""What the pages conclude about models, and the reasons that they give where they conclude nothing."""

import polars as pl
import pytest

from tests.support.browser_helpers import download_records, find_table, get_displayed_rows, get_stat, visit_page
from tests.support.datasets import ORACLE, QUANTILES
from tests.support.page_cases import (
    FAULT_ROUNDS,
    HARMFUL,
    OUTSIDER,
    REFUSED,
    SPIKED,
    TWINS,
    UNSCORED,
    get_faults_hub,
    get_seasons_hub,
)

# The spike is in location 02, and would dominate every model's importance.
WITHOUT_SPIKE = "location=01&location=03&to=" + FAULT_ROUNDS[-2]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (UNSCORED, "It is a member, but has no scored forecast here. 9 of its forecasts have no observation yet."),
        (OUTSIDER, "It was not a member of the ensemble"),
        ("hub-ensemble", "It is the hub's published ensemble"),
    ],
)
def test_model_without_importance_gets_the_reason(api, page, model, expected):
    visit_page(page, f"{get_faults_hub(api)}/model?model_id={model}")
    value, detail = get_stat(page, "Importance")
    assert value == "none" and detail.startswith(expected)


def test_model_cards_give_that_models_verdict(api, page):
    hub = get_faults_hub(api)
    visit_page(page, f"{hub}/model?model_id={HARMFUL}&{WITHOUT_SPIKE}")
    assert get_stat(page, "Importance (LOMO)")[1].endswith("It hurts the ensemble.")
    visit_page(page, f"{hub}/model?model_id={OUTSIDER}&{WITHOUT_SPIKE}")
    assert get_stat(page, "Gain if added")[1].endswith("It would help the ensemble.")
    visit_page(page, f"{hub}/model?model_id={HARMFUL}&location=01&to={FAULT_ROUNDS[3]}")
    assert get_stat(page, "Importance (LOMO)")[1].endswith("No verdict: an interval needs 6 scored rounds.")


@pytest.mark.parametrize(
    "path", ["{}", "{}/leaderboard", "{}/membership", "{}/model?model_id=" + SPIKED, "/v1{}/analyses/importance/report"]
)
def test_effect_of_one_task_gets_no_verdict_and_names_the_task(api, page, path):
    text = visit_page(page, path.format(get_faults_hub(api)))
    assert f"of its effect: reference date {FAULT_ROUNDS[3]}, horizon 1, location 02" in text
    rows = page.locator("tbody tr", has_text=SPIKED)
    assert rows.locator("td.good, td.bad").filter(has_text="-").count() == 0
    assert "It hurts the ensemble" not in text and "clearly hurt the ensemble: " + SPIKED not in text


def test_membership_agrees_with_the_api(api, page):
    hub = get_seasons_hub(api)
    text = visit_page(page, f"{hub}/membership")
    base, options = f"/v1{hub}/analyses/importance", {"season": "latest", "evaluation": "true", "interval": 0.95}
    for title, table, measure in (
        ("Additions", "additions", "Gain if added"),
        ("Drops", "importance", "Loss if dropped"),
    ):
        records, expected = download_records(page, title), api.get_frame(f"{base}/{table}/aggregate", **options)
        assert sorted(records) == sorted(expected["model_id"])
        for row in expected.iter_rows(named=True):
            record = records[row["model_id"]]
            values = [row[f"relative_importance{end}"] for end in ("", "_lower", "_upper")]
            actual = [float(record[f"{measure} (%): {name}"]) / 100 for name in ("Value", "95% low", "95% high")]
            assert actual == pytest.approx(values, abs=5.1e-5)
            assert record["Evidence"].startswith("unclear") == (values[1] <= 0 <= values[2])
    assert get_displayed_rows(find_table(page, "Most alike pairs"))[0][:2] == ["aspen-arima", "hazel-ets"]
    names = [
        name.partition(" ")[0] for name in page.get_by_label("Map of the members").locator(".ytick").all_text_contents()
    ]
    assert abs(names.index("aspen-arima") - names.index("hazel-ets")) == 1 and "with an interval" in text


def test_membership_recommends_only_what_intervals_support(api, page):
    hub = get_faults_hub(api)
    visit_page(page, f"{hub}?{WITHOUT_SPIKE}")
    assert (get_stat(page, "Whom to add")[0], get_stat(page, "Whom to drop")[0]) == (OUTSIDER, HARMFUL)
    text = visit_page(page, f"{hub}/membership?location=01&to={FAULT_ROUNDS[2]}")
    assert get_stat(page, "Whom to add")[0] == get_stat(page, "Whom to drop")[0] == "Too early to say"
    assert "There is no verdict yet" in text and page.locator("td.good, td.bad").count() == 0
    assert "all horizons and locations of the chosen rounds" in text and TWINS[1] in text


def test_membership_names_the_missing_option(api, page):
    hub = api.create_hub(QUANTILES, ORACLE, public=True)
    api.request_json(
        "PUT", f"{hub}/analyses/own", json={"kind": "importance", "importance_algorithm": "lasomo"}, params={"wait": 60}
    )
    text = visit_page(page, f"{hub.removeprefix('/v1')}/membership")
    assert "Set its option additions to true" in text and "Set its option pairs to true" in text
    assert "It is not the effect of dropping" in text and "Loss if dropped" not in text


def test_refused_file_is_not_a_missing_submission(api, page):
    hub = get_faults_hub(api)
    text = visit_page(page, f"{hub}/data")
    assert f"with a file that was refused: {REFUSED}" in text and "have not submitted" not in text
    assert download_records(page, "Submissions")[REFUSED][f"In the round {FAULT_ROUNDS[-1]}"] == "file refused"
    visit_page(page, hub)
    assert get_stat(page, f"Round {FAULT_ROUNDS[-1]}")[1] == f"Refused: {REFUSED}."


def test_subset_report_separates_its_verdict_from_the_filters(api, page):
    hub = get_faults_hub(api)
    job = api.run_job(f"/v1{hub}", {"kind": "subset", "min_n": 1, "available_in": "latest"})
    texts = []
    for query in ("", "?horizon=2"):
        visit_page(page, job["links"]["report"] + query)
        texts.append(page.inner_text("#size-and-members"))
    assert texts[0] == texts[1] and "all tasks of the job, whatever is chosen above" in texts[1]
    assert page.locator("main > .scope").count() == 0 and "horizon 2;" in page.inner_text(
        "#the-ensemble-and-what-happened"
    )
    reasons = pl.Series([row["Left out because it"] for row in download_records(page, "Members").values()])
    assert "did not submit in the required round" in reasons and not reasons.str.contains("_").any()
