"""Validation across the rows of a forecast: duplicates, monotonicity, probabilities and bounds."""

import re

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Ints
from hubscore.engine.categorical import build_row_keys
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.output_spec import NUMBER_PATTERN, OutputSpec
from hubscore.engine.ingestion.table_validator import TableValidator
from hubscore.schemas.errors import MAX_ISSUES
from hubscore.schemas.options import PROBABILITY_TYPES

PMF_TOLERANCE = 1e-3
_MONOTONIC_TOLERANCE = 1e-12  # a smaller relative decrease is rounding error, not quantile crossing
_SORTABLE_ID_PATTERN = re.compile(NUMBER_PATTERN.pattern + r"|\d{4}-\d\d-\d\d|EW\d{6}")
_Specs = list[OutputSpec | None]


def validate_forecasts(table: TableValidator, order: Ints, starts: Ints, config: HubConfig) -> int:
    """Flag invalid rows, and return the number whose only error is violating the bounds in tasks.json.

    `order` sorts the rows by forecast, then id; `starts` has each forecast's first index in that order.
    """
    output_types, id_codes = table.text["output_type"], table.text["output_type_id"].codes[order]
    valid = ~table.is_invalid[order]
    has_previous = np.concatenate([[False], valid[1:] & valid[:-1]])
    has_previous[starts] = False

    duplicates = np.flatnonzero(has_previous[1:] & (id_codes[1:] == id_codes[:-1]))
    first = dict(zip(order[duplicates[:MAX_ISSUES] + 1].tolist(), order[duplicates[:MAX_ISSUES]].tolist(), strict=True))
    table.flag_rows(order[duplicates + 1], "output_type_id", lambda row: _describe_duplicate(table, row, first[row]))
    has_previous[duplicates + 1] = False

    specs, spec_ids = _get_output_specs(table, order[starts], config)
    _check_monotonic(table, order, starts, has_previous, specs, spec_ids)
    if set(output_types.labels) & set(PROBABILITY_TYPES):
        _check_probabilities(table, order, starts)
    prior_errors = table.error_count
    if specs:
        _check_bounds(table, order, starts, specs, spec_ids)
    return table.error_count - prior_errors


def _get_output_specs(table: TableValidator, first_rows: Ints, config: HubConfig) -> tuple[_Specs, Ints]:
    """Return the distinct output specs of the file, and each forecast's index into them."""
    if not config.rules.rounds:
        return [], first_rows[:0]
    columns = [table.text.get(name or "") for name in (config.target_column, config.round_column, "output_type")]
    model_tasks = _find_model_tasks(table, first_rows, config)
    codes = [(column.codes[first_rows], len(column.labels)) for column in columns if column]
    codes.append((model_tasks, int(model_tasks.max(initial=0)) + 1))
    _, examples, spec_ids = np.unique(build_row_keys(codes, len(first_rows)), True, True)
    labels = ([column[row] if column else None for column in columns] for row in first_rows[examples].tolist())
    pairs = zip(labels, model_tasks[examples].tolist(), strict=True)
    specs = [config.get_output_spec(target, round_, str(type_), number) for (target, round_, type_), number in pairs]
    return specs, spec_ids


def _find_model_tasks(table: TableValidator, rows: Ints, config: HubConfig) -> Ints:
    numbers, types = np.zeros(len(rows), np.int64), table.text["output_type"]
    for output_type in config.rules.split_output_types.intersection(types.labels):
        has_type = types.build_mask(lambda label: label == output_type)[rows]  # noqa: B023
        tasks = pl.DataFrame(
            [table.text[name].to_series(name)[rows[has_type]] for name in get_task_columns(table.text)]
        )
        numbers[has_type] = config.rules.find_model_tasks(tasks, output_type)
    return numbers


def _check_monotonic(
    table: TableValidator, order: Ints, starts: Ints, has_previous: Bools, specs: _Specs, spec_ids: Ints
) -> None:
    """Flag decreasing quantile and cdf values. Thresholds use the order in tasks.json, else their natural order."""
    types, ids = table.text["output_type"], table.text["output_type_id"]
    has_order = None
    if specs and "cdf" in types.labels:
        rank_maps = [{id_: rank for rank, id_ in enumerate(spec.order if spec else ())} for spec in specs]
        ranks = np.array([[rank_map.get(id_ or "", -1) for id_ in ids.labels] for rank_map in rank_maps])
        forecast = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
        is_cdf = types.build_mask(lambda type_: type_ == "cdf")[order]
        rank = np.where(is_cdf, ranks[spec_ids[forecast], ids.codes[order]], -1)
        has_order = (np.minimum.reduceat(rank, starts) >= 0)[forecast]
        order = order[np.lexsort((np.where(has_order, rank, 0), forecast))]
        valid = ~table.is_invalid[order]
        has_previous = np.concatenate([[False], valid[1:] & valid[:-1] & (forecast[1:] == forecast[:-1])])
    values = table.values[order]
    drops = np.flatnonzero(has_previous[1:] & (values[1:] < values[:-1]))
    if len(drops):
        # The order of other thresholds, such as week names, is unknown.
        ordered = ids.build_mask(lambda id_: bool(_SORTABLE_ID_PATTERN.fullmatch(id_ or "")))
        must_increase = (types.build_mask(lambda type_: type_ in ("quantile", "cdf")) & ordered)[order[drops]]
        must_increase |= False if has_order is None else has_order[drops]
        is_significant = values[drops] - values[drops + 1] > _MONOTONIC_TOLERANCE * np.abs(values[drops])
        drops = drops[must_increase & is_significant]
    previous = dict(zip(order[drops[:MAX_ISSUES] + 1].tolist(), order[drops[:MAX_ISSUES]].tolist(), strict=True))
    table.flag_rows(order[drops + 1], "value", lambda row: _describe_decrease(table, row, previous[row]))


def _check_bounds(table: TableValidator, order: Ints, starts: Ints, specs: _Specs, spec_ids: Ints) -> None:
    low, high = np.array([spec.bounds if spec else (-np.inf, np.inf) for spec in specs]).T
    values = table.values[order]
    if ((np.fmin.reduceat(values, starts) < low[spec_ids]) | (np.fmax.reduceat(values, starts) > high[spec_ids])).any():
        row_specs = np.repeat(spec_ids, np.diff(starts, append=len(order)))
        outside = np.flatnonzero(((values < low[row_specs]) | (values > high[row_specs])) & ~table.is_invalid[order])
        reported = ((int(order[i]), values[i], specs[row_specs[i]]) for i in outside[:MAX_ISSUES].tolist())
        messages = {row: f"{x:.15g} is {spec.describe_violated_bound(x)}" for row, x, spec in reported if spec}
        table.flag_rows(order[outside], "value", messages.__getitem__)


def _check_probabilities(table: TableValidator, order: Ints, starts: Ints) -> None:
    types, values = table.text["output_type"], table.values
    out_of_range = types.build_mask(lambda type_: type_ in PROBABILITY_TYPES) & ((values < 0) | (values > 1 + 1e-9))
    out_of_range &= ~table.is_invalid
    table.flag_rows(out_of_range, "value", lambda row: f"{values[row]:.15g} is not a probability from 0 to 1")
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.add.reduceat(values[order], starts)
    bad_sum = types.build_mask(lambda type_: type_ == "pmf")[order[starts]] & (np.abs(sums - 1) > PMF_TOLERANCE + 1e-12)
    total = dict(zip(order[starts[bad_sum]].tolist(), sums[bad_sum].tolist(), strict=True))
    table.flag_rows(order[starts[bad_sum]], "value", lambda row: f"the pmf sums to {total[row]:.6g}, not 1")


def _describe_duplicate(table: TableValidator, row: int, other: int) -> str:
    id_ = table.text["output_type_id"][row]
    return f"duplicate of line {table.get_line_number(other)}" + (f" for output_type_id {id_!r}" if id_ else "")


def _describe_decrease(table: TableValidator, row: int, previous: int) -> str:
    ids, values = table.text["output_type_id"], table.values
    return (
        f"decreasing {table.text['output_type'][row]} values: {values[previous]:.15g} at {ids[previous]} "
        f"(line {table.get_line_number(previous)}), then {values[row]:.15g} at {ids[row]}"
    )
