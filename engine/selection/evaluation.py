"""A hub's evaluation settings with their defaults filled in: its seasons, excluded tasks and scale."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import polars as pl
from pydantic import TypeAdapter

from hubscore.engine.hub.columns import format_value
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_versions import get_observation_task_columns, select_latest_versions
from hubscore.engine.hub.seasons import Evaluation, get_seasons
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import NUMERIC_TYPES, ConditionsList, ExcludeFilter, ValueRange, list_combinations

_EXCLUDE_ADAPTER: TypeAdapter[ExcludeFilter] = TypeAdapter(ExcludeFilter)
_NEGATIVE = ValueRange(max=-1)
_LOCATION, _VALUE = pl.col("location"), pl.col("oracle_value")
# A total can differ from the sum of its parts, since small counts are suppressed and reports are late.
_SUM_TOLERANCE, _MIN_MATCH_FRACTION, _MIN_DISTINCT_VALUES = 0.05, 0.8, 3
_TOTAL_NAMES = {"total", "all", "overall", "national", "nat"}
_US_NAMES = {"us", "usa", "us national"}


def resolve_evaluation(hub: Hub) -> Evaluation:
    """Return the hub's `evaluation` setting, with the fields that it omits inferred."""
    configured = hub.config.evaluation
    exclude = configured["exclude"] if "exclude" in configured else deepcopy(hub.compute_once(_infer_exclude))
    return {"seasons": get_seasons(hub.inventory), "exclude": exclude, "scale": configured.get("scale", "natural")}


def parse_exclude(exclude: object) -> ConditionsList:
    """Parse the JSON value of an `exclude` as alternatives, each of whose conditions must all hold."""
    return list_combinations(_EXCLUDE_ADAPTER.validate_python(exclude))


def describe_exclude(exclude: object, labels: Mapping[str, Mapping[str, str]] = frozendict()) -> str:
    """Describe an `exclude` as a noun phrase. `labels` has display names by column and value."""

    def describe_condition(column: str, condition: ValueRange | list[Any]) -> str:
        if (column, condition) == ("horizon", _NEGATIVE):
            return "negative horizons"
        if isinstance(condition, ValueRange):
            bounds = (("from", condition.min), ("up to", condition.max))
            return " ".join([column, *(f"{word} {format_value(value)}" for word, value in bounds if value is not None)])
        values = ["NA" if value is None else format_value(value) for value in condition]
        return f"{column} {join_names([labels.get(column, {}).get(value, value) for value in values], 5)}"

    phrases = [
        " with ".join(map(describe_condition, item, item.values(), strict=False)) for item in parse_exclude(exclude)
    ]
    return " and ".join(phrases) if len(phrases) < 3 else join_names(phrases, 5)


def _infer_exclude(hub: Hub) -> dict[str, Any] | list[dict[str, Any]]:
    config = hub.config
    exclude: dict[str, Any] = {"horizon": {"max": -1}} if config.columns.get("horizon") == "integer" else {}
    if "location" not in config.columns:
        return exclude
    totals = _find_total_locations(hub)
    if universal := [location for location, exempt in totals.items() if not exempt]:
        exclude["location"] = universal
    restricted = [
        {"location": [location], config.target_column or "": targets}
        for location, exempt in totals.items()
        if exempt and (targets := [target for target in hub.inventory.targets if target not in exempt])
    ]
    return [*({name: condition} for name, condition in exclude.items()), *restricted] if restricted else exclude


def _find_total_locations(hub: Hub) -> dict[str, set[str | None]]:
    """Return each location that is the total of the others for some target, with the targets for which it is not.

    A total of counts is also the aggregate for a rate or category of the same locations. It is not one for a target
    that has no other location, or that has a location outside the sum.
    """
    target_column, tables = hub.config.target_column, {}
    for versions in (hub.observations.oracle, hub.observations.series):
        if "location" in versions.columns:
            is_numeric = pl.col("output_type").is_null() | pl.col("output_type").is_in(NUMERIC_TYPES)
            rows = select_latest_versions(versions.filter(is_numeric, _LOCATION.is_not_null()))
            target = pl.col(target_column or "") if target_column in rows.columns else pl.lit(None, pl.String)
            for (name,), target_rows in rows.with_columns(_target=target).group_by("_target"):
                tables[name] = target_rows
    locations = {name: set(rows["location"].unique()) for name, rows in tables.items()}
    totals: dict[str, set[str | None]] = {}
    for name in sorted(tables, key=str):
        if (total := _find_total_location(tables[name])) and total not in totals:
            is_named = _has_total_name(total, locations[name])
            totals[total] = {
                other
                for other, observed in locations.items()
                if total in observed and (len(observed) == 1 or not (is_named or observed <= locations[name]))
            }
    return totals


def _find_total_location(rows: pl.DataFrame) -> str | None:
    """Return the location whose observations of one target equal the sum of the others', if there is one.

    A hub may have only some of the parts, or several levels of them, so a total's usual name is accepted as well.
    """
    sums = rows.group_by("location").agg(_VALUE.sum())
    candidate: str = sums.sort("oracle_value", "location")["location"][-1]
    keys = [name for name in get_observation_task_columns(rows.columns) if name != "location"]
    other_values = pl.when(_LOCATION.ne(candidate)).then(_VALUE)
    cells = rows.group_by("output_type", *keys).agg(
        _total=pl.when(_LOCATION.eq(candidate)).then(_VALUE).max(),
        _sum=other_values.sum(),
        _largest=other_values.max(),
        _count=other_values.count(),
    )
    total = pl.col("_total")
    cells = cells.filter(total > 0, pl.col("_count") > 0)
    if _has_total_name(candidate, set(sums["location"])):
        is_match = total > pl.col("_largest")
    elif cells["_total"].n_unique() >= _MIN_DISTINCT_VALUES:
        is_match = (pl.col("_count") > 1) & ((total - pl.col("_sum")).abs() <= _SUM_TOLERANCE * total)
    else:
        return None
    return candidate if (cells.select(is_match.mean()).item() or 0) >= _MIN_MATCH_FRACTION else None


def _has_total_name(location: str, locations: set[str]) -> bool:
    """Return whether `location` is named as a total. `US` is one beside numbered states or regions, not countries."""
    is_numbered = all(any(map(str.isdigit, other)) for other in locations - {location})
    return location.casefold() in _TOTAL_NAMES or (location.casefold() in _US_NAMES and is_numbered)
