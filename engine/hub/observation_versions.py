"""Versioned observations, and the merging of an upload into the stored versions.

The oracle and the time series share one schema: text task columns, `output_type` (null for any numeric type),
`output_type_id`, `as_of` and `oracle_value`. An observation is the set of rows with equal task columns and output
type; a version also has equal `as_of`. A version that retracts the observation is one row with a null value.

A version equal to its predecessor is not stored, but it confirms the value on that date, which matters if an
earlier version is uploaded later. So each stored version has `_until`: the last `as_of` that confirmed it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from hubscore.engine.categorical import build_frame_keys, factorize_column
from hubscore.engine.hub.columns import get_task_columns
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import NUMERIC_TYPES

_NON_TASK_COLUMNS = ("oracle_value", "as_of")
_DAY, _UNTIL, _RETRACTED = pl.col("_day"), pl.col("_last_day"), pl.col("_retracted")
# add: the newest as_of wins, and nulls delete nothing. overrule: the upload's last version of an observation wins,
# even if null. whole: like overrule, and observations absent from the upload are removed. snapshot: like add, but
# a null retracts.
ObservationMergeMode = Literal["add", "overrule", "whole", "snapshot"]


@dataclass(frozen=True)
class Observations:
    oracle: pl.DataFrame = field(default_factory=pl.DataFrame)
    series: pl.DataFrame = field(default_factory=pl.DataFrame)

    def is_empty(self) -> bool:
        return self.oracle.is_empty() and self.series.is_empty()


def get_observation_task_columns(names: list[str]) -> list[str]:
    return [name for name in get_task_columns(names) if name not in _NON_TASK_COLUMNS]


def get_observation_key(versions: pl.DataFrame) -> list[str]:
    return [*get_observation_task_columns(versions.columns), "output_type"]


def get_version_row_key(versions: pl.DataFrame) -> list[str]:
    """Return the columns that uniquely identify a row, in sort order."""
    return [*get_observation_key(versions), "as_of", "output_type_id"]


def select_latest_versions(versions: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of each observation's newest version, omitting retracted observations."""
    if versions.is_empty():
        return versions
    if versions["as_of"].n_unique() > 1:
        as_of = pl.col("as_of")
        versions = versions.filter(as_of.eq_missing(as_of.max().over(get_observation_key(versions))))
    return versions.drop_nulls("oracle_value")


def count_observation_changes(before: pl.DataFrame, after: pl.DataFrame) -> tuple[int, int, int]:
    """Return the number of latest values added, changed and removed."""
    before, after = select_latest_versions(before), select_latest_versions(after)
    if get_observation_task_columns(before.columns) != get_observation_task_columns(after.columns):
        return len(after), 0, len(before)
    matched = before.join(after, on=[*get_observation_key(after), "output_type_id"], nulls_equal=True)
    changed = int((matched["oracle_value"] != matched["oracle_value_right"]).sum())
    return len(after) - len(matched), changed, len(before) - len(matched)


def merge_observations(
    stored: pl.DataFrame, uploaded: pl.DataFrame, mode: ObservationMergeMode = "add", known_dates: Collection[str] = ()
) -> pl.DataFrame:
    """Merge `uploaded` into `stored`; return sorted versions. `known_dates` has each `as_of` of earlier uploads."""
    uploaded = uploaded.with_columns(_until="as_of")
    stored_columns = get_observation_task_columns(stored.columns)
    uploaded_columns = get_observation_task_columns(uploaded.columns)
    if stored_columns != uploaded_columns:
        if stored.columns and mode != "whole":
            raise InvalidInputError(
                f"the hub's observations have the task columns {', '.join(stored_columns)}, "
                f"not {', '.join(uploaded_columns)}: to change them, PUT a whole file"
            )
        stored = uploaded.clear()
    if mode != "whole":
        stored, uploaded = expand_output_types(stored, uploaded), expand_output_types(uploaded, stored)
    stored = stored.select(uploaded.columns).with_columns(_uploaded=False)
    rows = pl.concat([stored, uploaded.with_columns(_uploaded=True)])
    # Encode dates as ranks; 0 means no as_of.
    dates = pl.concat([rows["as_of"], rows["_until"], pl.Series(["", *known_dates])]).fill_null("")
    ranks, days = factorize_column(dates)
    keys = build_frame_keys(rows, get_observation_key(rows))
    rows = rows.with_columns(_key=keys, _day=ranks[: len(rows)], _last_day=ranks[len(rows) : 2 * len(rows)])
    rows = rows.with_columns(_version=build_frame_keys(rows, ["_key", "_day", "_uploaded"]))
    versions = rows.group_by("_version").agg(
        pl.col("_key", "_day", "_last_day", "_uploaded").first(),
        _content=pl.struct("output_type_id", "oracle_value").hash().sum(),
        _retracted=pl.col("oracle_value").is_null().all(),
    )
    merged = _merge_versions(versions.filter(~pl.col("_uploaded")), versions.filter("_uploaded"), mode)
    changes, labels = _collapse_equal_versions(merged), days.replace("", None)
    as_of, until = labels.gather(changes["_day"]), labels.gather(changes["_last_day"])
    rows = rows.drop("as_of", "_until").join(changes.select("_version", as_of=as_of, _until=until), "_version")
    return rows.select(uploaded.columns).sort(get_version_row_key(uploaded))


def _merge_versions(stored: pl.DataFrame, uploaded: pl.DataFrame, mode: ObservationMergeMode) -> pl.DataFrame:
    """Return one version per observation and day."""
    newest = stored.group_by("_key").agg(_stored_until=_UNTIL.max(), _was_retracted=_RETRACTED.sort_by("_day").last())
    uploaded = uploaded.join(newest, "_key", how="left")
    # An upload without as_of revises the most recently confirmed value.
    day = pl.when(_DAY.max().over("_key") == 0).then(pl.col("_stored_until").fill_null(0)).otherwise(_DAY)
    uploaded = uploaded.with_columns(_day=day, _last_day=day)
    if mode == "add":
        uploaded = uploaded.filter(~_RETRACTED | pl.col("_was_retracted").fill_null(True))
    uploaded, end = uploaded.select(stored.columns), pl.col("_end")
    last_days = uploaded.group_by("_key").agg(_end=_DAY.max())
    stored = stored.join(last_days, "_key", how="inner" if mode == "whole" else "left")
    if mode in ("add", "snapshot"):
        # A value confirmed after the upload's last version applies again from the next known day.
        stored = pl.concat([stored, stored.filter(end >= _DAY, end < _UNTIL).with_columns(_day=end + 1)])
    else:
        stored = stored.filter((end >= _DAY).fill_null(True)).with_columns(_last_day=pl.min_horizontal(_UNTIL, end))
    return pl.concat([stored.drop("_end").join(uploaded, ["_key", "_day"], "anti"), uploaded]).sort("_key", "_day")


def _collapse_equal_versions(versions: pl.DataFrame) -> pl.DataFrame:
    """Keep the first of each run of equal versions, confirmed until the last. Drop a leading null version."""
    next_has_same_key = pl.col("_key") == pl.col("_key").shift(-1)
    until = pl.min_horizontal(_UNTIL, pl.when(next_has_same_key).then(_DAY.shift(-1) - 1))
    runs = versions.with_columns(_last_day=until, _run=pl.struct("_key", "_content").rle_id())
    collapsed = runs.group_by("_run", maintain_order=True).agg(pl.exclude("_last_day").first(), _UNTIL.max())
    return collapsed.filter(~(_RETRACTED & pl.col("_key").is_first_distinct()))


def expand_output_types(frame: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    """Repeat rows with a null `output_type` for each numeric output type in `other`."""
    output_types = other.select("output_type").unique().filter(pl.col("output_type").is_in(NUMERIC_TYPES))
    is_untyped = frame["output_type"].is_null()
    if output_types.is_empty() or not is_untyped.any():
        return frame
    repeated = frame.filter(is_untyped).drop("output_type").join(output_types, how="cross").select(frame.columns)
    return pl.concat([frame.filter(~is_untyped), repeated])
