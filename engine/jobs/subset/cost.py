"""Cost model of subset jobs. A job always has one part, because the selection depends on every task.

The constants are single-core seconds and bytes, two to five times the measured values.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.partitioning import JobPart, JobWorkload, PartSize, estimate_read_bytes, plan_single_part
from hubscore.engine.jobs.subset.calibration import SIZES_PER_BATCH
from hubscore.engine.jobs.subset.objective import WIS_LEVELS
from hubscore.engine.jobs.subset.search import MAX_CACHED_VALUES
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import get_core_count
from hubscore.schemas.options import SubsetOptions

_BYTES_PER_THREAD = 64 * 2**20


def plan_subset_parts(options: SubsetOptions, counts: TaskCounts, _hub: Hub, size: PartSize) -> list[JobPart]:
    """Return the job's single part, with upper bounds on its time, memory and row count."""
    estimate_load = _estimate_calibration_load if options.output_type == "sample" else _estimate_hub_models_load
    load = estimate_load(options, counts)
    (part,) = plan_single_part(counts, load)
    if is_batched(options):
        round_bytes = estimate_read_bytes(counts)
        # Memory holds one batch's forecasts and rows, plus a few numbers for every other forecast.
        fraction = min(1, 2 * max(size.bytes, round_bytes.max()) / round_bytes.sum())
        fixed_bytes = load.working_bytes + 100 * counts.forecast_count.sum()
        memory = fraction * (part.cost.bytes - load.working_bytes) + fixed_bytes
        part = replace(part, cost=replace(part.cost, bytes=min(part.cost.bytes, memory)))
    return [part]


def is_batched(options: SubsetOptions) -> bool:
    """Return whether the job reads its rounds in batches. A calibration has no meaningful rounds."""
    return options.output_type != "sample"


def _count_evaluated_sizes(options: SubsetOptions, n_members: int) -> int:
    n_sizes = max(1, n_members - (options.min_n or 1) + 1)
    return min(n_sizes, n_sizes // options.stride + 2 * options.stride + 2)


def _estimate_calibration_load(options: SubsetOptions, counts: TaskCounts) -> JobWorkload:
    n, cells = len(counts.inventory.models), counts.get_max_tasks()
    sizes, levels = _count_evaluated_sizes(options, n), len(options.envelope_quantiles or ()) + 1
    scored_levels = len(WIS_LEVELS) if options.objective == "wis" else 1
    batches = ceil(sizes / SIZES_PER_BATCH) + (options.stride > 1)
    # A cell's array has room for all members, including those without draws in it.
    draws = n * counts.max_width
    sorting = 8e-8 * draws * (batches + 1)
    scanning = (5e-7 + 2e-8 * np.sqrt(draws)) * (sizes * scored_levels**0.75 + levels)
    if options.weighting == "tempered":
        scanning += 7e-11 * sizes * n * np.sqrt(draws * scored_levels)
    batch_size = min(sizes, SIZES_PER_BATCH)
    seconds, rows = counts.sum_by_round(cells * (sorting + scanning)), counts.sum_by_round(cells * (2 + levels))
    memory = batch_size * (80 * cells.sum() + 64 * n) + get_core_count() * (_BYTES_PER_THREAD + 100 * draws.max())
    return JobWorkload(seconds, rows, working_bytes=memory, setup_seconds=5e-5 * n + 2.5e-8 * sizes * n)


def _estimate_hub_models_load(options: SubsetOptions, counts: TaskCounts) -> JobWorkload:
    n, tasks, greedy = len(counts.inventory.models), counts.get_max_tasks(), options.search == "greedy"
    # A split's search covers half the tasks on average, and a holdout adds at most one pass.
    splits = min(options.n_splits or 0, len(counts.rounds) - 1)
    searches, passes = 1 + splits, 1.5 + 0.6 * splits
    pooled = options.ensemble_fun == "linear_pool" and options.output_type == "quantile"
    # A task's array has room for all models, including those that did not forecast it.
    values = tasks * n * counts.max_width
    cached = min(values.sum(), MAX_CACHED_VALUES)
    rebuild_factor = 2 - cached / max(values.sum(), 1)
    per_value = 4e-8 + 1.5e-9 * n * (options.agg_fun == "median") + 1e-8 * n * greedy * rebuild_factor
    seconds = values * per_value + tasks * n * (1e-7 + 4e-8 * n * greedy + 3e-10 * n)
    if pooled:
        present = counts.max_models
        ensembles = np.minimum(_count_evaluated_sizes(options, n), present) + 2 + greedy * n * present / 2
        seconds += 1.5e-6 * counts.cell_count * ensembles * np.maximum(1, present / 40)
    cache_bytes = 8 * cached * greedy * (1.5 if options.agg_fun == "mean" and not pooled else 3)
    return JobWorkload(
        passes * counts.sum_by_round(seconds),
        counts.sum_by_round(tasks * counts.max_width),
        working_bytes=cache_bytes + 100 * n * tasks.sum() + get_core_count() * _BYTES_PER_THREAD,
        setup_seconds=searches * (0.02 + 3e-4 * n + 4e-8 * n * n + greedy * n * (2e-3 + 2e-4 * n * pooled)),
    )
