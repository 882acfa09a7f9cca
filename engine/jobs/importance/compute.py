"""Computation of the importance table from aligned forecasts, in chunks that run in parallel threads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import find_run_starts
from hubscore.engine.combination.averages import require_non_negative
from hubscore.engine.jobs.importance.games import TaskBatch
from hubscore.engine.jobs.importance.sampling import derive_task_seeds, sample_importance
from hubscore.engine.jobs.importance.strategies import ImportancePlan, ImportanceStrategy, build_plan, is_weighted
from hubscore.engine.jobs.result import Result
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.metrics import MAIN_METRICS
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import ImportanceOptions


class StrategySummary(TypedDict):
    """The tasks that one strategy computed."""

    route: str  # the strategy's name
    exact: bool
    n_tasks: int
    min_models: int
    max_models: int


class ImportanceSummary(JobSummary):
    metric: str
    routes: list[StrategySummary]
    candidates: NotRequired[list[str]]  # the models of `additions`


@dataclass(frozen=True)
class ImportanceChunk:
    """Tasks of one block that have `n` models each."""

    block: ForecastBlock
    first_rows: Ints  # (task,): each task's first row in the block
    n: int
    strategy: ImportanceStrategy

    def build_summary(self) -> StrategySummary:
        name, is_exact, n = self.strategy.name, self.strategy.kernel is not None, self.n
        return StrategySummary(route=name, exact=is_exact, n_tasks=len(self.first_rows), min_models=n, max_models=n)


def compute_importance(
    options: ImportanceOptions, aligned: AlignedForecasts, runner: Runner
) -> Result[ImportanceSummary]:
    """Compute a row for each task and model. Every task of `aligned` must have at least two models."""
    if options.agg_fun == "geometric_mean":
        for block in aligned.blocks:
            require_non_negative(block.values)
    plan, metric = build_plan(options, aligned.output_type), MAIN_METRICS[aligned.output_type]
    importance, std_error, score = np.full((3, len(aligned.tasks), len(aligned.models)), np.nan)
    ensemble_score = np.empty(len(aligned.tasks))
    chunks = [chunk for block in aligned.blocks for chunk in _partition_block(block, plan)]
    weights = get_member_weights(options, aligned.models)
    all_exact = all(chunk.strategy.kernel for chunk in chunks)
    seeds = [] if all_exact else derive_task_seeds(aligned.tasks, options.seed)

    def process_chunk(chunk: ImportanceChunk) -> None:
        block, rows = chunk.block, chunk.first_rows[:, None] + np.arange(chunk.n)
        task, model = block.task[chunk.first_rows], block.model[rows]
        values, task_weights = block.values.take(rows, 0), None if weights is None else weights[model]
        batch = build_task_batch(options, aligned, block, chunk.first_rows, values, task_weights, runner)
        cells = task[:, None], model
        results = _solve_batch(batch, plan, chunk.strategy, [seeds[t] for t in task] if seeds else [])
        importance[cells], std_error[cells], score[cells], ensemble_score[task] = results

    runner.map(process_chunk, chunks)

    table = build_importance_table(aligned, importance, std_error, score, ensemble_score)
    name = "energy_score" if options.compound_taskid_set else metric.name
    strategies = merge_strategy_summaries(chunk.build_summary() for chunk in chunks)
    summary = cast(ImportanceSummary, {**aligned.build_summary(), "metric": name, "routes": strategies})
    return Result(summary, {"importance": table, "exclusions": aligned.exclusions})


def get_member_weights(options: ImportanceOptions, models: list[str]) -> Floats | None:
    """Return the weight of each of `models`, or None if the job's weights are equal."""
    return np.array([options.weights[model] for model in models]) if options.weights and is_weighted(options) else None


def build_task_batch(
    options: ImportanceOptions,
    aligned: AlignedForecasts,
    block: ForecastBlock,
    first_rows: Ints,
    values: Floats,
    weights: Floats | None,
    runner: Runner,
) -> TaskBatch:
    """Build the batch of the tasks that start at `first_rows` of `block`, with `values` `(task, member, id)`."""
    return TaskBatch(
        values=values,
        weights=None if weights is None else _rescale_weights(weights),
        observed=apply_transform(block.observed[first_rows], options.transform),
        levels=block.levels if aligned.output_type == "quantile" else np.full(values.shape[2], 0.5),
        metric=MAIN_METRICS[aligned.output_type],
        options=options,
        checkpoint=runner.report_progress,
    )


def build_importance_table(
    aligned: AlignedForecasts, importance: Floats, std_error: Floats, score: Floats, ensemble_score: Floats
) -> pl.DataFrame:
    """Return a row for each task and model, from arrays `(task, model)` that are NaN where a model is absent."""
    task_count, model_count = importance.shape
    columns = {"importance": importance, "std_error": std_error, "score": score}
    task, model = np.arange(task_count).repeat(model_count), np.tile(np.arange(model_count), task_count)
    return aligned.build_key_columns(task, model).with_columns(
        pl.lit(aligned.output_type).alias("output_type"),
        *(pl.Series(name, values.ravel(), nan_to_null=True) for name, values in columns.items()),
        pl.Series("ensemble_score", ensemble_score.repeat(model_count)),
    )


def _rescale_weights(weights: Floats) -> Floats:
    """Divide weights `(task, member)` by each task's maximum, with a floor so that products do not underflow."""
    relative: Floats = np.maximum(weights / weights.max(1, keepdims=True), 1e-150)
    return relative


def _partition_block(block: ForecastBlock, plan: ImportancePlan) -> Iterator[ImportanceChunk]:
    """Partition a block into chunks that depend only on the data, so results are bit-identical at any thread count."""
    starts = find_run_starts(block.task)
    model_counts = np.diff(starts, append=len(block.task))
    for n in np.unique(model_counts).tolist():
        strategy, first_rows = plan.select_strategy(n), starts[model_counts == n]
        chunk_size = max(1, strategy.get_chunk_size(n, block.values.shape[1]))
        for first in range(0, len(first_rows), chunk_size):
            yield ImportanceChunk(block, first_rows[first : first + chunk_size], n, strategy)


def _solve_batch(
    batch: TaskBatch, plan: ImportancePlan, strategy: ImportanceStrategy, seeds: list[int]
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return importance, its standard error, the members' scores and the ensemble's score."""
    with np.errstate(over="ignore", invalid="ignore"):
        game = plan.create_game(batch)
        if strategy.kernel:
            importance, std_error = strategy.kernel(game), np.zeros(1)
        else:
            importance, std_error = sample_importance(batch, plan.get_sampled_factory(), seeds)
        results = importance, std_error, game.member_losses, game.ensemble_loss
    if not all(np.isfinite(result).all() for result in results):
        maximum = np.nanmax(np.abs(batch.values))
        raise InvalidInputError(f"scores overflow: forecasts reach {maximum:g}. Exclude the models with such values")
    return results


def merge_strategy_summaries(summaries: Iterable[StrategySummary]) -> list[StrategySummary]:
    """Return one summary per strategy, in order of model count."""
    merged: dict[str, StrategySummary] = {}
    for summary in sorted(summaries, key=lambda summary: (summary["min_models"], summary["route"])):
        total = merged.setdefault(summary["route"], {**summary, "n_tasks": 0})
        total["n_tasks"] += summary["n_tasks"]
        total["max_models"] = max(total["max_models"], summary["max_models"])
    return list(merged.values())
