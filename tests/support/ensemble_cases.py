"""Small synthetic seasons for the tests of the ensemble job."""

from datetime import date, timedelta

import numpy as np
import polars as pl
from scipy.special import ndtri

from hubscore.engine.library.jobs import build_ensemble

LEVELS = (0.025, 0.05, 0.25, 0.5, 0.75, 0.95, 0.975)
TASK_COLUMNS = ["reference_date", "target", "horizon", "location", "target_end_date"]
IS_MEDIAN = pl.col("output_type_id") == "0.5"


def get_date(week):
    return date(2025, 11, 1) + timedelta(weeks=week)


def build_tasks(rounds=10, locations=("01", "02", "04"), horizons=(0, 1), targets=("hosp",)):
    rows = [
        (get_date(r), t, h, loc, get_date(r + h))
        for r in range(rounds)
        for t in targets
        for h in horizons
        for loc in locations
    ]
    return pl.DataFrame(rows, TASK_COLUMNS, orient="row")


def build_forecasts(tasks, output_type="quantile", **models):
    """Build forecasts around each model's centre: a number, or an expression on the tasks that may be null."""
    factors = {str(level): float(np.exp(0.2 * ndtri(level))) for level in LEVELS}
    ids = factors if output_type == "quantile" else {None: 1.0}
    shape = pl.DataFrame({"output_type_id": pl.Series(ids.keys(), dtype=pl.String), "_factor": list(ids.values())})
    frames = [
        tasks.with_columns(model_id=pl.lit(name), _centre=centre).cast({"_centre": pl.Float64})
        for name, centre in models.items()
    ]
    rows = pl.concat(frames).drop_nulls("_centre").join(shape, how="cross", maintain_order="left_right")
    value = pl.col("_centre") * pl.col("_factor")
    return rows.select(
        "model_id", *TASK_COLUMNS, output_type=pl.lit(output_type), output_type_id="output_type_id", value=value
    )


def build_oracle(tasks, value=100.0):
    return (
        tasks.select("target", "location", "target_end_date")
        .unique(maintain_order=True)
        .with_columns(oracle_value=value)
    )


def build_probability_forecasts(tasks, output_type, ids, **models):
    """Build forecasts in which each model gives the same probabilities in every task."""
    rows = [
        (name, output_type, id_, float(p))
        for name, probabilities in models.items()
        for id_, p in zip(ids, probabilities, strict=True)
    ]
    return pl.DataFrame(rows, ["model_id", "output_type", "output_type_id", "value"], orient="row").join(
        tasks, how="cross"
    )


def build_probability_oracle(tasks, output_type, ids, values):
    rows = pl.DataFrame({"output_type": output_type, "output_type_id": ids, "oracle_value": values})
    return build_oracle(tasks).drop("oracle_value").join(rows, how="cross")


def generate_season(seed=0, rounds=22, targets=("hosp",)):
    """Generate seven models of varying skill with gaps, and observations that are revised up 10% after a week."""
    rng, tasks = np.random.default_rng(seed), build_tasks(rounds, targets=targets)
    truth = build_oracle(tasks)
    truth = truth.with_columns(oracle_value=np.round(rng.lognormal(5, 0.5, len(truth))))
    centre = tasks.join(truth, truth.columns[:3], maintain_order="left")["oracle_value"].to_numpy()
    models = {}
    for i in range(7):
        model_centre = centre * rng.lognormal(0.05 * (i - 3), 0.1 + 0.05 * i, len(tasks))
        model_centre[rng.random(len(tasks)) < 0.1] = np.nan
        models[f"team-m{i}"] = pl.Series(model_centre, nan_to_null=True)
    versions = [
        truth.with_columns(pl.col("oracle_value") * share, as_of=pl.col("target_end_date") + timedelta(days=lag))
        for share, lag in ((1 / 1.1, 4), (1, 11))
    ]
    return build_forecasts(tasks, **models), pl.concat(versions)


def get_values(result, recipe, *predicates):
    return result.tables["ensemble"].filter(pl.col("model_id") == recipe, *predicates)["value"].to_numpy()


def get_weights(result, recipe, week):
    rows = result.tables["weights"].filter(recipe=recipe, reference_date=get_date(week))
    return dict(rows.select("model_id", "weight").iter_rows())


def run_recipe(rows, oracle=None, tasks=None, **recipe):
    """Run an ensemble job with a single recipe, named `it`."""
    return build_ensemble(rows, oracle, tasks=tasks, recipes={"it": recipe})


def build_tasks_json(tasks, output_type, spec):
    task_ids = {
        column.name: {
            "required": None,
            "optional": column.unique().sort().cast(pl.String if column.dtype == pl.Date else column.dtype).to_list(),
        }
        for column in tasks
    }
    task = {"task_ids": task_ids, "output_type": {output_type: spec}}
    return {"rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": [task]}]}
