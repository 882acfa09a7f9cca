"""The metrics of each output type, named and defined as in R's scoringutils, and the main metric of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.averages import compute_median
from hubscore.engine.scoring import losses
from hubscore.engine.scoring.joint import JOINT_FORMULAS
from hubscore.schemas.options import OutputType

_COVERAGE_PATTERN = re.compile(r"interval_coverage_([1-9][0-9]?(\.[0-9]{1,4})?|100)")


@dataclass(frozen=True)
class MetricInputs:
    """Forecasts of one output type and their observations, with cached values that several metrics share."""

    values: Floats  # (forecast, id); absent draws are NaN, and categories are in order if they have one
    observed: Floats  # (forecast, 1), or (forecast, id) for pmf and cdf
    levels: Floats  # (id,) for quantiles

    @cached_property
    def error(self) -> Floats:
        return self.values - self.observed

    @cached_property
    def draw_count(self) -> Floats:
        return np.asarray((~np.isnan(self.values)).sum(1), np.float64)

    @cached_property
    def sample_median(self) -> Floats:
        return compute_median(self.values[:, :, None])[:, 0]

    @cached_property
    def sample_dispersion(self) -> Floats:
        return losses.compute_crps(self.values, self.sample_median[:, None])

    @cached_property
    def crps(self) -> Floats:
        return losses.compute_crps(self.values, self.observed)

    def find_level_index(self, level: float) -> int | None:
        indices = np.flatnonzero(np.abs(self.levels - level) < 1e-6)
        return int(indices[0]) if len(indices) else None


# Returns (forecast,), or None if the forecasts lack the levels that the metric needs.
MetricFormula = Callable[[MetricInputs], Floats | None]


def _compute_wis_component(forecasts: MetricInputs, side: int) -> Floats | None:
    """Return overprediction (`side` 1), underprediction (-1) or dispersion (0), summed over central intervals."""
    levels = forecasts.levels
    if not np.allclose(levels + levels[::-1], 1, rtol=0, atol=1e-6):
        return None
    if side == 0:
        terms, weight = forecasts.values, np.sign(levels - 0.5) * 2 * np.minimum(levels, 1 - levels)
    else:
        # Only the interval bound nearer the observation contributes. The median counts as half an interval.
        terms, weight = np.maximum(side * forecasts.error, 0), 1 + np.sign(side * (0.5 - levels))
    # Not a matrix product, whose last bit would depend on the job's partitioning.
    return np.asarray(np.einsum("fl,l->f", terms, weight / len(levels)))


def _compute_quantile_bias(forecasts: MetricInputs) -> Floats | None:
    """Return `1 - 2t`, for the level t nearest the observation on the side away from the median."""
    levels, error = forecasts.levels, forecasts.error
    if levels[0] > 0.5 or levels[-1] < 0.5:
        return None
    above = int(np.searchsorted(levels, 0.5))
    centre = error[:, above]
    if levels[above] != 0.5:
        fraction = (levels[above] - 0.5) / (levels[above] - levels[above - 1])
        centre = centre - fraction * (centre - error[:, above - 1])
    padded = np.concatenate([[0], levels, [1]])
    side = np.where(centre[:, None] > 0, error <= 0, error < 0)
    level: Floats = padded[np.count_nonzero(side, axis=1) + (centre < 0)]
    return np.where(centre == 0, 0, 1 - 2 * level)


def _compute_quantile_ae_median(forecasts: MetricInputs) -> Floats | None:
    middle = forecasts.find_level_index(0.5)
    return None if middle is None else losses.compute_absolute_error(forecasts.values[:, [middle]], forecasts.observed)


def _compute_coverage(forecasts: MetricInputs, percent: float) -> Floats | None:
    low, high = forecasts.find_level_index(0.5 - percent / 200), forecasts.find_level_index(0.5 + percent / 200)
    if low is None or high is None:
        return None
    lower, observed, upper = forecasts.values[:, low], forecasts.observed[:, 0], forecasts.values[:, high]
    return np.asarray((lower <= observed) & (observed <= upper), np.float64)


def _compute_crps_component(forecasts: MetricInputs, side: int) -> Floats:
    """Return the CRPS minus its value at the median, where the median is too high (`side` 1) or too low (-1)."""
    on_side = side * (forecasts.sample_median - forecasts.observed[:, 0]) > 0
    return np.where(on_side, forecasts.crps - forecasts.sample_dispersion, 0)


def _compute_sample_bias(forecasts: MetricInputs) -> Floats:
    """Return `1 - 2 P(X < y) - P(X = y)`."""
    return np.asarray(np.nansum(np.sign(forecasts.error), 1) / forecasts.draw_count)


def _compute_dss(forecasts: MetricInputs) -> Floats:
    """Return the Dawid-Sebastiani score with the population variance, or NaN where all draws are equal."""
    is_constant = np.nanmax(forecasts.values, 1) == np.nanmin(forecasts.values, 1)
    variance = np.where(is_constant, np.nan, np.nanvar(forecasts.values, 1))
    return np.asarray(np.nanmean(forecasts.error, 1) ** 2 / variance + np.log(variance))


METRIC_FORMULAS: dict[OutputType, dict[str, MetricFormula]] = {
    "quantile": {
        "wis": lambda f: losses.compute_wis(f.values, f.observed, f.levels),
        "overprediction": partial(_compute_wis_component, side=1),
        "underprediction": partial(_compute_wis_component, side=-1),
        "dispersion": partial(_compute_wis_component, side=0),
        "bias": _compute_quantile_bias,
        "ae_median": _compute_quantile_ae_median,
        "interval_coverage_50": partial(_compute_coverage, percent=50),
        "interval_coverage_90": partial(_compute_coverage, percent=90),
        "interval_coverage_95": partial(_compute_coverage, percent=95),
    },
    "mean": {"se_point": lambda f: losses.compute_squared_error(f.values, f.observed)},
    "median": {"ae_point": lambda f: losses.compute_absolute_error(f.values, f.observed)},
    "pmf": {
        "log_score": lambda f: losses.compute_log_score(f.values, f.observed),
        "rps": lambda f: losses.compute_squared_error(f.values.cumsum(1), f.observed.cumsum(1)),
    },
    "cdf": {"rps": lambda f: losses.compute_squared_error(f.values, f.observed)},
    "sample": {
        "crps": lambda f: f.crps,
        "overprediction": partial(_compute_crps_component, side=1),
        "underprediction": partial(_compute_crps_component, side=-1),
        "dispersion": lambda f: f.sample_dispersion,
        "bias": _compute_sample_bias,
        "dss": _compute_dss,
        "log_score": lambda f: losses.compute_kde_log_score(f.error),
        "mad": lambda f: 1.4826 * compute_median(np.abs(f.values - f.sample_median[:, None])[:, :, None])[:, 0],
        "ae_median": lambda f: np.abs(f.sample_median - f.observed[:, 0]),
        "se_mean": lambda f: np.nanmean(f.error, 1) ** 2,
    },
}


def parse_nominal_coverage(name: str) -> float | None:
    """Return the percentage in a metric name such as `interval_coverage_80`, or None."""
    match = _COVERAGE_PATTERN.fullmatch(name)
    return float(match[1]) if match else None


def find_metric(output_type: OutputType, name: str) -> MetricFormula | None:
    """Return the formula of metric `name`, or None if `output_type` does not have it."""
    if output_type == "quantile" and (percent := parse_nominal_coverage(name)):
        return partial(_compute_coverage, percent=percent)
    return METRIC_FORMULAS[output_type].get(name)


def is_metric(name: str) -> bool:
    """Return whether any scores job can have a metric column of this name."""
    return name in JOINT_FORMULAS or any(find_metric(output_type, name) for output_type in METRIC_FORMULAS)


def is_loss(name: str, output_type: OutputType) -> bool:
    """Return whether a metric is non-negative with optimum 0, so that its ratios are meaningful."""
    is_density_score = name == "dss" or (name, output_type) == ("log_score", "sample")
    return not (is_density_score or name == "bias" or parse_nominal_coverage(name))


@dataclass(frozen=True)
class MainMetric:
    """The metric of an output type that importance and member selection use."""

    name: str
    loss: Callable[[Floats, Floats, Floats], Floats]  # (forecasts, observations, levels)
    # For a loss that is a sum over ids: (errors, levels, id count) -> its terms. Overwrites the errors.
    terms: Callable[[Floats, Floats, int], Floats] | None = None


def _compute_pinball_terms(error: Floats, level: Floats, id_count: int) -> Floats:
    under = error * (-2 * level / id_count)
    error *= 2 * (1 - level) / id_count
    return np.maximum(error, under, out=error)


def _compute_squared_terms(error: Floats, _level: Floats, _id_count: int) -> Floats:
    return np.square(error, out=error)


def _ignore_levels(loss: Callable[[Floats, Floats], Floats]) -> Callable[[Floats, Floats, Floats], Floats]:
    return lambda forecast, observed, _levels: loss(forecast, observed)


MAIN_METRICS: dict[OutputType, MainMetric] = {
    "quantile": MainMetric("wis", losses.compute_wis, _compute_pinball_terms),
    "median": MainMetric("ae_point", _ignore_levels(losses.compute_absolute_error), _compute_pinball_terms),
    "mean": MainMetric("se_point", _ignore_levels(losses.compute_squared_error), _compute_squared_terms),
    "cdf": MainMetric("rps", _ignore_levels(losses.compute_squared_error), _compute_squared_terms),
    "pmf": MainMetric("log_score", _ignore_levels(losses.compute_log_score)),
    "sample": MainMetric("crps", _ignore_levels(losses.compute_crps)),
}
