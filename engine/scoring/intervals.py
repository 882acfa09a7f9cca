"""Confidence intervals over serially correlated rounds, such as the weeks of a season.

The variance is the equal-weighted cosine estimate (Lazarus, Lewis, Stock and Watson 2018). From R rounds' residuals
x, take the B lowest-frequency terms `c_j = sqrt(2/R) sum_r x_r cos(pi j (r + 1/2) / R)`. The sum of x then has the
standard error `sqrt(R mean(c^2))`, with B degrees of freedom.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import exprel, stdtrit

from hubscore.engine.arrays import Floats, Ints

MIN_ROUNDS = 6
# Widening factors that maintain coverage for skewed losses, calibrated by tests/engine/test_interval_coverage.py.
_SKEW_INFLATION = 0.4
_RATIO_INFLATION = 1.15


class ConfidenceInterval(NamedTuple):
    """An estimate and its bounds, which are NaN if there is no interval."""

    estimate: float
    lower: float
    upper: float


def compute_ratio_interval(
    numerators: Floats, denominators: Floats, level: float = 0.95, *, losses: bool = False
) -> ConfidenceInterval:
    """Estimate `sum(numerators) / sum(denominators)` from per-round sums in round order.

    With `losses`, both are non-negative and the interval is computed on the log scale. It is then positive, and
    swapping numerators and denominators inverts it.
    """
    if not len(numerators):
        return ConfidenceInterval(np.nan, np.nan, np.nan)
    estimator = IntervalEstimator(np.array([len(numerators)]), level)
    ratio, error = estimator.estimate_ratio(numerators, denominators)
    lower, upper = estimator.compute_log_bounds(ratio, error) if losses else estimator.compute_bounds(ratio, error)
    return ConfidenceInterval(float(ratio[0]), float(lower[0]), float(upper[0]))


class IntervalEstimator:
    """Vectorised confidence intervals for many concatenated series of rounds.

    Arguments named `round_*` are `(round,)`, sorted by series and then round. All others are `(series,)`.
    """

    def __init__(self, lengths: Ints, level: float) -> None:
        self.lengths = lengths
        self._level = level
        self._starts = np.cumsum(lengths) - lengths
        # Periods under 12 rounds would miss correlation. Beyond 6 terms, lower frequencies matter more than the count.
        max_terms = np.maximum(6, 0.4 * lengths ** (2 / 3)).astype(np.int64)
        self._term_counts = np.clip(lengths // 6, 2, max_terms)

    @cached_property
    def critical_values(self) -> Floats:
        """The half-width of each interval in standard errors; NaN for a series shorter than `MIN_ROUNDS`."""
        t_quantiles = stdtrit(np.arange(1, self._term_counts.max(initial=2) + 1), (1 + self._level) / 2)
        # Even low frequencies underestimate a lag-1 autocorrelation of 0.55, especially in a short series.
        inflation = np.maximum(np.sqrt(10 / self.lengths), 1.08)
        widths: Floats = inflation * t_quantiles[self._term_counts - 1]
        return np.where(self.lengths < MIN_ROUNDS, np.nan, widths)

    def sum_by_series(self, round_values: Floats) -> Floats:
        return np.add.reduceat(round_values, self._starts, dtype=np.float64)

    def compute_standard_error(self, round_residuals: Floats) -> Floats:
        """Return the standard error of each series' sum."""
        power = np.zeros(len(self.lengths))
        for j, cosine in enumerate(self._cosines, 1):
            power += np.where(j <= self._term_counts, self.sum_by_series(round_residuals * cosine) ** 2, 0)
        variance: Floats = 2 * power / self._term_counts
        return np.sqrt(variance)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def estimate_ratio(self, round_numerators: Floats, round_denominators: Floats) -> tuple[Floats, Floats]:
        """Return the ratio of each series' sums and its standard error. For a mean, the denominators are counts."""
        denominator = self.sum_by_series(round_denominators)
        ratio = self.sum_by_series(round_numerators) / denominator
        residuals = round_numerators - ratio.repeat(self.lengths) * round_denominators
        return ratio, self.compute_standard_error(residuals) / np.abs(denominator)

    def compute_bounds(self, estimate: Floats, error: Floats) -> tuple[Floats, Floats]:
        return estimate - self.critical_values * error, estimate + self.critical_values * error

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_log_bounds(self, estimate: Floats, error: Floats) -> tuple[Floats, Floats]:
        """Return bounds for a ratio of losses that are symmetric on the log scale. An estimate of 0 has none."""
        factor = np.exp(_RATIO_INFLATION * self.critical_values * error / estimate)
        return estimate / factor, estimate * factor

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_skewed_bounds(self, mean: Floats, error: Floats, mean_abs: Floats) -> tuple[Floats, Floats]:
        """Return bounds for a mean of heavy-tailed values, whose extremes a short series may not contain.

        `mean_abs` is the mean of the rounds' absolute values. The bound away from 0 widens as their signs agree: it is
        that of a mean of logarithms if all agree, and symmetric if they cancel.
        """
        half = self.critical_values * error
        skew = np.where(mean_abs > 0, np.abs(mean) / mean_abs, 0)
        outer = half * (1 + _SKEW_INFLATION * skew) * exprel(np.where(mean_abs > 0, skew * half / mean_abs, 0))
        return mean - np.where(mean < 0, outer, half), mean + np.where(mean < 0, half, outer)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_wilson_bounds(self, p: Floats, error: Floats, count: Floats) -> tuple[Floats, Floats]:
        """Return Wilson bounds for a proportion `p` of `count` values, using their effective sample size.

        Where `error` is 0, as for a proportion of 0 or 1, the effective size is the number of rounds.
        """
        effective_size = np.where(error > 1e-12, np.minimum(p * (1 - p) / error**2, count), self.lengths)
        shrinkage = self.critical_values**2 / effective_size
        half = np.sqrt(shrinkage * p * (1 - p) + shrinkage**2 / 4)
        lower, upper = ((p + shrinkage / 2 + side * half) / (1 + shrinkage) for side in (-1, 1))
        return np.clip(lower, 0, p), np.clip(upper, p, 1)

    @cached_property
    def _cosines(self) -> list[Floats]:
        position = np.arange(self.lengths.sum()) - self._starts.repeat(self.lengths)
        angle = np.pi * (position + 0.5) / self.lengths.repeat(self.lengths)
        return [np.cos(j * angle) for j in range(1, self._term_counts.max(initial=0) + 1)]
