"""Requests are isolated from each other. Locks and signals block the work, so no test depends on machine speed."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
from structlog.testing import capture_logs

from hubscore.app.api import request_body
from hubscore.app.api.main import create_app
from hubscore.app.settings import Settings
from hubscore.app.store.db import Database
from hubscore.app.store.migrate import migrate_database
from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ADMIN_TOKEN, ServiceTestClient, encode_csv, wait_until


@contextmanager
def hold_table_lock(stack, table, mode="ACCESS EXCLUSIVE"):
    """Lock `table`, and yield a function that counts the connections waiting for a table lock."""
    with psycopg.connect(stack.database_url) as connection:
        connection.execute(f"LOCK TABLE {table} IN {mode} MODE")
        yield lambda: stack.count_rows("pg_stat_activity", "datname = current_database() AND wait_event = 'relation'")


def send_raw_request(api, request_line, headers="", body=b""):
    """Start a request on a socket with a small receive buffer, and return the socket."""
    url, client = httpx.URL(api.url), socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((url.host, url.port))
    client.sendall(
        f"{request_line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n{headers}\r\n".encode() + body
    )
    return client


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_uploads_are_parsed_outside_the_serving_process(stack):
    server = stack.start_server()
    api = ServiceTestClient(server.url)
    page = f"{api.create_hub(QUANTILES)}/model-output"
    api.request_json("GET", page)
    hub, children = api.create_hub(), server.get_children()
    for child in children:
        child.suspend()
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(api.upload_rows, hub, QUANTILES)
        try:
            assert all(api.get(page).is_success for _ in range(50)) and not upload.done()
        finally:
            for child in children:
                child.resume()
        assert upload.result()["revision"] == 1


def test_fast_requests_overtake_blocked_ones(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    job = api.run_job(hub := api.create_hub(QUANTILES, ORACLE), LOMO)
    with ThreadPoolExecutor(4) as pool:
        with hold_table_lock(stack, "oracle_parts") as count_waiters:
            sorts = ("location", "-location", "oracle_value", "-oracle_value")
            blocked = [pool.submit(api.get_frame, f"{hub}/oracle-output", sort=key) for key in sorts]
            wait_until(lambda: count_waiters() >= 2)
            assert len(api.get_table(job, "importance/aggregate")) == QUANTILES["model_id"].n_unique()
            assert not any(future.done() for future in blocked)
        assert len({len(future.result()) for future in blocked}) == 1


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_work_stops_when_its_client_disconnects(stack, method):
    server = stack.start_server()
    api = ServiceTestClient(server.url)
    hub, body = api.create_hub(QUANTILES, ORACLE), encode_csv(QUANTILES.with_columns(value=1)) * (method == "POST")
    with hold_table_lock(stack, "oracle_parts") as count_waiters:
        table = "model-output" if body else "oracle-output"
        with send_raw_request(api, f"{method} {hub}/{table}", f"Content-Length: {len(body)}\r\n", body):
            wait_until(count_waiters)
            children = server.get_children()
        wait_until(lambda: any(map(has_exited, children)))
    assert api.request_json("GET", hub)["revision"] == 2 and api.get(f"{hub}/oracle-output").is_success


def test_stalled_clients_are_disconnected(stack):
    server = stack.start_server(client_stall_seconds=1)
    api = ServiceTestClient(server.url)
    hub = api.create_hub(rows := synthetic_hub(models=20, locations=20)[0])
    for number, query in enumerate(("format=csv", "limit=100000"), 1):
        with send_raw_request(api, f"GET {hub}/model-output?{query}") as client:
            wait_until(lambda number=number: server.output.count("stopped reading") == number)
            received = b"".join(iter(lambda client=client: client.recv(2**20), b""))
        assert received.startswith(b"HTTP/1.1 200") and not received.endswith(b"0\r\n\r\n")
    with send_raw_request(api, f"POST {hub}/model-output", "Content-Length: 1000\r\n", b"model_id") as client:
        assert client.recv(100).startswith(b"HTTP/1.1 408")
    assert len(api.get_frame(f"{hub}/model-output")) == len(rows)


def test_stalled_downloads_use_bounded_memory_and_do_not_block_other_requests(stack):
    server = stack.start_server(client_stall_seconds=600)
    api = ServiceTestClient(server.url)
    rows = synthetic_hub(models=20, locations=20)[0]
    hub, other = api.create_hub(rows), api.create_hub(rows.head(23_000))
    process = psutil.Process(server.popen.pid)
    initial_rss, statuses = process.memory_info().rss, []
    with ExitStack() as sockets:
        while b"503" not in statuses:
            client = sockets.enter_context(
                send_raw_request(api, f"GET {hub}/model-output?format=csv&horizon.max={9 + len(statuses)}")
            )
            statuses.append(client.recv(12)[-3:])
            assert len(statuses) < 60
        assert set(statuses[:20]) == {b"200"} and process.memory_info().rss - initial_rss < 768 * 2**20
        assert len(api.get_frame(f"{other}/model-output")) == 23_000 and len(api.get_frame(f"{hub}/submissions"))
    wait_until(lambda: api.get(f"{hub}/model-output?format=parquet").is_success)


def test_orphaned_spool_file_is_removed_at_startup(stack, tmp_path, monkeypatch):
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setenv("TMPDIR", str(spool))
    monkeypatch.setattr(request_body.tempfile, "tempdir", str(spool))
    server = stack.start_server()
    api = ServiceTestClient(server.url)
    with send_raw_request(api, f"POST {api.create_hub()}/model-output", "Content-Length: 1000\r\n", b"model_id"):
        (body,) = wait_until(lambda: [path for path in spool.iterdir() if path.stat().st_size])
        request_body.remove_orphaned_spool_files()
        server.kill()
    assert body.exists()
    ServiceTestClient(stack.start_server().url).request_json("GET", "/readyz")
    assert not body.exists()


def test_upload_reports_a_full_database_disk(stack):
    server = stack.start_server()
    api = ServiceTestClient(server.url)
    hub = api.create_hub()
    raise_statement = "RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'"
    stack.execute_sql(
        f"CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {raise_statement}; END $$"
    )
    stack.execute_sql("CREATE TRIGGER no_space BEFORE INSERT ON submissions FOR EACH ROW EXECUTE FUNCTION no_space()")
    assert "disk is full" in api.assert_error_response(
        507, "POST", f"{hub}/model-output", content=encode_csv(QUANTILES)
    )
    assert "disk is full" in server.output and api.request_json("GET", hub)["revision"] == 0
    stack.execute_sql("DROP TRIGGER no_space ON submissions")
    assert api.upload_rows(hub, QUANTILES)["revision"] == 1


def test_upload_reports_a_full_temporary_directory(stack, monkeypatch):
    migrate_database(db := Database(stack.database_url))
    full_device = Path("/dev/full").open("wb", buffering=0)  # noqa: SIM115
    monkeypatch.setattr(request_body.tempfile, "NamedTemporaryFile", lambda **_: full_device)
    app = create_app(Settings(**stack.settings), db)

    async def send_upload():
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(app), headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        async with app.router.lifespan_context(app), client:
            await client.put("http://api/v1/hubs/a")
            return await client.post("http://api/v1/hubs/a/model-output", content=encode_csv(QUANTILES))

    with capture_logs() as log_entries:
        response = asyncio.run(send_upload())
    db.engine.dispose()
    assert response.status_code == 507 and "No space left on device" in response.text
    assert any("No space left on device" in entry.get("error", "") for entry in log_entries)
