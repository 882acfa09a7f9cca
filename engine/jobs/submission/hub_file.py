"""A hub's complete file for one round: every target and output type, from stored jobs or built on request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast, get_args

import polars as pl

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.ensemble.options import DEFAULT_RECIPES, TRAINED_RECIPE
from hubscore.engine.jobs.kind import FinishedJob, HubFile
from hubscore.engine.jobs.registry import execute_job, resolve_job_options
from hubscore.engine.jobs.submission.published_layout import read_published_layout
from hubscore.engine.jobs.submission.task_selection import list_mandatory_types
from hubscore.engine.jobs.submission.writer import EnsembleSource, assemble_file, select_recipe, select_round
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import (
    NothingToScoreError,
    apply_default_output_type,
    select_forecasts,
    select_inventory,
)
from hubscore.schemas.errors import InvalidInputError, NotFoundError
from hubscore.schemas.options import EnsembleOptions, OutputType, Recipe, SubmissionOptions


@dataclass(frozen=True)
class StandingEnsemble:
    """An ensemble analysis, and the results of its last run."""

    options: EnsembleOptions
    summary: EnsembleSummary | None = None
    # Takes a round and a table's name. None if the run is of an earlier revision or request.
    load_round_table: Callable[[str, str], pl.DataFrame] | None = None


def list_published_output_types(hub: Hub) -> list[OutputType]:
    """Return the output types of the published ensemble's latest round."""
    published = hub.inventory.filter_entries(pl.col("model_id") == (hub.config.published_model or ""))
    if len(published.rounds):
        published = published.filter_entries(pl.col(published.rounds.name) == published.rounds[-1])
    return published.output_types


def get_output_type(hub: Hub, options: EnsembleOptions) -> OutputType | None:
    """Return the output type of an unattended job, or None if it selects nothing."""
    try:
        return select_inventory(hub, apply_default_output_type(hub, options)).output_type
    except NothingToScoreError:
        return None


def build_hub_submission(
    hub: Hub,
    options: SubmissionOptions,
    analyses: Sequence[StandingEnsemble] = (),
    runner: Runner | None = None,
    backtest: bool = False,
) -> HubFile:
    """Build the file. The first of `analyses` defines the recipes, and the options of output types that have none.

    With `backtest`, a `trained` ensemble is built for all rounds, to find whether it has lost to `equal`.
    """
    if not hub.inventory.hub_models:
        raise NotFoundError("the hub has no model output")
    main = analyses[0] if analyses else StandingEnsemble(EnsembleOptions())
    recipes = main.options.recipes or DEFAULT_RECIPES
    recipe = select_recipe(sorted(recipes), options.recipe)
    own_analyses = {item.options.output_type or get_output_type(hub, item.options): item for item in reversed(analyses)}
    by_type: Mapping[OutputType, StandingEnsemble] = {
        name: _adapt_analysis(
            hub, own_analyses.get(name, StandingEnsemble(main.options)), name, recipe, recipes[recipe]
        )
        for name in get_args(OutputType)
        if name in hub.inventory.output_types
    }
    round_id = select_round(hub, [analysis.options for analysis in by_type.values()], options)
    layout = read_published_layout(hub, round_id) if options.layout == "published" else None
    rules, output_types = hub.config.rules.get_round_rules(round_id), set(by_type)
    if rules:
        output_types &= set(rules.output_types)
    if layout and output_types & set(layout.output_types):
        tasks = rules.model_tasks if rules else ()
        mandatory = (name for task in tasks for name in list_mandatory_types(task, hub.config))
        output_types &= {*layout.output_types, *mandatory}
    load_round = partial(_load_round, hub, runner or Runner(), backtest and recipe == TRAINED_RECIPE)
    sources = [
        EnsembleSource(item.options, partial(load_round, item))
        for name, item in by_type.items()
        if name in output_types
    ]
    file = assemble_file(hub, sources, recipe, round_id, layout, options)
    if recipe == TRAINED_RECIPE and not (backtest or main.summary):
        return replace(
            file, notes=(*file.notes, "no ensemble analysis has run, so trained has no backtest against equal")
        )
    return file


def _adapt_analysis(
    hub: Hub, analysis: StandingEnsemble, output_type: OutputType, name: str, main_recipe: Recipe
) -> StandingEnsemble:
    """Return `analysis` with only the recipe `name`. If its own is not `main_recipe`, its results are not used."""
    if (analysis.options.recipes or DEFAULT_RECIPES).get(name) != main_recipe:
        analysis = StandingEnsemble(analysis.options)
    try:
        hub.config.resolve_method(main_recipe.ensemble_fun, main_recipe.agg_fun, output_type)
    except InvalidInputError:  # such as a median of samples
        main_recipe = main_recipe.model_copy(update={"ensemble_fun": None, "agg_fun": None})
    update = {"output_type": output_type, "recipes": {name: main_recipe}, "benchmark": None, "n_last": None}
    return replace(analysis, options=analysis.options.model_copy(update=update))


def _load_round(
    hub: Hub, runner: Runner, backtest: bool, analysis: StandingEnsemble, round_id: str
) -> FinishedJob[EnsembleSummary]:
    if analysis.summary and analysis.load_round_table and len(analysis.load_round_table(round_id, "ensemble")):
        return FinishedJob({}, analysis.summary, partial(analysis.load_round_table, round_id))
    selection = select_forecasts(hub, analysis.options, None if backtest else [round_id])
    result = execute_job(resolve_job_options(analysis.options, selection.inventory), selection, runner)
    summary = cast(EnsembleSummary, result.summary)
    if not backtest:
        summary["trained_losses"] = analysis.summary.get("trained_losses", {}) if analysis.summary else {}
    return FinishedJob({}, summary, result.tables.__getitem__)
