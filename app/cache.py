"""In-memory LRU cache of immutable values."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import polars as pl
from cachetools import LRUCache

_ENTRY_OVERHEAD_BYTES = 20_000  # bounds the number of small entries


class Cache:
    """Thread-safe LRU cache, bounded in bytes, of frames, strings and objects with an `n_bytes` attribute."""

    def __init__(self, capacity: int) -> None:
        # An oversized value evicts all others; if it were not cached, pagination would reload it for every page.
        self._entries = LRUCache[Hashable, Any](
            capacity, lambda value: min(_estimate_bytes(value) + _ENTRY_OVERHEAD_BYTES, capacity)
        )
        self._lock = threading.Lock()

    def get_value(self, key: Hashable) -> Any | None:
        with self._lock:
            return self._entries.get(key)

    def put_value[T](self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
        return value

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        cached: T | None = self.get_value(key)
        return self.put_value(key, compute()) if cached is None else cached


def estimate_frame_bytes(frame: pl.DataFrame) -> int:
    # Strings are 16-byte views into shared buffers, which `estimated_size` does not count.
    return sum(16 * len(c) if c.dtype == pl.String else int(c.estimated_size()) for c in frame)


def _estimate_bytes(value: object) -> int:
    if isinstance(value, pl.DataFrame):
        return estimate_frame_bytes(value)
    return getattr(value, "n_bytes", sys.getsizeof(value))
