"""The worker process: takes hubs' entries from the queue one at a time, and runs their job parts until stopped."""

import asyncio
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import uuid4

import procrastinate
import structlog
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Status
from psycopg.conninfo import make_conninfo

from hubscore.app.process_pool.pool import ProcessPool
from hubscore.app.settings import Settings
from hubscore.app.store import leases, queue
from hubscore.app.store.db import DATABASE_ERRORS, Database, classify_database_error
from hubscore.app.store.leases import PartClaim
from hubscore.app.worker import part
from hubscore.app.worker.attempt import PartAttempt
from hubscore.app.worker.reaper import run_reaper

log = structlog.get_logger(__name__)
_LONG_PART_SECONDS = 3  # after this runtime, short parts may run concurrently with a part
_SHORT_PART_SECONDS = 10  # maximum estimated runtime of such a short part
_POLL_SECONDS = 0.25
_TRIM_AFTER_SECONDS = 10  # jobs arrive in bursts, and page faults on released memory add 10% to their runtime


class PartDispatcher:
    """Claims and runs job parts for the queue entries that this worker receives."""

    def __init__(self, db: Database, settings: Settings, pool: ProcessPool) -> None:
        self.db, self.settings, self.pool = db, settings, pool
        self._stop_deadline = math.inf
        self._background_thread = ThreadPoolExecutor(1)

    def stop(self) -> None:
        """Allow the running parts a grace period to finish, after which they are requeued."""
        self._stop_deadline = min(self._stop_deadline, time.monotonic() + self.settings.stall_seconds / 4)

    def run_next_part(self, hub_id: int) -> None:
        """Run the hub's next part. Some cannot be split, so other jobs' short parts may run alongside a long one."""
        try:
            with self.db.connect() as connection:
                claim = leases.claim_hub_part(connection, hub_id)
        except DATABASE_ERRORS as error:  # the reaper restores the queue entry
            _log_database_error(error)
            return
        if not claim:
            # A pending part that cannot be claimed is locked, perhaps by a long upload: delay to avoid a busy loop.
            self._requeue_hub(hub_id, _POLL_SECONDS)
            return
        finished = threading.Event()
        background = self._background_thread.submit(self._run_background_work, claim, finished)
        try:
            self._run_attempt(claim)
        finally:
            finished.set()
            background.result()

    def _requeue_hub(self, hub_id: int, delay: float = 0) -> None:
        try:
            with self.db.transaction() as connection:
                queue.requeue_hub(connection, hub_id, delay)
        except DATABASE_ERRORS as error:  # the reaper restores the queue entry
            _log_database_error(error)

    def _run_background_work(self, current: PartClaim, finished: threading.Event) -> None:
        """Append the hub's next queue entry, then run short parts until the part `current` has `finished`."""
        self._requeue_hub(current.lease.hub_id)
        delay: float = _LONG_PART_SECONDS
        while not finished.wait(delay) and self._stop_deadline == math.inf:
            delay = _POLL_SECONDS
            try:
                with self.db.connect() as connection:
                    claim = leases.claim_short_part(connection, _SHORT_PART_SECONDS, current.lease.job_id)
            except DATABASE_ERRORS as error:
                _log_database_error(error)
                delay = _LONG_PART_SECONDS
                continue
            if claim:
                self._run_attempt(claim)
                delay = 0

    def _run_attempt(self, claim: PartClaim) -> None:
        with structlog.contextvars.bound_contextvars(job_id=str(claim.lease.job_id), part=claim.number):
            PartAttempt(self.db, self.settings, claim, lambda: time.monotonic() > self._stop_deadline).run(self.pool)


def _log_database_error(error: Exception) -> None:
    problem = classify_database_error(error)
    log.warning("cannot take a part", error=problem and problem.detail, exc_info=None if problem else error)


def run_worker(settings: Settings, supervised: bool = False) -> None:
    """Run until a signal arrives or, if `supervised`, until standard input closes because the parent died."""
    idle_seconds = max(settings.stall_seconds, 10)
    # This connection is never released, so that leases can be renewed while the database has no free one.
    db, stopped = Database(settings.require_database_url(), idle_seconds, size=1, overflow=2), threading.Event()
    threading.Thread(target=run_reaper, args=(db, settings, stopped), daemon=True).start()
    with ProcessPool(
        settings, [part.__name__], size=2, warm=1, idle_seconds=idle_seconds, trim_after_seconds=_TRIM_AFTER_SECONDS
    ) as pool:
        log.info("worker started")
        asyncio.run(_run_until_stopped(PartDispatcher(db, settings, pool), supervised))
    stopped.set()
    log.info("worker stopped")


def _stop_when_orphaned() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


async def _run_until_stopped(dispatcher: PartDispatcher, supervised: bool) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def request_stop() -> None:
        dispatcher.stop()
        stop.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, request_stop)
    if supervised:
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    stopped = asyncio.create_task(stop.wait())
    # Leave queue entries to other workers until the children are ready.
    await asyncio.to_thread(dispatcher.pool.wait_until_warm)
    # procrastinate's worker exits when it loses the database connection, so restart it.
    while not stop.is_set():
        consumer = asyncio.create_task(_consume_queue(dispatcher))
        await asyncio.wait([consumer, stopped], return_when=asyncio.FIRST_COMPLETED)
        consumer.cancel()
        try:
            with suppress(asyncio.CancelledError):
                await consumer
        except Exception as error:
            problem = classify_database_error(error)
            log.warning("the queue cannot be used", error=problem.detail if problem else str(error))
        await asyncio.wait([stopped], timeout=1)


async def _consume_queue(dispatcher: PartDispatcher) -> None:
    conninfo = make_conninfo(dispatcher.db.conninfo, application_name=f"{queue.WORKER_NAME_PREFIX}{uuid4()}")
    connector = procrastinate.PsycopgConnector(conninfo=conninfo, min_size=1, max_size=1, timeout=5)
    app, stall_seconds = procrastinate.App(connector=connector), dispatcher.settings.stall_seconds

    @app.task(name=queue.TASK_NAME)
    def take_turn(hub_id: int) -> None:
        dispatcher.run_next_part(hub_id)

    async with app.open_async():
        # Delete the entries of dead workers. The reaper requeues their parts.
        for entry in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=stall_seconds * 3):
            with suppress(ConnectorException):  # another worker deleted it first
                await app.job_manager.finish_job(entry, Status.FAILED, delete_job=True)
        # On exit this waits for the running task, so a part can survive a database outage.
        await app.run_worker_async(
            install_signal_handlers=False,
            delete_jobs="always",
            # Polling starts delayed runs, and covers a notification that arrives during a fetch.
            fetch_job_polling_interval=0.25,
            update_heartbeat_interval=stall_seconds / 4,
            stalled_worker_timeout=stall_seconds * 3,
        )
