"""The process pool: resource limits, cancellation and the lifecycle of child processes."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hubscore.app.process_pool.limits import (
    CallCancelledError,
    ChildExitError,
    MemoryLimitError,
    ResourceLimits,
    TimeLimitError,
    UnhandledChildError,
)
from hubscore.app.process_pool.pool import ProcessPool
from hubscore.app.settings import Settings
from hubscore.app.store.db import DatabaseOutageError, DatabaseRefusedError, DiskFullError
from hubscore.schemas.errors import InvalidInputError
from tests.support import child_functions as functions
from tests.support.harness import wait_until

HIGH_LIMITS = ResourceLimits(2**30, 60)


@pytest.fixture(scope="module")
def pool(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        with ProcessPool(Settings(database_url=cluster.url, max_queued_jobs=17), [functions.__name__]) as process_pool:
            yield process_pool


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_child_has_database_and_settings_and_survives_errors(pool):
    child_pid = pool.run(functions.get_pid, limits=HIGH_LIMITS)
    assert pool.run(functions.run_query, "SELECT 41 + 1", limits=HIGH_LIMITS) == (42, 17)
    with pytest.raises(InvalidInputError, match="invalid value") as raised:
        pool.run(functions.raise_invalid_input, limits=HIGH_LIMITS)
    assert raised.value.errors[0].line == 3
    with pytest.raises(UnhandledChildError, match=r"internal error \(KeyError\)"):
        pool.run(functions.raise_key_error, limits=HIGH_LIMITS)
    assert pool.run(functions.get_pid, limits=HIGH_LIMITS) == child_pid


@pytest.mark.parametrize(
    ("statement", "error_type", "message"),
    [
        ("SELECT pg_terminate_backend(pg_backend_pid())", DatabaseOutageError, "unavailable"),
        ("DO $$ BEGIN RAISE disk_full; END $$", DiskFullError, "disk is full"),
        ("SET LOCAL statement_timeout = 10; SELECT pg_sleep(5)", DatabaseRefusedError, "statement timeout"),
        ("SELECT nonsense", UnhandledChildError, "internal error"),
    ],
)
def test_database_errors_are_classified(pool, statement, error_type, message):
    with pytest.raises(error_type, match=message):
        pool.run(functions.run_query, statement, limits=HIGH_LIMITS)


def test_limit_errors_and_child_exits_fail_only_the_call(pool):
    with pytest.raises(
        MemoryLimitError, match="the file needs more than 64 MiB of memory, which is the limit: split it"
    ):
        pool.run(functions.leak_memory, 1000, limits=ResourceLimits(2**26, 60, "the file", "split it"))
    with pytest.raises(TimeLimitError, match=r"more than 0\.2 seconds"):
        pool.run(functions.hold_gil, limits=ResourceLimits(2**30, 0.2))
    with pytest.raises(ChildExitError, match="exit code 7"):
        pool.run(functions.exit_process, limits=HIGH_LIMITS)
    assert pool.run(functions.leak_memory, 16, limits=ResourceLimits(2**26, 60))


@pytest.mark.parametrize(
    ("function", "survives"), [(functions.report_progress_forever, True), (functions.hold_gil, False)]
)
def test_cancellation_stops_cooperative_and_blocking_calls(pool, function, survives):
    child_pid, progress = pool.run(functions.get_pid, limits=HIGH_LIMITS), []
    with pytest.raises(CallCancelledError):
        pool.run(function, limits=HIGH_LIMITS, is_cancelled=lambda: any(progress), on_progress=progress.append)
    assert (pool.run(functions.get_pid, limits=HIGH_LIMITS) == child_pid) == survives != has_exited(child_pid)


def test_cancelling_a_task_releases_its_child(pool):
    async def time_out_then_get_pid():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                pool.run_async(functions.report_progress_forever, limits=ResourceLimits(2**30, 3600)), 0.3
            )
        return await asyncio.wait_for(pool.run_async(functions.get_pid, limits=HIGH_LIMITS), 60)

    assert not has_exited(asyncio.run(time_out_then_get_pid()))


def test_idle_child_that_leaks_memory_is_replaced(pool):
    leaking_pid = pool.run(functions.leak_memory, 300, limits=HIGH_LIMITS)
    wait_until(lambda: has_exited(leaking_pid))
    assert pool.run(functions.get_pid, limits=HIGH_LIMITS) != leaking_pid


def test_busy_child_exits_with_its_parent(pool):
    script = """
from tests.service.test_process_pool import *
with ProcessPool(Settings(database_url="postgresql://"), []) as pool:
    child = pool.run(functions.get_pid, limits=HIGH_LIMITS)
    pool.run(functions.hold_gil, limits=HIGH_LIMITS, on_progress=lambda _: print(child, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child_pid = int(parent.stdout.readline())
        parent.kill()
    wait_until(lambda: has_exited(child_pid))
