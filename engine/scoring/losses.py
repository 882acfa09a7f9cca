"""Scoring rules for single forecasts, shared by every job kind.

Forecasts are `(..., id)`. Observations broadcast against them: `(..., 1)`, or for pmf and cdf `(..., id)`
of 0 and 1. Each score is `(...)`.
"""

import numpy as np

from hubscore.engine.arrays import Floats


def compute_wis(quantiles: Floats, observed: Floats, levels: Floats) -> Floats:
    """Return the mean over levels t of `2 (1{y <= q} - t)(q - y)`, which is `|e| + (1 - 2t) e` with `e = q - y`."""
    error = quantiles - observed
    asymmetry = np.einsum("...l,l->...", error, 1 - 2 * levels)
    score: Floats = (np.einsum("...l->...", np.abs(error, out=error)) + asymmetry) / len(levels)
    return score


def compute_absolute_error(point: Floats, observed: Floats) -> Floats:
    """Return `|x - y|`: `ae_point` of a median."""
    return np.abs(point - observed)[..., 0]


def compute_squared_error(values: Floats, observed: Floats) -> Floats:
    """Return the squared errors summed over ids: `se_point` of a mean, and `rps` of a cdf."""
    error = values - observed
    score: Floats = np.einsum("...l,...l->...", error, error)
    return score


@np.errstate(divide="ignore")
def compute_log_score(pmf: Floats, observed: Floats) -> Floats:
    """Return `-log p(observed)`, which is infinite where the observed category has probability 0."""
    return 0.0 - np.log((pmf * observed).sum(-1))


def compute_crps(draws: Floats, observed: Floats) -> Floats:
    """Return `E|X - y| - E|X - X'| / 2` of the empirical distribution. NaN draws are absent."""
    error = np.sort(draws - observed, axis=-1)
    count = (~np.isnan(error)).sum(-1, keepdims=True)
    np.nan_to_num(error, copy=False)
    # The WIS of the sorted draws, each at its midpoint level.
    levels = (np.arange(error.shape[-1]) + 0.5) / count
    return (np.abs(error) + (1 - 2 * levels) * error).sum(-1) / count[..., 0]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_kde_log_score(errors: Floats) -> Floats:
    """Return `-log f(y)` as scoringRules' `logs_sample` does. `errors` is `(forecast, draw)` of `x - y`, NaN if absent.

    f is the Gaussian kernel density estimate of the m draws, with the bandwidth of R's `bw.nrd`:
    `1.06 min(sd, IQR / 1.34) m^(-1/5)`. The score is NaN where the bandwidth is 0.
    """
    errors = np.sort(errors)  # NaN sorts last
    count = (~np.isnan(errors)).sum(1, keepdims=True)
    rank = (count - 1) * np.array([0.25, 0.75])
    below, above = (np.take_along_axis(errors, rounding(rank).astype(np.int64), 1) for rounding in (np.floor, np.ceil))
    iqr = np.diff(below + rank % 1 * (above - below))
    squares = np.nansum((errors - np.nanmean(errors, 1, keepdims=True)) ** 2, 1, keepdims=True)
    bandwidth = 1.06 * np.minimum(np.sqrt(squares / (count - 1)), iqr / 1.34) * count**-0.2
    exponents = (errors / np.where(bandwidth > 0, bandwidth, np.nan)) ** 2 / 2
    # Shift by the nearest draw, so that a distant observation does not underflow every density.
    nearest = np.fmin.reduce(exponents, 1, keepdims=True)
    mass = np.nansum(np.exp(nearest - exponents), 1, keepdims=True)
    score: Floats = (nearest + np.log(count * bandwidth * np.sqrt(2 * np.pi) / mass))[:, 0]
    return score
