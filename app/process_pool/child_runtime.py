"""The child side of the process pool: receive a call, run it, and send back its progress and result."""

import ctypes
import gc
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import psutil
import pyarrow as pa
import structlog

from hubscore.app.logs import configure_logging
from hubscore.app.process_pool.limits import CallCancelledError, MemoryLimitError, ResourceLimits, UnhandledChildError
from hubscore.app.settings import Settings
from hubscore.app.store.db import Database, classify_database_error
from hubscore.schemas.errors import HubscoreError

log = structlog.get_logger(__name__)
STOP_MESSAGE = b""
_RETAINED_BYTES = 32 * 2**20  # free memory to retain, which saves small calls from page faults
_PROGRESS_INTERVAL_SECONDS = 0.05


class ChildContext:
    """The first argument of every function that runs in the pool. A child uses one instance for all its calls."""

    def __init__(self, settings: Settings, db: Database, parent: Connection) -> None:
        self.settings, self.db = settings, db
        self._parent, self._lock = parent, threading.Lock()
        self.begin_call()

    def begin_call(self) -> None:
        self._reported_at, self._cancelled = time.monotonic(), False

    def report_progress(self, fraction: float = 0.0) -> None:
        """Send the completed `fraction`, and raise `CallCancelledError` after cancellation. Fast and thread-safe.

        A function that never reports progress is cancelled by killing its child, which must then be replaced.
        """
        with self._lock:
            if not self._cancelled and time.monotonic() > self._reported_at + _PROGRESS_INTERVAL_SECONDS:
                self._reported_at = time.monotonic()
                self._parent.send(fraction)
                self._cancelled = self._parent.poll()  # during a call, the parent only sends STOP_MESSAGE
        if self._cancelled:
            raise CallCancelledError


@dataclass(frozen=True)
class ChildConfig:
    settings: Settings
    modules: tuple[str, ...]
    idle_seconds: float  # passed to `Database`
    trim_after_seconds: float  # idle time after which the child releases its free memory and its connection


@dataclass(frozen=True)
class CallRequest:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    limits: ResourceLimits
    log_context: dict[str, Any]


@dataclass(frozen=True)
class CallResponse:
    value: Any = None
    error: Exception | None = None


def serve_calls(descriptor: int) -> None:
    """Run the parent's calls until it closes the socket."""
    with suppress(EOFError, ConnectionError), Connection(descriptor) as parent:
        config: ChildConfig = parent.recv()
        settings = config.settings
        configure_logging(settings.log_level)
        for name in config.modules:
            import_module(name)
        # The overflow connection is for reading a large table in two threads.
        db = Database(settings.require_database_url(), config.idle_seconds, size=1, overflow=1, overflow_delay=0)
        context = ChildContext(settings, db, parent)
        gc.freeze()  # exclude imported objects from garbage collection
        get_memory_info = psutil.Process().memory_info
        baseline_rss = get_memory_info().rss
        parent.send(baseline_rss)
        while True:
            if not parent.poll(config.trim_after_seconds):
                db.close_if_idle()
                if get_memory_info().rss > baseline_rss + _RETAINED_BYTES:
                    _release_free_memory()
                    baseline_rss = get_memory_info().rss
            _handle_call(parent, context)


def _handle_call(parent: Connection, context: ChildContext) -> None:
    message = parent.recv_bytes()
    if message == STOP_MESSAGE:  # the call had already finished
        return
    call: CallRequest = pickle.loads(message)
    del message
    context.begin_call()
    with structlog.contextvars.bound_contextvars(**call.log_context):
        try:
            response = pickle.dumps(CallResponse(call.function(context, *call.arguments)), pickle.HIGHEST_PROTOCOL)
        except BaseException as error:  # a polars panic is not an Exception
            response = pickle.dumps(CallResponse(error=_translate_call_error(error, call.limits)))
    parent.send_bytes(response)


def _translate_call_error(error: BaseException, limits: ResourceLimits) -> Exception:
    if isinstance(error, HubscoreError | CallCancelledError):
        return error
    if isinstance(error, MemoryError):
        return MemoryLimitError.from_limits(limits)
    if problem := classify_database_error(error):
        return problem
    log.error("work crashed", exc_info=error)
    return UnhandledChildError(f"internal error ({type(error).__name__}); the log has the details")


def _release_free_memory() -> None:
    """Return the allocators' free pages to the OS. The polars allocator does so automatically."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)
