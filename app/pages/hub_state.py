"""Page data that needs no job: a hub's outline, its models' roles and its observations' freshness."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from hubscore.app.pages.page import MAX_NAMES
from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.members import describe_membership, filter_members, get_ineligible_models, is_designated_model
from hubscore.engine.hub.observation_versions import get_observation_task_columns, select_latest_versions
from hubscore.engine.hub.seasons import SEASON_COLUMN, get_season_rounds, get_seasons
from hubscore.engine.reports.descriptions import format_method
from hubscore.engine.reports.filters import Labels
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import OutputType


@dataclass(frozen=True)
class TargetOutline:
    name: str | None  # display name
    output_types: list[OutputType]  # most frequent first
    rounds: list[str]
    last_rounds: dict[str, str | None]  # by model; None in a hub without rounds
    seasons: dict[str, list[str]]  # the rounds of each


@dataclass(frozen=True)
class HubOutline:
    targets: dict[str | None, TargetOutline]  # largest first; the key is None in a hub without a target column
    target_column: str | None
    labels: Labels
    baseline: str | None
    about: list[tuple[str, str]]
    descriptions: dict[str, str]  # by model, from its metadata
    designated: set[str]  # the models that their current metadata designates


def filter_inventory(inventory: Inventory, target: str | None, rounds: Sequence[str] = ()) -> Inventory:
    """Return the entries of `target` in `rounds`, or by default in all rounds."""
    config, predicates = inventory.config, []
    if config.target_column:
        predicates.append(pl.col(config.target_column).cast(pl.String).eq_missing(target))
    if config.round_column and rounds:
        predicates.append(pl.col(config.round_column).cast(pl.String).is_in(rounds))
    return inventory.filter_entries(*predicates)


def get_last_rounds(inventory: Inventory) -> dict[str, str | None]:
    """Return the last round of each model."""
    if not len(rounds := inventory.rounds):
        return dict.fromkeys(inventory.models)
    round_ = pl.col(rounds.name)
    last_round = round_.cast(pl.String).max_by(round_.replace_strict(rounds, range(len(rounds)), default=None))
    return dict(inventory.entries.group_by("model_id").agg(_last=last_round).iter_rows())


def _rank_by_value_count(entries: pl.DataFrame, column: pl.Expr) -> pl.Series:
    counts = entries.group_by(key=column).agg(pl.sum("_values"))
    return counts.sort("_values", "key", descending=[True, False])["key"]


def build_outline(hub: Hub) -> HubOutline:
    config, targets = hub.config, {}
    seasons = {} if SEASON_COLUMN in config.columns else get_seasons(hub.inventory)
    column = pl.col(config.target_column) if config.target_column else pl.repeat(None, pl.len())
    for target in _rank_by_value_count(hub.inventory.entries, column.cast(pl.String)):
        subset = filter_inventory(hub.inventory, target)
        types = _rank_by_value_count(subset.entries, pl.col("output_type")).to_list()
        name = config.rules.get_target_metadata(target).target_name
        rounds = subset.rounds.cast(pl.String).to_list()
        targets[target] = TargetOutline(
            name, types, rounds, get_last_rounds(subset), get_season_rounds(subset, seasons)
        )
    about = [("Who is a member", describe_membership(config))]
    if config.non_members:
        about.append(("Never members", join_names(config.non_members, MAX_NAMES)))
    if config.published_model:
        text = config.published_model
        if method := config.get_published_method():
            text += f", the {format_method(*split_method(method))} of the members"
        if (agreement := config.found.get("agreement")) is not None:
            text += f". Rebuilding it gives {agreement:.1%} of its values"
        about.append(("Published ensemble", f"{text}."))
    if config.baseline_model:
        about.append(("Baseline", config.baseline_model))
    descriptions = {
        model: ", by ".join(filter(None, (metadata.get("model_name"), metadata.get("team_name"))))
        for model, metadata in config.models.items()
    }
    designated = {model for model in config.models if is_designated_model(config, model)}
    return HubOutline(
        targets, config.target_column, config.labels, config.baseline_model, about, descriptions, designated
    )


@dataclass(frozen=True)
class ModelRoles:
    """The part that each model had in the ensemble of one target, over some rounds."""

    labels: dict[str, str]  # by model that submitted
    members: set[str]  # those that were members in their last round
    former_members: set[str]
    ineligible: set[str]  # those that are never members


def build_model_roles(hub: Hub, target: str | None, rounds: Sequence[str]) -> ModelRoles:
    inventory, config = filter_inventory(hub.inventory, target, rounds), hub.config
    last_rounds, last_member_rounds = get_last_rounds(inventory), get_last_rounds(filter_members(inventory))
    members = {model for model, round_ in last_member_rounds.items() if round_ == last_rounds[model]}
    former = last_member_rounds.keys() - members
    labels = (
        dict.fromkeys(last_rounds, "non-member") | dict.fromkeys(former, "ex-member") | dict.fromkeys(members, "member")
    )
    ineligible = get_ineligible_models(config, inventory.hub_models)
    labels |= dict.fromkeys(ineligible & labels.keys(), "ineligible")
    for model, label in ((config.baseline_model, "baseline"), (config.published_model, "ensemble")):
        if model in labels:
            labels[model] = label
    return ModelRoles(labels, members, former, ineligible)


def summarize_observation_sources(hub: Hub, target: str | None) -> pl.DataFrame:
    """Return one row per source that has observations of `target`."""
    records, column = [], hub.config.target_column or ""
    for source, versions in (("oracle output", hub.observations.oracle), ("time series", hub.observations.series)):
        versions = versions.filter(pl.col(column).eq_missing(target)) if column in versions.columns else versions
        if len(rows := select_latest_versions(versions)):
            date_key = hub.config.find_date_column(get_observation_task_columns(rows.columns))
            dates = rows[date_key].str.to_date("%F", strict=False) if date_key else pl.Series([None], dtype=pl.Date)
            has_locations = date_key and "location" in rows
            count = rows["location"].filter(dates == dates.max()).n_unique() if has_locations else None
            records.append((source, dates.max(), count, versions["as_of"].str.head(10).max(), len(rows)))
    schema = {"source": pl.String, "until": pl.Date, "n_locations": pl.Int64, "as_of": pl.String, "n": pl.Int64}
    return pl.DataFrame(records, schema, orient="row")
