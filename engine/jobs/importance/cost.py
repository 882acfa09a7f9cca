"""Cost model of the importance job, and its partitioning into parts.

The times are fitted to measurements on one core, and overestimate by a factor of about 2.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.linear_pool import SMALL_POOL_SIZE
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.importance.games import MedianGame
from hubscore.engine.jobs.importance.linear_pool import MAX_POINTS, MAX_TABLE_SIZE, MIN_POINTS, LinearPoolGame
from hubscore.engine.jobs.importance.mean_wis import MeanWisGame
from hubscore.engine.jobs.importance.median_ranks import MAX_CACHED_MODELS
from hubscore.engine.jobs.importance.sampling import SUBSET_COUNTS, get_pilot_size
from hubscore.engine.jobs.importance.strategies import ImportancePlan, build_plan, is_weighted
from hubscore.engine.jobs.partitioning import (
    JobPart,
    JobWorkload,
    PartSize,
    estimate_read_bytes,
    estimate_read_seconds,
    partition_by_rounds,
)
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import get_core_count
from hubscore.engine.selection.candidates import select_candidate_inventory
from hubscore.schemas.options import ImportanceOptions, OutputType

SAFETY_FACTOR = 2  # multiplies a measured time
WORKING_BYTES = 2**27  # for blocks, independent of the task
_SECONDS_PER_DRAW_PAIR = 6e-9
_BYTES_PER_PAIR = 16  # of one task
_MONOTONIC_COST_MODELS = 64  # above this model count the strategy is fixed, so cost only increases


@dataclass(frozen=True)
class ImportanceTaskCost:
    typical_seconds: float  # CPU time on real forecasts
    max_seconds: float
    max_bytes: int  # working memory of one thread, excluding the job's forecasts and results


def estimate_task_cost(
    options: ImportanceOptions, output_type: OutputType, n: int, id_count: int
) -> ImportanceTaskCost:
    """Estimate the cost of a task of `n` models with `id_count` values each. `options` must be resolved.

    The upper bounds also apply to fewer models, although an exact strategy can cost more than sampling.
    """
    plan, is_exact = build_plan(options, output_type), options.method == "exact"
    model = _ImportanceCostModel(options, output_type, max(id_count, 1), plan)
    limits = [strategy.exact_limit if is_exact else strategy.auto_limit for strategy in plan.strategies]
    n = int(min(max(n, 2), limits[-1])) if is_exact else max(n, 2)
    sizes = {n, *(int(limit) for limit in limits if limit < n)}
    typical_seconds = SAFETY_FACTOR * model.estimate_nanoseconds(n, worst=False) / 1e9
    max_seconds = 2 * SAFETY_FACTOR * max(model.estimate_nanoseconds(size, worst=True) for size in sizes) / 1e9
    pair_seconds = SAFETY_FACTOR * model.estimate_pairs_ns(n) / 1e9 if options.pairs else 0
    max_bytes = WORKING_BYTES + model.estimate_bytes(n) + options.pairs * 64 * n * n
    return ImportanceTaskCost(typical_seconds + pair_seconds, max_seconds + pair_seconds, max_bytes)


@dataclass(frozen=True)
class _ImportanceCostModel:
    """Estimates of nanoseconds and bytes for tasks of n models with d ids."""

    options: ImportanceOptions
    output_type: OutputType
    d: int
    plan: ImportancePlan

    def estimate_bytes(self, n: int) -> int:
        if self.output_type == "sample":
            return 160 * n * self.d + 40 * n * n * (is_weighted(self.options) or self.options.method == "sampled")
        if self.plan.create_game is LinearPoolGame:
            table_size = min(n * MAX_POINTS, max(MAX_TABLE_SIZE, n * MIN_POINTS))
            return n * 4000 * self.d + 160 * table_size * (self.options.importance_algorithm == "lasomo") + 3 * n * n
        return n * (400 * self.d + 8000)

    def estimate_nanoseconds(self, n: int, worst: bool) -> float:
        d, strategy = self.d, self.plan.select_strategy(n).name
        overhead = 3000 + n * (150 + d * (150 if self.output_type == "sample" else 5))
        if self.output_type == "sample" and strategy != "closed_form":
            overhead += 20 * n * n * d
        if self.plan.create_game is LinearPoolGame:
            return overhead + self._estimate_pool_ns(strategy, n, worst)
        return overhead + self._estimate_kernel_ns(strategy, n, worst)

    def estimate_subset_ns(self, n: int) -> float:
        """Estimate the time to score the ensemble of one arbitrary subset, as for an addition."""
        if self.plan.create_game is LinearPoolGame:
            return self.d * (2000 + 300 * n)
        return self._estimate_ensemble_ns(n) + (20 * n * self.d if self.output_type == "sample" else 0)

    def estimate_pairs_ns(self, n: int) -> float:
        game, pair_count = self.plan.create_game, n * (n - 1) / 2
        if game is MeanWisGame or (game is MedianGame and self.output_type != "pmf" and not is_weighted(self.options)):
            return pair_count * (20 + self.d) + 3 * self._estimate_flips_ns(n)
        if game is LinearPoolGame:
            return n * self._estimate_pool_ns("leave_one_out", n, worst=False)
        if self.output_type == "sample":
            return pair_count * (20 + 40 * self.d + self._estimate_ensemble_ns(n))
        return n * self._estimate_flips_ns(n) if game is MedianGame else (pair_count + n) * self.estimate_subset_ns(n)

    def _estimate_kernel_ns(self, strategy: str, n: int, worst: bool) -> float:
        d = self.d
        if strategy == "leave_one_out":
            return self._estimate_flips_ns(n)
        if strategy == "ranks":
            return n * d * (25 + 3 * n) + (n > MAX_CACHED_MODELS) * n**3 / 5
        if strategy == "meet_in_the_middle":
            return float(2 ** (n / 2) * n * d * 15)
        if strategy == "enumeration":
            return (1 << n) * (1.5 * d if self.plan.create_game is MeanWisGame else n + self._estimate_ensemble_ns(n))
        if strategy == "sampled":
            return 100_000 + self._estimate_subset_count(n, worst) * (self._estimate_flips_ns(n) + 20 * n)
        return 0

    def _estimate_ensemble_ns(self, n: int) -> float:
        """Estimate the time to build and score the ensemble of one subset."""
        if self.output_type == "sample":
            return 30 + 5 * n + n * n / 10
        if self.options.agg_fun == "median":
            return self.d * (80 + 15 * n if is_weighted(self.options) else 40 + 4 * n)
        return 20 + n + self.d * (5 + n / 16)

    def _estimate_flips_ns(self, n: int) -> float:
        """Estimate the time to score one subset with each member added or removed."""
        if self.plan.create_game is MeanWisGame:  # a flip only updates an error total
            return n * (10 + 2 * self.d)
        if self.plan.create_game is MedianGame:
            return n * (20 + self.d * (80 if is_weighted(self.options) else 15))
        return n * self._estimate_ensemble_ns(n)

    def _estimate_pool_ns(self, strategy: str, n: int, worst: bool) -> float:
        d = self.d
        solver_ns = d * (2000 + 300 * n)  # one pool with the general solver, which is the fallback for ties
        if strategy == "leave_one_out":
            return n * (d * (1600 + min(n * n / 6, 60 * n)) + worst * solver_ns)
        if strategy == "enumeration":
            table_ns = 150 * d * 2**n + 1500 * n * n * d * max(1, 2**n / 4000)
            return float((1000 * d * 2**n if n <= SMALL_POOL_SIZE else table_ns) + worst * 2**n * solver_ns / 2)
        setup_ns = 100_000 * n * min(max(n / 32, 1), 8) + 60 * n * n
        return setup_ns + self._estimate_subset_count(n, worst) * n * (200 + 60 * d) * (1 + worst)

    def _estimate_subset_count(self, n: int, worst: bool) -> float:
        """Estimate the number of sampled subsets. It is higher without a control variate, and with few models."""
        if self.options.n_subsets:
            return max(self.options.n_subsets, 32)
        typical = 40 + 2000 / n + n / 2 + 600 / self.d
        if self.options.agg_fun == "median":
            typical *= 20
        elif self.output_type == "sample" or is_weighted(self.options):
            typical *= 4
        return get_pilot_size(self.d) + (int(SUBSET_COUNTS[-1]) if worst else min(typical, int(SUBSET_COUNTS[-1])))


def plan_parts(options: ImportanceOptions, counts: TaskCounts, hub: Hub, size: PartSize) -> list[JobPart]:
    """Estimate the job's cost per round, and partition the job accordingly."""
    output_type = counts.inventory.output_type
    if options.weights:  # models without a positive weight are excluded
        max_weighted = np.minimum(counts.max_models, sum(weight > 0 for weight in options.weights.values()))
        counts = replace(counts, min_models=np.ones_like(max_weighted), max_models=max_weighted)
    # Raises if the model count exceeds the limit of `method: exact`.
    build_plan(options, output_type).select_strategy(max(2, int(counts.max_models.max())))

    @cache
    def get_forecast_cost(n: int, id_count: int) -> tuple[float, float, float]:
        """Return one forecast's share of its task's typical and maximum seconds, and the task's working bytes."""
        cost = estimate_task_cost(options, output_type, n, id_count)
        return cost.typical_seconds / n, cost.max_seconds / n, cost.max_bytes

    @cache
    def get_max_cost(min_models: int, maximum: int, id_count: int) -> tuple[float, ...]:
        """Maximize over all possible model counts, since sampling is cheaper than the largest exact task."""
        sizes = {*range(max(min_models, 2), min(maximum, _MONOTONIC_COST_MODELS)), maximum} - {1}
        costs = [(0, 0, 0), *(get_forecast_cost(n, id_count) for n in sizes)]
        return tuple(map(max, zip(*costs, strict=True)))

    groups = zip(counts.min_models.tolist(), counts.max_models.tolist(), counts.max_width.tolist(), strict=True)
    _, maximum, working_bytes = np.array([get_max_cost(*group) for group in groups], float).T
    # Just below an exact strategy's limit, a task costs many times more than a sampled one. Assuming that for every
    # task would split a large hub's job into needless parts, so assume that the models overlap as in real hubs.
    likely_models = np.ceil(counts.forecast_count / counts.min_tasks).astype(np.int64)
    sizes = np.clip(likely_models, counts.min_models, counts.max_models)
    groups = zip(sizes.tolist(), counts.max_models.tolist(), counts.max_width.tolist(), strict=True)
    typical = np.array([get_max_cost(*group)[0] for group in groups], float)
    if options.compound_taskid_set:  # pairwise distances between the draws of a compound task
        distance_seconds = _SECONDS_PER_DRAW_PAIR * counts.max_models * counts.max_width.astype(float) ** 2
        typical, maximum = typical + distance_seconds, maximum + distance_seconds
    # Each scored task has a row for every model, and every other forecast has a row in `exclusions`.
    model_count, forecasts = len(counts.inventory.models), counts.sum_by_round(counts.forecast_count)
    workload = JobWorkload(
        seconds=counts.sum_by_round(typical * counts.forecast_count),
        max_seconds=counts.sum_by_round(maximum * counts.forecast_count),
        rows=np.maximum(counts.sum_by_round(counts.get_max_tasks(2)) * model_count, forecasts),
        expected_rows=counts.sum_by_round(counts.min_tasks) * model_count,
        working_bytes=working_bytes.max() * get_core_count(),
    )
    workload = _add_addition_workload(workload, options, counts, hub) if options.additions else workload
    workload = _add_pair_workload(workload, counts) if options.pairs else workload
    return partition_by_rounds(counts, workload, size, split_rounds=not (options.compound_taskid_set or options.pairs))


def _add_addition_workload(
    workload: JobWorkload, options: ImportanceOptions, counts: TaskCounts, hub: Hub
) -> JobWorkload:
    """Add the loading and scoring of the candidates, and the rows of `additions`."""
    output_type = counts.inventory.output_type
    inventory = select_candidate_inventory(hub, options.model_copy(update={"output_type": output_type}))
    if inventory.entries.is_empty():
        return workload
    candidates, n = TaskCounts.from_inventory(inventory), int(counts.max_models.max())
    width = int(candidates.max_width.max())
    model = _ImportanceCostModel(options, output_type, width, build_plan(options, output_type))
    forecast_seconds = SAFETY_FACTOR * model.estimate_subset_ns(n + int(candidates.max_models.max())) / 1e9
    forecast_seconds += bool(options.compound_taskid_set) * _SECONDS_PER_DRAW_PAIR * n * n * width**2

    def align_rounds(values: Floats) -> Floats:
        by_round = dict(zip(candidates.rounds, values, strict=True))
        return np.array([by_round.get(round_, 0.0) for round_ in counts.rounds])

    seconds = estimate_read_seconds(candidates) + forecast_seconds * candidates.sum_by_round(candidates.forecast_count)
    rows = counts.sum_by_round(counts.min_tasks) * len(inventory.models)
    return _add_workload(workload, align_rounds(seconds), rows, align_rounds(estimate_read_bytes(candidates)))


def _add_pair_workload(workload: JobWorkload, counts: TaskCounts) -> JobWorkload:
    """Add the memory for each task's interactions, and the rows of `pair_sums`. The task cost has their time."""
    sizes = counts.max_models.astype(np.float64)
    task_bytes = counts.sum_by_round(_BYTES_PER_PAIR * counts.forecast_count * sizes / 2)
    return _add_workload(workload, np.zeros_like(task_bytes), counts.sum_by_round(sizes * (sizes - 1)), task_bytes)


def _add_workload(workload: JobWorkload, seconds: Floats, rows: Floats, round_bytes: Floats) -> JobWorkload:
    """Add the work of a further table of `rows` rows."""
    assert workload.max_seconds is not None and workload.expected_rows is not None
    return replace(
        workload,
        seconds=workload.seconds + seconds,
        max_seconds=workload.max_seconds + seconds,
        rows=np.maximum(workload.rows, rows),
        expected_rows=workload.expected_rows + rows,
        round_bytes=workload.round_bytes + round_bytes,
    )


def suggest_cheaper_options(options: ImportanceOptions) -> str | None:
    if options.importance_algorithm == "lomo":
        return "omit pairs" if options.pairs else None
    if options.method == "exact":
        return "use method auto, which samples where that is faster"
    return "give a smaller n_subsets, or use importance_algorithm lomo"
