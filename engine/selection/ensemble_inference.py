"""Identification of a hub's published ensemble and baseline, by reconstructing the published values."""

from collections import Counter
from dataclasses import replace
from typing import get_args

import numpy as np
import polars as pl

from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.config import InferredSettings
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import (
    build_member_table,
    find_baseline,
    get_team,
    infer_hub_teams,
    is_designated_model,
    is_likely_ensemble,
)
from hubscore.engine.hub.round_fits import RoundFit
from hubscore.engine.selection.member_search import MIN_AGREEMENT
from hubscore.engine.selection.round_inference import fit_rounds
from hubscore.schemas.options import EnsembleMethod, OutputType

_MAX_CANDIDATES, _SCREENING_ROUNDS = 8, 4
_RECENT_ROUNDS = 5  # the explained rounds that decide the hub's current method


def infer_published_models(hub: Hub) -> InferredSettings:
    """Return the new value of `HubConfig.found`. The rounds of the old value are reused where they are unchanged."""
    previous, hub = hub.config.found, _replace_inferred(hub, {})
    config, models = hub.config, hub.inventory.hub_models
    known = previous.get("model_id") if previous.get("agreement", 0) >= MIN_AGREEMENT else None
    candidates = (model for model in _list_candidates(hub) if model == known or _is_reproducible(hub, model))
    found = InferredSettings()
    if model := config.published_model or next(candidates, None):
        found["model_id"] = model
    teams = infer_hub_teams(replace(config, found=found), models)
    if len(teams) == 1 and (baseline := find_baseline(teams[0], models) or find_baseline(teams[0], config.models)):
        found["baseline"] = baseline
    if model in models:
        found["rounds"] = fit_rounds(_replace_inferred(hub, found), previous.get("rounds", {}))
        found |= _summarize_rounds(_replace_inferred(hub, found))
    return found


def _replace_inferred(hub: Hub, inferred: InferredSettings) -> Hub:
    return replace(hub, inventory=replace(hub.inventory, config=replace(hub.config, found=inferred)))


def _list_candidates(hub: Hub) -> list[str]:
    """Return the hub team's ensembles, likeliest first. If that team is unknown, those that are no members."""
    config, models = hub.config, hub.inventory.hub_models
    teams = infer_hub_teams(config, models)

    def get_priority(model: str) -> tuple[bool, bool, str]:
        name = model.partition("-")[2].casefold()
        return name not in ("ensemble", "hubensemble"), "ensemble" not in name, model

    eligible = (
        model for model in models if (get_team(model) in teams if teams else not is_designated_model(config, model))
    )
    ensembles = [model for model in eligible if config.models and is_likely_ensemble(config, model, bool(teams))]
    return sorted(ensembles, key=get_priority)[:_MAX_CANDIDATES]


def _is_reproducible(hub: Hub, model: str) -> bool:
    """Return whether a few of the model's rounds are simple combinations of several teams' models."""
    inventory = _replace_inferred(hub, {"model_id": model}).inventory
    published = inventory.filter_entries(pl.col("model_id") == model)
    main_type = next(type_ for type_ in get_args(OutputType) if type_ in published.output_types)
    inventory = inventory.filter_entries(pl.col("output_type") == main_type)
    if len(rounds := published.rounds):
        indices = np.linspace(0, len(rounds) - 1, _SCREENING_ROUNDS).round().astype(int)
        inventory = inventory.filter_entries(pl.col(rounds.name).is_in(rounds.gather(indices).implode()))
    sample = replace(hub, inventory=inventory)
    sample = _replace_inferred(sample, {"model_id": model, "rounds": fit_rounds(sample)})
    fits = [fit for _, fit in sample.config.published_fits]
    members = build_member_table(sample.inventory).filter(source="published")["model_id"]
    is_hub_wide = len({get_team(member) for member in members} - {get_team(model)}) > 1
    return is_hub_wide and 3 * sum(bool(fit.methods) for fit in fits) >= len(fits)


def _summarize_rounds(hub: Hub) -> InferredSettings:
    if not (fits := hub.config.published_fits):
        return {}
    types: list[OutputType] = [type_ for type_ in get_args(OutputType) if any(f.output_type == type_ for _, f in fits)]
    explained = {type_: [(r, fit) for r, fit in fits if fit.output_type == type_ and fit.methods] for type_ in types}
    baseline, main_fits = hub.config.baseline_model, [fit for _, fit in explained[types[0]]]
    omits_baseline = any(baseline in fit.removed for fit in main_fits[-1:])
    return {
        "output_type": types[0],
        "methods": {type_: list(split_method(_choose_method(items))) for type_, items in explained.items() if items},
        "left_out": [baseline] if baseline and omits_baseline else [],
        "agreement": round(sum(fit.match_count for _, fit in fits) / sum(fit.value_count for _, fit in fits), 4),
        "round": fits[-1][0] or None,
    }


def _choose_method(fits: list[tuple[str, RoundFit]]) -> EnsembleMethod:
    """Return the method of the most values in the latest rounds that tell the methods apart, else the mean."""
    decisive = [(round_, fit) for round_, fit in fits if len(fit.methods) == 1]
    recent = list(dict.fromkeys(round_ for round_, _ in decisive))[-_RECENT_ROUNDS:]
    votes: Counter[EnsembleMethod] = Counter()
    for round_, fit in reversed(decisive):
        votes[fit.methods[0]] += fit.match_count * (round_ in recent)
    last_methods = fits[-1][1].methods
    return votes.most_common(1)[0][0] if votes else "mean" if "mean" in last_methods else last_methods[0]
