"""Selection of a hub's forecasts by a job's options."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import get_args

import polars as pl

from hubscore.engine.hub.columns import ROUND_COLUMNS, format_value
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.members import describe_membership, filter_members
from hubscore.engine.hub.packed import get_key_schema
from hubscore.engine.hub.seasons import SEASON_COLUMN, get_season_rounds, get_seasons, resolve_season
from hubscore.engine.selection.evaluation import parse_exclude
from hubscore.engine.selection.matching import filter_compatible_rows
from hubscore.engine.selection.predicates import ColumnOrders, build_combination_predicates, build_predicates
from hubscore.engine.selection.unmatched_values import describe_unmatched_values
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import (
    LATEST_SEASON,
    ConditionsList,
    JobOptions,
    MemberOptions,
    OutputType,
    list_combinations,
)


class NothingToScoreError(InvalidInputError):
    """The options are valid, but no scorable forecast remains."""

    def __init__(self, detail: str, exclusions: pl.DataFrame | None = None) -> None:
        super().__init__(detail)
        self.exclusions = exclusions  # set if forecasts were selected and then all excluded


@dataclass(frozen=True)
class ForecastSelection:
    hub: Hub
    forecasts: pl.DataFrame  # packed, all of one output type, with typed task columns
    output_type: OutputType
    as_of: date | None = None  # date of the observation snapshot; None for the latest
    ignored: pl.DataFrame = field(default_factory=pl.DataFrame)  # rows removed by the hub's `ignore`
    shard: tuple[int, int] = (0, 1)  # (k, n): align only the k-th, from 0, of n contiguous task ranges

    @property
    def config(self) -> HubConfig:
        return self.hub.config

    @cached_property
    def inventory(self) -> Inventory:
        rows = self.forecasts if len(self.forecasts) else self.ignored
        return Inventory.from_forecasts(rows, self.config, self.hub.inventory.hub_models)


def select_inventory(hub: Hub, options: JobOptions) -> Inventory:
    """Return a job's inventory entries without reading forecasts: a superset unless `is_inventory_exact`."""
    inventory = _filter_season(hub, _select_candidates(hub, options), options)
    if is_inventory_exact(hub, options):
        return inventory.filter_entries(*_build_n_last_predicates(inventory, options))
    return inventory


def is_inventory_exact(hub: Hub, options: JobOptions) -> bool:
    return all(_is_inventory_predicate(hub.config, predicate) for predicate in build_option_predicates(hub, options))


def select_forecasts(
    hub: Hub, options: JobOptions, rounds: Sequence[str] | None = None, shard: tuple[int, int] = (0, 1)
) -> ForecastSelection:
    """Read a job's forecasts. `rounds` restricts them to those rounds, in place of `n_last` and `season`."""
    config = hub.config
    if rounds is None:
        inventory = select_inventory(hub, options)
    else:
        in_rounds = pl.col(config.round_column or "").cast(pl.String).is_in(list(rounds))
        inventory = _select_candidates(hub, options).filter_entries(*[in_rounds] * bool(config.round_column))
    forecasts = hub.read_forecasts(inventory, build_option_predicates(hub, options))
    _require_rows(forecasts, hub, options, inventory)
    if rounds is None and options.n_last and not is_inventory_exact(hub, options):
        forecasts = forecasts.filter(_build_n_last_predicates(Inventory.from_forecasts(forecasts, config), options))
    if len(inventory.output_types) > 1:  # the predicates on task columns may have left only one type
        inventory = Inventory.from_forecasts(forecasts, config)
    ignored = pl.DataFrame()
    if config.ignore:
        is_ignored = pl.any_horizontal(build_ignore_predicates(hub))
        forecasts, ignored = forecasts.filter(~is_ignored), forecasts.filter(is_ignored)
    return ForecastSelection(hub, forecasts, inventory.output_type, options.as_of, ignored, shard)


def build_ignore_predicates(hub: Hub) -> list[pl.Expr]:
    """Return the predicates of the hub's `ignore`. Raises InvalidInputError if it does not match the hub's columns."""
    return build_setting_predicates(hub, hub.config.ignore, "the hub's ignore")


def build_setting_predicates(hub: Hub, conditions: object, setting: str) -> list[pl.Expr]:
    """Return a predicate for each alternative in the JSON `conditions` of a hub's `setting`."""
    schema = get_key_schema(hub.config.columns)
    return build_combination_predicates(parse_exclude(conditions), schema, setting, _get_column_orders(hub))


def _select_candidates(hub: Hub, options: JobOptions) -> Inventory:
    inventory, config = hub.inventory, hub.config
    if not inventory.hub_models:
        raise NothingToScoreError("nothing to score: the hub has no model output")
    listed = get_listed_models(options.filter.get("model_id"))
    require_known_models("filter", listed, inventory)
    predicates = build_option_predicates(hub, options)
    selected = inventory.filter_entries(*(item for item in predicates if _is_inventory_predicate(config, item)))
    _require_rows(selected.entries, hub, options, None)
    if isinstance(options, MemberOptions) and not listed:
        if options.members == "all":
            selected = filter_members(selected, include_undesignated=True)
        else:
            selected = replace(
                selected, entries=hub.compute_once(_select_members).select_matching_rows(selected.entries)
            )
        if selected.entries.is_empty():
            raise NothingToScoreError(
                f"nothing to score: no selected model is a member. {describe_membership(config)} "
                "The hub's own ensembles and its non_members never are. List models in filter, or pass members: all"
            )
    # Default to the output type of the hub's published ensemble.
    main = config.found.get("output_type")
    return selected.filter_entries(pl.col("output_type") == main) if main in selected.output_types else selected


def _select_members(hub: Hub) -> Inventory:
    return filter_members(hub.inventory)


def _filter_season(hub: Hub, inventory: Inventory, options: JobOptions) -> Inventory:
    """Restrict `inventory` to the rounds of the job's season. `latest` is the last season that has any of them."""
    if not options.season or SEASON_COLUMN in hub.config.columns:
        return inventory
    seasons = get_seasons(hub.inventory)
    rounds = get_season_rounds(inventory, seasons)
    if not (name := resolve_season(options.season, list(seasons), list(rounds), "the hub")):
        return inventory
    if name not in rounds:
        raise NothingToScoreError(f"nothing to score: no selected forecast is in the season {name}")
    return inventory.filter_entries(pl.col(inventory.rounds.name).cast(pl.String).is_in(rounds[name]))


def _build_season_column_predicates(hub: Hub, season: str) -> list[pl.Expr]:
    """Apply the option `season` to a hub that has a task column of that name."""
    if season == LATEST_SEASON:
        raise InvalidInputError("season: the hub has a task column named season, so give one of its values")
    return build_predicates({SEASON_COLUMN: [season]}, get_key_schema(hub.config.columns), "season")


def require_known_models(option: str, models: Iterable[str], inventory: Inventory) -> None:
    """Raise `InvalidInputError`, naming `option`, if the hub lacks any of `models`."""
    if unknown := [model for model in models if model not in inventory.hub_models]:
        raise InvalidInputError(f"{option}: unknown model {', '.join(map(repr, unknown[:10]))}")


def _get_column_orders(hub: Hub) -> ColumnOrders:
    config = hub.config
    if not config.round_column or config.columns[config.round_column] != "text":
        return {}

    def sort_rounds(extra: list[str]) -> list[str]:
        return config.sort_rounds(pl.Series(list({*hub.inventory.rounds, *extra}), dtype=pl.String)).to_list()

    return {config.round_column: sort_rounds}


def build_option_predicates(hub: Hub, options: JobOptions) -> list[pl.Expr]:
    """Return the row-wise predicates for `filter`, `exclude`, `as_of` and `output_type`."""
    schema, orders = get_key_schema(hub.config.columns), _get_column_orders(hub)
    predicates = build_predicates(options.filter, schema, "filter", orders)
    exclusions = build_combination_predicates(get_excluded_combinations(options), schema, "exclude", orders)
    predicates += [~match for match in exclusions]
    if options.season and SEASON_COLUMN in hub.config.columns:
        predicates += _build_season_column_predicates(hub, options.season)
    if options.as_of and hub.config.round_column:
        predicates.append(_build_as_of_predicate(options.as_of, hub.inventory))
    return predicates + ([pl.col("output_type") == options.output_type] if options.output_type else [])


def get_excluded_combinations(options: JobOptions) -> ConditionsList:
    return list_combinations(options.exclude)


def _build_as_of_predicate(as_of: date, inventory: Inventory) -> pl.Expr:
    config, rounds = inventory.config, inventory.rounds
    dates = [config.get_round_date(round_) for round_ in rounds]
    if all(dates):
        return pl.col(rounds.name).is_in(rounds.filter([bool(day and day <= as_of) for day in dates]).implode())
    if origins := [name for name in ROUND_COLUMNS if config.columns.get(name) == "date"]:
        return (pl.coalesce(origins) <= as_of).fill_null(False)
    undated = rounds[dates.index(None)]
    raise InvalidInputError(f"as_of needs rounds that have dates, and the hub's round {undated} has none")


def _is_inventory_predicate(config: HubConfig, predicate: pl.Expr) -> bool:
    return set(predicate.meta.root_names()) <= set(config.entry_columns)


def _build_n_last_predicates(inventory: Inventory, options: JobOptions) -> list[pl.Expr]:
    if not options.n_last:
        return []
    if not inventory.config.round_column:
        raise InvalidInputError("n_last counts rounds, but the hub has no round column")
    return [pl.col(inventory.config.round_column).is_in(inventory.rounds.tail(options.n_last).implode())]


def _require_rows(rows: pl.DataFrame, hub: Hub, options: JobOptions, read: Inventory | None) -> None:
    """Raise if `rows` is empty, naming the filter's unmatched values. Only the entries in `read` are read again."""
    if rows.is_empty():
        conditions = {name: item for name, item in options.filter.items() if read or name in hub.config.entry_columns}
        causes = describe_unmatched_values(hub, [conditions], "filter", read)
        raise NothingToScoreError(
            f"nothing to score: no {options.output_type or 'model'} output remains after applying the job's "
            + ("filter, exclude and as_of" if options.as_of else "filter and exclude")
            + "".join(f". {cause}" for cause in causes[:1])
        )


def get_listed_models(condition: object) -> list[str]:
    return [format_value(model) for model in condition if model is not None] if isinstance(condition, list) else []


def apply_default_output_type(hub: Hub, options: JobOptions) -> JobOptions:
    """Set `output_type` for an unattended job whose options match several.

    It is the first of quantile, mean, median, pmf, cdf and sample that has observations and at least half as many
    submissions as the most frequent. So quantiles precede optional types, but one team's do not displace a pmf.
    """
    try:
        inventory = select_inventory(hub, options)
    except NothingToScoreError:
        return options
    if len(inventory.output_types) < 2:
        return options
    sources, config = (hub.observations.oracle, hub.observations.series), hub.config
    types: list[OutputType] = [type_ for type_ in get_args(OutputType) if type_ in inventory.output_types]
    types = [type_ for type_ in types if any(len(filter_compatible_rows(rows, type_)) for rows in sources)] or types
    submissions = inventory.entries.unique([name for name in config.entry_columns if name != config.target_column])
    counts = {type_: len(submissions.filter(pl.col("output_type") == type_)) for type_ in types}
    default = next(type_ for type_ in types if 2 * counts[type_] >= max(counts.values()))
    return options.model_copy(update={"output_type": default})
