"""Leave-one-out linear pools of quantiles, at far less than the cost of n pools.

The sum of all cdfs is a polyline plus normal tails. A coarse polyline of both gives an initial guess of each quantile.
The tails are replaced by their Taylor series at that guess, and the quantile is solved on the exact polyline. It is
accepted only if the true tails agree with the series there. The general solver handles the few others.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.combination.array_ops import iter_blocks
from hubscore.engine.combination.cdf_sums import TAIL_CUTOFF_Z, CrossingSegment, NormalTails, PolylineSum
from hubscore.engine.combination.linear_pool import SMALL_POOL_SIZE, QuantileEstimates, QuantilePool

COARSE_STRIDE = 7  # spline steps per edge of the coarse polyline


def compute_leave_one_out_pools(pool: QuantilePool) -> Floats:
    """Return `(task, member + 1, level)`: the pool without each member, followed by the pool of all members."""
    tasks, n, ids = pool.values.shape
    if n < SMALL_POOL_SIZE:
        return pool.combine_subsets(~np.eye(n + 1, n, dtype=bool)[None])
    # Append a zero-weight member: omitting it yields the full pool.
    forecast = np.hstack([pool.forecast, pool.forecast[:, :1]])
    weights = np.hstack([np.ones((tasks, n)) if pool.weights is None else pool.weights, np.zeros((tasks, 1))])
    parts = [_estimate_quantiles(pool, rows, forecast[rows], weights[rows]) for rows in iter_blocks(tasks, 6 * n * ids)]
    estimates = QuantileEstimates(*map(np.concatenate, zip(*parts, strict=True)))
    pools = pool.resolve_estimates(estimates, lambda task, i: weights[task, :n] * (np.arange(n) != i[:, None]))
    return pools.swapaxes(1, 2)


@np.errstate(all="ignore")
def _estimate_quantiles(pool: QuantilePool, tasks: slice, forecast: Ints, weights: Floats) -> QuantileEstimates:
    members, tails = pool.members, NormalTails.from_distributions(pool.members, forecast, weights)
    target = pool.levels[:, None] * _sum_other_members(weights)
    x = _compute_initial_guess(pool, forecast, weights, tails, target)

    vertices, heights = members.compute_vertices(forecast)
    heights *= weights[..., None]
    body = PolylineSum(vertices, heights)
    # The polyline already includes the lower tail's probability, and the tails' sum lacks the upper tail's.
    target += _sum_other_members(weights * (members.tail_mass[forecast] @ [1.0, -1.0]))
    task, _, omitted = (index.reshape(-1, x.shape[2]) for index in np.indices(x.shape))

    def expand_tails(x: Floats, term_count: int) -> Floats:
        series = tails.compute_taylor_series(task[:, 0], x.reshape(task.shape), omitted, term_count)
        return series.reshape(term_count, *x.shape)

    constant, gradient, *higher = expand_tails(x, 4)
    edge = body.find_crossing(target - constant + gradient * x, gradient)
    curve = _CubicSegment(edge, x, *higher)
    roots = curve.find_root()
    error = np.abs(expand_tails(roots, 1)[0] - (constant + gradient * (roots - x) + curve.compute_higher_terms(roots)))
    error += (body.error_bound + 2 * ndtr(TAIL_CUTOFF_Z) * weights.sum(1))[:, None, None] + 1e-15 * np.abs(gradient * x)
    valid = curve.compute_margin(roots, pool.tolerance[tasks, None, None]) > error
    # Where the quantile is well inside its segment, only the series is uncertain, so the segment is a valid bracket.
    inside = np.minimum(-curve.compute_excess(edge.start), curve.compute_excess(edge.end)) > 100 * error
    roots = np.maximum(roots, pool.values[tasks, :, :1].min(1, keepdims=True))
    uncertain = ~valid | (pool.levels == 0)[:, None]
    return QuantileEstimates(roots, uncertain, np.where(inside, edge.start, np.nan), edge.end)


def _compute_initial_guess(
    pool: QuantilePool, forecast: Ints, weights: Floats, tails: NormalTails, target: Floats
) -> Floats:
    """Return the quantiles of a coarse polyline that also approximates the tails."""
    (x, y), (tail_x, tail_y) = pool.members.compute_vertices(forecast, COARSE_STRIDE), tails.compute_vertices()
    weight = weights[..., None]
    x = np.concatenate([tail_x[:, :, 0], x, tail_x[:, :, 1, ::-1]], -1)
    y = np.concatenate([tail_y[:, :, 0], y * weight, tail_y[:, :, 1, ::-1] + weight], -1)
    return PolylineSum(x, y).find_crossing(target, np.zeros_like(target)).find_linear_root()


@dataclass(frozen=True)
class _CubicSegment:
    """A linear segment plus the `second` and `third` order terms of a Taylor series about `centre`."""

    segment: CrossingSegment
    centre: Floats
    second: Floats
    third: Floats

    def compute_higher_terms(self, x: Floats) -> Floats:
        step = x - self.centre
        return step * step * (self.second + step * self.third)

    def compute_excess(self, x: Floats) -> Floats:
        return self.segment.start_excess + self.segment.slope * (x - self.segment.start) + self.compute_higher_terms(x)

    def find_root(self) -> Floats:
        """Return the root of the excess by Newton's method, clipped to the segment."""
        segment, x = self.segment, self.segment.find_linear_root()
        for _ in range(2):
            slope = np.maximum(segment.slope + 2 * self.second * (x - self.centre), 1e-300)
            x = x - self.compute_excess(x) / slope
            x = np.fmin(np.fmax(x, segment.start), segment.end)
        return x

    def compute_margin(self, x: Floats, tolerance: Floats) -> Floats:
        """Return the largest error in the excess for which the true quantile is still within `tolerance` of x."""
        segment, upper = self.segment, x + tolerance
        end_excess = segment.end_excess + self.compute_higher_terms(segment.end)
        after = np.where(upper < segment.end, self.compute_excess(upper), end_excess)
        return np.minimum(-self.compute_excess(np.maximum(x - tolerance, segment.start)), after)


def _sum_other_members(values: Floats) -> Floats:
    """Return `(task, 1, member)`: the sum over all other members."""
    return (values.sum(1, keepdims=True) - values)[:, None]
