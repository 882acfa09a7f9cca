"""Readers that parse Parquet, Arrow, CSV and JSON into Arrow tables, within row and column limits.

Parquet and Arrow row counts are checked before decompression, and pyarrow raises on corrupt files.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, repeat
from mmap import mmap
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
from pydantic_core import from_json

from hubscore.engine.arrays import Ints
from hubscore.schemas.errors import MAX_ISSUES, InvalidInputError, PayloadTooLargeError, ValidationIssue

FileContent = bytes | mmap  # large files are memory-mapped to avoid a copy
SizeCheck = Callable[[int, int], None]  # rows, columns

MAX_COLUMNS = 64
_MAX_SINGLE_READ_ROWS = 2**23
_HEADER_BYTES = 2**16
_CHUNK_BYTES = 2**16  # fits in the CPU cache
_JSON_CHUNK_BYTES = 2**19  # bounds memory: rows are many times larger as Python objects
_ROW_BOUNDARY_PATTERN = re.compile(rb"\}\s*,\s*\{")
_HEADER_NAME_PATTERN = re.compile(r"(?i)\s*(output.type|((oracle.)?value|observation|location|model.?id|round)\s*$)")
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", (b"ARROW1", b"\xff\xff\xff\xff")
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, csv.Error)


class EmptyFileError(InvalidInputError):
    """A file without rows, which a push skips rather than refuses."""


def check_table_size(max_rows: int, prior_rows: int, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InvalidInputError(f"{column_count} columns, over the limit of {MAX_COLUMNS}")
    if prior_rows + row_count > max_rows:
        raise PayloadTooLargeError(f"the upload expands past the limit of {max_rows:,} rows: send it in parts")


def _check_flat_schema(schema: Any) -> None:
    for name, dtype in zip(schema.names, schema.types, strict=True):
        if pa.types.is_nested(dtype):
            raise InvalidInputError(f"column {name!r} contains lists or records; expected one value per row")


def _count_parquet_rows(file: Any) -> int:
    return sum(abs(file.metadata.row_group(i).num_rows) for i in range(file.num_row_groups))


def _count_arrow_rows(data: FileContent) -> int:
    if data[:6] == b"ARROW1":
        return int(pa.dataset.IpcFileFormat().make_fragment(pa.py_buffer(data)).count_rows())
    # With an empty schema, reading a batch yields its length without decompression.
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(data))
    batches = (message for message in messages if message.type == "record batch")
    return sum(pa.ipc.read_record_batch(batch, pa.schema([])).num_rows for batch in batches)


def read_parquet(data: FileContent, check: SizeCheck) -> Any:
    file = pa.parquet.ParquetFile(pa.BufferReader(data))
    check(_count_parquet_rows(file), file.metadata.num_columns)
    _check_flat_schema(file.schema_arrow)
    # Dictionary reads avoid expanding repeated text, but pyarrow does not support them for delta encodings.
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
    delta_columns = {chunk.path_in_schema for chunk in chunks if any(e.startswith("DELTA") for e in chunk.encodings)}
    dictionary_columns = [name for name in file.schema_arrow.names if name not in delta_columns]
    file = pa.parquet.ParquetFile(pa.BufferReader(data), read_dictionary=dictionary_columns)
    if _count_parquet_rows(file) <= _MAX_SINGLE_READ_ROWS:
        return _validate_arrow_data(file.read())
    # Read column by column, so that each reuses the decoding memory of the previous one.
    columns = [_compact_column(_validate_arrow_data(file.reader.read_column(i))) for i in range(len(file.schema_arrow))]
    return pa.table(columns, file.schema_arrow.names)


def _validate_arrow_data(data: Any) -> Any:
    data.validate(full=True)
    return data


def _compact_column(column: Any) -> Any:
    """Dictionary-encode a low-cardinality column with 1- or 2-byte indices; return other columns unchanged."""
    if pa.types.is_floating(column.type) or column.null_count == len(column):
        return column
    encoded = pa.compute.dictionary_encode(column).unify_dictionaries()
    labels = encoded.chunk(0).dictionary
    if len(labels) >= 2**15:
        return column
    index_type = pa.int8() if len(labels) < 2**7 else pa.int16()
    indices = pa.concat_arrays([chunk.indices.cast(index_type) for chunk in encoded.chunks])
    return pa.chunked_array([pa.DictionaryArray.from_arrays(indices, labels)])


def read_arrow(data: FileContent, check: SizeCheck) -> Any:
    reader = (pa.ipc.open_file if data[:6] == b"ARROW1" else pa.ipc.open_stream)(pa.py_buffer(data))
    check(_count_arrow_rows(data), len(reader.schema))
    _check_flat_schema(reader.schema)
    return _validate_arrow_data(reader.read_all())


_HEADER_LINES, _BLOCK_BYTES = 30, 2**22
_HEADER_WORD_PATTERN = re.compile("output|value|observation|location|model|round")


@lru_cache(maxsize=64)  # a hub's thousands of files share a few headers
def _choose_header(lines: tuple[tuple[int, str], ...]) -> tuple[int, str, list[str]]:
    splits = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in lines
        for separator in ",;\t|"
    ]
    return max(splits, key=lambda split: (sum(bool(_HEADER_NAME_PATTERN.match(n)) for n in split[2]), len(split[2])))


def _detect_csv_header(data: FileContent) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and column names. Title lines may precede it."""
    head = b"\n".join(data[:_HEADER_BYTES].removeprefix(codecs.BOM_UTF8).split(b"\n", _HEADER_LINES)[:_HEADER_LINES])
    lines = [line.decode(errors="ignore") for line in head.splitlines()[:_HEADER_LINES]]
    if not any(line.strip() for line in lines):
        raise EmptyFileError("the file is empty")
    if lines[0].startswith("version https://git-lfs.github.com/"):
        raise InvalidInputError("the file is a Git LFS pointer: fetch its content with `git lfs pull`")
    candidates = [(number, line) for number, line in enumerate(lines, 1) if _HEADER_WORD_PATTERN.search(line.lower())]
    best = _choose_header(tuple(candidates or enumerate(lines, 1)))
    if len(best[2]) > MAX_COLUMNS and not any(map(_HEADER_NAME_PATTERN.match, best[2])):
        raise InvalidInputError("the file is not Parquet, Arrow or JSON, and has no CSV header with a value column")
    if len(lines) == 1 and len(best[2]) > 20:
        raise InvalidInputError("the file is one long line: curl -d drops line breaks, so send it with --data-binary")
    return best


def _count_lines(data: FileContent) -> int:
    """Count lines; raise `UnicodeError` if the text is not UTF-8."""
    decoder, counts = codecs.getincrementaldecoder("utf-8")(), {b"\n": 0, b"\r": 0}
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        if not chunk.isascii() or decoder.getstate()[0]:
            decoder.decode(chunk, start + _CHUNK_BYTES >= len(data))
        for terminator in filter(chunk.__contains__, counts):
            counts[terminator] += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(terminator)))
    return max(counts.values())


def read_csv(data: FileContent, check: SizeCheck) -> tuple[Any, Ints]:
    """Return the table and each row's line number."""
    line_count = _count_lines(data)
    header, separator, names = _detect_csv_header(data)
    check(line_count - header, len(names))
    skipped: list[int] = []
    ragged: list[ValidationIssue] = []

    def handle_ragged_row(row: Any) -> str:
        skipped.append(row.number)
        if row.text.strip(f' \t"{separator}'):
            detail = f"{row.actual_columns} fields where the header has {len(names)}: {row.text[:120]!r}"
            ragged.append(ValidationIssue(detail=detail, line=row.number))
        return "skip" if len(ragged) < MAX_ISSUES else "error"

    types = {str(i): pa.string() if "value" in name.lower() else _DICTIONARY_TYPE for i, name in enumerate(names)}

    def parse(handler: Callable[[Any], str] | None) -> Any:
        threads = not handler and len(data) > _BLOCK_BYTES
        return pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(
                skip_rows=header, column_names=list(types), use_threads=threads, block_size=_BLOCK_BYTES
            ),
            pa.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, invalid_row_handler=handler),
            pa.csv.ConvertOptions(column_types=types, check_utf8=False),
        )

    try:
        table = parse(None)
    except pa.ArrowInvalid:
        # pyarrow reports the line numbers of invalid rows only when single-threaded.
        try:
            table = parse(handle_ragged_row)
        finally:
            if ragged:
                raise InvalidInputError.from_issues(ragged) from None
    lines = np.arange(header + 1, header + 1 + len(table) + len(skipped), dtype=np.int32)
    return table.rename_columns(names), np.delete(lines, np.array(skipped, int) - header - 1) if skipped else lines


def read_json(data: FileContent, check: SizeCheck) -> Any:
    """Read a JSON list of rows or an API table page."""
    batches: list[tuple[int, dict[str, Any]]] = []  # row count, arrays by column
    names, total = dict[str, None](), 0
    for rows in filter(None, _iter_json_batches(data)):
        if set(map(type, rows)) != {dict}:
            raise InvalidInputError("each JSON row must be an object")
        if not set(chain.from_iterable(rows)) <= names.keys():
            names.update(dict.fromkeys(chain.from_iterable(rows)))
        check(total := total + len(rows), len(names))
        batches.append((len(rows), {n: _build_json_array(list(map(dict.get, rows, repeat(n)))) for n in names}))
    if not batches:
        raise InvalidInputError('the JSON has no rows: send a list of them, or {"rows": [...]}')
    return pa.table({n: _concat_chunks([arrays.get(n, pa.nulls(size)) for size, arrays in batches]) for n in names})


def _iter_json_batches(data: FileContent) -> Iterator[list[Any]]:
    """Yield the rows in batches of a few thousand.

    The text is split at an apparent row boundary, and each chunk is closed to form a document. A split inside a
    string or a nested value leaves the chunk incomplete, so it is retried at twice the length. JSON libraries
    parse a whole document before a limit can apply, and their table readers need several times its size in memory.
    """
    start = len(codecs.BOM_UTF8) if data[:8].startswith(codecs.BOM_UTF8) else 0
    wrapped = bool(re.compile(rb"\s*\{").match(data, start))
    opening, closing = (b'{"rows":[', b"]}") if wrapped else (b"[", b"]")
    prefix, length, row_count = b"", _JSON_CHUNK_BYTES, 0
    while True:
        boundary = _ROW_BOUNDARY_PATTERN.search(data, start + length)
        chunk = data[start : boundary.start() + 1] + closing if boundary else data[start:]
        try:
            document = from_json(prefix + chunk, allow_inf_nan=False)
        except ValueError as error:
            if not boundary or not _is_truncated_json(prefix + chunk[: -len(closing)]):
                origin = f", counted from row {row_count + 1}" if row_count else ""
                raise InvalidInputError(f"the JSON cannot be read: {error}{origin}") from None
            length *= 2
            continue
        if wrapped and boundary and list(document)[-1] != "rows":  # the boundary is inside another list
            length *= 2
            continue
        if wrapped and isinstance(document.get("next"), str):
            raise InvalidInputError("the body is one page of a longer table: download it as CSV or Parquet")
        rows = document.get("rows") if wrapped else document
        yield rows if isinstance(rows, list) else []
        if not boundary:
            return
        prefix, start, length, row_count = opening, boundary.end() - 1, _JSON_CHUNK_BYTES, row_count + len(rows)


def _is_truncated_json(text: bytes) -> bool:
    """Return whether the only error in this JSON is a premature end of input."""
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _build_json_array(cells: list[Any]) -> Any:
    """Build a numeric array if all cells are numbers, else text: output_type_id can mix numbers and strings."""
    types = set(map(type, cells)) - {type(None)}
    if types - {str, int, float, bool}:
        raise InvalidInputError("each field of a JSON row must be text, a number, true, false or null")
    if not types:
        return pa.nulls(len(cells))
    if types <= {int, float}:
        with suppress(OverflowError, pa.ArrowInvalid):  # integers that overflow are preserved as text
            return pa.array(cells, pa.float64() if float in types else pa.int64())
    if types == {str}:
        return pa.array(cells, pa.string()).dictionary_encode()
    texts = (_format_cells([cell if type(cell) is type_ else None for cell in cells]) for type_ in types)
    return pa.compute.coalesce(*texts).dictionary_encode()


def _format_cells(cells: list[Any]) -> Any:
    """Format cells of one type as text, in the same way as a Parquet column."""
    try:
        return pa.array(cells).cast(pa.string())
    except OverflowError:
        return pa.array([None if cell is None else str(cell) for cell in cells])


def _concat_chunks(arrays: list[Any]) -> Any:
    types = {array.type for array in arrays} - {pa.null()}
    if len(types) == 1 and _DICTIONARY_TYPE not in types:
        return pa.chunked_array([array.cast(*types) for array in arrays])
    encoded = [a if a.type == _DICTIONARY_TYPE else a.cast(pa.string()).dictionary_encode() for a in arrays]
    return pa.chunked_array(encoded)


@dataclass(frozen=True)
class RawTable:
    table: Any  # pyarrow.Table
    line_numbers: Ints | None = None  # (row,) for CSV; other formats number rows from 1
    file: str | None = None


def read_declared_row_count(stream: IO[bytes]) -> int:
    """Return the row count in a Parquet or Arrow file's metadata, without decompressing it; 0 for other files."""
    stream.seek(0)
    magic = stream.read(8)
    stream.seek(0)
    with suppress(*_READ_ERRORS):  # `read_table` reports the error
        if magic.startswith(_PARQUET_MAGIC):
            return _count_parquet_rows(pa.parquet.ParquetFile(stream))
        if magic.startswith(_ARROW_MAGIC):
            return _count_arrow_rows(stream.read())
    return 0


def read_table(data: FileContent, file: str | None = None, max_rows: int = 2**31 - 1, prior_rows: int = 0) -> RawTable:
    """Read a file, detecting the format from its first bytes because curl labels every body as a form.

    `prior_rows` counts the rows of earlier files that share `max_rows`.
    """
    check = partial(check_table_size, max_rows, prior_rows)
    try:
        if data[:8].startswith(_PARQUET_MAGIC):
            return RawTable(read_parquet(data, check), file=file)
        if data[:8].startswith(_ARROW_MAGIC):
            return RawTable(read_arrow(data, check), file=file)
        if re.match(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*[\[{\]])", data):
            return RawTable(read_json(data, check), file=file)
        return RawTable(*read_csv(data, check), file=file)
    except InvalidInputError as invalid:
        issues = invalid.errors or [ValidationIssue(detail=invalid.detail)]
        raise type(invalid).from_issues([issue.model_copy(update={"file": file}) for issue in issues]) from None
    except UnicodeError:
        detail = "not UTF-8 text, Parquet or Arrow: save the file as 'CSV UTF-8'"
    except _READ_ERRORS as error:
        detail = f"the file cannot be read: {str(error)[:200]!r}"
    raise InvalidInputError.from_details([detail], file)
