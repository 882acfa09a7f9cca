"""Real hubscore processes on a real database, and an HTTP client. Shared by tests, the soak run and benchmarks."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import polars as pl
import psutil
import psycopg
from polars.testing import assert_frame_equal
from psycopg.conninfo import make_conninfo

from hubscore import engine
from hubscore.schemas.options import JOB_REQUEST_ADAPTER

ADMIN_TOKEN = "admin-token-of-the-tests"
HUBSCORE_EXECUTABLE = str(Path(sys.executable).with_name("hubscore"))
SLOW_JOB = {"kind": "importance", "importance_algorithm": "lasomo", "method": "sampled", "n_subsets": 100_000}
ENDLESS_JOB = {**SLOW_JOB, "ensemble_fun": "linear_pool"}


def wait_until(condition, timeout=60, poll_interval=0.05):
    """Poll `condition` until it returns a truthy value, and return that. `timeout` only prevents a hung test."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(poll_interval)
    return result


def lock_table(stack, table="result_rows"):
    """Lock `table` until the returned connection closes, so that a fault can be injected while a job is blocked."""
    connection = psycopg.connect(stack.database_url)
    connection.execute(f"LOCK TABLE {table} IN {'EXCLUSIVE' if table == 'result_rows' else 'ACCESS EXCLUSIVE'} MODE")
    return connection


def encode_csv(frame, **options):
    return frame.write_csv(**options).encode()


def write_to_bytes(write, **options):
    write(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def encode_parquet(frame):
    return write_to_bytes(frame.write_parquet)


def build_environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HUBSCORE_")}
    return inherited | {f"HUBSCORE_{name.upper()}": str(value) for name, value in settings.items()}


class LoggedProcess:
    """A subprocess in a new process group, with its output redirected to a file."""

    def __init__(self, command, log_path, env, **options):
        self.log_path = log_path
        with log_path.open("wb") as file:
            self.popen = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True, **options
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def get_log_events(self, name):
        """Return the JSON log records whose `event` is `name`."""
        lines = (json.loads(line) for line in self.output.splitlines() if line.startswith("{") and line.endswith("}"))
        return [line for line in lines if line["event"] == name]

    def wait_for_output(self, pattern):
        def search_output():
            is_running = self.popen.poll() is None
            match = re.search(pattern, self.output)
            assert match or is_running, self.output
            return match

        return wait_until(search_output, 120)

    @property
    def url(self):
        return self.wait_for_output(r"serving on (\S+)\n")[1]

    def get_children(self):
        return psutil.Process(self.popen.pid).children()

    def send_signal(self, signal_number, group=False):
        (os.killpg if group else os.kill)(self.popen.pid, signal_number)

    def kill(self):
        if self.popen.poll() is None:
            self.send_signal(signal.SIGKILL, group=True)
        self.popen.wait()


class ServiceStack:
    """A new database in a cluster, and the service processes that use it."""

    def __init__(self, cluster, directory, **settings):
        self.directory, self.processes = directory, []
        name = f"test_{uuid.uuid4().hex[:12]}"
        with psycopg.connect(cluster.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        self.database_url = make_conninfo(cluster.url, dbname=name)
        self.settings = {"database_url": self.database_url, "admin_token": ADMIN_TOKEN, **settings}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def start_process(self, *arguments, **settings):
        log_path = self.directory / f"{arguments[0]}-{uuid.uuid4().hex[:6]}.log"
        self.processes.append(
            LoggedProcess([HUBSCORE_EXECUTABLE, *arguments], log_path, build_environment(**self.settings | settings))
        )
        return self.processes[-1]

    def start_server(self, worker_count=0, port=0, **settings):
        return self.start_process("serve", "--port", str(port), "--workers", str(worker_count), **settings)

    def execute_sql(self, statement, *parameters):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def count_rows(self, table, where="true", *parameters):
        return self.execute_sql(f"SELECT count(*) FROM {table} WHERE {where}", *parameters)[0][0]

    def has_consistent_results(self):
        """Return whether each result row is stored exactly once, and failed or cancelled jobs have no rows."""
        stored = """SELECT table_id, sum(cardinality(items) + coalesce(cardinality(absent_items), 0))
                    FROM result_rows LEFT JOIN result_tables t ON t.id = table_id GROUP BY 1"""
        expected = """SELECT t.id, n_rows FROM result_tables t JOIN jobs j ON j.id = job_id
                      WHERE n_rows > 0 AND (status = 'succeeded' OR finished_at IS NULL AND n_parts > 1)"""
        return not self.execute_sql(f"({stored} EXCEPT {expected}) UNION ({expected} EXCEPT {stored})")


class ServiceTestClient(httpx.Client):
    """An authenticated HTTP client with helpers that assert the response status."""

    def __init__(self, url, token=ADMIN_TOKEN):
        super().__init__(base_url=url, timeout=600, headers={"Authorization": f"Bearer {token}"} if token else {})
        self.url, self.token = url, token

    def with_token(self, token):
        return ServiceTestClient(self.url, token)

    def request_json(self, method, path, **options):
        response = self.request(method, path, **options)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text[:500]}"
        return response.json() if response.content else None

    def fetch_url(self, url, **params):
        return self.get(url, params=params or None).raise_for_status()

    def assert_error_response(self, status, method, path, **options):
        """Assert that the request returns a problem document with `status`, and return its text."""
        response = self.request(method, path, **options)
        assert response.status_code == status, f"{response.status_code} {response.text[:500]}"
        assert response.headers["content-type"] == "application/problem+json" and response.json()["status"] == status
        return response.text

    def create_hub(self, rows=None, oracle=None, **fields):
        hub = f"/v1/hubs/hub-{uuid.uuid4().hex[:10]}"
        self.request_json("PUT", hub, json=fields)
        if rows is not None:
            self.upload_rows(hub, rows)
        if oracle is not None:
            self.request_json("PUT", f"{hub}/oracle-output", content=encode_parquet(oracle))
        return hub

    def upload_rows(self, hub, rows, **params):
        return self.request_json("POST", f"{hub}/model-output", content=encode_parquet(rows), params=params)

    def submit_job(self, hub, request):
        return self.request_json("POST", f"{hub}/jobs", json=request)

    def get_job(self, job, wait=0):
        return self.request_json("GET", job["links"]["self"], params={"wait": wait})

    def run_job(self, hub, request, status="succeeded"):
        job = self.request_json("POST", f"{hub}/jobs", json=request, params={"wait": 300})
        assert job["status"] == status, job
        return job

    def get_frame(self, path, **params):
        response = self.get(path, params={**params, "format": "parquet"})
        assert response.is_success, response.text
        return pl.read_parquet(response.content)

    def get_table(self, job, name, **params):
        return self.get_frame(job["links"][name], **params)

    def assert_matches_engine(self, job, request, rows, oracle):
        """Assert that the job's summary and tables are bit-identical to the library's unpartitioned result."""
        expected = engine.run_job(JOB_REQUEST_ADAPTER.validate_python(request), rows, oracle)
        assert job["summary"] == expected.summary
        for name, table in expected.tables.items():
            assert_frame_equal(self.get_table(job, name), table, check_exact=True, check_dtypes=False)

    def create_token(self, hub, scope):
        return self.request_json("POST", f"{hub}/tokens", json={"scope": scope})["token"]

    def run_cli(self, *arguments, **options):
        """Run a CLI command against this service."""
        env = build_environment(url=self.url, token=self.token)
        return subprocess.run(
            [HUBSCORE_EXECUTABLE, *map(str, arguments)], env=env, capture_output=True, text=True, **options
        )
