"""Column names, column types and conversions between text and typed values."""

import re
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Literal

import polars as pl

from hubscore.schemas.errors import InvalidInputError

ColumnType = Literal["text", "integer", "decimal", "logical", "date", "empty"]  # empty: only nulls so far

FIXED_COLUMNS = ("model_id", "output_type", "output_type_id", "value")
ROUND_ID = "round_id"
ROUND_COLUMNS = ("reference_date", "origin_date", "forecast_date", "round_id", "nowcast_date")
TARGET_DATE_COLUMNS = ("target_end_date", "target_date")
_LEADING_COLUMNS = (*ROUND_COLUMNS, "target", "horizon", "location", *TARGET_DATE_COLUMNS)
STANDARD_COLUMNS = (*FIXED_COLUMNS, *_LEADING_COLUMNS, "date", "oracle_value", "as_of")

BOOLEAN_LITERALS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_DTYPES = {"integer": pl.Int64(), "decimal": pl.Float64(), "logical": pl.Boolean(), "date": pl.Date()}
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,14}")


def get_task_columns(names: Iterable[str]) -> list[str]:
    """Return the task columns among `names` in canonical order. Names starting with `_` are internal."""
    task_names = {name for name in names if name not in FIXED_COLUMNS and not name.startswith("_")}
    return [name for name in _LEADING_COLUMNS if name in task_names] + sorted(task_names.difference(_LEADING_COLUMNS))


def infer_type_from_name(name: str) -> ColumnType | None:
    if name == "horizon":
        return "integer"
    if name in ("location", "target"):
        return "text"
    return "date" if name == "date" or name.endswith("_date") else None


def infer_type_from_values(labels: Iterable[str | None]) -> ColumnType:
    """Return the narrowest type that round-trips every label."""
    non_null = [label for label in labels if label is not None]
    if all(_INTEGER_PATTERN.fullmatch(label) for label in non_null):
        return "integer" if non_null else "empty"
    return "date" if all(map(is_iso_date, non_null)) else "text"


def widen_type(stored: ColumnType, uploaded: ColumnType) -> ColumnType:
    """Return the type of a column that contains values of both types."""
    types = {stored, uploaded} - {"empty"}
    return "text" if len(types) > 1 else uploaded if stored == "empty" else stored


def is_iso_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def get_dtype(column_type: ColumnType) -> pl.DataType:
    return _DTYPES.get(column_type, pl.String())


def cast_task_columns(frame: pl.DataFrame, types: Mapping[str, ColumnType]) -> pl.DataFrame:
    """Cast task columns to `types`. They are stored as text so that a type can widen without a rewrite."""
    typed_names = (name for name, column_type in types.items() if column_type in _DTYPES and name in frame.columns)
    return frame.with_columns(parse_series(frame[name], _DTYPES[types[name]]) for name in typed_names)


def parse_series(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse `texts` as `dtype`; unparsable values become null."""
    if dtype == pl.Date:
        return texts.str.to_date("%Y-%m-%d", strict=False)
    if dtype == pl.Boolean:
        return texts.str.to_lowercase().replace_strict(BOOLEAN_LITERALS, default=None, return_dtype=pl.Boolean)
    return texts.cast(dtype, strict=False)


def format_value(value: object) -> str:
    """Return the canonical text of a value: lowercase booleans, and no `.0` on integral floats."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def parse_typed_value(value: str | float, dtype: pl.DataType, name: str) -> str | float | date:
    """Parse an option or query value as the `dtype` of column `name`."""
    text = format_value(value)
    try:
        if dtype == pl.Date:
            return date.fromisoformat(text)
        if dtype == pl.Boolean:
            return bool(("false", "true").index(text.lower()))
        if dtype.is_integer() and not _INTEGER_PATTERN.fullmatch(text):
            raise ValueError
        return int(text) if dtype.is_integer() else float(text) if dtype.is_float() else text
    except ValueError:
        expected = {pl.Date(): "a date such as 2025-01-31", pl.Boolean(): "true or false"}.get(dtype)
        expected = expected or ("an integer" if dtype.is_integer() else "a number")
        raise InvalidInputError(f"{name}: {text!r} is not {expected}") from None


def get_natural_sort_key(text: str) -> list[tuple[str, int]]:
    """Return a sort key that orders `round_9` before `round_10`."""
    return [(letters, int(digits or -1)) for letters, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", text)]
