"""A push is one atomic, ordered snapshot, and a careless one damages nothing."""

import hashlib
import os
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from hubscore.engine import read_hub
from hubscore.schemas.pushes import MAX_BATCH_BYTES
from tests.support.checkouts import (
    ORACLE_PATH,
    SERIES_PATH,
    WEEKS,
    PushedCheckout,
    build_forecasts,
    build_hub_files,
    build_observations,
    build_submission_files,
    build_task_grid,
    build_tasks_config,
    concat_models,
    write_files,
)
from tests.support.git_repositories import commit_files, run_git
from tests.support.harness import ServiceTestClient, wait_until

CENTRES = {"ant-a": 60, "bee-b": 98, "cat-c": 204}
ANT_FILE = f"model-output/ant-a/{WEEKS[0]}-ant-a.csv"


@pytest.fixture
def checkout(api, tmp_path):
    return PushedCheckout(api, write_files(tmp_path / "hub", build_hub_files(CENTRES)))


def clone_checkout(checkout, name, *options):
    run_git(checkout.directory.parent, "clone", *options, checkout.directory.as_uri(), name)
    return PushedCheckout(checkout.api, checkout.directory.with_name(name), checkout.name)


def get_errors(checkout, model="ant-a", **options):
    job = checkout.api.run_job(checkout.hub, {"kind": "scores", **options})
    return checkout.api.get_table(job, "scores", model_id=model)["ae_median"].to_list()


def test_settings_forecasts_and_observations_change_in_one_revision(checkout):
    checkout.push()
    assert checkout.get_info()["revision"] == 1
    files = build_hub_files({"ant-a": 61, "dog-d": 5}, build_task_grid(3), {"dog-d": {"designated_model": True}})
    checkout.push(files | {f"model-output/bee-b/{WEEKS[0]}-bee-b.csv": None})
    last = checkout.api.get_frame(f"{checkout.hub}/revisions").row(-1, named=True)
    assert (last["revision"], last["settings"]) == (2, "tasks, models")
    assert [last[f"submissions_{change}"] for change in ("added", "changed", "removed")] == [4, 2, 1]
    assert last["observations_added"] == 1


@pytest.mark.parametrize("has_tasks", [True, False])
def test_checkout_of_another_hub_is_refused_unless_forced(checkout, tmp_path, has_tasks):
    checkout.push()
    files = build_hub_files({"oak-x": 5}, build_task_grid(targets=("deaths",)))
    files |= {} if has_tasks else {"hub-config/tasks.json": None}
    other, before = PushedCheckout(checkout.api, tmp_path / "other", checkout.name), checkout.get_info()
    assert "has the targets deaths, but the hub has flu" in other.push(files, "--prune", code=1)
    assert checkout.get_info() == before
    other.push({}, "--force", "--keep")
    assert checkout.get_info()["targets"] == ["deaths", "flu"]


def test_observations_of_another_hub_are_refused(checkout, tmp_path):
    checkout.push()
    files = {
        "model-output/README.md": "",
        SERIES_PATH: build_observations(build_task_grid(targets=("deaths",)), 1, "observation"),
    }
    assert "has the targets deaths" in PushedCheckout(checkout.api, tmp_path / "other", checkout.name).push(
        files, code=1
    )


def test_checkout_of_another_repository_is_refused(checkout):
    def build_admin(repository):
        return {"hub-config/admin.json": {"repository": repository}}

    checkout.push(build_admin({"host": "github", "owner": "Agency", "name": "flu-hub"}))
    checkout.push(build_admin("https://example.org/agency/flu-hub.git"))
    assert "pushed from agency/flu-hub" in checkout.push(build_admin({"owner": "agency", "name": "other"}), code=1)
    checkout.push({}, "--force")
    checkout.push()


@pytest.mark.parametrize(("options", "second_day"), [((), WEEKS[0]), (("--depth=1",), WEEKS[1])])
def test_older_commit_changes_nothing_unless_forced(checkout, options, second_day):
    """A full clone shows the ancestry, even of commits with equal times; a shallow one has only the time."""
    commit_files(checkout.directory, {})
    older = clone_checkout(checkout, "older", *options)
    commit_files(checkout.directory, build_hub_files({"ant-a": 70}), second_day)
    newer = clone_checkout(checkout, "newer", *options)
    newer.push()
    assert "Nothing was changed" in older.push() and get_errors(checkout) == [30, 30]
    older.push({}, "--force")
    assert get_errors(checkout) == [40, 40]
    newer.push()
    assert get_errors(checkout) == [30, 30]


def test_commit_dated_in_the_future_blocks_no_descendant(checkout):
    commit_files(checkout.directory, {}, "2062-01-01")
    checkout.push()
    commit_files(checkout.directory, build_hub_files({"ant-a": 70}))
    checkout.push()
    assert get_errors(checkout) == [30, 30]


def test_concurrent_pushes_end_at_the_newest_commit(checkout):
    clones = []
    for week in range(4):
        metadata = {model: {"designated_model": index != week % 3} for index, model in enumerate(CENTRES)}
        commit_files(checkout.directory, build_hub_files({"ant-a": 60 + week}, metadata=metadata), WEEKS[week])
        clones.append(clone_checkout(checkout, f"clone-{week}"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(PushedCheckout.push, clones))
    assert get_errors(checkout) == [37, 37]
    assert checkout.get_info()["model_metadata"] == read_hub(checkout.directory).config.models


def test_sparse_checkout_withdraws_nothing(checkout):
    commit_files(checkout.directory, {SERIES_PATH: build_observations(build_task_grid(), 200, "observation")})
    checkout.push()
    before = checkout.get_info()
    run_git(checkout.directory, "sparse-checkout", "set", "--no-cone", "/*", "!ant-a/", "!oracle-output.csv")
    assert not (checkout.directory / ANT_FILE).exists()
    checkout.push({}, "--prune")
    assert checkout.get_info() == before


@pytest.mark.parametrize(
    "files",
    [
        {ANT_FILE: ""},
        {ANT_FILE: build_forecasts(build_task_grid(1), 1).clear()},
        {"hub-config/admin.json": {"file_format": ["arrow"]}},
        {ANT_FILE: None, ANT_FILE.replace("ant-a/", "ant-a/old/"): "moved"},
    ],
    ids=["zero bytes", "header only", "narrower file_format", "subdirectory"],
)
def test_skipped_file_keeps_its_submission(checkout, files):
    checkout.push()
    expected = checkout.get_info()
    if admin := files.get("hub-config/admin.json"):  # the formats are a setting too
        expected |= {"revision": 2, "validation": admin}
    assert "skipped" in checkout.push(files, "--prune") and checkout.get_info() == expected


def test_unlisted_round_is_refused_unless_it_is_an_old_season(checkout):
    def build_file(day):
        return build_submission_files(
            "ant-a", build_forecasts(build_task_grid(1), 1).with_columns(reference_date=pl.lit(day))
        )

    output = checkout.push(build_file("2062-01-07") | build_file("2020-01-04"), code=1)
    assert "tasks.json does not list the round 2062-01-07" in output
    assert checkout.get_info()["rounds"] == ["2020-01-04", *WEEKS[:2]]
    (rows,) = build_file("2062-01-07").values()
    upload = {"content": concat_models(ant_a=rows).write_csv()}
    assert "2062-01-07" in checkout.api.assert_error_response(422, "POST", f"{checkout.hub}/model-output", **upload)


def test_refused_file_is_accepted_once_tasks_json_lists_its_round(checkout):
    checkout.push(build_submission_files("ant-a", build_forecasts(build_task_grid(3), 60)), code=1)
    checkout.push({"hub-config/tasks.json": build_tasks_config(build_task_grid(3))})
    assert checkout.get_info()["rounds"] == WEEKS[:3]


def test_relaxed_bounds_admit_the_forecasts_that_were_left_out(checkout):
    tasks = build_task_grid(locations=("north", "south"))
    rows = build_forecasts(tasks[:2], 60).with_columns(pl.col("value") - 100 * (pl.col("location") == "south"))
    assert "left out" in checkout.push({ANT_FILE: rows, "hub-config/tasks.json": build_tasks_config(tasks)})
    unbounded = {"quantile": {"output_type_id": {"required": [0.25, 0.5, 0.75]}}}
    assert "1 forecasts added" in checkout.push({"hub-config/tasks.json": build_tasks_config(tasks, unbounded)})
    assert checkout.api.request_json("GET", f"{checkout.hub}/refusals") == {"refusals": []}


def test_column_that_an_upload_left_in_the_hub_is_dropped(checkout):
    rows = build_forecasts(build_task_grid(1), 5).with_columns(notes=pl.lit("ok"))
    checkout.api.request_json("PUT", checkout.hub, json={})
    checkout.api.upload_rows(checkout.hub, concat_models(dog_d=rows))
    checkout.push()
    info = checkout.get_info()
    assert "notes" not in info["task_columns"] and info["models"] == [*CENTRES, "dog-d"]
    assert get_errors(checkout, "dog-d") == [95]


def test_cloud_copy_changes_nothing(checkout):
    checkout.push({"hub-config/admin.json": {"file_format": ["csv"]}})
    before = checkout.get_info()
    for path in list(checkout.directory.glob("model-output/*/*.csv")):
        rows = pl.read_csv(path).with_columns(round_id=pl.lit(path.name[:10]), model_id=pl.lit(path.parent.name))
        rows.write_parquet(path.with_suffix(".parquet"))
        path.unlink()
    output = checkout.push()
    assert "6 of 6 files sent: 0 forecasts added" in output and "warning" not in output
    assert checkout.get_info() == before


def test_checkout_of_lfs_pointers_fails_every_time(checkout):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12\n"
    for path in checkout.directory.glob("model-output/*/*.csv"):
        path.write_text(pointer)
    assert all("git lfs pull" in checkout.push(code=1) for _ in range(2))


def test_odd_file_names_reach_the_terminal_as_text(checkout):
    model = os.fsdecode(b"caf\xe9-m")
    files = {f"model-output/{model}/{WEEKS[0]}-{model}.csv": "x", "model-output/a\x1b[2J\n.csv": "x"}
    files |= {"model-metadata/b\x1b[2J.yml": "a: [", f"model-metadata/{model}.yml": {"designated_model": False}}
    files |= build_submission_files('équipe "1"-a%20', build_forecasts(build_task_grid(1), 1))
    output = checkout.push(files, code=1)
    assert "\x1b" not in output and "not UTF-8" in output and "a\\x1b[2J\\n.csv" in output
    assert (
        checkout.get_info()["models"] == read_hub(checkout.directory).inventory.models == [*CENTRES, 'équipe "1"-a%20']
    )


def test_versions_of_observations_survive_an_older_file(checkout):
    files = [{ORACLE_PATH: build_observations(build_task_grid(), 100 + 50 * i, as_of=WEEKS[3 + i])} for i in range(3)]
    for index, expected in ((0, 40), (1, 90), (2, 140), (0, 40), (2, 140)):
        checkout.push(files[index])
        assert get_errors(checkout) == [expected] * 2
    assert [get_errors(checkout, as_of=WEEKS[week]) for week in (3, 4, 5)] == [[40] * 2, [90] * 2, [140] * 2]


@pytest.mark.parametrize("as_of", [{}, {"as_of": WEEKS[3]}], ids=["undated", "dated"])
def test_deleted_oracle_yields_only_the_targets_of_the_time_series(checkout, as_of):
    tasks = build_task_grid(targets=("flu", "rsv"))
    oracle = {ORACLE_PATH: build_observations(tasks, 100, **as_of)}
    checkout.push(build_hub_files({"ant-a": 60}, tasks) | oracle)
    checkout.push({ORACLE_PATH: None})
    assert get_errors(checkout) == [40] * 4
    checkout.push({SERIES_PATH: build_observations(build_task_grid(), 200, "observation")})
    assert get_errors(checkout) == [140, 40] * 2
    checkout.push(oracle)
    assert get_errors(checkout) == [40] * 4


def test_observations_that_were_not_pushed_stay_without_a_file(checkout):
    checkout.push({ORACLE_PATH: None})
    checkout.api.request_json(
        "PUT", f"{checkout.hub}/oracle-output", content=build_observations(build_task_grid(), 70).write_csv()
    )
    checkout.push({SERIES_PATH: build_observations(build_task_grid(), 200, "observation")}, "--prune")
    assert get_errors(checkout) == [10, 10]


@pytest.mark.parametrize("source_path", [ORACLE_PATH, SERIES_PATH], ids=["truncated oracle", "oracle hides series"])
def test_push_that_unobserves_most_tasks_needs_prune(checkout, source_path):
    tasks, column = build_task_grid(4), "oracle_value" if source_path == ORACLE_PATH else "observation"
    checkout.push(
        build_hub_files(CENTRES, tasks) | {ORACLE_PATH: None} | {source_path: build_observations(tasks, 100, column)}
    )
    before = checkout.get_info()
    files = build_hub_files({"ant-a": 70}, tasks) | {ORACLE_PATH: build_observations(tasks[:1], 100)}
    assert "3 of 4 observed tasks" in checkout.push(files, code=1) and checkout.get_info() == before
    assert checkout.push({}, "--prune").startswith("0 of") and get_errors(checkout) == [30]


def test_conflict_is_named_and_leaves_the_stored_observation(checkout):
    checkout.push()
    tasks = build_task_grid()
    output = checkout.push({ORACLE_PATH: pl.concat([build_observations(tasks, 70), build_observations(tasks[:1], 80)])})
    assert "conflicting observations: 80 here, 70 on line 2" in output and checkout.get_observations() == [100, 70]


def test_abandoned_push_is_invisible_and_deleted(stack, tmp_path):
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    hub, content = api.create_hub(), build_forecasts(build_task_grid(1), 1).write_csv()
    manifest = {"submissions": [{"path": ANT_FILE, "sha256": "0" * 64}]}
    missing = api.request_json("POST", f"{hub}/pushes", json=manifest)["missing"]
    path = f"{hub}/pushes/{missing['push_id']}/submissions"
    assert api.post(path, files={"file": (ANT_FILE, content)}).status_code == 204
    # The content does not have the manifest's hash.
    assert api.request_json("POST", f"{hub}/pushes", json=manifest)["missing"] == missing
    assert stack.count_rows("staged_files") == 1 and api.request_json("GET", hub)["revision"] == 0
    stack.execute_sql("UPDATE pushes SET used_at = now() - interval '25 hours'")
    wait_until(lambda: not stack.count_rows("staged_files"))
    api.assert_error_response(404, "POST", path, files={"file": (ANT_FILE, content)})


def test_file_over_a_limit_is_refused_alone(stack, tmp_path):
    api = ServiceTestClient(stack.start_server(max_body_bytes=400_000, max_upload_rows=2000).url)
    draws = {
        count: build_forecasts(build_task_grid(1), dict.fromkeys(map(str, range(count)), 1), "sample")
        for count in (3000, 9000)
    }
    files = {ANT_FILE: draws[3000], ANT_FILE.replace("ant-a", "bee-b"): draws[9000]}
    checkout = PushedCheckout(api, write_files(tmp_path / "hub", build_hub_files(CENTRES) | files))
    output = checkout.push(code=1)
    assert "2,000 rows" in output and "400,000 bytes" in output and len(checkout.get_submission_keys()) == 4


def test_compressed_files_are_staged_within_a_limit(api):
    hub, content = api.create_hub(), build_forecasts(build_task_grid(1), 1).write_csv().encode()
    manifest = {"submissions": [{"path": ANT_FILE, "sha256": hashlib.sha256(content).hexdigest()}]}
    path = f"{hub}/pushes/{api.request_json('POST', f'{hub}/pushes', json=manifest)['missing']['push_id']}/submissions"
    frame, half_limit = zstd.compress(content), zstd.compress(bytes(MAX_BATCH_BYTES // 2 + 1))
    for status, contents in ((413, [half_limit] * 2), (422, [frame[:-1]]), (422, [frame[:4] + bytes([255] * 20)])):
        api.assert_error_response(status, "POST", path, files=[("file", (ANT_FILE, item)) for item in contents])
    assert api.post(path, files={"file": (ANT_FILE, frame)}).status_code == 204
    assert api.request_json("POST", f"{hub}/pushes", json=manifest)["report"]["n_stored"] == 1
