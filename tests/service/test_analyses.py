"""Standing analyses."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.datasets import IS_FIRST_ROW, LOMO, ORACLE, QUANTILES, replace_values, require_real_hub
from tests.support.harness import ServiceTestClient, encode_csv, wait_until
from tests.support.predevals_cases import MODELS, infer_tasks_json


def wait_until_fresh(api, url):
    return wait_until(lambda: not (info := api.request_json("GET", url))["stale"] and info)


def upload_revision(api, hub, number):
    return api.upload_rows(hub, replace_values(QUANTILES, IS_FIRST_ROW, value=str(-number)), mode="merge")["revision"]


def test_analysis_reruns_on_new_revisions_and_retains_latest_runs(api, hub):
    url = f"{hub}/analyses/weekly"
    first = api.request_json("PUT", url, json={**LOMO, "keep": 2}, params={"wait": 60})
    assert (first["stale"], first["revision"]) == (False, 2)
    assert api.request_json("PUT", url, json={**LOMO, "keep": 2}) == first
    page = api.get(f"{url}/importance", params={"limit": 10})
    for number in (1, 2, 3):
        assert upload_revision(api, hub, number) == wait_until_fresh(api, url)["revision"]
        if number == 1:
            assert api.request_json("GET", page.json()["next"])["job_id"] == first["job_id"]
            assert api.get(page.url, headers={"If-None-Match": page.headers["etag"]}).status_code == 200
    assert [run["revision"] for run in api.request_json("GET", url)["runs"]] == [5, 4]
    assert api.request_json("GET", f"{hub}/jobs")["total"] == 2
    assert api.request_json("GET", page.json()["next"])["job_id"] == first["job_id"]
    api.request_json("DELETE", url)
    api.assert_error_response(404, "GET", f"/v1/jobs/{first['job_id']}")
    assert api.request_json("GET", f"{hub}/jobs")["total"] == 0 and api.request_json("GET", f"{hub}/analyses") == {
        "analyses": []
    }


def test_displaced_runs_are_capped_and_expire(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, analysis_delay_seconds=0).url)
    hub = api.create_hub(QUANTILES, ORACLE)
    url = f"{hub}/analyses/weekly"
    for number in range(1, 24):
        api.request_json("PUT", url, json={**LOMO, "keep": 1, "seed": number}, params={"wait": 60})
    assert stack.count_rows("jobs") == 21
    api.request_json("DELETE", f"/v1/jobs/{api.request_json('GET', url)['job_id']}")
    served = api.request_json("GET", url)["job_id"]
    stack.execute_sql("UPDATE jobs SET displaced_at = displaced_at - interval '61 minutes'")
    wait_until(lambda: stack.count_rows("jobs") == 1)
    assert api.request_json("GET", f"{url}/importance")["job_id"] == served and stack.has_consistent_results()


def test_status_supports_etag_and_long_polling(api, hub):
    url = f"{hub}/analyses/weekly"
    api.request_json("PUT", url, json=LOMO)
    first = api.get(url, params={"wait": 60})
    assert not first.json()["stale"]
    conditional = {"If-None-Match": first.headers["etag"]}
    assert [api.get(url, headers=conditional, params={"wait": wait}).status_code for wait in (0, 0.2)] == [304, 304]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(api.get, url, headers=conditional, params={"wait": 60})
        revision = upload_revision(api, hub, 1)
        updated = future.result()
    assert (updated.json()["revision"], updated.json()["stale"]) == (revision, False)
    assert updated.headers["etag"] != first.headers["etag"]


def test_last_success_is_served_as_stale_after_failed_run(api, hub):
    url = f"{hub}/analyses/weekly"
    succeeded = api.request_json("PUT", url, json={**LOMO, "keep": 1}, params={"wait": 60})
    api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(ORACLE.filter(output_type="pmf")))
    wait_until(lambda: api.request_json("GET", url)["runs"][0]["status"] == "failed")
    response = api.get(f"{url}/importance/aggregate")
    assert [response.json()[name] for name in ("job_id", "revision", "stale")] == [succeeded["job_id"], 2, True]
    assert [response.headers[f"x-hubscore-{name}"] for name in ("job-id", "revision", "stale")] == [
        succeeded["job_id"],
        "2",
        "true",
    ]
    page = api.get(f"{url}/report").text
    assert "The latest run of the analysis weekly failed: " in page and "is from revision 2." in page


def test_changed_request_triggers_new_run(api, hub):
    url = f"{hub}/analyses/weekly"
    api.request_json("PUT", url, json=LOMO, params={"wait": 60})
    api.request_json("PUT", url, json={**LOMO, "kind": "scores", "n_last": 1}, params={"wait": 60})
    assert api.get_frame(f"{url}/scores")["reference_date"].n_unique() == 1
    assert "revision" in api.assert_error_response(422, "PUT", url, json={**LOMO, "revision": 1})
    assert "output_type" in api.assert_error_response(422, "PUT", url, json={"kind": "scores"})


def test_consecutive_uploads_are_debounced_into_few_runs(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    hub = api.create_hub(QUANTILES, ORACLE)
    url = f"{hub}/analyses/weekly"
    api.request_json("PUT", url, json={**LOMO, "keep": 100}, params={"wait": 60})
    for number in range(1, 51):
        upload_revision(api, hub, number)
        assert stack.count_rows("jobs", "status = 'queued'") <= 1
    final = wait_until_fresh(api, url)
    assert final["revision"] == 52 and len(final["runs"]) <= 4
    assert stack.execute_sql("SELECT revision, stale FROM dashboard.analyses") == [(52, False)]


def test_season_replayed_round_by_round_equals_one_job(api):
    hub_directory = require_real_hub("metrocast-season")
    rows, oracle = (
        pl.read_parquet(hub_directory / "model-output.parquet"),
        pl.read_csv(hub_directory / "oracle-output.csv", try_parse_dates=True),
    )
    request = {"kind": "importance", "importance_algorithm": "lasomo", "agg_fun": "median"}
    hub, date = api.create_hub(), pl.col("target_end_date")
    url = f"{hub}/analyses/season"
    api.request_json("PUT", url, json=request, params={"wait": 60})
    assert "no model output" in api.assert_error_response(409, "GET", f"{url}/importance")
    for (round_,), week in rows.sort("reference_date").group_by("reference_date", maintain_order=True):
        api.upload_rows(hub, week)
        # Each week's first report is too low, and is corrected a week later.
        recent = oracle.filter(date.is_between(round_ - timedelta(weeks=1), round_))
        provisional = pl.when(date == round_).then(0.8).otherwise(1) * pl.col("oracle_value")
        api.request_json(
            "POST", f"{hub}/oracle-output", content=encode_csv(recent.with_columns(oracle_value=provisional))
        )
    assert api.request_json("POST", f"{hub}/oracle-output", content=encode_csv(oracle))["changed"] > 0
    wait_until_fresh(api, url)
    single_job = api.run_job(api.create_hub(rows, oracle), request)
    for table in ("importance", "exclusions"):
        assert_frame_equal(api.get_frame(f"{url}/{table}"), api.get_table(single_job, table), check_exact=True)


def test_every_result_route_reports_staleness(api):
    hub = api.create_hub(QUANTILES, ORACLE, tasks=infer_tasks_json(QUANTILES))
    analysis = api.request_json("PUT", f"{hub}/analyses/a", json={"kind": "ensemble"}, params={"wait": 120})
    paths = [path for name, path in analysis["links"].items() if name != "self"]
    responses = {path: api.fetch_url(path) for path in paths}
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": MODELS})  # every later run fails
    for path, fresh in responses.items():
        assert api.get(path, headers={"If-None-Match": fresh.headers["etag"]}).status_code == 200, path
        assert (fresh.headers["x-hubscore-stale"], api.get(path).headers["x-hubscore-stale"]) == ("false", "true")
