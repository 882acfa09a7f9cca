"""Dependencies shared by all requests in one process."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from hubscore.app.cache import Cache
from hubscore.app.process_pool.child_runtime import ChildContext
from hubscore.app.service.hub_loader import load_cached_hub, load_hub
from hubscore.app.settings import Settings
from hubscore.app.store import analyses, hubs
from hubscore.app.store.db import Database
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.hub.hub import Hub

# Per child process: caches the source tables of its most recent aggregates.
_CHILD_CACHE = Cache(96 * 2**20)


@dataclass(frozen=True)
class Service:
    """The settings, database and cache of one process."""

    settings: Settings
    db: Database
    cache: Cache

    def run_query[*Args, T](self, query: Callable[[sa.Connection, *Args], T], *arguments: *Args) -> T:
        """Return `query(connection, *arguments)`, on a connection in autocommit mode."""
        with self.db.connect() as connection:
            return query(connection, *arguments)

    def load_hub(self, hub_id: int, revision: int, cached: bool = False) -> Hub:
        """Load the hub at `revision`. If `cached`, its inventory and observations stay in this process's memory."""
        with self.db.connect() as connection:
            return (load_cached_hub if cached else load_hub)(self.db, connection, hub_id, revision)

    def increment_revision(self, connection: sa.Connection, hub: StoredHub) -> int:
        """Increment the hub's revision and schedule its analyses. Requires the hub lock, in the writing transaction."""
        revision: int = hub.revision + 1
        hubs.update_hub(connection, hub.id, revision=revision)
        hubs.record_revision(connection, hub.id, revision)
        analyses.schedule_runs(connection, hub.id, revision, self.settings.analysis_delay_seconds)
        return revision


def call_with_service[T](child: ChildContext, function: Callable[..., T], *arguments: object) -> T:
    """Run `function(service, *arguments)` in a child process of the API."""
    return function(Service(child.settings, child.db, _CHILD_CACHE), *arguments)
