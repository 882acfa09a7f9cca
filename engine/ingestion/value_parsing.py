"""Parsing of raw Arrow columns and single values as text, numbers, booleans and dates."""

import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from hubscore.engine.arrays import Floats
from hubscore.engine.categorical import CategoricalColumn
from hubscore.engine.hub.columns import BOOLEAN_LITERALS, ColumnType, format_value, is_iso_date
from hubscore.engine.hub.output_spec import NUMBER_PATTERN
from hubscore.engine.hub.spreadsheet_text import ESCAPE_PREFIX, is_formula

MAX_TEXT_LENGTH, MAX_DISTINCT_LABELS, MAX_DISTINCT_IDS = 200, 200_000, 5_000_000
_NULL_LITERALS = ("", "NA")
_TRIM_CHARS = ' \t\r\n\xa0\u200b\ufeff"'
_SPACE_TRANSLATION = str.maketrans(dict.fromkeys("\xa0\u2009\u202f", " "))
_THOUSANDS_PATTERN = r"^[+-]?[1-9][0-9]{0,2}((,[0-9]{3})+\.[0-9]+|(,[0-9]{3}){2,})$"  # cannot be a decimal comma
DECIMAL_COMMA_PATTERN = r"^[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?$"
_MIDNIGHT_PATTERN = re.compile(r"[T ](0?0:00(:00(\.0+)?)?|12:00(:00)? AM) ?(Z|UTC|[+-]\d\d:?\d\d)?$")
_UNAMBIGUOUS_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")


def parse_text_column(column: Any, max_distinct: int = MAX_DISTINCT_LABELS) -> CategoricalColumn:
    """Return a column as trimmed categorical text. Raise ValueError above `max_distinct` distinct values."""
    if column.null_count == len(column):
        return CategoricalColumn.from_constant(None, len(column))
    encoded = pc.dictionary_encode(column).combine_chunks()
    if len(encoded.dictionary) > max_distinct:
        raise ValueError(f"it has over {max_distinct:,} different values")
    raw_texts = encoded.dictionary.cast(pa.large_string()).to_pylist()
    texts = (text and text.translate(_SPACE_TRANSLATION).strip(_TRIM_CHARS) for text in raw_texts)
    is_float = pa.types.is_floating(encoded.dictionary.type)
    labels = [None if text in _NULL_LITERALS or (is_float and text == "nan") else text for text in texts]
    indices = encoded.indices
    if indices.null_count:
        indices, labels = indices.cast(pa.int32()).fill_null(len(labels)), [*labels, None]
    # Drop dictionary entries that no row references.
    return CategoricalColumn.from_codes(indices.to_numpy(), labels).take_rows(slice(None))


def parse_value_column(column: Any) -> pl.Series:
    """Return a numeric column as Float64 and any other as trimmed text. Missing cells are null."""
    if column.null_count == len(column):
        return pl.repeat(None, len(column), dtype=pl.Float64, eager=True)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return pl.Series(column.cast(pa.float64(), safe=False)).fill_nan(None)
    if pa.types.is_dictionary(column.type):
        combined = column.combine_chunks()
        return parse_value_column(combined.dictionary).gather(pl.Series(combined.indices))
    texts = pl.Series(column if pa.types.is_string_view(column.type) else column.cast(pa.large_string()))
    if (texts.str.len_bytes() > MAX_TEXT_LENGTH).any():
        raise ValueError(f"a value is longer than {MAX_TEXT_LENGTH} characters")
    return texts.str.strip_chars(_TRIM_CHARS).replace(_NULL_LITERALS, None)


def parse_number_column(column: Any) -> pl.Series:
    """Like `parse_value_column`, but text that has only plain finite numbers becomes Float64 in one pass."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_string(column.type) and pc.all(pc.is_finite(numbers := column.cast(pa.float64()))).as_py():
            return pl.Series(numbers)
    return parse_value_column(column)


def has_decimal_commas(texts: pl.Series) -> bool:
    """Return whether some comma cannot be a thousands separator and no number has a decimal point."""
    commas = texts.filter(texts.str.contains(",", literal=True))
    is_decimal = commas.str.contains(DECIMAL_COMMA_PATTERN) & ~commas.str.contains(r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$")
    return bool(is_decimal.any()) and not texts.str.contains(r"^[+-]?[0-9]*\.[0-9]").any()


def parse_numbers(values: pl.Series, decimal_commas: bool) -> Floats:
    """Return `values` as floats, with NaN for missing and non-numeric cells."""
    if values.dtype == pl.String and decimal_commas:
        values = values.str.replace(",", ".", literal=True)
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.null_count() > values.null_count():
        cleaned = values.str.replace("\u2212", "-", literal=True)
        has_thousands = cleaned.str.contains(_THOUSANDS_PATTERN)
        cleaned = cleaned.str.replace_all(",", "", literal=True).zip_with(has_thousands, cleaned)
        numbers = cleaned.cast(pl.Float64, strict=False)
    return np.asarray(numbers.to_numpy())


def validate_text(text: str, listed: Container[str] = ()) -> str:
    """Return `text`; raise ValueError if it is too long, has control characters or is a spreadsheet formula.

    A text in `listed` may look like a formula, and loses the prefix with which a CSV download escaped it.
    """
    if is_formula(unescaped := text.removeprefix(ESCAPE_PREFIX)) and unescaped in listed:
        return unescaped
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"{text[:40]!r}... is longer than {MAX_TEXT_LENGTH} characters")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError(f"{text!r} contains a control character")
    if is_formula(text):
        raise ValueError(f"{text!r} would run as a formula in a spreadsheet")
    return text


def _normalize_integer(text: str) -> str:
    text = text.replace("\u2212", "-")
    if not re.fullmatch(r"[+-]?[0-9]{1,15}([.,]0{1,2}|\.0*)?", text):
        raise ValueError(f"{text!r} is not an integer")
    return str(int(re.split("[.,]", text)[0]))


def _normalize_decimal(text: str) -> str:
    cleaned = text.replace("\u2212", "-").replace(",", ".")
    if not NUMBER_PATTERN.fullmatch(cleaned):
        raise ValueError(f"{text[:80]!r} is not a number")
    return format_value(float(f"{float(cleaned):.12g}") + 0.0)


def _normalize_boolean(text: str) -> str:
    if text.lower() not in BOOLEAN_LITERALS:
        raise ValueError(f"{text[:80]!r} is not true or false")
    return format_value(BOOLEAN_LITERALS[text.lower()])


# Each parser returns the canonical text of a value, or raises ValueError.
VALUE_PARSERS: dict[ColumnType, Callable[[str], str]] = {
    "integer": _normalize_integer,
    "decimal": _normalize_decimal,
    "logical": _normalize_boolean,
}


def _parse_date(text: str, formats: Iterable[str]) -> str | None:
    text = _MIDNIGHT_PATTERN.sub("", text)
    if is_iso_date(text):
        return text
    if re.fullmatch(r"[0-9]{8}", text):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date().isoformat()
    return None


class DateParser:
    """Parses one file's dates. Day/month order is inferred from dates that are valid in only one order."""

    def __init__(self, texts: Iterable[str | None]) -> None:
        ambiguous = [text for text in texts if text and re.match(r"\d\d?[/-]\d\d?[/-]", text)]
        parsed = [(_parse_date(text, _DAY_FIRST), _parse_date(text, _MONTH_FIRST)) for text in ambiguous]
        day_first = any(day and not month for day, month in parsed)
        month_first = any(month and not day for day, month in parsed)
        self._inferred_formats = () if day_first == month_first else _DAY_FIRST if day_first else _MONTH_FIRST

    def __call__(self, text: str) -> str:
        """Return the date in ISO format, or raise ValueError."""
        if iso_date := _parse_date(text, (*_UNAMBIGUOUS_FORMATS, *self._inferred_formats)):
            return iso_date
        day, month = _parse_date(text, _DAY_FIRST), _parse_date(text, _MONTH_FIRST)
        if day and day == month:
            return day
        cause = "is ambiguous: no date in the file determines whether day or month is first"
        raise ValueError(f"{text!r} {cause if day or month else 'is not a date'}; write dates as 2025-01-31")
