"""An acknowledged upload is never lost, and an accepted job finishes exactly once: complete, or with an error."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from hubscore.app.embedded_postgres import EmbeddedPostgres
from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import (
    ADMIN_TOKEN,
    ENDLESS_JOB,
    HUBSCORE_EXECUTABLE,
    SLOW_JOB,
    LoggedProcess,
    ServiceStack,
    ServiceTestClient,
    build_environment,
    encode_csv,
    lock_table,
    wait_until,
)

ROWS, OBSERVATIONS = synthetic_hub(models=12, locations=2, rounds=4)


def wait_until_running(api, job, attempt=1):
    wait_until(lambda: (current := api.get_job(job))["status"] == "running" and current["attempts"] == attempt)


def assert_completes_once(api, stack, job):
    job = api.get_job(job, wait=120)
    assert job["status"] == "succeeded", job
    assert stack.count_rows("result_tables", "job_id = %s AND name = 'exclusions'", job["id"]) <= job["n_parts"]
    assert len(api.get_table(job, "importance")) == job["summary"]["n_tasks"] * len(job["summary"]["models"])
    assert stack.has_consistent_results()
    return job


@pytest.fixture
def api(stack):
    """Client of a server that runs each job as a single part."""
    return ServiceTestClient(stack.start_server(part_seconds=1e9).url)


def test_killed_workers_job_is_finished_by_another_under_default_settings(cluster, tmp_path):
    with ServiceStack(cluster, tmp_path) as stack:
        api = ServiceTestClient(stack.start_server().url)
        with lock_table(stack):
            worker, job = stack.start_process("worker"), api.submit_job(api.create_hub(ROWS, OBSERVATIONS), LOMO)
            wait_until_running(api, job)
            stack.start_process("worker")
            worker.kill()
        assert api.get_job(job, wait=60)["status"] == "succeeded"
        assert assert_completes_once(api, stack, job)["attempts"] == 2


@pytest.mark.parametrize("target", ["worker", "child"])
def test_job_that_kills_every_worker_fails_after_three_attempts(stack, target):
    server = stack.start_server(worker_count=1, part_seconds=1e9)
    api = ServiceTestClient(server.url)
    hub = api.create_hub(ROWS, OBSERVATIONS)
    job = api.submit_job(hub, ENDLESS_JOB)
    for attempt in (1, 2, 3):
        wait_until_running(api, job, attempt)
        worker = next(child for child in server.get_children() if "worker" in child.cmdline())
        (worker if target == "worker" else wait_until(worker.children)[0]).kill()
    job = api.get_job(job, wait=60)
    assert (job["status"], job["attempts"]) == ("failed", 3) and "died in each of 3 attempts" in job["error"]
    assert stack.count_rows("result_tables") == 0
    api.run_job(hub, LOMO)


def test_sigterm_requeues_job_without_counting_an_attempt(stack, api):
    worker, job = stack.start_process("worker"), api.submit_job(api.create_hub(ROWS, OBSERVATIONS), ENDLESS_JOB)
    wait_until_running(api, job)
    worker.send_signal(signal.SIGTERM)
    assert worker.popen.wait(60) == 0
    assert (api.get_job(job)["status"], api.get_job(job)["attempts"]) == ("queued", 0)
    stack.start_process("worker")
    wait_until_running(api, job, attempt=1)


def test_sigterm_lets_a_short_job_finish(stack, api):
    with lock_table(stack):
        worker, job = (
            stack.start_process("worker", stall_seconds=60),
            api.submit_job(api.create_hub(ROWS, OBSERVATIONS), LOMO),
        )
        wait_until_running(api, job)
        worker.send_signal(signal.SIGTERM)
    assert worker.popen.wait(60) == 0
    assert assert_completes_once(api, stack, job)["attempts"] == 1


@pytest.mark.parametrize("storing", [False, True])
def test_paused_worker_cannot_publish_requeued_job(stack, api, storing):
    hub = api.create_hub(ROWS, OBSERVATIONS)
    with lock_table(stack):
        paused, job = stack.start_process("worker"), api.submit_job(hub, LOMO if storing else SLOW_JOB)
        wait_until_running(api, job)
        wait_until(lambda: not storing or stack.count_rows("pg_locks", "NOT granted"))
        paused.send_signal(signal.SIGSTOP, group=True)
    replacement = stack.start_process("worker")
    finished = assert_completes_once(api, stack, job)
    replacement.kill()
    assert not stack.count_rows(
        "pg_stat_activity", "application_name LIKE 'hubscore %%' AND datname = current_database()"
    )
    paused.send_signal(signal.SIGCONT, group=True)
    api.run_job(hub, LOMO)
    assert assert_completes_once(api, stack, job) == finished and finished["attempts"] == 2


def test_hub_deleted_during_a_job(stack, api):
    stack.start_process("worker")
    hub = api.create_hub(ROWS, OBSERVATIONS)
    api.run_job(hub, LOMO)
    job = api.submit_job(hub, ENDLESS_JOB)
    wait_until_running(api, job)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(api.assert_error_response, 404, "GET", job["links"]["self"], params={"wait": 60})
        api.request_json("DELETE", hub)
        waiter.result()
    assert [stack.count_rows(table) for table in ("submissions", "oracle_parts", "jobs", "result_rows")] == [0] * 4
    api.run_job(api.create_hub(ROWS, OBSERVATIONS), LOMO)


def test_disconnect_during_upload_stores_nothing(stack, api):
    hub, url = api.create_hub(), httpx.URL(api.url)
    partial_body = encode_csv(QUANTILES.head(70))
    headers = (
        f"POST {hub}/model-output HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\nContent-Length: 99999"
    )
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{headers}\r\nX-Request-ID: dropped\r\n\r\n".encode() + partial_body)
    stack.processes[0].wait_for_output("dropped")
    assert api.request_json("GET", hub)["revision"] == 0 and '"error"' not in stack.processes[0].output


def test_two_apis_and_two_workers_share_only_the_database(stack):
    servers = [stack.start_server() for _ in range(2)]  # these also migrate concurrently
    first_api, second_api = (ServiceTestClient(server.url) for server in servers)
    workers = [stack.start_process("worker") for _ in range(2)]
    hub = first_api.create_hub(ROWS, OBSERVATIONS)
    writer = second_api.with_token(first_api.create_token(hub, "write"))
    wait_until(lambda: stack.count_rows("procrastinate_workers") == 2)
    with lock_table(stack):
        jobs = [client.submit_job(hub, LOMO) for client in (first_api, writer) * 4]
        wait_until(lambda: stack.count_rows("jobs", "status = 'running'") >= 2)
    assert all(second_api.get_job(job, wait=60)["attempts"] == 1 for job in jobs)
    assert (
        len(
            {
                client.get(job["links"]["importance"]).json()["total"]
                for job in jobs
                for client in (first_api, second_api)
            }
        )
        == 1
    )
    for worker in workers:
        worker.wait_for_output("job succeeded")


def test_concurrent_migrations_succeed(stack):
    migrations = [stack.start_process("migrate") for _ in range(3)]
    assert [process.popen.wait(60) for process in migrations] == [0, 0, 0]
    assert stack.count_rows("alembic_version") == 1


@pytest.mark.slow
def test_postgres_restarted_under_load(tmp_path):
    with EmbeddedPostgres(tmp_path / "private") as cluster, ServiceStack(cluster, tmp_path, stall_seconds=3) as stack:
        api = ServiceTestClient(stack.start_server().url)
        stack.start_process("worker")
        hub, stop = api.create_hub(QUANTILES, ORACLE), threading.Event()
        jobs, models, failures = [], [], []

        def generate_load(name):
            while not stop.wait(0.03):
                model = f"{name}-{len(models)}"
                week = encode_csv(QUANTILES.head(7).drop("model_id"))
                upload = api.post(f"{hub}/model-output", params={"model_id": model}, content=week)
                job = api.post(f"{hub}/jobs", json=LOMO)
                models.extend([model] * upload.is_success)
                jobs.extend([job.json()] * job.is_success)
                failures.extend(response for response in (upload, job) if not response.is_success)

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(generate_load, name) for name in "abc"]
            try:
                wait_until(lambda: len(jobs) > 10)
                cluster.stop()
                wait_until(lambda: len(failures) > 10)
                assert api.get("/readyz").status_code == 503 and api.get("/healthz").status_code == 200
                cluster.start()
                job_count = len(jobs)
                wait_until(lambda: len(jobs) > job_count + 10)
            finally:
                stop.set()
            [client.result() for client in clients]
        assert {(response.status_code, "retry-after" in response.headers) for response in failures} == {(503, True)}
        assert set(models) <= set(api.request_json("GET", hub)["models"])
        wait_until(lambda: not stack.count_rows("jobs", "finished_at IS NULL"), 120)
        for job in jobs:
            assert_completes_once(api, stack, job)
        assert all(process.popen.poll() is None for process in stack.processes)


@pytest.mark.parametrize("with_postgres", [True, False])
@pytest.mark.slow
def test_serve_restarts_after_kill_9(tmp_path, with_postgres):
    data_directory = tmp_path / ("a long name with spaces " * 5)

    def start_server(log_name):
        env = build_environment(data_dir=data_directory, stall_seconds=3)
        server = LoggedProcess(
            [HUBSCORE_EXECUTABLE, "serve", "--port", "0", "--workers", "1"], tmp_path / log_name, env
        )
        return server, ServiceTestClient(server.url, (data_directory / "admin-token").read_text().strip())

    def get_postmaster():
        return psutil.Process(int((data_directory / "postgres/postmaster.pid").read_text().split()[0]))

    server, api = start_server("first.log")
    try:
        job = api.submit_job(hub := api.create_hub(ROWS, OBSERVATIONS), SLOW_JOB)
        wait_until_running(api, job)
        processes = [psutil.Process(server.popen.pid)]
        if with_postgres:
            processes += [*server.get_children(), get_postmaster(), *get_postmaster().children()]
        orphans = server.get_children()
        for process in processes:
            process.kill()
        server.popen.wait()
        wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in orphans))
        server, api = start_server("second.log")
        assert api.get_job(job, wait=120)["status"] == "succeeded"
        assert len(api.get_frame(f"{hub}/model-output")) == len(ROWS)
        assert (data_directory / "admin-token").stat().st_mode & 0o777 == 0o600 and api.token not in server.output
        get_postmaster().kill()
        wait_until(lambda: "starting it again" in server.output and api.get("/readyz").is_success)
    finally:
        server.send_signal(signal.SIGINT, group=True)
        exit_code = server.popen.wait(60)
    assert exit_code == 0 and not (data_directory / "postgres/postmaster.pid").exists()
