"""A worker failure repeats only one part, and a database error fails the job with its cause."""

import signal

import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, synthetic_hub
from tests.support.datasets import LOMO
from tests.support.harness import ENDLESS_JOB, ServiceTestClient, encode_parquet, lock_table, wait_until

ROWS, OBSERVATIONS = synthetic_hub(models=5, locations=2, rounds=6)


@pytest.fixture
def api(stack):
    """Client of a server that partitions jobs into one part per round."""
    return ServiceTestClient(stack.start_server(part_bytes=20_000).url)


def create_write_trigger(stack, event, action, when="true"):
    """Create a trigger that runs the PL/pgSQL `action` before each row of `event` that satisfies `when`."""
    stack.execute_sql(f"""
        CREATE FUNCTION inject_fault() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN NEW; END $$;
        CREATE TRIGGER inject_fault BEFORE {event} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION inject_fault()""")


def assert_complete_result(api, stack, job):
    job = api.get_job(job, wait=120)
    assert job["status"] == "succeeded", job
    assert_frame_equal(api.get_table(job, "importance"), model_importance(ROWS, OBSERVATIONS), check_exact=True)
    assert stack.has_consistent_results()
    return job


@pytest.mark.parametrize(
    ("event", "when", "first_retried"),
    [("INSERT ON result_tables", "NEW.part = 3", 3), ("UPDATE ON jobs", "NEW.status = 'succeeded'", 5)],
    ids=["storing a part", "publishing"],
)
def test_killed_worker_repeats_only_one_part(stack, api, event, when, first_retried):
    stack.execute_sql("CREATE TABLE barrier ()")
    create_write_trigger(stack, event, "PERFORM FROM barrier", when)
    job = api.submit_job(api.create_hub(ROWS, OBSERVATIONS), LOMO)
    with lock_table(stack, "barrier"):
        worker = stack.start_process("worker")
        wait_until(lambda: stack.count_rows("pg_locks", "NOT granted"))
        assert stack.count_rows("result_rows") and not stack.count_rows("dashboard.importance")
        api.assert_error_response(409, "GET", job["links"]["importance"])
        worker.kill()
        wait_until(lambda: not stack.count_rows("pg_locks", "NOT granted"))
    replacement = stack.start_process("worker")
    assert assert_complete_result(api, stack, job)["attempts"] == 2 and job["n_parts"] == 6
    assert sorted(line["part"] for line in replacement.get_log_events("part started")) == list(range(first_retried, 6))


def test_lost_connection_does_not_count_as_attempt(stack, api):
    stack.execute_sql("CREATE SEQUENCE tries")
    disconnect = "IF nextval('tries') <= 3 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF"
    create_write_trigger(stack, "INSERT ON result_tables", disconnect, "NEW.part = 2")
    worker, job = stack.start_process("worker"), api.submit_job(api.create_hub(ROWS, OBSERVATIONS), LOMO)
    assert assert_complete_result(api, stack, job)["attempts"] == 1
    assert len(worker.get_log_events("part started")) == 6 + 3


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("RAISE disk_full USING message = 'No space left on device'", "disk is full (No space left on device)"),
        ("PERFORM pg_sleep(60)", "statement timeout"),
    ],
    ids=["full disk", "timeout"],
)
def test_database_error_fails_job_once_and_reports_cause(stack, api, action, cause):
    hub = api.create_hub(ROWS, OBSERVATIONS)
    stack.execute_sql(
        f"ALTER DATABASE {stack.execute_sql('SELECT current_database()')[0][0]} SET statement_timeout = '2s'"
    )
    create_write_trigger(stack, "INSERT ON result_rows", action)
    worker = stack.start_process("worker")
    job = api.run_job(hub, LOMO, "failed")
    assert cause in job["error"] and job["attempts"] == 1
    assert [line["error"] for line in worker.get_log_events("job failed")] == [job["error"]]
    stack.execute_sql("DROP TRIGGER inject_fault ON result_rows")
    assert_complete_result(api, stack, api.submit_job(hub, LOMO))


def test_full_disk_rejects_uploads_and_jobs_with_507(stack, api):
    hub = api.create_hub(oracle=OBSERVATIONS)
    create_write_trigger(stack, "INSERT ON submissions", "RAISE disk_full")
    stack.execute_sql("CREATE TRIGGER inject_fault BEFORE INSERT ON jobs FOR EACH ROW EXECUTE FUNCTION inject_fault()")
    assert "disk is full" in api.assert_error_response(507, "POST", f"{hub}/model-output", content=encode_parquet(ROWS))
    assert "disk is full" in api.assert_error_response(507, "POST", f"{hub}/jobs", json=LOMO)
    assert stack.processes[0].output.count("disk is full") >= 2 and api.request_json("GET", hub)["revision"] == 1


def test_failure_is_recorded_once_disk_space_is_available(stack, api):
    job = api.submit_job(api.create_hub(ROWS, OBSERVATIONS), LOMO)
    create_write_trigger(stack, "INSERT ON result_rows", "RAISE disk_full")
    stack.execute_sql(
        "CREATE TRIGGER inject_fault BEFORE UPDATE OF error ON jobs FOR EACH ROW EXECUTE FUNCTION inject_fault()"
    )
    stack.start_process("worker").wait_for_output("disk is full.*cannot record")
    stack.execute_sql("DROP TRIGGER inject_fault ON jobs")
    assert "disk is full" in api.get_job(job, wait=60)["error"]


def test_requeued_run_keeps_its_revision_alongside_next_run(stack, api):
    hub = api.create_hub(*synthetic_hub(models=12, locations=2, rounds=4))
    worker, url = stack.start_process("worker"), f"{hub}/analyses/slow"
    api.request_json("PUT", url, json=ENDLESS_JOB)
    wait_until(lambda: api.request_json("GET", url)["runs"][0]["status"] == "running")
    api.upload_rows(hub, ROWS.head(23).with_columns(model_id=ROWS["model_id"].head(23) + "-new"))
    worker.send_signal(signal.SIGTERM)
    assert worker.popen.wait(60) == 0
    assert [(run["status"], run["revision"]) for run in api.request_json("GET", url)["runs"]] == [
        ("queued", 3),
        ("queued", 2),
    ]
