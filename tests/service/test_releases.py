"""Backward compatibility with databases written by earlier releases."""

import gzip
import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import score
from tests.support.datasets import ROOT
from tests.support.harness import ServiceStack, ServiceTestClient

RELEASES = sorted((ROOT / "tests/releases").glob("0*"))
DELETED_FIELDS = {"oracle_sha256"}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda directory: directory.name)
def restored(request, cluster, tmp_path_factory):
    """A service on the release's database dump, and that release's recorded responses."""
    with ServiceStack(cluster, tmp_path_factory.mktemp("release")) as stack:
        stack.execute_sql(gzip.decompress((request.param / "database.sql.gz").read_bytes()).decode())
        record = json.loads(gzip.decompress((request.param / "answers.json.gz").read_bytes()))
        yield ServiceTestClient(stack.start_server(worker_count=1).url), record, stack


def assert_contains_recorded(actual, expected, path):
    """Assert that `actual` matches `expected` recursively. Later releases may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key in DELETED_FIELDS:
                assert key not in actual, path
            else:
                assert_contains_recorded(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains_recorded(actual_item, expected_item, path)
    else:
        assert actual == (pytest.approx(expected, rel=1e-9, abs=1e-12) if isinstance(expected, float) else expected), (
            path
        )


def sort_by_model(page):
    return {**page, "rows": sorted(page["rows"], key=lambda row: row["model_id"])}


def test_responses_match_the_recorded_release(restored):
    api, record, stack = restored
    assert len(record["answers"]) > 40
    for path, expected in record["answers"].items():
        actual = api.request_json("GET", path)
        if path.endswith("/aggregate"):  # computed on request, so the row order may differ between releases
            actual, expected = sort_by_model(actual), sort_by_model(expected)
        assert_contains_recorded(actual, expected, path)
    assert (
        stack.has_consistent_results()
        and stack.count_rows("dashboard.importance")
        and stack.count_rows("dashboard.scores")
    )


def get_succeeded_jobs(record):
    return [job for job in record["answers"].values() if "timings" in job and job["status"] == "succeeded"]


def test_old_jobs_have_reports(restored):
    api, record, _ = restored
    jobs = get_succeeded_jobs(record)
    assert len(jobs) >= 5 and all(api.get(job["links"]["report"]).status_code == 200 for job in jobs)


def test_tokens_keep_their_scopes(restored):
    api, record, _ = restored
    reader, writer = (api.with_token(record["tokens"][scope]) for scope in ("read", "write"))
    assert reader.get("/v1/hubs/calibration").is_success and writer.put("/v1/hubs/calibration", json={}).is_success
    reader.assert_error_response(403, "PUT", "/v1/hubs/calibration", json={})


def test_queued_job_runs_after_upgrade(restored):
    api, record, _ = restored
    assert api.get_job(record["queued"], wait=60)["status"] == "succeeded"


def test_new_jobs_on_old_revisions_use_the_recorded_data(restored):
    api, record, _ = restored
    hub, responses = "/v1/hubs/toy", record["answers"]
    for revision in range(2, responses[hub]["revision"] + 1):
        pages = (
            responses[f"{hub}/{name}?limit=100000&revision={revision}"] for name in ("model-output", "oracle-output")
        )
        rows, oracle = (pl.DataFrame(page["rows"], infer_schema_length=None) for page in pages)
        for output_type in ("quantile", "pmf"):
            job = api.run_job(hub, {"kind": "scores", "output_type": output_type, "revision": revision})
            expected = score(rows, oracle.drop("as_of"), output_type=output_type)
            assert_frame_equal(api.get_table(job, "scores"), expected)


def test_old_idempotency_key_returns_its_job(restored):
    api, record, stack = restored
    job = next(job for job in get_succeeded_jobs(record) if job["request"]["kind"] == "scores")
    stack.execute_sql(f"UPDATE jobs SET idempotency_key = 'week-1' WHERE id = '{job['id']}'")
    path, key = f"/v1/hubs/{job['hub']}/jobs", {"Idempotency-Key": "week-1"}
    request = {name: job["request"][name] for name in ("kind", "output_type")}
    assert api.request_json("POST", path, json=request, headers=key)["id"] == job["id"]
    api.assert_error_response(422, "POST", path, json={**request, "n_last": 1}, headers=key)
