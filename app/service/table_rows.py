"""Table rows in plain, packed or streamed form, with filtering, sorting, paging and chunking."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import numpy as np
import polars as pl

from hubscore.app.cache import estimate_frame_bytes
from hubscore.app.service.query import TableQuery
from hubscore.engine.categorical import factorize_column
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.packed import ID_SEPARATOR, unpack_forecasts
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.errors import InvalidInputError

CHUNK_ROWS = 2**15
_PER_ROW_COLUMNS = ("output_type_id", "value")


class ChunkSource(Protocol):
    """Rows that can be read sequentially."""

    @property
    def max_rows(self) -> int:
        """An upper bound on the row count."""

    @property
    def n_bytes(self) -> int:
        """The memory in use while the rows are read."""

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield all rows in at least one frame. Any frame may be empty."""


@dataclass(frozen=True)
class FrameRows:
    """The rows of `frame` that satisfy `predicates`. String columns may be stored as enums to save memory."""

    frame: pl.DataFrame
    predicates: list[pl.Expr] = field(default_factory=list)

    @property
    def max_rows(self) -> int:
        return len(self.frame)

    @property
    def n_bytes(self) -> int:
        return estimate_frame_bytes(self.frame)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameRows, (_DictionaryEncodedFrame(self.frame), self.predicates)

    def get_page(self, offset: int, limit: int) -> tuple[pl.DataFrame, int]:
        """Return one page of rows and the total row count."""
        if not self.predicates:
            return _cast_enums_to_strings(self.frame.slice(offset, limit)), len(self.frame)
        # Gather only the page, not every matching row.
        matches = self.frame.select(pl.arg_where(pl.all_horizontal(self.predicates))).to_series()
        return _cast_enums_to_strings(self.frame[matches.slice(offset, limit)]), len(matches)

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        for start in range(0, len(self.frame) or 1, CHUNK_ROWS):
            yield _cast_enums_to_strings(filter_rows(self.frame.slice(start, CHUNK_ROWS), self.predicates))


@dataclass(frozen=True)
class PackedRows:
    """Packed forecasts served in long form, which is too large to materialize in full."""

    forecasts: pl.DataFrame
    end_offsets: pl.Series  # cumulative long-form row count at the end of each forecast

    @classmethod
    def from_forecasts(cls, forecasts: pl.DataFrame) -> PackedRows:
        return cls(forecasts, forecasts["value"].list.len().cast(pl.Int64).cum_sum())

    @property
    def max_rows(self) -> int:
        return int(self.end_offsets[-1]) if len(self.end_offsets) else 0

    @property
    def n_bytes(self) -> int:
        return estimate_frame_bytes(self.forecasts)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedRows, (_DictionaryEncodedFrame(self.forecasts), self.end_offsets)

    def get_page(self, offset: int, limit: int) -> tuple[pl.DataFrame, int]:
        """Return one page of rows and the total row count."""
        first, last = (int(self.end_offsets.search_sorted(row, "right")) for row in (offset, offset + limit - 1))
        skipped = self.end_offsets[first - 1] if first else 0
        return unpack_forecasts(self.forecasts[first : last + 1]).slice(offset - skipped, limit), self.max_rows

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        return map(unpack_forecasts, self.iter_slices(CHUNK_ROWS))

    def iter_slices(self, row_count: int) -> Iterator[pl.DataFrame]:
        """Yield slices of the packed forecasts, each of about `row_count` long-form rows."""
        start = 0
        for size in (self.end_offsets // row_count).unique_counts().to_list() or [0]:
            yield self.forecasts.slice(start, size)
            start += size


@dataclass(frozen=True)
class StreamedRows:
    """Rows read lazily from the database. They can be iterated only once."""

    frames: Iterator[pl.DataFrame]
    max_rows: int
    n_bytes: int

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        return self.frames


TableRows = FrameRows | PackedRows


@dataclass(frozen=True)
class _DictionaryEncodedFrame:
    """Unpickles as `frame`, with each distinct string transferred and stored only once."""

    frame: pl.DataFrame

    def __reduce__(self) -> tuple[Any, ...]:
        factorized = {column.name: factorize_column(column) for column in self.frame if column.dtype == pl.String}
        codes = (pl.Series(name, codes, pl.UInt32) for name, (codes, _) in factorized.items())
        # Use lists: a short string series can retain the buffers of the entire column.
        labels = {name: list(labels) for name, (_, labels) in factorized.items()}
        return _decode_strings, (self.frame.with_columns(codes), labels)


def _decode_strings(frame: pl.DataFrame, labels: dict[str, list[str | None]]) -> pl.DataFrame:
    return frame.with_columns(pl.Series(name, texts, pl.String).gather(frame[name]) for name, texts in labels.items())


def _cast_enums_to_strings(frame: pl.DataFrame) -> pl.DataFrame:
    enums = [name for name, dtype in frame.schema.items() if dtype == pl.Enum]
    return frame.cast(dict.fromkeys(enums, pl.String)) if enums else frame


def sort_frame(frame: pl.DataFrame, sort: Sequence[str], roles: ColumnRoles) -> pl.DataFrame:
    """Sort stably by the keys in `sort`, where `-column` is descending. Nulls come last in both directions."""
    if not (keys := list(dict.fromkeys(sort))):
        return frame
    columns: dict[str, pl.Series] = {}
    for index, name in enumerate(key.removeprefix("-") for key in keys):
        if name not in frame.columns:
            raise InvalidInputError(f"sort: unknown column {name[:80]!r}; the columns are {', '.join(frame.columns)}")
        columns[str(index)] = _build_sort_key(frame[name], roles)
    descending = [key.startswith("-") for key in keys]
    order = pl.arg_sort_by(list(columns), descending=descending, nulls_last=True, maintain_order=True)
    return frame[pl.DataFrame(columns).select(order).to_series()]


def _build_sort_key(column: pl.Series, roles: ColumnRoles) -> pl.Series:
    """Build a key that orders rounds in the hub's order, numeric ids by value, and other strings lexicographically."""
    if column.dtype not in (pl.String, pl.Enum):
        return column
    labels = column.unique().drop_nulls().cast(pl.String).sort()
    if column.name == roles.round_column:
        labels = labels.gather(roles.get_round_indices(labels).arg_sort())
    elif column.name == "output_type_id":
        numbers = labels.cast(pl.Float64, strict=False)
        labels = labels.to_frame().sort(numbers, nulls_last=True, maintain_order=True).to_series()
    return column.cast(pl.String).cast(pl.Enum(labels)).to_physical()


def has_per_row_key(sort: Sequence[str]) -> bool:
    """Return whether sorting by `sort` requires the forecasts in long form."""
    return any(key.removeprefix("-") in _PER_ROW_COLUMNS for key in sort)


def split_predicates(forecasts: pl.DataFrame, query: TableQuery) -> tuple[list[pl.Expr], list[pl.Expr]]:
    """Return the query's predicates on packed forecasts, and those on long-form rows."""
    schema = unpack_forecasts(forecasts.clear()).schema
    row_query, forecast_query = query.split_parameters(_PER_ROW_COLUMNS.__contains__)
    return forecast_query.build_predicates(schema), row_query.build_predicates(schema)


def iter_forecast_chunks(batches: Iterable[pl.DataFrame], predicates: Sequence[pl.Expr]) -> Iterator[pl.DataFrame]:
    """Yield the long-form rows of packed `batches` that satisfy `predicates`."""
    chunks = chain.from_iterable(PackedRows.from_forecasts(batch).iter_chunks() for batch in batches)
    return (filter_rows(chunk, predicates) for chunk in chunks)


def build_forecast_rows(
    forecasts: pl.DataFrame, predicates: Sequence[pl.Expr], sort: Sequence[str], roles: ColumnRoles
) -> TableRows:
    """Filter and sort forecasts as long-form rows. They stay packed unless `sort` has a per-row column."""
    if predicates:
        batches = PackedRows.from_forecasts(forecasts).iter_slices(8 * CHUNK_ROWS)
        forecasts = pl.concat(_filter_packed_rows(batch, predicates) for batch in batches).rechunk()
    if not has_per_row_key(sort):
        return PackedRows.from_forecasts(sort_frame(forecasts, sort, roles))
    labels = {name: forecasts[name].unique() for name, dtype in forecasts.schema.items() if dtype == pl.String}
    labels["output_type_id"] = labels["output_type_id"].str.split(ID_SEPARATOR).explode().unique()
    enums = pl.Schema({name: pl.Enum(values.drop_nulls()) for name, values in labels.items()})
    rows = pl.concat(chunk.cast(enums) for chunk in PackedRows.from_forecasts(forecasts).iter_chunks()).rechunk()
    return FrameRows(sort_frame(rows, sort, roles))


def _filter_packed_rows(forecasts: pl.DataFrame, predicates: Sequence[pl.Expr]) -> pl.DataFrame:
    """Filter the long-form rows of `forecasts` and pack the result again."""
    forecast_index = np.repeat(np.arange(len(forecasts)), forecasts["value"].list.len().to_numpy())
    rows = unpack_forecasts(forecasts).with_columns(_forecast=forecast_index).filter(predicates)
    ids = pl.col("output_type_id").fill_null("").str.join(ID_SEPARATOR)
    packed = rows.group_by("_forecast", maintain_order=True).agg(ids, "value")
    return forecasts[packed["_forecast"]].with_columns(packed.select(_PER_ROW_COLUMNS))
