"""Creation of a job's parts and loading of their outcomes. Lease operations are in `leases`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

import polars as pl
import sqlalchemy as sa

from hubscore.app.store import blobs
from hubscore.app.store.schema import jobs, parts, result_tables
from hubscore.engine.jobs.partitioning import CostEstimate, JobPart

_P, _J = parts.c, jobs.c
_INSERT = parts.insert().values(due_at=sa.func.now() + sa.bindparam("delay", type_=sa.Interval))


@dataclass(frozen=True)
class PartOutcome:
    """The result of a part, excluding its table rows."""

    summary: dict[str, Any] | str  # or the reason that it had no scorable tasks
    timings: dict[str, float]
    entries: pl.DataFrame  # the inventory of the forecasts that it read
    exclusions: pl.DataFrame  # counts by task and reason

    def to_columns(self) -> dict[str, Any]:
        inventory, exclusions = (blobs.encode_table(frame.to_arrow()) for frame in (self.entries, self.exclusions))
        return {"summary": self.summary, "timings": self.timings, "inventory": inventory, "exclusions": exclusions}


def get_cost_columns(cost: CostEstimate | None) -> dict[str, float | None]:
    """Return the `jobs` column values for `cost`."""
    return {"estimated_seconds": cost.seconds if cost else None, "most_seconds": cost.max_seconds if cost else None}


def get_part_columns(part: JobPart) -> dict[str, Any]:
    """Return the `parts` column values for `part`."""
    return {"tasks": asdict(part.tasks), "seconds": part.cost.seconds}


def insert_parts(
    connection: sa.Connection, job_id: UUID, hub_id: int, job_parts: Sequence[JobPart], first: int = 0
) -> None:
    """Insert `job_parts` from index `first` on."""
    shared = {"job_id": job_id, "hub_id": hub_id, "delay": timedelta(0)}
    if rows := [{**shared, "number": i, **get_part_columns(part)} for i, part in enumerate(job_parts) if i >= first]:
        connection.execute(_INSERT, rows)


def insert_placeholder_part(
    connection: sa.Connection, job_id: UUID, hub_id: int, seconds: float | None, delay: float
) -> None:
    """Insert the single part of a job that a worker will partition."""
    row = {"job_id": job_id, "number": 0, "hub_id": hub_id, "seconds": seconds, "delay": timedelta(seconds=delay)}
    connection.execute(_INSERT, row)


def load_outcomes(connection: sa.Connection, job_id: UUID) -> list[PartOutcome]:
    query = sa.select(_P.summary, _P.timings, _P.inventory, _P.exclusions).where(_P.job_id == job_id)
    return [
        PartOutcome(summary, timings, blobs.decode_tables([inventory]), blobs.decode_tables([exclusions]))
        for summary, timings, inventory, exclusions in connection.execute(query.order_by(_P.number))
    ]


def delete_finished_parts(connection: sa.Connection) -> None:
    """Delete the parts of finished jobs, and the result rows of unsuccessful ones.

    This is deferred until after a job finishes, so that cancellation never waits for it.
    """
    finished = sa.select(_J.id, _J.status).where(_J.id.in_(sa.select(_P.job_id)), _J.finished_at.is_not(None))
    for job in connection.execute(finished.with_for_update(skip_locked=True)).all():
        if job.status != "succeeded":
            connection.execute(result_tables.delete().where(result_tables.c.job_id == job.id))
        connection.execute(parts.delete().where(_P.job_id == job.id))
