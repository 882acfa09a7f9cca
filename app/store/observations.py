"""A hub's observations, stored as one delta per revision and month.

Adding a week therefore reads and writes little, and storage grows only with the changes. A delta's rows replace
earlier rows with the same identity, and a row marked `_gone` is a tombstone.
"""

from collections.abc import Iterable
from typing import get_args

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from hubscore.app.store import blobs
from hubscore.app.store.schema import confirmations, is_in_revision, oracle_parts
from hubscore.engine.hub.columns import infer_type_from_name
from hubscore.engine.hub.observation_versions import (
    Observations,
    get_observation_task_columns,
    get_version_row_key,
    select_latest_versions,
)
from hubscore.schemas.hubs import ObservationSource

_P, _C = oracle_parts.c, confirmations.c


def group_by_month(versions: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Group rows by the month of the last date column. Rows without a date have the key ''."""
    task_columns = get_observation_task_columns(versions.columns)
    date_columns = [name for name in task_columns if infer_type_from_name(name) == "date"]
    if not date_columns:
        return {"": versions} if len(versions) else {}
    months = versions.with_columns(_month=pl.col(date_columns[-1]).str.head(7).fill_null(""))
    return {month: rows for (month,), rows in months.partition_by("_month", include_key=False, as_dict=True).items()}


def count_observations(connection: sa.Connection, hub_id: int, revision: int) -> dict[str, int]:
    """Count the current observations of each source."""
    query = sa.select(_P.source, sa.func.sum(_P.n_observations)).where(is_in_revision(oracle_parts)).group_by(_P.source)
    return dict(connection.execute(query, {"hub": hub_id, "at": revision}).all())


def load_observations(
    connection: sa.Connection,
    hub_id: int,
    revision: int,
    source: ObservationSource,
    months: Iterable[str] | None = None,
    last_months: int | None = None,
) -> pl.DataFrame:
    """Load all versions of a source's observations, optionally only for `months` or the latest `last_months`."""
    condition = is_in_revision(oracle_parts) & (_P.source == source)
    query = sa.select(_P.month, _P.observations).where(condition).order_by(_P.month, _P.added_in)
    if months is not None:
        query = query.where(_P.month.in_(list(months)))
    if last_months:
        newest = sa.select(_P.month).where(condition).distinct().order_by(_P.month.desc()).limit(last_months)
        query = query.where(_P.month.in_(newest.correlate(None)))
    deltas = connection.execute(query, {"hub": hub_id, "at": revision}).all()
    rows = blobs.decode_tables(delta.observations for delta in deltas)
    if len({delta.month for delta in deltas}) < len(deltas):
        rows = rows.unique(get_version_row_key(rows), keep="last", maintain_order=True)
    return rows.filter(~pl.col("_gone").fill_null(False)).drop("_gone") if "_gone" in rows.columns else rows


def load_schema(connection: sa.Connection, hub_id: int, revision: int, source: ObservationSource) -> pl.DataFrame:
    """Return an empty frame with the columns of a source's observations."""
    return load_observations(connection, hub_id, revision, source, last_months=1).clear()


def load_all_sources(
    connection: sa.Connection, hub_id: int, revision: int, last_months: int | None = None
) -> Observations:
    sources = get_args(ObservationSource)
    return Observations(*(load_observations(connection, hub_id, revision, name, None, last_months) for name in sources))


def attach_confirmations(
    connection: sa.Connection, hub_id: int, source: ObservationSource, current: pl.DataFrame
) -> tuple[pl.DataFrame, set[str]]:
    """Add `_until` to the current versions of complete months. Also return every `as_of` uploaded for those months."""
    months = group_by_month(current)
    query = sa.select(confirmations).where(_C.hub_id == hub_id, _C.source == source, _C.month.in_(list(months)))
    stored = {row.month: row for row in connection.execute(query)}
    until = {month: _decode_run_length(row.runs) for month, row in stored.items()}
    frames = [_sort_versions(rows).with_columns(_until=until.get(month, "as_of")) for month, rows in months.items()]
    empty = current.clear().with_columns(_until="as_of") if current.columns else current
    return pl.concat([empty, *frames]), {day for row in stored.values() for day in row.days}


def _sort_versions(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.sort(list(dict.fromkeys(["as_of", *get_version_row_key(rows)])))


def _decode_run_length(runs: list[list[str | int | None]]) -> pl.Series:
    table = pl.DataFrame(runs, {"until": pl.String, "count": pl.Int64}, orient="row")
    return table.select(pl.col("until").repeat_by("count").explode()).to_series()


def save_observations(
    connection: sa.Connection,
    hub_id: int,
    revision: int,
    source: ObservationSource,
    before: pl.DataFrame,
    after: pl.DataFrame,
    as_of_dates: Iterable[str],
) -> bool:
    """Store the delta from `before` to `after`, which both have `_until`. Return False if only `_until` differs."""
    old, new = group_by_month(before), group_by_month(after)
    is_current = (_P.hub_id == hub_id) & (_P.source == source) & _P.removed_in.is_(None)
    # Discard a month's deltas if it is now empty or if the columns changed.
    closed = [month for month in old if month not in new or before.columns != after.columns]
    if closed:
        connection.execute(oracle_parts.update().where(is_current, _P.month.in_(closed)).values(removed_in=revision))
        is_closed = (_C.hub_id == hub_id) & (_C.source == source) & _C.month.in_(closed)
        connection.execute(confirmations.delete().where(is_closed))
    deltas, confirmed, dates = [], [], sorted(as_of_dates)
    for month, rows in new.items():
        rows = _sort_versions(rows)
        earlier = rows.clear() if month in closed or month not in old else old[month]
        runs = rows["_until"].rle().struct.unnest().select("value", "len").rows()
        confirmed.append({"month": month, "runs": runs, "days": dates})
        earlier, rows = earlier.drop("_until"), rows.drop("_until")
        if not rows.equals(earlier) and len(delta := _compute_delta(earlier, rows)):
            gain = len(select_latest_versions(rows)) - len(select_latest_versions(earlier))
            blob = blobs.encode_table(delta.to_arrow())
            deltas.append({"month": month, "n_observations": gain, "observations": blob})
    if deltas:
        connection.execute(oracle_parts.insert().values(hub_id=hub_id, source=source, added_in=revision), deltas)
    if confirmed:
        statement = insert(confirmations).values(hub_id=hub_id, source=source)
        updates = {"runs": statement.excluded.runs, "days": statement.excluded.days}
        connection.execute(statement.on_conflict_do_update(confirmations.primary_key, set_=updates), confirmed)
    return bool(deltas or closed)


def _compute_delta(earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    if earlier.is_empty():
        return later.sort(get_version_row_key(later))
    upserts = later.join(earlier, later.columns, "anti", nulls_equal=True)
    deleted = earlier.join(later, get_version_row_key(later), "anti", nulls_equal=True)
    return pl.concat([upserts, deleted.with_columns(_gone=True)], how="diagonal") if len(deleted) else upserts
