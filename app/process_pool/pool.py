"""The parent side of the process pool: start children, send them calls, and enforce memory and time limits."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any, Self

import psutil
import structlog
from anyio import CapacityLimiter, to_thread

from hubscore.app.process_pool.child_runtime import STOP_MESSAGE, CallRequest, CallResponse, ChildConfig, ChildContext
from hubscore.app.process_pool.limits import (
    CallCancelledError,
    ChildExitError,
    MemoryLimitError,
    ResourceLimits,
    TimeLimitError,
)
from hubscore.app.settings import Settings

log = structlog.get_logger(__name__)
# Memory is polled, not capped with setrlimit, which counts address space that is reserved but never used.
# A process can touch only some tens of MiB in this interval.
_POLL_SECONDS = 0.01
_CANCEL_GRACE_SECONDS = 0.25  # lets a cancelled call stop cooperatively, which avoids replacing the child
_MAX_IDLE_GROWTH_BYTES = 192 * 2**20  # resident memory of an idle child above its baseline
_TRIM_GRACE_SECONDS = 2  # time for a child to release its free memory
_SURPLUS_TTL_SECONDS = 60  # idle lifetime of children in excess of `warm`
# Each busy child holds a database connection, so short calls share a few children. Longer calls are not counted.
_MAX_SHORT_CALLS, _SHORT_CALL_SECONDS = 4, 1

type _OnProgress = Callable[[float], None]


class ChildProcess:
    """The parent's handle on one child process."""

    def __init__(self, config: ChildConfig) -> None:
        self._socket, child_socket = Pipe()
        thread_environment = {"POLARS_MAX_THREADS": str(config.settings.threads)} if config.settings.threads else {}
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hubscore.app.process_pool", str(child_socket.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[child_socket.fileno()],
                env={**thread_environment, **os.environ},
            )
        self._process_info = psutil.Process(self._process.pid)
        self._socket.send(config)
        self._baseline_bytes: int | None = None
        self._resident_bytes, self.last_used = 0, time.monotonic()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_ready(self, timeout: float = 0) -> bool:
        """Return whether the child has finished its imports."""
        if self._baseline_bytes is None and self._socket.poll(timeout):
            with suppress(EOFError, OSError):
                self._baseline_bytes = self._resident_bytes = self._socket.recv()
        return self._baseline_bytes is not None

    def get_memory_growth(self) -> int:
        """Return the increase in resident bytes since the child became ready."""
        return self._get_resident_bytes() - self._baseline_bytes if self._baseline_bytes else 0

    def kill(self) -> None:
        """Kill the child, from any thread. The thread that acquired it must still call `close`."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._socket.close()

    def run_call(self, call: CallRequest, is_cancelled: Callable[[], bool], on_progress: _OnProgress) -> Any:
        """Run `call` and return its value. Afterwards the child is either reusable or dead."""
        message = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        while not self.is_ready(_POLL_SECONDS) and self.is_alive():
            if is_cancelled():
                raise CallCancelledError
        try:
            max_rss = self._get_resident_bytes() + call.limits.memory_bytes
            self._socket.send_bytes(message)
            del message
            response = self._wait_for_response(call.limits, max_rss, is_cancelled, on_progress)
        except EOFError, OSError:
            self.close()
            raise ChildExitError(f"the child process died (exit code {self._process.returncode})") from None
        except BaseException:
            self.close()
            raise
        finally:
            self.last_used = time.monotonic()
        if response.error:
            raise response.error
        return response.value

    def _wait_for_response(
        self, limits: ResourceLimits, max_rss: int, is_cancelled: Callable[[], bool], on_progress: _OnProgress
    ) -> CallResponse:
        deadline, stopping = time.monotonic() + limits.seconds, False
        while True:
            if self._socket.poll(_POLL_SECONDS):
                if isinstance(message := self._socket.recv(), CallResponse):
                    return message
                on_progress(message)  # any other message is the completed fraction
            if self._get_resident_bytes() > max_rss:
                raise MemoryLimitError.from_limits(limits)
            if time.monotonic() > deadline:
                raise CallCancelledError if stopping else TimeLimitError.from_limits(limits)
            if not stopping and is_cancelled():
                self._socket.send_bytes(STOP_MESSAGE)
                deadline, stopping = time.monotonic() + _CANCEL_GRACE_SECONDS, True

    def _get_resident_bytes(self) -> int:
        """Return the last known value if the child has exited, or no file descriptor is free to read /proc."""
        with suppress(psutil.NoSuchProcess, OSError):
            self._resident_bytes = self._process_info.memory_info().rss
        return self._resident_bytes


class ProcessPool:
    """Runs at most `size` calls at once, and keeps `warm` children (default: all) with `modules` imported.

    A call is a module-level function whose first argument is a `ChildContext`. Arguments and result are pickled.
    A `HubscoreError` is re-raised in the caller, and a database error is first translated to one.
    """

    def __init__(
        self,
        settings: Settings,
        modules: Sequence[str],
        size: int = 1,
        warm: int | None = None,
        idle_seconds: float = 300,
        trim_after_seconds: float = 1,
    ) -> None:
        """See `ChildConfig` for `idle_seconds` and `trim_after_seconds`."""
        self._config = ChildConfig(settings, tuple(modules), idle_seconds, trim_after_seconds)
        self._size, self._warm = size, size if warm is None else warm
        self._idle: list[ChildProcess] = []  # most recently used last
        self._busy: set[ChildProcess] = set()
        self._condition, self._closed = threading.Condition(), False
        self._thread_limiter = CapacityLimiter(size)

    def __enter__(self) -> Self:
        with self._condition:
            self._replace_unhealthy_children()
        threading.Thread(target=self._run_maintenance_loop, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._closed = True
            for child in self._busy:
                child.kill()
            self._close_idle_children(self._idle)
            self._condition.notify_all()

    def wait_until_warm(self) -> None:
        """Block until every idle child has finished its imports or died."""
        while True:
            with self._condition:
                if all(child.is_ready() or not child.is_alive() for child in self._idle):
                    return
            time.sleep(_POLL_SECONDS)

    def run[*Args, T](
        self,
        function: Callable[[ChildContext, *Args], T],
        *arguments: *Args,
        limits: ResourceLimits,
        is_cancelled: Callable[[], bool] = lambda: False,
        on_progress: _OnProgress = lambda fraction: None,
    ) -> T:
        """Run `function(context, *arguments)` in a child, and block until it returns.

        `is_cancelled` is polled every few milliseconds. Once true, the call stops and `CallCancelledError` is raised.
        """
        call = CallRequest(function, arguments, limits, structlog.contextvars.get_contextvars())
        with self._acquire_child(is_cancelled) as child:
            output: T = child.run_call(call, is_cancelled, on_progress)
            return output

    async def run_async[*Args, T](
        self, function: Callable[[ChildContext, *Args], T], *arguments: *Args, limits: ResourceLimits
    ) -> T:
        """Like `run`, but calls queue in FIFO order without occupying a thread. Cancelling the task stops the call."""
        abandoned = threading.Event()
        try:
            return await to_thread.run_sync(
                lambda: self.run(function, *arguments, limits=limits, is_cancelled=abandoned.is_set),
                limiter=self._thread_limiter,
                abandon_on_cancel=True,
            )
        finally:
            abandoned.set()

    def _is_saturated(self) -> bool:
        short_call_count = sum(time.monotonic() - child.last_used < _SHORT_CALL_SECONDS for child in self._busy)
        return len(self._busy) >= self._size or short_call_count >= _MAX_SHORT_CALLS

    @contextmanager
    def _acquire_child(self, is_cancelled: Callable[[], bool]) -> Iterator[ChildProcess]:
        with self._condition:
            while self._is_saturated() and not self._closed and not is_cancelled():
                self._condition.wait(5 * _POLL_SECONDS)
            if self._closed or is_cancelled():
                raise CallCancelledError
            self._close_idle_children([child for child in self._idle if not child.is_alive()])
            if not self._idle:
                self._idle.append(ChildProcess(self._config))
            child = max(reversed(self._idle), key=ChildProcess.is_ready)
            self._idle.remove(child)
            self._busy.add(child)
            child.last_used = time.monotonic()
        try:
            yield child
        finally:
            with self._condition:
                self._busy.remove(child)
                if child.is_alive() and not self._closed:
                    self._idle.append(child)
                else:
                    child.close()
                self._condition.notify_all()

    def _run_maintenance_loop(self) -> None:
        with self._condition:
            while not self._closed:
                try:
                    self._replace_unhealthy_children()
                except Exception as error:
                    log.warning("cannot start a child process", error=repr(error))
                self._condition.wait(1)

    def _replace_unhealthy_children(self) -> None:
        """Replace dead and oversized children. An oversized child stays in use until its replacement is ready."""
        self._close_idle_children([child for child in self._idle if not child.is_alive()])
        now = time.monotonic()
        trimmed_before = now - self._config.trim_after_seconds - _TRIM_GRACE_SECONDS
        trimmed = [child for child in self._idle if child.last_used < trimmed_before]
        oversized = [child for child in trimmed if child.get_memory_growth() > _MAX_IDLE_GROWTH_BYTES]
        healthy = [child for child in self._idle if child not in oversized]
        surplus = len(healthy) + len(self._busy) - self._warm
        for _ in range(-surplus):
            self._idle.insert(0, ChildProcess(self._config))
        if all([child.is_ready() for child in self._idle]):  # noqa: C419 (each must record its baseline memory)
            expired = [child for child in healthy[: max(surplus, 0)] if now - child.last_used > _SURPLUS_TTL_SECONDS]
            self._close_idle_children(oversized + expired)

    def _close_idle_children(self, children: list[ChildProcess]) -> None:
        for child in list(children):
            self._idle.remove(child)
            child.close()
