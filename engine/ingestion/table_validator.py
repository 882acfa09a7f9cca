"""Validation and normalization of one file's column names and values."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count
from typing import Any, NoReturn, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from hubscore.engine.arrays import Bools, Ints
from hubscore.engine.categorical import CategoricalColumn, build_row_keys
from hubscore.engine.hub.columns import STANDARD_COLUMNS, ColumnType, get_task_columns, infer_type_from_values
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.output_spec import canonicalize_id, get_id_sort_key
from hubscore.engine.ingestion import value_parsing
from hubscore.engine.ingestion.conventions import HubConventions
from hubscore.engine.ingestion.file_formats import RawTable
from hubscore.engine.ingestion.value_parsing import (
    MAX_DISTINCT_IDS,
    MAX_DISTINCT_LABELS,
    DateParser,
    parse_value_column,
)
from hubscore.schemas.errors import MAX_ISSUES, InvalidInputError, ValidationIssue
from hubscore.schemas.options import OutputType

_COLUMN_NAME_PATTERN = re.compile(r"[^\W_][\w .()/%-]{0,62}")
# Placeholders that R, pandas and spreadsheets write for an unnamed column.
_UNNAMED_PATTERN = re.compile(r"|Unnamed: \d+|\.\.\.\d+|__index_level_\d+__")
_ROW_INDEX_NAMES = ("X", "V1", "index")
_MAX_DISTINCT_ERRORS = 1000  # exceptions are slow, and this many indicate the wrong column
_ParseResult = tuple[str | None, str | None]  # normalized text, error message


def _fold_column_name(name: str) -> str:
    return re.sub(r"[\s._-]+", "", name).casefold()


def _is_ignorable_column(column: Any, allow_integers: bool) -> bool:
    """Return whether the column is empty or, with `allow_integers`, contains only integers."""
    try:
        cells = parse_value_column(column).drop_nulls()
    except pa.ArrowException, ValueError:
        return False
    numbers = cells.cast(pl.Int64, strict=False)
    return cells.is_empty() or (allow_integers and not numbers.has_nulls())


def _is_row_index(column: Any) -> bool:
    is_integer = _is_ignorable_column(column, allow_integers=True)
    return is_integer and bool(parse_value_column(column).drop_nulls().is_unique().all())


def extract_columns(raw: RawTable, known: Iterable[str]) -> dict[str, Any]:
    """Return the columns by canonical name, without row index columns and empty unnamed columns."""
    canonical = {_fold_column_name(name): name for name in (*STANDARD_COLUMNS, *known)}
    columns, details = {}, []
    for position, (header, column) in enumerate(zip(raw.table.column_names, raw.table.columns, strict=True)):
        name = canonical.get(_fold_column_name(header.strip('\ufeff" ')), header.strip())
        if _UNNAMED_PATTERN.fullmatch(name):
            if not _is_ignorable_column(column, allow_integers=position == 0 or name.startswith("__")):
                details.append(f"column {position + 1} has values but no name")
        elif position == 0 and name in _ROW_INDEX_NAMES and name not in canonical.values() and _is_row_index(column):
            continue
        elif not _COLUMN_NAME_PATTERN.fullmatch(name):
            details.append(f"{name[:80]!r} is not a column name: start with a letter or digit, 63 at most")
        elif name in columns:
            details.append(f"duplicate column {name}")
        else:
            columns[name] = column
    if details:
        raise InvalidInputError.from_details(details, raw.file)
    return columns


class TableValidator:
    """Normalizes one file's columns where that is safe, and collects row errors. Empty rows are dropped.

    `text` has every column except the value column, or only those in `selected_columns`.
    """

    def __init__(
        self,
        raw: RawTable,
        value_column: str,
        config: HubConfig,
        conventions: HubConventions,
        selected_columns: Collection[str] | None = None,
    ) -> None:
        self.file, self.config, self._conventions = raw.file, config, conventions
        self.value_column = value_column
        self.warnings: list[ValidationIssue] = []
        self.error_count = 0
        self._errors: list[tuple[int, str | None, str]] = []
        known = (*conventions.known_values, *config.columns, *config.rules.allowed_values, *(selected_columns or ()))
        columns = extract_columns(raw, (*known, value_column))
        self._column_names = list(columns)
        self.require_columns(value_column)
        self.text: dict[str, CategoricalColumn] = {}
        for name, column in columns.items():
            try:
                if name == value_column:
                    values = value_parsing.parse_number_column(column)
                elif selected_columns is None or name in selected_columns:
                    max_distinct = MAX_DISTINCT_IDS if name == "output_type_id" else MAX_DISTINCT_LABELS
                    self.text[name] = value_parsing.parse_text_column(column, max_distinct)
            except (pa.ArrowException, ValueError) as error:
                self.reject_file(f"column {name} cannot be read: {str(error)[:200]}")
        lines = raw.line_numbers
        self.line_numbers = np.arange(1, len(values) + 1, dtype=np.int32) if lines is None else lines
        non_empty = values.is_not_null().to_numpy()
        if not non_empty.all():
            for column in self.text.values():
                non_empty = non_empty | column.build_mask(lambda label: label is not None)
            self.text = {name: column.take_rows(non_empty) for name, column in self.text.items()}
            values, self.line_numbers = values.filter(non_empty), self.line_numbers[non_empty]
        self.row_count = len(values)
        self.is_invalid = np.zeros(self.row_count, bool)
        self._parse_numbers(values)

    def _parse_numbers(self, values: pl.Series) -> None:
        ids = self.text["output_type_id"].labels if "output_type_id" in self.text else []
        id_texts = pl.Series(values.name, ids, pl.String)
        self._has_comma_ids = value_parsing.has_decimal_commas(id_texts)
        # The columns can differ: R writes decimal commas in numbers, but not in ids, which are text.
        commas = values.dtype == pl.String and (
            value_parsing.has_decimal_commas(values)
            or (self._has_comma_ids and value_parsing.has_decimal_commas(id_texts.append(values)))
        )
        self.has_decimal_commas = commas or self._has_comma_ids
        self.values = value_parsing.parse_numbers(values, commas)
        self.is_missing: Bools = values.is_null().to_numpy()
        unparsable = ~(np.isfinite(self.values) | self.is_missing)
        self.flag_rows(unparsable, self.value_column, lambda row: _describe_invalid_number(str(values[row])))

    def reject_file(self, *details: str) -> NoReturn:
        raise InvalidInputError.from_details(details, self.file)

    def build_error(self) -> InvalidInputError:
        return InvalidInputError.from_issues(self.get_errors(), self.error_count)

    def require_columns(self, *names: str) -> None:
        if missing := [name for name in names if name not in self._column_names]:
            present = ", ".join(self._column_names) or "none"
            self.reject_file(*(f"missing column {name} (the columns are: {present})" for name in missing))

    def add_warning(self, detail: str, column: str | None = None) -> None:
        self.warnings.append(ValidationIssue(detail=detail, file=self.file, column=column))

    def flag_rows(self, rows: Ints | Bools, column: str | None, describe: Callable[[int], str]) -> None:
        """Mark `rows` (indices or a mask) as invalid. `describe` returns the error message for a row."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        self.is_invalid[rows] = True
        self.error_count += len(rows)
        self._errors += [(row, column, describe(row)) for row in rows[:MAX_ISSUES].tolist()]

    def get_line_number(self, row: int) -> int:
        return int(self.line_numbers[row])

    def get_errors(self) -> list[ValidationIssue]:
        """Return the first errors of each column, so that a frequent error does not hide the others."""
        counters: dict[str | None, Iterator[int]] = defaultdict(count)
        ranked = [(next(counters[column]), row, column, message) for row, column, message in self._errors]
        selected = sorted(sorted(ranked, key=lambda error: error[:2])[:MAX_ISSUES], key=lambda error: error[1])
        return [self._build_issue(*error[1:]) for error in selected]

    def _build_issue(self, row: int, column: str | None, message: str) -> ValidationIssue:
        names = [name for name in ("model_id", *get_task_columns(self.text), "output_type") if name in self.text]
        key = ", ".join(f"{name} {text[:80]}" for name in names if (text := self.text[name][row]))
        detail = f"{message} ({key})"
        return ValidationIssue(detail=detail, file=self.file, line=self.get_line_number(row), column=column)

    def build_row_keys(self, names: Iterable[str]) -> Ints:
        """Return one integer sort key per row for the columns `names`."""
        return build_row_keys((self.text[name].codes_and_cardinality for name in names), self.row_count)

    def normalize_column(self, name: str, parse: Callable[[str], str], required: bool = False) -> None:
        """Normalize each label of column `name` with `parse`, which raises ValueError for an invalid label."""
        column = self.text[name]
        outcomes: list[_ParseResult] = []
        messages: list[str] = []
        for label in column.labels:
            outcomes.append(_try_parse(parse, label) if label else (None, f"{name} is missing" if required else None))
            messages += filter(None, outcomes[-1][1:])
            if len(messages) > _MAX_DISTINCT_ERRORS:
                example = messages[0]
                self.reject_file(f"column {name} has over {_MAX_DISTINCT_ERRORS} distinct errors, such as: {example}")
        self._replace_column(name, column.codes, outcomes)

    def _replace_column(self, name: str, codes: Ints, outcomes: list[_ParseResult]) -> None:
        failed = np.array([message is not None for _, message in outcomes], bool)
        if failed.any():
            self.flag_rows(failed[codes], name, lambda row: outcomes[int(codes[row])][1] or "")
        sort_key = get_id_sort_key if name == "output_type_id" else None
        self.text[name] = CategoricalColumn.from_codes(codes, [label for label, _ in outcomes], sort_key)

    def normalize_task_columns(self, names: list[str], required: str | None = None) -> dict[str, ColumnType]:
        declared = {name: self.config.get_declared_type(name) for name in names}
        date_parser = DateParser(label for n in names if declared[n] == "date" for label in self.text[n].labels)
        for name, type_ in declared.items():
            labels = self.text[name].labels
            parse = date_parser if type_ == "date" else value_parsing.VALUE_PARSERS.get(type_ or "text")
            self.normalize_column(name, parse or self._build_label_normalizer(name, labels), required=name == required)
            if name in ("target", "location") and None in labels and not self.config.rules.is_nullable(name):
                self.add_warning("some rows leave this empty, so they form separate tasks", name)
        return {name: type_ or infer_type_from_values(self.text[name].labels) for name, type_ in declared.items()}

    def _build_label_normalizer(self, name: str, labels: list[str | None]) -> Callable[[str], str]:
        corrections, warnings = self._conventions.find_corrections(name, labels)
        for warning in warnings[:MAX_ISSUES]:
            self.add_warning(warning, name)
        return lambda text: self._validate_label(corrections.get(text, text))

    def _validate_label(self, text: str) -> str:
        return value_parsing.validate_text(text, self.config.rules.listed_labels)

    def normalize_output_types(self) -> None:
        self.normalize_column("output_type", _parse_output_type, required=True)

    def normalize_ids(self, output_types: tuple[str, ...]) -> None:
        """Normalize `output_type_id` according to each row's output type; clear it for types not in `output_types`."""
        types, ids = self.text["output_type"], self.text["output_type_id"]
        encoded = pa.array(types.codes.astype(np.int64) * len(ids.labels) + ids.codes).dictionary_encode()
        code_pairs = (divmod(key, len(ids.labels)) for key in encoded.dictionary.to_pylist())
        pairs = [(types.labels[type_code], ids.labels[id_code]) for type_code, id_code in code_pairs]
        categories = [text for type_, text in pairs if type_ == "pmf"]
        normalize_category = self._build_label_normalizer("output_type_id", categories)

        def parse_id(type_: str | None, text: str | None) -> _ParseResult:
            if type_ not in output_types:
                return None, None
            if text and self._has_comma_ids and re.match(value_parsing.DECIMAL_COMMA_PATTERN, text):
                text = text.replace(",", ".")
            normalize = normalize_category if type_ == "pmf" else self._validate_label
            return _try_parse(lambda id_: normalize(canonicalize_id(type_, id_ or None)), text or "")

        self._replace_column("output_type_id", encoded.indices.to_numpy(), [parse_id(*pair) for pair in pairs])


def _try_parse(parse: Callable[[str], str], text: str) -> _ParseResult:
    try:
        return parse(text), None
    except ValueError as error:
        return text, str(error)[:400]


def _parse_output_type(text: str) -> str:
    if text.lower() not in get_args(OutputType):
        raise ValueError(f"{text[:80]!r} is not an output type: use {', '.join(get_args(OutputType))}")
    return text.lower()


def _describe_invalid_number(text: str) -> str:
    hint = ": write a decimal point and no thousands separator" if re.search(r"\d[, ']\d", text) else ""
    return f"{text[:80]!r} is not a finite number{hint}"
