"""Each recipe's ensembles, the rows of the tables `ensemble`, `weights` and `outliers`, and the summary's type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby
from typing import NotRequired

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.jobs.ensemble.calibration import calibrate_ensemble
from hubscore.engine.jobs.ensemble.history import TargetRound
from hubscore.engine.jobs.ensemble.options import is_calibrated
from hubscore.engine.jobs.ensemble.round_forecasts import RoundForecasts, get_round_target_columns
from hubscore.engine.jobs.ensemble.samples import pool_samples
from hubscore.engine.jobs.ensemble.training_data import build_training_data
from hubscore.engine.jobs.ensemble.weighting import WeightedEnsemble, apply_recipe
from hubscore.engine.jobs.scores.job import ScoresSummary
from hubscore.engine.runner import Runner
from hubscore.schemas.options import Recipe


class EnsembleSummary(ScoresSummary):
    recipes: list[str]  # sorted
    latest_round: str | None
    flattered: NotRequired[bool]  # `EnsembleHistory.is_flattered`; absent from jobs of releases before 0.3
    outliers: dict[str, int]  # row counts of the table `outliers`, by model
    latest_outliers: list[str]  # models with an outlier in the latest round
    latest_single_member_task_count: NotRequired[int]
    # A sentence for each target in which `trained` has clearly lost to `equal`. The key is "" without a target column.
    trained_losses: NotRequired[dict[str, str]]


@dataclass(frozen=True)
class RecipeEnsemble:
    """One recipe's ensemble for one round and target."""

    recipe: str
    target_round: TargetRound
    weighted: WeightedEnsemble
    values: Floats  # (task, id), or (task, draw) padded with NaN; all NaN in tasks without an ensemble
    first_id: Ints | None = None  # (task,), samples only: a task's draws are numbered consecutively from this id


def build_recipe_ensembles(
    rounds: list[TargetRound], recipes: Mapping[str, Recipe], config: HubConfig, seed: int, runner: Runner
) -> list[RecipeEnsemble]:
    """Build each recipe's ensembles, ordered by round and then by recipe. `rounds` must be sorted by round."""
    output_type = rounds[0].forecasts.output_type

    def apply_recipes(current: TargetRound) -> dict[str, WeightedEnsemble]:
        get_training_data, results = cache(partial(build_training_data, current)), {}
        for name, recipe in recipes.items():
            results[name] = apply_recipe(current, recipe, get_training_data)
            if recipe.window and is_calibrated(recipe, output_type):
                results[name] = calibrate_ensemble(current, get_training_data(recipe.window), results[name])
        return results

    weighted = dict(zip(rounds, runner.map(apply_recipes, rounds, until=0.8), strict=True))

    def finalize_round(targets: list[TargetRound]) -> list[RecipeEnsemble]:
        ensembles = []
        for name in recipes:
            final = [weighted[current][name] for current in targets]
            outputs: Sequence[tuple[Floats, Ints | None]] = [(result.values, None) for result in final]
            if output_type == "sample":
                forecasts = [current.forecasts for current in targets]
                outputs = pool_samples(forecasts, [result.shares for result in final], config, seed)
            for current, result, (values, first_id) in zip(targets, final, outputs, strict=True):
                ensembles.append(RecipeEnsemble(name, current, result, values, first_id))
        return ensembles

    by_round = [list(targets) for _, targets in groupby(rounds, lambda current: current.forecasts.round)]
    return list(chain.from_iterable(runner.map(finalize_round, by_round, until=0.9)))


def insert_round_and_target(forecasts: RoundForecasts, config: HubConfig, rows: pl.DataFrame) -> pl.DataFrame:
    """Insert the round and target of `forecasts` after the first column of `rows`."""
    labels = (forecasts.tasks[name].new_from_index(0, len(rows)) for name in get_round_target_columns(config))
    first, *others = rows.get_columns()
    return pl.DataFrame([first, *labels, *others])


def _repeat_value(name: str, value: str | float, count: int) -> pl.Series:
    """Build a constant column. `pl.repeat` would run a query, which costs more than the rest of a round's table."""
    return pl.Series(name, [value]).new_from_index(0, count)


def build_ensemble_rows(ensemble: RecipeEnsemble) -> pl.DataFrame:
    """Return the ensemble as model output, with the recipe name as `model_id`."""
    forecasts = ensemble.target_round.forecasts
    task, column = np.nonzero(~np.isnan(ensemble.values))
    if ensemble.first_id is None:
        ids = pl.Series(forecasts.ids or [None], dtype=pl.String).gather(column)
    else:
        ids = pl.Series(ensemble.first_id[task] + column).cast(pl.String)
    model_id = _repeat_value("model_id", ensemble.recipe, len(task))
    output_type = _repeat_value("output_type", forecasts.output_type, len(task))
    values = pl.Series("value", ensemble.values[task, column])
    return pl.DataFrame([model_id, *forecasts.tasks[task], output_type, ids.alias("output_type_id"), values])


def build_weight_rows(ensemble: RecipeEnsemble, config: HubConfig) -> pl.DataFrame:
    """Return a row for each member, with its weight and the ensemble's method and calibration."""
    forecasts, weighted = ensemble.target_round.forecasts, ensemble.weighted
    constants: dict[str, str | float] = {
        "recipe": ensemble.recipe,
        "method": "linear_pool" if forecasts.draws else weighted.method,
        "scale": weighted.scale,
        "spread": weighted.spread,
        "n_training_tasks": weighted.n_training_tasks,
    }
    recipe, *others = (_repeat_value(name, value, len(forecasts.members)) for name, value in constants.items())
    rows = pl.DataFrame(
        [recipe, pl.Series("model_id", forecasts.members), pl.Series("weight", weighted.weights), *others]
    )
    return insert_round_and_target(forecasts, config, rows)


def merge_model_task_rows(
    chunks: Sequence[Mapping[str, pl.DataFrame]], task_counts: Sequence[int], config: HubConfig
) -> dict[str, pl.DataFrame]:
    """Return `weights` and `sums` with the rows of a target's model tasks merged. Weights are averaged over tasks."""
    keys = ["recipe", *get_round_target_columns(config)]
    sums = pl.concat(chunk["sums"] for chunk in chunks)
    totals = pl.exclude("benchmark", "log_offset")
    sums = sums.group_by(keys, maintain_order=True).agg(
        pl.first("benchmark", "log_offset"), pl.when(totals.null_count() == 0).then(totals.sum())
    )
    weights = pl.concat(c["weights"].with_columns(_count=count) for c, count in zip(chunks, task_counts, strict=True))
    weights = weights.with_columns(pl.col("weight") * pl.col("_count")).with_columns(
        pl.col("weight") / pl.sum("weight").over(keys),
        # The other columns describe the largest model task.
        pl.exclude(*keys, "model_id", "weight", "_count").get(pl.col("_count").arg_max()).over(keys),
    )
    weights = weights.with_columns(pl.sum("weight").over(*keys, "model_id").fill_nan(0)).drop("_count")
    weights = weights.unique([*keys, "model_id"], keep="first", maintain_order=True)
    return {"weights": weights, "sums": sums.select(chunks[0]["sums"].columns)}


def build_outlier_rows(current: TargetRound, ensembles: Sequence[RecipeEnsemble]) -> pl.DataFrame:
    """Return a row for each outlier or undecided forecast. `ensembles` are those of the same round and target."""
    forecasts, outliers = current.forecasts, current.outliers
    task, member = np.nonzero(outliers.is_outlier | outliers.is_undecided)
    excluded_from = [
        ", ".join(ensemble.recipe for ensemble in ensembles if not ensemble.weighted.shares[i, j]) or None
        for i, j in zip(task, member, strict=True)
    ]
    model_id = pl.Series("model_id", forecasts.members, pl.String).gather(member)
    ratio = pl.Series("size_ratio", outliers.ratio[task, member], nan_to_null=True)
    return pl.DataFrame([model_id, *forecasts.tasks[task], ratio, pl.Series("left_out_of", excluded_from, pl.String)])
