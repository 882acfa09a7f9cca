"""One attempt at a job part: run it in a child process, renew its lease, and requeue or fail it on error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa
import structlog

from hubscore.app.process_pool.limits import CallCancelledError, ChildExitError, ResourceLimits, TimeLimitError
from hubscore.app.process_pool.pool import ProcessPool
from hubscore.app.service.job_planning import NARROWING_HINT
from hubscore.app.settings import Settings
from hubscore.app.store import leases
from hubscore.app.store.db import (
    DATABASE_ERRORS,
    ConnectionUnavailableError,
    Database,
    DatabaseOutageError,
    TransactionConflictError,
    classify_database_error,
)
from hubscore.app.store.leases import Lease, LeaseLostError, PartClaim
from hubscore.app.worker.part import execute_part
from hubscore.schemas.errors import HubscoreError

log = structlog.get_logger(__name__)
_HEARTBEAT_SECONDS = 0.4  # also the delay before a worker detects that the job was cancelled
WORKER_DIED_MESSAGE = (
    f"the worker died in each of {leases.MAX_ATTEMPTS} attempts at this job; "
    "it may need more memory than a worker has, so try a smaller selection"
)


class PartAttempt:
    def __init__(self, db: Database, settings: Settings, claim: PartClaim, is_stopping: Callable[[], bool]) -> None:
        self._db, self._settings, self._claim, self._is_stopping = db, settings, claim, is_stopping
        self._progress, self._lease_lost = 0.0, False

    def run(self, pool: ProcessPool) -> None:
        claim, settings = self._claim, self._settings
        log.info("part started", kind=claim.request["kind"], attempt=claim.attempt)
        remaining_seconds = settings.max_job_seconds - claim.worked_seconds
        limits = ResourceLimits(settings.max_job_bytes, remaining_seconds, "the job", NARROWING_HINT)
        with self._keep_lease_alive():
            try:
                pool.run(
                    execute_part, claim, limits=limits, is_cancelled=self._is_cancelled, on_progress=self._on_progress
                )
            except CallCancelledError:
                if self._lease_lost or not self._is_stopping():
                    log.info("part abandoned: its job finished or was deleted, or the part was requeued")
                else:
                    log.warning("part requeued: the worker is stopping")
                    self._record_outcome(leases.requeue_part, "stopping")
            except ConnectionUnavailableError:
                log.warning("part requeued: no connection to the database is available")
                time.sleep(1)
                self._record_outcome(leases.requeue_part, "stopping")  # counts as neither an attempt nor an outage
            except DatabaseOutageError:
                log.warning("part requeued: the connection to the database was lost")
                time.sleep(1)
                message = "the job repeatedly lost its connection to the database"
                self._record_outcome(leases.requeue_part, "outage", message)
            except (ChildExitError, TransactionConflictError, OSError) as error:  # OSError: cannot start the child
                log.warning("part requeued", error=str(error))
                message = WORKER_DIED_MESSAGE if isinstance(error, ChildExitError) else str(error)
                self._record_outcome(leases.requeue_part, "error", message)
            except TimeLimitError:
                work = f"{settings.max_job_seconds:g} seconds of work"
                self._fail_job(f"the job was stopped after {work}, the limit: {NARROWING_HINT}")
            except HubscoreError as problem:
                self._fail_job(problem.detail)

    def _is_cancelled(self) -> bool:
        return self._lease_lost or self._is_stopping()

    def _on_progress(self, fraction: float) -> None:
        self._progress = max(self._progress, 0.95 * fraction)  # the last 5% is for storing the results

    def _fail_job(self, error: str) -> None:
        log.warning("job failed", error=error)
        self._record_outcome(leases.fail_job, error)

    def _record_outcome[*Args](self, write: Callable[[sa.Connection, Lease, *Args], None], *arguments: *Args) -> None:
        """Run `write` in a transaction. Retry while the database is unavailable, which blocks all other work too."""
        while True:
            try:
                with suppress(LeaseLostError), self._db.transaction() as connection:
                    write(connection, self._claim.lease, *arguments)
                return
            except DATABASE_ERRORS as error:
                if not (problem := classify_database_error(error)):
                    raise
                log.warning("cannot record how the attempt ended", error=problem.detail)
            if self._is_stopping():
                return  # the reaper will requeue the part
            time.sleep(1)

    @contextmanager
    def _keep_lease_alive(self) -> Iterator[None]:
        finished = threading.Event()

        def send_heartbeats() -> None:
            while not self._lease_lost and not finished.wait(_HEARTBEAT_SECONDS):
                try:
                    with self._db.connect() as connection:
                        leases.renew_lease(connection, self._claim.lease, self._progress)
                except LeaseLostError:
                    self._lease_lost = True
                except Exception as error:
                    log.debug("cannot renew the lease", error=repr(error))

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
