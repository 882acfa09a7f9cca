"""Loading of a hub from Postgres, for both the API and the workers."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import polars as pl
import sqlalchemy as sa
from cachetools import LRUCache, cached

from hubscore.app.store import hubs, observations, submissions
from hubscore.app.store.db import Database, connect_to
from hubscore.engine.hub.columns import cast_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.hub.packed import create_empty_forecasts, get_packed_columns
from hubscore.engine.jobs.partitioning import estimate_forecast_bytes
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.errors import GoneError


def load_hub(
    db: Database, connection: sa.Connection, hub_id: int, revision: int, checkpoint: Callable[[], None] = lambda: None
) -> Hub:
    """Load the hub at `revision`. `connection` reads the inventory; later lazy reads open separate connections.

    `checkpoint` is called between batches of forecasts, and may raise to abort the read.
    """
    return _build_hub(db, connection, hub_id, revision, hubs.get_config(connection, hub_id, revision), checkpoint)


def load_uncommitted_hub(connection: sa.Connection, hub_id: int, revision: int, config: HubConfig) -> Hub:
    """Load the hub as the transaction on `connection` sees it, with a `config` that may not be stored yet."""
    return _build_hub(connection, connection, hub_id, revision, config, lambda: None)


def _build_hub(
    source: Database | sa.Connection,
    connection: sa.Connection,
    hub_id: int,
    revision: int,
    config: HubConfig,
    checkpoint: Callable[[], None],
) -> Hub:
    entries = submissions.build_inventory(submissions.list_submissions(connection, hub_id, revision), config)
    uuid = hubs.get_revision_uuid(connection, hub_id, revision) if isinstance(source, Database) else None

    @contextmanager
    def open_reader() -> Iterator[sa.Connection]:
        """Yield a connection for a lazy read, then verify that no erasure or restore has invalidated the read."""
        with connect_to(source) as reader:
            yield reader
            if uuid and uuid != hubs.get_revision_uuid(reader, hub_id, revision):
                raise GoneError(f"revision {revision} was replaced by a database restore")

    def read_forecasts(requested: Inventory, filters: Sequence[pl.Expr]) -> pl.DataFrame:
        if not (ids := list(dict.fromkeys(requested.entries["_id"].to_list()))):
            return create_empty_forecasts(config.columns)
        # Submissions are read in full. `filters` usually drops the unrequested entries, which saves a join.
        has_surplus = False
        if len(loaded := entries.filter(np.isin(entries["_id"].to_numpy(), ids))) > len(requested.entries):
            entry_filters = [expr for expr in filters if set(expr.meta.root_names()) <= set(config.entry_columns)]
            has_surplus = len(filter_rows(loaded, entry_filters)) > len(filter_rows(requested.entries, entry_filters))

        def transform(batch: pl.DataFrame) -> pl.DataFrame:
            checkpoint()
            absent = [name for name in config.columns if name not in batch]
            batch = batch.hstack([pl.Series(name, dtype=pl.String).clear(len(batch)) for name in absent])
            batch = filter_rows(cast_task_columns(batch, config.columns)[get_packed_columns(config.columns)], filters)
            return requested.select_matching_rows(batch) if has_surplus else batch

        with open_reader() as reader:
            # Rechunk, so that the batches' memory is freed before computation starts.
            return submissions.load_forecasts(reader, ids, transform).rechunk()

    def read_observations() -> Observations:
        with open_reader() as reader:
            return observations.load_all_sources(reader, hub_id, revision)

    return Hub(Inventory(entries, config, frozenset(entries["model_id"].to_list())), read_forecasts, read_observations)


def estimate_read_bytes(entries: pl.DataFrame) -> int:
    """Estimate the peak memory to load and process the forecasts of these inventory rows."""
    return estimate_forecast_bytes(int(entries["_values"].sum()), int(entries["_forecasts"].sum()))


def _get_cache_key(db: Database, connection: sa.Connection, hub_id: int, revision: int, *_: object) -> Hashable:
    return db, hubs.get_revision_uuid(connection, hub_id, revision)


@cached(LRUCache(2), _get_cache_key, threading.Lock())
def load_cached_hub(
    db: Database, connection: sa.Connection, hub_id: int, revision: int, checkpoint: Callable[[], None] = lambda: None
) -> Hub:
    """Like `load_hub`, but cache the inventory and observations. A process must always pass the same `checkpoint`.

    Revisions are immutable, and a job's parts, a hub's analyses and a page's fragments all read the same one.
    """
    return load_hub(db, connection, hub_id, revision, checkpoint)
