"""DELETE /v1/hubs/{hub}/revisions erases what only earlier revisions contain."""

import random
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from hubscore.app.store import blobs
from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES, ROWS
from tests.support.harness import ENDLESS_JOB, ServiceTestClient, encode_csv, lock_table, wait_until
from tests.support.predevals_cases import MODELS, infer_tasks_json, make_config_yaml

TABLES = ("model-output", "oracle-output", "time-series", "submissions", "members")
SECRET = "c0nfidential"


def erase_revisions(api, hub, before=None):
    before = api.request_json("GET", hub)["revision"] if before is None else before
    api.request_json("DELETE", f"{hub}/revisions", params={"before": before})
    return before


def find_tables_containing(stack, text):
    """Search every column of every table for `text`, including the content of compressed blobs."""

    def decode_value(table, value):
        if not isinstance(value, bytes):
            return str(value)
        return blobs.decode_tables([value]).write_json() if table in ("submissions", "oracle_parts") else str(value)

    tables = [name for (name,) in stack.execute_sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    return {
        table
        for table in tables
        if any(text in decode_value(table, value) for row in stack.execute_sql(f"TABLE {table}") for value in row)
    }


def test_private_data_is_gone_from_every_table_and_cache(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, analysis_delay_seconds=0).url)
    model, oracle = f"{SECRET}-model", ORACLE.filter(output_type="quantile")
    rows = pl.concat([QUANTILES, QUANTILES.filter(model_id=MODELS[0]).with_columns(model_id=pl.lit(model))])
    metadata = {name: {"designated_model": True} for name in MODELS}
    hub = api.create_hub(rows, oracle, tasks=infer_tasks_json(rows), models={**metadata, model: metadata[MODELS[0]]})
    other_job = api.run_job(other_hub := api.create_hub(QUANTILES, ORACLE), LOMO)
    api.request_json(
        "POST", f"{hub}/oracle-output", content=encode_csv(oracle[0].with_columns(location=pl.lit(SECRET)))
    )
    job = api.run_job(hub, LOMO)
    api.request_json("PUT", f"{hub}/analyses/a", json=LOMO, params={"wait": 120})
    api.request_json("PUT", f"{hub}/predevals", content=make_config_yaml(), params={"wait": 120})
    stack.execute_sql("UPDATE history SET round = '2000-01-01'")  # so that later runs do not replace the entry
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": model})
    api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(oracle))
    api.request_json("PUT", hub, json={"models": metadata})
    api.request_json("GET", f"{hub}/analyses/a", params={"wait": 120})
    api.request_json("GET", f"{hub}/predevals", params={"wait": 120})
    old_paths = [f"{hub}/{name}?revision={job['revision']}" for name in (*TABLES, "revisions")]
    paths = [*old_paths, f"{hub}/revisions", f"{hub}/analyses/a/history", job["links"]["importance"]]
    etags = {path: api.fetch_url(path).headers["etag"] for path in paths}
    expected = {"submissions", "oracle_parts", "hub_configs", "jobs", "result_tables", "history"}
    assert find_tables_containing(stack, SECRET) >= expected

    erase_revisions(api, hub)
    assert not find_tables_containing(stack, SECRET) and stack.has_consistent_results()
    for path, etag in etags.items():
        response = api.get(path, headers={"If-None-Match": etag})
        assert response.status_code == (410 if path in old_paths else 404 if "/jobs/" in path else 200), path
        assert SECRET not in response.text, path
    assert "was erased" in api.assert_error_response(410, "POST", f"{hub}/jobs", json={**LOMO, "revision": 0})
    assert len(api.get_table(other_job, "importance")) and len(api.get_frame(f"{other_hub}/revisions")) == 2


@pytest.mark.parametrize("seed", range(2))
def test_later_revisions_read_as_before(api, seed):
    generator, hub = random.Random(seed), api.create_hub(QUANTILES, ORACLE)
    for step in range(10):
        rows = ORACLE.sample(fraction=0.6, seed=generator.randrange(1000))
        rows = rows.with_columns(pl.col("oracle_value").cast(float) + step * (pl.col("output_type") == "quantile"))
        api.request_json(generator.choice(["PUT", "POST"]), f"{hub}/oracle-output", content=encode_csv(rows))
        if step % 3 == 0:
            model = generator.choice(MODELS)
            api.upload_rows(hub, QUANTILES.filter(model_id=model).with_columns(pl.col("value").cast(float) + step + 1))
            api.request_json("PUT", hub, json={"non_members": [model]})
    info, log = api.request_json("GET", hub), api.get_frame(f"{hub}/revisions")
    last = info["revision"]

    def read_revision(revision):
        tables = [api.get_frame(f"{hub}/{name}", revision=revision) for name in TABLES]
        return [
            table.write_csv()
            for table in (*tables, api.get_frame(f"{hub}/oracle-output", revision=revision, versions="all"))
        ]

    expected = {revision: read_revision(revision) for revision in (last - 8, last - 4, last - 3, last)}
    for before in (last - 8, last - 4, last):
        erase_revisions(api, hub, before)
        assert all(read_revision(revision) == tables for revision, tables in expected.items() if revision >= before)
        assert api.request_json("GET", hub) == {**info, "first_revision": before}
        remaining, columns = api.get_frame(f"{hub}/revisions"), pl.col("revision", "made_at", "^.*observations.*$")
        assert remaining[1:].equals(log[before:]) and remaining[0].select(columns).equals(
            log[before - 1].select(columns)
        )
    api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(ORACLE))
    assert api.request_json("GET", hub)["n_observations"] == len(ORACLE)


def test_before_is_validated_and_erasure_is_idempotent(api, hub):
    for params in ({}, {"before": -1}, {"before": 3}, {"before": 10**30}):
        api.assert_error_response(422, "DELETE", f"{hub}/revisions", params=params)
    for before in (0, 2, 2, 1):
        erase_revisions(api, hub, before)
    assert api.get_frame(f"{hub}/revisions")["revision"].to_list() == [2]


def test_analyses_that_lose_their_served_run_run_again(api, hub):
    api.request_json("PUT", hub, json={"tasks": infer_tasks_json(ROWS)})
    api.request_json("PUT", f"{hub}/predevals", content=make_config_yaml(), params={"wait": 120})
    for name in ("stale", "current"):
        api.request_json("PUT", f"{hub}/analyses/{name}", json=LOMO, params={"wait": 120})
    api.request_json("PUT", hub, json={"non_members": MODELS[:1]})
    stale, current = (api.request_json("GET", f"{hub}/analyses/{name}?wait=120") for name in ("stale", "current"))
    api.request_json("DELETE", f"/v1/jobs/{stale['job_id']}")
    before = erase_revisions(api, hub)
    for path in ("analyses/stale", "predevals"):
        status = api.request_json("GET", f"{hub}/{path}?wait=120")
        assert (status["revision"], status["stale"]) == (before, False)
    assert [run["id"] for run in api.request_json("GET", f"{hub}/analyses/current")["runs"]] == [current["job_id"]]


def test_running_job_of_an_erased_revision_stops(api, shared):
    hub = api.create_hub(*synthetic_hub(models=12, locations=2, rounds=4))
    job, log_offset = api.submit_job(hub, ENDLESS_JOB), len(shared.server.output)
    wait_until(lambda: api.get_job(job)["status"] == "running")
    api.request_json("PUT", hub, json={"non_members": MODELS[:1]})
    queued = api.submit_job(hub, LOMO)
    erase_revisions(api, hub)
    api.assert_error_response(404, "GET", job["links"]["self"])
    assert api.get_job(queued, wait=60)["status"] == "succeeded"
    assert "Traceback" not in shared.server.output[log_offset:]


def test_job_posted_during_erasure_is_rejected(api, shared, hub):
    def wait_for_blocked_sessions(count):
        condition = "wait_event_type = 'Lock' AND datname = current_database()"
        wait_until(lambda: shared.count_rows("pg_stat_activity", condition) >= count)

    with ThreadPoolExecutor() as pool:
        with lock_table(shared, "history"):
            erasure = pool.submit(erase_revisions, api, hub, 2)
            wait_for_blocked_sessions(1)
            assert len(api.get_frame(f"{hub}/model-output", revision=1))  # nothing is erased before the commit
            posted = pool.submit(api.post, f"{hub}/jobs", json={**LOMO, "revision": 1})
            wait_for_blocked_sessions(2)
        assert erasure.result() and posted.result().status_code == 410
