"""Distributions reconstructed from quantiles, as in R's distfromq.

Repeated values become point masses, a monotone cubic spline joins the distinct values, and the tails are normal.
Probabilities are relative to the whole distribution, so only the tails depend on the mass of its continuous part.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import search_sorted_ranges

TIE_TOLERANCE = 1e-6
SPLINE_STEPS = 21  # linear pieces that approximate the spline between two knots
_T = np.linspace(0, 1, SPLINE_STEPS + 1)  # relative positions between two knots
# (4, step): the basis functions of an interval's start value, rise and two end slopes.
_HERMITE_BASIS = np.stack([np.ones_like(_T), _T * _T * (3 - 2 * _T), _T * (1 - _T) ** 2, _T * _T * (_T - 1)])


@dataclass(frozen=True)
class SplineDistributions:
    """Piecewise cdfs. A forecast's knots partition the real line into segments: two tails and the intervals between.

    In a segment, with `u = (x - origin) scale`, the cdf is `step_cdf` interpolated at u, plus `tail_weight Phi(u)`.
    The upper tail is 1 minus a small number, and separating the two terms preserves that number's precision.
    """

    knots: Floats  # (forecast, level): distinct values, the last repeated as padding
    knot_count: Ints  # (forecast,)
    tail_mass: Floats  # (forecast, 2): lower and upper
    origin: Floats  # (forecast, segment), as are the next two
    scale: Floats
    tail_weight: Floats
    step_cdf: Floats  # (forecast, segment, SPLINE_STEPS + 1)

    def find_segment(self, forecast: Ints, x: Floats) -> Ints:
        """Return the flat index of the segment of `forecast` that contains `x`. The arguments broadcast."""
        width = self.knots.shape[1]
        above = np.where(x == 0, 1e-300, np.nextafter(x, np.inf))  # subnormal numbers are slow
        return search_sorted_ranges(self._segment_ends, above, forecast * (width + 1), width)

    @cached_property
    def _segment_ends(self) -> Floats:
        is_knot = np.arange(self.origin.shape[1]) < self.knot_count[:, None]
        return np.where(is_knot, np.pad(self.knots, [(0, 0), (0, 1)]), np.inf).ravel()

    def evaluate_linear_term(self, x: Floats, segment: Ints) -> tuple[Floats, Floats]:
        """Return the cdf without its normal term, and its slope."""
        scale = self.scale.take(segment)
        body, slope = self._interpolate_steps((x - self.origin.take(segment)) * scale, segment)
        return body, slope * scale

    def evaluate_cdf(self, x: Floats, segment: Ints) -> tuple[Floats, Floats, Floats]:
        """Return the cdf without its normal term, the normal term, and the density."""
        scale, weight = self.scale.take(segment), self.tail_weight.take(segment)
        u = (x - self.origin.take(segment)) * scale
        body, slope = self._interpolate_steps(u, segment)
        in_tail = np.flatnonzero(weight != 0)
        z, tail_weight = u.take(in_tail), weight.take(in_tail)
        weight.put(in_tail, tail_weight * ndtr(z))
        slope.put(in_tail, tail_weight * compute_normal_pdf(z))
        return body, weight, slope * scale

    def _interpolate_steps(self, u: Floats, segment: Ints) -> tuple[Floats, Floats]:
        position = np.clip(u, 0, SPLINE_STEPS)
        step = np.minimum(position.astype(np.intp), SPLINE_STEPS - 1)
        position -= step
        step += segment * (SPLINE_STEPS + 1)
        body = self.step_cdf.take(step)
        slope = self.step_cdf.ravel()[1:].take(step) - body
        body += position * slope
        return body, slope

    def compute_vertices(self, forecast: Ints, stride: int = 1) -> tuple[Floats, Floats]:
        """Return x and the cdf `(..., vertex)` at every `stride` steps from the first knot to the last.

        The vertices form a polyline, in which a point mass is a vertical edge.
        """
        knots, low, high = self.knots[forecast], self.tail_mass[forecast, :1], 1 - self.tail_mass[forecast, 1:]
        t = np.linspace(0, 1, SPLINE_STEPS // stride + 1)
        inner = (*forecast.shape, knots.shape[-1] - 1, len(t))
        x, y = np.empty((2, *forecast.shape, inner[-2] * inner[-1] + 2))
        inner_x, inner_y = (array[..., 1:-1].reshape(inner) for array in (x, y))
        np.matmul(np.stack([knots[..., :-1], np.diff(knots)], -1), np.stack([np.ones_like(t), t]), out=inner_x)
        inner_x[..., -1] = knots[..., 1:]
        inner_y[...] = self.step_cdf[forecast, 1:-1, ::stride]
        x[..., :1], x[..., -1:], y[..., :1], y[..., -1] = knots[..., :1], knots[..., -1:], low, 1.0
        return x, np.minimum(y, high, out=y)


def fit_distributions(quantiles: Floats, levels: Floats) -> SplineDistributions:
    """Reconstruct a distribution from each row of `quantiles` `(forecast, level)`."""
    knots, before, after, count = _find_knots(quantiles, levels)
    rows, width = np.arange(len(knots)), len(levels)
    is_knot = np.arange(width) < count[:, None]
    # Interval k runs from knot k to the next. Those past the last knot are flat padding.
    inner = np.roll(is_knot, -1, 1) & (np.arange(width) < width - 1)
    run = np.where(inner, np.roll(knots, -1, 1) - knots, 1.0)
    rise = np.where(inner, np.roll(before, -1, 1) - after, 0.0)
    secant = rise / run

    last, previous = count - 1, np.maximum(count - 2, 0)
    low, high = before[:, 0], 1 - after[rows, last]
    continuous = low + rise.sum(1) + high
    low_z, low_scale = _fit_normal_tail(low, rise[:, 0], run[:, 0], continuous)
    high_z, high_scale = _fit_normal_tail(high, rise[rows, previous], run[rows, previous], continuous)

    slope = (np.roll(secant, 1, 1) + secant) / 2
    slope[:, 0] = np.where(low > 0, continuous * compute_normal_pdf(low_z) * low_scale, slope[:, 1 % width])
    slope[rows, last] = np.where(high > 0, continuous * compute_normal_pdf(high_z) * high_scale, slope[rows, previous])
    _limit_slopes(slope, secant, inner)

    origin, scale, tail = np.zeros((3, len(knots), width + 1))
    origin[:, 1:], scale[:, 1:] = knots, SPLINE_STEPS / run
    # From the last knot on, the cdf without its normal term is 1.
    ends = np.stack([np.where(inner, after, 1.0), rise, slope * run * inner, np.roll(slope, -1, 1) * run * inner], -1)
    ends = np.pad(ends, [(0, 0), (1, 0), (0, 0)])
    steps = (ends.reshape(-1, 4) @ _HERMITE_BASIS).reshape(len(knots), width + 1, -1)
    origin[:, 0], scale[:, 0] = knots[:, 0] - low_z / low_scale, low_scale
    origin[rows, count], scale[rows, count] = knots[rows, last] + high_z / high_scale, -high_scale
    tail[:, 0], tail[rows, count] = continuous * (low > 0), -continuous * (high > 0)
    knots = np.where(is_knot, knots, knots[rows, last, None])
    return SplineDistributions(knots, count, np.stack([low, high], 1), origin, scale, tail, steps)


def _find_knots(quantiles: Floats, levels: Floats) -> tuple[Floats, Floats, Floats, Ints]:
    """Return each forecast's distinct values, the cdf's left limit and value at each, and their count."""
    width = len(levels)
    tied = np.diff(quantiles, prepend=-np.inf) < TIE_TOLERANCE
    count = width - tied.sum(1)
    position = np.arange(width)
    lowest, highest = position == 0, position == count[:, None] - 1
    start = np.argsort(tied, axis=1, kind="stable")
    end = np.where(highest, width, np.roll(start, -1, 1)) - 1
    has_mass = (end > start) | (count <= 2)[:, None]
    before = np.where(has_mass & lowest, 0.0, levels[start])
    after = np.where(has_mass & highest, 1.0, levels[end])

    # Two distinct values have no continuous part: they share all probability, evenly if neither spans a level range.
    two_valued = np.flatnonzero(count == 2)
    low, high = after[two_valued, 0], 1 - before[two_valued, 1 % width]
    split = np.divide(low, low + high, out=np.full(len(two_valued), 0.5), where=low + high > 0)
    after[two_valued, 0] = before[two_valued, 1 % width] = split
    return np.take_along_axis(quantiles, start, 1), before, after, count


def _fit_normal_tail(tail_mass: Floats, rise: Floats, run: Floats, continuous: Floats) -> tuple[Floats, Floats]:
    """Return the outer knot's z (negative outwards) and `1 / sd` of the normal through the two outermost knots."""
    exists = tail_mass > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        z = ndtri(tail_mass / continuous)
        scale = (ndtri((tail_mass + rise) / continuous) - z) / run
    return np.where(exists, z, 0.0), np.where(exists, scale, 1.0)


def _limit_slopes(slope: Floats, secant: Floats, inner: Bools) -> None:
    """Enforce Fritsch and Carlson's monotonicity condition in place: the end slopes' norm is at most 3 secants."""
    for k in range(slope.shape[1] - 1):
        length, limit = np.hypot(slope[:, k], slope[:, k + 1]), 3 * secant[:, k]
        steep = np.flatnonzero(inner[:, k] & (length > limit))
        slope[steep, k : k + 2] *= (limit[steep] / length[steep])[:, None]


def compute_normal_pdf(z: Floats) -> Floats:
    return np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)
