"""Jobs over HTTP return the engine's tables; invalid jobs are rejected or fail with an error message."""

import json
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES, REFERENCE_DIRECTORY, ROWS, read_csv_as_text, replace_values
from tests.support.harness import encode_csv, wait_until

DRAWS = pl.read_parquet(REFERENCE_DIRECTORY / "draws-gaps/model-output.parquet")
DRAWS_ORACLE = read_csv_as_text(REFERENCE_DIRECTORY / "draws-gaps/oracle-output.csv")
LIKELIHOODS = json.loads((REFERENCE_DIRECTORY / "draws-gaps/likelihoods.json").read_text())
CALIBRATION = {
    "kind": "subset",
    "likelihoods": LIKELIHOODS,
    "seeds": {"set-0001": 2**62 + 1},
    "min_n": 3,
    "observation_targets": {"cases": "cases observed", "deaths": "deaths observed"},
}


@pytest.mark.parametrize(
    "job",
    [
        {**LOMO, "filter": {"horizon": [1]}, "n_last": 1},
        {"kind": "importance", "output_type": "sample", "importance_algorithm": "lasomo", "method": "sampled"},
        {"kind": "importance", "output_type": "cdf", "exclude": {"model_id": ["elm-renewal"], "location": ["02"]}},
        {"kind": "scores", "output_type": "pmf"},
        {"kind": "subset", "output_type": "mean", "min_n": 1, "search": "greedy"},
    ],
    ids=lambda job: f"{job['kind']}-{job['output_type']}",
)
def test_stored_tables_match_engine(api, toy, job):
    api.assert_matches_engine(api.run_job(toy, job), job, ROWS, ORACLE)


def test_calibration_tables_and_draws(api):
    hub = api.create_hub(DRAWS, DRAWS_ORACLE)
    job = api.run_job(hub, CALIBRATION)
    api.assert_matches_engine(job, CALIBRATION, DRAWS, DRAWS_ORACLE)
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": job["summary"]["optimal_model_ids"]})
    expected = DRAWS.filter(pl.col("model_id").is_in(job["summary"]["optimal_model_ids"])).cast({"output_type_id": str})
    assert_frame_equal(api.get_table(job, "draws"), expected, check_row_order=False, check_column_order=False)


@pytest.mark.parametrize(
    ("rows", "oracle", "request_"),
    [(DRAWS, DRAWS_ORACLE, CALIBRATION), (*synthetic_hub(locations=2, rounds=5), {"kind": "subset"})],
    ids=["draws", "hub models"],
)
def test_ensemble_can_be_posted_back(api, rows, oracle, request_):
    hub = api.create_hub(rows, oracle)
    job = api.run_job(hub, request_)
    download = api.get(job["links"]["ensemble"], params={"format": "csv"}).content
    assert api.request_json("POST", f"{hub}/model-output", content=download)["warnings"] == []
    stored = api.get_frame(f"{hub}/model-output", model_id="hubscore-ensemble")
    assert_frame_equal(stored, api.get_table(job, "ensemble"), check_row_order=False, check_exact=True)


def test_job_is_accepted_then_echoes_its_resolved_options(api):
    hub = api.create_hub(QUANTILES, ORACLE)
    response = api.post(f"{hub}/jobs", content='{"kind": "subset"}')
    assert response.status_code == 202 and response.headers["location"] == response.json()["links"]["self"]
    job = api.get_job(response.json(), wait=60)
    assert (job["status"], job["progress"], job["revision"], job["error"]) == ("succeeded", 1, 2, None)
    assert job["request"] == response.json()["request"]
    assert {"output_type": "quantile", "min_n": 4, "objective": "wis", "revision": 2}.items() <= job["request"].items()
    assert api.run_job(hub, job["request"])["summary"] == job["summary"]
    page = api.request_json("GET", f"{hub}/jobs", params={"limit": 1})
    assert page["total"] == 2 and api.request_json("GET", page["next"])["jobs"] == [job]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({}, "kind"),
        ({"kind": "importance"}, "output_type is needed"),
        ({**LOMO, "agg_func": "mean"}, "agg_func: unknown option"),
        ({**LOMO, "filter": {"state": ["02"]}}, "unknown column 'state'"),
        ({**LOMO, "filter": {"model_id": ["oak"]}}, "unknown model 'oak'"),
        ({**LOMO, "exclude": {"horizon": {"min": "x"}}}, "'x' is not an integer"),
        ({**LOMO, "revision": 99}, "revision 99 does not exist"),
        ({"kind": "importance", "output_type": "median", "ensemble_fun": "linear_pool"}, "linear_pool"),
        ({"kind": "scores", "output_type": "mean", "metrics": ["wis"]}, "wis does not fit"),
        ({"kind": "subset", "output_type": "sample", "likelihoods": {"alder-arima": 1}}, "birch-seir"),
        ({"kind": "subset", "output_type": "sample", "likelihoods": {"alder-arima": "high"}}, "alder-arima"),
        ({"kind": "subset", "output_type": "mean", "objective": "wis"}, "objective"),
    ],
)
def test_invalid_job_is_rejected_and_not_stored(api, toy, job, expected):
    before = api.request_json("GET", f"{toy}/jobs")["total"]
    assert expected in api.assert_error_response(422, "POST", f"{toy}/jobs", content=json.dumps(job))
    assert api.request_json("GET", f"{toy}/jobs")["total"] == before


def test_rejection_depends_on_forecasts_not_inventory(api):
    rows, oracle = synthetic_hub(models=60, locations=10, rounds=1)
    hub = api.create_hub(rows.filter((pl.col("location") == "01") | (pl.col("model_id") < "b")), oracle)
    exact = {"kind": "importance", "importance_algorithm": "lasomo", "method": "exact"}
    assert "exact reaches 32 models" in api.assert_error_response(422, "POST", f"{hub}/jobs", json=exact)
    assert api.run_job(hub, {**exact, "filter": {"location": ["02"]}})["summary"]["routes"][0]["exact"]


def test_failed_job_reports_error_and_leaves_no_rows(api, shared):
    job = api.run_job(api.create_hub(ROWS), LOMO, "failed")
    assert "no oracle output" in job["error"] and job["summary"] is None
    assert "no oracle output" in api.assert_error_response(409, "GET", job["links"]["importance"])
    assert shared.count_rows("result_tables", "job_id = %s", job["id"]) == 0
    assert "no model output" in api.run_job(api.create_hub(), LOMO, "failed")["error"]
    negative = api.create_hub(replace_values(QUANTILES, pl.col("output_type_id") == "0.025", value="-1"), ORACLE)
    assert "negative" in api.run_job(negative, {**LOMO, "agg_fun": "geometric_mean"}, "failed")["error"]


def test_non_members_are_excluded_unless_named(api):
    hub = api.create_hub(ROWS, ORACLE, non_members=["elm-renewal"])
    assert "elm-renewal" not in api.run_job(hub, LOMO)["summary"]["models"]
    assert "elm-renewal" in api.run_job(hub, {**LOMO, "kind": "scores"})["summary"]["models"]
    named = api.run_job(
        hub, {**LOMO, "filter": {"model_id": ["elm-renewal", "alder-arima"]}, "exclude": {"model_id": ["x"]}}
    )
    assert named["summary"]["models"] == ["alder-arima", "elm-renewal"] and "'x'" in named["summary"]["warnings"][0]


def test_idempotency_key(api, hub):
    def post_job(_):
        return api.request_json(
            "POST", f"{hub}/jobs", json={**LOMO, "as_of": "2030-01-01"}, headers={"Idempotency-Key": "week-1"}
        )["id"]

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(post_job, range(6)))) == 1
    other = {**LOMO, "agg_fun": "median"}
    assert "different" in api.assert_error_response(
        422, "POST", f"{hub}/jobs", json=other, headers={"Idempotency-Key": "week-1"}
    )


def test_progress_increases_and_cancellation_frees_worker(api, shared, toy):
    hub = api.create_hub(*synthetic_hub(models=26, locations=50, rounds=20))
    long_request = {"kind": "importance", "importance_algorithm": "lasomo", "method": "exact"}
    running, queued = api.submit_job(hub, long_request), api.submit_job(hub, long_request)
    first = wait_until(lambda: api.get_job(running)["progress"])
    wait_until(lambda: api.get_job(running)["progress"] > first)
    for job in (queued, running, running):
        assert api.request_json("POST", f"{job['links']['self']}/cancel")["status"] == "cancelled"
    finished = api.run_job(toy, LOMO)
    assert api.get_job(queued)["attempts"] == 0
    # The rows that its completed parts stored are deleted.
    wait_until(lambda: shared.count_rows("result_tables", "job_id = %s", running["id"]) == 0)
    api.assert_error_response(409, "POST", f"{finished['links']['self']}/cancel")


def test_deleting_a_job_deletes_its_rows(api, shared, toy):
    job = api.run_job(toy, LOMO)
    ((table_id,),) = shared.execute_sql(
        "SELECT id FROM result_tables WHERE job_id = %s AND name = 'importance'", job["id"]
    )
    assert shared.count_rows("result_rows", "table_id = %s", table_id) == job["summary"]["n_tasks"] == 12
    api.request_json("DELETE", job["links"]["self"])
    api.assert_error_response(404, "GET", job["links"]["importance"])
    assert shared.count_rows("result_rows", "table_id = %s", table_id) == 0


def test_special_characters_round_trip_through_storage(api):
    special_text = "a \"b\", \\N; 'c' é 北 %s {x}"
    rows, oracle = (
        replace_values(frame, pl.col("location") == "02", location=special_text) for frame in (QUANTILES, ORACLE)
    )
    rows = replace_values(rows, pl.col("model_id") == "alder-arima", model_id=special_text)
    hub = api.create_hub(oracle=oracle)
    api.request_json("POST", f"{hub}/model-output", content=encode_csv(rows))
    api.assert_matches_engine(api.run_job(hub, LOMO), LOMO, rows, oracle)
