"""The check `req_vals`, and the search for incomplete rows that the submission writer shares.

A set of rows is complete if replacing one column of any row by a required value gives another of its rows. That implies
every combination of required values, without expanding the grid of combinations.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import polars as pl

from hubscore.engine.hub.columns import TARGET_DATE_COLUMNS
from hubscore.engine.hub.model_tasks import ModelTaskRules, RoundRules
from hubscore.engine.validation.report import LINE, Report, Row, describe_task, describe_values
from hubscore.engine.validation.rows import OutputRows, get_allowed_ids

_ID_COLUMNS = ("output_type", "output_type_id")


@dataclass(frozen=True)
class _Requirement:
    """Rows of one model task that are judged together."""

    task: ModelTaskRules
    outputs: list[OutputRows]
    is_mandatory: bool  # whether their absence is a failure, if the model task requires a value of every column


@dataclass(frozen=True)
class Gap:
    """Groups of rows that lack required values of `columns`."""

    columns: tuple[str, ...]
    required: list[tuple[str | None, ...]]
    groups: pl.DataFrame  # the other columns, the lists `_lines` and `_present` (indices into `required`), and `LINE`


def _list_requirements(outputs: Sequence[OutputRows], rules: RoundRules) -> Iterator[_Requirement]:
    if rules.schema_major_version >= 4:
        # Each output type is judged alone. One that is submitted or required in any model task counts in all.
        active = {output.output_type for output in outputs if len(output.rows) or output.spec.is_required}
        yield from (_Requirement(output.task, [output], True) for output in outputs if output.output_type in active)
        return
    for task in rules.model_tasks:
        own = [output for output in outputs if output.task is task]
        if required := [output for output in own if output.spec.is_required]:
            yield _Requirement(task, required, True)
            yield from (_Requirement(task, [output], False) for output in own if not output.spec.is_required)


def _list_required_ids(output: OutputRows) -> list[tuple[str | None, ...]]:
    if get_allowed_ids(output.output_type, output.spec) in (None, [None]):
        return [(output.output_type, None)]
    return [(output.output_type, output.spec.listed_ids[id_]) for id_ in output.spec.required]


def _blank_sample_ids(output: OutputRows) -> pl.DataFrame:
    has_arbitrary_ids = get_allowed_ids(output.output_type, output.spec) is None
    return output.rows.with_columns(output_type_id=pl.lit(None, pl.String)) if has_arbitrary_ids else output.rows


def find_gaps(outputs: Sequence[OutputRows], rules: RoundRules) -> Iterator[Gap]:
    """Yield the groups of rows that lack a required value."""
    all_columns = [*rules.key_columns, *_ID_COLUMNS]
    for requirement in _list_requirements(outputs, rules):
        rows = pl.concat(map(_blank_sample_ids, requirement.outputs))
        required: dict[tuple[str, ...], list[tuple[str | None, ...]]]
        required = {(name,): list(product(requirement.task.required[name])) for name in rules.key_columns}
        ids = [ids for output in requirement.outputs if requirement.is_mandatory for ids in _list_required_ids(output)]
        for columns, values in {**required, _ID_COLUMNS: ids}.items():
            if values and len(rows) and len(groups := _find_incomplete_groups(rows, all_columns, columns, values)):
                yield Gap(columns, values, groups)


def _find_incomplete_groups(
    rows: pl.DataFrame, all_columns: list[str], columns: Collection[str], required: list[tuple[str | None, ...]]
) -> pl.DataFrame:
    indices = pl.DataFrame(required, dict.fromkeys(columns, pl.String), orient="row").with_row_index("_present")
    others = [name for name in all_columns if name not in columns]
    marked = rows.select(*all_columns, LINE).join(indices, list(columns), "left", nulls_equal=True)
    groups = marked.group_by(*others, _all=pl.lit(0)).agg(
        pl.col("_present").drop_nulls().unique(), pl.min(LINE), _lines=LINE
    )
    return groups.filter(pl.col("_present").list.len() < len(required)).drop("_all").sort(LINE)


def list_absent_outputs(outputs: Sequence[OutputRows], rules: RoundRules) -> list[OutputRows]:
    """Return the outputs that have no rows, although their model task requires a value of every column."""
    absent: list[OutputRows] = []
    for requirement in _list_requirements(outputs, rules):
        is_empty = not any(len(output.rows) for output in requirement.outputs)
        if is_empty and requirement.is_mandatory and all(map(requirement.task.required.get, rules.key_columns)):
            absent += filter(_list_required_ids, requirement.outputs)
    return absent


def check_required_values(report: Report, outputs: Sequence[OutputRows], rules: RoundRules) -> None:
    for output in list_absent_outputs(outputs, rules):
        example = describe_task({name: output.task.required[name][0] for name in rules.key_columns}, rules.key_columns)
        report.add_failure(
            "req_vals", f"the required {output.output_type} rows are missing, such as those of {example}"
        )
    for gap in find_gaps(outputs, rules):
        _report_gap(report, gap, rules)


def _report_gap(report: Report, gap: Gap, rules: RoundRules) -> None:
    others = [name for name in (*rules.key_columns, *_ID_COLUMNS) if name not in gap.columns]
    hint = ""
    if gap.columns == ("horizon",) and (dates := [name for name in others if name in TARGET_DATE_COLUMNS]):
        hint = f". If {dates[0]} follows from horizon, it must be among the hub's derived_task_ids"
    # A missing task is reported once, not once for each of its ids.
    others = [name for name in others if name != "output_type_id"]
    groups = gap.groups.unique(others, keep="first", maintain_order=True) if others else gap.groups

    def describe(row: Row) -> str:
        missing = [values for index, values in enumerate(gap.required) if index not in row["_present"]]
        if gap.columns == _ID_COLUMNS:
            output_type, ids = missing[0][0], [id_ for type_, id_ in missing if type_ == missing[0][0] and id_]
            expected = f"{output_type} ids {describe_values(ids)}" if ids else f"output type {output_type}"
        else:
            expected = f"{gap.columns[0]} {describe_values(values[0] for values in missing)}"
        return f"the rows of {describe_task(row, others)} lack the required {expected}{hint}"

    report.add_row_failures("req_vals", groups, gap.columns[-1], describe)
