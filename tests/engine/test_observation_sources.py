"""Observations of a checkout: the hub's own tables, versions from git history, and what a round's deadline shows."""

from datetime import date, timedelta

import polars as pl
import pytest

from hubscore.engine import read_hub, run_job, score
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.observations import read_observations
from hubscore.engine.selection.matching import match_observations
from hubscore.schemas.errors import InvalidInputError
from tests.support.checkouts import (
    ORACLE_PATH,
    SERIES_PATH,
    WEEKS,
    build_hub_files,
    build_observations,
    build_task_grid,
    build_tasks_config,
    write_files,
)
from tests.support.git_repositories import commit_files, run_git

TASKS = build_task_grid(3)
FILES = build_hub_files({"ant-a": 100, "bee-b": 120}, TASKS) | {ORACLE_PATH: None}
TWO_TARGETS = build_task_grid(targets=("wk inc flu", "wk inc rsv"))


def add_days(day, day_count):
    return date.fromisoformat(day) + timedelta(day_count)


def get_errors(hub, **options):
    """Return the absolute errors of a model whose median is 100."""
    return score(hub, filter={"model_id": ["ant-a"]}, **options)["ae_median"].to_list()


def build_series(value, tasks=TASKS, **constants):
    return build_observations(tasks, value, "observation", **constants)


@pytest.mark.parametrize(
    ("end", "expected_days"),
    [(-3, -3), (2, 2), (360, 0), (None, 0), (str(add_days(WEEKS[1], -2)), -2), ("2030-01-01", 0)],
)
def test_deadline_is_the_end_of_a_window_that_closes_within_the_week(end, expected_days):
    tasks = build_tasks_config(TASKS)
    tasks["rounds"][0]["submissions_due"] = {"end": end}
    assert HubConfig(tasks=tasks).get_round_deadline(WEEKS[1]) == add_days(WEEKS[1], expected_days)


def get_known_values(directory, files, deadline, round_date=WEEKS[3]):
    hub = read_hub(write_files(directory, FILES | files))
    tasks = TASKS.with_columns(pl.col("reference_date", "target_end_date").str.to_date())
    known = match_observations(tasks, hub, "quantile").get_known(deadline, date.fromisoformat(round_date))
    return known.rows.sort("_task")["oracle_value"].to_list(), known.has_final_values


@pytest.mark.parametrize("oracle_as_of", [None, "2026-01-01", WEEKS[0]])
def test_round_knows_the_versions_of_the_series_whatever_the_oracle_says(tmp_path, oracle_as_of):
    releases = [build_series(10 * week, TASKS[:week], as_of=WEEKS[week]) for week in (1, 2, 3)]
    oracle = build_observations(TASKS, 999, **({"as_of": oracle_as_of} if oracle_as_of else {}))
    files = {SERIES_PATH: pl.concat(releases), ORACLE_PATH: oracle}
    assert get_known_values(tmp_path / "early", files, add_days(WEEKS[3], -3)) == ([20, 20], False)
    # A version that is labelled with the round's own week does not reveal that week.
    assert get_known_values(tmp_path / "same day", files, add_days(WEEKS[3], 0)) == ([30, 30], False)


def test_undated_observations_flatter_the_backtest_but_never_reveal_the_rounds_week(tmp_path):
    assert get_known_values(tmp_path, {SERIES_PATH: build_series(5)}, add_days(WEEKS[3], 1)) == ([5, 5], True)
    summary = run_job({"kind": "ensemble"}, read_hub(tmp_path)).summary
    assert summary["flattered"] and "flattered" in str(summary["warnings"])


def test_partial_count_is_no_observation_even_if_the_final_count_equals_it(tmp_path):
    partial = build_series(40, as_of=WEEKS[0])
    hub = read_hub(
        write_files(tmp_path, FILES | {SERIES_PATH: pl.concat([partial, build_series(40, TASKS[:1], as_of=WEEKS[2])])})
    )
    assert get_errors(hub) == [60]


@pytest.mark.parametrize(("second_value", "expected"), [(130, [30, 30]), (140, [30])])
def test_oracle_is_matched_by_date_only_if_it_repeats_one_value(tmp_path, second_value, expected):
    past = {"target": "flu", "location": "north", "target_end_date": WEEKS[2]}
    rows = [
        {"reference_date": WEEKS[2], "horizon": 0, **past, "oracle_value": 130},
        {"reference_date": WEEKS[3], "horizon": -1, **past, "oracle_value": second_value},
        {**TASKS.row(0, named=True), "oracle_value": 130},
    ]
    assert get_errors(read_hub(write_files(tmp_path, FILES | {ORACLE_PATH: pl.DataFrame(rows)}))) == expected


def test_horizon_before_the_oracles_first_stays_unscored(tmp_path):
    tasks = build_task_grid(2, horizons=(0, 1, 2, 3))
    oracle = tasks.filter(pl.col("horizon").is_in([1, 2])).drop("reference_date").with_columns(oracle_value=1)
    hub = read_hub(write_files(tmp_path, build_hub_files({"ant-a": 100}, tasks) | {ORACLE_PATH: oracle}))
    assert set(score(hub)["horizon"]) == {1, 2, 3}


@pytest.mark.parametrize("name", ["latest.csv", "truth.parquet", "time-series.csv"])
@pytest.mark.parametrize("value_column", ["value", "admissions"])
def test_own_table_serves_if_its_columns_are_unambiguous(tmp_path, name, value_column):
    table = build_series(130, year_week="2024-W45").rename(
        {"target_end_date": "truth_date", "observation": value_column}
    )
    files = {f"target-data/{name}": table, "target-data/regions.csv": "location,population\nnorth,5\n"}
    hub = read_hub(write_files(tmp_path, FILES | files))
    assert get_errors(hub) == [30] * 3
    assert hub.notes == [f"{name} is read with truth_date as target_end_date and {value_column} as observation"]


def test_ambiguous_table_names_the_option_that_resolves_it(tmp_path):
    write_files(
        tmp_path, FILES | {"target-data/truth.csv": build_series(130, rate=1.5).rename({"observation": "count"})}
    )
    hub = read_hub(tmp_path)
    assert hub.observations.is_empty() and "--column NAME=observation, with NAME one of count, rate" in hub.notes[0]
    assert get_errors(read_hub(tmp_path, columns={"count": "observation"})) == [30] * 3


def test_file_names_identify_the_targets_of_tables_without_that_column(tmp_path):
    files = build_hub_files({"ant-a": 100}, TWO_TARGETS) | {ORACLE_PATH: None}
    for name, value in (("flu", 110), ("RSV", 120), ("other", 0)):
        files[f"target-data/latest-{name}.csv"] = build_series(value, TWO_TARGETS.drop("target"))
    hub = read_hub(write_files(tmp_path, files))
    assert get_errors(hub) == [10, 20] * 2 and "latest-other.csv has no column target" in str(hub.notes)


def test_several_files_of_observations_are_combined(tmp_path):
    files = {f"{index}.csv": build_series(110 + index, TWO_TARGETS[index::2]) for index in (0, 1)}
    write_files(tmp_path, build_hub_files({"ant-a": 100}, TWO_TARGETS) | {ORACLE_PATH: None} | files)
    assert get_errors(read_hub(tmp_path, observations=[tmp_path / name for name in files])) == [10, 11] * 2


def test_upload_with_an_unknown_date_column_names_it():
    content = build_series(1).rename({"target_end_date": "week_ending"}).write_csv().encode()
    with pytest.raises(InvalidInputError, match="rename week_ending to target_end_date"):
        read_observations(read_table(content), HubConfig(tasks=build_tasks_config(TASKS)), source="time-series")


@pytest.fixture
def repository(tmp_path):
    """Week 1 is revised twice, and week 2 is withdrawn for a while. One commit has a broken file."""
    commit_files(root := tmp_path / "hub", FILES | {SERIES_PATH: build_series(110, TASKS[:2])}, WEEKS[2])
    commit_files(root, {SERIES_PATH: "<html>Service unavailable"}, WEEKS[3])
    commit_files(root, {SERIES_PATH: build_series(0, TASKS[:1])}, WEEKS[4])
    commit_files(root, {SERIES_PATH: build_series(120, TASKS[:1])}, WEEKS[4])
    commit_files(root, {SERIES_PATH: build_series(130)}, WEEKS[5])
    return root


def test_commits_date_the_versions_of_a_file_without_as_of(repository):
    hub = read_hub(repository)
    assert [get_errors(hub, as_of=week) for week in WEEKS[2:6]] == [[10, 10], [10, 10], [20], [30] * 3]


def test_uncommitted_change_is_the_latest_version(repository):
    hub = read_hub(write_files(repository, {SERIES_PATH: build_series(150)}))
    assert (get_errors(hub), get_errors(hub, as_of=WEEKS[6])) == ([50] * 3, [30] * 3)


def test_history_keeps_a_season_that_the_file_dropped(repository):
    commit_files(repository, {SERIES_PATH: build_series(140, TASKS[2:])}, WEEKS[6])
    assert get_errors(read_hub(repository)) == [30, 30, 40]


def test_shallow_clone_has_undated_observations(repository, tmp_path):
    run_git(tmp_path, "clone", "--depth", "2", repository.as_uri(), "shallow")
    assert read_hub(tmp_path / "shallow").observations.series["as_of"].to_list() == [None] * 3


def test_history_of_a_pmf_oracle_has_whole_observations(tmp_path):
    def build_oracle(category, tasks):
        rows = [build_observations(tasks, int(id_ == category), output_type="pmf", output_type_id=id_) for id_ in "abc"]
        return {ORACLE_PATH: pl.concat(rows)}

    commit_files(tmp_path, FILES | build_oracle("a", TASKS[:2]), WEEKS[3])
    commit_files(tmp_path, build_oracle("b", TASKS[:1]), WEEKS[4])
    versions = read_hub(tmp_path).observations.oracle.group_by("target_end_date", "as_of", maintain_order=True)
    assert versions.agg("oracle_value")["oracle_value"].to_list() == [[1, 0, 0], [0, 1, 0], [1, 0, 0], [None]]
