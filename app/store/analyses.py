"""Standing analyses, and the scheduling and retention of their runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from hubscore.app.store import hubs, queue
from hubscore.app.store import jobs as job_store
from hubscore.app.store.db import Row
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.parts import get_cost_columns
from hubscore.app.store.schema import analyses, first_pushes, history, jobs, parts, served_runs
from hubscore.engine.jobs.partitioning import CostEstimate
from hubscore.engine.jobs.registry import KINDS
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.jobs import UNFINISHED_STATUSES, AnalysisRunInfo, JobStatus

_A, _J = analyses.c, jobs.c
_MAX_DELAY = timedelta(minutes=1)  # so that continuous uploads cannot starve an analysis
_GRACE_PERIOD = timedelta(hours=1)  # a displaced run stays readable this long, for links that are in use
_MAX_DISPLACED_RUNS = 20  # per analysis, so that continuous uploads cannot fill the disk
BUNDLE_PREFIX = "/"  # followed by its kind, the name of the analysis that builds a bundle; no route accepts it


@dataclass(frozen=True)
class Analysis:
    id: int
    hub_id: int
    name: str
    request: dict[str, Any]
    version: int  # incremented when the request changes
    keep: int
    is_default: bool
    # From the served run, if any run has succeeded:
    job_id: UUID | None = None
    revision: int | None = None
    stale: bool = True


@dataclass(frozen=True)
class StoredRun:
    id: UUID
    status: JobStatus
    revision: int
    error: str | None
    analysis_version: int
    started: bool


def list_analyses(connection: sa.Connection, hub: StoredHub, name: str | None = None) -> list[Analysis]:
    """List a hub's analyses in name order, or only the one called `name`."""
    served = served_runs.c
    joined = analyses.outerjoin(served_runs, served.analysis_id == _A.id)
    query = sa.select(analyses, served.job_id, served.revision, sa.func.coalesce(served.stale, True))
    condition = (_A.hub_id == hub.id) & (_A.name == name if name else ~_A.name.startswith(BUNDLE_PREFIX))
    return [Analysis(*row) for row in connection.execute(query.select_from(joined).where(condition).order_by(_A.name))]


def get_analysis(connection: sa.Connection, hub: StoredHub, name: str) -> Analysis:
    if matches := list_analyses(connection, hub, name):
        return matches[0]
    raise NotFoundError(f"the hub has no analysis {name}")


def list_runs(connection: sa.Connection, analysis_id: int) -> list[StoredRun]:
    """List an analysis's retained and unfinished runs, newest first."""
    query = sa.select(_J.id, _J.status, _J.revision, _J.error, _J.analysis_version, _J.started_at.is_not(None))
    query = query.where(_J.analysis_id == analysis_id, _J.displaced_at.is_(None)).order_by(_J.created_at.desc())
    return [StoredRun(*row) for row in connection.execute(query)]


def find_pending_run(runs: Sequence[StoredRun | AnalysisRunInfo]) -> UUID | None:
    """Return the id of the newest unfinished run in `runs`."""
    return next((run.id for run in runs if run.status in UNFINISHED_STATUSES), None)


def upsert_analysis(
    connection: sa.Connection, hub: StoredHub, name: str, request: dict[str, Any], keep: int, cost: CostEstimate | None
) -> tuple[UUID, bool]:
    """Create or update an analysis. Requires the hub lock.

    Return the id of the run for the current revision and request, and whether the analysis was created.
    """
    existing = next(iter(list_analyses(connection, hub, name)), None)
    if existing:
        version = existing.version + (existing.request != request)
        query: sa.Insert | sa.Update = analyses.update().where(_A.id == existing.id)
    else:
        version, query = 1, analyses.insert().values(hub_id=hub.id, name=name)
    row: Row = connection.execute(query.values(request=request, keep=keep, version=version).returning(analyses)).one()
    prune_runs(connection, row.id)
    for run in list_runs(connection, row.id):
        is_current = (run.revision, run.analysis_version) == (hub.revision, version)
        if is_current and run.started and run.status not in ("failed", "cancelled"):
            return run.id, False
    return _schedule_run(connection, Analysis(*row), hub.revision, 0, get_cost_columns(cost)), not existing


def create_default_analysis(
    connection: sa.Connection, hub: StoredHub, name: str, request: dict[str, Any], keep: int
) -> bool:
    """Create a default analysis, or return False if `name` already exists. Requires the hub lock."""
    if list_analyses(connection, hub, name):
        return False
    upsert_analysis(connection, hub, name, request, keep, None)
    connection.execute(analyses.update().where(_A.hub_id == hub.id, _A.name == name).values(is_default=True))
    return True


def is_default_analysis(connection: sa.Connection, analysis_id: int) -> bool:
    return bool(connection.scalar(sa.select(_A.is_default).where(_A.id == analysis_id)))


def record_first_push(connection: sa.Connection, hub_id: int) -> bool:
    """Record that the hub's default analyses were created or declined. Return False if already recorded."""
    statement = insert(first_pushes).values(hub_id=hub_id).on_conflict_do_nothing().returning(first_pushes.c.hub_id)
    return connection.scalar(statement) is not None


def lock_analysis_against_deletion(connection: sa.Connection, hub_id: int, analysis_id: int) -> None:
    """Block deletion of an analysis. Call this first: deletion locks the hub, the analysis, then its jobs."""
    hubs.lock_hub(connection, hub_id, exclusive=False)
    connection.execute(sa.select(_A.id).where(_A.id == analysis_id).with_for_update(key_share=True, read=True))


def schedule_runs(
    connection: sa.Connection, hub_id: int, revision: int, delay: float, *conditions: sa.ColumnElement[bool]
) -> None:
    """Schedule a run of each of the hub's analyses that meets `conditions`. Requires the hub lock."""
    for row in connection.execute(sa.select(analyses).where(_A.hub_id == hub_id, *conditions)).all():
        # Reuse the previous run's estimate until a worker has partitioned this one.
        query = sa.select(_J.estimated_seconds, _J.most_seconds).where(_J.analysis_id == row.id)
        previous = connection.execute(query.order_by(_J.created_at.desc()).limit(1)).first()
        estimate = previous._asdict() if previous else get_cost_columns(None)
        _schedule_run(connection, Analysis(*row), revision, delay, estimate)


def _schedule_run(
    connection: sa.Connection, analysis: Analysis, revision: int, delay: float, estimate: dict[str, Any]
) -> UUID:
    """Move the unstarted run to `revision` and postpone it, or queue a new run if there is none."""
    request = {**analysis.request, "revision": revision}
    columns = {"analysis_id": analysis.id, "analysis_version": analysis.version, **estimate}
    unstarted = (_J.analysis_id == analysis.id) & _J.started_at.is_(None) & job_store.UNFINISHED
    query = sa.select(_J.id, _J.created_at).where(unstarted).with_for_update(key_share=True, read=True)
    if pending := connection.execute(query).first():
        # The update locks the part until commit, so no worker can claim the run with the old revision.
        due = sa.func.least(sa.func.clock_timestamp() + timedelta(seconds=delay), pending.created_at + _MAX_DELAY)
        postpone = parts.update().where(parts.c.job_id == pending.id, parts.c.state == "waiting")
        remaining = sa.extract("epoch", parts.c.due_at - sa.func.clock_timestamp())
        postpone = postpone.values(due_at=due, seconds=estimate["estimated_seconds"])
        wait = connection.scalar(postpone.returning(remaining))
        values = {"revision": revision, "request": request, "kind": request["kind"], **columns}
        if wait is not None and connection.execute(jobs.update().where(unstarted).values(values)).rowcount:
            queue.enqueue_hub(connection, analysis.hub_id, max(0, float(wait)))
            job_id: UUID = pending.id
            return job_id
    return job_store.create_job(connection, analysis.hub_id, request, delay=delay, **columns).id


def delete_analysis(connection: sa.Connection, analysis_id: int) -> None:
    connection.execute(analyses.delete().where(_A.id == analysis_id))


def prune_runs(connection: sa.Connection, analysis_id: int) -> None:
    """Retain `keep` finished runs: the latest, then each earlier round's last success, then the most recent others.

    The served run is always retained.
    """
    closes_round = sa.exists().where(history.c.analysis_id == analysis_id, history.c.job_id == _J.id)
    query = sa.select(_J.id, _J.status, _J.kind, _J.displaced_at, closes_round.label("closes"), _A.keep).join(analyses)
    query = query.where(_J.analysis_id == analysis_id, _J.finished_at.is_not(None))
    runs = connection.execute(query.order_by(_J.revision.desc(), _J.created_at.desc())).all()
    if not runs:
        return
    successes = [run for run in runs if run.status == "succeeded"]
    by_priority = [runs[0], *sorted(runs[1:], key=lambda run: not run.closes)]
    retained = {run.id for run in (*by_priority[: runs[0].keep], *successes[:1])}
    # Failed runs and bundle runs have no links, so they need no grace period.
    displaced = [run for run in successes if run.id not in retained and run.kind in KINDS][:_MAX_DISPLACED_RUNS]
    if to_restore := [run.id for run in runs if run.id in retained and run.displaced_at]:
        connection.execute(jobs.update().where(_skip_locked(_J.id.in_(to_restore))).values(displaced_at=None))
    if to_displace := [run.id for run in displaced if not run.displaced_at]:
        connection.execute(jobs.update().where(_skip_locked(_J.id.in_(to_displace))).values(displaced_at=sa.func.now()))
    if to_delete := {run.id for run in runs} - retained - {run.id for run in displaced}:
        connection.execute(jobs.delete().where(_skip_locked(_J.id.in_(to_delete))))


def delete_expired_runs(connection: sa.Connection) -> None:
    """Delete displaced runs whose grace period has expired."""
    # A displaced run is served again if all later runs were deleted.
    is_served = sa.exists().where(served_runs.c.analysis_id == _J.analysis_id, served_runs.c.job_id == _J.id)
    connection.execute(jobs.delete().where(_skip_locked(_J.displaced_at < sa.func.now() - _GRACE_PERIOD), ~is_served))


def _skip_locked(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """Restrict `condition` to unlocked jobs, so that concurrent runs cannot deadlock. The next one prunes the rest."""
    return _J.id.in_(sa.select(_J.id).where(condition).with_for_update(skip_locked=True).correlate(None))
