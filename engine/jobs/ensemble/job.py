"""The ensemble job kind: execution of a part, merging of parts, tables, headline and plot data."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from hubscore.engine.jobs.ensemble.backtest import (
    FLATTERED_NOTICE,
    align_benchmark,
    build_backtest_table,
    compute_log_offset,
    read_benchmark,
    score_round,
)
from hubscore.engine.jobs.ensemble.build import (
    EnsembleSummary,
    RecipeEnsemble,
    build_ensemble_rows,
    build_outlier_rows,
    build_recipe_ensembles,
    build_weight_rows,
    merge_model_task_rows,
)
from hubscore.engine.jobs.ensemble.cost import plan_parts, suggest_cheaper_options
from hubscore.engine.jobs.ensemble.headline import build_headline
from hubscore.engine.jobs.ensemble.history import EnsembleHistory, TargetRound, read_history
from hubscore.engine.jobs.ensemble.options import (
    get_required_recipes,
    resolve_options,
    select_benchmarks,
)
from hubscore.engine.jobs.ensemble.outliers import OUTLIER_FACTOR
from hubscore.engine.jobs.ensemble.round_forecasts import get_round_target_columns
from hubscore.engine.jobs.ensemble.trained_losses import describe_trained_losses
from hubscore.engine.jobs.kind import (
    EXCLUSIONS_TABLE,
    FinishedJob,
    JobKind,
    PlotEnsembles,
    PlotTasks,
    StoredTableSpec,
)
from hubscore.engine.jobs.result import CompletedParts, Result, merge_summaries, sum_counts
from hubscore.engine.jobs.scores.job import SCORES_DERIVED_TABLES
from hubscore.engine.jobs.submission.writer import build_job_submission
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.metrics import MAIN_METRICS, METRIC_FORMULAS
from hubscore.engine.selection.alignment import EXCLUSION_REASONS
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.schemas.formatting import format_count
from hubscore.schemas.options import EnsembleOptions

_WARMUP_ROUNDS = 4  # rounds after which a lack of training data causes a warning
TABLES = {
    "ensemble": StoredTableSpec(
        "Each recipe's ensemble, as model output.", ("model_id", "output_type", "output_type_id")
    ),
    "weights": StoredTableSpec("Each member's weight by recipe, round and target.", ("recipe", "model_id")),
    "scores": StoredTableSpec("Each forecast's own metrics.", ("model_id",)),
    "backtest": StoredTableSpec("Each recipe's score over the benchmark's, by target.", ("benchmark", "recipe")),
    "outliers": StoredTableSpec("Each forecast that is far larger or smaller than the others.", ("model_id",)),
    "exclusions": EXCLUSIONS_TABLE,
}
SCRATCH_TABLES = {
    "sums": StoredTableSpec("Each round's summed scores, beside the benchmark's.", ("benchmark", "recipe"))
}


def run_part(options: EnsembleOptions, selection: ForecastSelection, runner: Runner) -> Result[EnsembleSummary]:
    hub, config = selection.hub, selection.config
    benchmark_names = select_benchmarks(options, hub, selection.inventory)
    recipes, requested = get_required_recipes(options, config, benchmark_names), options.recipes or {}
    with runner.time_stage("align"):
        history = read_history(options, selection)
        models = {name: read_benchmark(options, selection, name) for name in {*benchmark_names.values()} - {*recipes}}
        offsets = {target: compute_log_offset(hub, target, selection.output_type) for target in benchmark_names}
    with runner.time_stage("kernel"):
        by_round: dict[TargetRound, list[RecipeEnsemble]] = defaultdict(list)
        for ensemble in build_recipe_ensembles(history.rounds, recipes, config, options.seed, runner):
            by_round[ensemble.target_round].append(ensemble)

        def build_tables(current: TargetRound) -> dict[str, pl.DataFrame]:
            forecasts, benchmark = current.forecasts, benchmark_names[current.forecasts.target]
            outputs = [ensemble for ensemble in by_round[current] if ensemble.recipe in requested]
            benchmark_values = {}
            if benchmark in models:
                benchmark_forecasts = models[benchmark].get(forecasts.key)
                benchmark_values[benchmark] = align_benchmark(forecasts, benchmark_forecasts)
            scores, sums = score_round(
                by_round[current], benchmark_values, benchmark, offsets[forecasts.target], config
            )
            shown = {*requested, benchmark}
            return {
                "ensemble": pl.concat(map(build_ensemble_rows, outputs)),
                "weights": pl.concat(build_weight_rows(ensemble, config) for ensemble in outputs),
                "outliers": build_outlier_rows(current, outputs),
                "scores": scores if recipes.keys() <= shown else scores.filter(pl.col("model_id").is_in(shown)),
                "sums": sums,
            }

        chunks = runner.map(build_tables, history.rounds)
        tables = {name: pl.concat(chunk[name] for chunk in chunks) for name in chunks[0]}
        if any(current.forecasts.model_task for current in history.rounds):
            tables |= merge_model_task_rows(
                chunks, [len(current.forecasts.tasks) for current in history.rounds], config
            )
    summary = _build_summary(options, history, tables["outliers"])
    summary["target_column"] = config.target_column
    warnings = {warning for group in by_round.values() for warning in _iter_round_warnings(options, group)}
    summary["warnings"] += sorted(warnings)
    return Result(summary, {**tables, "exclusions": history.exclusions})


def _build_summary(options: EnsembleOptions, history: EnsembleHistory, outliers: pl.DataFrame) -> EnsembleSummary:
    assert options.output_type
    round_forecasts = [current.forecasts for current in history.rounds]
    latest_round = round_forecasts[-1].round
    latest_outliers = {
        current.forecasts.members[i]
        for current in history.rounds
        if current.forecasts.round == latest_round
        for i in np.flatnonzero(current.outliers.is_outlier.any(0))
    }
    return {
        "output_type": options.output_type,
        "models": sorted({member for forecasts in round_forecasts for member in forecasts.members}),
        "n_tasks": sum(len(forecasts.tasks) for forecasts in round_forecasts),
        "exclusions": dict.fromkeys(EXCLUSION_REASONS, 0),  # the registry fills in the counts of `count_exclusions`
        "recipes": sorted(options.recipes or {}),
        "metrics": list(METRIC_FORMULAS[options.output_type]),
        "main_metric": MAIN_METRICS[options.output_type].name,
        "latest_round": latest_round,
        "flattered": history.is_flattered,
        "outliers": dict(outliers["model_id"].value_counts().iter_rows()),
        "latest_outliers": sorted(latest_outliers),
        "latest_single_member_task_count": sum(
            int((forecasts.present.sum(1) == 1).sum())
            for forecasts in round_forecasts
            if forecasts.round == latest_round
        ),
        "warnings": list(history.warnings),
    }


def _iter_round_warnings(options: EnsembleOptions, ensembles: list[RecipeEnsemble]) -> Iterator[str]:
    """Yield the warnings of one round and target. They contain no counts, so duplicates across rounds collapse."""
    current, recipes = ensembles[0].target_round, options.recipes or {}
    for pair in np.unique(current.outliers.is_undecided[current.outliers.is_undecided.any(1)], axis=0):
        names = " and ".join(current.forecasts.members[i] for i in np.flatnonzero(pair))
        yield (
            f"{names} differ by a factor of over {OUTLIER_FACTOR} in tasks that no other member forecast, and no "
            "reference value identifies the outlier. Both are included: check the table outliers before publishing"
        )
    if current.forecasts.round_date is None and any(recipe.needs_training for recipe in recipes.values()):
        yield "a round without a date is not trained, because the observations available for it are unknown"
    earlier_round_count = len(current.get_window_rounds(len(current.previous)))
    is_past_warmup = current.forecasts.round_date and earlier_round_count >= _WARMUP_ROUNDS
    for ensemble in ensembles:
        recipe = recipes.get(ensemble.recipe)
        if is_past_warmup and recipe and recipe.needs_training and not ensemble.weighted.n_training_tasks:
            yield (
                f"{current.forecasts.target or 'the hub'} has rounds after the first few that could not be trained "
                "and use the members' median: too few observations have an as_of on or before the round's deadline"
            )
        if np.isnan(ensemble.values[:, 0]).any():
            is_unweighted = not ensemble.weighted.shares.any(1).all()
            reason = "no model with a weight forecast" if is_unweighted else "most members' trajectories lack"
            yield f"recipe {ensemble.recipe} omits the tasks that {reason}"


def merge_part_results(options: EnsembleOptions, job: CompletedParts[EnsembleSummary]) -> Result[EnsembleSummary]:
    summary, last = merge_summaries(job.summaries), job.summaries[-1]
    summary["latest_round"], summary["latest_outliers"] = last["latest_round"], last["latest_outliers"]
    summary["latest_single_member_task_count"] = last.get("latest_single_member_task_count", 0)
    summary["outliers"] = dict(sorted(sum_counts([part["outliers"] for part in job.summaries]).items()))
    summary["flattered"] = any(part["flattered"] for part in job.summaries)
    sums, target_column = pl.concat(job.iter_chunks("sums")), summary["target_column"]
    table = build_backtest_table(sums.filter(pl.col("recipe").is_in(summary["recipes"])), target_column)
    summary["trained_losses"] = describe_trained_losses(sums, target_column, summary["main_metric"])
    summary["warnings"] += summary["trained_losses"].values()
    summary["warnings"] += _iter_job_warnings(options, summary, table)
    return Result(summary, {"backtest": table})


def _iter_job_warnings(options: EnsembleOptions, summary: EnsembleSummary, table: pl.DataFrame) -> Iterator[str]:
    if summary["flattered"]:
        yield FLATTERED_NOTICE
    if task_count := summary["latest_single_member_task_count"]:
        tasks = format_count(task_count, "task")
        yield f"the latest round has {tasks} with one member, which a submission omits unless min_members is 1"
    if models := summary["latest_outliers"]:
        yield (
            f"in the latest round, forecasts of {', '.join(models)} are over {OUTLIER_FACTOR} times too large or "
            "too small relative to the other members': see the table outliers"
        )
    for name, recipe in sorted((options.recipes or {}).items()):
        weights = recipe.weights if isinstance(recipe.weights, dict) else {}
        if absent := sorted(model for model, weight in weights.items() if weight and model not in summary["models"]):
            yield f"recipe {name} has a weight for {', '.join(absent)}: not a member in any selected round"
        if weights and (unweighted := [model for model in summary["models"] if model not in weights]):
            yield f"recipe {name} has no weight for {', '.join(unweighted)}, and excludes them"
    if options.benchmark and not table["n_tasks"].sum():
        yield f"the benchmark {options.benchmark} has no observed task in common with the ensembles, at their levels"


def build_plot_ensembles(
    _options: EnsembleOptions, job: FinishedJob[EnsembleSummary], scope: PlotTasks
) -> PlotEnsembles:
    """Return every recipe's stored values for the plotted tasks, with its weights in those rounds."""
    columns = get_round_target_columns(scope.selection.config)
    weights = scope.filter_rows(job.load_table("weights"), columns).rename({"recipe": "ensemble"})
    methods = dict(weights.select("ensemble", "method").iter_rows())
    values = scope.filter_rows(job.load_table("ensemble"))
    return PlotEnsembles(values, weights.select("ensemble", *columns, "model_id", "weight"), methods)


ENSEMBLE_KIND = JobKind[EnsembleOptions, EnsembleSummary](
    resolve_options,
    run_part,
    TABLES,
    build_headline,
    {"scores/aggregate": SCORES_DERIVED_TABLES["scores/aggregate"]},
    plan_parts=plan_parts,
    suggest_cheaper_options=suggest_cheaper_options,
    merge_parts=merge_part_results,
    scratch_tables=SCRATCH_TABLES,
    build_submission=build_job_submission,
    build_plot_ensembles=build_plot_ensembles,
)
