"""Loads page data from the cache, the database or a child process.

A page requests its fragments sequentially. A hub has one execution slot, so concurrent requests would be no faster,
and sequential ones reuse the child process that has the job's tables loaded.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, cast

import sqlalchemy as sa
from anyio import to_thread

from hubscore.app.pages import fragments
from hubscore.app.pages.hub_state import HubOutline
from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.context import Service
from hubscore.app.service.executor import RequestExecutor
from hubscore.app.service.job_results import estimate_result_bytes
from hubscore.app.store import hubs, predevals
from hubscore.app.store.jobs import Job
from hubscore.engine.reports.filters import Labels


@dataclass(frozen=True)
class PageDataLoader:
    """Loads one hub's page fragments from the cache, or computes them in the hub's execution slot."""

    executor: RequestExecutor
    hub_id: int

    async def load_fragment[**P, T](
        self,
        source: Job | Sequence[Job] | int,
        function: Callable[Concatenate[Service, P], T],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> T:
        """Return the cached result of `function`, which reads `source`: jobs, or a revision of the hub."""
        version: Hashable
        estimate_bytes = None
        if isinstance(source, int):
            version = await self.run_query(lambda c: hubs.get_revision_uuid(c, self.hub_id, source))
        else:
            jobs = {job.id: job for job in ([source] if isinstance(source, Job) else source)}.values()
            version, estimate_bytes = tuple(job.finished_at for job in jobs), partial(self._estimate_bytes, jobs)
        call = CachedCall(fragments.compute_fragment, (function, *arguments), self.hub_id, version, estimate_bytes)
        return cast(T, (await self.executor.run_read(call)).value)

    def _estimate_bytes(self, jobs: Iterable[Job]) -> int:
        return sum(estimate_result_bytes(self.executor.service, job) for job in jobs)

    async def run_query[T](self, read: Callable[[sa.Connection], T]) -> T:
        return await to_thread.run_sync(self.executor.service.run_query, read)

    async def load_outline(self, revision: int) -> tuple[HubOutline, Labels]:
        """Return the hub's outline and the display labels of its targets and other task values."""
        outline = await self.load_fragment(revision, fragments.compute_outline, self.hub_id, revision)
        targets = {name: target.name for name, target in outline.targets.items() if name and target.name}
        texts = await self.run_query(lambda connection: predevals.get_task_id_labels(connection, self.hub_id))
        labels = {name: {**outline.labels.get(name, {}), **texts.get(name, {})} for name in (*outline.labels, *texts)}
        return outline, labels | {"target": targets | dict(labels.get(outline.target_column or "", {}))}
