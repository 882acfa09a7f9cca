"""The optional checks of hubValidations that a hub enables in validations.yml."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from hubscore.engine.hub.model_tasks import RoundRules, is_listed
from hubscore.engine.hub.output_spec import format_listed_value
from hubscore.engine.ingestion.validation_settings import POPULATION_CHECK
from hubscore.engine.validation.report import LINE, Report, Row, describe_values, quote_value
from hubscore.engine.validation.tables import parse_column
from hubscore.schemas.validation import OptionalCheck

HORIZON_CHECK = "opt_check_tbl_horizon_timediff"
_MAX_PERIOD_COUNT = 50_000  # keeps shifted dates within the range of a date


@dataclass(frozen=True)
class CheckedFile:
    """What a check can read. `rows` and `rules` are set only in the stage `validate_model_data`."""

    model_id: str
    hub_model_ids: Collection[str]
    rows: pl.DataFrame | None = None
    rules: RoundRules | None = None


class _ArgumentError(Exception):
    """The check is misconfigured, which R also reports as its failure."""


def run_optional_checks(report: Report, checks: Mapping[str, OptionalCheck], file: CheckedFile) -> None:
    for name, check in checks.items():
        if check.skip_reason or check.fn not in _CHECKS:
            reason = check.skip_reason or f"{check.fn!r} is not one of hubValidations' optional checks"
            report.add_skipped(name, f"{reason}; the hub's own validation may still refuse the file")
            continue
        try:
            _CHECKS[check.fn](report, name, check, file)
        except _ArgumentError as error:
            report.add_failure(name, f"the check in validations.yml cannot run: {error}")


def _get_column(file: CheckedFile, check: OptionalCheck, argument: str, default: str | None = None) -> pl.Series:
    if file.rows is None:
        raise _ArgumentError(f"{check.fn} belongs under validate_model_data")
    if not isinstance(name := check.args.get(argument, default), str) or name not in file.rows:
        raise _ArgumentError(f"{argument} is {quote_value(name)}, which is not a column")
    return file.rows[name]


def _find_misdated_rows(check: OptionalCheck, file: CheckedFile) -> pl.DataFrame:
    """Return the rows whose `t1_colname` is not `timediff` after `t0_colname`, times the horizon if it has one."""
    start, end = (_get_column(file, check, argument) for argument in ("t0_colname", "t1_colname"))
    assert file.rows is not None
    has_horizon = check.fn == HORIZON_CHECK
    match check.args.get("timediff", {"days": 7 if has_horizon else 14}):
        case {"days": int(count)} if abs(count) < _MAX_PERIOD_COUNT:
            unit = "d"
        case {"months": int(count)} if abs(count) < _MAX_PERIOD_COUNT:
            unit = "mo"
        case _:
            raise _ArgumentError("timediff must be a period, such as `!expr lubridate::weeks(1)`")
    horizon = _get_column(file, check, "horizon_colname", "horizon") if has_horizon else None
    steps = pl.lit(1) if horizon is None else pl.lit(parse_column(horizon, "integer"))
    offsets = (steps.cast(pl.Int64) * count).clip(-_MAX_PERIOD_COUNT, _MAX_PERIOD_COUNT).cast(pl.String) + unit
    dates = {"_start": parse_column(start, "Date"), "_end": parse_column(end, "Date")}
    for column, parsed in zip((start, end), dates.values(), strict=True):
        if parsed.null_count() > column.null_count():
            raise _ArgumentError(f"{column.name} is not a date column")
    expected = pl.col("_start").dt.offset_by(offsets).cast(pl.String)
    rows = file.rows.with_columns(**dates).with_columns(_expected=expected, _horizon=horizon)
    return rows.filter(pl.col("_end").cast(pl.String) != pl.col("_expected"))


def find_misdated_lines(check: OptionalCheck, rows: pl.DataFrame) -> pl.Series:
    """Return the `LINE` of each row that fails `check`; none unless it is a well-formed check of dates."""
    with suppress(_ArgumentError):
        if _CHECKS.get(check.fn) is _check_time_difference and not check.skip_reason:
            return _find_misdated_rows(check, CheckedFile("", (), rows))[LINE]
    return rows[LINE].clear()


def _check_time_difference(report: Report, name: str, check: OptionalCheck, file: CheckedFile) -> None:
    rows = _find_misdated_rows(check, file)

    def describe(row: Row) -> str:
        given = f"{check.args['t0_colname']} {row['_start']}" + f" and horizon {row['_horizon']}" * bool(
            row["_horizon"]
        )
        return f"'{row['_end']}' must be {row['_expected']}, given {given}"

    report.add_row_failures(name, rows, str(check.args["t1_colname"]), describe)


def _build_population_scope(check: OptionalCheck, rules: RoundRules) -> pl.Expr:
    """Build a predicate for the rows of the check's `targets`: one mapping of target keys, or a list of them."""
    if not (argument := check.args.get("targets")):
        return pl.lit(True)
    predicates = []
    targets: list[Any] = argument if isinstance(argument, list) else [argument]
    listed = [meta.target_keys for task in rules.definition.model_tasks for meta in task.target_metadata]
    for keys in targets:
        if not keys or keys not in listed or not set(keys).issubset(rules.task_columns):
            raise _ArgumentError(f"targets has {quote_value(keys)}, which is not the target_keys of a target")
        predicates.append(
            pl.all_horizontal(is_listed(key, [format_listed_value(value)]) for key, value in keys.items())
        )
    return pl.any_horizontal(predicates)


def build_population_limit(check: OptionalCheck, rules: RoundRules) -> pl.Expr:
    """Build an expression for the largest count that passes `check` in each row; null where it sets no limit."""
    with suppress(_ArgumentError):
        if check.populations and (column := str(check.args.get("location_col", "location"))) in rules.task_columns:
            population = pl.col(column).replace_strict(check.populations, default=None, return_dtype=pl.Float64)
            return pl.when(_build_population_scope(check, rules)).then(population - 1)
    return pl.lit(None, pl.Float64)


def _check_population(report: Report, name: str, check: OptionalCheck, file: CheckedFile) -> None:
    column = _get_column(file, check, "location_col", "location").name
    assert file.rows is not None and file.rules
    rows = file.rows.filter(_build_population_scope(check, file.rules))
    if rows.is_empty():
        return
    if check.populations is None:
        raise _ArgumentError("popn_file_path is not a readable table with the columns location_col and popn_col")
    population = pl.col(column).replace_strict(check.populations, default=None, return_dtype=pl.Float64)
    rows = rows.with_columns(_population=population, _count=parse_column(rows["value"], "double"))
    unknown = rows.filter(pl.col("_population").is_null()).unique(column, keep="first", maintain_order=True)
    report.add_row_failures(
        name, unknown, column, lambda row: f"the hub lists no population for {quote_value(row[column])}"
    )

    def describe(row: Row) -> str:
        return f"{row['value']} is not below the population of {quote_value(row[column])}, {row['_population']:.0f}"

    report.add_row_failures(name, rows.filter(pl.col("_count") >= pl.col("_population")), "value", describe)


def _check_team_model_count(report: Report, name: str, check: OptionalCheck, file: CheckedFile) -> None:
    if not isinstance(limit := check.args.get("n_max", 2), int | float):
        raise _ArgumentError("n_max must be a number")
    team = file.model_id.partition("-")[0]
    models = sorted(model for model in {*file.hub_model_ids, file.model_id} if model.partition("-")[0] == team)
    if len(models) > limit:
        report.add_failure(
            name, f"team {team} has {len(models)} models ({describe_values(models)}); the limit is {limit:g}"
        )


_CHECKS: Mapping[str, Callable[[Report, str, OptionalCheck, CheckedFile], None]] = {
    "opt_check_tbl_col_timediff": _check_time_difference,
    HORIZON_CHECK: _check_time_difference,
    POPULATION_CHECK: _check_population,
    "opt_check_metadata_team_max_model_n": _check_team_model_count,
}
