"""The `subset` job kind: its entry point, tables, headline and plot."""

import polars as pl

from hubscore.engine.combination.combine import parse_method
from hubscore.engine.jobs import kind
from hubscore.engine.jobs.kind import FinishedJob, HeadlineSection, PlotEnsembles, PlotTasks, StoredTableSpec
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.subset import calibration, hub_models
from hubscore.engine.jobs.subset.cost import is_batched, plan_subset_parts
from hubscore.engine.jobs.subset.headline import describe_exclusions, describe_selection
from hubscore.engine.jobs.subset.options import resolve_subset_options
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.schemas.options import SubsetOptions


def run_subset_job(options: SubsetOptions, selection: ForecastSelection, runner: Runner) -> Result[SubsetSummary]:
    """Optimise a calibration for sample output, and hub models otherwise. `options` must be resolved."""
    optimise = calibration.optimise_calibration if selection.output_type == "sample" else hub_models.optimise_hub_models
    return optimise(options, selection, runner)


SUBSET_TABLES = {
    "evaluation": StoredTableSpec("The score of each evaluated ensemble size.", ("n",), has_task_columns=False),
    "members": StoredTableSpec(
        "Each model's rank and weight, and whether it was selected.", ("model_id",), has_task_columns=False
    ),
    "ensemble": StoredTableSpec("The ensemble, as model output.", ("model_id", "output_type", "output_type_id")),
    "exclusions": kind.EXCLUSIONS_TABLE,
}


def build_subset_headline(job: FinishedJob[SubsetSummary]) -> list[HeadlineSection]:
    """Return the description of the selection, the excluded models, and the table of selected members."""
    selected = job.load_table("members").filter("selected").drop("selected")
    non_empty = selected.select(column.name for column in selected if column.null_count() < len(selected))
    texts = filter(None, (describe_selection(job.request, job.summary), describe_exclusions(job.summary)))
    return [*map(HeadlineSection, texts), HeadlineSection("The chosen members:", non_empty)]


def load_plot_ensembles(options: SubsetOptions, job: FinishedJob[SubsetSummary], view: PlotTasks) -> PlotEnsembles:
    """Return the stored ensemble's values, with the weights of the selected members."""
    table = job.load_table("ensemble")
    name = table["model_id"][0]
    weights = job.load_table("members").filter("selected").select(pl.lit(name).alias("ensemble"), "model_id", "weight")
    is_sample = view.selection.output_type == "sample"
    method = "linear_pool" if is_sample else parse_method(options.ensemble_fun, options.agg_fun)
    return PlotEnsembles(view.filter_rows(table), weights, {name: method})


_SELECTED_FORECASTS = kind.ExcerptTableSpec[SubsetSummary](
    "The selected members' forecasts.", lambda summary: pl.col("model_id").is_in(summary["optimal_model_ids"])
)
SUBSET_KIND = kind.JobKind[SubsetOptions, SubsetSummary](
    resolve_subset_options,
    run_subset_job,
    SUBSET_TABLES,
    build_subset_headline,
    excerpt_tables={"draws": _SELECTED_FORECASTS},
    plan_parts=plan_subset_parts,
    batched_runner=kind.BatchedRunner(is_batched, hub_models.optimise_in_batches),
    build_plot_ensembles=load_plot_ensembles,
)
