"""Application of a checkout's observation file to the stored versions, without erasing any version.

The file's dated versions are merged in. Wherever the latest stored value then differs from the file's, a version
dated at the push records the file's value, or the withdrawal.
"""

from collections.abc import Collection
from datetime import UTC, datetime

import polars as pl

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import (
    expand_output_types,
    get_observation_key,
    get_version_row_key,
    merge_observations,
    select_latest_versions,
)

CONFLICT = "_conflict"  # true in a row that stands for a version to which the file gives several values
_AS_OF, _VALUE = pl.col("as_of"), pl.col("oracle_value")


def get_current_as_of() -> str:
    """Return the `as_of` of a change that neither the file nor its history dates."""
    return datetime.now(UTC).replace(tzinfo=None).isoformat()


def drop_conflicts(snapshot: pl.DataFrame) -> pl.DataFrame:
    return snapshot.filter(~pl.col(CONFLICT)).drop(CONFLICT)


def apply_snapshot(
    stored: pl.DataFrame, snapshot: pl.DataFrame, config: HubConfig, known_dates: Collection[str], now: str
) -> pl.DataFrame:
    """Return `stored` with the latest values of `snapshot`, which has the column `CONFLICT`.

    An observation that the file lacks is withdrawn if the file has its target, unless it predates the file's first
    date for that target: hubs drop old seasons. One whose latest version is a conflict is left as it is.
    """
    key, versions = get_observation_key(snapshot), drop_conflicts(snapshot)
    if stored.is_empty():
        return merge_observations(pl.DataFrame(), versions, "snapshot", known_dates)
    merged = merge_observations(stored, versions.filter(_AS_OF.is_not_null().any().over(key)), "snapshot", known_dates)
    snapshot = expand_output_types(snapshot, merged)
    merged = expand_output_types(merged, snapshot)
    changes = _find_changes(select_latest_versions(merged), snapshot, config)
    return _append_versions(merged, changes, {*known_dates, *versions["as_of"].drop_nulls().unique()}, now)


def apply_history(stored: pl.DataFrame, history: pl.DataFrame, known_dates: Collection[str]) -> pl.DataFrame:
    """Return `stored` with the dated versions in `history`. They replace an observation's undated value."""
    if set(history.columns) <= set(stored.columns):
        undated = _match_rows(stored.filter(_AS_OF.is_null()), history)
        stored = stored.join(undated, get_version_row_key(stored), "anti", nulls_equal=True)
    return merge_observations(stored, history, "snapshot", known_dates)


def select_changes(previous: pl.DataFrame, snapshot: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Return the versions that lead from one snapshot of a file to the next, each of which has one `as_of`."""
    changes = _find_changes(drop_conflicts(previous).drop_nulls("oracle_value"), snapshot, config)
    return changes.with_columns(as_of=pl.lit(snapshot["as_of"][0]))


def _find_changes(current: pl.DataFrame, snapshot: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Return the snapshot's latest versions that differ from `current`, and retractions of what it lacks."""
    key = get_observation_key(snapshot)
    latest = (
        snapshot.filter(_AS_OF.eq_missing(_AS_OF.max().over(key))) if snapshot["as_of"].n_unique() > 1 else snapshot
    )
    expected = drop_conflicts(latest)
    unchanged = _hash_contents(current).join(_hash_contents(expected), [*key, "_content"], nulls_equal=True)
    revised = expected.join(unchanged, key, "anti", nulls_equal=True)
    revised = pl.concat([revised.drop_nulls("oracle_value"), _match_rows(revised.filter(_VALUE.is_null()), current)])
    absent = _select_in_scope(current.join(latest, key, "anti", nulls_equal=True), snapshot, config)
    return pl.concat([revised, _build_retractions(absent)[revised.columns]])


def withdraw_targets(stored: pl.DataFrame, targets: pl.DataFrame, now: str) -> pl.DataFrame:
    """Return `stored` with the observations of `targets` withdrawn. A frame without columns matches all targets."""
    current = select_latest_versions(stored)
    if targets.columns:
        current = current.join(targets, targets.columns, "semi", nulls_equal=True)
    return _append_versions(stored, _build_retractions(current), (), now)


def get_target_columns(versions: pl.DataFrame, config: HubConfig) -> list[str]:
    return [name for name in config.rules.target_keys if name in versions.columns]


def _hash_contents(rows: pl.DataFrame) -> pl.DataFrame:
    content = pl.struct("output_type_id", "oracle_value").hash().sum()
    return rows.group_by(get_observation_key(rows)).agg(_content=content)


def _match_rows(rows: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    return rows.join(other, get_observation_key(rows), "semi", nulls_equal=True)


def _select_in_scope(rows: pl.DataFrame, snapshot: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Return the rows whose target the file has, from the file's first date for that target."""
    date_column = config.find_date_column(snapshot.columns)
    date = pl.col(date_column) if date_column else pl.lit("")
    targets = get_target_columns(snapshot, config)
    first_dates = snapshot.group_by(*targets, _all=pl.lit(0)).agg(_first=date.min())
    dated = rows.with_columns(_all=pl.lit(0)).join(first_dates, [*targets, "_all"], nulls_equal=True)
    return dated.filter((date >= pl.col("_first")).fill_null(True))[rows.columns]


def _build_retractions(rows: pl.DataFrame) -> pl.DataFrame:
    retractions = rows.unique(get_observation_key(rows)).drop("_until", strict=False)
    return retractions.with_columns(output_type_id=pl.lit(None, pl.String), oracle_value=pl.lit(None, pl.Float64))


def _append_versions(stored: pl.DataFrame, rows: pl.DataFrame, known_dates: Collection[str], now: str) -> pl.DataFrame:
    """Make `rows` the latest versions. An observation without dated versions is replaced in place."""
    if rows.is_empty():
        return stored
    key = get_observation_key(rows)
    last_dates = stored.group_by(key).agg(_last=pl.col("_until").max())
    as_of = pl.when(pl.col("_last").is_not_null()).then(pl.max_horizontal("_last", pl.lit(now)))
    dated = rows.join(last_dates, key, "left", nulls_equal=True).with_columns(as_of=as_of).drop("_last")
    return merge_observations(stored, dated, "snapshot", known_dates)
