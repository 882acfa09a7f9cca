"""Execution of request work in thread pools, or in child processes under memory and time limits.

Work whose size the client controls runs in a child process. Reads and writes each have a main queue, and a second
queue for small work while the main one is busy. Slow threaded work has separate pools, so it cannot starve requests.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from anyio import CapacityLimiter, to_thread

from hubscore.app.process_pool.limits import ResourceLimitError, ResourceLimits
from hubscore.app.process_pool.pool import ProcessPool
from hubscore.app.service.cached_calls import CachedCall, compute_memory_limit
from hubscore.app.service.context import Service, call_with_service
from hubscore.app.settings import Settings

COMPUTE_THREADS = CapacityLimiter(4)
DOWNLOAD_THREADS = CapacityLimiter(2)  # acquired per chunk

_SLOTS_PER_QUEUE = 2
_SERVICE_MODULES = (
    "forecasts",
    "observations",
    "uploads",
    "job_results",
    "hub_tables",
    "job_creation",
    "pushes",
    "push_staging",
    "submissions",
    "upload_validation",
)
_PRELOADED_MODULES = [*(f"hubscore.app.service.{name}" for name in _SERVICE_MODULES), "hubscore.app.pages.fragments"]
_SMALL_READ_BYTES, _SMALL_WRITE_BYTES = 512 * 2**20, 256 * 2**20
_TRIAL_BYTES, _TRIAL_SECONDS = 256 * 2**20, 1.0


async def run_in_thread[*Args, T](limiter: CapacityLimiter | None, function: Callable[[*Args], T], *args: *Args) -> T:
    return await to_thread.run_sync(function, *args, limiter=limiter)


class FairSemaphore:
    """Grants slots to hubs in round-robin order. Each hub gets at most one, so it cannot starve the others."""

    def __init__(self, slot_count: int, lifo: bool = False) -> None:
        """`lifo` sets the order of the waiters within each hub."""
        self._slot_count, self._lifo = slot_count, lifo
        self._active_hubs: set[int] = set()
        self._waiters: dict[int, deque[asyncio.Event]] = {}  # the longest-waiting hub is first

    def is_available(self, hub_id: int) -> bool:
        return len(self._active_hubs) < self._slot_count and hub_id not in self._active_hubs

    @asynccontextmanager
    async def acquire_slot(self, hub_id: int) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiters.setdefault(hub_id, deque()).append(granted)
        self._grant_slots()
        try:
            await granted.wait()
            yield
        finally:
            queue = self._waiters.pop(hub_id, deque()) if granted.is_set() else self._waiters[hub_id]
            if granted.is_set():
                self._active_hubs.remove(hub_id)
            else:
                queue.remove(granted)
            if queue:
                self._waiters[hub_id] = queue  # after a release, this moves the hub to the end
            else:
                self._waiters.pop(hub_id, None)
            self._grant_slots()

    def _grant_slots(self) -> None:
        for hub_id, queue in self._waiters.items():
            if queue and self.is_available(hub_id):
                self._active_hubs.add(hub_id)
                (queue.pop() if self._lifo else queue.popleft()).set()


def create_process_pool(settings: Settings) -> ProcessPool:
    return ProcessPool(settings, _PRELOADED_MODULES, size=5 * _SLOTS_PER_QUEUE, warm=2)


@dataclass
class _SharedRead:
    task: asyncio.Task[Any]
    waiter_count: int = 0


class RequestExecutor:
    """Schedules reads and writes fairly across hubs, and runs them in child processes."""

    def __init__(self, service: Service, pool: ProcessPool) -> None:
        self.service, self._pool = service, pool
        self._reads, self._writes = FairSemaphore(_SLOTS_PER_QUEUE), FairSemaphore(_SLOTS_PER_QUEUE)
        # LIFO order: a new read waits for at most one trial run of its hub, regardless of queue length.
        self._trials, self._small_writes = FairSemaphore(_SLOTS_PER_QUEUE, lifo=True), FairSemaphore(_SLOTS_PER_QUEUE)
        self._second_batches = FairSemaphore(_SLOTS_PER_QUEUE)
        self._shared_reads: dict[Hashable, _SharedRead] = {}

    async def run_read[T](self, call: CachedCall[T]) -> T:
        """Run `call` unless it is cached. Concurrent equal calls share one run, until its last waiter is cancelled."""
        cached: T | None = self.service.cache.get_value(call.key)
        if cached is not None:
            return cached
        if call.key not in self._shared_reads:
            self._shared_reads[call.key] = _SharedRead(asyncio.create_task(self._execute_read(call)))
        shared = self._shared_reads[call.key]
        shared.waiter_count += 1
        try:
            output: T = await asyncio.shield(shared.task)
            return output
        finally:
            shared.waiter_count -= 1
            if not shared.waiter_count:
                del self._shared_reads[call.key]
                shared.task.cancel()

    async def _execute_read[T](self, call: CachedCall[T]) -> T:
        data_bytes = await to_thread.run_sync(call.estimate_bytes) if call.estimate_bytes else None
        memory, seconds = compute_memory_limit(self.service, data_bytes), self.service.settings.max_request_seconds
        limits = ResourceLimits(memory, seconds, "the table", "filter it, or group it by fewer columns")

        async def run_with_limits(limits: ResourceLimits) -> T:
            output = await self._pool.run_async(call_with_service, call.function, *call.arguments, limits=limits)
            return self.service.cache.put_value(call.key, output) if call.is_cacheable else output

        # A small input does not imply a fast read, so a read that would have to wait gets a short trial run.
        if not self._reads.is_available(call.hub_id) and (data_bytes or 0) <= _SMALL_READ_BYTES:
            trial = replace(limits, memory_bytes=min(memory, _TRIAL_BYTES), seconds=min(seconds, _TRIAL_SECONDS))
            async with self._trials.acquire_slot(call.hub_id):
                with suppress(ResourceLimitError):
                    return await run_with_limits(trial)
        async with self._reads.acquire_slot(call.hub_id):
            return await run_with_limits(limits)

    async def run_uncached_read[T](
        self, hub_id: int, func: Callable[..., T], *args: object, limits: ResourceLimits
    ) -> T:
        async with self._reads.acquire_slot(hub_id):
            return await self._pool.run_async(call_with_service, func, *args, limits=limits)

    async def run_staging[T](self, hub_id: int, func: Callable[..., T], *args: object, limits: ResourceLimits) -> T:
        """Like `run_write`, for a batch of a push. Staging takes no lock, so a hub may run two batches at once."""
        queues = (queue for queue in (self._writes, self._second_batches) if queue.is_available(hub_id))
        async with next(queues, self._writes).acquire_slot(hub_id):
            return await self._pool.run_async(call_with_service, func, *args, limits=limits)

    async def run_write[T](
        self, hub_id: int, func: Callable[..., T], *args: object, limits: ResourceLimits | None = None, size: int = 0
    ) -> T:
        """Run `func(service, *args)` once, without a trial run, which could be killed just after a commit.

        The memory limit defaults to that of a job. `size` is the estimated memory of the call's data, in bytes.
        """
        settings = self.service.settings
        limits = limits or ResourceLimits(compute_memory_limit(self.service, None), settings.max_request_seconds)
        use_small_queue = size <= _SMALL_WRITE_BYTES and not self._writes.is_available(hub_id)
        async with (self._small_writes if use_small_queue else self._writes).acquire_slot(hub_id):
            return await self._pool.run_async(call_with_service, func, *args, limits=limits)
