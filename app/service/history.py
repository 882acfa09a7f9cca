"""The history of a standing analysis as one table."""

from collections.abc import Sequence
from datetime import UTC, datetime

import polars as pl

from hubscore.app.service.cached_calls import CachedCall, TableView
from hubscore.app.service.context import Service
from hubscore.app.service.query import TableQuery
from hubscore.app.service.table_rows import FrameRows, TableRows, sort_frame
from hubscore.app.store import analyses, history
from hubscore.app.store.history import HistoryEntry
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.jobs.history import get_history_table
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.options import LATEST_SEASON

_ENTRY_SCHEMA = pl.Schema(
    {"round": pl.String, "revision": pl.Int64, "version": pl.Int64, "job_id": pl.String, "finished_at": pl.String}
)


def format_timestamp(timestamp: datetime | None) -> str | None:
    """Format a timestamp as ISO 8601 UTC, which sorts and filters correctly as text."""
    return timestamp.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if timestamp else None


def build_history_view(
    service: Service, hub: StoredHub, name: str, query: TableQuery, sort: Sequence[str]
) -> tuple[TableView, dict[str, bool]]:
    """Return a view of an analysis's history, and its response metadata. The entries' timestamps identify the rows."""
    with service.db.connect() as connection:
        analysis = analyses.get_analysis(connection, hub, name)
        if not get_history_table(kind := analysis.request["kind"]):
            raise NotFoundError(f"a {kind} analysis has no aggregate, and so no history")
        entries = tuple(history.list_entries(connection, hub.id, analysis.id))
        if entries and query.get_values(SEASON_COLUMN) == [LATEST_SEASON]:
            latest = history.load_aggregate(connection, analysis.id, entries[-1].round)
            names = latest.get_column(SEASON_COLUMN, default=pl.Series()).drop_nulls().head(1)
            query = TableQuery.from_items(
                [*query.drop_parameters(SEASON_COLUMN).items, *((SEASON_COLUMN, n) for n in names)]
            )
    call = CachedCall(_load_rows, (analysis.id, entries, tuple(sort)), hub.id, entries)
    return TableView(call, query), {"stale": analysis.stale}


def _load_rows(service: Service, analysis_id: int, entries: Sequence[HistoryEntry], sort: Sequence[str]) -> TableRows:
    """Concatenate the aggregates of `entries`. Columns may differ between entries, depending on their requests."""
    tables = [pl.DataFrame(schema={**_ENTRY_SCHEMA, "model_id": pl.String})]
    with service.db.connect() as connection:
        for entry in entries:
            if len(rows := history.load_aggregate(connection, analysis_id, entry.round)):
                job_id, finished_at = entry.job_id and str(entry.job_id), format_timestamp(entry.finished_at)
                values = vars(entry) | {"job_id": job_id, "finished_at": finished_at}
                labels = (pl.lit(values[name], dtype).alias(name) for name, dtype in _ENTRY_SCHEMA.items())
                tables.append(rows.select(*labels, pl.exclude(_ENTRY_SCHEMA.names())))
    roles = ColumnRoles("round", rounds=tuple(entry.round for entry in entries if entry.round))
    return FrameRows(sort_frame(pl.concat(tables, how="diagonal_relaxed"), sort, roles))
