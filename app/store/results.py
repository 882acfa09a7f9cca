"""A job's result tables. A table is a sequence of segments, one per part.

Columns vary between hubs, and Postgres's cost is mostly per row. So one stored row contains an entire task: its
items (the table's last key, such as the models), an array of each item's floating-point values, and all other
columns as JSON. The `dashboard` views unnest them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from uuid import UUID

import numpy as np
import polars as pl
import sqlalchemy as sa

from hubscore.app.store import binary_copy
from hubscore.app.store.db import Database, Row, connect_to, get_driver_connection
from hubscore.app.store.schema import result_rows, result_tables
from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import factorize_column
from hubscore.engine.jobs.kind import StoredTableSpec
from hubscore.schemas.errors import NotFoundError

# Task column -> the values to keep, as text. Postgres applies it. A column that the table lacks is ignored.
type RowFilter = Mapping[str, Sequence[str]]

COLUMN_DTYPES = {"text": pl.String, "integer": pl.Int64, "date": pl.Date, "number": pl.Float64, "boolean": pl.Boolean}
_ITEMS_PER_WRITE = 2**14
_ITEMS_PER_READ, _ROWS_PER_READ = 2**17, 2048
_T = result_tables.c
_LAST_POSITION = sa.select(sa.func.max(result_rows.c.position)).where(result_rows.c.table_id == _T.id).scalar_subquery()
# Aggregate the rows into four values on the server, which is cheaper than transferring each row.
_SELECT_ROWS = f"""
    SELECT string_agg(int4send(position) || int4send(cardinality(items)), ''),
           textsend(string_agg(fields::text || chr(10), '')),
           string_agg({binary_copy.build_elements_sql("items", 1)}, ''),
           string_agg({binary_copy.build_elements_sql("numbers", 2)}, '')
    FROM result_rows WHERE table_id = %s AND position >= %s AND position < %s
"""
_SELECT_FIELDS = "SELECT textsend(string_agg(fields::text || chr(10), '')) FROM result_rows WHERE table_id = %s"
_ADD_ABSENT = sa.text("""
    UPDATE result_tables SET (item_names, absent_items, n_rows) = (
        SELECT item_names || names, ARRAY(SELECT cardinality(item_names) + generate_series(1, cardinality(names))),
               n_rows / cardinality(item_names) * (cardinality(item_names) + cardinality(names))
        FROM (SELECT ARRAY(SELECT unnest(CAST(:items AS text[])) EXCEPT SELECT unnest(item_names))) AS absent (names)
    ), shared_names = CAST(:shared AS text[])
    WHERE job_id = :job AND name = :table AND n_rows > 0
""")


def _insert_segment(
    connection: sa.Connection, job_id: UUID, name: str, part: int, frame: pl.DataFrame, labels: Sequence[str], key: str
) -> Iterator[bytes]:
    """Insert a segment, and return its encoded rows for COPY.

    `labels` are the columns that identify a row, and `key` is the one that varies fastest.
    """
    types = {column: get_type_name(dtype) for column, dtype in frame.schema.items()}
    item = key if types.get(key) == "text" else None
    numbers = [column for column, column_type in types.items() if column_type == "number" and column not in labels]
    others = [column for column in types if column != item and column not in numbers]
    codes, names = factorize_column(frame[item].cast(pl.String) if item else pl.repeat("", len(frame), eager=True))
    layout = {"column_types": types, "item_column": item, "item_names": names.to_list(), "number_names": numbers}
    segment = {"job_id": job_id, "name": name, "part": part, "n_rows": len(frame), **layout}
    segment_id = connection.execute(result_tables.insert().returning(_T.id), segment).scalar_one()
    return _encode_rows(segment_id, frame, others, numbers, codes + 1)


def get_type_name(dtype: pl.DataType) -> str:
    widened = pl.Int64 if dtype.is_integer() else pl.Float64 if dtype.is_float() else dtype
    return next((name for name, candidate in COLUMN_DTYPES.items() if widened == candidate), "text")


def _encode_rows(
    segment_id: int, frame: pl.DataFrame, others: list[str], numbers: list[str], items: Ints
) -> Iterator[bytes]:
    """Encode one stored row per run of consecutive rows with equal values in the columns `others`."""
    if frame.is_empty():
        return
    starts, fields = np.zeros(1, np.int64), pl.Series(["{}"])
    if others:
        structs = frame[others].to_struct()
        starts = np.append(starts, np.flatnonzero(structs[1:].ne_missing(structs[:-1]).to_numpy()) + 1)
        fields = structs.gather(starts).struct.json_encode()
    values = frame[numbers].to_numpy().astype(np.float64, copy=False) if numbers else np.empty((len(frame), 0))
    edges = np.append(starts, len(frame))
    for rows in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // _ITEMS_PER_WRITE)) + 1):
        bounds = edges[rows[0] : rows[-1] + 2]
        span = slice(bounds[0], bounds[-1])
        columns = (
            binary_copy.encode_integers(np.full(len(rows), segment_id)),
            binary_copy.encode_integers(rows),
            binary_copy.encode_jsonb(fields.slice(int(rows[0]), len(rows))),
            binary_copy.encode_arrays(items[span], bounds - bounds[0]),
            binary_copy.encode_arrays(values[span], bounds - bounds[0]),
        )
        yield binary_copy.encode_tuples(columns)


@dataclass(frozen=True)
class Segment:
    """The rows that one part produced for one result table."""

    id: int
    column_types: dict[str, str]
    item_column: str | None
    item_names: list[str | None]
    number_names: list[str]
    absent_items: list[int]
    shared_names: list[str]
    n_stored: int

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema({column: COLUMN_DTYPES[name] for column, name in self.column_types.items()})

    def get_read_ranges(self) -> list[range]:
        """Split the stored rows into ranges that each expand to a frame of bounded size."""
        step = int(np.clip(_ITEMS_PER_READ // max(1, len(self.item_names)), 1, _ROWS_PER_READ))
        return [range(first, first + step) for first in range(0, self.n_stored, step)]

    def read_rows(self, connection: sa.Connection, rows: range, where: RowFilter) -> pl.DataFrame:
        conditions = [(name, list(values)) for name, values in where.items() if name in self.column_types]
        query = _SELECT_ROWS + " AND fields ->> %s = ANY(%s)" * len(conditions)
        ((sizes, fields, items, values),) = get_driver_connection(connection).execute(
            query, (self.id, rows.start, rows.stop, *chain.from_iterable(conditions)), binary=True
        )
        if sizes is None:
            if connection.scalar(sa.select(_T.id).where(_T.id == self.id)):
                return pl.DataFrame(schema=self.schema)
            raise NotFoundError("the job has been deleted")
        position, count = np.frombuffer(sizes, ">i4").reshape(-1, 2).T
        row_index: Ints = np.repeat(np.arange(len(count)), count)
        item = binary_copy.decode_elements(items, binary_copy.INTEGER) - 1
        matrix = binary_copy.decode_elements(values, binary_copy.DOUBLE).reshape(len(row_index), len(self.number_names))
        if self.absent_items:
            row_index, item, matrix = self._fill_absent_items(row_index, item, matrix)
        columns = [
            *(column.gather(row_index) for column in self._parse_fields(fields)),
            pl.Series(self.item_column, self.item_names, pl.String).gather(item),
            *(pl.Series(name, matrix[:, i].copy(), nan_to_null=True) for i, name in enumerate(self.number_names)),
        ]
        frame = pl.DataFrame([column for name in self.column_types for column in columns if column.name == name])
        return frame if (np.diff(position) > 0).all() else frame[np.argsort(position[row_index], kind="stable")]

    def read_labels(self, connection: sa.Connection) -> pl.DataFrame:
        ((fields,),) = get_driver_connection(connection).execute(_SELECT_FIELDS, (self.id,), binary=True)
        if fields is None:
            raise NotFoundError("the job has been deleted")
        return self._parse_fields(fields)

    def _parse_fields(self, lines: bytes) -> pl.DataFrame:
        schema = {n: dtype for n, dtype in self.schema.items() if n != self.item_column and n not in self.number_names}
        if floats := [name for name, dtype in schema.items() if dtype == pl.Float64]:
            # Postgres serializes 1e30 as an integer literal, which polars cannot parse.
            rows = map(json.loads, lines.splitlines())
            normalized = (row | {name: row[name] and float(row[name]) for name in floats} for row in rows)
            lines = "\n".join(map(json.dumps, normalized)).encode()
        return pl.read_ndjson(lines, schema=schema) if schema else pl.DataFrame()

    def _fill_absent_items(self, row_index: Ints, item: Ints, matrix: Floats) -> tuple[Ints, Ints, Floats]:
        """Expand each stored row to every item, in name order."""
        by_name = pl.Series(self.item_names, dtype=pl.String).arg_sort().to_numpy().astype(np.int64)
        n_rows, n_items = int(row_index[-1]) + 1, len(by_name)
        full = np.full((n_rows, n_items, matrix.shape[1]), np.nan)
        for shared in map(self.number_names.index, self.shared_names):
            full[:, :, shared] = matrix[np.searchsorted(row_index, np.arange(n_rows)), shared, None]
        full[row_index, np.argsort(by_name)[item]] = matrix
        return np.arange(n_rows).repeat(n_items), np.tile(by_name, n_rows), full.reshape(n_rows * n_items, -1)


@dataclass(frozen=True)
class StoredTable:
    schema: pl.Schema
    n_rows: int


def save_tables(
    connection: sa.Connection,
    job_id: UUID,
    part: int,
    frames: Mapping[str, pl.DataFrame],
    tables: Mapping[str, StoredTableSpec],
    task_columns: Sequence[str],
) -> None:
    """Store one part's `frames`. `tables` contains their definitions."""
    rows = []
    for name, frame in frames.items():
        labels = tables[name].get_label_columns(frame.schema, {"task_columns": task_columns})
        rows.append(_insert_segment(connection, job_id, name, part, frame, labels, tables[name].keys[-1]))
    with get_driver_connection(connection).cursor().copy("COPY result_rows FROM STDIN (FORMAT binary)") as stream:
        for chunk in chain([binary_copy.HEADER], *rows, [binary_copy.TRAILER]):
            stream.write(chunk)  # Postgres ingests each chunk while the next is encoded


def add_absent_items(
    connection: sa.Connection, job_id: UUID, name: str, items: Sequence[str], shared: Sequence[str]
) -> None:
    """Give each task a row for every one of `items`, not only those of its part, without changing stored rows."""
    connection.execute(_ADD_ABSENT, {"job": job_id, "table": name, "items": list(items), "shared": list(shared)})


def delete_tables(connection: sa.Connection, job_id: UUID, names: Sequence[str]) -> None:
    if names:
        connection.execute(result_tables.delete().where(_T.job_id == job_id, _T.name.in_(names)))


def count_rows(connection: sa.Connection, job_id: UUID, name: str) -> int:
    return connection.scalar(sa.select(sa.func.sum(_T.n_rows)).where(_T.job_id == job_id, _T.name == name)) or 0


def describe_table(db: Database, job_id: UUID, name: str) -> StoredTable:
    schema = _get_schema(_list_segments(db, job_id, name))
    with db.connect() as connection:
        return StoredTable(schema, count_rows(connection, job_id, name))


def iter_chunks(
    db: Database, job_id: UUID, name: str, reverse: bool = False, where: RowFilter = frozendict()
) -> Iterator[pl.DataFrame]:
    """Yield a table in order, about 100,000 rows at a time, releasing the connection between chunks.

    An empty table yields one empty frame.
    """
    segments = _list_segments(db, job_id, name)
    if not (ranges := _list_read_ranges(segments)):
        yield pl.DataFrame(schema=_get_schema(segments))
    for read_range in reversed(ranges) if reverse else ranges:
        yield _read_range(db, *read_range, where)


def load_table(
    db: Database | sa.Connection, job_id: UUID, name: str, where: RowFilter = frozendict(), is_padded: bool = True
) -> pl.DataFrame:
    """Load a table. From a pool it uses two connections: Postgres is the bottleneck, at one core for each.

    Without `is_padded`, a task has rows only for the items of its own part.
    """
    segments = _list_segments(db, job_id, name)
    segments = segments if is_padded else [replace(segment, absent_items=[]) for segment in segments]
    with ThreadPoolExecutor(2 if isinstance(db, Database) else 1) as pool:
        frames = pool.map(lambda item: _read_range(db, item[0], item[1], where), _list_read_ranges(segments))
        return pl.concat([pl.DataFrame(schema=_get_schema(segments)), *frames]).rechunk()


def load_labels(db: Database | sa.Connection, job_id: UUID, name: str) -> pl.DataFrame:
    """Load a table's tasks in any order, without their items and numbers. That is many times faster than the table."""
    segments = _list_segments(db, job_id, name)
    with connect_to(db) as connection:
        frames = [segment.read_labels(connection) for segment in segments if segment.n_stored]
    return pl.concat(frames) if frames else pl.DataFrame(schema=_get_schema(segments))


def _list_segments(db: Database | sa.Connection, job_id: UUID, name: str) -> list[Segment]:
    columns = _T["id", "column_types", "item_column", "item_names", "number_names", "absent_items", "shared_names"]
    query = sa.select(*columns, sa.func.coalesce(_LAST_POSITION + 1, 0)).where(_T.job_id == job_id, _T.name == name)
    with connect_to(db) as connection:
        rows: Sequence[Row] = connection.execute(query.order_by(_T.part)).all()
        if segments := [Segment(*row) for row in rows]:
            return segments
    raise NotFoundError(f"the job has no table {name}: it was deleted, or the job predates that table")


def _get_schema(segments: list[Segment]) -> pl.Schema:
    return max(segments, key=lambda segment: segment.n_stored).schema


def _list_read_ranges(segments: list[Segment]) -> list[tuple[Segment, range]]:
    return [(segment, rows) for segment in segments for rows in segment.get_read_ranges()]


def _read_range(db: Database | sa.Connection, segment: Segment, rows: range, where: RowFilter) -> pl.DataFrame:
    with connect_to(db) as connection:
        return segment.read_rows(connection, rows, where)
