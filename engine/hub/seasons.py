"""A hub's seasons: ranges of rounds that are configured, or inferred from the gaps between the rounds' dates."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from itertools import groupby, pairwise
from typing import Any, TypedDict

import polars as pl

from hubscore.engine.hub.columns import parse_typed_value
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Inventory
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import LATEST_SEASON, Scale

SeasonBounds = TypedDict("SeasonBounds", {"from": str, "to": str | None})  # inclusive; a null `to` is open
Seasons = dict[str, SeasonBounds]  # by name, earliest first

SEASON_COLUMN = "season"
_MIN_GAP = timedelta(weeks=8)
_MAX_DURATION = timedelta(days=427)  # 14 months
_FIRST_MONTH = 8  # a longer run of rounds is cut at the start of this month


class Evaluation(TypedDict):
    """A hub's `evaluation` setting with its defaults filled in, as JSON values."""

    seasons: Seasons
    exclude: dict[str, Any] | list[dict[str, Any]]
    scale: Scale


def infer_seasons(dates: Mapping[str, date]) -> Seasons:
    """Return the seasons of rounds with these `dates`."""
    runs: list[list[str]] = []
    for round_ in sorted(dates, key=dates.__getitem__):
        if not runs or dates[round_] - dates[runs[-1][-1]] >= _MIN_GAP:
            runs.append([])
        runs[-1].append(round_)
    groups = []
    for run in runs:
        if dates[run[-1]] - dates[run[0]] > _MAX_DURATION:
            years = groupby(run, lambda round_: dates[round_].year + (dates[round_].month >= _FIRST_MONTH))
            groups += [list(rounds) for _, rounds in years]
        else:
            groups.append(run)
    seasons, name_counts = Seasons(), Counter[str]()
    for rounds in groups:
        first_year, last_year = dates[rounds[0]].year, dates[rounds[-1]].year
        name = str(first_year) if first_year == last_year else f"{first_year}/{last_year % 100:02}"
        name_counts[name] += 1
        seasons[name if name_counts[name] == 1 else f"{name}.{name_counts[name]}"] = {
            "from": rounds[0],
            "to": rounds[-1],
        }
    return seasons


def get_seasons(inventory: Inventory) -> Seasons:
    """Return the configured seasons, or else the inferred ones. `inventory` is that of the whole hub."""
    config = inventory.config
    if (configured := config.evaluation.get("seasons")) is not None:
        return _sort_seasons(configured, config)
    dates = {round_: config.get_round_date(round_) for round_ in inventory.rounds.cast(pl.String)}
    return infer_seasons({round_: day for round_, day in dates.items() if day}) if all(dates.values()) else {}


def get_season_rounds(inventory: Inventory, seasons: Seasons | None = None) -> dict[str, list[str]]:
    """Return the rounds of each season that has any. Without `seasons`, `inventory` is that of the whole hub."""
    seasons = get_seasons(inventory) if seasons is None else seasons
    return group_rounds(inventory.rounds.cast(pl.String), seasons, inventory.config.sort_rounds)


def group_rounds(
    rounds: Iterable[str], seasons: Seasons, sort_rounds: Callable[[pl.Series], pl.Series]
) -> dict[str, list[str]]:
    """Return the `rounds` of each season that has any. `sort_rounds` orders rounds as text, earliest first."""
    present = set(rounds)
    bounds = {bound for season in seasons.values() for bound in (season["from"], season["to"]) if bound}
    order = sort_rounds(pl.Series(list(present | bounds), dtype=pl.String)).to_list()
    index = {round_: i for i, round_ in enumerate(order)}
    grouped = {}
    for name, season in seasons.items():
        in_range = order[index[season["from"]] : index[season["to"]] + 1 if season["to"] else None]
        if season_rounds := [round_ for round_ in in_range if round_ in present]:
            grouped[name] = season_rounds
    return grouped


def resolve_season(season: str, names: Sequence[str], available: Sequence[str], owner: str) -> str | None:
    """Validate `season` against `names`, the seasons of `owner`. `latest` is the last of `available`, or None."""
    if season == LATEST_SEASON:
        return available[-1] if available else None
    if season not in names:
        known = f"its seasons are {join_names(names, 20)}" if names else "it has no seasons"
        raise InvalidInputError(f"season: {owner} has no season {season!r}; {known}")
    return season


def validate_seasons(config: HubConfig) -> None:
    """Raise `InvalidInputError` unless the configured seasons are disjoint ranges of valid rounds."""
    seasons = _sort_seasons(config.evaluation.get("seasons", {}), config)
    bounds = [(name, bound) for name, season in seasons.items() for bound in (season["from"], season["to"]) if bound]
    if config.columns.get(config.round_column or "") == "date":
        for name, bound in bounds:
            parse_typed_value(bound, pl.Date(), f"evaluation.seasons.{name}")
    index = _index_rounds((bound for _, bound in bounds), config)
    for name, season in seasons.items():
        if season["to"] and index[season["to"]] < index[season["from"]]:
            raise InvalidInputError(f"evaluation.seasons.{name}: from {season['from']} is after to {season['to']}")
    for (name, season), (next_name, next_season) in pairwise(seasons.items()):
        if not season["to"] or index[season["to"]] >= index[next_season["from"]]:
            raise InvalidInputError(f"evaluation.seasons: {name} and {next_name} overlap, but a round has one season")


def _index_rounds(rounds: Iterable[str], config: HubConfig) -> dict[str, int]:
    return {round_: i for i, round_ in enumerate(config.sort_rounds(pl.Series(list(set(rounds)), dtype=pl.String)))}


def _sort_seasons(configured: Mapping[str, Mapping[str, str]], config: HubConfig) -> Seasons:
    index = _index_rounds((season["from"] for season in configured.values()), config)
    names = sorted(configured, key=lambda name: index[configured[name]["from"]])
    return {name: {"from": configured[name]["from"], "to": configured[name].get("to")} for name in names}
