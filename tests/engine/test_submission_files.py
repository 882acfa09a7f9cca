"""Each file of a checkout is read as it would be alone, with the columns that tasks.json gives it."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import read_hub
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.ingestion.conventions import HubConventions
from hubscore.engine.ingestion.submission_files import read_submission_files
from tests.support.checkouts import (
    WEEKS,
    build_forecasts,
    build_hub_files,
    build_task_grid,
    build_tasks_config,
    write_files,
)

TASKS = build_task_grid(3, locations=("01", "02"))
CENTRES = {"ant-a": 60, "bee-b": 98}
FIRST_FILE = f"model-output/ant-a/{WEEKS[0]}-ant-a.csv"
DEFECTS = {
    "crossing": lambda rows: rows.with_columns(pl.col("value").reverse()),
    "duplicate row": lambda rows: pl.concat([rows, rows[:1]]),
    "out of bounds": lambda rows: rows.with_columns(pl.col("value") - 1e4 * (pl.col("location") == "01")),
    "missing value": lambda rows: rows.with_columns(pl.col("value").shift()),
    "another round": lambda rows: rows.with_columns(reference_date=pl.lit(WEEKS[1])),
    "unlisted location": lambda rows: rows.with_columns(pl.col("location").replace("02", "99")),
    "lost zero": lambda rows: rows.with_columns(pl.col("location").cast(int)),
    "decimal commas": lambda rows: rows.with_columns(pl.col("value").cast(str).str.replace(".", ",", literal=True)),
    "ambiguous comma": lambda rows: rows.with_columns(value=pl.lit("1,234")),
    "day first": lambda rows: rows.with_columns(target_end_date=pl.lit("23/11/2024")),
    "ambiguous date": lambda rows: rows.with_columns(target_end_date=pl.lit("09/11/2024")),
    "another model": lambda rows: rows.with_columns(model_id=pl.lit("team-0")),
    "empty row": lambda rows: pl.concat([rows.clear(1), rows]),
    "no rows": pl.DataFrame.clear,
}


@pytest.mark.parametrize("seed", range(30))
def test_files_are_read_together_as_they_are_alone(seed):
    rng, config = random.Random(seed), HubConfig(tasks=build_tasks_config(TASKS) if seed % 3 else None)
    conventions, files = HubConventions.from_data(config, pl.DataFrame(), Observations()), []
    defects = [lambda rows: rows] * 2 + rng.sample(list(DEFECTS.values()), 3)
    for index in range(9):
        rows = build_forecasts(TASKS.filter(reference_date=WEEKS[index % 3]), rng.randrange(1, 99))
        files.append((f"{WEEKS[index % 3]}-team-{index // 3}.csv", rng.choice(defects)(rows).write_csv().encode()))
    together = read_submission_files(files, config, conventions)
    for index, (file, actual) in enumerate(zip(files, together.outcomes, strict=True)):
        alone = read_submission_files([file], config, conventions)
        (expected,) = alone.outcomes
        for outcome in (actual, expected):  # warnings without a file compare the files of a batch
            outcome.warnings = [warning for warning in outcome.warnings if warning.file]
        assert actual == expected
        frames = [rows for frame in together.frames if len(rows := frame.filter(_file=index))]
        for rows, expected_rows in zip(frames, alone.frames, strict=True):
            assert_frame_equal(rows.drop("_file"), expected_rows.drop("_file"))


def read_with_files(tmp_path, files):
    return read_hub(write_files(tmp_path, build_hub_files(CENTRES, TASKS) | files))


@pytest.mark.parametrize(
    ("change", "expected_note", "expected_count"),
    [
        (lambda rows: rows.with_columns(notes=pl.lit("ok")), "notes: tasks.json does not list this column", 6),
        (lambda rows: rows.with_columns(notes=pl.col("value")), "so it was dropped", 6),
        (lambda rows: rows.with_columns(age=pl.lit([1, 2])).explode("age"), "column age distinguishes rows", 5),
        (lambda rows: rows.filter(location="01").drop("location"), "missing column location", 5),
    ],
)
def test_tasks_json_decides_the_columns(tmp_path, change, expected_note, expected_count):
    hub = read_with_files(tmp_path, {FIRST_FILE: change(build_forecasts(TASKS[:2], 60))})
    assert hub.config.columns.keys() == set(TASKS.columns) and len(hub.inventory.entries) == expected_count
    assert len(hub.notes) == 1 and expected_note in hub.notes[0]


def test_most_files_decide_the_columns_without_tasks_json(tmp_path):
    first = build_forecasts(TASKS[:2], 60).with_columns(notes=pl.lit("ok"))
    hub = read_with_files(tmp_path, {FIRST_FILE: first, "hub-config/tasks.json": None})
    assert hub.config.columns.keys() == set(TASKS.columns) and len(hub.inventory.entries) == 5
    assert f"{FIRST_FILE} was refused: column notes" in hub.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "location,location_name\n01,Doña Ana\n",
        "\ufeffLocation;Location Name\r\n\r\n01;Doña Ana\r\n",
        "Our locations\nsize\tlocation\tlocation_name\n3\t1\tDoña Ana\n",
    ],
)
def test_locations_table_is_read_like_any_table(tmp_path, text):
    hub = read_with_files(tmp_path, {"auxiliary-data/locations.csv": text})
    assert hub.config.labels == {"location": {"01": "Doña Ana"}} and not hub.notes


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("auxiliary-data/locations.csv", "location,location_name\n01,Doña Ana\n"),
        ("model-metadata/ant-a.yml", "team_name: Doña Ana\n"),
        ("hub-config/admin.json", '{"name": "Doña Ana"}'),
    ],
)
def test_other_encodings_are_reported(tmp_path, path, text, encoding):
    write_files(tmp_path, {path: ""}).joinpath(path).write_bytes(text.encode(encoding))
    try:
        (message,) = read_with_files(tmp_path, {}).notes
    except ValueError as error:
        message = str(error)
    assert path in message and "not UTF-8" in message


def test_yaml_error_names_its_line(tmp_path):
    hub = read_with_files(tmp_path, {"model-metadata/ant-a.yml": "team_name: Ant\nmethods: Two steps: fit\n"})
    assert "ant-a.yml was not read: it is not YAML: line 2" in hub.notes[0]
