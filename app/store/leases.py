"""Lease operations on a job part: claim, renew, complete, fail and requeue.

Every write is conditional on the lease token. Requeueing a part revokes the lease, so the writes of a worker that
resumes after a pause match no rows.

Lock order: the hub and the job against deletion (`lock_job_against_deletion`), the part, then the job.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal
from uuid import UUID, uuid4

import sqlalchemy as sa

from hubscore.app.store import analyses, queue
from hubscore.app.store import parts as part_store
from hubscore.app.store.jobs import UNFINISHED
from hubscore.app.store.parts import PartOutcome
from hubscore.app.store.schema import jobs, parts
from hubscore.engine.jobs.partitioning import CostEstimate, JobPart, Tasks

MAX_ATTEMPTS = 3
MAX_OUTAGES = 10  # a part that loses more connections than this is probably causing the outages
_P, _J = parts.c, jobs.c
_NOW = sa.func.clock_timestamp()
_LEASED = (_P.job_id == sa.bindparam("job")) & (_P.lease == sa.bindparam("token"))
_UPDATE_PART = parts.update().where(_LEASED)
_UPDATE_JOB = jobs.update().where(_J.id == sa.bindparam("job"), UNFINISHED)
_FINISH = _UPDATE_JOB.values(finished_at=_NOW).returning(_J.analysis_id)
_RELEASED = parts.delete().where(_LEASED).returning(_P.job_id).cte("released")
_RELEASE_AND_FINISH = _FINISH.where(sa.exists(_RELEASED.select()))
_LOCK_JOB = sa.text("""
    SELECT set_config('application_name', :name, true) FROM jobs
    WHERE id = :job AND hub_id = (SELECT id FROM hubs WHERE id = :hub FOR KEY SHARE) AND finished_at IS NULL
    FOR KEY SHARE""")
_TERMINATE_SESSIONS = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name AND usename = user"
)
# Within a hub, jobs estimated at 10 s or less come first. The rest are ordered by creation time plus estimated
# duration, so a shorter job can overtake a longer one but cannot starve it.
_JOB_PRIORITY = """coalesce(j.estimated_seconds, 0) > 10,
    j.created_at + make_interval(secs => least(coalesce(j.estimated_seconds, 0), 1e6)), j.id"""


class LeaseLostError(Exception):
    """The job has finished or been deleted, or the part was requeued."""


@dataclass(frozen=True)
class Lease:
    """The exclusive right of one attempt to write for a part."""

    hub_id: int
    job_id: UUID
    token: UUID

    @property
    def key(self) -> dict[str, UUID]:
        return {"job": self.job_id, "token": self.token}

    @property
    def session_name(self) -> str:
        return f"hubscore {self.token}"


def lock_job_against_deletion(connection: sa.Connection, lease: Lease) -> None:
    """Block deletion of the job, but not cancellation, until the transaction ends."""
    if not connection.scalar(_LOCK_JOB, {"job": lease.job_id, "hub": lease.hub_id, "name": lease.session_name}):
        raise LeaseLostError


def renew_lease(connection: sa.Connection, lease: Lease, progress: float) -> None:
    """Update the part's heartbeat and the job's progress. Call outside a transaction."""
    _execute_leased(connection, _UPDATE_PART.values(heartbeat_at=_NOW), {**lease.key, "progress": progress})
    completed = sa.func.sum(_P.progress * _P.seconds) / sa.func.nullif(sa.func.sum(_P.seconds), 0, type_=sa.Double)
    fraction = sa.select(0.99 * completed).where(_P.job_id == lease.job_id).scalar_subquery()  # 1% is for publishing
    update_progress = _UPDATE_JOB.values(progress=sa.func.greatest(_J.progress, fraction))
    _execute_leased(connection, update_progress, {"job": lease.job_id})


def partition_job(
    connection: sa.Connection, lease: Lease, request: dict[str, Any], job_parts: Sequence[JobPart]
) -> None:
    """Store the parts of an unpartitioned job. `lease` becomes the lease of the first part."""
    lock_job_against_deletion(connection, lease)
    _execute_leased(connection, _UPDATE_PART, {**lease.key, **part_store.get_part_columns(job_parts[0])})
    cost = part_store.get_cost_columns(CostEstimate.from_parts(job_parts))
    columns = {"request": request, "n_parts": len(job_parts), **cost}
    _execute_leased(connection, _UPDATE_JOB, {"job": lease.job_id, **columns})
    if len(job_parts) > 1:
        part_store.insert_parts(connection, lease.job_id, lease.hub_id, job_parts, first=1)
        queue.enqueue_hub(connection, lease.hub_id)


def complete_part(connection: sa.Connection, lease: Lease, outcome: PartOutcome, seconds: float) -> bool:
    """Mark a part as done, in the transaction that stored its rows. Return True if it was the job's last part.

    The last part stays leased while its worker publishes the job, so that another takes over if that worker dies.
    """
    _execute_leased(connection, _UPDATE_PART, {**lease.key, **outcome.to_columns(), "progress": 1})
    statement = _UPDATE_JOB.values(parts_done=_J.parts_done + 1, worked_seconds=_J.worked_seconds + seconds)
    job = _execute_leased(connection, statement.returning(_J.parts_done, _J.n_parts), {"job": lease.job_id}).one()
    if job.parts_done < job.n_parts:
        connection.execute(_UPDATE_PART, {**lease.key, "state": "done", "lease": None})
    return bool(job.parts_done == job.n_parts)


def publish_job(connection: sa.Connection, lease: Lease, **result: Any) -> None:
    """Mark a job, locked against deletion, as succeeded. Call last, so that cancellation waits only for the commit."""
    _finish_job(connection, _RELEASE_AND_FINISH, {**lease.key, "status": "succeeded", "progress": 1, **result})


def fail_job(connection: sa.Connection, lease: Lease, error: str) -> None:
    lock_job_against_deletion(connection, lease)
    _execute_leased(connection, _UPDATE_PART, {**lease.key, "state": "done", "lease": None})
    _finish_job(connection, _FINISH, {"job": lease.job_id, "status": "failed", "error": error})


def _finish_job(connection: sa.Connection, statement: sa.Executable, values: dict[str, Any]) -> None:
    """Finish the job and, if it is a run of an analysis, prune the runs that it displaces."""
    if analysis_id := _execute_leased(connection, statement, values).scalar():
        analyses.prune_runs(connection, analysis_id)


def requeue_part(
    connection: sa.Connection, lease: Lease, reason: Literal["error", "outage", "stopping"], error: str = ""
) -> None:
    """Requeue a part, or fail its job with `error` if this was the last attempt.

    An attempt is not counted if the worker is shutting down or lost its database connection.
    """
    lock_job_against_deletion(connection, lease)
    statement = _UPDATE_PART.values(outages=_P.outages + int(reason == "outage")).returning(_P.attempts, _P.outages)
    part = _execute_leased(connection, statement, lease.key).one()
    is_exempt = reason == "stopping" or (reason == "outage" and part.outages <= MAX_OUTAGES)
    if not is_exempt and part.attempts >= MAX_ATTEMPTS:
        fail_job(connection, lease, error)
        return
    waiting = {"state": "waiting", "lease": None, "attempts": part.attempts - is_exempt}
    connection.execute(_UPDATE_PART, {**lease.key, **waiting})
    # Lock the job before reading its parts, or two concurrent requeues would each see the other part as leased.
    _execute_leased(connection, _UPDATE_JOB.values(status=_J.status), {"job": lease.job_id})
    in_job = _P.job_id == lease.job_id
    status = sa.case((sa.exists().where(in_job, _P.state == "held"), "running"), else_="queued")
    max_attempts = sa.select(sa.func.max(_P.attempts)).where(in_job).scalar_subquery()
    connection.execute(_UPDATE_JOB.values(status=status, attempts=max_attempts), {"job": lease.job_id})
    queue.enqueue_hub(connection, lease.hub_id)


def list_expired_leases(connection: sa.Connection, timeout_seconds: float) -> list[Lease]:
    """List the leases without a heartbeat in the last `timeout_seconds`.

    This uses the part's heartbeat, not the worker's: a live worker can lose a part during an outage.
    """
    is_expired = (_P.state == "held") & (_P.heartbeat_at < _NOW - timedelta(seconds=timeout_seconds))
    query = sa.select(_P.hub_id, _P.job_id, _P.lease).where(is_expired)
    return [Lease(*row) for row in connection.execute(query)]


def terminate_sessions(connection: sa.Connection, lease: Lease) -> None:
    """Terminate a frozen worker's sessions under `lease`. No timeout releases their locks during a COPY."""
    connection.execute(_TERMINATE_SESSIONS, {"name": lease.session_name})


def _execute_leased(connection: sa.Connection, query: sa.Executable, values: dict[str, Any]) -> sa.CursorResult[Any]:
    """Execute `query`, raising `LeaseLostError` if it matches no rows."""
    result = connection.execute(query, values)
    if not result.rowcount:
        raise LeaseLostError
    return result


def _build_claim_query(job_condition: str, order: str = _JOB_PRIORITY, part_condition: str = "true") -> sa.TextClause:
    # Select the job first, so that only its parts are scanned, and only up to the first unlocked one.
    return sa.text(f"""
        WITH next AS MATERIALIZED (
            SELECT p.job_id, p.number FROM (
                SELECT id FROM jobs j WHERE finished_at IS NULL AND {job_condition}
                ORDER BY {order} FOR KEY SHARE SKIP LOCKED
            ) j, LATERAL (
                SELECT job_id, number FROM parts p
                WHERE job_id = j.id AND state = 'waiting' AND due_at <= now() AND {part_condition}
                ORDER BY number LIMIT 1 FOR UPDATE SKIP LOCKED
            ) p LIMIT 1
        ), part AS (
            UPDATE parts p SET state = 'held', lease = :lease, attempts = attempts + 1, heartbeat_at = clock_timestamp()
            FROM next WHERE (p.job_id, p.number) = (next.job_id, next.number) RETURNING p.*
        )
        UPDATE jobs j SET status = 'running', attempts = greatest(j.attempts, part.attempts),
                          started_at = coalesce(started_at, clock_timestamp())
        FROM part WHERE j.id = part.job_id AND j.finished_at IS NULL
        RETURNING j.hub_id, j.id, j.started_at - j.created_at, part.tasks, j.revision, j.request, j.n_parts,
                  j.worked_seconds, part.number, part.attempts, part.timings IS NOT NULL, j.analysis_id
    """)


@dataclass(frozen=True)
class PartClaim:
    """A leased part, with the job fields that its worker needs."""

    lease: Lease
    queued_seconds: float
    tasks: Tasks | None  # None if the job is not partitioned yet
    revision: int
    request: dict[str, Any]
    n_parts: int | None
    worked_seconds: float
    number: int
    attempt: int
    is_stored: bool  # an earlier attempt stored the results but did not publish the job
    analysis_id: int | None


def claim_hub_part(connection: sa.Connection, hub_id: int) -> PartClaim | None:
    return _claim_part(connection, _build_claim_query("j.hub_id = :hub"), hub=hub_id)


def claim_short_part(connection: sa.Connection, seconds: float, excluded_job_id: UUID) -> PartClaim | None:
    """Claim a part estimated at `seconds` or less, outside `excluded_job_id`. Eligible hubs are equally likely."""
    query = _build_claim_query("j.id <> :excluded", f"md5(j.hub_id || :salt), {_JOB_PRIORITY}", "p.seconds <= :seconds")
    return _claim_part(connection, query, seconds=seconds, excluded=excluded_job_id, salt=uuid4().hex)


def _claim_part(connection: sa.Connection, query: sa.TextClause, **values: object) -> PartClaim | None:
    token = uuid4()
    if not (row := connection.execute(query, {"lease": token, **values}).first()):
        return None
    hub_id, job_id, queued, tasks, *fields = row
    tasks = tasks and Tasks(tasks["rounds"] and tuple(tasks["rounds"]), tuple(tasks["share"]))
    return PartClaim(Lease(hub_id, job_id, token), queued.total_seconds(), tasks, *fields)
