"""Requeues parts with expired leases and deletes obsolete rows, in a thread that a busy queue cannot delay."""

import threading
from contextlib import suppress

import structlog

from hubscore.app.settings import Settings
from hubscore.app.store import analyses, leases, parts, pushes, queue
from hubscore.app.store.db import Database, classify_database_error, is_outage
from hubscore.app.worker.attempt import WORKER_DIED_MESSAGE

log = structlog.get_logger(__name__)


def reap_once(db: Database, stall_seconds: float) -> None:
    with db.connect() as connection:
        expired_leases = leases.list_expired_leases(connection, stall_seconds)
        for lease in expired_leases:
            leases.terminate_sessions(connection, lease)
    for lease in expired_leases:
        with suppress(leases.LeaseLostError), db.transaction() as connection:
            leases.requeue_part(connection, lease, "error", WORKER_DIED_MESSAGE)
            log.warning("part stalled", job_id=str(lease.job_id))
    deletions = parts.delete_finished_parts, analyses.delete_expired_runs, pushes.delete_unused_files
    for clean_up in (queue.restore_missing_entries, *deletions):
        with db.transaction() as connection:
            clean_up(connection)


def run_reaper(db: Database, settings: Settings, stop: threading.Event) -> None:
    stall_seconds = settings.stall_seconds
    while not stop.wait(stall_seconds / 8):
        try:
            reap_once(db, stall_seconds)
            if settings.alive_file:
                settings.alive_file.touch()
        except Exception as error:
            if not is_outage(error):
                problem = classify_database_error(error)
                log.error("the reaper failed", error=problem and problem.detail, exc_info=not problem)
            # Heartbeats could not be written either, so allow the workers time to renew their leases.
            stop.wait(stall_seconds / 4)
