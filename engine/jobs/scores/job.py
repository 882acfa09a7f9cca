"""The scores job kind: option resolution, scoring, tables and headline."""

from dataclasses import replace
from typing import NotRequired

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.columns import format_value
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.hub.output_spec import canonicalize_id
from hubscore.engine.jobs.aggregates import add_verdict, build_ranking_notes, get_default_interval
from hubscore.engine.jobs.evaluation import describe_scope, select_evaluated_rows
from hubscore.engine.jobs.joint import compute_joint_scores, resolve_compound_columns
from hubscore.engine.jobs.kind import (
    EXCLUSIONS_TABLE,
    DerivedTableSpec,
    FinishedJob,
    HeadlineSection,
    JobKind,
    StoredTableSpec,
    get_output_specs,
)
from hubscore.engine.jobs.result import Result, merge_summaries
from hubscore.engine.jobs.scores.aggregate import aggregate_scores
from hubscore.engine.jobs.scores.cost import plan_scores_parts
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.joint import JOINT_FORMULAS
from hubscore.engine.scoring.metrics import METRIC_FORMULAS, MetricInputs, find_metric, is_loss
from hubscore.engine.scoring.transforms import apply_transform, check_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, align_forecasts
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.aggregates import ScoresAggregate
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import ScoresOptions

_VALUES_PER_CHUNK = 2**17  # fits in the CPU cache
_VERDICT_COLUMNS = ("lower", "upper", "verdict")


class ScoresSummary(JobSummary):
    metrics: list[str]
    main_metric: str | None  # the loss that ranks the models, if the job has one
    baseline: NotRequired[str | None]  # the hub's; missing in jobs of earlier releases


def compute_single_task_scores(
    options: ScoresOptions, selection: ForecastSelection, runner: Runner
) -> tuple[AlignedForecasts, pl.DataFrame]:
    """Return the aligned forecasts and one row of scores per forecast. `options` is resolved."""
    output_type, metrics = selection.output_type, options.metrics or []
    with runner.time_stage("align"):
        aligned = align_forecasts(selection, transform=options.transform)
    undefined: set[tuple[str, str | None]] = set()

    @np.errstate(over="ignore", invalid="ignore")  # extreme values give infinite or null scores
    def score_chunk(chunk: tuple[ForecastBlock, slice, bool]) -> Floats:
        block, rows, ordered = chunk
        values, observed = (apply_transform(array[rows], options.transform) for array in (block.values, block.observed))
        forecasts = MetricInputs(values, observed, block.levels if output_type == "quantile" else np.empty(0))
        scores = np.full((len(metrics), len(values)), np.nan)
        for row, name in zip(scores, metrics, strict=True):
            metric = find_metric(output_type, name) if ordered or name != "rps" else None
            if metric and (result := metric(forecasts)) is not None:
                row[:] = result
            else:
                undefined.add((name, block.target))
        return scores

    with runner.time_stage("kernel"):
        chunks = []
        for block in aligned.blocks:
            ordered = _order_categories(block, options) if output_type == "pmf" and "rps" in metrics else block
            step = max(1, _VALUES_PER_CHUNK // block.values.shape[1])
            starts = range(0, len(block.task), step)
            chunks += [(ordered or block, slice(start, start + step), ordered is not None) for start in starts]
        scores = np.concatenate(runner.map(score_chunk, chunks), axis=1)
        task, model = aligned.get_forecast_indices()
        order = np.argsort(task, kind="stable")
        table = aligned.build_key_columns(task[order], model[order]).with_columns(
            pl.Series(name, row[order], nan_to_null=True) for name, row in zip(metrics, scores, strict=True)
        )
    requirement = "category order" if output_type == "pmf" else "levels"
    warnings = [
        f"{name} is null for tasks of {target or 'the hub'} that lack the {requirement} it needs"
        for name, target in sorted(undefined, key=str)
    ]
    return replace(aligned, warnings=[*aligned.warnings, *warnings]), table


def _order_categories(block: ForecastBlock, options: ScoresOptions) -> ForecastBlock | None:
    """Reorder the categories of a pmf block, or return None if they have no defined order."""
    if not options.output_type_id_order:
        return block if block.ordered else None
    order = dict.fromkeys(canonicalize_id("pmf", format_value(category)) for category in options.output_type_id_order)
    if missing := [id_ for id_ in block.ids if id_ not in order]:
        raise InvalidInputError(f"output_type_id_order lacks {', '.join(map(repr, missing[:10]))}")
    columns = [block.ids.index(category) for category in order if category in block.ids]
    return replace(block, values=block.values[:, columns], observed=block.observed[:, columns])


def resolve_scores_options(options: ScoresOptions, inventory: Inventory) -> ScoresOptions:
    """Validate options against the selected forecasts, and fill in defaults."""
    output_type = inventory.output_type
    check_transform(options.transform, output_type)
    if options.output_type_id_order and output_type != "pmf":
        raise InvalidInputError(f"output_type_id_order orders the categories of a pmf, not output type {output_type}")
    if columns := resolve_compound_columns(options.compound_taskid_set, inventory):
        metrics = list(dict.fromkeys(options.metrics or JOINT_FORMULAS))
        if unknown := [name for name in metrics if name not in JOINT_FORMULAS]:
            known = " and ".join(JOINT_FORMULAS)
            raise InvalidInputError(f"metrics: compound tasks have {known}, not {', '.join(unknown)}")
        return options.model_copy(update={"metrics": metrics, "compound_taskid_set": columns})
    metrics = list(dict.fromkeys(options.metrics or METRIC_FORMULAS[output_type]))
    if joint := [name for name in metrics if name in JOINT_FORMULAS]:
        raise InvalidInputError(f"metrics: {joint[0]} needs samples and a compound_taskid_set")
    if unknown := [name for name in metrics if not find_metric(output_type, name)]:
        names, known = ", ".join(unknown), ", ".join(METRIC_FORMULAS[output_type])
        raise InvalidInputError(f"metrics: {names} does not fit output type {output_type}, which has {known}")
    needs_order = output_type == "pmf" and "rps" in metrics and not options.output_type_id_order
    if needs_order and not any(spec and spec.order for spec in get_output_specs(inventory)):
        if options.metrics:
            raise InvalidInputError("rps needs the order of the categories: give output_type_id_order, or tasks.json")
        metrics.remove("rps")
    return options.model_copy(update={"metrics": metrics})


def run_scores(options: ScoresOptions, selection: ForecastSelection, runner: Runner) -> Result[ScoresSummary]:
    output_type, metrics = selection.output_type, options.metrics or []
    compute_scores = compute_joint_scores if options.compound_taskid_set else compute_single_task_scores
    aligned, table = compute_scores(options, selection, runner)
    losses = [name for name in (*METRIC_FORMULAS[output_type], *JOINT_FORMULAS) if is_loss(name, output_type)]
    main_metric = next((name for name in losses if name in metrics), None)
    baseline = selection.config.baseline_model
    summary: ScoresSummary = {
        **aligned.build_summary(),
        "metrics": metrics,
        "main_metric": main_metric,
        "baseline": baseline,
    }
    return Result(summary, {"scores": table, "exclusions": aligned.exclusions})


def build_default_aggregate(summary: ScoresSummary, rows: pl.DataFrame) -> ScoresAggregate:
    """Return the options that rank by the main metric, relative to the hub's baseline if `rows` has it."""
    metric, baseline = summary["main_metric"], summary.get("baseline")
    if not metric:
        return ScoresAggregate()
    return ScoresAggregate(relative=[metric], baseline=baseline if baseline and baseline in rows["model_id"] else None)


SCORES_DERIVED_TABLES = {
    "scores/aggregate": DerivedTableSpec[ScoresAggregate, ScoresSummary](
        "Mean scores across tasks, with relative skill if requested.",
        "scores",
        ScoresAggregate,
        aggregate_scores,
        build_default_aggregate,
    )
}


def build_scores_headline(job: FinishedJob[ScoresSummary]) -> list[HeadlineSection]:
    """List the models by relative skill in the latest season, with their mean scores."""
    rows, metric = job.load_table("scores"), job.summary["main_metric"]
    roles = ColumnRoles.from_summary(job.summary, rows.columns)
    evaluated = select_evaluated_rows(rows, roles)
    rows, scope = evaluated.rows, describe_scope(evaluated, roles, job.request)
    if not metric:
        return [HeadlineSection(f"Mean scores. {scope}", aggregate_scores(rows, ScoresAggregate(), roles))]
    options = build_default_aggregate(job.summary, rows).model_copy(update={"interval": get_default_interval(roles)})
    ranking, metrics = aggregate_scores(rows, options, roles), job.summary["metrics"]
    keys, skills = ranking.columns[1 : ranking.columns.index(metrics[0])], [f"{metric}_relative_skill"]
    reference, notes = "1 is a typical model", []
    ranking = add_verdict(ranking, skills[0], 1, "better", "worse")
    if options.baseline:
        skills.insert(0, f"{metric}_scaled_relative_skill")
        reference = f"1 is the baseline, {options.baseline}, for {skills[0]} and its bounds and verdict"
        scaled = add_verdict(ranking, skills[0], 1, "better", "worse")
        is_baseline, has_baseline = pl.col("model_id") == options.baseline, pl.col(skills[0]).is_not_null()
        scaled = scaled.with_columns(verdict=pl.when(is_baseline).then(pl.lit("baseline")).otherwise("verdict"))
        bounds = (pl.when(has_baseline).then(scaled[name]).otherwise(name).alias(name) for name in _VERDICT_COLUMNS)
        ranking = ranking.with_columns(bounds)
        if ranking[skills[0]].has_nulls():
            notes.append(f"Where it is empty, they are those of {skills[1]}, for which 1 is a typical model.")
    text = f"Models by relative skill in {metric}, with their mean scores. Lower is better, and {reference}."
    table = ranking.select(
        *keys, "rank", "model_id", skills[0], *_VERDICT_COLUMNS, *skills[1:], "coverage", *metrics, "n"
    )
    return [HeadlineSection(" ".join([text, *notes, scope, *build_ranking_notes(ranking, options)]), table)]


SCORES_KIND = JobKind(
    resolve_scores_options,
    run_scores,
    {"scores": StoredTableSpec("The metrics of each forecast.", ("model_id",)), "exclusions": EXCLUSIONS_TABLE},
    build_scores_headline,
    SCORES_DERIVED_TABLES,
    plan_parts=plan_scores_parts,
    merge_parts=lambda _options, completed: Result(merge_summaries(completed.summaries), {}),
)
