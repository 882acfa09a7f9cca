"""Matching of tasks to their observations as of any date, and detection of observations in the wrong units."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.hub.columns import format_value, parse_series
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_versions import (
    get_observation_key,
    get_observation_task_columns,
    select_latest_versions,
)
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import NUMERIC_TYPES, PROBABILITY_TYPES, OutputType

_MATCH_COLUMNS = {"_task": pl.UInt32, "output_type_id": pl.String, "oracle_value": pl.Float64}
# A row is valid on `[_from, _to)`, where null means never. The lowest `_rank` takes precedence. `_date` is the task's
# target date, and `_is_dated` is false for a version without `as_of`.
_VERSION_SCHEMA = pl.Schema(
    {**_MATCH_COLUMNS, "_rank": pl.Int64, "_from": pl.Date, "_to": pl.Date, "_date": pl.Date, "_is_dated": pl.Boolean}
)
_FROM, _TO, _IS_DATED = pl.col("_from"), pl.col("_to"), pl.col("_is_dated")


@dataclass(frozen=True)
class KnownObservations:
    """The observations that a round could have used."""

    rows: pl.DataFrame  # as returned by `ObservationMatches.get_snapshot`
    has_final_values: bool  # whether some have no versions, so that they include revisions made after the deadline


class ObservationMatches:
    """All versions of the observations of a set of tasks. Create it with `match_observations`."""

    def __init__(
        self, tasks: pl.DataFrame, oracle: pl.DataFrame, series: pl.DataFrame, config: HubConfig, as_of: date | None
    ) -> None:
        self._tasks, self._series, self._config, self._as_of = tasks, series, config, as_of
        self._oracle_ends = _get_last_release_dates(tasks, oracle, config)
        self._oracle_rows = _match_oracle(tasks, oracle, config)
        self._series_only_rows = _match_versions(tasks, series, config, "time series", self._oracle_ends.is_null())

    @cached_property
    def _superseded_rows(self) -> pl.DataFrame:
        """The time series' versions for the targets that the oracle has too. Only a dated query needs them."""
        with suppress(InvalidInputError):  # the oracle suffices, so a series that cannot be matched is no error
            needed = self._oracle_ends.is_not_null()
            return _match_versions(self._tasks, self._series, self._config, "time series", needed)
        return _VERSION_SCHEMA.to_frame()

    def get_snapshot(self) -> pl.DataFrame:
        """Return `output_type_id` and `oracle_value` by `_task` (the task's row index), as they stood on `as_of`.

        The oracle decides its targets. Until its last release, the time series serves for the tasks that it lacks.
        """
        rows = pl.concat([self._oracle_rows, self._series_only_rows])
        if not self._as_of:
            return _select_lowest(rows.filter(_TO.is_null()), "_rank").select(list(_MATCH_COLUMNS))
        # An oracle without versions has final values, so it is as recent as the time series' last release.
        series_ends = _get_last_release_dates(self._tasks, self._series, self._config)
        is_undated = self._oracle_ends == date.min
        is_early = (series_ends.zip_with(is_undated, self._oracle_ends) > self._as_of).fill_null(False)
        is_hidden = pl.lit(is_early & is_undated).gather(pl.col("_task"))
        earlier = self._superseded_rows.filter(is_early.gather(self._superseded_rows["_task"]))
        rows = pl.concat([rows.filter(~is_hidden), earlier.with_columns(pl.col("_rank") + len(NUMERIC_TYPES) + 1)])
        return _select_lowest(rows.filter(_is_valid_on(self._as_of)), "_rank").select(list(_MATCH_COLUMNS))

    @cached_property
    def _released_rows(self) -> pl.DataFrame:
        """Both sources' rows, less a source's final values for a task of which the other has versions."""
        sources = self._oracle_rows, pl.concat([self._series_only_rows, self._superseded_rows])
        rows = pl.concat(frame.with_columns(_source=pl.lit(index)) for index, frame in enumerate(sources))
        return rows.filter(_IS_DATED.any().over("_task", "_source") | ~_IS_DATED.any().over("_task"))

    def get_known(self, deadline: date, round_date: date) -> KnownObservations:
        """Return each task's last version that was released by `deadline`, if its target date is earlier."""
        cutoff = min(deadline, self._as_of or deadline)
        # A window may close just after the round's date, too soon for that date's value to have been published.
        latest_date = pl.when(_IS_DATED).then(deadline).otherwise(min(deadline, round_date))
        rows = self._released_rows.filter(_is_valid_on(cutoff), (pl.col("_date") < latest_date).fill_null(True))
        if rows["_source"].n_unique() > 1:
            rows = _select_lowest(rows.filter(_FROM.max().over("_task") == _FROM), "_source")
        rows = _select_lowest(rows, "_rank")
        return KnownObservations(rows.select(list(_MATCH_COLUMNS)), not rows["_is_dated"].all())


def _is_valid_on(day: date) -> pl.Expr:
    return (day >= _FROM) & (day < _TO).fill_null(True)


def _select_lowest(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """Keep each task's rows that have its lowest value of `column`."""
    return rows.filter(pl.col(column) == pl.col(column).min().over("_task")) if rows[column].n_unique() > 1 else rows


def match_observations(
    tasks: pl.DataFrame, hub: Hub, output_type: OutputType, as_of: date | None = None
) -> ObservationMatches:
    """Match each task to the oracle and the time series. Versions after `as_of` are hidden."""
    config, oracle = hub.config, filter_compatible_rows(hub.observations.oracle, output_type)
    series = filter_compatible_rows(hub.observations.series, output_type)
    if len(series) and len(oracle) and oracle["oracle_value"].has_nulls():
        oracle = _drop_withdrawn_targets(oracle, config)
    if len(series) and len(oracle) and not _has_unambiguous_targets(series, hub):
        series = series.clear()
    return ObservationMatches(tasks, oracle, series, config, as_of)


def _match_oracle(tasks: pl.DataFrame, oracle: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Match on all shared columns, or by date if the oracle repeats each date's value across rounds or horizons."""
    rows = _match_versions(tasks, oracle, config, "oracle")
    origins = [name for name in (config.round_column, "horizon") if name and name in oracle.columns]
    needed = ~pl.int_range(len(tasks), dtype=pl.UInt32, eager=True).is_in(rows["_task"].implode())
    if not (origins and config.find_date_column(set(oracle.columns) - {*origins}) and needed.any()):
        return rows
    group = [*get_target_key_columns(oracle, config), "output_type"]
    key = [name for name in get_observation_key(oracle) if name not in origins]
    # An oracle may list only a pmf's observed category, so whole observations are compared.
    content = pl.struct("output_type_id", "oracle_value").hash().sum()
    contents = select_latest_versions(oracle).group_by(*key, *origins).agg(_content=content)
    dates = contents.group_by(key).agg(_repeats=pl.len(), _values=pl.n_unique("_content"))
    groups = dates.group_by(group).agg(pl.max("_repeats", "_values")).filter(pl.col("_repeats") > 1, _values=1)
    by_date = oracle.join(groups, group, "semi", nulls_equal=True)
    if len(by_date) and "horizon" in origins and tasks.schema.get("horizon") == pl.Int64:
        # Hubs omit the horizons before their first in order to leave them unscored, as R then does.
        needed &= (tasks["horizon"] >= by_date["horizon"].cast(pl.Int64, strict=False).min()).fill_null(True)
    return pl.concat([rows, _match_versions(tasks, by_date, config, "oracle", needed, origins)])


def _drop_withdrawn_targets(oracle: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Drop the targets that have no current observation, so that the time series serves for them."""
    current, keys = select_latest_versions(oracle), get_target_key_columns(oracle, config)
    return oracle.join(current, keys, "semi", nulls_equal=True) if keys else oracle if len(current) else current


def filter_compatible_rows(versions: pl.DataFrame, output_type: OutputType) -> pl.DataFrame:
    """Return the rows that can score `output_type`, with a `_rank`: that type first, then other numeric types."""
    if versions.is_empty():
        return versions
    output_types = (output_type,) if output_type in PROBABILITY_TYPES else (output_type, *NUMERIC_TYPES)
    rank = versions["output_type"].fill_null("quantile").cast(pl.Enum(list(dict.fromkeys(output_types))), strict=False)
    ranked = versions.with_columns(_rank=rank.to_physical().cast(pl.Int64))
    return ranked.drop_nulls("_rank") if rank.has_nulls() else ranked


def get_target_key_columns(versions: pl.DataFrame, config: HubConfig) -> list[str]:
    """Return the columns that identify an observation's target."""
    names = dict.fromkeys([*config.rules.target_keys, config.target_column or ""])
    return [name for name in names if name in versions.columns and name in config.columns]


def _has_unambiguous_targets(series: pl.DataFrame, hub: Hub) -> bool:
    numeric = hub.inventory.filter_entries(pl.col("output_type").is_in(NUMERIC_TYPES))
    return bool(get_target_key_columns(series, hub.config)) or len(numeric.targets) < 2


def _get_last_release_dates(tasks: pl.DataFrame, versions: pl.DataFrame, config: HubConfig) -> pl.Series:
    """Return per task the last `as_of` of its target: `date.min` if it has none, and null if the target is absent."""
    if versions.is_empty():
        return pl.repeat(None, len(tasks), dtype=pl.Date, eager=True)
    keys = get_target_key_columns(versions, config)
    last = _parse_as_of_date(pl.col("as_of").max().fill_null(date.min.isoformat()))
    if not keys:
        return pl.repeat(versions.select(last).item(), len(tasks), dtype=pl.Date, eager=True)
    last_dates = _cast_to_schema(versions.group_by(keys).agg(_last=last), tasks.select(keys).schema)
    return tasks.select(keys).join(last_dates, keys, "left", nulls_equal=True, maintain_order="left")["_last"]


def _parse_as_of_date(as_of: pl.Expr) -> pl.Expr:
    return as_of.str.head(10).str.to_date("%Y-%m-%d")


def _cast_to_schema(rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Cast text columns to the forecasts' types, dropping rows that fail to parse, since they match no task."""
    for name, dtype in schema.items():
        if dtype != pl.String:
            typed = parse_series(rows[name], dtype)
            texts, rows = rows[name], rows.with_columns(typed)
            if typed.null_count() > texts.null_count():
                rows = rows.filter(typed.is_not_null() | texts.is_null())
    return rows


def _match_versions(
    tasks: pl.DataFrame,
    versions: pl.DataFrame,
    config: HubConfig,
    source: str,
    needed: pl.Series | None = None,
    ignored_columns: Collection[str] = (),
) -> pl.DataFrame:
    """Return one source's versions for the `needed` tasks, in `_VERSION_SCHEMA`."""
    if versions.is_empty() or (needed is not None and not needed.any()):
        return _VERSION_SCHEMA.to_frame()
    columns, dates = get_observation_task_columns(versions.columns), config.get_target_dates(tasks)
    keys = tasks.select(name for name in columns if name in tasks.columns and name not in ignored_columns)
    date_column = config.find_date_column(columns)
    # An observation with a round and a horizon identifies one task, even without a target date.
    is_keyed_by_round = {config.round_column, "horizon"} <= set(keys.columns) and dates.null_count() == len(dates)
    if date_column and not is_keyed_by_round and (date_column not in keys.columns or keys[date_column].has_nulls()):
        keys = keys.with_columns(dates.alias(date_column))
    shared, target = keys.columns, config.target_column
    if not shared:
        raise InvalidInputError(f"the {source} has none of the task columns {', '.join(tasks.columns)}")
    if target and not get_target_key_columns(versions, config) and tasks[target].n_unique() > 1:
        targets = ", ".join(tasks[target].unique().sort().drop_nulls().cast(pl.String))
        cause = f"the {source} has no {target} column"
        raise InvalidInputError(f"{cause}, so it cannot score several ({targets}): filter on one")

    rows, extra = _cast_to_schema(versions, keys.schema), [name for name in columns if name not in shared]
    keys = keys.with_columns(_date=dates).with_row_index("_task")
    matched = (keys if needed is None else keys.filter(needed)).join(rows, on=shared, nulls_equal=True)
    as_of, observation = pl.col("as_of"), ["_task", "_rank", *extra]
    # A version without as_of becomes valid the day after its target date.
    valid_from = _parse_as_of_date(as_of).fill_null(pl.col("_date").dt.offset_by("1d"))
    matched = matched.with_columns(_from=valid_from, _to=pl.lit(None, pl.Date), _is_dated=as_of.is_not_null())
    if matched["as_of"].n_unique() > 1:
        intervals = matched.select(*observation, as_of).unique().sort(*observation, as_of)
        has_successor = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift(-1)) for name in observation)
        intervals = intervals.with_columns(_to=pl.when(has_successor).then(_parse_as_of_date(as_of.shift(-1))))
        matched = matched.drop("_to").join(intervals, [*observation, "as_of"], nulls_equal=True)
    matched = matched.drop_nulls("oracle_value")
    if extra:
        _require_no_conflicts(matched.filter(_TO.is_null()), shared, extra)
    return matched.select(_VERSION_SCHEMA.names())


def _require_no_conflicts(rows: pl.DataFrame, shared: list[str], extra: list[str]) -> None:
    rows = rows.unique(["_task", "_rank", "output_type_id", "oracle_value"])
    conflicts = rows.filter(rows.select("_task", "_rank", "output_type_id").is_duplicated()).sort("_task")
    if len(conflicts):
        task = ", ".join(f"{name} {conflicts[name][0]}" for name in shared)
        columns = ", ".join(extra)
        raise InvalidInputError(f"conflicting observations for {task}: they differ by {columns}, which forecasts lack")


def build_observed_array(
    matches: pl.DataFrame, task_count: int, output_type: OutputType, ids: tuple[str, ...]
) -> Floats:
    """Return observations as `(task, 1)`, or `(task, id)` for pmf and cdf. Rows of unobserved tasks are NaN."""
    if output_type not in PROBABILITY_TYPES:
        observed = np.full((task_count, 1), np.nan)
        observed[matches["_task"].to_numpy(), 0] = matches["oracle_value"].to_numpy()
        return observed
    matches = matches.filter(pl.col("output_type_id").is_in(ids))
    column = matches["output_type_id"].cast(pl.Enum(ids)).to_physical().to_numpy()
    # An oracle may list only the observed category, but must list every threshold.
    observed = np.full((task_count, len(ids)), 0.0 if output_type == "pmf" else np.nan)
    observed[matches["_task"].to_numpy(), column] = matches["oracle_value"].to_numpy()
    total = observed.sum(1)
    observed[total != 1 if output_type == "pmf" else np.isnan(total)] = np.nan
    return observed


def detect_unit_mismatch(hub: Hub, target: object, spec: OutputSpec | None, output_type: OutputType) -> str | None:
    """Return a message if most of a target's observations are outside its forecast bounds, such as counts for rates.

    All observations of the target count, so that neither a filter nor one outlier determines the result.
    """
    if not spec or output_type in PROBABILITY_TYPES or (spec.minimum is None and spec.maximum is None):
        return None
    config = hub.config
    keys = config.rules.get_target_metadata(None if target is None else format_value(target)).target_keys or {}
    key_values = {**keys, config.target_column or "": target}
    for versions in (hub.observations.oracle, hub.observations.series):
        predicates = [pl.col(name) == format_value(value) for name, value in key_values.items() if name in versions]
        if len(rows := filter_compatible_rows(filter_rows(versions, predicates), output_type)):
            if not spec.is_out_of_bounds(rows["oracle_value"].to_numpy()).any():
                return None
            # Zero is the same in any unit.
            values = select_latest_versions(rows).filter(pl.col("oracle_value") != 0)["oracle_value"].to_numpy()
            if 2 * len(outside := values[spec.is_out_of_bounds(values)]) <= len(values):
                return None
            subject, bound = "the hub" if target is None else target, spec.describe_violated_bound(outside[0])
            cause = f"most of its observations, such as {outside[0]:g}, are {bound}"
            return f"{subject} is not scored: {cause}, so they seem to be in other units"
    return None
