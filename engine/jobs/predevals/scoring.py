"""Per-forecast scores of a target, computed once per scale by the scores and importance jobs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import filter_members
from hubscore.engine.jobs.importance import job as importance_job
from hubscore.engine.jobs.partitioning import batch_rounds, load_batches
from hubscore.engine.jobs.predevals.config import TargetPlan
from hubscore.engine.jobs.scores import job as scores_job
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import Conditions, ImportanceOptions, OutputType, ScoresOptions, Transform
from hubscore.schemas.predevals import TransformConfig

IMPORTANCE_COLUMN = "importance"
_BATCH_BYTES = 400 * 2**20
# Relative to the ensemble score. The dashboard shows as many decimals as the smallest value needs.
_ZERO_TOLERANCE = 1e-12


@dataclass
class TargetScores:
    """Accumulated results of one target. Each table has `model_id`, the task columns and some score columns."""

    tables: list[pl.DataFrame] = field(default_factory=list)
    excluded_tasks: list[pl.DataFrame] = field(default_factory=list)
    exclusion_counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # by reason
    warnings: list[str] = field(default_factory=list)
    has_importance: bool = True

    def record_exclusions(self, exclusions: pl.DataFrame | None) -> None:
        if exclusions is not None and len(exclusions):
            self.excluded_tasks.append(exclusions.select(get_task_columns(exclusions.drop("reason").columns)).unique())
            for reason, count in exclusions["reason"].value_counts().iter_rows():
                self.exclusion_counts[reason] += count


def score_target(hub: Hub, plan: TargetPlan, rounds: Sequence[str], runner: Runner) -> TargetScores:
    """Score a target's forecasts in `rounds`, loading them in batches."""
    scores, column = TargetScores(), hub.config.target_column
    target_filter: Conditions = {column: [plan.entry.name]} if column and plan.entry.name else {}
    main_type = "quantile" if "quantile" in plan.output_types else plan.output_types[0]
    for output_type in plan.output_types:
        options = ScoresOptions(output_type=output_type, filter=target_filter)
        for selection in _iter_rounds(hub, options, rounds, runner):
            _add_scores(scores, plan, selection, runner)
            if output_type == main_type and scores.has_importance:
                _add_importance(scores, plan, selection, runner)
    if not scores.has_importance:
        scores.tables = [table for table in scores.tables if IMPORTANCE_COLUMN not in table.columns]
    return scores


def _iter_rounds(
    hub: Hub, options: ScoresOptions, rounds: Sequence[str], runner: Runner
) -> Iterator[ForecastSelection]:
    values = {name: listed for name, listed in options.filter.items() if isinstance(listed, list)}
    predicates = [pl.col(name).cast(pl.String).is_in(listed) for name, listed in values.items()]
    in_rounds = pl.col(hub.config.round_column).cast(pl.String).is_in(rounds) if hub.config.round_column else False
    inventory = hub.inventory.filter_entries((pl.col("output_type") == options.output_type) & in_rounds, *predicates)
    if len(inventory.entries):
        yield from load_batches(options, hub, batch_rounds(inventory, _BATCH_BYTES), runner)


def _build_transform(scale: TransformConfig | None) -> Transform | None:
    return Transform(fun=scale.fun, offset=scale.args.get("offset", 0)) if scale else None


def _convert_log_base(metric: str, output_type: OutputType, scale: TransformConfig | None) -> pl.Expr:
    """Convert a score on the natural log scale to the logarithm `base` of the transform."""
    unit = math.log(scale.args["base"]) if scale and "base" in scale.args else 1
    return pl.col(metric) / unit ** (2 if output_type == "mean" else 1)


def _add_scores(scores: TargetScores, plan: TargetPlan, selection: ForecastSelection, runner: Runner) -> None:
    output_type = selection.output_type
    columns = [column for column in plan.columns if column.output_type == output_type and not column.is_relative]
    labels = dict.fromkeys(column.label for column in columns)
    for label in labels:
        scale_columns = [column for column in columns if column.label == label]
        scale = plan.transform if label else None
        options = ScoresOptions(metrics=[column.metric for column in scale_columns], transform=_build_transform(scale))
        try:
            result = scores_job.run_scores(options, selection, runner)
        except NothingToScoreError as error:
            exclusions = error.exclusions
        else:
            table, exclusions = result.tables["scores"], result.tables["exclusions"]
            values = (
                _convert_log_base(column.metric, output_type, scale).alias(column.name) for column in scale_columns
            )
            scores.tables.append(table.select(pl.exclude(options.metrics or ()), *values))
            scores.warnings += result.summary["warnings"]
        if exclusions is not None and label and None in labels:
            exclusions = exclusions.filter(reason="outside_transform")  # the natural scale counts the other reasons
        scores.record_exclusions(exclusions)


def _add_importance(scores: TargetScores, plan: TargetPlan, selection: ForecastSelection, runner: Runner) -> None:
    """Add leave-one-out importance among the hub's members, with the hub's method, on the first displayed scale."""
    hub, output_type = selection.hub, selection.output_type
    members = filter_members(
        replace(hub.inventory, entries=selection.inventory.select_matching_rows(hub.inventory.entries))
    )
    selection = replace(selection, forecasts=members.select_matching_rows(selection.forecasts), ignored=pl.DataFrame())
    if selection.forecasts.is_empty():
        return
    scale = plan.transform if plan.transform and not plan.transform.append and output_type != "pmf" else None
    try:
        options = importance_job.resolve_options(ImportanceOptions(transform=_build_transform(scale)), members)
        table = importance_job.run_part(options, selection, runner).tables["importance"].drop_nulls(IMPORTANCE_COLUMN)
    except NothingToScoreError:
        return
    except InvalidInputError as error:
        scores.has_importance = False
        scores.warnings.append(f"importance is left empty: {error.detail}")
        return
    is_negligible = pl.col(IMPORTANCE_COLUMN).abs() <= _ZERO_TOLERANCE * pl.col("ensemble_score")
    value = pl.when(is_negligible).then(0).otherwise(_convert_log_base(IMPORTANCE_COLUMN, output_type, scale))
    scores.tables.append(
        table.select("model_id", *get_task_columns(hub.config.columns), value.alias(IMPORTANCE_COLUMN))
    )
