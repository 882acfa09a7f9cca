"""Observation versions, time series, and the matching of observations to tasks."""

from datetime import date, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hubscore.engine import read_hub, run_job, score
from hubscore.engine.hub.observation_versions import merge_observations, select_latest_versions
from hubscore.schemas.errors import InvalidInputError
from tests.support.checkouts import (
    ORACLE_PATH,
    SERIES_PATH,
    WEEKS,
    build_forecasts,
    build_hub_files,
    build_observations,
    build_task_grid,
    build_tasks_config,
    concat_models,
    write_files,
)

WIS_REQUEST = {"kind": "scores", "metrics": ["wis"]}
TEXT_SCHEMA = dict.fromkeys(["location", "output_type", "output_type_id", "as_of"], pl.String)


def build_versions(*rows):
    """Build a version table from `(location, week or None, value)` tuples."""
    full = [(location, None, None, None if week is None else WEEKS[week], value) for location, week, value in rows]
    return pl.DataFrame(full, {**TEXT_SCHEMA, "oracle_value": pl.Float64}, orient="row")


def get_history(stored):
    return [
        (location, as_of and WEEKS.index(as_of), value)
        for location, as_of, value in stored.select("location", "as_of", "oracle_value").rows()
    ]


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2)), min_size=1, max_size=6), st.randoms())
@pytest.mark.slow
def test_snapshots_in_any_order_store_exactly_the_changes(snapshots, random):
    stored, uploads = pl.DataFrame(), list(enumerate(snapshots))
    random.shuffle(uploads)
    for count, (week, (north, south)) in enumerate(uploads):
        known_dates = [WEEKS[earlier] for earlier, _ in uploads[:count]]
        stored = merge_observations(
            stored, build_versions(("north", week, north), ("south", week, south)), known_dates=known_dates
        )
    expected = [
        (location, week, values[index])
        for index, location in enumerate(("north", "south"))
        for week, values in enumerate(snapshots)
        if not week or values[index] != snapshots[week - 1][index]
    ]
    assert (
        select_latest_versions(stored)["oracle_value"].to_list() == list(snapshots[-1])
        and get_history(stored) == expected
    )


def test_late_version_does_not_override_a_later_confirmation():
    stored = merge_observations(
        merge_observations(pl.DataFrame(), build_versions(("a", 0, 10))), build_versions(("a", 2, 10))
    )
    assert get_history(stored) == [("a", 0, 10)]
    assert get_history(merge_observations(stored, build_versions(("a", 1, 12)))) == [
        ("a", 0, 10),
        ("a", 1, 12),
        ("a", 2, 10),
    ]


STORED = [("a", 0, 1), ("a", 2, 2), ("b", 0, 5)]


@pytest.mark.parametrize(
    ("mode", "uploaded", "expected"),
    [
        ("add", [("a", 0, 1)], STORED),
        ("add", [("a", 3, None)], STORED),
        ("add", [("a", None, 7)], [("a", 0, 1), ("a", 2, 7), ("b", 0, 5)]),
        ("overrule", [("a", 0, 1)], [("a", 0, 1), ("b", 0, 5)]),
        ("overrule", [("a", 1, 9)], [("a", 0, 1), ("a", 1, 9), ("b", 0, 5)]),
        ("overrule", [("a", 3, None)], [*STORED[:2], ("a", 3, None), STORED[2]]),
        ("overrule", [("b", 0, None), ("c", 1, None)], STORED[:2]),
        ("whole", [("a", 3, 3)], [*STORED[:2], ("a", 3, 3)]),
    ],
)
def test_merge_modes(mode, uploaded, expected):
    assert (
        get_history(
            merge_observations(
                merge_observations(pl.DataFrame(), build_versions(*STORED)), build_versions(*uploaded), mode
            )
        )
        == expected
    )


def build_hub(tmp_path, files, tasks=None):
    return read_hub(write_files(tmp_path, build_hub_files({"ant-a": 100}, tasks) | files))


def get_absolute_errors(hub, **options):
    return score(hub, **options)["ae_median"].to_list()


def test_as_of_selects_rounds_and_observation_versions(tmp_path):
    steps = [
        (build_task_grid(1), 110, WEEKS[2]),
        (build_task_grid(2), 120, WEEKS[3]),
        (build_task_grid(1), None, WEEKS[4]),
    ]
    series = pl.concat([build_observations(tasks, value, "observation", as_of=day) for tasks, value, day in steps])
    hub = build_hub(tmp_path, {ORACLE_PATH: None, SERIES_PATH: series}, build_task_grid(4))
    assert [get_absolute_errors(hub, as_of=day) for day in WEEKS[2:5]] == [
        [10],
        [20, 20],
        [20],
    ] and get_absolute_errors(hub) == [20]
    assert run_job({"kind": "scores", "as_of": WEEKS[2]}, hub).summary["exclusions"]["unobserved"] == 2


def test_observation_without_as_of_is_known_after_its_date(tmp_path):
    hub = build_hub(tmp_path, {})
    assert get_absolute_errors(hub, as_of=date.fromisoformat(WEEKS[2])) == [0]
    assert get_absolute_errors(hub, as_of=date.fromisoformat(WEEKS[2]) + timedelta(days=1)) == [0, 0]


def test_oracle_takes_precedence_over_time_series_per_target(tmp_path):
    tasks = build_task_grid(targets=("flu", "rsv"))
    files = {
        ORACLE_PATH: build_observations(build_task_grid(1), 101, as_of=WEEKS[5]),
        SERIES_PATH: build_observations(tasks, 130, "observation", as_of=WEEKS[3]),
    }
    hub = build_hub(tmp_path, files, tasks)
    assert get_absolute_errors(hub) == [1, 30, 30] and get_absolute_errors(hub, as_of=WEEKS[4]) == [30] * 4


@pytest.mark.parametrize("target_data", [None, {"observable_unit": ["week", "location", "target"], "date_col": "week"}])
def test_time_series_with_custom_date_column_and_extra_columns(tmp_path, target_data):
    parts = [
        build_observations(build_task_grid(), n, "observation", as_of=day, rate=n / 7, name="North")
        for n, day in ((90, WEEKS[3]), (95, WEEKS[4]))
    ]
    series = pl.concat(parts).rename({"target_end_date": "week" if target_data else "date"})
    hub = build_hub(tmp_path, {ORACLE_PATH: None, SERIES_PATH: series, "hub-config/target-data.json": target_data})
    assert get_absolute_errors(hub) == [5, 5] and not hub.notes


def test_oracle_column_named_date_matches_the_target_date():
    tasks = build_task_grid(1, horizons=(1, 2))
    oracle = build_observations(tasks[0], 100).rename({"target_end_date": "date"})
    assert score(concat_models(ant_a=build_forecasts(tasks, 100)), oracle)["horizon"].to_list() == [1]


@pytest.mark.parametrize(("unit", "day"), [("day", "2024-11-04"), ("week", "2024-11-16"), ("month", "2025-01-02")])
def test_target_date_is_derived_from_round_horizon_and_time_unit(unit, day):
    tasks = build_task_grid(1, horizons=(1, 2)).drop("target_end_date")
    rows, oracle = concat_models(ant_a=build_forecasts(tasks, 100)), build_observations(tasks, 100, date=day)
    assert score(rows, oracle, tasks=build_tasks_config(tasks, time_unit=unit))["horizon"].to_list() == [2]
    with pytest.raises(InvalidInputError, match="no target date to match"):
        score(rows, oracle)


def test_version_covers_all_categories_of_a_pmf_observation():
    def build_oracle(category, week):
        return build_observations(build_task_grid(1), 1, output_type="pmf", output_type_id=category, as_of=WEEKS[week])

    rows = concat_models(ant_a=build_forecasts(build_task_grid(1), {"low": 1, "high": 0}, "pmf"))
    both = pl.concat([build_oracle("low", 3), build_oracle("high", 2)])
    assert score(rows, both)["log_score"][0] == 0 and score(rows, both, as_of=WEEKS[2])["log_score"][0] > 100


def test_unlisted_observation_values_produce_a_warning(tmp_path):
    oracle = pl.concat(
        [build_observations(build_task_grid(5), 100), build_observations(build_task_grid(locations=("nroth",)), 100)]
    )
    assert build_hub(tmp_path, {ORACLE_PATH: oracle}).notes == [
        "oracle-output.csv, column location: tasks.json does not list 'nroth'"
    ]


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        (pl.col("target") == "rsv", "target 'rsv' is never"),
        ((pl.col("location") == "south") & (pl.col("target") == "flu"), "location south of 'flu' is never"),
        ((pl.col("horizon") == 2) & (pl.col("target") == "flu"), "horizon 2 of 'flu' is never"),
    ],
)
def test_unobserved_past_tasks_produce_a_warning(missing, message):
    tasks = build_task_grid(targets=("flu", "rsv"), locations=("north", "south"), horizons=(1, 2))
    oracle = tasks.filter(~missing).with_columns(oracle_value=1)
    (warning,) = run_job(WIS_REQUEST, concat_models(ant_a=build_forecasts(tasks, 1)), oracle).summary["warnings"]
    assert warning.startswith(message)


def test_future_dates_produce_no_warning():
    rows = concat_models(ant_a=build_forecasts(build_task_grid(2, horizons=(1, 4)), 1))
    assert not run_job(WIS_REQUEST | {"as_of": WEEKS[3]}, rows, build_observations(build_task_grid(2), 1)).summary[
        "warnings"
    ]


def test_target_excluded_for_another_reason_is_not_reported_as_unobserved():
    rows = concat_models(
        ant_a=build_forecasts(build_task_grid(targets=("flu", "rsv")), 1), bee_b=build_forecasts(build_task_grid(), 2)
    )
    oracle = pl.concat(
        [build_observations(build_task_grid(), 1), build_observations(build_task_grid(1, targets=("rsv",)), 1)]
    )
    assert not run_job({"kind": "importance"}, rows, oracle).summary["warnings"]
