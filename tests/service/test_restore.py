"""A database restore under a running service reuses IDs and revision numbers. No cache or ETag may confuse them."""

import signal
import subprocess
import time

import polars as pl
import pytest

from hubscore.app.embedded_postgres import find_postgres_binaries
from hubscore.app.service.hub_loader import load_hub
from hubscore.app.store.db import Database
from hubscore.schemas.errors import GoneError
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ServiceTestClient, wait_until
from tests.support.predevals_cases import MODELS

HUB = "/v1/hubs/reused"
_IN_OTHER_TRANSACTION = "datname = current_database() AND pid <> pg_backend_pid() AND xact_start IS NOT NULL"


def run_postgres_client(stack, program, *arguments, **options):
    command = [find_postgres_binaries() / program, f"--dbname={stack.database_url}", *arguments]
    return subprocess.run(command, capture_output=True, check=True, **options).stdout


def dump_database(stack):
    return run_postgres_client(stack, "pg_dump", "--format=custom")


def restore_database(stack, dump):
    stack.execute_sql("DROP SCHEMA public, dashboard CASCADE; CREATE SCHEMA public")
    run_postgres_client(stack, "pg_restore", "--single-transaction", input=dump)


def pause_between_transactions(stack, process):
    """Stop `process` while it holds no lock, since the restore would wait for that forever."""

    def try_pause():
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.2)  # lets Postgres receive a statement that was already sent
        if stack.count_rows("pg_stat_activity", _IN_OTHER_TRANSACTION):
            process.send_signal(signal.SIGCONT)
            return False
        return True

    wait_until(try_pause)


def upload_team_rows(api, team):
    api.upload_rows(HUB, QUANTILES.with_columns(model_id=team + pl.col("model_id")))


def test_reused_hub_id_revision_and_job_id_get_new_responses(stack):
    api = ServiceTestClient(stack.start_server(analysis_delay_seconds=0).url)
    api.request_json("PUT", HUB, json={})
    api.request_json("PUT", f"{HUB}/oracle-output", content=ORACLE.write_csv())
    upload_team_rows(api, "common")
    analysis = api.request_json("PUT", f"{HUB}/analyses/a", json=LOMO)
    dump, etags = dump_database(stack), {}  # contains the analysis's queued run
    paths = [f"{HUB}/{name}" for name in ("model-output", "members", "revisions")] + ["/hubs/reused/data"]
    paths += [
        f"{HUB}/analyses/a/{name}" for name in ("importance", "importance/aggregate", "plot", "report", "history")
    ]
    stack.start_process("worker")
    api.request_json("GET", f"{HUB}/analyses/a", params={"wait": 120})
    for team, other_team in (("first", "second"), ("second", "first")):
        pause_between_transactions(stack, stack.processes[-1])  # keeps the worker's cache, and the run queued
        restore_database(stack, dump)
        upload_team_rows(api, team)
        stack.processes[-1].send_signal(signal.SIGCONT)
        status = api.request_json("GET", f"{HUB}/analyses/a", params={"wait": 120})
        assert (status["job_id"], status["revision"]) == (analysis["runs"][0]["id"], 3)
        for path in [*paths, f"{HUB}/analyses/a/headline"]:
            response = api.get(path, headers={"If-None-Match": etags.get(path, "")})
            assert response.status_code == 200 and other_team + MODELS[0][:3] not in response.text, path
            assert path not in paths or team + MODELS[0] in response.text, path
            etags[path] = response.headers["etag"]
        api.submit_job(
            HUB, {**LOMO, "filter": {"model_id": [team + model for model in MODELS]}}
        )  # validated by the API
        api.run_job(HUB, LOMO)


def test_reused_ids_do_not_extend_a_session_or_a_lazy_read_to_another_hub(stack):
    api = ServiceTestClient(stack.start_server().url)
    dump, browser, db = dump_database(stack), api.with_token(None), Database(stack.database_url)
    hub = api.create_hub(QUANTILES)
    browser.post("/sign-in", data={"token": api.create_token(hub, "read")})
    assert browser.get(f"{hub}/model-output").status_code == 200
    with db.connect() as connection:
        loaded = load_hub(db, connection, 1, 1)
    restore_database(stack, dump)
    api.request_json("PUT", HUB, json={})
    upload_team_rows(api, "other")
    api.create_token(HUB, "read")
    assert stack.execute_sql("SELECT id, hub_id FROM tokens") == [(1, 1)]
    assert browser.get(f"{HUB}/model-output").status_code == 401
    assert set(api.get_frame(f"{HUB}/model-output")["model_id"]) == {f"other{model}" for model in MODELS}
    with pytest.raises(GoneError, match="restore"):
        loaded.read_forecasts(loaded.inventory, [])
    db.engine.dispose()
