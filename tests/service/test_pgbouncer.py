"""The service behind a real PgBouncer in session mode, and with no free database connection."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from hubscore.app.store.leases import MAX_ATTEMPTS, MAX_OUTAGES
from tests.support.datasets import LOMO, ORACLE, ROWS, require_program
from tests.support.harness import LoggedProcess, ServiceTestClient, wait_until

POOL_SIZE = 20  # PgBouncer's default


class PgBouncer:
    """A PgBouncer on loopback in front of the stack's database, which the stack's later processes use."""

    def __init__(self, stack, directory):
        executable = require_program("pgbouncer", "/usr/sbin/pgbouncer")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        target = conninfo_to_dict(stack.database_url)
        (directory / "users").write_text('"hubscore" ""\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\nhubscore = host={target['host']} port={target['port']} dbname={target['dbname']}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\nadmin_users = hubscore\n"
        )
        # PgBouncer does not run as root, and only the owner of the socket directory can reach Postgres.
        owner = Path(target["host"]).stat().st_uid
        os.chown(directory, owner, -1)
        options = {"cwd": directory, "user": owner}
        stack.processes.append(LoggedProcess([executable, "pgbouncer.ini"], directory / "log", {}, **options))
        stack.processes[-1].wait_for_output("process up")
        self.url = f"postgresql://hubscore@127.0.0.1:{port}/hubscore"
        stack.settings.update(database_url=self.url, stall_seconds=20)

    def count_clients(self):
        with psycopg.connect(make_conninfo(self.url, dbname="pgbouncer"), autocommit=True) as console:
            return sum(row[2] == "hubscore" for row in console.execute("SHOW CLIENTS"))

    def fill_pool(self):
        """Hold every free server connection until the returned context manager exits."""
        connections = ExitStack()
        for _ in range(POOL_SIZE - self.count_clients()):
            connections.enter_context(psycopg.connect(self.url, autocommit=True)).execute("SELECT 1")
        return connections


@pytest.fixture
def pgbouncer(stack, tmp_path):
    return PgBouncer(stack, tmp_path)


def has_worker_count(api, expected):
    return f"hubscore_workers {expected}.0" in api.fetch_url("/metrics").text


def assert_unavailable(api, method, path, **options):
    response = api.request(method, path, timeout=30, **options)
    assert (response.status_code, response.headers.get("retry-after")) == (503, "2"), response.text


def test_busy_clients_fit_in_the_default_pool_and_idle_connections_are_released(stack, pgbouncer):
    api = ServiceTestClient(stack.start_server(worker_count=2).url)
    api.timeout = 100
    hubs = [api.create_hub(ROWS, ORACLE) for _ in range(4)]
    wait_until(lambda: has_worker_count(api, 2))
    quantiles, iterations = ROWS.filter(output_type="quantile"), [0] * 16

    def run_client(index):
        hub = hubs[index % len(hubs)]
        while min(iterations) < 4 and not any(client.done() for client in clients):
            iteration = iterations[index] = iterations[index] + 1
            match index // len(hubs):
                case 0:
                    api.upload_rows(hub, quantiles.with_columns(pl.col("value").cast(float) + iteration), mode="merge")
                case 1:
                    api.get_table(api.run_job(hub, LOMO), "importance")
                case 2:
                    api.get_frame(f"{hub}/model-output", sort="value")
                case _:
                    api.fetch_url(hub)

    clients, client_counts = [], []
    with ThreadPoolExecutor(16) as threads:
        clients += [threads.submit(run_client, index) for index in range(16)]
        while not all(client.done() for client in clients):
            client_counts.append(pgbouncer.count_clients())
            time.sleep(0.1)
    for client in clients:
        client.result()
    # The peak depends on the machine's load, since slow statements open overflow connections.
    assert sorted(client_counts)[len(client_counts) // 2] < POOL_SIZE - 1
    wait_until(lambda: pgbouncer.count_clients() == 1 + 2 * 3)


def test_full_pool_gives_503_and_delays_jobs_without_failing_them(stack, pgbouncer):
    api = ServiceTestClient(stack.start_server().url)
    hub = api.create_hub(ROWS, ORACLE)
    worker = stack.start_process("worker")
    wait_until(lambda: has_worker_count(api, 1))
    job = api.submit_job(hub, LOMO)
    assert api.get_job(job, wait=60)["status"] == "succeeded"
    wait_until(lambda: pgbouncer.count_clients() == 1 + 3)
    api.fetch_url("/readyz")  # opens one connection, which can queue a job
    with pgbouncer.fill_pool():
        # If the next failure were counted, it would fail the job.
        stack.execute_sql(
            "CREATE FUNCTION use_attempts() RETURNS trigger LANGUAGE plpgsql AS "
            f"'BEGIN NEW.attempts = {MAX_ATTEMPTS - 1}; NEW.outages = {MAX_OUTAGES}; RETURN NEW; END'; "
            "CREATE TRIGGER use_attempts BEFORE INSERT ON parts FOR EACH ROW EXECUTE FUNCTION use_attempts()"
        )
        job = api.submit_job(hub, LOMO)
        assert_unavailable(api, "GET", f"{hub}/oracle-output")  # in a child process
        wait_until(lambda: worker.get_log_events("part requeued: no connection to the database is available"))
    assert api.get_job(job, wait=60)["status"] == "succeeded"
    worker.kill()
    wait_until(lambda: has_worker_count(api, 0), timeout=15)  # PgBouncer keeps the worker's server connections open


def test_too_many_clients_gives_503(stack):
    role = conninfo_to_dict(stack.database_url)["dbname"]
    stack.execute_sql(f"CREATE ROLE {role} LOGIN; ALTER DATABASE {role} OWNER TO {role}")
    api = ServiceTestClient(stack.start_server(database_url=make_conninfo(stack.database_url, user=role)).url)
    stack.execute_sql(f"ALTER ROLE {role} CONNECTION LIMIT 0")
    stack.execute_sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s", role)
    assert_unavailable(api, "GET", "/v1/hubs")
    stack.execute_sql(f"ALTER ROLE {role} CONNECTION LIMIT -1")
    api.fetch_url("/v1/hubs")
