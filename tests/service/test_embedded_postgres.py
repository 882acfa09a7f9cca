"""The embedded Postgres is isolated to its data directory, and recovers from the deletion of its socket."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from hubscore.app.embedded_postgres import EmbeddedPostgres
from hubscore.schemas.errors import HubscoreError
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import (
    ADMIN_TOKEN,
    HUBSCORE_EXECUTABLE,
    LoggedProcess,
    ServiceTestClient,
    build_environment,
    wait_until,
)

pytestmark = pytest.mark.postgres


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def get_socket_directory(directory):
    return Path(conninfo_to_dict((directory / "database-url").read_text().strip())["host"])


def get_postmaster(directory):
    return psutil.Process(int((directory / "postgres/postmaster.pid").read_text().split()[0]))


def start_orphaned_server(directory):
    """Leave a server running with a one-row table, as a killed hubscore process would."""
    code = "import os, pathlib, sys; from hubscore.app.embedded_postgres import EmbeddedPostgres; "
    code += "EmbeddedPostgres(pathlib.Path(sys.argv[1])).__enter__(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, directory], check=True)
    execute_sql((directory / "database-url").read_text().strip(), "CREATE TABLE marker AS SELECT 1")
    return get_postmaster(directory)


def test_copy_of_a_running_data_directory_does_not_affect_the_original(tmp_path):
    with EmbeddedPostgres(tmp_path / "live") as live:
        execute_sql(live.url, "CREATE TABLE marker AS SELECT 1")
        server = get_postmaster(tmp_path / "live")
        subprocess.run(["cp", "-a", tmp_path / "live", tmp_path / "copy"], check=True)
        with EmbeddedPostgres(tmp_path / "copy") as copy:
            assert execute_sql(copy.url, "DELETE FROM marker RETURNING *") == [(1,)]
        assert execute_sql(live.url, "TABLE marker") == [(1,)] and get_postmaster(tmp_path / "live") == server


def test_symlink_to_a_running_data_directory_is_rejected(tmp_path):
    with EmbeddedPostgres(tmp_path / "live") as live:
        (tmp_path / "copy").mkdir()
        (tmp_path / "copy/postgres").symlink_to(tmp_path / "live/postgres")
        with pytest.raises(HubscoreError, match="another hubscore is using"), EmbeddedPostgres(tmp_path / "copy"):
            pass
        assert live.is_ready()


@pytest.mark.parametrize("socket_deleted", [False, True])
def test_orphaned_server_is_reused_or_restarted(tmp_path, socket_deleted):
    server = start_orphaned_server(tmp_path)
    if socket_deleted:
        shutil.rmtree(get_socket_directory(tmp_path))
    with EmbeddedPostgres(tmp_path) as cluster:
        assert execute_sql(cluster.url, "TABLE marker") == [(1,)]
        assert (get_postmaster(tmp_path) == server) != socket_deleted
    assert not (tmp_path / "postgres/postmaster.pid").exists()


def test_socket_directory_accessible_to_other_users_is_rejected(tmp_path):
    with EmbeddedPostgres(tmp_path) as cluster:
        shutil.rmtree(get_socket_directory(tmp_path))
        get_socket_directory(tmp_path).mkdir(mode=0o755)
        with pytest.raises(HubscoreError, match="no longer private"):
            cluster.start()


def test_service_recovers_when_its_socket_directory_is_deleted(tmp_path):
    env = build_environment(data_dir=tmp_path / "data", admin_token=ADMIN_TOKEN)
    server = LoggedProcess([HUBSCORE_EXECUTABLE, "serve", "--port", "0", "--workers", "1"], tmp_path / "log", env)
    try:
        api = ServiceTestClient(server.url)
        hub = api.create_hub(QUANTILES, ORACLE)
        shutil.rmtree(directory := get_socket_directory(tmp_path / "data"))
        wait_until(lambda: directory.exists() and api.get("/readyz").is_success)
        api.run_job(hub, LOMO)
    finally:
        server.send_signal(signal.SIGTERM)
        assert server.popen.wait(60) == 0
