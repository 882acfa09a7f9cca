"""Validation of a subset job's options against its inventory, and their defaults."""

from collections.abc import Iterable

from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.subset.headline import format_names
from hubscore.engine.jobs.subset.members import rank_members
from hubscore.engine.jobs.subset.rounds import parse_available_round, parse_holdout_round
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import PROBABILITY_TYPES, CentralMethod, SubsetOptions

DEFAULT_MIN_MODELS = 4  # the default min_n of hub models
DEFAULT_SPLIT_COUNT = 3
_SAMPLES_ONLY = ("likelihoods", "base_weights", "seeds", "envelope_quantiles", "observation_targets")
_METHOD_OPTIONS = ("ensemble_fun", "agg_fun", "transform", "search")
_HUB_MODELS_ONLY = (*_METHOD_OPTIONS, "n_splits", "holdout_from", "min_coverage", "available_in")


def resolve_subset_options(options: SubsetOptions, inventory: Inventory) -> SubsetOptions:
    """Validate `options` and fill in defaults. Idempotent, and reads only the models, rounds and targets."""
    output_type = inventory.output_type
    if output_type in PROBABILITY_TYPES:
        raise InvalidInputError(f"output_type: subset jobs take sample, quantile, mean or median, not {output_type}")
    for name in _HUB_MODELS_ONLY if output_type == "sample" else _SAMPLES_ONLY:
        if getattr(options, name) != SubsetOptions.model_fields[name].default:
            raise InvalidInputError(f"{name} is not supported for output type {output_type}")
    if isinstance(options.central_method, dict):
        _require_targets("central_method", options.central_method, inventory)
    resolve = _resolve_sample_options if output_type == "sample" else _resolve_hub_model_options
    return resolve(options, inventory).model_copy(update={"output_type": output_type})


def get_central_method(options: SubsetOptions, target: str | None) -> CentralMethod:
    method = options.central_method
    return method.get(target or "", "median") if isinstance(method, dict) else method


def _resolve_sample_options(options: SubsetOptions, inventory: Inventory) -> SubsetOptions:
    if options.likelihoods is None:
        raise InvalidInputError("likelihoods: sample output needs a log-likelihood for each model, to rank them by")
    for name, by_model in (("seeds", options.seeds), ("base_weights", options.base_weights)):
        if unknown := (by_model or {}).keys() - inventory.hub_models - options.likelihoods.keys():
            raise InvalidInputError(f"{name}: unknown model {format_names(unknown)}")
    _require_values("likelihoods", set(inventory.models) - options.likelihoods.keys(), "null")
    if options.base_weights is not None:
        if options.weighting:
            raise InvalidInputError("weighting cannot be combined with base_weights")
        usable = {model for model in inventory.models if options.likelihoods[model] is not None}
        _require_values("base_weights", usable - options.base_weights.keys(), "0")

    channels, sources = options.observation_targets.keys(), set(options.observation_targets.values())
    _require_targets("observation_targets", channels | sources, inventory)
    if names := format_names(channels & sources):
        raise InvalidInputError(f"observation_targets: {names} cannot be a channel and also an observation target")
    if isinstance(options.central_method, dict) and (names := format_names(options.central_method.keys() & sources)):
        raise InvalidInputError(f"central_method: {names} is an observation target, which is not scored")
    rank_members(options, inventory)
    weighting, levels = None if options.base_weights else "saturated", [0.025, 0.25, 0.75, 0.975]
    return _fill_defaults(options, min_n=30, objective="mae", weighting=weighting, envelope_quantiles=levels)


def _resolve_hub_model_options(options: SubsetOptions, inventory: Inventory) -> SubsetOptions:
    output_type = inventory.output_type
    if options.weighting not in (None, "equal"):
        raise InvalidInputError(f"weighting: {options.weighting} needs likelihoods, which {output_type} output lacks")
    if options.objective == "wis" and output_type != "quantile":
        raise InvalidInputError(f"objective: wis is not supported for output type {output_type}; use mae or r2_bias")
    # The output type fixes the central method. A scalar "median" may just be the field's default.
    centre, method = "mean" if output_type == "mean" else "median", options.central_method
    requested = set(method.values()) if isinstance(method, dict) else {method} - {"median"}
    if unsupported := requested - {centre}:
        raise InvalidInputError(f"central_method: {unsupported.pop()} is not supported for output type {output_type}")
    if options.holdout_from is not None:
        parse_holdout_round(options.holdout_from, inventory)
    parse_available_round(options.available_in, inventory)
    if options.holdout_from is not None and options.n_splits:
        raise InvalidInputError("n_splits cannot be combined with holdout_from, which defines a single split")
    ensemble_method = inventory.resolve_method(options.ensemble_fun, options.agg_fun)
    ensemble_fun, agg_fun = split_method(ensemble_method)
    options = options.model_copy(update={"ensemble_fun": ensemble_fun, "agg_fun": agg_fun, "central_method": centre})
    objective = "wis" if output_type == "quantile" else "mae"
    n_splits = DEFAULT_SPLIT_COUNT if options.holdout_from is None else None
    return _fill_defaults(
        options, min_n=DEFAULT_MIN_MODELS, objective=objective, weighting="equal", min_coverage=0.5, n_splits=n_splits
    )


def _fill_defaults(options: SubsetOptions, **defaults: object) -> SubsetOptions:
    return options.model_copy(update={name: defaults[name] for name in defaults if getattr(options, name) is None})


def _require_values(option: str, missing_models: set[str], exclusion_value: str) -> None:
    if names := format_names(missing_models):
        raise InvalidInputError(f"{option}: missing value for model {names}; use {exclusion_value} to exclude a member")


def _require_targets(option: str, targets: Iterable[str], inventory: Inventory) -> None:
    if unknown := set(targets) - set(inventory.targets):
        known = format_names(inventory.targets) or "none"
        raise InvalidInputError(f"{option}: unknown target {format_names(unknown)}; the selection has {known}")
