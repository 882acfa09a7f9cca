"""The importance job kind: option resolution, execution, plot data, tables and headline."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.combination.combine import combine_forecasts, parse_method, split_method
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.evaluation import get_hub_roles
from hubscore.engine.jobs.importance.additions import compute_additions
from hubscore.engine.jobs.importance.aggregate import (
    aggregate_importance,
    find_most_important_models,
    summarize_importance,
)
from hubscore.engine.jobs.importance.compute import ImportanceSummary, compute_importance, merge_strategy_summaries
from hubscore.engine.jobs.importance.cost import plan_parts, suggest_cheaper_options
from hubscore.engine.jobs.importance.headline import build_headline
from hubscore.engine.jobs.importance.pairs import PAIR_COLUMNS, aggregate_pairs, compute_pair_sums, merge_pair_sums
from hubscore.engine.jobs.joint import build_compound_tasks, build_gram_blocks, resolve_compound_columns
from hubscore.engine.jobs.kind import (
    EXCLUSIONS_TABLE,
    DerivedTableSpec,
    JobKind,
    PlotEnsembles,
    PlotTasks,
    StoredTableSpec,
)
from hubscore.engine.jobs.result import CompletedParts, Result, merge_summaries
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.transforms import check_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, align_forecasts
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError, require_known_models
from hubscore.schemas.aggregates import ImportanceAggregate, PairsAggregate
from hubscore.schemas.base import StrictModel
from hubscore.schemas.options import ImportanceOptions

_ENSEMBLE_NAME = "ensemble"
_SAMPLE_LEVELS = (0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99)


def resolve_options(options: ImportanceOptions, inventory: Inventory) -> ImportanceOptions:
    """Validate `options` against the selected forecasts, and fill in the defaults."""
    output_type = inventory.output_type
    method = inventory.resolve_method(options.ensemble_fun, options.agg_fun)
    ensemble_fun, agg_fun = split_method(method)
    compound_set = resolve_compound_columns(options.compound_taskid_set, inventory)
    require_known_models("weights", sorted(options.weights or ()), inventory)
    if options.weights and sum(bool(options.weights.get(model)) for model in inventory.models) < 2:
        raise NothingToScoreError("nothing to score: weights must be above 0 for at least two of the selected models")
    check_transform(options.transform, output_type)
    defaults = {"ensemble_fun": ensemble_fun, "agg_fun": agg_fun, "compound_taskid_set": compound_set}
    return options.model_copy(update=defaults)


def run_part(options: ImportanceOptions, selection: ForecastSelection, runner: Runner) -> Result[ImportanceSummary]:
    unweighted = []
    if options.weights:
        unweighted = [model for model in selection.inventory.models if model not in options.weights]
        selection = select_weighted_models(selection, options.weights)
    joint = None
    if options.compound_taskid_set:
        joint = build_compound_tasks(selection, list(options.compound_taskid_set), options.transform, min_models=2)
        aligned = build_gram_blocks(joint, runner)
    else:
        with runner.time_stage("align"):
            aligned = align_forecasts(selection, transform=options.transform, min_models=2)
    with runner.time_stage("kernel"):
        result = compute_importance(options, aligned, runner)
    ensemble_score = result.tables["importance"]["ensemble_score"].gather_every(len(aligned.models)).to_numpy()
    if options.additions:
        additions = compute_additions(options, selection, aligned, joint, ensemble_score, runner)
        result.tables["additions"], result.summary["candidates"] = additions
    if options.pairs:
        with runner.time_stage("kernel"):
            roles = get_hub_roles(selection.hub)
            result.tables["pair_sums"] = compute_pair_sums(options, aligned, ensemble_score, roles, runner)
        result.summary["target_column"] = roles.target_column
    warnings = [f"weights: {model} has no weight and is excluded" for model in unweighted]
    result.summary["warnings"] = [*result.summary["warnings"], *warnings]
    return result


def merge_parts(options: ImportanceOptions, parts: CompletedParts[ImportanceSummary]) -> Result[ImportanceSummary]:
    summary = merge_summaries(parts.summaries)
    summary["routes"] = merge_strategy_summaries(item for part in parts.summaries for item in part["routes"])
    if not options.pairs:
        return Result(summary, {})
    roles = ColumnRoles(target_column=summary["target_column"])
    return Result(summary, {"pairs": merge_pair_sums(parts.iter_chunks("pair_sums"), roles)})


def select_weighted_models(selection: ForecastSelection, weights: Mapping[str, float]) -> ForecastSelection:
    """Restrict `selection` to the models with a positive weight."""
    forecasts = selection.forecasts.filter(pl.col("model_id").is_in([model for model in weights if weights[model]]))
    if forecasts.is_empty():
        raise NothingToScoreError("nothing to score: no selected model has a weight above 0")
    return replace(selection, forecasts=forecasts)


def build_plot_ensembles(options: ImportanceOptions, _job: object, scope: PlotTasks) -> PlotEnsembles:
    """Rebuild the scored ensemble, which is not stored, for each plotted task, observed or not.

    A pool of samples is represented by its quantiles.
    """
    selection, method = scope.selection, parse_method(options.ensemble_fun, options.agg_fun)
    methods: dict[str, str] = {_ENSEMBLE_NAME: "linear_pool" if selection.output_type == "sample" else method}
    try:
        selection = select_weighted_models(selection, options.weights) if options.weights else selection
        aligned = align_forecasts(selection, transform=options.transform, min_models=2, keep_unobserved=True)
    except NothingToScoreError:
        return PlotEnsembles(methods=methods)
    is_shown, values, weights = scope.is_plotted(aligned).to_numpy(), [], []
    for block in aligned.blocks:
        for task in np.unique(block.task[is_shown[block.task]]):
            rows = np.arange(*np.searchsorted(block.task, [task, task + 1]))
            shares = _compute_member_shares(aligned, block.model[rows], options.weights)
            ids, combined = _combine_task(options, aligned, block, rows, shares)
            member_labels = aligned.build_key_columns(block.task[rows], block.model[rows])
            weights.append(member_labels.with_columns(ensemble=pl.lit(_ENSEMBLE_NAME), weight=shares))
            labels = aligned.tasks[np.full(len(ids), task)]
            values.append(labels.with_columns(model_id=pl.lit(_ENSEMBLE_NAME), output_type_id=ids, value=combined))
    if not values:
        return PlotEnsembles(methods=methods)
    output_type = pl.lit("quantile" if aligned.output_type == "sample" else aligned.output_type)
    return PlotEnsembles(pl.concat(values).with_columns(output_type=output_type), pl.concat(weights), methods)


def _compute_member_shares(aligned: AlignedForecasts, models: Ints, weights: Mapping[str, float] | None) -> Floats:
    raw_weights = np.array([weights[aligned.models[model]] if weights else 1.0 for model in models])
    relative = raw_weights / raw_weights.max()
    return np.asarray(relative / relative.sum())


def _combine_task(
    options: ImportanceOptions, aligned: AlignedForecasts, block: ForecastBlock, rows: Ints, shares: Floats
) -> tuple[pl.Series, Floats]:
    """Return the ids and values of one task's ensemble."""
    values, output_type = block.values[rows], aligned.output_type
    if output_type == "sample":
        is_present = ~np.isnan(values)
        mass = (shares / is_present.sum(1)).repeat(is_present.sum(1))
        pooled = np.quantile(values[is_present], _SAMPLE_LEVELS, weights=mass, method="inverted_cdf")
        return pl.Series(list(map(str, _SAMPLE_LEVELS))), pooled
    method = parse_method(options.ensemble_fun, options.agg_fun)
    levels = block.levels if output_type == "quantile" else None
    weights = shares[None] if np.ptp(shares) else None
    combined = combine_forecasts(values[None], method, output_type, weights=weights, levels=levels)
    return pl.Series(block.ids or [None], dtype=pl.String), combined[0]


TABLES = {
    "importance": StoredTableSpec(
        "Each model's importance in each task.", ("output_type", "model_id"), padding_columns=("ensemble_score",)
    ),
    "additions": StoredTableSpec(
        "How much each non-member would lower the ensemble's score in each task.",
        ("output_type", "model_id"),
        padding_columns=("ensemble_score",),
        padding_models="candidates",
        option="additions",
    ),
    "pairs": StoredTableSpec("The default of the derived table `pairs`.", PAIR_COLUMNS, option="pairs"),
    "pair_sums": StoredTableSpec(
        "The sums by round from which pairs is computed.", ("is_evaluated", *PAIR_COLUMNS), option="pairs"
    ),
    "exclusions": EXCLUSIONS_TABLE,
}
DERIVED_TABLES: dict[str, DerivedTableSpec] = {
    "importance/aggregate": DerivedTableSpec(
        "Importance across tasks, as a ranking.",
        "importance",
        ImportanceAggregate,
        aggregate_importance,
        lambda _summary, _rows: ImportanceAggregate(),
    ),
    "additions/aggregate": DerivedTableSpec(
        "The non-members' effects across tasks, as a ranking.",
        "additions",
        ImportanceAggregate,
        partial(aggregate_importance, keep_absent=False),
    ),
    "pairs": DerivedTableSpec(
        "How far each two members cover for each other, and how their errors correlate.",
        "pair_sums",
        PairsAggregate,
        aggregate_pairs,
    ),
    "importance/summary": DerivedTableSpec(
        "Each model's number of tasks, and its least and greatest importance.",
        "importance",
        StrictModel,
        lambda rows, _options, _roles, filters: summarize_importance(rows, filters),
    ),
    "importance/winners": DerivedTableSpec(
        "The most important model of each task.",
        "importance",
        StrictModel,
        lambda rows, _options, _roles, filters: find_most_important_models(rows, filters),
    ),
}


IMPORTANCE_KIND = JobKind(
    resolve_options,
    run_part,
    TABLES,
    build_headline,
    DERIVED_TABLES,
    plan_parts=plan_parts,
    suggest_cheaper_options=suggest_cheaper_options,
    merge_parts=merge_parts,
    build_plot_ensembles=build_plot_ensembles,
)
