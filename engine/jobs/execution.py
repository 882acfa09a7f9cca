"""Loading and execution of a job one part at a time, so that memory is bounded by the part size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.partitioning import PartSize, Tasks, batch_rounds, load_batches
from hubscore.engine.jobs.registry import (
    KINDS,
    execute_job,
    finalize_single_part,
    merge_part_results,
    resolve_job_options,
    run_tasks,
)
from hubscore.engine.jobs.result import CompletedParts, Result, count_exclusions, sort_tables_by_round
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import (
    ForecastSelection,
    NothingToScoreError,
    is_inventory_exact,
    select_forecasts,
    select_inventory,
)
from hubscore.schemas.options import JobOptions


@dataclass(frozen=True)
class PartResult:
    summary: dict[str, Any] | str  # a string is the reason why the part had nothing to score
    tables: dict[str, pl.DataFrame]
    entries: pl.DataFrame  # inventory of the forecasts that the part loaded

    @property
    def exclusion_counts(self) -> pl.DataFrame:
        return count_exclusions(self.tables["exclusions"]) if self.tables else pl.DataFrame()


def run_single_part_job(
    options: JobOptions, hub: Hub, tasks: Tasks, size: PartSize, runner: Runner
) -> tuple[JobOptions, Result]:
    """Run a single-part job. Return its options, resolved against its forecasts, and its result."""
    batched = KINDS[options.kind].batched_runner
    # With an inexact inventory, only the forecasts determine which rounds `n_last` selects.
    if batched and batched.is_applicable(options) and (not options.n_last or is_inventory_exact(hub, options)):
        with runner.time_stage("load"):
            batches = batch_rounds(select_inventory(hub, options), size.bytes)
        if len(batches) > 1 and options.output_type:
            part, inventory = batched.run(options, load_batches(options, hub, batches, runner), runner)
            ordered = replace(part, tables=sort_tables_by_round(part.tables, inventory))
            chunks = (sort_tables_by_round(tables, inventory) for tables in part.extra_chunks)
            return options, replace(finalize_single_part(options, hub, inventory, ordered), extra_chunks=chunks)
    with runner.time_stage("load"):
        selection = select_forecasts(hub, options, tasks.rounds, tasks.share)
        options = resolve_job_options(options, selection.inventory)
    return options, execute_job(options, selection, runner)


def run_part(options: JobOptions, hub: Hub, tasks: Tasks, runner: Runner) -> PartResult:
    """Run one part of a multi-part job with resolved options. A part with nothing to score is not an error."""
    try:
        with runner.time_stage("load"):
            selection = select_forecasts(hub, options, tasks.rounds, tasks.share)
    except NothingToScoreError as error:
        return PartResult(error.detail, {}, pl.DataFrame())
    inventory = selection.inventory
    try:
        result = run_tasks(options, selection, runner)
    except NothingToScoreError as error:
        tables = {} if error.exclusions is None else {"exclusions": error.exclusions}
        return PartResult(error.detail, sort_tables_by_round(tables, inventory), inventory.entries)
    return PartResult(result.summary, result.tables, inventory.entries)


def run_in_batches(options: JobOptions, hub: Hub, batches: list[list[str]], runner: Runner) -> Result:
    """Run a job with resolved options in this process, holding the forecasts of one batch of rounds at a time."""
    outputs = [run_part(options, hub, Tasks(tuple(rounds)), runner) for rounds in batches]
    if not (parts := [part for part in outputs if part.tables]):
        raise NothingToScoreError(str(outputs[0].summary))

    def iter_chunks(name: str) -> Iterator[pl.DataFrame]:
        return (part.tables[name] for part in parts if name in part.tables)

    completed = CompletedParts([part.summary for part in parts if not isinstance(part.summary, str)], iter_chunks)
    inventory = replace(hub.inventory, entries=pl.concat(part.entries for part in parts))
    merged = merge_part_results(options, hub, inventory, completed, pl.concat(part.exclusion_counts for part in parts))
    tables = {}
    for name, spec in KINDS[options.kind].tables.items():
        if chunks := list(iter_chunks(name)):
            tables[name] = pl.concat(spec.pad_rows(chunk, merged.summary) for chunk in chunks)
    return Result(merged.summary, tables | merged.tables)


def count_tasks(options: JobOptions, hub: Hub, size: PartSize) -> TaskCounts:
    """Count a job's tasks exactly, loading its forecasts in batches of rounds."""
    return TaskCounts.from_forecasts(_iter_forecast_batches(options, hub, size), hub.inventory)


def _iter_forecast_batches(options: JobOptions, hub: Hub, size: PartSize) -> Iterator[pl.DataFrame]:
    """Yield batches from the last round backwards, so that `n_last` loads only the rounds it needs."""
    round_column = hub.config.round_column
    if not round_column:
        yield _get_loaded_forecasts(select_forecasts(hub, options))
        return
    batches = batch_rounds(select_inventory(hub, options), size.bytes / 2)  # so that several rounds fit in `size`
    limit, loaded = options.n_last or sum(map(len, batches)), 0
    last_error = NothingToScoreError("nothing to score")
    while batches and (remaining := limit - loaded):
        rounds = batches.pop()
        if len(rounds) > remaining:
            batches.append(rounds[:-remaining])
        try:
            forecasts = _get_loaded_forecasts(select_forecasts(hub, options, rounds[-remaining:]))
        except NothingToScoreError as error:
            last_error = error
            continue
        loaded += forecasts[round_column].n_unique()
        yield forecasts
    if not loaded:
        raise last_error


def _get_loaded_forecasts(selection: ForecastSelection) -> pl.DataFrame:
    """Include forecasts that the hub ignores: their rounds count towards `n_last`, and they appear as exclusions."""
    return pl.concat([selection.forecasts, selection.ignored]) if len(selection.ignored) else selection.forecasts
