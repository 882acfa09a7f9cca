"""Table responses: JSON pages, or complete CSV or Parquet files, streamed in chunks within a memory limit."""

import hashlib
import io
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Literal
from uuid import uuid4

import mimeparse  # type: ignore[import-untyped]
import polars as pl
import pyarrow.parquet
from anyio import to_thread
from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from hubscore.app import VERSION
from hubscore.app.api.child_calls import fetch_cached
from hubscore.app.api.links import build_next_url
from hubscore.app.api.state import get_state
from hubscore.app.service.cached_calls import TableView
from hubscore.app.service.executor import DOWNLOAD_THREADS
from hubscore.app.service.query import TableQuery
from hubscore.app.service.table_rows import CHUNK_ROWS, ChunkSource, TableRows
from hubscore.engine.hub.spreadsheet_text import escape_formulas
from hubscore.schemas.errors import InvalidInputError, ServiceUnavailableError

TableFormat = Literal["json", "csv", "parquet"]
_PARQUET = "application/vnd.apache.parquet"
MEDIA_TYPES: dict[TableFormat, str] = {"json": "application/json", "csv": "text/csv", "parquet": _PARQUET}
_JSON_CHUNK_ROWS = 5000
_MAX_DOWNLOAD_BYTES, _MAX_DOWNLOAD_BYTES_PER_HUB = 1536 * 2**20, 768 * 2**20
_BUFFER_BYTES = 16 * 2**20  # one chunk as rows, as encoded bytes, and in the socket buffer
DEFAULT_PAGE_ROWS, MAX_PAGE_ROWS = 1000, 100_000
_MAX_UNSTREAMED_ROWS = 5000  # a response up to this size is sent whole and does not count as a download
# Among equally acceptable types, mimeparse selects the last.
_FORMATS_BY_MEDIA_TYPE: dict[str, TableFormat] = {
    "application/x-parquet": "parquet",
    **{v: k for k, v in reversed(MEDIA_TYPES.items())},
}
Offset = Annotated[int, Query(ge=0, lt=2**31, description="Rows to skip.")]


def encode_json(frame: pl.DataFrame, fields: dict[str, Any]) -> Iterator[bytes]:
    """Yield the chunks of a JSON object with `frame` under `rows`, followed by `fields`."""
    yield b'{"rows":['
    for index, chunk in enumerate(frame.iter_slices(_JSON_CHUNK_ROWS)):
        if any(column.is_infinite().any() for column in chunk if column.dtype.is_float()):
            rows = to_json(chunk.to_dicts(), inf_nan_mode="strings")  # polars would write null, which means missing
        else:
            chunk.write_json(buffer := io.BytesIO())
            rows = buffer.getvalue()
        yield b"," * bool(index) + rows[1:-1]
    yield b"]," + to_json(fields)[1:]


def encode_csv(chunks: Iterator[pl.DataFrame]) -> Iterator[bytes]:
    for index, chunk in enumerate(chunks):
        escape_formulas(chunk).write_csv(buffer := io.BytesIO(), include_header=index == 0)
        yield buffer.getvalue()


def encode_parquet(chunks: Iterator[pl.DataFrame]) -> Iterator[bytes]:
    first = next(chunks)
    buffer, schema = io.BytesIO(), first.clear().to_arrow().schema
    dictionary_columns = [column.name for column in schema if not pyarrow.types.is_floating(column.type)]
    row_group = first.clear()  # filtered chunks can be too small for a row group each
    with pyarrow.parquet.ParquetWriter(buffer, schema, use_dictionary=dictionary_columns) as writer:
        for chunk in chain([first], chunks):
            row_group = row_group.vstack(chunk)
            if len(row_group) >= CHUNK_ROWS:
                writer.write_table(row_group.to_arrow())
                row_group = row_group.clear()
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
        writer.write_table(row_group.to_arrow())
    yield buffer.getvalue()


@dataclass(frozen=True)
class MemoryReservation:
    """The memory that a download's rows occupy. Downloads with the same `key` share their rows."""

    hub_id: int
    key: Hashable
    n_bytes: int


_reservations: list[MemoryReservation] = []  # of this process's active downloads


@contextmanager
def _reserve_memory(reservation: MemoryReservation) -> Iterator[None]:
    """Limit the total memory of concurrent downloads, per hub and per process."""
    same_hub = [other for other in _reservations if other.hub_id == reservation.hub_id]
    hub_bytes, total_bytes = (_sum_reserved_bytes(active, reservation) for active in (same_hub, _reservations))
    if hub_bytes >= _MAX_DOWNLOAD_BYTES_PER_HUB or total_bytes >= _MAX_DOWNLOAD_BYTES:
        raise ServiceUnavailableError("too many large downloads are in progress: try again shortly")
    _reservations.append(reservation)
    try:
        yield
    finally:
        _reservations.remove(reservation)


def _sum_reserved_bytes(active: list[MemoryReservation], new: MemoryReservation) -> int:
    """Return the memory of the `active` reservations, excluding the rows that they share with `new`."""
    return _BUFFER_BYTES * len(active) + sum({r.key: r.n_bytes for r in active if r.key != new.key}.values())


class DownloadResponse(StreamingResponse):
    """Encodes each chunk after the previous one is sent. An error in the first chunk still gets an error response."""

    def __init__(
        self, chunks: Iterator[bytes], reservation: MemoryReservation, headers: dict[str, str], media_type: str
    ) -> None:
        self._chunks, self._reservation = chunks, reservation
        self._next_chunk: bytes | None = None
        super().__init__(self._stream_chunks(), headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _reserve_memory(self._reservation):
            try:
                await self._load_next_chunk()
                await super().__call__(scope, receive, send)
            finally:
                self._chunks, self._next_chunk = iter(()), None  # free the rows without waiting for the cycle collector

    async def _load_next_chunk(self) -> None:
        self._next_chunk = await to_thread.run_sync(lambda: next(self._chunks, None), limiter=DOWNLOAD_THREADS)

    async def _stream_chunks(self) -> AsyncIterator[bytes]:
        while self._next_chunk is not None:
            yield self._next_chunk
            await self._load_next_chunk()


@dataclass(frozen=True)
class TableRequest:
    """The parsed query parameters of a table route."""

    request: Request
    format: TableFormat
    offset: int
    limit: int
    sort: tuple[str, ...]
    query: TableQuery  # all other parameters


def negotiate_format(header: str) -> TableFormat:
    """Return the format that the Accept `header` ranks highest (the first listed in a tie), or JSON by default."""
    with suppress(mimeparse.MimeTypeParseException):
        ranges = [mimeparse.parse_media_range(entry) for entry in header.lower().split(",") if entry.strip()]
        listed = [f"{main_type}/{subtype}" for main_type, subtype, _ in ranges]
        offered = sorted(
            _FORMATS_BY_MEDIA_TYPE, key=lambda media: -listed.index(media) if media in listed else -len(listed)
        )
        return _FORMATS_BY_MEDIA_TYPE.get(mimeparse.best_match(offered, header.lower()), "json")
    return "json"


async def _parse_table_request(
    request: Request,
    format: Annotated[TableFormat | None, Query(description="Defaults to the Accept header, then json.")] = None,
    offset: Offset = 0,
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE_ROWS, description=f"Default {DEFAULT_PAGE_ROWS}.")] = None,
    sort: Annotated[
        tuple[str, ...], Query(max_length=10, description="A column, or -column for descending. Repeatable.")
    ] = (),
) -> TableRequest:
    format = format or negotiate_format(request.headers.get("accept", ""))
    if format != "json" and (offset or limit):
        raise InvalidInputError(f"limit and offset page JSON; {format} is always whole")
    parameters = TableQuery.from_items(request.query_params.multi_items())
    query = parameters.drop_parameters("format", "offset", "limit", "sort")
    return TableRequest(request, format, offset, limit or DEFAULT_PAGE_ROWS, sort, query)


TableParameters = Annotated[TableRequest, Depends(_parse_table_request)]


def check_etag(request: Request, identity: object, metadata: dict[str, Any]) -> tuple[dict[str, str], bool]:
    """Return the ETag and `metadata` headers of an immutable response, and whether If-None-Match matches the ETag."""
    content = identity if isinstance(identity, bytes) else repr(identity).encode()
    digest = hashlib.sha256(repr((VERSION, str(request.base_url), metadata)).encode() + content).hexdigest()
    tag = f'"{digest[:32]}"'
    headers = {f"X-Hubscore-{name.replace('_', '-')}": str(value).lower() for name, value in metadata.items()}
    # A weak ETag, since gzip changes the bytes.
    return {**headers, "ETag": f"W/{tag}", "Vary": "Accept"}, tag in request.headers.get("if-none-match", "")


def evaluate_preconditions(
    request: Request, identity: object, metadata: dict[str, Any], **extra_headers: str
) -> dict[str, str]:
    """Return the ETag and `metadata` headers, or end the request with a 304 if If-None-Match matches the ETag."""
    headers, not_modified = check_etag(request, identity, metadata)
    if not_modified:
        raise HTTPException(304, headers=headers | extra_headers)
    return headers


async def build_table_response(table: TableRequest, view: TableView, path: str, metadata: dict[str, Any]) -> Response:
    """Serve `view`. `path` plus the query must always identify the same rows. `metadata` goes in JSON and headers."""
    parameters = (table.format, table.offset, table.limit, table.sort, table.query)
    version = view.call.data_version if view.call.is_cacheable else uuid4()
    headers = evaluate_preconditions(table.request, (version, path, parameters), metadata)
    media_type, key = MEDIA_TYPES[table.format], view.call.key
    source: ChunkSource
    if table.format == "json":
        source = rows = view.apply_filters(await fetch_cached(table.request, view.call))
        chunks, max_rows = _encode_json_page(table, rows, path, metadata), min(table.limit, rows.max_rows)
    else:
        if view.stream and get_state(table.request.app).service.cache.get_value(key) is None:
            source, key = await to_thread.run_sync(view.stream), object()
        else:
            source = view.apply_filters(await fetch_cached(table.request, view.call))
        chunks = (encode_csv if table.format == "csv" else encode_parquet)(source.iter_chunks())
        max_rows, file_stem = source.max_rows, "-".join(path.split("/")[4:])
        headers["Content-Disposition"] = f'attachment; filename="{file_stem}.{table.format}"'
    if max_rows <= _MAX_UNSTREAMED_ROWS:
        return Response(await to_thread.run_sync(b"".join, chunks), 200, headers, media_type)
    return DownloadResponse(chunks, MemoryReservation(view.call.hub_id, key, source.n_bytes), headers, media_type)


def _encode_json_page(table: TableRequest, rows: TableRows, path: str, metadata: dict[str, Any]) -> Iterator[bytes]:
    frame, total = rows.get_page(table.offset, table.limit)
    items = [*table.query.items, *(("sort", key) for key in table.sort)]
    next_url = build_next_url(table.request, path, items, table.offset + table.limit, table.limit, total)
    yield from encode_json(frame, {"total": total, "next": next_url, **metadata})
