"""Serialization of frames as compressed Arrow IPC streams, which open in microseconds."""

from collections.abc import Iterable
from typing import Any

import polars as pl
import pyarrow as pa

_CODEC = "lz4"


def encode_table(table: Any) -> bytes:
    """Encode an Arrow table as the stream's length (8 bytes, little-endian), then the stream as an LZ4 frame."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    stream = sink.getvalue()
    return len(stream).to_bytes(8, "little") + bytes(pa.compress(stream, _CODEC, asbytes=True))


def decode_tables(blobs: Iterable[bytes]) -> pl.DataFrame:
    """Decode and concatenate `blobs`, filling missing columns with nulls."""
    tables = []
    for blob in blobs:
        stream = pa.decompress(memoryview(blob)[8:], int.from_bytes(blob[:8], "little"), _CODEC)
        tables.append(pa.ipc.open_stream(stream).read_all())
    return concat_tables(tables)


def concat_tables(tables: list[Any]) -> pl.DataFrame:
    if not tables:
        return pl.DataFrame()
    return pl.DataFrame(pa.concat_tables(tables, promote_options="default").combine_chunks())
