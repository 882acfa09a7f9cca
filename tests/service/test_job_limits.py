"""Job cost estimates, rejection of jobs over the limits, and termination on overrun or cancellation."""

import numpy as np
import polars as pl
import pytest

from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ENDLESS_JOB, ServiceTestClient, lock_table, wait_until

EXACT = {"kind": "importance", "importance_algorithm": "lasomo", "method": "exact"}


def build_median_hub(models, locations, **extra_columns):
    """Build one median forecast per (model, location) index pair, and the matching oracle output."""
    rows = pl.DataFrame(
        {"model_id": [f"m{n}" for n in models], "location": [f"p{n}" for n in locations], **extra_columns}
    )
    rows = rows.with_columns(output_type=pl.lit("median"), output_type_id=pl.lit(None, str), value=pl.row_index() % 7.0)
    return rows, rows.select("location", oracle_value=3.0).unique()


@pytest.fixture
def limited_api(stack):
    limits = {"max_result_rows": 3000, "max_job_bytes": 2**29, "max_job_seconds": 60}
    return ServiceTestClient(stack.start_server(worker_count=1, **limits).url)


def test_exact_task_counts_decide_when_inventory_is_inconclusive(limited_api):
    # These two hubs have identical inventories: 100 models with one forecast each.
    single_task_hub = limited_api.create_hub(*build_median_hub(range(100), [0] * 100))
    paired_hub = limited_api.create_hub(*build_median_hub(range(100), np.arange(100) // 2))
    assert limited_api.run_job(single_task_hub, {"kind": "importance"})["summary"]["n_tasks"] == 1
    assert "about 5,000 rows" in limited_api.assert_error_response(
        422, "POST", f"{paired_hub}/jobs", json={"kind": "importance"}
    )

    sparse_hub = limited_api.create_hub(*build_median_hub(range(60), np.arange(60) // 3))
    assert "exact reaches" in limited_api.assert_error_response(422, "POST", f"{single_task_hub}/jobs", json=EXACT)
    assert limited_api.run_job(sparse_hub, EXACT)["summary"]["routes"][0]["max_models"] == 3

    long_hub = limited_api.create_hub(*synthetic_hub(models=8, locations=10, rounds=40))
    request = {"kind": "importance", "filter": {"horizon": [1, 2]}, "n_last": 2}
    assert "n_last" in limited_api.assert_error_response(
        422, "POST", f"{long_hub}/jobs", json={**request, "n_last": None}
    )
    assert (
        limited_api.get_table(limited_api.run_job(long_hub, {**request, "n_last": 5}), "importance")[
            "reference_date"
        ].n_unique()
        <= 5
    )


def test_ragged_samples_and_slow_options_are_rejected_with_hint(limited_api):
    counts = [50_000] + [1] * 400
    rows, oracle = build_median_hub(np.repeat(range(401), counts), [0] * sum(counts))
    draws = rows.with_columns(output_type=pl.lit("sample"), output_type_id=pl.row_index().cast(str))
    assert "MiB of memory" in limited_api.assert_error_response(
        422, "POST", f"{limited_api.create_hub(draws, oracle)}/jobs", json={"kind": "importance"}
    )

    hub = limited_api.create_hub(*synthetic_hub(models=12, locations=4, rounds=6))
    for method, path in (("POST", "jobs"), ("PUT", "analyses/slow")):
        message = limited_api.assert_error_response(422, method, f"{hub}/{path}", json=ENDLESS_JOB)
        assert "over the limit of 60" in message and "n_subsets" in message
    assert limited_api.request_json("GET", f"{hub}/jobs")["total"] == 0
    job = limited_api.submit_job(hub, LOMO)
    assert 0 < job["estimated_seconds"] <= job["most_seconds"] < 60 and job["n_parts"] == 1


@pytest.mark.parametrize(
    ("limit", "expected"),
    [({"max_job_seconds": 0.5}, "stopped after 0.5 seconds"), ({"max_job_bytes": 2**20}, "1 MiB")],
)
def test_job_exceeding_limit_is_terminated(stack, limit, expected):
    api = ServiceTestClient(stack.start_server().url)
    stack.start_process("worker", **limit)
    job = api.run_job(api.create_hub(*synthetic_hub(models=12, locations=2, rounds=4)), ENDLESS_JOB, "failed")
    assert expected in job["error"] and "narrow it" in job["error"] and job["attempts"] == 1


@pytest.mark.parametrize("table", ["submissions", "result_rows", None], ids=["reading", "storing", "computing"])
def test_cancelling_stops_the_work_in_every_stage(stack, table):
    api = ServiceTestClient(stack.start_server().url)
    hub = api.create_hub(*synthetic_hub(models=12, locations=2, rounds=4))
    job = api.submit_job(hub, LOMO if table else ENDLESS_JOB)
    with lock_table(stack, table or "result_rows"):
        worker = stack.start_process("worker")
        wait_until(
            lambda: stack.count_rows("pg_locks", "NOT granted") if table else worker.get_log_events("part started")
        )
        assert api.request_json("POST", f"{job['links']['self']}/cancel")["status"] == "cancelled"
        worker.wait_for_output("part abandoned")
        wait_until(lambda: not stack.count_rows("pg_locks", "NOT granted"))
    wait_until(lambda: not stack.count_rows("parts") and not stack.count_rows("result_tables"))
    api.run_job(hub, LOMO)


def test_short_job_runs_concurrently_with_long_indivisible_part(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, part_seconds=1e9).url)
    long_job = api.submit_job(api.create_hub(*synthetic_hub(models=12, locations=2, rounds=4)), ENDLESS_JOB)
    wait_until(lambda: api.get_job(long_job)["status"] == "running")
    api.run_job(api.create_hub(QUANTILES, ORACLE), LOMO)
    assert long_job["n_parts"] == 1 and api.get_job(long_job)["status"] == "running"
