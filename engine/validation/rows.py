"""Checks of a submission's columns, task values and forecast values."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from hubscore.engine.hub.model_tasks import OUTPUT_COLUMNS, ModelTaskRules, RoundRules, is_listed
from hubscore.engine.hub.output_spec import NUMBER_PATTERN, OutputSpec
from hubscore.engine.validation.report import (
    LINE,
    MAX_MESSAGES_PER_CHECK,
    Report,
    Row,
    describe_task,
    describe_values,
    quote_value,
)
from hubscore.engine.validation.tables import MAX_INTEGER, parse_column

NUMBER = "_number"  # `value`, parsed
PMF_TOLERANCE = 2**-26  # that of R's all.equal


@dataclass(frozen=True)
class OutputRows:
    """The rows of one output type that one model task lists."""

    task: ModelTaskRules
    output_type: str
    rows: pl.DataFrame

    @property
    def spec(self) -> OutputSpec:
        return self.task.outputs[self.output_type]


def get_allowed_ids(output_type: str, spec: OutputSpec) -> list[str | None] | None:
    """Return the allowed texts of `output_type_id`, or None for samples, whose ids are arbitrary from schema v3."""
    if output_type in ("mean", "median"):
        return [None]
    return None if output_type == "sample" and not spec.listed_ids else list(spec.listed_ids.values())


def check_round_column(report: Report, rows: pl.DataFrame, column: str, round_id: str) -> None:
    if column not in rows:
        names = rows.columns[:-1]
        hint = ": fields must be separated by commas" if len(names) == 1 and column in names[0] else ""
        report.add_failure("valid_round_id_col", f"there is no column {column}, only {describe_values(names)}{hint}")
        report.stop("unique_round_id", f"without the column {column}, the rows have no round")
    if rows.is_empty():
        report.stop("unique_round_id", "the file has no rows")
    others = rows.filter(pl.col(column).ne_missing(round_id)).unique(column, keep="first", maintain_order=True)
    check = "match_round_id" if rows[column].n_unique() == 1 else "unique_round_id"
    detail = f"is not the round in the file name, {round_id}"
    report.add_row_failures(check, others, column, lambda row: f"{quote_value(row[column])} {detail}")
    report.stop_if_failed(check)


def check_column_names(report: Report, rows: pl.DataFrame, rules: RoundRules) -> None:
    expected, actual = [*rules.task_columns, *OUTPUT_COLUMNS], rows.columns[:-1]
    for name in expected:
        if name not in actual:
            report.add_failure("colnames", "the column is missing", column=name)
    for name in actual:
        if name not in expected:
            report.add_failure("colnames", "tasks.json does not list this column", column=name or "without a name")
    report.stop_if_failed("colnames")
    if rows.is_empty():
        report.stop("valid_vals", "the file has no rows")


def match_model_tasks(report: Report, rows: pl.DataFrame, rules: RoundRules) -> list[OutputRows]:
    """Run `valid_vals`, and return the rows of each model task and output type, even if there are none."""
    rows = rows.with_columns(parse_column(rows["value"], "double").alias(NUMBER))
    outputs = []
    for task in rules.model_tasks:
        task_rows = rows.filter(task.build_predicate(rules.key_columns))
        for output_type, spec in task.outputs.items():
            ids = get_allowed_ids(output_type, spec)
            has_id = pl.lit(True) if ids is None else is_listed("output_type_id", ids)
            outputs.append(OutputRows(task, output_type, task_rows.filter(has_id, output_type=output_type)))
    matched_lines = pl.concat([rows[LINE].clear(), *(output.rows[LINE] for output in outputs)])
    unmatched = rows.filter(~pl.col(LINE).is_in(matched_lines.implode()))
    described = set()
    # Many rows usually share one cause, so each cause is reported once.
    for row in unmatched.head(100 * MAX_MESSAGES_PER_CHECK).iter_rows(named=True):
        column, detail = _explain_mismatch(row, rules)
        if (column, detail) not in described:
            described.add((column, detail))
            report.add_failure("valid_vals", detail, row[LINE], column)
    report.count_more_failures("valid_vals", len(unmatched) - len(described))
    report.stop_if_failed("valid_vals")
    return outputs


def _explain_mismatch(row: Row, rules: RoundRules) -> tuple[str, str]:
    """Return the first column that leaves no model task for `row`, and the reason."""
    tasks: Sequence[ModelTaskRules] = rules.model_tasks
    context: list[str] = []
    for column in (*sorted(rules.key_columns, key=lambda name: name != "target"), "output_type", "output_type_id"):
        allowed = [_list_allowed_values(task, column, row) for task in tasks]
        remaining = [task for task, values in zip(tasks, allowed, strict=True) if row[column] in values]
        if not remaining:
            values = list(dict.fromkeys(value for values in allowed for value in values))
            scope = f" with {describe_task(row, context)}" if any(row[name] for name in context) else ""
            return (
                column,
                f"tasks.json does not list {quote_value(row[column])}{scope}; {_suggest(row[column], values)}",
            )
        context += [column] * (len(remaining) < len(tasks) or column == "output_type")
        tasks = remaining
    raise AssertionError("the row matches a model task")


def _list_allowed_values(task: ModelTaskRules, column: str, row: Row) -> Sequence[str | None]:
    if column == "output_type_id":
        return get_allowed_ids(row["output_type"], task.outputs[row["output_type"]]) or ()
    return list(task.outputs) if column == "output_type" else task.allowed[column]


def _suggest(text: str | None, allowed: Sequence[str | None]) -> str:
    """Name the listed spelling of `text`, or else some of the listed values."""

    def fold(value: str) -> str | float:
        return float(value) if NUMBER_PATTERN.fullmatch(value.strip()) else value.strip().casefold()

    listed = [value for value in allowed if value is not None]
    if text is not None:
        if equal := [value for value in listed if fold(value) == fold(text)]:
            return f"values are compared as text, so write {quote_value(equal[0])}"
        if isinstance(fold(text), str) and (close := difflib.get_close_matches(text[:80], listed[:500], 1, 0.92)):
            return f"the closest listed value is {quote_value(close[0])}"
    return f"it lists {describe_values(allowed)}"


def check_derived_values(report: Report, rows: pl.DataFrame, rules: RoundRules) -> None:
    for name in rules.derived_columns:
        unlisted = rows.filter(~is_listed(name, rules.get_allowed_values(name)))
        for line, value in unlisted.unique(name, keep="first", maintain_order=True).select(LINE, name).iter_rows():
            report.add_failure("derived_task_id_vals", f"tasks.json does not list {quote_value(value)}", line, name)


def check_unique_rows(report: Report, rows: pl.DataFrame, rules: RoundRules) -> None:
    """Unlike R, this also refuses a repeated row with another value, since the forecast is then ambiguous."""
    keys = [*rules.task_columns, "output_type", "output_type_id"]
    repeated = rows.with_columns(_first=pl.col(LINE).first().over(keys)).filter(pl.col(LINE) != pl.col("_first"))
    detail = f"has the same task, output type and id as {report.position_unit}"
    report.add_row_failures("rows_unique", repeated, None, lambda row: f"the row {detail} {row['_first']}")


def check_values(report: Report, output: OutputRows) -> None:
    spec, number = output.spec, pl.col(NUMBER)
    violations = [(~number.is_finite().fill_null(False), "is not a finite number")]
    if spec.minimum is not None:
        violations.append((number < spec.minimum, f"is below the minimum, {spec.minimum:g}"))
    if spec.maximum is not None:
        violations.append((number > spec.maximum, f"is above the maximum, {spec.maximum:g}"))
    if spec.integer:
        violations.append(
            (number != number.round(), f"is not an integer, as these {output.output_type} values must be")
        )
        violations.append((number.abs() > MAX_INTEGER, f"is too large for a 32-bit integer, at most {MAX_INTEGER}"))
    reason = pl.coalesce(pl.when(is_violated).then(pl.lit(text)) for is_violated, text in violations)
    invalid = output.rows.with_columns(_reason=reason).drop_nulls("_reason")
    report.add_row_failures(
        "value_col_valid", invalid, "value", lambda row: f"{quote_value(row['value'])} {row['_reason']}"
    )


def get_increasing_ids(output_type: str, spec: OutputSpec) -> list[str]:
    """Return the ids along which values must not decrease. R instead always takes the order of `listed_ids`."""
    ids = list(spec.listed_ids.values())
    is_numeric = all(map(NUMBER_PATTERN.fullmatch, ids))
    return sorted(ids, key=float) if is_numeric and (output_type == "quantile" or not spec.order) else ids


def check_non_decreasing(report: Report, output: OutputRows, rules: RoundRules) -> None:
    def describe(row: Row) -> str:
        previous = f"{row['_previous_value']} at {row['_previous_id']} ({report.position_unit} {row['_previous_line']})"
        return f"{output.output_type} values decrease from {previous} to {row['value']} at {row['output_type_id']}"

    listed, increasing = list(output.spec.listed_ids.values()), get_increasing_ids(output.output_type, output.spec)
    decreases = _find_decreases(output.rows, increasing, rules)
    report.add_row_failures("value_col_non_desc", decreases, "value", describe)
    if decreases.is_empty() and listed != increasing and len(_find_decreases(output.rows, listed, rules)):
        detail = (
            f"the {output.output_type} values increase, but R's hubValidations refuses this file: it orders the ids "
            f"as tasks.json lists them, required before optional ({describe_values(listed)})"
        )
        report.add_warning("value_col_non_desc", detail)


def _find_decreases(rows: pl.DataFrame, ids: list[str], rules: RoundRules) -> pl.DataFrame:
    ordered = rows.filter(pl.col(NUMBER).is_finite()).sort(pl.col("output_type_id").cast(pl.Enum(ids)), NUMBER)
    sources = {
        "_previous": NUMBER,
        "_previous_value": "value",
        "_previous_id": "output_type_id",
        "_previous_line": LINE,
    }
    keys = [*rules.task_columns, "output_type"]
    shifted = ordered.with_columns(pl.col(source).shift().over(keys).alias(name) for name, source in sources.items())
    return shifted.filter(pl.col(NUMBER) < pl.col("_previous")).sort(LINE)


def check_pmf_sums(report: Report, output: OutputRows, rules: RoundRules) -> None:
    sums = output.rows.group_by(*rules.task_columns, "output_type").agg(pl.min(LINE), pl.sum(NUMBER))
    invalid = sums.filter((pl.col(NUMBER) - 1).abs() > PMF_TOLERANCE).sort(LINE)

    def describe(row: Row) -> str:
        return f"the pmf of {describe_task(row, rules.key_columns)} sums to {row[NUMBER]:.12g}, not 1"

    report.add_row_failures("value_col_sum1", invalid, "value", describe)


def iter_submitted(outputs: Sequence[OutputRows], *output_types: str) -> Iterator[OutputRows]:
    return (output for output in outputs if output.output_type in output_types and len(output.rows))
