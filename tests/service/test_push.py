"""`hubscore push` synchronizes the service with a checkout."""

import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, read_hub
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
from tests.support.datasets import require_real_hub
from tests.support.harness import HUBSCORE_EXECUTABLE, LoggedProcess, build_environment, wait_until

MEDIANS = {"ant-a": 60, "bee-b": 98, "cat-c": 204}
DESIGNATED = {"designated_model": True}
ANT_FILE = f"model-output/ant-a/{WEEKS[0]}-ant-a.csv"


@pytest.fixture
def checkout(api, tmp_path):
    return PushedCheckout(
        api, write_files(tmp_path / "hub", build_hub_files(MEDIANS, metadata=dict.fromkeys(MEDIANS, DESIGNATED)))
    )


@pytest.mark.parametrize(("name", "files", "warnings"), [("metrocast", 26, 0), ("flusight", 55, 1), ("covid", 32, 0)])
def test_real_hub_is_pushed_unmodified_and_second_push_is_noop(api, name, files, warnings):
    checkout = PushedCheckout(api, require_real_hub(name))
    output, info = checkout.push(), checkout.get_info()
    assert f"{files} of {files} files sent" in output and output.count("warning:") == warnings
    assert f"Ensemble: {info['ensemble']['model_id']}" in output and info["worked_out"] == ["ensemble", "baseline"]
    second_output = checkout.push()
    assert second_output.startswith(f"0 of {files} files sent") and "warning:" not in second_output
    assert checkout.get_info() == info
    assert len(api.request_json("GET", f"{checkout.hub}/refusals")["refusals"]) == warnings
    job = api.run_job(checkout.hub, {"kind": "importance"})
    assert_frame_equal(api.get_table(job, "importance"), model_importance(read_hub(checkout.directory)))
    if name == "covid":
        hosp = {"target": "wk inc covid hosp"}
        published = api.get_table(
            api.run_job(checkout.hub, {"kind": "scores"}), "scores", model_id="CovidHub-ensemble", **hosp
        )
        ensemble_scores = api.get_table(job, "importance", model_id="UMass-gbqr", **hosp)["ensemble_score"]
        assert len(ensemble_scores) == 530 and ensemble_scores.to_list() == pytest.approx(published["wis"].to_list())


def test_only_a_new_refusal_fails_a_push(checkout):
    invalid = build_forecasts(build_task_grid(1), 60).with_columns(value=pl.lit("[red]x"))
    output = checkout.push({ANT_FILE: invalid}, code=1)
    assert f"refused: {ANT_FILE}" in output and "'[red]x'" in output and len(checkout.get_submission_keys()) == 5
    assert "still refused" in checkout.push()
    assert "'y'" in checkout.push({ANT_FILE: invalid.with_columns(value=pl.lit("y"))}, code=1)
    assert "1 of 6 files sent" in checkout.push({ANT_FILE: build_forecasts(build_task_grid(1), 60)})
    assert checkout.api.request_json("GET", f"{checkout.hub}/refusals") == {"refusals": []}


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        ({f"model-output/ant-a/{WEEKS[0]}-bee-c.csv": build_forecasts(build_task_grid(1), 1)}, "is in directory ant-a"),
        ({ANT_FILE.replace(".csv", ".parquet"): build_forecasts(build_task_grid(1), 1)}, "same round and model"),
        ({ANT_FILE: concat_models(bee_b=build_forecasts(build_task_grid(1), 1))}, "its model_id column has bee-b"),
        ({ANT_FILE: build_forecasts(build_task_grid(2), 1)}, "labelled as round"),
    ],
)
def test_file_that_contradicts_its_name_is_refused_and_replaces_nothing(checkout, files, expected_text):
    checkout.push()
    before = checkout.api.get_frame(f"{checkout.hub}/model-output")
    assert expected_text in checkout.push(files, code=1)
    assert_frame_equal(checkout.api.get_frame(f"{checkout.hub}/model-output"), before)
    assert any(expected_text in note for note in read_hub(checkout.directory).notes)


def test_non_submission_files_are_skipped_with_a_warning(checkout, tmp_path):
    ignored = {
        "model-output/fix.py": "print(1, 2)",
        "model-output/ant-a/notes-on-this.csv": "a,b\n1,2",
        f"model-output/ant-a/old/{WEEKS[0]}-ant-a.csv": build_forecasts(build_task_grid(1), 1),
        f"model-output/dog-d/{WEEKS[0]}-dog-d.csv": build_forecasts(build_task_grid(1), 1).clear(),
        f"model-output/dog-d/{WEEKS[1]}-dog-d.parquet": build_forecasts(build_task_grid(1), 1).clear(),
        f"model-output/elk-e/{WEEKS[0]}-elk-e.csv": "",
        "model-output/README.md": "Not data.",
        "model-metadata/dog-d.yml": "a: [",
    }
    (tmp_path / "secret").write_text("password")
    (checkout.directory / f"model-output/ant-a/{WEEKS[2]}-ant-a.csv").symlink_to(tmp_path / "secret")
    output = checkout.push(ignored)
    assert checkout.get_info()["models"] == list(MEDIANS) == read_hub(checkout.directory).inventory.models
    assert all(path in output for path in ignored if "README" not in path) and "README" not in output
    assert "outside the hub" in output and "password" not in output


def test_changed_file_replaces_its_submission_unless_mode_is_merge(checkout):
    checkout.push()
    other = build_forecasts(build_task_grid(1, targets=("rsv",)), 60)
    checkout.push({ANT_FILE: other}, "--mode", "merge")
    assert checkout.api.get_frame(f"{checkout.hub}/model-output", model_id="ant-a", reference_date=WEEKS[0]).height == 6
    checkout.push({ANT_FILE: other.with_columns(pl.col("value") + 1)})
    assert checkout.api.get_frame(f"{checkout.hub}/model-output", model_id="ant-a", reference_date=WEEKS[0]).height == 3


def test_renamed_model_counts_once_and_other_uploads_are_retained(checkout):
    checkout.push()
    checkout.api.upload_rows(checkout.hub, concat_models(dog_d=build_forecasts(build_task_grid(), 7)))
    before = checkout.get_info()["revision"]
    shutil.rmtree(checkout.directory / "model-output/cat-c")
    new = build_submission_files("cat-new", build_forecasts(build_task_grid(), 204)) | {
        "model-metadata/cat-c.yml": None,
        "model-metadata/cat-new.yml": DESIGNATED,
    }
    assert "Kept" in checkout.push(new, "--keep") and "cat-c" in checkout.get_info()["models"]
    assert f"are missing: {WEEKS[0]}-cat-c" in checkout.push()
    info = checkout.get_info()
    assert info["models"] == ["ant-a", "bee-b", "cat-new", "dog-d"] and "cat-c" not in info["model_metadata"]
    assert "cat-c" in checkout.api.get_frame(f"{checkout.hub}/submissions", revision=before)["model_id"]
    checkout.push({}, "--prune")
    assert checkout.get_info() == info


def test_a_partial_checkout_withdraws_nothing_unless_pruned(checkout):
    checkout.push()
    deleted = [f"model-output/{model}/{day}-{model}.csv" for model in MEDIANS for day in WEEKS[:2]]
    output = checkout.push(dict.fromkeys([*deleted[1:], "model-metadata/bee-b.yml"]))
    assert "--prune" in output and len(checkout.get_submission_keys()) == 6
    assert checkout.get_info()["members"] == list(MEDIANS)
    checkout.push({}, "--prune")
    assert checkout.get_submission_keys() == [("ant-a", WEEKS[0])]


def test_designation_change_does_not_affect_past_rounds(checkout):
    checkout.push()
    later = {
        name: rows
        for model, median in MEDIANS.items()
        for name, rows in build_submission_files(model, build_forecasts(build_task_grid(3), median + 1)).items()
    }
    later["hub-config/tasks.json"] = build_tasks_config(build_task_grid(3))
    checkout.push(later | {"model-metadata/cat-c.yml": {"designated_model": False}})
    members = checkout.api.get_frame(f"{checkout.hub}/members")
    assert members.filter(model_id="cat-c")["round"].cast(str).to_list() == WEEKS[:2] and len(members) == 8


def test_checkout_observations_take_precedence(checkout):
    def push_oracle(tasks, value, week):
        return checkout.push({ORACLE_PATH: build_observations(tasks, value, as_of=WEEKS[week])})

    tasks = build_task_grid()
    push_oracle(tasks, 100, 3)
    push_oracle(tasks, 200, 4)
    assert "1 revised" in push_oracle(tasks[1:], 100, 3) and checkout.get_observations() == [200, 100]
    assert "1 retracted" in push_oracle(tasks[1:], None, 5) and checkout.get_observations() == [200]
    uploaded = build_observations(tasks[1:], 5, as_of="2062-01-07").write_csv()
    checkout.api.request_json("POST", f"{checkout.hub}/oracle-output", content=uploaded)
    assert "1 retracted" in checkout.push() and checkout.get_observations() == [200]


def test_partitioned_directory_is_read_as_one_table(checkout):
    files = {
        f"target-data/time-series/as_of={day}/target=flu%20a/part-0.parquet": build_observations(
            build_task_grid(), n, "observation"
        ).drop("target")
        for n, day in enumerate(WEEKS[3:5])
    }
    checkout.push(files)
    stored = checkout.api.get_frame(f"{checkout.hub}/time-series", versions="all")
    assert (
        stored.select("target", "as_of", "observation").rows() == [("flu a", WEEKS[3], 0), ("flu a", WEEKS[4], 1)] * 2
    )
    assert "more than once" in checkout.push(
        {SERIES_PATH: build_observations(build_task_grid(), 1, "observation")}, code=1
    )


def test_custom_observations_file(checkout):
    observations = (
        build_observations(build_task_grid(), 77, "Cases")
        .rename({"location": "location_id"})
        .with_columns(location=pl.lit("North"), rate=0.5)
    )
    assert "Observations: none" in checkout.push({ORACLE_PATH: None, "truth.csv": observations})
    flags = ("--observations", checkout.directory / "truth.csv", "--column", "location_id=location")
    assert "needs a column observation" in checkout.push({}, *flags, code=1)
    checkout.push({}, *flags, "--column", "Cases=observation")
    job = checkout.api.run_job(checkout.hub, {"kind": "scores"})
    assert checkout.api.get_table(job, "scores", model_id="ant-a")["ae_median"].to_list() == [17] * 2


def test_location_names_come_from_locations_table_or_observations(checkout):
    tasks = build_task_grid(locations=("north", "south"))
    series = build_observations(tasks, 1, "observation").with_columns(location_name="The " + pl.col("location"))
    checkout.push(
        {SERIES_PATH: series, "auxiliary-data/locations.csv": "location,location_name,size\nnorth,Far North,3\n"}
    )
    info = checkout.get_info()
    assert (
        info["labels"]
        == {"location": {"north": "Far North", "south": "The south"}}
        == read_hub(checkout.directory).config.labels
    )
    checkout.push()
    assert checkout.get_info() == info


def test_warnings_are_deduplicated(checkout):
    tasks = build_task_grid(locations=("north", "elsewhere"))
    output = checkout.push(
        {
            name: rows
            for model in MEDIANS
            for name, rows in build_submission_files(model, build_forecasts(tasks, 9)).items()
        }
    )
    assert (
        output.count("warning:") == 1 and "and 3 more, column location: tasks.json does not list 'elsewhere'" in output
    )


def test_interrupted_push_changes_nothing_and_resumes(api, shared, tmp_path):
    rows = build_forecasts(build_task_grid(1), 1).write_csv()
    checkout = PushedCheckout(
        api, write_files(tmp_path, {f"model-output/{WEEKS[0]}-team-{n}.csv": rows for n in range(2000)})
    )
    command = [HUBSCORE_EXECUTABLE, "push", tmp_path, "--hub", checkout.name]
    push = LoggedProcess(command, tmp_path / "log", build_environment(url=api.url, token=api.token))
    push.wait_for_output("512 of 2000 files")
    push.kill()
    assert checkout.get_info()["revision"] == 0
    assert (
        int(checkout.push({}, "--no-analyses").split()[0]) <= 2000 - 512 and len(checkout.get_info()["models"]) == 2000
    )
    in_hub = "hub_id = (SELECT id FROM hubs WHERE name = %s)"
    wait_until(lambda: not shared.count_rows("staged_files", in_hub, checkout.name))


def test_write_token_pushes_to_its_hub_but_creates_none(api, checkout):
    hub = api.create_hub()
    writer = api.with_token(api.create_token(hub, "write"))
    assert "the admin can create it" in writer.run_cli("push", checkout.directory, "--hub", checkout.name).stderr
    writer.run_cli("push", checkout.directory, "--hub", hub.split("/")[-1], check=True)
    assert api.request_json("GET", hub)["members"] == list(MEDIANS)
