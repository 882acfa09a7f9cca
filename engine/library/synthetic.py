"""Synthetic hubs for the demo, tests and benchmarks: seasonal epidemics, and models that differ in bias and noise."""

import calendar
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, get_args

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from hubscore.engine.arrays import Floats
from hubscore.engine.hub.columns import get_task_columns
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import OutputType

LEVELS = (0.01, 0.025, *(round(0.05 * step, 2) for step in range(1, 20)), 0.975, 0.99)
CATEGORIES = ("low", "moderate", "high", "very high")
_THRESHOLDS = np.array([40.0, 150.0, 500.0])
_HORIZON_COUNT, _DRAW_COUNT = 4, 20
_TEAMS = ("aspen", "beech", "cypress", "fir", "hazel", "juniper", "larch", "maple", "oak", "pine", "rowan", "yew")
_METHODS = ("arima", "seir", "gbm", "renewal", "ets", "kalman", "analog")
_ENSEMBLE_ID, BASELINE_ID = "demohub-ensemble", "demohub-baseline"
_DEMO_WEEK_COUNT, _OFF_SEASON_WEEKS = 56, range(18, 30)
_DUPLICATE_PAIR = ("hazel-ets", "aspen-arima")
_LOCATION_NAMES = (
    *("Ashford", "Brookvale", "Coldwater", "Dunmore", "East Haven", "Fairmead"),
    *("Glenrock", "Highfield", "Ironbridge", "Kingsport", "Lakeside", "Marlow"),
)
_Ids = list[str | None]  # values of output_type_id


def synthetic_hub(
    seed: int = 0,
    models: int = 10,
    locations: int = 12,
    rounds: int = 26,
    output_types: Sequence[str] = ("quantile",),
    first_round: date = date(2025, 10, 18),
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Generate weekly forecasts and observations. Some models skip rounds, and the last weeks are unobserved.

    Args:
        seed: The random seed.
        models: The number of models.
        locations: The number of locations.
        rounds: The number of weekly rounds, each with 4 horizons.
        output_types: The output types to generate.
        first_round: The reference date of the first round.

    Returns:
        `(model_output, oracle_output)` in the hubverse format.

    Example:
        >>> model_output, oracle_output = synthetic_hub(models=2)
        >>> model_output["model_id"].unique().sort().to_list()
        ['aspen-arima', 'beech-seir']
    """
    if not set(known := get_args(OutputType)).issuperset(output_types) or not output_types:
        raise InvalidInputError(f"output_types must be a list of {', '.join(known)}, not {output_types!r}")
    rng = np.random.default_rng(seed)
    weeks = np.arange(rounds + _HORIZON_COUNT)
    peak, width = rng.normal(13, 2, (locations, 1)), rng.uniform(3, 5, (locations, 1))
    wave = np.exp(-0.5 * (((weeks - peak + 15) % 30 - 15) / width) ** 2)
    truth = np.log(rng.lognormal(6, 0.6, (locations, 1)) * (0.04 + wave))  # (location, week)
    counts = rng.poisson(np.exp(truth + rng.normal(0, 0.08, truth.shape))).astype(np.float64)

    submitted = rng.random((models, rounds)) > rng.choice([0, 0, 0.05, 0.2], (models, 1))
    shape = (models, rounds, locations, _HORIZON_COUNT)
    model, round_, location, step = np.argwhere(np.broadcast_to(submitted[..., None, None], shape)).T
    bias, lag = rng.normal(0, 0.12, models)[model], rng.uniform(-0.1, 0.6, models)[model]
    noise = rng.uniform(0.06, 0.16, models)[model] * np.sqrt(1 + step)
    future = truth[location, round_ + step + 1]
    shock = rng.normal(0, 0.05, shape[1:3])[round_, location] * (1 + step)
    centre = future + lag * (truth[location, round_] - future) + bias + shock + noise * rng.normal(size=len(model))
    spread = (noise + 0.05 * (1 + step)) * rng.uniform(0.6, 1.6, models)[model]

    names = [f"{_TEAMS[i % 12]}{i // 84 or ''}-{_METHODS[i % 7]}" for i in range(models)]
    dates = pl.Series([first_round + timedelta(weeks=int(week)) for week in weeks])
    location_ids = pl.Series([f"{i + 1:02d}" for i in range(locations)])
    target = pl.lit("wk inc hosp")
    keys = pl.select(
        model_id=pl.Series(names).gather(model),
        reference_date=dates.gather(round_),
        target=target,
        horizon=pl.Series(step + 1),
        location=location_ids.gather(location),
        target_end_date=dates.gather(round_ + step + 1),
    )
    location, week = np.indices((locations, rounds + 1)).reshape(2, -1)
    observed = pl.select(target=target, location=location_ids.gather(location), target_end_date=dates.gather(week))
    forecasts, oracle = [], []
    for output_type in output_types:
        ids, values = _generate_forecasts(output_type, centre[:, None], spread[:, None], rng)
        forecasts.append(_to_long_format(keys, output_type, ids, "value", values))
        ids, values = _encode_observations(output_type, ids, counts[location, week, None])
        oracle.append(_to_long_format(observed, output_type, ids, "oracle_value", values))
    return pl.concat(forecasts), pl.concat(oracle)


def _generate_forecasts(
    output_type: str, centre: Floats, spread: Floats, rng: np.random.Generator
) -> tuple[_Ids, Floats]:
    """Return the output ids and values `(forecast, id)` of lognormal forecasts."""
    if output_type == "quantile":
        return [str(level) for level in LEVELS], np.exp(centre + spread * ndtri(LEVELS)).round(2)
    if output_type == "sample":
        draws = np.exp(centre + spread * rng.normal(size=(len(centre), _DRAW_COUNT)))
        return [str(i + 1) for i in range(_DRAW_COUNT)], draws.round()
    if output_type in ("mean", "median"):
        return [None], np.exp(centre + spread**2 / 2 * (output_type == "mean")).round(2)
    cdf = ndtr((np.log(_THRESHOLDS) - centre) / spread)
    if output_type == "cdf":
        return [f"{threshold:g}" for threshold in _THRESHOLDS], cdf
    return list(CATEGORIES), np.diff(cdf, prepend=0, append=1)


def _encode_observations(output_type: str, ids: _Ids, counts: Floats) -> tuple[_Ids, Floats]:
    if output_type not in ("pmf", "cdf"):
        return [None], counts
    cdf = (counts <= _THRESHOLDS).astype(np.float64)
    return ids, cdf if output_type == "cdf" else np.diff(cdf, prepend=0, append=1)


def _to_long_format(keys: pl.DataFrame, output_type: str, ids: _Ids, column: str, values: Floats) -> pl.DataFrame:
    rows = keys.with_columns(output_type=pl.lit(output_type))
    rows = rows.join(pl.Series("output_type_id", ids, pl.String).to_frame(), how="cross", maintain_order="left_right")
    return rows.with_columns(pl.Series(column, values.ravel()))


@dataclass(frozen=True)
class DemoHub:
    """Synthetic forecasts with the metadata, labels and tasks.json of a real hub."""

    settings: dict[str, Any]  # the request body of PUT on a hub
    model_output: pl.DataFrame
    oracle_output: pl.DataFrame

    @property
    def rounds(self) -> list[str]:
        return self.model_output["reference_date"].unique().sort().cast(pl.String).to_list()

    def drop_latest_week(self) -> DemoHub:
        """Return a copy without the latest round and the latest observations."""
        rounds, dates = pl.col("reference_date"), pl.col("target_end_date")
        earlier = self.model_output.filter(rounds < rounds.max()), self.oracle_output.filter(dates < dates.max())
        return DemoHub(self.settings, *earlier)


def build_demo_hub(today: date) -> DemoHub:
    """Return two seasons of a hub whose latest round is the last Saturday up to `today`. Only the dates depend on it.

    The hub has twelve teams' models, a flat baseline and the members' median ensemble. Two models are not designated,
    and one member nearly duplicates another.
    """
    latest_round = today - timedelta(days=(today.weekday() - calendar.SATURDAY) % 7)
    first_round = latest_round - timedelta(weeks=_DEMO_WEEK_COUNT - 1)
    forecasts, oracle = synthetic_hub(seed=2, models=12, rounds=_DEMO_WEEK_COUNT, first_round=first_round)
    off_season = [first_round + timedelta(weeks=week) for week in _OFF_SEASON_WEEKS]
    forecasts = _blend_models(forecasts.filter(~pl.col("reference_date").is_in(off_season)), *_DUPLICATE_PAIR)
    oracle = oracle.filter(pl.col("target_end_date") <= latest_round)
    models = forecasts["model_id"].unique().sort().to_list()
    members = models[:-2]
    keys = [*get_task_columns(forecasts.columns), "output_type", "output_type_id"]
    member_rows = forecasts.filter(pl.col("model_id").is_in(members))
    ensemble = member_rows.group_by(keys, maintain_order=True).agg(pl.median("value"))
    baseline = _build_baseline(ensemble.drop("value"), oracle)
    ensemble = ensemble.with_columns(model_id=pl.lit(_ENSEMBLE_ID))
    metadata: dict[str, dict[str, Any]] = {
        model: {"team_name": f"Team {model.partition('-')[0].title()}", "designated_model": model in members}
        for model in (*models, BASELINE_ID, _ENSEMBLE_ID)
    }
    metadata[BASELINE_ID] |= {"team_name": "the hub", "model_name": "Last week's value, carried forward"}
    metadata[_ENSEMBLE_ID] |= {"team_name": "the hub", "model_name": "The members' median"}
    metadata[_ENSEMBLE_ID]["ensemble_of_hub_models"] = True
    labels = {"location": dict(zip(oracle["location"].unique().sort(), _LOCATION_NAMES, strict=True))}
    settings = {"public": True, "models": metadata, "labels": labels, "tasks": _build_tasks_json(forecasts)}
    return DemoHub(settings, pl.concat([forecasts, ensemble, baseline], how="diagonal"), oracle)


def _blend_models(forecasts: pl.DataFrame, model: str, source: str) -> pl.DataFrame:
    """Move the values of `model` most of the way to those of `source`, in the tasks that both forecast."""
    keys = [*get_task_columns(forecasts.columns), "output_type_id"]
    copies = forecasts.filter(model_id=source).select(*keys, model_id=pl.lit(model), _source="value")
    rows = forecasts.join(copies, [*keys, "model_id"], "left", maintain_order="left")
    blended = (0.2 * pl.col("value") + 0.8 * pl.col("_source")).round(2)
    return rows.with_columns(value=blended.fill_null(pl.col("value"))).drop("_source")


def _build_tasks_json(forecasts: pl.DataFrame) -> dict[str, Any]:
    distinct = {name: forecasts[name].unique().sort() for name in get_task_columns(forecasts.columns)}
    ids = {name: values.cast(pl.String) if values.dtype == pl.Date else values for name, values in distinct.items()}
    target = ids["target"][0]
    info = {"target_name": "Weekly hospital admissions (synthetic)", "target_units": "admissions", "time_unit": "week"}
    info |= {"target_id": target, "target_type": "continuous"}
    task = {
        "task_ids": {name: {"required": None, "optional": values.to_list()} for name, values in ids.items()},
        "output_type": {"quantile": {"output_type_id": {"required": list(LEVELS)}, "value": {"minimum": 0}}},
        "target_metadata": [{**info, "target_keys": {"target": target}, "is_step_ahead": True}],
    }
    return {"rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": [task]}]}


def _build_baseline(rows: pl.DataFrame, oracle: pl.DataFrame) -> pl.DataFrame:
    """Forecast each round's latest observation, with the spread of a random walk."""
    last_observed = oracle.select("location", reference_date="target_end_date", _last="oracle_value")
    normal = pl.col("output_type_id").replace_strict(list(map(str, LEVELS)), ndtri(LEVELS).tolist())
    value = (pl.col("_last") + 0.5) * (0.3 * pl.col("horizon").sqrt() * normal).exp()
    rows = rows.join(last_observed, ["location", "reference_date"], maintain_order="left")
    return rows.with_columns(model_id=pl.lit(BASELINE_ID), value=value.round(2)).drop("_last")
