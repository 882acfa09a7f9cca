"""Sample forecasts are pooled by whole trajectories."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine.library.jobs import build_ensemble
from tests.support.ensemble_cases import (
    TASK_COLUMNS,
    build_oracle,
    build_tasks,
    build_tasks_json,
    get_date,
    get_weights,
    run_recipe,
)

TASKS = build_tasks(1, ("01", "02"), (0, 1, 2))
BY_LOCATION = ["reference_date", "target", "location"]
MEMBER = (pl.col("value") // 100).cast(pl.Int64).alias("member")


def build_draws(tasks, count=10, **models):
    """Build samples whose value encodes the member in its hundreds and the draw in the remainder."""
    rows = [(name, "sample", f"d{i}", float(base + i)) for name, base in models.items() for i in range(count)]
    return pl.DataFrame(rows, ["model_id", "output_type", "output_type_id", "value"], orient="row").join(
        tasks, how="cross"
    )


def build_sample_config(min_draws, max_draws, compound=BY_LOCATION, tasks=TASKS):
    counts = {"min_samples_per_task": min_draws, "max_samples_per_task": max_draws}
    return build_tasks_json(
        tasks, "sample", {"output_type_id_params": {"type": "integer", **counts, "compound_taskid_set": compound}}
    )


def summarize_trajectories(result):
    rows = result.tables["ensemble"].group_by("model_id", "output_type_id")
    return rows.agg(pl.first("location"), MEMBER.first(), n_tasks=pl.len(), n_values=pl.col("value").n_unique())


@pytest.mark.parametrize(("min_draws", "max_draws", "count"), [(8, 8, 8), (100, 100, 100), (4, 500, 20)])
def test_members_contribute_their_share_of_the_allowed_draw_count(min_draws, max_draws, count):
    result = run_recipe(
        build_draws(TASKS, a=100, b=200), tasks=build_sample_config(min_draws, max_draws), weights={"a": 3, "b": 1}
    )
    actual = summarize_trajectories(result)
    assert set(actual["n_tasks"]) == {3} and set(actual["n_values"]) == {1}
    counts = actual.group_by("location", "member").len().sort("location", "member")["len"].to_list()
    assert counts == [count * 3 // 4, count // 4] * 2


def test_equal_members_are_pooled_exactly_without_tasks_json():
    rows = build_draws(TASKS, a=100, b=200)
    pooled = run_recipe(rows).tables["ensemble"]
    assert_frame_equal(
        pooled.select(*TASK_COLUMNS, "value"), rows.select(*TASK_COLUMNS, "value"), check_row_order=False
    )


def test_trajectories_are_matched_by_id_when_a_draw_is_missing():
    rows = build_draws(TASKS, a=100, b=200).filter((pl.col("horizon") != 1) | (pl.col("output_type_id") != "d2"))
    actual = summarize_trajectories(run_recipe(rows))
    assert set(actual["n_values"]) == {1} and set(actual["n_tasks"]) == {3} and len(actual) == 2 * 18


def test_draws_with_different_ids_in_each_task_are_pooled():
    rows = build_draws(TASKS, a=100, b=200).with_columns(output_type_id=pl.int_range(pl.len()))
    assert len(run_recipe(rows).tables["ensemble"]) == len(rows)


def test_trajectories_span_locations_and_targets_if_configured():
    tasks = build_tasks(1, ("01", "02"), (0, 1, 2), ("hosp", "visits"))
    actual = summarize_trajectories(
        run_recipe(build_draws(tasks, a=100, b=200), tasks=build_sample_config(6, 6, ["reference_date"], tasks))
    )
    assert actual.select("n_tasks", "n_values").rows() == [(12, 1)] * 6


def test_each_trajectory_comes_from_one_member():
    short_tasks = TASKS.filter(pl.col("horizon") < 2)
    one_incomplete = pl.concat([build_draws(TASKS, a=100, b=200), build_draws(short_tasks, c=300)])
    actual = summarize_trajectories(run_recipe(one_incomplete, tasks=build_sample_config(12, 12)))
    assert set(actual["member"]) == {1, 2} and set(actual["n_tasks"]) == {3}
    one_complete = pl.concat([build_draws(TASKS, a=100), build_draws(short_tasks, b=200, c=300)])
    result = run_recipe(one_complete, tasks=build_sample_config(12, 12))
    actual = summarize_trajectories(result)
    assert set(actual["member"]) == {1, 2, 3} and set(actual["n_tasks"]) == {2}
    assert any("trajectories lack" in warning for warning in result.summary["warnings"])


def test_draws_depend_only_on_the_seed():
    tasks = build_tasks(3, ("01", "02"))
    rows, config = build_draws(tasks, a=100, b=200), build_sample_config(5, 5, tasks=tasks)
    all_rounds, last_round, reseeded = (
        build_ensemble(rows, tasks=config, **options).tables["ensemble"].filter(reference_date=get_date(2))
        for options in ({}, {"n_last": 1}, {"seed": -1})
    )
    assert all_rounds.equals(last_round) and not all_rounds.equals(reseeded)


def test_samples_are_trained_checked_for_outliers_and_scored():
    tasks = build_tasks(8, ("01", "02"))
    result = build_ensemble(build_draws(tasks, best=100, b=200, c=300, outlier=100_000), build_oracle(tasks, 104))
    assert get_weights(result, "trained", 7)["best"] > 0.7
    assert result.tables["ensemble"]["value"].max() < 400 and list(result.summary["outliers"]) == ["outlier"]
    row = result.tables["backtest"].filter(recipe="trained").row(0, named=True)
    assert row["ratio"] < 0.5 and row["interval_coverage_95"] is not None and "crps" in result.tables["scores"]
