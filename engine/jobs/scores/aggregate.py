"""Aggregation of scores across tasks, with pairwise relative skill."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.aggregates import AggregateGroups
from hubscore.engine.jobs.confidence_bounds import RoundSums, compute_loss_bounds, compute_proportion_bounds
from hubscore.engine.jobs.scores.skill import compute_skill_tables
from hubscore.engine.scoring.metrics import METRIC_FORMULAS, is_loss, is_metric, parse_nominal_coverage
from hubscore.schemas.aggregates import ScoresAggregate
from hubscore.schemas.errors import InvalidInputError


def aggregate_scores(
    rows: pl.DataFrame, options: ScoresAggregate, roles: ColumnRoles, predicates: Sequence[pl.Expr] = ()
) -> pl.DataFrame:
    """Compute each group's mean scores, and rank the models by relative skill if `options.relative` is set.

    `predicates` filter the rows. A model that is filtered out still takes part in the other models' comparisons.
    """
    groups = AggregateGroups.from_rows(rows, options, roles, predicates)
    metrics = list(filter(is_metric, rows.columns))
    losses, relative = _get_loss_metrics(rows, metrics), list(dict.fromkeys(options.relative))
    _validate_options(rows, options, groups, metrics, losses)
    rows = groups.filter_input_rows(groups.rows)
    table = groups.compute_statistics(rows, pl.col(metrics).mean(), pl.len().cast(pl.Int64).alias("n"))
    extra_tables = [extra for metric in relative for extra in compute_skill_tables(rows, metric, options)]
    if options.interval:
        extra_tables += _iter_interval_tables(rows, _get_interval_metrics(metrics, losses), options.interval)
    return groups.finalize_table(table, pl.col(f"{relative[0]}_relative_skill") if relative else None, extra_tables)


def _get_loss_metrics(rows: pl.DataFrame, metrics: list[str]) -> list[str]:
    """Return the metrics that are non-negative losses. The log score of samples uses a density, so it is not one."""
    sample_metrics = METRIC_FORMULAS["sample"].keys() - {"log_score"}
    # Probabilities may sum to slightly more than 1.
    is_sample = "log_score" in metrics and (sample_metrics & set(metrics) or (rows["log_score"] < -0.01).any())
    return [name for name in metrics if is_loss(name, "sample" if is_sample else "pmf")]


def _get_interval_metrics(metrics: list[str], losses: list[str]) -> list[str]:
    """Return the metrics that support intervals. Density scores do not: one missing tail draw can dominate a season."""
    supported = [name for name in metrics if name in losses or name == "bias" or parse_nominal_coverage(name)]
    if not supported:
        names = " or ".join(metrics)
        raise InvalidInputError(f"interval: the mean of {names} has none, since one forecast can outweigh a season")
    return supported


def _validate_options(
    rows: pl.DataFrame, options: ScoresAggregate, groups: AggregateGroups, metrics: list[str], losses: list[str]
) -> None:
    for name in options.relative:
        if name not in metrics:
            raise InvalidInputError(f"relative: the job has no metric {name!r}; it has {', '.join(metrics)}")
        if name not in losses:
            raise InvalidInputError(
                f"relative: {name} is not a loss with a minimum of zero, so its ratios are undefined"
            )
    if options.relative and not groups.is_by_model:
        raise InvalidInputError("relative skill compares models, so by must include model_id")
    if options.baseline is not None and not options.relative:
        raise InvalidInputError("baseline applies only to relative skill; specify a metric in relative")
    if options.baseline is not None and options.baseline not in rows["model_id"]:
        scope = f" in the season {options.season}" if options.season else ""
        raise InvalidInputError(f"baseline: the job scored no model {options.baseline!r}{scope}")


def _iter_interval_tables(rows: pl.DataFrame, metrics: list[str], level: float) -> Iterator[pl.DataFrame]:
    all_rounds = RoundSums.from_rows(rows.select("_group", "_round", *metrics), level)
    for name in metrics:
        rounds = RoundSums.from_rows(all_rounds.rows.drop_nulls(name), level) if rows[name].has_nulls() else all_rounds
        if name == "bias":
            lower, upper = 2 * np.array(compute_proportion_bounds(rounds, (rounds.rows[name] + 1) / 2)) - 1
        elif parse_nominal_coverage(name):
            lower, upper = compute_proportion_bounds(rounds, rounds.rows[name])
        else:
            lower, upper = compute_loss_bounds(rounds, name)
        yield rounds.build_bounds_table(f"{name}_", (lower, upper))
