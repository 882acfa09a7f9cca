"""The column types that tasks.json implies, and the strict reading of a submission file as text."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal

import polars as pl
import pyarrow as pa
lazy import pyarrow.csv
lazy import pyarrow.parquet

from hubscore.engine.hub.columns import is_iso_date
from hubscore.engine.hub.rules import HubRules
from hubscore.engine.validation.report import LINE, Report, quote_value
lazy from hubscore.engine.ingestion.file_formats import check_table_size, read_declared_row_count

type RType = Literal["character", "double", "integer", "logical", "Date"]
MAX_INTEGER = 2**31 - 1
DTYPES: Mapping[RType, pl.DataType] = {
    "character": pl.String(),
    "double": pl.Float64(),
    "integer": pl.Int32(),
    "logical": pl.Boolean(),
    "Date": pl.Date(),
}
_TYPE_DESCRIPTIONS = {
    "character": "text",
    "double": "a floating-point number",
    "integer": "an integer",
    "logical": "true or false",
    "Date": "a date (YYYY-MM-DD)",
}
_BOOLEANS = {text: text[0] in "1tT" for text in ("1", "true", "True", "TRUE", "0", "false", "False", "FALSE")}
_MAX_HEADER_BYTES = 2**16


@lru_cache(maxsize=16)
def get_column_types(rules: HubRules) -> Mapping[str, RType]:
    """Return each column's type as hubData derives it, over all rounds. A column that lists no value has none."""
    types: dict[str, RType] = {}
    for name, values in rules.listed_values.items():
        if values:
            is_date = all(isinstance(value, str) and is_iso_date(value) for value in set(values))
            types[name] = "Date" if is_date else _get_common_type(map(type, values))
    outputs = [output for task in rules.model_tasks for output in task.output_type.values()]
    id_types = {type(value) for output in outputs for value in output.output_type_id.all_values}
    sample_types = {output.output_type_id_params.type for output in outputs} - {None}
    id_types |= {int if name == "integer" else str for name in sample_types}
    configured = rules.file and rules.file.output_type_id_datatype
    types["output_type"] = "character"
    types["output_type_id"] = next((t for t in DTYPES if t == configured), _get_common_type(id_types or [str]))
    types["value"] = "integer" if all(output.value.type == "integer" for output in outputs) else "double"
    return types


def _get_common_type(python_types: Iterable[type]) -> RType:
    present = set(python_types)
    return (
        "character" if str in present else "double" if float in present else "integer" if int in present else "logical"
    )


def parse_column(texts: pl.Series, r_type: RType) -> pl.Series:
    """Parse `texts` as Arrow's CSV reader does. A field that it would refuse becomes null."""
    if r_type == "character":
        return texts
    if r_type == "logical":
        return texts.replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    trimmed = texts.str.strip_chars(" \t")
    if r_type != "Date":
        return trimmed.cast(DTYPES[r_type], strict=False)
    dates = trimmed.str.to_date("%Y-%m-%d", strict=False)
    return pl.select(pl.when(trimmed.str.len_bytes() == len("YYYY-MM-DD")).then(dates)).to_series()


def read_submission(
    report: Report, content: bytes, file_format: str, types: Mapping[str, RType], max_rows: int | None
) -> tuple[pl.DataFrame, pa.Schema | None]:
    """Run `file_read`. Return the rows as text with their line numbers, and a binary file's own column types."""
    if content.startswith(b"version https://git-lfs.github.com/"):
        report.stop("file_read", "the file is a Git LFS pointer: fetch its content with `git lfs pull`")
    if not content.strip():
        report.stop("file_read", "the file is empty")
    is_csv = file_format == "csv"
    report.position_unit = "line" if is_csv else "row"
    if max_rows is not None:
        row_count = content.count(b"\n") - 1 if is_csv else read_declared_row_count(pa.BufferReader(content))
        check_table_size(max_rows, 0, row_count, 0)
    try:
        table = _read_csv(report, content) if is_csv else _read_binary(content, file_format)
        names = table.column_names
        if repeated := [name for index, name in enumerate(names) if name in names[:index] or name == LINE]:
            report.stop("file_read", "the column name occurs more than once", 1 if is_csv else None, repeated[0])
        columns = [pl.Series(column if is_csv else _format_column(column)) for column in table.columns]
    except (pa.ArrowException, OSError, ValueError) as error:
        report.stop("file_read", f"the file cannot be read as {file_format}: {str(error)[:200]}")
    lines = _number_csv_rows(content, len(table)) if is_csv else pl.int_range(1, len(table) + 1, eager=True)
    rows = pl.DataFrame({**dict(zip(names, columns, strict=True)), LINE: lines})
    if not is_csv:
        return rows, table.schema
    for name in filter(types.__contains__, names):
        unparsed = rows.filter(rows[name].is_not_null() & parse_column(rows[name], types[name]).is_null())
        expected = _TYPE_DESCRIPTIONS[types[name]]
        report.add_row_failures("file_read", unparsed, name, lambda row: f"{quote_value(row[name])} is not {expected}")  # noqa: B023
    report.stop_if_failed("file_read")
    return rows, None


def _read_binary(content: bytes, file_format: str) -> Any:
    source = pa.BufferReader(content)
    table = (
        pyarrow.parquet.ParquetFile(source).read() if file_format == "parquet" else pa.ipc.open_file(source).read_all()
    )
    table.validate(full=True)
    return table


def _format_column(column: Any) -> Any:
    """Return a column as text. `col_types` reports a timestamp, so it is read as a date to get that far."""
    return (column.cast(pa.date32(), safe=False) if pa.types.is_timestamp(column.type) else column).cast(
        pa.large_string()
    )


def _read_csv(report: Report, content: bytes) -> Any:
    """Read every field as text, with R's defaults: commas, no title lines, and `NA` or an empty field as null."""
    try:
        content.decode()
    except UnicodeDecodeError as error:
        report.stop(
            "file_read", "the text is not UTF-8: save the file as 'CSV UTF-8'", content.count(b"\n", 0, error.start) + 1
        )
    header = content[:_MAX_HEADER_BYTES].lstrip(b"\r\n").splitlines()[0]
    names = pyarrow.csv.read_csv(pa.BufferReader(header + b"\n")).column_names
    ragged_rows: list[Any] = []

    def record_ragged_row(row: Any) -> str:
        ragged_rows.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content if content.endswith(b"\n") else content + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False),  # with threads, pyarrow does not number invalid rows
            pyarrow.csv.ParseOptions(invalid_row_handler=record_ragged_row),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=["", "NA"], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        for row in ragged_rows:
            detail = f"{row.actual_columns} fields where the header has {row.expected_columns}: {quote_value(row.text)}"
            report.stop("file_read", detail, _number_csv_rows(content, row.number - 1)[-1])
        raise


def _number_csv_rows(content: bytes, row_count: int) -> pl.Series:
    """Return the line numbers of the first `row_count` rows. The reader skips empty lines."""
    if content.startswith((b"\r", b"\n")) or b"\n\n" in content or b"\n\r" in content:
        numbers = [number for number, line in enumerate(content.splitlines(), 1) if line]
        return pl.Series(numbers[1 : row_count + 1], dtype=pl.Int64)
    return pl.int_range(2, row_count + 2, eager=True)


def check_column_types(report: Report, schema: pa.Schema, types: Mapping[str, RType]) -> None:
    """Run `col_types` on a Parquet or Arrow file."""
    predicates = {
        "character": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
        "double": (pa.types.is_floating, pa.types.is_decimal),
        "integer": (pa.types.is_integer,),
        "logical": (pa.types.is_boolean,),
        "Date": (pa.types.is_date32,),
    }
    for field in schema:
        if (r_type := types.get(field.name)) and not any(matches(field.type) for matches in predicates[r_type]):
            detail = f"the type is {field.type}, but the hub expects {_TYPE_DESCRIPTIONS[r_type]}"
            report.add_failure("col_types", detail, column=field.name)
