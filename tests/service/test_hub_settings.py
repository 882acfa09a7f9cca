"""A hub's metadata, members, ensemble, `ignore` and observations, through the API."""

import polars as pl
import pytest

from hubscore.engine import synthetic_hub
from tests.support.checkouts import (
    WEEKS,
    build_forecasts,
    build_model_task,
    build_observations,
    build_round_entry,
    build_task_grid,
    build_tasks_config,
    concat_models,
)
from tests.support.harness import encode_csv, encode_parquet

ROUND_EVIDENCE = {"round": WEEKS[1], "n_rounds": 2, "added": [], "removed": []}
TASKS = build_task_grid(targets=("flu", "rsv"))
ROWS = concat_models(
    ant_a=build_forecasts(TASKS, 60), bee_b=build_forecasts(TASKS, 98), cat_c=build_forecasts(TASKS, 204)
)
DESIGNATED = {"designated_model": True}


@pytest.fixture
def small_hub(api):
    return api.create_hub(ROWS, build_observations(TASKS, 100))


def get_job_models(api, hub, **options):
    return api.run_job(hub, {"kind": "importance", **options})["summary"]["models"]


def test_each_setting_increments_revision_once_and_round_trips(api, small_hub):
    settings = {
        "target_data": {"date_col": "target_end_date"},
        "ensemble": {"model_id": "cat-c", "ensemble_fun": "simple_ensemble", "agg_fun": "median"},
        "baseline": "ant-a",
        "ignore": [{"location": ["south", None], "horizon": {"min": 3}}],
    }
    evidence = {"agreement": 0, "unexplained_rounds": WEEKS[:2], **ROUND_EVIDENCE}
    for revision, (name, value) in enumerate(settings.items(), 3):
        info = api.request_json("PUT", small_hub, json={name: value})
        assert info["revision"] == revision == api.request_json("PUT", small_hub, json={name: info[name]})["revision"]
        assert info[name] == (value | evidence if name == "ensemble" else value)
    job = api.run_job(small_hub, {"kind": "importance"})
    assert (job["request"]["agg_fun"], job["summary"]["models"]) == ("median", ["ant-a", "bee-b"])
    info = api.request_json("PUT", small_hub, json=dict.fromkeys(settings))
    assert [info[name] for name in settings] == [None, None, None, []]


def test_contributors_are_never_stored(api, shared, small_hub):
    person = {"model_contributors": [{"name": "A. Person", "email": "person@example.org"}], "team_name": "Ants\nInc"}
    info = api.request_json("PUT", small_hub, json={"models": {"ant-a": DESIGNATED | person}})
    assert info["model_metadata"] == {"ant-a": {"team_name": "Ants Inc", "designated_model": True}}
    assert not shared.count_rows("hub_configs c", "c::text LIKE %s", "%person@%")


def test_first_designation_is_retroactive_and_later_change_is_not(api, small_hub):
    api.request_json("PUT", small_hub, json={"models": {"ant-a": DESIGNATED, "bee-b": DESIGNATED}})
    api.request_json(
        "PUT",
        small_hub,
        json={"models": {"ant-a": {"designated_model": False}, "bee-b": DESIGNATED, "cat-c": DESIGNATED}},
    )
    assert get_job_models(api, small_hub) == ["ant-a", "bee-b", "cat-c"] and get_job_models(
        api, small_hub, revision=3
    ) == [
        "ant-a",
        "bee-b",
    ]


def test_ensemble_is_inferred_when_forecasts_are_added_or_withdrawn(api, small_hub):
    metadata = dict.fromkeys(["ant-a", "bee-b", "cat-c"], DESIGNATED) | {
        "org-ensemble": {"ensemble_of_hub_models": True}
    }
    assert api.request_json("PUT", small_hub, json={"models": metadata})["ensemble"] is None
    api.upload_rows(small_hub, concat_models(org_ensemble=build_forecasts(TASKS, 98)))
    expected = {"model_id": "org-ensemble", "ensemble_fun": "simple_ensemble", "agg_fun": "median", "agreement": 1}
    assert api.request_json("GET", small_hub)["ensemble"] == expected | {"unexplained_rounds": [], **ROUND_EVIDENCE}
    api.request_json("DELETE", f"{small_hub}/model-output", params={"model_id": "org-ensemble"})
    assert api.run_job(small_hub, {"kind": "importance"})["request"]["agg_fun"] == "mean"
    assert api.run_job(small_hub, {"kind": "importance", "revision": 4})["request"]["agg_fun"] == "median"


def test_member_list_overrides_membership_in_its_rounds(api, small_hub):
    lines = "Round;Target;Model ID\n02.11.2024;;ant-a\n02.11.2024;;bee-b\n02.11.2024;rsv;cat-c\n02.11.2024;rsv;dog-d\n"
    response = api.request_json("PUT", f"{small_hub}/members", content=lines)
    assert (response["revision"], response["removed"]) == (3, 1) and "dog-d" in response["warnings"][0]["detail"]
    rows = api.get_table(api.run_job(small_hub, {"kind": "importance"}), "importance", model_id="cat-c")
    assert rows["importance"].is_null().to_list() == [True, False, False, False]
    exported = api.fetch_url(f"{small_hub}/members", format="csv").content
    assert (
        api.request_json("PUT", f"{small_hub}/members", content=exported)["removed"] == 0
        and exported.count(b"\n") == 12
    )
    assert api.request_json("DELETE", f"{small_hub}/members")["added"] == 1
    assert "columns must be" in api.assert_error_response(
        422, "PUT", f"{small_hub}/members", content="round,team\n1,a\n"
    )


def test_ignored_forecasts_are_excluded_from_every_job_and_listed(api, small_hub):
    api.request_json(
        "PUT",
        small_hub,
        json={
            "ignore": [{"model_id": ["cat-c"], "target": ["flu"]}, {"target": ["rsv"], "target_end_date": [WEEKS[2]]}]
        },
    )
    for kind in ("scores", "importance"):
        job = api.run_job(small_hub, {"kind": kind})
        assert (
            api.get_table(job, "exclusions")["reason"].to_list() == ["ignored"] * 5 and job["summary"]["n_tasks"] == 3
        )
    assert "unknown column 'place'" in api.assert_error_response(
        422, "PUT", small_hub, json={"ignore": [{"place": ["x"]}]}
    )


def test_tasks_json_added_after_forecasts_migrates_targets_rounds_and_types(api):
    first = (
        build_task_grid(1, targets=("flu", "rsv"))
        .rename({"target": "outcome"})
        .with_columns(masks=True, plan=pl.lit("a"))
    )
    second = first.with_columns(plan=pl.lit("b"))
    hub = api.create_hub(
        concat_models(ant_a=build_forecasts(pl.concat([first, second]), 90)).with_columns(masks=pl.lit("TRUE")),
        build_observations(first.drop("plan"), 100),
    )
    entries = [
        build_round_entry(build_model_task(tasks, keys=["outcome"]), name=name)
        for name, tasks in (("r9", first), ("r10", second))
    ]
    info = api.request_json("PUT", hub, json={"tasks": {"rounds": entries}})
    assert (info["rounds"], info["targets"], info["task_columns"]["masks"]) == (
        ["r9", "r10"],
        ["flu", "rsv"],
        "logical",
    )
    rows = api.get_table(api.run_job(hub, {"kind": "scores", "n_last": 1}), "scores")
    assert rows.select("plan", "outcome", "masks").rows() == [("b", "flu", True), ("b", "rsv", True)]
    assert set(api.get_frame(f"{hub}/model-output", **{"round_id.max": "r9"})["round_id"]) == {"r9"}
    assert api.upload_rows(hub, concat_models(ant_a=build_forecasts(second, 90)))["revision"] == info["revision"]
    assert set(api.get_frame(f"{hub}/model-output", revision=2)["masks"]) == {"TRUE"}


def test_decimal_task_ids_are_stored_as_labels_and_not_as_results(api):
    tasks = pl.concat([build_task_grid().with_columns(dose=dose) for dose in (0.5, 10.0)])
    hub = api.create_hub(
        concat_models(ant_a=build_forecasts(tasks, 60), bee_b=build_forecasts(tasks, 98)),
        build_observations(tasks, 100),
        tasks=build_tasks_config(tasks),
    )
    job = api.run_job(hub, {"kind": "importance"})
    assert api.get_table(job, "importance/aggregate", by="dose").select("dose", "n").rows() == [(0.5, 4), (10.0, 4)]


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(("source", "column"), [("oracle-output", "oracle_value"), ("time-series", "observation")])
def test_versions_are_retained_and_unchanged_file_creates_no_revision(api, method, source, column):
    hub = api.create_hub(ROWS)

    def upload_version(value, week):
        return api.request_json(
            method, f"{hub}/{source}", content=encode_csv(build_observations(TASKS, value, column, as_of=WEEKS[week]))
        )

    assert [upload_version(value, week)["revision"] for value, week in ((100, 3), (100, 4), (100, 6), (110, 7))] == [
        2,
        2,
        2,
        3,
    ]
    api.request_json(
        "POST", f"{hub}/{source}", content=encode_csv(build_observations(TASKS, 90, column, as_of=WEEKS[5]))
    )
    versions = api.get_frame(f"{hub}/{source}", versions="all", target="flu", target_end_date=WEEKS[1])
    assert versions.select("as_of", column).rows() == [
        (WEEKS[3], 100),
        (WEEKS[5], 90),
        (WEEKS[6], 100),
        (WEEKS[7], 110),
    ]
    assert (
        api.get_frame(f"{hub}/{source}")[column].to_list() == [110] * 4
        and api.request_json("GET", hub)["n_observations"] == 4
    )
    for week, error in ((4, 40), (5, 30), (7, 50)):
        job = api.run_job(hub, {"kind": "scores", "as_of": WEEKS[week]})
        assert api.get_table(job, "scores", model_id="ant-a")["ae_median"].to_list() == [error] * 4


def test_weekly_oracle_uploads_use_little_more_storage_than_one_upload(api, shared):
    _, oracle = synthetic_hub(models=1, locations=200, rounds=40)
    day, weekly_hub = pl.col("target_end_date"), api.create_hub()
    for last in oracle["target_end_date"].unique().sort():
        snapshot = oracle.filter(day <= last).with_columns(pl.col("oracle_value") - (day == last), as_of=last)
        api.request_json("POST", f"{weekly_hub}/oracle-output", content=encode_parquet(snapshot))
    query = "SELECT sum(length(observations)) FROM oracle_parts p JOIN hubs h ON h.id = hub_id WHERE name = %s"
    weekly_bytes, single_bytes = (
        shared.execute_sql(query, hub.split("/")[-1])[0][0] for hub in (weekly_hub, api.create_hub(oracle=snapshot))
    )
    assert weekly_bytes < 4 * single_bytes
    assert (
        api.get_frame(f"{weekly_hub}/oracle-output")
        .drop("as_of")
        .equals(api.get_frame(f"{api.create_hub(oracle=snapshot)}/oracle-output").drop("as_of"))
    )
