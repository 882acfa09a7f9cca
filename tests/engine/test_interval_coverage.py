"""Every statistic that accepts `interval` covers its true value in at least 92% of simulated seasons.

Each location is an independent season with a lag-1 autocorrelation of 0.55, the highest observed in a real hub.
"""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

from hubscore.engine import aggregate
from hubscore.engine.scoring.metrics import METRIC_FORMULAS, MetricInputs
from hubscore.engine.scoring.relative_skill import compute_relative_skill

HORIZONS, AUTOCORRELATION = 4, 0.55
LEVELS = np.array([0.025, 0.05, 0.25, 0.5, 0.75, 0.95, 0.975])
AGGREGATE_OPTIONS = {"by": ["model_id", "location"], "interval": 0.95}
parametrize_rounds = pytest.mark.parametrize("rounds", [6, 8, 15, 27, 60])


def simulate_noise(rng, seasons, models, rounds):
    """Return standard normal `(season, model, round, horizon)`, with 2/3 of the variance shared within a round."""
    shocks = rng.normal(size=(seasons, models, rounds + 20, 1)) * np.sqrt(1 - AUTOCORRELATION**2)
    shared = lfilter([1], [1, -AUTOCORRELATION], shocks, axis=2)[:, :, 20:]
    return np.sqrt(2 / 3) * shared + np.sqrt(1 / 3) * rng.normal(size=(seasons, models, rounds, HORIZONS))


def build_frame(shape, **columns):
    location, model, week, horizon = np.indices(shape).reshape(4, -1)
    keys = {
        "model_id": pl.Series(list("abc")).gather(model),
        "location": location,
        "round_id": week,
        "horizon": horizon,
    }
    return pl.DataFrame(keys | {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})


def compute_coverage(table, truth, prefix=""):
    """Return the fraction of intervals that contain `truth`, asserting that most seasons have an interval."""
    inside = (table[f"{prefix}lower"] <= truth) & (truth <= table[f"{prefix}upper"])
    assert inside.null_count() < len(inside) / 2, prefix
    return inside.mean()


def simulate_importance(rounds, shape):
    rng = np.random.default_rng(rounds)
    noise, size = simulate_noise(rng, 1500, 1, rounds), np.exp(0.7 * simulate_noise(rng, 1500, 1, rounds))
    values = {"even": noise, "harmful": -size * np.exp(0.5 * noise), "helpful": size * (noise + 0.5)}[shape]
    return build_frame(noise.shape, importance=values, ensemble_score=size, score=1.0, std_error=0.0)


@parametrize_rounds
@pytest.mark.parametrize("shape", ["even", "harmful", "helpful"])
@pytest.mark.slow
def test_importance_intervals_cover_the_true_value(rounds, shape):
    rows = simulate_importance(rounds, shape)
    values, means = rows["importance"], aggregate(rows, **AGGREGATE_OPTIONS)
    coverage = {
        "mean": compute_coverage(means, values.mean()),
        "relative": compute_coverage(means, values.sum() / rows["ensemble_score"].sum(), "relative_importance_"),
        "sum": compute_coverage(aggregate(rows, fun="sum", **AGGREGATE_OPTIONS), values.mean() * rounds * HORIZONS),
        "median": compute_coverage(aggregate(rows, fun="median", **AGGREGATE_OPTIONS), values.median()),
    }
    assert max(coverage.values()) < 0.99, coverage  # intervals must not be uninformatively wide
    for prob in [0.25, 0.75] * (rounds >= 8) + [0.1, 0.9] * (rounds >= 27):
        coverage[prob] = compute_coverage(
            aggregate(rows, fun="quantile", prob=prob, **AGGREGATE_OPTIONS), values.quantile(prob)
        )
    assert min(coverage.values()) >= 0.92, coverage


def simulate_scores(rounds, output_type):
    """Simulate three models of unequal skill that skip 10% of the tasks, with a scale that varies over the season."""
    rng, shape = np.random.default_rng(rounds), (500, 3, rounds, HORIZONS)
    size = np.exp(0.4 * simulate_noise(rng, 500, 1, rounds))
    error = 0.6 * simulate_noise(rng, 500, 1, rounds) + np.array([0.6, 0.8, 1.2])[:, None, None] * simulate_noise(
        rng, *shape[:3]
    )
    spread = {"quantile": norm.ppf(LEVELS), "sample": norm.ppf(np.arange(0.05, 1, 0.1))}.get(output_type, 0)
    values, observed = (
        (size[..., None] * (error[..., None] + spread)).reshape(error.size, -1),
        np.zeros((error.size, 1)),
    )
    if output_type == "pmf":
        probability = norm.cdf(0.5 + error.reshape(-1, 1))
        values, observed = np.hstack([probability, 1 - probability]), observed + np.array([1, 0])
    forecasts = MetricInputs(values, observed, LEVELS)
    scores = {name: formula(forecasts).reshape(shape) for name, formula in METRIC_FORMULAS[output_type].items()}
    return build_frame(shape, **scores).filter(rng.random(error.size) > 0.1), scores


@pytest.mark.parametrize("rounds", [6, 8, 27, 60])
@pytest.mark.parametrize("output_type", ["quantile", "mean", "median", "pmf", "sample"])
@pytest.mark.slow
def test_score_intervals_cover_the_true_value(rounds, output_type):
    rows, scores = simulate_scores(rounds, output_type)
    main_metric = next(iter(scores))
    table = aggregate(rows, relative=main_metric, baseline="b", **AGGREGATE_OPTIONS)
    truth = {name: values.mean((0, 2, 3)) for name, values in scores.items()}
    skill = compute_relative_skill(truth[main_metric][None])
    truth |= {f"{main_metric}_relative_skill": skill, f"{main_metric}_scaled_relative_skill": skill / skill[1]}
    bounded = [name.removesuffix("_lower") for name in table.columns if name.endswith("_lower")]
    assert set(truth) - set(bounded) == ({"dss", "log_score"} if output_type == "sample" else set())
    coverage = {}
    for name in bounded:
        compared = table.filter(pl.col("model_id") != "b") if "scaled" in name else table
        coverage[name] = compute_coverage(
            compared, compared["model_id"].replace_strict(list("abc"), truth[name]), f"{name}_"
        )
    assert min(coverage.values()) >= 0.92, coverage


@pytest.mark.parametrize(("late_model", "late_rounds"), [("a", 8), ("b", 8), ("c", 2)])
def test_skill_intervals_cover_the_true_value_if_a_model_joins_late(late_model, late_rounds):
    rows, scores = simulate_scores(30, "median")
    rows = rows.filter((pl.col("model_id") != late_model) | (pl.col("round_id") >= 30 - late_rounds))
    table = aggregate(rows, relative="ae_point", baseline="b", **AGGREGATE_OPTIONS).filter(model_id="a")
    skill, baseline_skill, _ = compute_relative_skill(scores["ae_point"].mean((0, 2, 3))[None]).tolist()
    assert compute_coverage(table, skill, "ae_point_relative_skill_") >= 0.92
    assert compute_coverage(table, skill / baseline_skill, "ae_point_scaled_relative_skill_") >= 0.92
