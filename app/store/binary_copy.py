"""Vectorized encoding and decoding of Postgres's binary COPY format; the driver converts one value at a time.

A field is its length followed by its bytes. An array is a header followed by each element as a field. An
`EncodedColumn` is a list of Arrow binary arrays whose row-wise concatenation gives each row's field.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hubscore.engine.arrays import Ints

HEADER, TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
INTEGER = np.dtype([("length", ">i4"), ("value", ">i4")])
DOUBLE = np.dtype([("length", ">i4"), ("value", ">f8")])
_OIDS = {INTEGER: 23, DOUBLE: 701}

EncodedColumn = list[Any]


def _build_binary_array(data: NDArray[Any], offsets: Ints) -> Any:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data.tobytes())]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _pack_int32(*words: Ints | int) -> Any:
    """Pack `words` as big-endian 32-bit integers, one binary value per row."""
    table = np.empty((np.broadcast(*words).size, len(words)), ">i4")
    for index, word in enumerate(words):
        table[:, index] = word
    return _build_binary_array(table, np.arange(len(table) + 1) * 4 * len(words))


def _build_scalar(data: bytes) -> Any:
    return pa.scalar(data, pa.large_binary())


def encode_integers(values: Ints) -> EncodedColumn:
    return [_pack_int32(4, values)]


def encode_jsonb(texts: pl.Series) -> EncodedColumn:
    data = texts.cast(pl.Binary).to_arrow()
    return [_pack_int32(pc.binary_length(data).to_numpy() + 1), _build_scalar(b"\x01"), data]


def encode_arrays(values: NDArray[Any], edges: Ints) -> EncodedColumn:
    """Encode row i as the integer[] or float8[][] `values[edges[i] : edges[i + 1]]`."""
    layout = DOUBLE if values.dtype.kind == "f" else INTEGER
    fields = np.empty(values.shape, layout)
    fields["length"], fields["value"] = layout["value"].itemsize, values
    offsets = edges * fields[:1].nbytes
    bounds = [word for size in (np.diff(edges), *values.shape[1:]) for word in (size, 1)]
    length = _get_header_size(values.ndim) + np.diff(offsets)
    return [_pack_int32(length, values.ndim, 0, _OIDS[layout], *bounds), _build_binary_array(fields, offsets)]


def encode_tuples(columns: Sequence[EncodedColumn]) -> bytes:
    field_count = _build_scalar(len(columns).to_bytes(2, "big"))
    rows = pc.binary_join_element_wise(field_count, *chain.from_iterable(columns), _build_scalar(b""))
    return bytes(rows.buffers()[2][: rows.total_values_length].to_pybytes())


def _get_header_size(dimensions: int) -> int:
    """Return an array header's size: dimension count, flags, element type, then length and lower bound per axis."""
    return 12 + 8 * dimensions


def build_elements_sql(column: str, dimensions: int) -> str:
    """Build SQL for an array's elements without its header, for `decode_elements`."""
    return f"substring(array_send({column}) FROM {_get_header_size(dimensions) + 1})"


def decode_elements(data: bytes, layout: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(data, layout)["value"].astype(layout["value"].newbyteorder("="))
