"""Aggregation of per-task importance into rankings and summaries."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.ingestion.reserved_columns import get_result_task_columns
from hubscore.engine.jobs.aggregates import AggregateGroups, add_key_ids
from hubscore.engine.jobs.confidence_bounds import RoundSums, compute_mean_bounds, compute_quantile_bounds
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.aggregates import ImportanceAggregate, NaAction

_IMPORTANCE, _SCORE, _STD_ERROR = pl.col("importance"), pl.col("score"), pl.col("std_error")
_PERTURBATION_COUNT = 40
DOMINANT_TASK_SHARE = 0.5  # above this `max_task_share`, a verdict must name the task


def aggregate_importance(
    rows: pl.DataFrame,
    options: ImportanceAggregate,
    roles: ColumnRoles,
    filters: Sequence[pl.Expr] = (),
    keep_absent: bool = True,
) -> pl.DataFrame:
    """Aggregate importance by group, and rank the models by their share of the ensemble's score.

    `filters` select the output rows. Filtering out a model changes neither the others' imputed values nor their ranks.
    Without `keep_absent`, or within seasons, a model that forecast none of a group's tasks has no row.
    """
    groups = AggregateGroups.from_rows(rows, options, roles, filters, _IMPORTANCE.is_not_null())
    is_sampled = bool((rows["std_error"] > 0).any())
    rows = _impute_missing(groups.rows.with_columns(_present=_IMPORTANCE.is_not_null()), options.na_action)
    rows = groups.filter_input_rows(rows)
    rows = rows.with_columns(pl.when(_IMPORTANCE.is_not_null()).then("ensemble_score"))
    is_present, ensemble_total = pl.col("_present"), pl.sum("ensemble_score")
    table = groups.compute_statistics(
        rows,
        _aggregate_column(_IMPORTANCE, options),
        _aggregate_column(_SCORE, options),
        is_present.sum().cast(pl.Int64).alias("n"),
        (~is_present).sum().cast(pl.Int64).alias("n_missing"),
        pl.when(ensemble_total > 0).then(_IMPORTANCE.sum() / ensemble_total).alias("relative_importance"),
        *([_build_max_task_share(pl.when(is_present).then(_IMPORTANCE))] if groups.is_by_model else []),
    )
    if groups.is_by_model and (not keep_absent or options.season or SEASON_COLUMN in groups.by):
        table = table.filter(pl.col("n") > 0)
    extra_tables = [_compute_std_error(rows, options)] if is_sampled else []
    if options.interval:
        extra_tables += _compute_intervals(rows, options, options.interval)
    return groups.finalize_table(table, -pl.col("relative_importance"), extra_tables)


def _build_max_task_share(importance: pl.Expr) -> pl.Expr:
    total = importance.abs().sum()
    return pl.when(total > 0).then(importance.abs().max() / total).alias("max_task_share")


def find_dominant_tasks(rows: pl.DataFrame, roles: ColumnRoles) -> pl.DataFrame:
    """Return, for each model and target whose `max_task_share` is above 0.5, that share and its task."""
    keys = ["model_id", *(name for name in [roles.target_column] if name and name in rows.columns)]
    rows = rows.drop_nulls("importance")
    shares = rows.group_by(keys).agg(_build_max_task_share(_IMPORTANCE), _largest=_IMPORTANCE.abs().max())
    shares = shares.filter(pl.col("max_task_share") > DOMINANT_TASK_SHARE)
    tasks = rows.join(shares, keys, nulls_equal=True).filter(_IMPORTANCE.abs() == pl.col("_largest"))
    return tasks.select("model_id", *get_result_task_columns(rows.columns), "max_task_share").sort(keys[::-1])


def _impute_missing(rows: pl.DataFrame, na_action: NaAction) -> pl.DataFrame:
    if na_action == "drop":
        return rows
    if na_action == "zero":
        return rows.with_columns(_IMPORTANCE.fill_null(0), _STD_ERROR.fill_null(0))
    fill_values = {
        "worst": (_IMPORTANCE.min(), _SCORE.max(), _STD_ERROR.min_by(_IMPORTANCE)),
        "average": (_IMPORTANCE.mean(), _SCORE.mean(), _STD_ERROR.mean()),
    }[na_action]
    pairs = zip((_IMPORTANCE, _SCORE, _STD_ERROR), fill_values, strict=True)
    return rows.with_columns(column.fill_null(fill.over("_task")) for column, fill in pairs)


def _aggregate_column(column: pl.Expr, options: ImportanceAggregate) -> pl.Expr:
    if options.quantile_level is not None:
        return column.quantile(options.quantile_level, "linear")
    return column.mean() if options.fun == "mean" else pl.when(column.count() > 0).then(column.sum())


def _compute_std_error(rows: pl.DataFrame, options: ImportanceAggregate) -> pl.DataFrame:
    """Return each group's `std_error`. Tasks are independent; models of one task are not, so their errors add."""
    rows = rows.select("_group", "_task", _IMPORTANCE, _STD_ERROR).drop_nulls("importance")
    if options.quantile_level is None:
        tasks = rows.group_by("_group", "_task").agg(_STD_ERROR.sum(), _count=pl.len())
        total = (_STD_ERROR**2).sum().sqrt()
        return tasks.group_by("_group").agg(total / pl.sum("_count") if options.fun == "mean" else total)
    # A quantile has no closed form, so measure its spread when the values are perturbed by their standard errors.
    rng = np.random.default_rng(0)
    noises = (pl.Series(rng.normal(size=len(rows))) for _ in range(_PERTURBATION_COUNT))
    perturbed = (rows.select("_group", _IMPORTANCE + _STD_ERROR * noise) for noise in noises)
    estimates = pl.concat(frame.group_by("_group").agg(_aggregate_column(_IMPORTANCE, options)) for frame in perturbed)
    return estimates.group_by("_group").agg(std_error=_IMPORTANCE.std())


def _compute_intervals(rows: pl.DataFrame, options: ImportanceAggregate, level: float) -> list[pl.DataFrame]:
    rows = rows.select("_group", "_round", "importance", "ensemble_score").drop_nulls("importance")
    round_sums = RoundSums.from_rows(rows, level)
    if options.quantile_level is not None:
        lower, upper = compute_quantile_bounds(round_sums, "importance", options.quantile_level)
    else:
        multiplier = round_sums.seasons.sum_by_series(round_sums.row_counts) if options.fun == "sum" else 1
        lower, upper = np.multiply(compute_mean_bounds(round_sums, "importance"), multiplier)
    relative_bounds = compute_mean_bounds(round_sums, "importance", per="ensemble_score")
    return [
        round_sums.build_bounds_table("relative_importance_", relative_bounds),
        round_sums.build_bounds_table("", (lower, upper)),
    ]


def summarize_importance(rows: pl.DataFrame, filters: Sequence[pl.Expr] = ()) -> pl.DataFrame:
    """Return each model's task count and its minimum and maximum importance."""
    counts = {"n_tasks": _IMPORTANCE.count().cast(pl.Int64), "n_missing": _IMPORTANCE.null_count().cast(pl.Int64)}
    extremes = {"min_importance": _IMPORTANCE.min(), "max_importance": _IMPORTANCE.max()}
    return filter_rows(rows, filters).group_by("model_id").agg(**counts, **extremes).sort("model_id")


def find_most_important_models(rows: pl.DataFrame, filters: Sequence[pl.Expr] = ()) -> pl.DataFrame:
    """Return the most important model of each task. Ties go to the first model."""
    task_columns = get_result_task_columns(rows.columns)
    rows = add_key_ids(rows, _task=task_columns)
    # Identical models can differ by rounding error.
    threshold = _IMPORTANCE.max().over("_task") - 1e-12 * pl.col("ensemble_score").abs()
    winners = rows.filter(_IMPORTANCE.ge(threshold)).filter(pl.col("_task").is_first_distinct())
    return filter_rows(winners, filters).select(*task_columns, "model_id", "importance")
