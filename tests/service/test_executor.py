"""Scheduling and caching in the request executor, with a fake pool that only records calls."""

import asyncio

import polars as pl
import pytest

from hubscore.app.cache import Cache
from hubscore.app.process_pool.limits import TimeLimitError
from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.context import Service
from hubscore.app.service.executor import FairSemaphore, RequestExecutor
from hubscore.app.settings import Settings
from hubscore.schemas.errors import InvalidInputError


class RecordingPool:
    def __init__(self):
        self.running, self.started = {}, []

    async def run_async(self, _wrapper, _function, name, *, limits):
        self.started.append(name)
        self.running[name] = asyncio.Future()
        try:
            return await self.running[name]
        finally:
            del self.running[name]


async def drain_event_loop():
    for _ in range(30):
        await asyncio.sleep(0)


def run_with_executor(test):
    """Decorate `test(start_read, pool)`, where `await start_read(name, hub)` starts a read and returns its task."""

    async def run_test():
        request_executor = RequestExecutor(Service(Settings(), None, Cache(2**20)), pool := RecordingPool())

        async def start_read(name, hub=1):
            task = asyncio.create_task(request_executor.run_read(CachedCall(print, (name,), hub, None)))
            await drain_event_loop()
            return task

        await test(start_read, pool)

    return lambda: asyncio.run(run_test())


@run_with_executor
async def test_identical_reads_share_one_call_until_the_last_waiter_cancels(start_read, pool):
    first, second, third = [await start_read("a") for _ in range(3)]
    first.cancel()
    await drain_event_loop()
    pool.running["a"].set_result("rows")
    assert await second == await third == "rows" and pool.started == ["a"]
    for task in [await start_read("b") for _ in range(2)]:
        assert "b" in pool.running
        task.cancel()
        await drain_event_loop()
    assert not pool.running


@run_with_executor
async def test_error_reaches_every_waiter_and_is_not_cached(start_read, pool):
    tasks = [await start_read("a") for _ in range(2)]
    pool.running["a"].set_exception(InvalidInputError("no"))
    for task in tasks:
        with pytest.raises(InvalidInputError):
            await task
    await start_read("a")
    assert pool.started == ["a", "a"]


@run_with_executor
async def test_fast_read_waits_for_at_most_one_trial(start_read, pool):
    slow = [await start_read(f"slow {i}") for i in range(9)]
    fast = await start_read("fast")
    await start_read("other hub", hub=2)
    assert set(pool.running) == {"slow 0", "slow 1", "other hub"}
    pool.running["slow 1"].set_exception(TimeLimitError("the trial timed out"))
    await drain_event_loop()
    pool.running["fast"].set_result("rows")
    assert await fast == "rows"
    pool.running["slow 0"].set_result("rows")
    await drain_event_loop()
    pool.running["slow 1"].set_result("retried")
    assert await slow[1] == "retried"


def test_slots_are_granted_to_hubs_in_round_robin_order():
    async def run_test():
        semaphore, order = FairSemaphore(1), []

        async def use_slot(hub):
            async with semaphore.acquire_slot(hub):
                order.append(hub)
                await drain_event_loop()

        tasks = [asyncio.create_task(use_slot(hub)) for hub in (1, 1, 1, 2, 2, 3, 3)]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        await asyncio.gather(*tasks)
        return order, semaphore.is_available(1)

    assert asyncio.run(run_test()) == ([1, 2, 3, 1, 2, 1], True)


def test_cache_evicts_the_least_recently_used_and_keeps_one_oversized_value():
    cache, frame = Cache(2 * 10**6), pl.select(pl.int_range(100_000))
    for key in "ab":
        cache.put_value(key, frame)
    cache.get_value("a")
    cache.put_value("c", frame)
    assert [key for key in "abc" if cache.get_value(key) is not None] == ["a", "c"]
    cache.put_value("d", pl.concat([frame] * 5))
    assert [key for key in "abcd" if cache.get_value(key) is not None] == ["d"]
