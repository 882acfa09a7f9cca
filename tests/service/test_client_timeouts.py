"""Clients that never complete a request, and a server that runs out of file descriptors."""

import json
import resource
import select
import time
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.datasets import LOMO, ORACLE, ROWS
from tests.support.harness import (
    ADMIN_TOKEN,
    HUBSCORE_EXECUTABLE,
    LoggedProcess,
    ServiceStack,
    ServiceTestClient,
    build_environment,
    encode_csv,
    wait_until,
)

STALL_SECONDS = 1.5
PARTIAL_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX-Padding: "


@pytest.fixture(scope="module")
def api(cluster, tmp_path_factory):
    with ServiceStack(cluster, tmp_path_factory.mktemp("timeouts"), client_stall_seconds=STALL_SECONDS) as stack:
        client = ServiceTestClient(stack.start_server().url)
        client.fetch_url("/readyz")
        yield client


@pytest.fixture
def connection(api):
    opened = HTTPConnection(urlsplit(api.url).netloc, timeout=30)
    opened.connect()
    yield opened
    opened.close()


def send_request(connection, *arguments, **options):
    connection.request(*arguments, **options)
    with connection.getresponse() as response:
        response.read()
        return response.status


def iter_slowly(content, chunk_count=8):
    for index in range(chunk_count):
        time.sleep(STALL_SECONDS / 4)
        yield content[len(content) * index // chunk_count : len(content) * (index + 1) // chunk_count]


@pytest.mark.parametrize("is_reused", [False, True], ids=["new", "reused"])
@pytest.mark.parametrize(
    ("prefix", "repeated"),
    [(b"", b""), (PARTIAL_REQUEST, b""), (PARTIAL_REQUEST, b"x"), (b"", b"\r\n")],
    ids=["nothing", "partial headers", "slow headers", "blank lines"],
)
def test_connection_without_a_complete_request_is_closed(connection, is_reused, prefix, repeated):
    if is_reused:
        assert send_request(connection, "GET", "/healthz") == 200
    deadline = time.monotonic() + 15
    connection.sock.sendall(prefix)
    with suppress(ConnectionError):
        while not select.select([connection.sock], [], [], 0.2)[0]:
            assert time.monotonic() < deadline
            connection.sock.sendall(repeated)
        assert connection.sock.recv(1) == b""


def test_slow_upload_long_poll_and_keep_alive_outlast_the_timeout(api, connection):
    hub, headers = api.create_hub(oracle=ORACLE), {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    connection.close()  # creating the hub may have taken longer than the timeout
    assert send_request(connection, "POST", f"{hub}/model-output", iter_slowly(encode_csv(ROWS)), headers) == 200
    original_socket = connection.sock
    time.sleep(STALL_SECONDS + 0.5)
    body = json.dumps(LOMO)
    assert send_request(connection, "POST", f"{hub}/jobs?wait={2 * STALL_SECONDS}", body, headers) == 202
    assert connection.sock is original_socket


def test_client_that_finishes_a_rejected_upload_reads_the_response(api, connection):
    assert send_request(connection, "POST", "/v1/hubs/absent/model-output", iter_slowly(bytes(80))) in (401, 404)


@pytest.mark.postgres
def test_supervisor_survives_descriptor_exhaustion(tmp_path):
    command = [HUBSCORE_EXECUTABLE, "serve", "--port", "0", "--workers", "1"]
    environment = build_environment(data_dir=tmp_path / "data", admin_token=ADMIN_TOKEN)
    server = LoggedProcess(command, tmp_path / "log", environment)
    try:
        api, process = ServiceTestClient(server.url), psutil.Process(server.popen.pid)
        api.fetch_url("/readyz")
        pid_file = tmp_path / "data/postgres/postmaster.pid"
        postgres_pid = pid_file.read_text().split()[0]
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        for child in server.get_children():  # the worker and the API's children
            child.kill()
        wait_until(lambda: server.get_log_events("the supervisor failed; retrying"))
        wait_until(lambda: server.get_log_events("cannot start a child process"))
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        api.run_job(api.create_hub(ROWS, ORACLE), LOMO)
        assert pid_file.read_text().split()[0] == postgres_pid
    finally:
        server.popen.terminate()
        server.popen.wait()
