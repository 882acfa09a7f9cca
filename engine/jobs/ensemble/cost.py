"""Cost model of the ensemble job, and its partitioning by rounds. Each part rereads its training rounds."""

from dataclasses import replace

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.combine import parse_method
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.history import find_lookback_rounds
from hubscore.engine.jobs.ensemble.options import (
    get_lookback_depth,
    get_round_labels,
    list_training_rounds,
)
from hubscore.engine.jobs.partitioning import (
    JobPart,
    JobWorkload,
    PartSize,
    estimate_read_bytes,
    estimate_read_seconds,
    partition_by_rounds,
)
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.schemas.options import EnsembleMethod, EnsembleOptions, OutputType, Recipe

# Upper bounds, measured on seasons of quantiles. A cell is one value of one member, present or not, in one round.
_SECONDS_PER_TARGET_ROUND, _SECONDS_PER_TRAINING_CELL, _SECONDS_PER_SAMPLE_FORECAST = 6e-3, 3e-8, 5e-5
_SECONDS_PER_CELL, _SECONDS_PER_SORTED_CELL, _SECONDS_PER_POOLED_CELL = 6e-8, 3e-7, 1e-5
_BYTES_PER_CELL, _BYTES_PER_TRAINING_CELL = 16, 128


def plan_parts(options: EnsembleOptions, counts: TaskCounts, hub: Hub, size: PartSize) -> list[JobPart]:
    """Estimate the job's cost per round, and partition the job accordingly."""
    available, rounds_by_target = list_training_rounds(options, hub)
    selected, column = get_round_labels(counts.inventory), hub.config.round_column
    read_counts, depth = counts, get_lookback_depth(options)
    if column and (lookback := find_lookback_rounds(selected, rounds_by_target, depth)):
        is_read = pl.col(column).cast(pl.String).is_in([*lookback, *selected])
        read_counts = TaskCounts.from_inventory(available.filter_entries(is_read))

    # Worst case: a part trains on every round before the last one, and each is as large as the largest.
    max_cells, depth = float(_count_cells(read_counts).max()), min(depth, len(read_counts.rounds) - 1)
    seconds, max_window = np.zeros(len(counts.rounds)), 1
    # Every part reads and screens its lookback rounds.
    lookback_seconds = estimate_read_seconds(read_counts) + _SECONDS_PER_SORTED_CELL * _count_cells(read_counts)
    setup_seconds = depth * (_SECONDS_PER_TARGET_ROUND + float(lookback_seconds.max()))
    recipes = list((options.recipes or {}).values())
    published_methods = list(counts.inventory.count_published_methods())
    for recipe in (*recipes, Recipe(agg_fun="mean")):  # the benchmark costs about as much as one more recipe
        methods = [parse_method(recipe.ensemble_fun, recipe.agg_fun)] if recipe.agg_fun else published_methods
        window = min(recipe.window or 0, depth)
        recipe_seconds = _estimate_recipe_seconds(recipe, methods, counts, options.output_type)
        recipe_seconds += _SECONDS_PER_TRAINING_CELL * (window * max_cells)
        seconds += recipe_seconds
        max_window = max(max_window, window)

    lookback_bytes = depth * float(estimate_read_bytes(read_counts).max())
    working_bytes = lookback_bytes + max_cells * (_BYTES_PER_CELL * (depth + 1) + _BYTES_PER_TRAINING_CELL * max_window)
    max_rows = len(recipes) * _estimate_row_count(counts, counts.get_max_tasks(), hub, options)
    expected_rows = len(recipes) * _estimate_row_count(counts, counts.min_tasks, hub, options)
    workload = JobWorkload(seconds, max_rows, expected_rows, working_bytes=working_bytes, setup_seconds=setup_seconds)
    # Partitioning saves memory only if a part's rounds are larger than the lookback rounds that it rereads.
    return partition_by_rounds(counts, workload, replace(size, bytes=max(size.bytes, 2 * lookback_bytes)))


def _count_cells(counts: TaskCounts) -> Floats:
    """Return the size of the dense forecast arrays, `(round,)`."""
    return counts.sum_by_round(np.maximum(counts.cell_count, counts.min_tasks * counts.max_models * counts.max_width))


def _estimate_recipe_seconds(
    recipe: Recipe, methods: list[EnsembleMethod], counts: TaskCounts, output_type: OutputType | None
) -> Floats:
    """Estimate the time to combine the members by the slowest of `methods`, excluding training, `(round,)`."""
    is_pooled = "linear_pool" in methods and output_type == "quantile"
    is_sorted = "median" in methods and recipe.weights not in ("equal", "top")
    per_cell = _SECONDS_PER_POOLED_CELL if is_pooled else _SECONDS_PER_SORTED_CELL if is_sorted else _SECONDS_PER_CELL
    group_count = counts.sum_by_round(np.ones(len(counts.round_index)))
    seconds = per_cell * _count_cells(counts) + _SECONDS_PER_TARGET_ROUND * group_count
    if output_type == "sample":
        seconds += _SECONDS_PER_SAMPLE_FORECAST * counts.sum_by_round(counts.forecast_count)
    return seconds


def _estimate_row_count(counts: TaskCounts, task_counts: Floats, hub: Hub, options: EnsembleOptions) -> Floats:
    """Estimate the row count of one recipe's ensemble, `(round,)`."""
    if options.output_type != "sample":
        return counts.sum_by_round(task_counts * counts.max_width)
    targets = list[str | None](counts.inventory.targets) or [None]
    specs = [hub.config.get_output_spec(t, r, "sample") for t in targets for r in counts.inventory.rounds]
    min_samples = max((spec.min_samples or 0 for spec in specs if spec), default=0)
    return counts.sum_by_round(np.maximum(counts.cell_count, task_counts * min_samples))


def suggest_cheaper_options(options: EnsembleOptions) -> str:
    """Suggest how to make a job faster when it exceeds the time limit."""
    is_pooled = any(recipe.ensemble_fun == "linear_pool" for recipe in (options.recipes or {}).values())
    return "use simple_ensemble instead of linear_pool" if is_pooled else "use fewer recipes, or shorter windows"
