"""Descriptions of cacheable calls that run in a child process under resource limits."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from hubscore.app.service.context import Service
from hubscore.app.service.query import TableQuery
from hubscore.app.service.table_rows import ChunkSource, FrameRows, TableRows


@dataclass(frozen=True)
class CachedCall[T]:
    """A call `function(service, *arguments)` with an immutable result. Equal calls share one run and cache entry."""

    function: Callable[..., T]  # must be module-level, to be picklable
    arguments: tuple[Hashable, ...]
    hub_id: int = field(compare=False)  # for fair scheduling between hubs
    # Identifies the stored data that the call reads. It must not repeat after a database restore, as serial IDs do.
    data_version: Hashable
    # Cheaply estimates the memory for the call's data. None if the request cannot influence that.
    estimate_bytes: Callable[[], int] | None = field(default=None, compare=False)
    is_cacheable: bool = True  # False if the result can change: it is then neither shared nor cached

    @property
    def key(self) -> Hashable:
        return (self.function, self.arguments, self.data_version) if self.is_cacheable else id(self)


@dataclass(frozen=True)
class TableView:
    """A table as one request selects it."""

    call: CachedCall[TableRows]
    filters: TableQuery = field(default_factory=TableQuery)  # outside `call`, so that all filters share its rows
    stream: Callable[[], ChunkSource] | None = None  # streams the same filtered rows, for downloads

    def apply_filters(self, rows: TableRows) -> TableRows:
        """Apply the request's filters to the result of `call`."""
        if isinstance(rows, FrameRows) and self.filters.items:
            return FrameRows(rows.frame, self.filters.build_predicates(rows.frame.schema))
        return rows


def compute_memory_limit(service: Service, data_bytes: int | None) -> int:
    """Return the memory limit, in bytes, for a request whose data needs `data_bytes`."""
    max_bytes = max(service.settings.max_job_bytes, service.settings.request_bytes)
    return max_bytes if data_bytes is None else min(service.settings.request_bytes + data_bytes, max_bytes)
