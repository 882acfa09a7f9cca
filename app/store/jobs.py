"""Job operations for API clients. Worker operations are in `leases`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from hubscore.app.store import parts, queue
from hubscore.app.store.schema import hubs, jobs
from hubscore.engine.jobs.partitioning import CostEstimate, JobPart
from hubscore.engine.jobs.registry import KINDS
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.jobs import JobStatus


@dataclass(frozen=True)
class Job:
    id: UUID
    hub: str
    hub_id: int
    revision: int
    kind: str
    request: dict[str, Any]
    request_sha256: str | None
    status: JobStatus
    progress: float
    estimated_seconds: float | None
    most_seconds: float | None
    n_parts: int | None
    summary: Any  # a dict once the job has succeeded
    error: str | None
    attempts: int
    timings: dict[str, float] | None
    created_at: datetime
    finished_at: datetime | None


@dataclass(frozen=True)
class JobBrief:
    """The job fields needed to check access and serve a table. Omits the request and summary, which can be large."""

    id: UUID
    hub_id: int
    kind: str
    status: JobStatus
    revision: int
    error: str | None
    created_at: datetime
    finished_at: datetime | None  # identifies the results: after a restore, an unfinished job runs again under its ID
    public: bool


@dataclass(frozen=True)
class JobBacklog:
    by_status: dict[str, int]
    oldest_queued_seconds: float


def _get_job_columns(hub_name: sa.ColumnElement[Any]) -> list[sa.ColumnElement[Any]]:
    return [hub_name if field.name == "hub" else jobs.c[field.name] for field in fields(Job)]


_J = jobs.c
UNFINISHED = _J.finished_at.is_(None)
_USER_VISIBLE = _J.kind.in_(KINDS)  # the runs of a bundle kind have no routes
_SELECT_JOBS = sa.select(*_get_job_columns(hubs.c.name)).join_from(jobs, hubs)
_BRIEF_COLUMNS = (_J.id, _J.hub_id, _J.kind, _J.status, _J.revision, _J.error, _J.created_at, _J.finished_at)
_SELECT_BRIEFS = sa.select(*_BRIEF_COLUMNS, hubs.c.public).join(hubs)
_BRIEF_BY_ID = _SELECT_BRIEFS.where(_J.id == sa.bindparam("id"), _USER_VISIBLE)
_HUB_NAME = sa.select(hubs.c.name).where(hubs.c.id == sa.bindparam("hub_key")).scalar_subquery()
_INSERT = jobs.insert().returning(*_get_job_columns(_HUB_NAME))


def create_job(
    connection: sa.Connection,
    hub_id: int,
    request: dict[str, Any],
    job_parts: Sequence[JobPart] = (),
    cost: CostEstimate | None = None,
    delay: float = 0,
    **columns: int | float | str | None,
) -> Job:
    """Queue a job for `request["revision"]`. If `job_parts` is empty, a worker partitions the job."""
    job_id = uuid4()
    values = {"id": job_id, "hub_id": hub_id, "revision": request["revision"], "kind": request["kind"]}
    row = {**values, "request": request, "n_parts": len(job_parts) or None, **parts.get_cost_columns(cost), **columns}
    job = Job(*connection.execute(_INSERT, {**row, "hub_key": hub_id}).one())
    if job_parts:
        parts.insert_parts(connection, job_id, hub_id, job_parts)
    else:
        parts.insert_placeholder_part(connection, job_id, hub_id, row["estimated_seconds"], delay)
    queue.enqueue_hub(connection, hub_id, delay)
    return job


def find_brief(connection: sa.Connection, job_id: UUID) -> JobBrief | None:
    row = connection.execute(_BRIEF_BY_ID, {"id": job_id}).first()
    return JobBrief(*row) if row else None


def get_job(connection: sa.Connection, job_id: UUID) -> Job:
    if row := connection.execute(_SELECT_JOBS.where(_J.id == job_id)).first():
        return Job(*row)
    raise NotFoundError("the job has been deleted")


def find_by_idempotency_key(connection: sa.Connection, hub_id: int, key: str) -> Job | None:
    row = connection.execute(_SELECT_JOBS.where(_J.hub_id == hub_id, _J.idempotency_key == key)).first()
    return Job(*row) if row else None


def lock_idempotency_key(connection: sa.Connection, hub_id: int, key: str) -> None:
    """Serialize the transactions that share an idempotency key."""
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(hub_id, sa.func.hashtext(key))))


def list_jobs(
    connection: sa.Connection, hub_id: int, status: JobStatus | None, offset: int, limit: int
) -> tuple[list[Job], int]:
    """Return one page of a hub's jobs, newest first, and the total count."""
    condition = (_J.hub_id == hub_id) & (_J.status == status if status else sa.true())
    condition &= _USER_VISIBLE & _J.displaced_at.is_(None)
    page = _SELECT_JOBS.where(condition).order_by(_J.created_at.desc(), _J.id).offset(offset).limit(limit)
    total = connection.execute(sa.select(sa.func.count()).where(condition)).scalar_one()
    return [Job(*row) for row in connection.execute(page)], total


def list_recent_successes(connection: sa.Connection, hub_id: int, limit: int) -> list[JobBrief]:
    """List a hub's latest succeeded jobs, excluding analysis runs."""
    query = _SELECT_BRIEFS.where(_J.hub_id == hub_id, _J.status == "succeeded")
    query = query.where(_J.analysis_id.is_(None)).order_by(_J.created_at.desc()).limit(limit)
    return [JobBrief(*row) for row in connection.execute(query)]


def count_queued_jobs(connection: sa.Connection, hub_id: int) -> int:
    query = sa.select(sa.func.count()).where(_J.hub_id == hub_id, UNFINISHED, _J.status == "queued")
    return connection.execute(query).scalar_one()


def cancel_job(connection: sa.Connection, job_id: UUID) -> None:
    """Cancel a job immediately. Its workers detect this at their next heartbeat, and cannot publish."""
    values = {"status": "cancelled", "finished_at": sa.func.clock_timestamp()}
    connection.execute(jobs.update().where(_J.id == job_id, UNFINISHED).values(values))


def delete_job(connection: sa.Connection, job_id: UUID) -> None:
    connection.execute(jobs.delete().where(_J.id == job_id))


def get_backlog(connection: sa.Connection) -> JobBacklog:
    counts = dict(connection.execute(sa.select(_J.status, sa.func.count()).group_by(_J.status)).all())
    age = sa.extract("epoch", sa.func.now() - sa.func.min(_J.created_at))
    return JobBacklog(counts, float(connection.scalar(sa.select(age).where(UNFINISHED, _J.status == "queued")) or 0))
