"""The procrastinate queue. Each entry instructs one worker to run one part for one hub.

A worker that takes a hub's entry appends the hub's next entry to the queue. Hubs are therefore served round-robin,
regardless of their job and part counts, and a single active hub gets every worker.
"""

from datetime import timedelta
from typing import Any, LiteralString

import procrastinate
import sqlalchemy as sa
from procrastinate.jobs import DEFAULT_QUEUE, Job
from procrastinate.manager import JobManager

from hubscore.app.store.db import get_driver_connection

TASK_NAME = "take_turn"
WORKER_NAME_PREFIX = "hubscore-worker "  # of the `application_name` of a worker's queue connections
_HUBS_WITH_DUE_PARTS = sa.text("""
    SELECT DISTINCT hub_id FROM jobs j WHERE finished_at IS NULL AND hub_id = coalesce(:hub, hub_id)
    AND EXISTS (SELECT FROM parts WHERE job_id = j.id AND state = 'waiting' AND due_at <= now())""")
# Postgres hides `state_change` if the worker connects as another role.
_COUNT_WORKERS = sa.text("""
    SELECT count(DISTINCT application_name) FROM pg_stat_activity WHERE datname = current_database()
    AND starts_with(application_name, :prefix) AND coalesce(state_change, now()) > now() - :timeout""")


class _TransactionConnector(procrastinate.SyncPsycopgConnector):
    """Runs procrastinate's queries in the caller's transaction, because `list_jobs` has no `connection` parameter."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__()
        self._connection = get_driver_connection(connection)

    def execute_query_all(self, query: LiteralString, **arguments: Any) -> list[dict[str, Any]]:
        return self.execute_query_all_with_connection(self._connection, query, **arguments)


def _create_manager(connection: sa.Connection) -> JobManager:
    return JobManager(_TransactionConnector(connection))  # not an `App`: each one extends global task names


def enqueue_hub(connection: sa.Connection, hub_id: int, delay: float = 0) -> None:
    """Add a queue entry in the caller's transaction, so that a part and its entry are committed atomically."""
    # No `queueing_lock`: a worker could consume the existing entry before this transaction's part is visible.
    # The delay uses the database clock, like a part's `due_at`.
    due_at = connection.scalar(sa.select(sa.func.clock_timestamp() + timedelta(seconds=delay))) if delay else None
    entry = Job(queue=DEFAULT_QUEUE, task_name=TASK_NAME, task_kwargs={"hub_id": hub_id}, lock=None, queueing_lock=None)
    _create_manager(connection).defer_job(entry.evolve(scheduled_at=due_at))


def requeue_hub(connection: sa.Connection, hub_id: int, delay: float = 0) -> None:
    """Replace the hub's due entries with one at the end of the queue, if it has due parts."""
    # Order matters: any entry that is listed has a committed part, which the later query then sees.
    manager, driver = _create_manager(connection), get_driver_connection(connection)
    for entry in _list_due_entries(connection):
        if entry.id and entry.task_kwargs["hub_id"] == hub_id:
            manager.cancel_job_by_id(entry.id, delete_job=True, connection=driver)  # no effect once a worker has it
    if connection.scalar(_HUBS_WITH_DUE_PARTS, {"hub": hub_id}):
        enqueue_hub(connection, hub_id, delay)


def restore_missing_entries(connection: sa.Connection) -> None:
    """Enqueue every hub that has due parts but no due entry."""
    hub_ids = set(connection.scalars(_HUBS_WITH_DUE_PARTS, {"hub": None}))
    for hub_id in hub_ids.difference(entry.task_kwargs["hub_id"] for entry in _list_due_entries(connection)):
        enqueue_hub(connection, hub_id)


def _list_due_entries(connection: sa.Connection) -> list[Job]:
    now = connection.execute(sa.select(sa.func.now())).scalar_one()
    entries = _create_manager(connection).list_jobs(status="todo")
    return [entry for entry in entries if not entry.scheduled_at or entry.scheduled_at <= now]


def count_workers(connection: sa.Connection, timeout_seconds: float) -> int:
    """Count the workers that polled the queue or sent a heartbeat in the last `timeout_seconds`."""
    values = {"prefix": WORKER_NAME_PREFIX, "timeout": timedelta(seconds=timeout_seconds)}
    return connection.scalar(_COUNT_WORKERS, values) or 0
