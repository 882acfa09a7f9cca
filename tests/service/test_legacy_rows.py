"""Migration 0009, which converts the rows of earlier releases.

Both release dumps contain the hubs `toy` and `calibration`, built by the same requests. So the converted rows of 0003
can be compared with the rows that 0007 wrote.
"""

import gzip
import json

import pytest

from hubscore.app.store import hubs, submissions
from hubscore.app.store.db import Database
from hubscore.app.store.migrate import migrate_database
from tests.support.datasets import ROOT
from tests.support.harness import ServiceStack, ServiceTestClient, encode_parquet

TOY = "/v1/hubs/toy"


def restore_dump(stack, release):
    stack.execute_sql(gzip.decompress((ROOT / f"tests/releases/{release}/database.sql.gz").read_bytes()).decode())


def migrate_stack(stack):
    migrate_database(db := Database(stack.database_url))
    db.engine.dispose()


def set_tasks(stack, round_entry):
    stack.execute_sql("UPDATE hub_configs SET tasks = %s WHERE hub_id = 1", json.dumps({"rounds": [round_entry]}))


def build_model_tasks(**values):
    task_ids = {name: {"required": None, "optional": listed} for name, listed in values.items()}
    return [{"task_ids": task_ids, "output_type": {"quantile": {"output_type_id": {"required": [0.25, 0.5, 0.75]}}}}]


@pytest.fixture(scope="module")
def migrated(cluster, tmp_path_factory):
    """The migrated databases of releases 0003 and 0007."""
    stacks = [ServiceStack(cluster, tmp_path_factory.mktemp("legacy")) for _ in range(2)]
    for stack, release in zip(stacks, ("0003", "0007"), strict=True):
        restore_dump(stack, release)
        migrate_stack(stack)
    return stacks


def test_inventories_equal_those_of_a_new_upload(migrated):
    db = Database(migrated[0].database_url)
    with db.connect() as connection:
        for hub in hubs.list_visible_hubs(connection, True, None):
            config = hubs.get_config(connection, hub.id, hub.revision)
            stored = submissions.list_submissions(connection, hub.id, hub.revision)
            forecasts = submissions.load_forecasts(connection, [row.id for row in stored]).with_columns(_file=None)
            expected = {item.key: item.contents for item in submissions.split_forecasts(forecasts, config)}
            assert {row.key: row.contents for row in stored} == expected
    db.engine.dispose()
    assert not migrated[0].count_rows("submissions", "json_array_length(contents -> 0) <> 6")


def test_summaries_have_the_keys_of_the_later_release(migrated):
    query = "SELECT summary FROM jobs WHERE hub_id <= 2 AND status = 'succeeded' ORDER BY created_at"
    converted, recorded = (stack.execute_sql(query) for stack in migrated)
    assert len(converted) >= 6
    for (actual,), (expected,) in zip(converted, recorded, strict=True):
        assert actual.keys() == expected.keys() - {"membership"}
        for key in ("task_columns", "round_column", "target_column", "round_order", "left_out", "exclusions"):
            assert actual.get(key) == expected.get(key)
        assert ("validation" in actual) == ("optimal_n" in actual)


@pytest.mark.parametrize(
    ("objective", "selected", "full", "gain"),
    [("wis", -3, -4, 0.25), ("r2_bias", 0.5, 0.75, -0.25), ("wis", -4, -4, 0), ("wis", None, None, None)],
)
def test_validation_is_derived_from_holdout_scores(stack, objective, selected, full, gain):
    restore_dump(stack, "0003")
    scores = {"objective": objective, "optimal_holdout_score": selected, "diagnostics_holdout_score": full}
    condition = "kind = 'subset' AND hub_id = 1"
    stack.execute_sql(f"UPDATE jobs SET summary = summary::jsonb || %s WHERE {condition}", json.dumps(scores))
    migrate_stack(stack)
    ((validation,),) = stack.execute_sql(f"SELECT summary -> 'validation' FROM jobs WHERE {condition}")
    unknown = {"lower": None, "upper": None, "n_rounds": None, "splits": []}
    assert validation == (None if gain is None else {"gain": gain, **unknown})


def test_observation_counts_equal_the_recorded_ones_and_unknown_values_stay_null(migrated):
    counts = "observations_added, observations_changed, observations_removed"
    query = f"SELECT {counts} FROM revisions WHERE hub_id <= 2 ORDER BY hub_id, revision"
    converted, recorded = (stack.execute_sql(query) for stack in migrated)
    assert converted == recorded and any(changed for _, changed, _ in converted)
    assert not migrated[0].count_rows("revisions", "made_at IS NOT NULL")
    assert not migrated[0].count_rows("submissions", "pushed IS NOT NULL")


def test_idempotency_keys_match_requests_without_default_values(stack):
    restore_dump(stack, "0003")
    stack.execute_sql("UPDATE jobs SET idempotency_key = id WHERE analysis_id IS NULL")
    api = ServiceTestClient(stack.start_server().url)
    for hub in (TOY, "/v1/hubs/calibration"):
        for key, stored in stack.execute_sql(
            "SELECT idempotency_key, request FROM jobs JOIN hubs h ON h.id = hub_id"
            " WHERE name = %s AND idempotency_key IS NOT NULL",
            hub.rsplit("/")[-1],
        ):
            request = {name: stored[name] for name in ("kind", "output_type", "filter")}
            request |= {"likelihoods": stored["likelihoods"], "min_n": 1} if hub != TOY else {}
            path, headers = f"{hub}/jobs", {"Idempotency-Key": key}
            assert api.request_json("POST", path, json=request, headers=headers)["id"] == key
            api.assert_error_response(422, "POST", path, json={**request, "n_last": 1}, headers=headers)


def test_columns_are_converted_in_a_new_revision(stack):
    restore_dump(stack, "0003")
    model_tasks = build_model_tasks(location=["01", "02", "25"])
    set_tasks(stack, {"round_id_from_variable": False, "round_id": "winter", "model_tasks": model_tasks})
    api = ServiceTestClient(stack.start_server().url)
    info = api.request_json("GET", TOY)
    assert (info["revision"], info["round_column"], info["rounds"]) == (6, "round_id", ["winter"])
    assert info["non_members"] == ["elm-renewal"]
    before, after = (api.get_frame(f"{TOY}/model-output", revision=revision) for revision in (5, 6))
    assert "round_id" not in before and sorted(after[before.columns].rows(), key=str) == sorted(before.rows(), key=str)
    assert api.get_frame(f"{TOY}/revisions")["submissions_added"][-1] == len(info["models"])
    assert api.request_json("PUT", TOY, json={"tasks": info["tasks"]})["revision"] == 6
    assert api.request_json("POST", f"{TOY}/model-output", content=encode_parquet(before))["revision"] == 6


def test_hub_that_contradicts_its_tasks_json_is_unchanged(stack):
    restore_dump(stack, "0003")
    model_tasks = build_model_tasks(horizon=[0, 1], target_end_date=[True, False])
    set_tasks(stack, {"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": model_tasks})
    query = "SELECT id, removed_in, (SELECT max(revision) FROM hubs) FROM submissions ORDER BY id"
    before = stack.execute_sql(query)
    migrate_stack(stack)
    assert stack.execute_sql(query) == before
