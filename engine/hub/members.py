"""Ensemble membership by round and target."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import polars as pl

from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.columns import cast_task_columns
from hubscore.engine.hub.config import Designation, HubConfig
from hubscore.engine.hub.hub import Inventory
from hubscore.schemas.options import OutputType

HUBSCORE_TEAM = "hubscore"  # team name of ensembles built by hubscore, which may be submitted to the hub
_DESIGNATION_FLAGS = ("designated_model", "team_model_designation")
_RULE_DESCRIPTIONS = {
    "designated_model": "Members are the models whose metadata has designated_model: true.",
    "team_model_designation": "Members are the models whose team_model_designation is primary or secondary.",
    None: "Members are all models but those flagged ensemble_of_hub_models.",
}
_AGREEMENT_SCHEMA = {
    **dict.fromkeys(("round", "target", "output_type", "ensemble_fun", "agg_fun"), str),
    **{"n_values": int, "agreement": float, "added": str, "removed": str},
}
NO_METADATA_MESSAGE = "The hub has no model metadata, so every model is a member unless non_members lists it."


def _find_designation_flag(models: Mapping[str, Mapping[str, Any]]) -> str | None:
    return next((flag for flag in _DESIGNATION_FLAGS if any(flag in metadata for metadata in models.values())), None)


def describe_membership(config: HubConfig) -> str:
    """Describe the hub's membership rule for a summary."""
    rule = _RULE_DESCRIPTIONS[_find_designation_flag(config.models)] if config.models else NO_METADATA_MESSAGE
    if any(fit.methods for fits in config.round_fits.values() for fit in fits.values()):
        rule = f"Members are the models that reproduce {config.published_model}. In other rounds, m{rule[1:]}"
    return rule + f" A list of members decides {len(config.member_lists)} of the rounds." * bool(config.member_lists)


def _parse_designation(metadata: Mapping[str, Any], hub_has_flag: bool) -> Designation:
    if "designated_model" in metadata:
        return (list(metadata.get("designated_targets", ())) or True) if metadata["designated_model"] else False
    if "team_model_designation" in metadata:
        return metadata["team_model_designation"].lower() in ("primary", "secondary")
    return not hub_has_flag and not metadata.get("ensemble_of_hub_models")


def apply_model_metadata(config: HubConfig, models: Mapping[str, Mapping[str, Any]], revision: int) -> HubConfig:
    """Return the config with `models` in effect from `revision`. Empty `models` also clears the designation history."""
    history, hub_has_flag = dict(config.designations), bool(_find_designation_flag(models))
    for model, metadata in models.items():
        previous, current = history.get(model, []), _parse_designation(metadata, hub_has_flag)
        if not previous or previous[-1][1] != current:
            history[model] = [*previous, (revision, current)]
    return replace(config, models=models, designations=history if models else {})


def correct_latest_round(config: HubConfig, revision: int, latest_round: str) -> HubConfig:
    """Return the config in which the designations that changed in `revision` also apply to `latest_round`."""
    history = {
        model: [
            (item[0], item[1], latest_round) if index and item[0] == revision else item
            for index, item in enumerate(items)
        ]
        for model, items in config.designations.items()
    }
    return replace(config, designations=history)


def has_designation_flag(config: HubConfig, model: str) -> bool:
    return any(flag in config.models.get(model, {}) for flag in _DESIGNATION_FLAGS)


def is_designated_model(config: HubConfig, model: str) -> bool:
    """Return whether the model's current metadata explicitly designates it."""
    return bool(_parse_designation(config.models.get(model, {}), hub_has_flag=True))


def get_team(model: str) -> str:
    return model.partition("-")[0]


def _get_model_abbr(model: str) -> str:
    return model.partition("-")[2].casefold()


def _is_declared_hub_ensemble(config: HubConfig, model: str) -> bool:
    return "ensemble" in config.models.get(model, {}).get("team_model_designation", "").casefold()


def is_likely_ensemble(config: HubConfig, model: str, is_hub_team: bool = True) -> bool:
    """Return whether the model's flags or, if it has none, its name indicate an ensemble of the hub's models."""
    flag, name = config.models.get(model, {}).get("ensemble_of_hub_models"), _get_model_abbr(model)
    is_named = "ensemble" in name if is_hub_team else name.removeprefix("hub").lstrip("_").startswith("ensemble")
    return _is_declared_hub_ensemble(config, model) or (is_named if flag is None else bool(flag))


def infer_hub_teams(config: HubConfig, models: Collection[str]) -> list[str]:
    """Return candidates for the hub's team: the published ensemble's team, else the likeliest with a baseline."""
    if not config.models:
        return []
    if config.published_model:
        return [get_team(config.published_model)]
    all_models = {*models, *config.models}
    if declared := {get_team(model) for model in all_models if _is_declared_hub_ensemble(config, model)}:
        return sorted(declared)
    ensemble_teams = {get_team(model) for model in all_models if is_likely_ensemble(config, model, False)}
    evidence = {
        team: (team in ensemble_teams, "hub" in team.casefold(), _get_model_abbr(model) == "baseline")
        for model in sorted(all_models, key=lambda model: _get_model_abbr(model) == "baseline")
        if "baseline" in _get_model_abbr(model) and (team := get_team(model))
    }
    # A model such as `climate_baseline` is insufficient evidence, even if its team also has an ensemble.
    evidence = {team: signals for team, signals in evidence.items() if signals[1] or signals[2]}
    return sorted(team for team, signals in evidence.items() if signals == max(evidence.values()))


def find_baseline(team: str, models: Iterable[str]) -> str | None:
    """Return the team's model named `baseline`, or else its only model with that word in the name."""
    candidates = [model for model in models if get_team(model) == team and "baseline" in _get_model_abbr(model)]
    best = [model for model in candidates if _get_model_abbr(model) == "baseline"] or candidates
    return best[0] if len(best) == 1 else None


def get_ineligible_models(config: HubConfig, models: Collection[str]) -> set[str]:
    """Return the models that are never members: `non_members` and the hub team's and hubscore's ensembles."""
    teams = infer_hub_teams(config, models)
    team_models = [model for model in models if [get_team(model)] == teams]
    # A hub team model without metadata is assumed to be an experimental ensemble, unless it is a baseline.
    experimental = {m for m in team_models if m not in config.models and "baseline" not in _get_model_abbr(m)}
    hub_ensembles = experimental | {model for model in team_models if is_likely_ensemble(config, model)}
    hubscore_models = {model for model in models if model.startswith(f"{HUBSCORE_TEAM}-")}
    return {*config.non_members, *hub_ensembles, *hubscore_models, *filter(None, [config.published_model])}


def mark_designated_entries(inventory: Inventory, include_published: bool = False) -> pl.DataFrame:
    """Return the eligible models' entries, with `_designated`, and with `_round` and `_target` as text."""
    config = inventory.config
    ineligible = get_ineligible_models(config, inventory.hub_models) - {
        config.published_model if include_published else ""
    }
    round_, target = (pl.col(name) if name else pl.lit(None) for name in (config.round_column, config.target_column))
    entries = inventory.entries.filter(~pl.col("model_id").is_in(list(ineligible)))
    entries = entries.with_columns(_round=round_.cast(pl.String).fill_null(""), _target=target.cast(pl.String))
    # `designated_targets` lists target ids, which may differ from the values of the target column.
    aliases = {name: {name, config.rules.get_target_metadata(name).target_id} for name in entries["_target"].unique()}
    default = [(0, not _find_designation_flag(config.models))]

    def is_designated(model: str, round_: str, target: str | None, first_revision: int) -> bool:
        # Use the designation in effect at the first upload or while the round was the latest, else the earliest known.
        first, *changes = config.designations.get(model) or default
        designation = first[1]
        for change in changes:
            designation = change[1] if change[0] <= first_revision or round_ in change[2:] else designation
        return designation if isinstance(designation, bool) else not aliases[target].isdisjoint(designation)

    rows = entries.select("model_id", "_round", "_target", "_arrived" if "_arrived" in entries else 0).iter_rows()
    return entries.with_columns(_designated=pl.Series([is_designated(*row) for row in rows], dtype=pl.Boolean))


def _select_member_entries(inventory: Inventory) -> pl.DataFrame:
    """Return the members' entries as `mark_designated_entries` does, with the `_source` of their membership."""
    config, entries = inventory.config, mark_designated_entries(inventory)

    @cache
    def get_rule(round_: str, target: str | None, output_type: OutputType) -> tuple[str, Mapping[str, bool], bool]:
        """Return the source, the membership of the models that it decides, and whether designation decides others."""
        if (listed := config.member_lists.get(round_)) is not None:
            return "list", {model: True for name, model in listed if model and name in (None, target)}, False
        fits = config.round_fits.get(round_, {})
        # An output type that the hub did not publish follows one that it did.
        explained = (fit for fit in fits.values() if fit.target == target and fit.methods)
        fit = fits.get((target, output_type))
        fit = fit if fit and fit.value_count else next(explained, fit)
        changes = fit.overrides if fit else {}
        if fit and fit.methods:
            return "published", changes, True
        return "metadata", changes | dict.fromkeys(config.found.get("left_out", ()), False), True

    def get_source(model: str, round_: str, target: str | None, type_: OutputType, is_designated: bool) -> str | None:
        source, decided, uses_designation = get_rule(round_, target, type_)
        return source if decided.get(model, is_designated and uses_designation) else None

    rows = entries.select("model_id", "_round", "_target", "output_type", "_designated").iter_rows()
    return entries.with_columns(_source=pl.Series([get_source(*row) for row in rows], dtype=pl.String)).drop_nulls(
        "_source"
    )


def filter_members(inventory: Inventory, include_undesignated: bool = False) -> Inventory:
    """Return the inventory restricted to the hub's members."""
    config = inventory.config
    if include_undesignated or not (config.models or config.member_lists or config.round_fits):
        ineligible = get_ineligible_models(config, inventory.hub_models)
        return inventory.filter_entries(~pl.col("model_id").is_in(list(ineligible))) if ineligible else inventory
    return replace(inventory, entries=_select_member_entries(inventory).select(inventory.entries.columns))


def _type_round_and_target(table: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Give the text columns `round` and `target` the types of the hub's columns."""
    names = {"round": config.round_column, "target": config.target_column}
    types = {name: config.columns[column] for name, column in names.items() if column}
    return cast_task_columns(table.with_columns(pl.col("round").replace("", None)), types)


def build_member_table(inventory: Inventory) -> pl.DataFrame:
    """Return `round`, `target`, `model_id` and `source` of each member that has forecasts.

    Where a target's output types have different members, the table has those of the first that the hub published.
    """
    config, entries = inventory.config, _select_member_entries(inventory)
    main_types = {
        (round_, fit.target): fit.output_type
        for round_, fit in reversed(config.published_fits)
        if round_ not in config.member_lists
    }
    keys = entries.select("_round", "_target", "output_type").iter_rows()
    is_main = [main_types.get((round_, target), type_) == type_ for round_, target, type_ in keys]
    table = entries.filter(pl.Series(is_main, dtype=pl.Boolean))
    table = table.select(round="_round", target="_target", model_id="model_id", source="_source")
    table = _type_round_and_target(table.sort("source").unique(["round", "target", "model_id"], keep="last"), config)
    rounds = inventory.rounds
    order = pl.col("round").replace_strict(rounds, range(len(rounds))) if len(rounds) else "round"
    return table.sort(order, "target", "model_id")


def build_agreement_table(inventory: Inventory) -> pl.DataFrame:
    """Return how well each round's members reproduce its published values. An unexplained round has no method."""
    config, rows = inventory.config, []
    for round_, fit in config.published_fits:
        method = config.get_published_method(fit.output_type, fit.target, round_) if fit.methods else None
        counts = fit.value_count, fit.match_count / fit.value_count
        changes = (", ".join(models) or None for models in (fit.added, fit.removed))
        rows.append((round_, *fit.key, *(split_method(method) if method else (None, None)), *counts, *changes))
    return _type_round_and_target(pl.DataFrame(rows, _AGREEMENT_SCHEMA, orient="row"), config)
