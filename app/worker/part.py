"""Execution of a job part in a child process: load, compute and store it, and publish the job after its last part."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import polars as pl
import sqlalchemy as sa
import structlog

from hubscore.app.process_pool.child_runtime import ChildContext
from hubscore.app.process_pool.limits import CallCancelledError
from hubscore.app.service.hub_loader import load_cached_hub
from hubscore.app.service.job_planning import JobPlan, check_row_limit, get_part_size, plan_default_analysis, plan_job
from hubscore.app.settings import Settings
from hubscore.app.store import analyses, history, leases, parts, predevals, results
from hubscore.app.store.db import Database
from hubscore.app.store.leases import PartClaim
from hubscore.app.store.parts import PartOutcome
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.evaluation import get_latest_season_filter
from hubscore.engine.jobs.execution import run_part, run_single_part_job
from hubscore.engine.jobs.history import RunRanking, compute_history_aggregate, get_history_table
from hubscore.engine.jobs.kind import BundleKind, FinishedJob
from hubscore.engine.jobs.partitioning import Tasks
from hubscore.engine.jobs.registry import BUNDLE_KINDS, KINDS, merge_part_results
from hubscore.engine.jobs.rescaling import apply_default_scale, apply_hub_scale
from hubscore.engine.jobs.result import CompletedParts
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import apply_default_output_type
from hubscore.schemas.base import StrictModel
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, JobOptions

log = structlog.get_logger(__name__)
_AGGREGATE_BYTES_PER_ROW = 600  # memory to load and aggregate a table


def execute_part(context: ChildContext, claim: PartClaim) -> None:
    """Run the claimed part. A lost lease is reported as a cancellation."""
    try:
        if kind := BUNDLE_KINDS.get(claim.request["kind"]):
            _run_bundle_job(context, claim, kind)
        else:
            _PartExecution(context, claim).run()
    except leases.LeaseLostError:
        raise CallCancelledError from None


def _run_bundle_job[T: StrictModel](context: ChildContext, claim: PartClaim, kind: BundleKind[T]) -> None:
    started_at, lease = time.monotonic(), claim.lease
    with context.db.connect() as connection:
        hub = load_cached_hub(context.db, connection, lease.hub_id, claim.revision, context.report_progress)
    runner = Runner(context.settings.threads, context.report_progress)
    bundle = kind.build_bundle(hub, kind.config_type.from_dict(claim.request["config"]), runner)
    with context.db.transaction() as connection:
        leases.lock_job_against_deletion(connection, lease)
        predevals.save_files(connection, lease.job_id, bundle.files)
        timings = {"queue": claim.queued_seconds, "bundle": time.monotonic() - started_at}
        summary = {"warnings": bundle.warnings, "files": list(bundle.files)}
        leases.publish_job(connection, lease, summary=summary, timings=timings)
    log.info("job succeeded", **timings)


class _PartExecution:
    def __init__(self, context: ChildContext, claim: PartClaim) -> None:
        self._db, self._settings, self._claim, self._lease = context.db, context.settings, claim, claim.lease
        self._runner, self._started_at = Runner(context.settings.threads, context.report_progress), time.monotonic()
        self._options: JobOptions = JOB_REQUEST_ADAPTER.validate_python(claim.request)
        self._kind = KINDS[self._options.kind]
        with self._runner.time_stage("load"), self._db.connect() as connection:
            hub_id, revision = claim.lease.hub_id, claim.revision
            self._hub = load_cached_hub(self._db, connection, hub_id, revision, context.report_progress)

    def run(self) -> None:
        tasks, part_count = (self._claim.tasks, self._claim.n_parts) if self._claim.tasks else self._partition_job()
        if part_count == 1:
            self._run_single_part_job(tasks)
        elif self._claim.is_stored or self._run_part(tasks):
            self._merge_parts()

    def _partition_job(self) -> tuple[Tasks, int]:
        with self._runner.time_stage("load"):
            plan = plan_run(self._db, self._settings, self._claim, self._hub, self._options)
            self._options = plan.options
            with self._db.transaction() as connection:
                leases.partition_job(connection, self._lease, self._options.model_dump(mode="json"), plan.parts)
        return plan.parts[0].tasks, len(plan.parts)

    def _run_single_part_job(self, tasks: Tasks) -> None:
        """Run a job that has one part, and store and publish it in one transaction."""
        part_size = get_part_size(self._settings)
        self._options, result = run_single_part_job(self._options, self._hub, tasks, part_size, self._runner)
        with begin_publish_transaction(self._db, self._claim) as connection:
            for index, tables in enumerate(chain([result.tables], result.extra_chunks)):
                self._store_tables(connection, index, tables)
            self._mark_succeeded(connection, result.summary, self._runner.timings)
        log.info("job succeeded", **self._runner.timings)

    def _run_part(self, tasks: Tasks) -> bool:
        """Run and store one part, and return whether it was the job's last."""
        result = run_part(self._options, self._hub, tasks, self._runner)
        with self._db.transaction() as connection:
            self._store_tables(connection, self._claim.number, result.tables)
            outcome = PartOutcome(result.summary, self._runner.timings, result.entries, result.exclusion_counts)
            return leases.complete_part(connection, self._lease, outcome, time.monotonic() - self._started_at)

    def _merge_parts(self) -> None:
        """Build the summary and final tables, and publish the job. The parts' stored rows are not rewritten."""
        started_at, job_id = time.monotonic(), self._lease.job_id
        with self._db.connect() as connection:
            outcomes = parts.load_outcomes(connection, job_id)
        summaries = [outcome.summary for outcome in outcomes if not isinstance(outcome.summary, str)]
        exclusions = pl.concat([outcome.exclusions for outcome in outcomes], how="diagonal")
        if not summaries and exclusions.is_empty():
            raise InvalidInputError(str(outcomes[0].summary))
        # Parts that split one round each contain its inventory entries.
        entries = pl.concat([outcome.entries for outcome in outcomes], how="diagonal").unique(maintain_order=True)
        inputs = CompletedParts(summaries, lambda name: results.iter_chunks(self._db, job_id, name))
        inventory = replace(self._hub.inventory, entries=entries)
        result = merge_part_results(self._options, self._hub, inventory, inputs, exclusions)
        timings: Counter[str] = Counter()
        for outcome in outcomes:
            timings.update(outcome.timings)
        with begin_publish_transaction(self._db, self._claim) as connection:
            self._store_tables(connection, len(outcomes), result.tables)
            results.delete_tables(connection, job_id, list(self._kind.scratch_tables))
            for name, table in self._kind.tables.items():
                if table.padding_columns is not None and (models := result.summary.get(table.padding_models)):
                    results.add_absent_items(connection, job_id, name, models, table.padding_columns)
                check_row_limit(self._settings, results.count_rows(connection, job_id, name))
            self._mark_succeeded(connection, result.summary, {**timings, "merge": time.monotonic() - started_at})
        log.info("job succeeded", **timings)

    def _store_tables(self, connection: sa.Connection, part: int, frames: Mapping[str, pl.DataFrame]) -> None:
        check_row_limit(self._settings, max(map(len, frames.values()), default=0))
        tables, tasks = {**self._kind.tables, **self._kind.scratch_tables}, get_task_columns(self._hub.config.columns)
        with self._runner.time_stage("store"):
            leases.lock_job_against_deletion(connection, self._lease)
            results.save_tables(connection, self._lease.job_id, part, frames, tables, tasks)

    def _mark_succeeded(self, connection: sa.Connection, summary: dict[str, Any], timings: Mapping[str, float]) -> None:
        request, timings = self._options.model_dump(mode="json"), {"queue": self._claim.queued_seconds, **timings}
        summary = record_history(connection, self._settings, self._claim, self._hub, request, summary)
        leases.publish_job(connection, self._lease, request=request, summary=summary, timings=timings)


def plan_run(db: Database, settings: Settings, claim: PartClaim, hub: Hub, options: JobOptions) -> JobPlan:
    """Plan a job. A run of a default analysis takes the hub's main output type and its scale."""
    with db.connect() as connection:
        is_default = claim.analysis_id is not None and analyses.is_default_analysis(connection, claim.analysis_id)
    if not is_default:
        return plan_job(hub, options, settings)
    options = apply_hub_scale(hub, options if options.output_type else apply_default_output_type(hub, options))
    return plan_default_analysis(hub, options, settings)


@contextmanager
def begin_publish_transaction(db: Database, claim: PartClaim) -> Iterator[sa.Connection]:
    """Open the transaction that marks a job as succeeded. For a run, it first locks the analysis."""
    with db.transaction() as connection:
        if claim.analysis_id is not None:
            analyses.lock_analysis_against_deletion(connection, claim.lease.hub_id, claim.analysis_id)
        yield connection


def record_history(
    connection: sa.Connection,
    settings: Settings,
    claim: PartClaim,
    hub: Hub,
    request: Mapping[str, Any],
    summary: dict[str, Any],
) -> dict[str, Any]:
    """Add a run whose tables are stored to its analysis's history. Return `summary`, possibly with a new warning."""
    job_id = claim.lease.job_id
    if claim.analysis_id is None:
        return summary
    latest = hub.inventory.rounds.cast(str).last()
    entry = RunRanking(None if latest is None else str(latest), summary["output_type"], summary["target_column"])
    if table := get_history_table(claim.request["kind"]):
        if _AGGREGATE_BYTES_PER_ROW * results.count_rows(connection, job_id, table.source) > settings.max_job_bytes:
            warning = "this run is not in the analysis's history: its aggregate needs more memory than a job may use"
            summary = {**summary, "warnings": [*summary["warnings"], warning]}
        else:
            tasks = results.load_labels(connection, job_id, table.source)
            where = get_latest_season_filter(tasks, ColumnRoles.from_summary(summary, tasks.columns))
            job = FinishedJob(request, summary, cache(lambda name: results.load_table(connection, job_id, name, where)))
            entry = replace(entry, aggregate=compute_history_aggregate(table, apply_default_scale(job, lambda: hub)))
    history.record_run(connection, job_id, entry)
    return summary
