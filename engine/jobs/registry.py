"""Registry of job kinds, and the steps that run a job of any kind."""

from typing import Any

import polars as pl

from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.jobs.ensemble.job import ENSEMBLE_KIND
from hubscore.engine.jobs.importance.job import IMPORTANCE_KIND
from hubscore.engine.jobs.kind import FinishedJob, HeadlineSection, JobKind
from hubscore.engine.jobs.predevals.bundle import PREDEVALS_KIND
from hubscore.engine.jobs.result import CompletedParts, Result, count_exclusions, sort_tables_by_round
from hubscore.engine.jobs.scores.job import SCORES_KIND
from hubscore.engine.jobs.subset.job import SUBSET_KIND
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import describe_empty_result
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError, select_forecasts
from hubscore.engine.selection.summary import finalize_summary
from hubscore.schemas.options import JobOptions
from hubscore.schemas.responses import HeadlineResponse, HeadlineSectionResponse

KINDS: dict[str, JobKind[Any, Any]] = {
    "importance": IMPORTANCE_KIND,
    "subset": SUBSET_KIND,
    "scores": SCORES_KIND,
    "ensemble": ENSEMBLE_KIND,
}
BUNDLE_KINDS = {"predevals": PREDEVALS_KIND}
DERIVED_TABLES = {name: table for kind in KINDS.values() for name, table in kind.derived_tables.items()}
_MAX_HEADLINE_ROWS = 1000


def resolve_job_options[OptionsT: JobOptions](options: OptionsT, inventory: Inventory) -> OptionsT:
    """Validate options against the inventory of the selected forecasts, and fill in defaults."""
    typed_options = options.model_copy(update={"output_type": inventory.output_type})
    resolved: OptionsT = KINDS[options.kind].resolve_options(typed_options, inventory)
    return resolved


def prepare_job[OptionsT: JobOptions](options: OptionsT, hub: Hub) -> tuple[OptionsT, ForecastSelection]:
    """Load a job's forecasts and resolve its options against them."""
    selection = select_forecasts(hub, options)
    return resolve_job_options(options, selection.inventory), selection


def execute_job(options: JobOptions, selection: ForecastSelection, runner: Runner) -> Result:
    """Run the output of `prepare_job` as a single part."""
    return finalize_single_part(options, selection.hub, selection.inventory, run_tasks(options, selection, runner))


def finalize_single_part(options: JobOptions, hub: Hub, inventory: Inventory, part: Result) -> Result:
    """Build the final result of a single-part job."""
    completed = CompletedParts([part.summary], lambda name: iter([part.tables[name]]))
    merged = merge_part_results(options, hub, inventory, completed, count_exclusions(part.tables["exclusions"]))
    tables, specs = part.tables | merged.tables, KINDS[options.kind].tables
    padded = {name: spec.pad_rows(tables[name], merged.summary) for name, spec in specs.items() if name in tables}
    return Result(merged.summary, padded)


def run_tasks(options: JobOptions, selection: ForecastSelection, runner: Runner) -> Result:
    """Run the job kind on a selection: all the job's forecasts, or those of one part."""
    result = KINDS[options.kind].run(options, selection, runner)
    return Result(result.summary, sort_tables_by_round(result.tables, selection.inventory))


def merge_part_results(
    options: JobOptions, hub: Hub, inventory: Inventory, completed: CompletedParts, exclusions: pl.DataFrame
) -> Result:
    """Merge the results of all parts into the job summary and the tables that depend on all parts.

    `inventory` covers all forecasts that the parts loaded. `exclusions` is their `count_exclusions` output.
    """
    by_reason = dict(sorted(exclusions.group_by("reason").agg(pl.col("_count").cast(pl.Int64).sum()).rows()))
    if not completed.summaries:
        first_row = next(completed.iter_chunks("exclusions")).row(0, named=True)
        raise NothingToScoreError(describe_empty_result(hub, by_reason, first_row))
    merged = KINDS[options.kind].merge_parts(options, completed)
    # Parts without scorable tasks have exclusions but no summary.
    summary = merged.summary | {"exclusions": merged.summary["exclusions"] | by_reason}
    return Result(finalize_summary(hub, options, inventory, exclusions, summary), merged.tables)


def build_headline(job: FinishedJob) -> HeadlineResponse:
    """Build the short answer of a finished job, as the CLI prints it."""
    sections = KINDS[job.request["kind"]].build_headline(job)
    if excluded := [f"{count} {reason}" for reason, count in job.summary["exclusions"].items() if count]:
        sections.append(HeadlineSection(f"Forecasts left out: {', '.join(excluded)}"))
    return HeadlineResponse(passages=list(map(_serialize_section, sections)), warnings=job.summary["warnings"])


def _serialize_section(section: HeadlineSection) -> HeadlineSectionResponse:
    if section.table is None:
        return HeadlineSectionResponse(text=section.text)
    rows = section.table.head(_MAX_HEADLINE_ROWS).to_dicts()
    return HeadlineSectionResponse(text=section.text, rows=rows, total=len(section.table))
