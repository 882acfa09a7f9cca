"""Hub and model pages in a real browser: the demo, a real hub, and hubs with few and many models."""

from datetime import date

import polars as pl
import pytest

from hubscore.engine import synthetic_hub
from hubscore.engine.library.synthetic import build_demo_hub
from tests.support.browser_helpers import (
    VIEWPORT_WIDTHS,
    download_records,
    download_table,
    find_table,
    get_displayed_rows,
    get_stat,
    open_monitored_page,
    visit_page,
    wait_for_charts,
)
from tests.support.datasets import LOMO, ORACLE, QUANTILES, require_real_hub
from tests.support.harness import ServiceStack, ServiceTestClient, encode_parquet
from tests.support.page_cases import create_analysed_hub, wait_for_analyses

ROUNDS = build_demo_hub(date.today()).rounds
SKILL = "Relative WIS (lower is better)"
IMPORTANCE = "Importance (%, higher is better)"


@pytest.fixture(scope="module")
def demo(cluster, tmp_path_factory):
    with ServiceStack(cluster, tmp_path_factory.mktemp("demo")) as stack:
        process = stack.start_process("demo", "--port", "0")
        process.wait_for_output("Ctrl-C stops")
        yield ServiceTestClient(process.url, None)


@pytest.fixture
def demo_page(browser, demo):
    with open_monitored_page(browser, demo.url) as page:
        yield page


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_demo_pages_have_all_sections(demo_page, width):
    phrases = {
        "Overview": [f"25 rounds, {ROUNDS[18]} to {ROUNDS[-2]}", "Best model", "Whom to add", "Agreement by round"],
        "Leaderboard": [f"since the round {ROUNDS[-2]}", "weighted interval score", "Importance is by LASOMO"],
        "Membership": ["Gain if added", "Loss if dropped", "Map of the members", "aspen-arima and hazel-ets"],
        "Ensemble": ["This week's ensemble", "benchmark demohub-ensemble", "Latest file"],
        "Data": ["models submitted", "have no observation yet", "Leave all subsets of models out"],
    }
    visit_page(demo_page, "/hubs/demo?utm_source=newsletter&anything=else", width)
    for tab, expected in phrases.items():
        text = visit_page(demo_page, demo_page.locator(".tabs").get_by_text(tab).get_attribute("href"), width)
        assert [phrase for phrase in expected if phrase not in text] == []
        assert demo_page.inner_text(".tabs [aria-current]") == tab
    text = visit_page(demo_page, demo_page.get_by_role("link", name="beech-seir").first.get_attribute("href"), width)
    expected = [
        "Team Beech",
        "Its importance was above zero in",
        "Ashford",
        "Calibration",
        "Forecasts and what happened",
    ]
    assert [phrase for phrase in expected if phrase not in text] == []


def test_demo_dates_follow_today(demo_page):
    visit_page(demo_page, "/hubs/demo")
    assert 0 <= (date.today() - date.fromisoformat(get_stat(demo_page, "Observed up to")[0])).days <= 7
    saturday, friday, next_saturday = (build_demo_hub(date(2030, 1, day)) for day in (5, 11, 12))
    assert (saturday.rounds[-1], friday.rounds[-1], next_saturday.rounds[-1]) == (
        "2030-01-05",
        "2030-01-05",
        "2030-01-12",
    )
    assert saturday.model_output["value"].equals(next_saturday.model_output["value"])


def test_importance_is_defined_by_the_algorithm_shown(demo_page):
    visit_page(demo_page, "/hubs/demo/leaderboard")
    assert "averaged over all such ensembles" in demo_page.inner_text("#terms")
    assert "scores without a model" not in demo_page.inner_text("#terms")
    assert "Importance (LASOMO)" in visit_page(demo_page, "/hubs/demo/model?model_id=beech-seir")
    assert "averaged over all such ensembles" in visit_page(demo_page, "/v1/hubs/demo/analyses/importance/report")
    visit_page(demo_page, "/hubs/demo/membership")
    assert "scores without a model" in demo_page.inner_text("#terms")


@pytest.mark.parametrize("query", [{}, {"horizon": 2, "location": "03"}])
def test_leaderboard_agrees_with_the_api(demo_page, demo, query):
    visit_page(demo_page, "/hubs/demo/leaderboard?" + "&".join(f"{name}={value}" for name, value in query.items()))
    board, base = download_records(demo_page, "Leaderboard"), "/v1/hubs/demo/analyses"
    query = {**query, "season": "latest"}
    options = {"relative": "wis", "baseline": "demohub-baseline", "interval": 0.95, **query}
    skill = demo.get_frame(f"{base}/scores/scores/aggregate", **options)
    previous_job = demo.get_frame(f"{base}/scores/history", round=ROUNDS[-2])["job_id"][0]
    previous_skill = dict(
        demo.get_frame(f"/v1/jobs/{previous_job}/scores/aggregate", **options)["model_id", "wis_relative_skill"].rows()
    )
    assert list(board) == skill["model_id"].to_list()
    for row in skill.iter_rows(named=True):
        expected = {
            "Rank": row["rank"],
            f"{SKILL}: Skill": row["wis_relative_skill"],
            f"{SKILL}: 95% high": row["wis_relative_skill_upper"],
            f"{SKILL}: Over baseline": row["wis_scaled_relative_skill"],
            f"{SKILL}: Change": row["wis_relative_skill"] - previous_skill[row["model_id"]],
            "Coverage (%): 95%": round(100 * row["interval_coverage_95"]),
        }
        assert {name: float(board[row["model_id"]][name]) for name in expected} == pytest.approx(expected, abs=0.0051)
    for row in demo.get_frame(f"{base}/importance/importance/aggregate", interval=0.95, **query).iter_rows(named=True):
        actual = [float(board[row["model_id"]][f"{IMPORTANCE}: {name}"]) / 100 for name in ("Value", "95% low")]
        assert actual == pytest.approx([row["relative_importance"], row["relative_importance_lower"]], abs=5.1e-5)


@pytest.mark.parametrize("path", ["/hubs/demo/membership", "/hubs/demo/model?model_id=oak-seir"])
def test_every_table_sorts_and_downloads_as_shown(demo_page, path):
    visit_page(demo_page, path)
    figures = demo_page.locator("figure.table").all()
    assert len(figures) >= 3
    for figure in figures:
        column = figure.locator("thead tr:last-child th").evaluate_all(
            "all => all.findLastIndex(h => h.matches('.number'))"
        )
        for descending in (False, True):
            figure.locator("thead button").nth(column).press("Enter")
            values = [float(row[column]) for row in get_displayed_rows(figure) if row[column]]
            assert values == sorted(values, reverse=descending)
        assert download_table(figure)[1] == get_displayed_rows(figure)


def test_keyboard_selection_updates_the_url(demo_page):
    visit_page(demo_page, "/hubs/demo")
    keys = ["Tab", "Enter", *["Tab"] * 8, "ArrowDown", "ArrowDown", "Tab"]  # skip to the rounds, and choose the second
    keys += ["Tab", "Enter", "Tab", "Tab", "Space", "Escape"]  # the second horizon
    keys += ["Tab", "Enter", "Tab", "Space", "Escape", "Tab"]  # the first location
    for key in keys:
        demo_page.keyboard.press(key)
    with demo_page.expect_navigation():
        demo_page.keyboard.press("Enter")
    assert demo_page.url.endswith(f"/hubs/demo?scale=natural&from={ROUNDS[19]}&horizon=2&location=01")
    assert f"{ROUNDS[19]} to {ROUNDS[-3]}; horizon 2; Ashford" in wait_for_charts(demo_page)
    link = demo_page.locator("tbody a").first
    model = link.inner_text()
    with demo_page.expect_navigation():
        link.press("Enter")
    assert "horizon 2; Ashford" in wait_for_charts(demo_page) and demo_page.inner_text("h1") == model


def test_real_hub_after_one_push(api, page):
    hub = api.create_hub(public=True)
    process = api.run_cli("push", require_real_hub("covid"), "--hub", hub.rpartition("/")[2])
    url = api.url + hub.removeprefix("/v1")
    assert url in process.stdout.split(), process.stdout + process.stderr
    wait_for_analyses(api, hub)
    for width in VIEWPORT_WIDTHS:
        assert "Too early to say" in visit_page(page, url, width)
        text = visit_page(page, f"{url}/leaderboard", width)
        assert "a lead here may be chance" in text and "Importance is by LOMO" in text
        assert download_records(page, "Leaderboard")["CovidHub-ensemble"]["Role"] == "ensemble"
        assert "Calibration" in visit_page(page, f"{url}/model?model_id=CovidHub-ensemble", width)


@pytest.mark.parametrize("count", [2, 60])
def test_few_and_many_models(api, page, count):
    rows, oracle = synthetic_hub(models=count, locations=3, rounds=8)
    page_path = create_analysed_hub(api, rows.with_columns(model_id="LongTeamName_of-" + pl.col("model_id")), oracle)
    for width in VIEWPORT_WIDTHS:
        for tab in ("", "/membership", "/leaderboard"):
            visit_page(page, page_path + tab, width)
        board = find_table(page, "Leaderboard").locator(".scroll")
        assert len(get_displayed_rows(board)) == count
        assert width < 1280 or board.evaluate("frame => frame.scrollWidth == frame.clientWidth")
        board.evaluate("frame => frame.scrollTo(9999, 0)")
        assert 0 <= board.locator("tbody th").first.bounding_box()["x"] - board.bounding_box()["x"] <= 1
        visit_page(page, board.locator("a").first.get_attribute("href"), width)
        visit_page(page, f"/v1{page_path}/analyses/importance/report", width)


def test_failed_run_refusals_and_missing_members_are_displayed(api, page):
    late = (pl.col("model_id") == "cedar-gbm") & (pl.col("reference_date") == pl.max("reference_date"))
    page_path = create_analysed_hub(api, QUANTILES.filter(~late), ORACLE)
    hub = f"/v1{page_path}"
    refusal = {"path": "model-output/<b>x.csv", "sha256": "0", "causes": ["line 2: not a number"]}
    api.request_json("POST", f"{hub}/pushes", json={"refusals": [refusal]})
    api.request_json(
        "PUT", f"{hub}/analyses/importance", json={**LOMO, "filter": {"horizon": [1]}}, params={"wait": 60}
    )
    api.request_json(
        "PUT", f"{hub}/oracle-output", content=encode_parquet(ORACLE.with_columns(location=pl.col("location") + "x"))
    )
    assert api.request_json("GET", f"{hub}/analyses/importance", params={"wait": 60})["runs"][0]["status"] == "failed"
    for path in (f"{hub}/analyses/importance/report", f"{page_path}/model?model_id=cedar-gbm", page_path):
        text = visit_page(page, path)
        assert "The latest run of the analysis importance failed" in text and "only horizon 1" in text
    assert "Missing: cedar-gbm" in text
    text = visit_page(page, f"{page_path}/data")
    assert "model-output/<b>x.csv" in text and "line 2: not a number" in text


def test_hubs_with_nothing_to_rank_still_have_pages(api, page):
    assert "No forecasts yet" in visit_page(page, api.create_hub(public=True).removeprefix("/v1"))
    page_path = api.create_hub(QUANTILES, public=True).removeprefix("/v1")
    assert "There are no observations" in visit_page(page, page_path)
    for tab in ("leaderboard", "membership", "ensemble"):
        assert "No standing" in visit_page(page, f"{page_path}/{tab}")
    assert "Nothing has been observed" in visit_page(page, f"{page_path}/model?model_id=cedar-gbm")


def test_page_is_revalidated_and_scripts_are_cached(demo):
    first = demo.fetch_url("/hubs/demo")
    assert "script-src 'self';" in first.headers["content-security-policy"]
    assert "unsafe-inline" not in first.headers["content-security-policy"]
    assert demo.get("/hubs/demo", headers={"If-None-Match": first.headers["etag"]}).status_code == 304
    script = demo.fetch_url(first.text.split('id="plotly" src="')[1].partition('"')[0])
    assert "immutable" in script.headers["cache-control"] and script.headers["content-encoding"] == "gzip"
    assert "at most 500" in demo.assert_error_response(422, "GET", "/hubs/demo", params={"location": list(range(501))})
    assert demo.request_json("GET", "/v1/hubs/demo/members", params={"utm_source": "mail"})["rows"]
