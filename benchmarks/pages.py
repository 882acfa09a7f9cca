"""Benchmarks of the first view of each page on a FluSight season. The goal is to render within two seconds."""

import statistics
import time
from functools import partial

import polars as pl

from benchmarks.measure import Measurement, print_measurement, run_benchmark, track_process_tree
from tests.support.browser_helpers import launch_chromium, open_monitored_page
from tests.support.harness import ServiceTestClient
from tests.support.page_cases import wait_for_analyses

_MODEL = "UMass-flusion"
_VIEW_COUNT = 3


def create_season_hub(api, hubs_directory):
    """Create a public hub whose standing analyses have run for the last two rounds."""
    rows = pl.read_parquet(hubs_directory / "flusight-season/model-output.parquet")
    oracle = pl.read_csv(hubs_directory / "flusight-season/oracle-output.csv", infer_schema=False, null_values="NA")
    latest = pl.col("reference_date") == pl.max("reference_date")
    hub_models = [model for model in rows["model_id"].unique() if model.startswith("FluSight-")]
    settings = {"ensemble": {"model_id": "FluSight-ensemble", "agg_fun": "median"}, "baseline": "FluSight-baseline"}
    hub = api.create_hub(rows.filter(~latest), oracle, public=True, non_members=hub_models, **settings)

    api.request_json("POST", f"{hub}/default-analyses")
    wait_for_analyses(api, hub)
    api.upload_rows(hub, rows.filter(latest))
    wait_for_analyses(api, hub)
    return hub


def benchmark_pages(stack, hubs_directory):
    server = stack.start_server(worker_count=1)
    hub = create_season_hub(ServiceTestClient(server.url), hubs_directory)
    page_path = hub.removeprefix("/v1")
    paths = {
        "hub's page": page_path,
        "hub's page, one horizon": f"{page_path}?horizon=1",
        "hub's page, log scale": f"{page_path}?scale=log",
        **{f"{tab} page": f"{page_path}/{tab}" for tab in ("leaderboard", "membership", "ensemble")},
        "model's page": f"{page_path}/model?model_id={_MODEL}",
        **{f"{name} report": f"{hub}/analyses/{name}/report" for name in ("scores", "importance", "ensemble")},
    }
    with launch_chromium() as browser:
        for name, path in paths.items():
            views = []
            for _ in range(_VIEW_COUNT):
                # A new server and a new browser context, so that nothing is cached.
                server.kill()
                server = stack.start_server()
                ServiceTestClient(server.url).fetch_url(f"{hub}/members")  # returns once a child process has loaded
                with open_monitored_page(browser, server.url) as page:
                    time.sleep(1)  # let the other child process and the new tab finish loading
                    views.append(_time_page_view(page, path))
            tables, first_chart, all_charts = map(statistics.median, zip(*views, strict=True))
            note = f"goal 2 s; tables at {tables * 1000:,.0f} ms, every chart at {all_charts * 1000:,.0f} ms"
            print_measurement("page", f"{name}, to the first chart", Measurement(first_chart, 0, None), note)
            with open_monitored_page(browser, server.url) as page:
                get = partial(page.request.get, server.url + path)
                run_benchmark("page", f"{name}, served again", get, track_process_tree(server))


def _time_page_view(page, path):
    """Return the seconds until a page's tables, its first chart and all its charts are rendered."""
    start = time.perf_counter()
    assert page.goto(path, wait_until="commit").ok
    # wait_for_function polls on every frame, whereas a locator backs off to 0.5 s.
    page.wait_for_function("() => document.querySelector('table')")
    tables = time.perf_counter() - start
    page.wait_for_function("() => document.querySelector('[data-drawn]') || !document.querySelector('.chart')")
    first_chart = time.perf_counter() - start
    page.wait_for_function("() => !document.querySelector('.chart:not([data-drawn])')")
    return tables, first_chart, time.perf_counter() - start
