"""Reports in a real browser, and on edge-case data."""

import numpy as np
import polars as pl
import pytest

from hubscore.app.pages.urls import TABS
from hubscore.engine import frames_from_arrays, synthetic_hub
from tests.support.browser_helpers import download_table, find_table, sign_in, visit_page
from tests.support.datasets import LOMO, ORACLE, QUANTILES, ROWS, replace_values

SCRIPT, FORMULA, LINK = "<script>x</script>", r"$\bad{$ 北 %{x}", '=<a href="//x">a</a>'
KINDS = {
    "importance": ["Leaderboard", "leave one model out (LOMO)", "score ratio", "by round", "by horizon", "by location"],
    "subset": ["Score against size", "lower is better", "Weights", "what happened"],
    "scores": ["Leaderboard", "Mean scores", "Skill by location", "weighted interval score"],
    "ensemble": ["This week's ensemble", "Weights", "Backtest"],
}


@pytest.fixture(scope="module")
def markup_hub(api):
    rows = replace_values(QUANTILES, pl.col("model_id") == "alder-arima", model_id=SCRIPT)
    rows = replace_values(rows, pl.col("model_id") == "cedar-gbm", model_id=FORMULA)
    second = pl.lit(f"{SCRIPT} deaths").alias("target")
    oracle = ORACLE.filter(pl.col("target_end_date") != "2025-01-25")
    frames = (pl.concat([frame, frame.with_columns(second)]) for frame in (rows, oracle.filter(output_type="quantile")))
    hub = api.create_hub(*frames, labels={"location": {"02": LINK}})
    for kind in KINDS:
        api.request_json("PUT", f"{hub}/analyses/{kind}", json={"kind": kind}, params={"wait": 60})
    return hub


def assert_names_are_escaped(page):
    assert page.locator("main script, .chart svg a, a[href^='//']").count() == 0
    assert {SCRIPT, FORMULA} <= set(page.locator(".chart .ytick").all_text_contents())


@pytest.mark.parametrize("kind", KINDS)
def test_report_in_chromium(api, page, markup_hub, kind):
    sign_in(page, api.token)
    text = visit_page(page, page.get_attribute(f"a[href='{markup_hub}/analyses/{kind}/report']", "href"), 390)
    assert [title for title in KINDS[kind] if title not in text] == []
    assert kind in ("subset", "ensemble") or "have no observation yet" in text
    assert page.locator("[name=target] option").all_inner_texts() == [f"{SCRIPT} deaths", "wk inc hosp"]
    assert_names_are_escaped(page)
    for link in page.locator("#about li a").evaluate_all("links => links.map(link => link.href)"):
        assert page.request.get(link).ok, link


def test_names_are_escaped_in_hover_labels_legends_and_downloads(api, page, markup_hub):
    sign_in(page, api.token)
    visit_page(page, markup_hub.removeprefix("/v1") + "/leaderboard")
    assert_names_are_escaped(page)
    names = [row[0] for row in download_table(find_table(page, "Leaderboard"))[1]]
    assert SCRIPT in names and FORMULA in names
    hovered = []
    for dot in page.get_by_label("Chart: Skill").locator(".point").all():
        dot.hover(force=True)
        page.locator(".hovertext", has_not_text=hovered[-1] if hovered else None).wait_for()
        hovered.append(page.locator(".hovertext tspan").first.text_content())
    assert {SCRIPT, FORMULA} <= set(hovered)
    for name in (SCRIPT, FORMULA):
        visit_page(page, markup_hub.removeprefix("/v1") + "/leaderboard")
        visit_page(page, page.get_by_role("link", name=name).first.get_attribute("href"))
        assert page.inner_text("h1") == name and name in page.locator(".legendtext").all_text_contents()
        assert LINK in page.locator(".ytick").all_text_contents() and page.locator(".chart svg a").count() == 0
    assert f"'{LINK}" in [row[0] for row in download_table(find_table(page, "By location"))[1]]


def test_api_docs_load_nothing_from_other_hosts(page):
    page.goto("/docs")
    page.get_by_text("Post Job", exact=True).click()
    page.get_by_text("Request body").wait_for()
    assert page.locator(".errors-wrapper").count() == 0


def make_calibration_case():
    rng = np.random.default_rng(0)
    frames = frames_from_arrays(
        {"cases": rng.poisson(20, (2, 6, 90, 3)) * 1.0}, {"cases": rng.poisson(20, (2, 6)) * 1.0}
    )
    return frames, {
        "kind": "subset",
        "likelihoods": {model: -i for i, model in enumerate(frames[0]["model_id"].unique())},
    }


def make_single_column_hub(column):
    """Return model output and oracle output whose only task column is `column`."""
    where = {"reference_date": "2025-01-04", "horizon": "1"} | ({} if column == "location" else {"location": "02"})
    rows = QUANTILES.filter(**where)
    oracle = ORACLE.filter(target_end_date="2025-01-11", output_type="quantile").join(rows, on="location", how="semi")
    return rows.select("model_id", column, "output_type", "output_type_id", "value"), oracle.select(
        column, "oracle_value"
    )


DEGENERATE_PMF = replace_values(
    ROWS.filter(output_type="pmf").with_columns(value=pl.lit("0")), pl.col("output_type_id") == "low", value="1"
)
ALL_ZERO = (QUANTILES.with_columns(value=pl.lit("0")), ORACLE.filter(output_type="mean").with_columns(oracle_value=0))
TYPES, GENERIC_KINDS = ("pmf", "cdf", "median", "sample"), ("scores", "importance", "ensemble")
SAMPLES, JOINT = ROWS.filter(output_type="sample"), {"compound_taskid_set": ["reference_date", "target", "location"]}
NAMED_ROUNDS = QUANTILES.with_columns(round_id="week " + pl.col("reference_date").str.tail(2)).drop("reference_date")
EDGE_CASES = {
    "calibration": make_calibration_case(),
    "many models": (synthetic_hub(models=100, locations=1, rounds=2), LOMO),
    "infinite scores": ((DEGENERATE_PMF, ORACLE), {"kind": "scores"}),
    **{f"joint {kind}": ((SAMPLES, ORACLE), {"kind": kind, **JOINT}) for kind in ("scores", "importance")},
    **{f"named rounds {kind}": ((NAMED_ROUNDS, ORACLE), {"kind": kind}) for kind in KINDS},
    "no loss": ((QUANTILES, ORACLE), {"kind": "scores", "metrics": ["bias"]}),
    "point ensemble": ((ROWS, ORACLE), {"kind": "subset", "output_type": "mean", "holdout_from": "2025-01-18"}),
    **{
        f"{kind} {name}": ((ROWS.filter(output_type=name), ORACLE), {"kind": kind})
        for name in TYPES
        for kind in GENERIC_KINDS
    },
    **{f"all zero {kind}": (ALL_ZERO, {"kind": kind}) for kind in KINDS},
    **{
        f"only {c} {kind}": (make_single_column_hub(c), {"kind": kind})
        for c in ("location", "target")
        for kind in KINDS
    },
}
NO_CHART_CASES = ("no loss", "all zero importance", "all zero scores")


@pytest.mark.parametrize("name", EDGE_CASES)
def test_pages_render_edge_case_data(api, name):
    frames, request = EDGE_CASES[name]
    hub = api.create_hub(*frames)
    analysis = api.request_json("PUT", f"{hub}/analyses/odd", json=request, params={"wait": 120})
    text = api.fetch_url(analysis["links"]["report"]).text
    assert "What was excluded" in text and "<table>" in text and ("data-figure" in text) != (name in NO_CHART_CASES)
    for tab, title in TABS.items():
        assert f'aria-current="page">{title}' in api.fetch_url(f"{hub.removeprefix('/v1')}/{tab}".rstrip("/")).text
    model = api.request_json("GET", hub)["models"][0]
    assert "data-figure" in api.fetch_url(f"{hub.removeprefix('/v1')}/model", model_id=model).text


def test_computed_page_equals_cached_page(api, toy):
    path, headers = api.run_job(toy, LOMO)["links"]["report"], {"Accept": "text/html"}
    computed, cached = api.get(path, headers=headers), api.get(path, headers=headers)
    assert computed.text == cached.text and computed.text.count("plotly.min.js") == 1
    revalidated = api.get(path, headers=headers | {"If-None-Match": computed.headers["etag"]})
    assert (revalidated.status_code, revalidated.content) == (304, b"")
    assert revalidated.headers["cache-control"] == computed.headers["cache-control"] == "private, no-store"


def test_error_while_reading_results_sets_the_page_status(api, shared, hub):
    job = api.run_job(hub, LOMO)
    shared.execute_sql("DELETE FROM result_tables WHERE job_id = %s", job["id"])
    response = api.get(job["links"]["report"], headers={"Accept": "text/html"})
    api.request_json("DELETE", job["links"]["self"])  # other tests follow every link of the shared index page
    assert response.status_code == 404 and "Page not found" in response.text
