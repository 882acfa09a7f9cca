"""Resolution of an ensemble job's options, its benchmarks, and the earlier rounds that it must read."""

from collections.abc import Mapping

import polars as pl

from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.selection.selection import get_excluded_combinations, require_known_models, select_inventory
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import EnsembleOptions, OutputType, Recipe

EQUAL_RECIPE, TRAINED_RECIPE = "equal", "trained"
_DEFAULT_WINDOW = 8
DEFAULT_RECIPES = {EQUAL_RECIPE: Recipe(), "top": Recipe(weights="top"), TRAINED_RECIPE: Recipe(weights="trained")}


def resolve_options(options: EnsembleOptions, inventory: Inventory) -> EnsembleOptions:
    """Validate `options` against the selected forecasts, and fill in each recipe's defaults."""
    recipes = {}
    for name, recipe in (options.recipes or DEFAULT_RECIPES).items():
        try:
            recipes[name] = _resolve_recipe(recipe, inventory.config, inventory.output_type)
        except InvalidInputError as error:
            raise InvalidInputError(f"recipe {name}: {error.detail}") from None
        if isinstance(recipe.weights, dict):
            require_known_models(f"recipe {name}: weights", sorted(recipe.weights), inventory)
    if (benchmark := options.benchmark) not in (None, EQUAL_RECIPE, *recipes, *inventory.hub_models):
        raise InvalidInputError(f"benchmark: {benchmark!r} is neither a recipe of this job nor a model of the hub")
    if (model := benchmark or inventory.config.published_model) in recipes and model in inventory.hub_models:
        raise InvalidInputError(
            f"recipe {model} has the same name as the benchmark model. Rename it: "
            "the submission's model_id sets the file name"
        )
    return options.model_copy(update={"recipes": recipes})


def _resolve_recipe(recipe: Recipe, config: HubConfig, output_type: OutputType) -> Recipe:
    agg_fun = recipe.agg_fun
    if recipe.weights in ("skill", "trained") and not recipe.ensemble_fun:
        agg_fun = agg_fun or "mean"  # these weights are designed for the mean, whatever the hub's method
    resolved = {"window": (recipe.window or _DEFAULT_WINDOW) if recipe.needs_training else None}
    if not (recipe.ensemble_fun or agg_fun) and config.published_model and output_type != "sample":
        return recipe.model_copy(update=resolved)  # the method stays unset, to follow the hub's in each round
    ensemble_fun, agg_fun = split_method(config.resolve_method(recipe.ensemble_fun, agg_fun, output_type))
    return recipe.model_copy(update={**resolved, "ensemble_fun": ensemble_fun, "agg_fun": agg_fun})


def select_benchmarks(options: EnsembleOptions, hub: Hub, inventory: Inventory) -> dict[str | None, str]:
    """Return each target's benchmark: `options.benchmark`, else the published ensemble if any, else `equal`."""
    config, targets = hub.config, _split_by_target(inventory)
    if options.benchmark or not config.published_model:
        return dict.fromkeys(targets, options.benchmark or EQUAL_RECIPE)
    is_published = (pl.col("model_id") == config.published_model) & (pl.col("output_type") == inventory.output_type)
    published_targets = _split_by_target(hub.inventory.filter_entries(is_published))
    return {target: config.published_model if target in published_targets else EQUAL_RECIPE for target in targets}


def get_required_recipes(
    options: EnsembleOptions, config: HubConfig, benchmark_names: Mapping[str | None, str]
) -> dict[str, Recipe]:
    """Return the job's recipes sorted by name, plus `equal` if it is a benchmark or the job has `trained`."""
    assert options.recipes and options.output_type
    recipes = dict(sorted(options.recipes.items()))  # a stored request does not preserve key order
    if EQUAL_RECIPE in benchmark_names.values() or TRAINED_RECIPE in recipes:
        recipes.setdefault(EQUAL_RECIPE, _resolve_recipe(Recipe(), config, options.output_type))
    return recipes


def is_calibrated(recipe: Recipe, output_type: OutputType | None) -> bool:
    """Return whether `calibrate_ensemble` applies to the recipe."""
    return recipe.weights == "trained" and output_type == "quantile"


def get_lookback_depth(options: EnsembleOptions) -> int:
    """Return the number of earlier rounds that can affect a round's ensemble.

    Beyond the longest window, one further round can decide which of two members is an outlier.
    """
    return 1 + max(recipe.window or 0 for recipe in (options.recipes or {}).values())


def remove_round_filters(options: EnsembleOptions, config: HubConfig) -> EnsembleOptions:
    """Return `options` without the conditions that select only on rounds."""
    filters = {name: condition for name, condition in options.filter.items() if name != config.round_column}
    exclusions = [entry for entry in get_excluded_combinations(options) if entry.keys() != {config.round_column}]
    return options.model_copy(update={"filter": filters, "exclude": exclusions, "n_last": None, "season": None})


def list_training_rounds(options: EnsembleOptions, hub: Hub) -> tuple[Inventory, dict[str | None, list[str]]]:
    """Return the inventory available for training, and each target's rounds in it, earliest first."""
    available = select_inventory(hub, remove_round_filters(options, hub.config))
    return available, {target: get_round_labels(subset) for target, subset in _split_by_target(available).items()}


def get_round_labels(inventory: Inventory) -> list[str]:
    """Return the inventory's rounds as strings, earliest first."""
    return inventory.rounds.cast(pl.String).to_list()


def _split_by_target(inventory: Inventory) -> dict[str | None, Inventory]:
    """Split `inventory` by target name. The only key is None if the hub has no target column."""
    if not (column := inventory.config.target_column):
        return {None: inventory} if len(inventory.entries) else {}
    names = inventory.entries[column].cast(pl.String).unique()
    return {name: inventory.filter_entries(pl.col(column).cast(pl.String).eq_missing(name)) for name in names}
