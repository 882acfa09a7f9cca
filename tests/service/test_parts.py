"""Partitioning does not change a job's results, and hubs share workers fairly."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, ROWS
from tests.support.harness import ServiceStack, ServiceTestClient, wait_until

SAMPLED = {"kind": "importance", "importance_algorithm": "lasomo", "method": "sampled", "n_subsets": 100}
ROUND, MODEL = pl.col("reference_date"), pl.col("model_id")


def build_uneven_hub():
    """Build a hub with models that vary by round, one unscored model, and unobserved first and last rounds."""
    rows, oracle = synthetic_hub(models=6, locations=3, rounds=7)
    models, rounds = rows["model_id"].unique().sort(), rows["reference_date"].unique().sort()
    rows = rows.filter(
        (models[0] != MODEL) | (rounds[4] <= ROUND),
        (models[3] != MODEL) | (rounds[2] == ROUND) & (pl.col("location") == "02"),
        (models[5] != MODEL) | (rounds[-1] == ROUND),
    )
    rows = rows.filter(pl.col("horizon") <= rows["horizon"].min() + 1)
    ends = rows.filter(ROUND.is_in([rounds[0], rounds[-1]]))["target_end_date"].unique()
    return rows, oracle.filter(~pl.col("target_end_date").is_in(ends.implode()))


UNEVEN, OBSERVATIONS = build_uneven_hub()


@pytest.fixture(scope="module")
def partitioned_service(cluster, tmp_path_factory):
    """Client and stack of a service that partitions every job into the smallest possible parts."""
    with ServiceStack(cluster, tmp_path_factory.mktemp("parts"), part_seconds=1e-6, stall_seconds=8) as stack:
        yield ServiceTestClient(stack.start_server(worker_count=2).url), stack


@pytest.mark.parametrize(
    "job",
    [
        {"kind": "importance"},
        SAMPLED,
        {"kind": "importance", "filter": {"location": ["02"]}, "n_last": 4},
        {"kind": "importance", "filter": {"target_end_date": {"max": str(OBSERVATIONS["target_end_date"].sort()[7])}}},
        {"kind": "scores", "transform": "log1p"},
        {"kind": "scores", "n_last": 3},
        {"kind": "ensemble", "recipes": {"plain": {"weights": "equal"}, "skilled": {"weights": "skill", "window": 1}}},
    ],
    ids=str,
)
def test_results_are_independent_of_partitioning(partitioned_service, job):
    api, stack = partitioned_service
    finished = api.run_job(api.create_hub(UNEVEN, OBSERVATIONS), job)
    assert finished["n_parts"] > 1 and finished["attempts"] == 1
    api.assert_matches_engine(finished, job, UNEVEN, OBSERVATIONS)
    assert stack.has_consistent_results()


def test_round_is_split_across_parts_and_dashboard_has_every_model(partitioned_service):
    api, stack = partitioned_service
    job = api.run_job(api.create_hub(UNEVEN, OBSERVATIONS), {**SAMPLED, "n_subsets": 2000})
    assert job["n_parts"] > 7 and len(job["summary"]["models"]) == 5
    columns = ["model_id", "reference_date", "horizon", "location", "importance", "score", "ensemble_score"]
    view_rows = stack.execute_sql(f"SELECT {', '.join(columns)} FROM dashboard.importance WHERE job_id = %s", job["id"])
    table = api.get_table(job, "importance")
    assert len(table) == 5 * job["summary"]["n_tasks"] and table["importance"].null_count()
    assert_frame_equal(
        pl.DataFrame(view_rows, table[columns].schema, orient="row"), table[columns], check_row_order=False
    )


def test_rounds_that_do_not_sort_by_name(partitioned_service):
    def name_rounds(rows):
        week = (ROUND.rank("dense") + 6).cast(pl.String)
        return rows.with_columns(round_id="week_" + week).drop("reference_date")

    api, _ = partitioned_service
    job = api.run_job(api.create_hub(name_rounds(UNEVEN), OBSERVATIONS), {"kind": "scores"})
    assert job["n_parts"] == 7
    api.assert_matches_engine(job, {"kind": "scores"}, name_rounds(UNEVEN), OBSERVATIONS)
    assert api.get_table(job, "scores")["round_id"].unique(maintain_order=True).to_list() == [
        f"week_{n}" for n in range(8, 13)
    ]


@pytest.mark.parametrize("job", [LOMO, {**LOMO, "filter": {"location": ["nowhere"]}}], ids=["unobserved", "filtered"])
def test_nothing_to_score_error_is_independent_of_partitioning(partitioned_service, api, job):
    partitioned, unpartitioned = (
        client.run_job(client.create_hub(UNEVEN), job, "failed") for client in (partitioned_service[0], api)
    )
    assert partitioned["n_parts"] > unpartitioned["n_parts"] and partitioned["error"] == unpartitioned["error"]
    wait_until(
        lambda: (
            not partitioned_service[1].count_rows("result_tables", "job_id = %s", partitioned["id"])
            and not partitioned_service[1].count_rows("parts")
        )
    )


def test_failing_part_fails_job_and_exposes_no_rows(partitioned_service):
    api, stack = partitioned_service
    is_fifth_round = UNEVEN["reference_date"].unique().sort()[4] == ROUND
    hub = api.create_hub(
        UNEVEN.with_columns(value=pl.col("value") - pl.when(is_fifth_round).then(1e6).otherwise(0)), OBSERVATIONS
    )
    job = api.run_job(hub, {"kind": "importance", "agg_fun": "geometric_mean"}, "failed")
    assert "negative" in job["error"] and not stack.count_rows("dashboard.importance", "job_id = %s", job["id"])
    wait_until(stack.has_consistent_results)


def test_analysis_is_partitioned_by_worker(partitioned_service):
    api, _ = partitioned_service
    url = f"{api.create_hub(UNEVEN, OBSERVATIONS)}/analyses/all"
    job = api.request_json(
        "GET", f"/v1/jobs/{api.request_json('PUT', url, json=SAMPLED, params={'wait': 60})['job_id']}"
    )
    assert job["n_parts"] >= 7 and job["estimated_seconds"] > 0
    api.assert_matches_engine(job, SAMPLED, UNEVEN, OBSERVATIONS)


def test_hubs_are_scheduled_round_robin(stack):
    api = ServiceTestClient(stack.start_server(part_seconds=1e-6).url)
    busy_hub, other_hub = api.create_hub(UNEVEN, OBSERVATIONS), api.create_hub(ROWS, ORACLE)
    busy_jobs = [api.submit_job(busy_hub, {"kind": "scores"}) for _ in range(4)]
    late_job = api.submit_job(other_hub, {**LOMO, "kind": "scores"})
    worker = stack.start_process("worker")
    assert all(api.get_job(job, wait=60)["status"] == "succeeded" for job in busy_jobs)
    order = [line["job_id"] for line in worker.get_log_events("part started")]
    indices = [i for i, job_id in enumerate(order) if job_id == late_job["id"]]
    assert indices == list(range(1, 2 * late_job["n_parts"], 2))
    assert [job_id for job_id in order if job_id != late_job["id"]] == [
        job["id"] for job in busy_jobs for _ in range(7)
    ]
