"""Reading of oracle output and time series files as validated observation versions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from hubscore.engine.categorical import CategoricalColumn
from hubscore.engine.hub.columns import STANDARD_COLUMNS
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_snapshots import CONFLICT
from hubscore.engine.hub.observation_versions import (
    get_observation_key,
    get_observation_task_columns,
    get_version_row_key,
)
from hubscore.engine.ingestion.conventions import HubConventions, check_unlisted_values
from hubscore.engine.ingestion.file_formats import RawTable, read_table
from hubscore.engine.ingestion.table_validator import TableValidator, extract_columns
from hubscore.engine.ingestion.value_parsing import DateParser, parse_text_column
from hubscore.schemas.errors import ValidationIssue
from hubscore.schemas.formatting import clean_location_names
from hubscore.schemas.hubs import MAX_DISPLAY_NAMES, ObservationSource
from hubscore.schemas.options import PROBABILITY_TYPES

_MAX_NAMED_CONFLICTS = 10
_DATE_PATTERN, _DATE_SAMPLE_ROWS = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})\b", 100
_LOCATION_NAME = "location_name"
VALUE_COLUMNS: Mapping[ObservationSource, str] = {"oracle-output": "oracle_value", "time-series": "observation"}


@dataclass(frozen=True)
class ObservationUpload:
    versions: pl.DataFrame  # schema of `hub.observation_versions`, but including unchanged versions
    warnings: list[ValidationIssue]
    location_names: dict[str, str]  # by location, if the file has `location_name`


def read_observations(
    raw: RawTable,
    config: HubConfig,
    conventions: HubConventions | None = None,
    source: ObservationSource = "oracle-output",
    stored_columns: Collection[str] = (),
    pushed: bool = False,
) -> ObservationUpload:
    """Validate an observation file. `stored_columns` are the columns of the observations it will be merged into.

    If `pushed`, conflicting values are no error: their version is one null row with `CONFLICT` set, and a warning.
    """
    selected = _get_series_key_columns(config, stored_columns) if source == "time-series" else None
    columns = selected and {*selected, _LOCATION_NAME}
    table = TableValidator(raw, VALUE_COLUMNS[source], config, conventions or HubConventions(), columns)
    location_names = table.text.get(_LOCATION_NAME)
    if source == "time-series" and _LOCATION_NAME not in (selected or ()) and "location" in table.text:
        table.text.pop(_LOCATION_NAME, None)
    if source == "time-series" and selected is None:
        # Without a known schema, a fractional column (such as a rate next to a count) is not a task column.
        table.text = {name: column for name, column in table.text.items() if not _has_fractions(column.labels)}
    if selected and not config.find_date_column(table.text):
        _reject_unknown_date_column(table, raw, selected)
    names = get_observation_task_columns(list(table.text))
    if not names or not table.row_count:
        table.reject_file("the file has no rows" if names else "the file has no task column, such as location")
    if forbidden := [name for name in ("model_id", "value") if name in table.text]:
        table.reject_file(f"observations have no column {forbidden[0]}")
    types = table.normalize_task_columns(names)
    if "as_of" in table.text:
        date_parser = DateParser(table.text["as_of"].labels)
        table.normalize_column("as_of", lambda text: _parse_as_of(text, date_parser))
    _normalize_output_types(table)

    nulls = CategoricalColumn.from_constant(None, table.row_count)
    text = (table.text.get(name, nulls).to_series(name) for name in (*names, "output_type", "output_type_id", "as_of"))
    rows = pl.DataFrame([*text, pl.Series("oracle_value", table.values + 0.0, nan_to_null=True)])
    has_invalid_rows = table.error_count > 0
    versions = _deduplicate_rows(table, rows.with_row_index("_row").filter(~pl.Series(table.is_invalid)))
    if has_invalid_rows or (table.error_count and not pushed):
        raise table.build_error()
    if pushed:
        versions = _mark_conflicts(table, versions, rows.filter(table.is_invalid))
    if source == "time-series":
        versions = drop_partial_counts(versions, config)
    # Observations predate the hub's forecast dates and may have extra columns, so neither is checked.
    labels = {n: table.text[n].labels for n in names if n in config.rules.allowed_values and types[n] != "date"}
    warnings = table.warnings + check_unlisted_values(labels, config, table.file)
    return ObservationUpload(versions, warnings, _map_location_names(table.text.get("location"), location_names))


def find_date_like_columns(frame: pl.DataFrame) -> list[str]:
    """Return the text columns, other than `as_of`, whose values are dates."""
    samples = (column.drop_nulls().head(_DATE_SAMPLE_ROWS) for column in frame.drop("as_of", strict=False))
    return [texts.name for texts in samples if len(texts) and texts.str.contains(_DATE_PATTERN).all()]


def _reject_unknown_date_column(table: TableValidator, raw: RawTable, selected: set[str]) -> None:
    """Dropping a time series' only date column would make its weeks look like conflicting observations."""
    columns = extract_columns(RawTable(raw.table[:_DATE_SAMPLE_ROWS]), selected)
    dropped = [parse_text_column(column).to_series(name) for name, column in columns.items() if name not in selected]
    if dates := find_date_like_columns(pl.DataFrame(dropped)):
        table.reject_file(f"the file has no date column: rename {' or '.join(dates)} to target_end_date or date")


def drop_partial_counts(versions: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Drop the rows of a time series that were released before their target date, and so cover an unfinished week."""
    if not (date_column := config.find_date_column(versions.columns)):
        return versions
    is_iso_date = pl.col(date_column).str.contains(r"^\d{4}-\d\d-\d\d$")
    return versions.remove(is_iso_date & (pl.col("as_of") < pl.col(date_column)))


def read_location_names(
    tables: Iterable[tuple[str, bytes]], conventions: HubConventions
) -> tuple[dict[str, str], list[str]]:
    """Return the names in the first of `tables` (path and content) that has any, and warnings about unreadable ones."""
    warnings = []
    for path, content in tables:
        try:
            columns = extract_columns(read_table(content), [_LOCATION_NAME])
            codes, labels = (
                parse_text_column(columns[n]) if n in columns else None for n in ("location", _LOCATION_NAME)
            )
        except ValueError as error:
            warnings.append(f"{path} was not read: {error}")
            continue
        if names := _map_location_names(codes, labels):
            corrections, _ = conventions.find_corrections("location", names)
            return {corrections.get(code, code): name for code, name in names.items()}, warnings
    return {}, warnings


def _map_location_names(locations: CategoricalColumn | None, names: CategoricalColumn | None) -> dict[str, str]:
    if not locations or not names or len(locations.labels) > MAX_DISPLAY_NAMES:
        return {}
    first_rows = np.unique(locations.codes, return_index=True)[1].tolist()
    return clean_location_names((locations[row], names[row]) for row in first_rows)


def _get_series_key_columns(config: HubConfig, stored_columns: Collection[str]) -> set[str] | None:
    """Return the columns that identify a time series observation, or None if unknown. The file may have others."""
    rules = config.target_data_rules
    if unit := rules.time_series.observable_unit or rules.observable_unit:
        return {*unit, *config.rules.target_keys, "as_of"}
    known = {*stored_columns, *config.columns, *config.rules.allowed_values}
    standard = set(STANDARD_COLUMNS) - {"model_id", "value", "oracle_value", "output_type", "output_type_id"}
    return {*get_observation_task_columns(list(known)), *standard, rules.date_col or "date"} if known else None


def _has_fractions(labels: list[str | None]) -> bool:
    numbers = pl.Series(labels, dtype=pl.String).drop_nulls().cast(pl.Float64, strict=False)
    return not numbers.has_nulls() and bool((numbers % 1 > 0).any())


def _normalize_output_types(table: TableValidator) -> None:
    if "output_type" in table.text:
        table.normalize_output_types()
        is_probability = table.text["output_type"].build_mask(lambda type_: type_ in PROBABILITY_TYPES)
        if is_probability.any():
            table.require_columns("output_type_id")
        if "output_type_id" in table.text:
            table.normalize_ids(PROBABILITY_TYPES)
        values = table.values
        not_binary = is_probability & ~np.isin(values, (0, 1)) & np.isfinite(values)
        table.flag_rows(not_binary, table.value_column, lambda row: f"{values[row]:g} for a pmf or cdf must be 0 or 1")
    elif any(table.text.pop("output_type_id").labels if "output_type_id" in table.text else ()):
        table.require_columns("output_type")


def _parse_as_of(text: str, date_parser: DateParser) -> str:
    """Return a date or timestamp as text that sorts chronologically."""
    try:
        return date_parser(text)
    except ValueError as date_error:
        try:
            parsed = datetime.fromisoformat(text)
            return (parsed.astimezone(UTC) if parsed.tzinfo else parsed).replace(tzinfo=None).isoformat()
        except ValueError, OverflowError:
            raise date_error from None


def _deduplicate_rows(table: TableValidator, rows: pl.DataFrame) -> pl.DataFrame:
    """Drop duplicate rows, flag conflicting rows, and reduce each all-null version to one row."""
    version, identity, value = [*get_observation_key(rows), "as_of"], get_version_row_key(rows), pl.col("oracle_value")
    null_rows = rows.filter(value.is_null()).with_columns(output_type_id=pl.lit(None, pl.String)).unique(version)
    rows = rows.drop_nulls("oracle_value")
    if rows.select(identity).is_duplicated().any():
        rows = rows.unique([*identity, "oracle_value"], keep="first", maintain_order=True)
        _flag_conflicts(table, rows, identity)
    _flag_conflicts(table, rows.filter((pl.col("output_type") == "pmf") & (value == 1)), version)
    return pl.concat([rows, null_rows.join(rows, version, "anti", nulls_equal=True)]).drop("_row")


def _mark_conflicts(table: TableValidator, versions: pl.DataFrame, conflicts: pl.DataFrame) -> pl.DataFrame:
    key = [*get_observation_key(versions), "as_of"]
    for issue in table.get_errors()[:_MAX_NAMED_CONFLICTS]:
        table.warnings.append(issue.model_copy(update={"detail": f"{issue.detail}; they are left out"}))
    if (unnamed_count := table.error_count - _MAX_NAMED_CONFLICTS) > 0:
        table.add_warning(f"{unnamed_count:,} more rows have conflicting observations, and are left out")
    valid = versions.join(conflicts, key, "anti", nulls_equal=True).with_columns(pl.lit(False).alias(CONFLICT))
    return pl.concat([valid, conflicts.select(*key, pl.lit(True).alias(CONFLICT)).unique()], how="diagonal")


def _flag_conflicts(table: TableValidator, rows: pl.DataFrame, by: list[str]) -> None:
    """Flag every row after the first with the same values of `by`."""
    pairs = rows.select("_row", _first=pl.col("_row").first().over(by)).filter(pl.col("_row") != pl.col("_first"))
    first_rows = dict(pairs.iter_rows())

    def format_row(row: int) -> str:
        category = table.text["output_type_id"][row] if "output_type_id" in table.text else None
        return f"{table.values[row]:.15g}" + (f" for {category!r}" if category else "")

    def describe_conflict(row: int) -> str:
        first = first_rows[row]
        line = table.get_line_number(first)
        return f"conflicting observations: {format_row(row)} here, {format_row(first)} on line {line}"

    table.flag_rows(np.array(list(first_rows), int), table.value_column, describe_conflict)
