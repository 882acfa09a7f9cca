"""Thread-pool execution of a job's work items, with progress reporting and stage timing."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_get_threadpool_controller = cache(ThreadpoolController)


def get_core_count() -> int:
    return os.process_cpu_count() or 1


class Runner:
    """Parallel map. `on_progress` receives the completed fraction, often and on any thread; it cancels by raising."""

    def __init__(self, threads: int | None = None, on_progress: Callable[[float], None] | None = None) -> None:
        self.threads = threads or get_core_count()
        self.timings: dict[str, float] = {}
        self._on_progress = on_progress
        self._progress = 0.0

    def report_progress(self, fraction: float = 0.0) -> None:
        """Advance progress to `fraction`. Without an argument, only check for cancellation."""
        self._progress = max(self._progress, fraction)
        if self._on_progress:
            self._on_progress(self._progress)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        self.report_progress()
        start = time.perf_counter()
        yield
        self.timings[name] = self.timings.get(name, 0.0) + time.perf_counter() - start

    def map[ItemT, T](self, function: Callable[[ItemT], T], items: Sequence[ItemT], until: float = 1.0) -> list[T]:
        """Return `function` of each item, in order, advancing progress from its current value to `until`."""
        start = self._progress

        def run_item(item: ItemT) -> T:
            self.report_progress()
            return function(item)

        outputs = []
        # Single-threaded BLAS: more threads would oversubscribe the cores and make sums depend on their count.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(self.threads) as pool:
            try:
                for output in (pool.map if len(items) > 1 else map)(run_item, items):
                    outputs.append(output)
                    self.report_progress(start + (until - start) * len(outputs) / len(items))
            finally:
                pool.shutdown(cancel_futures=True)
        return outputs
