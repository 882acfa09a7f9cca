"""The linear pool of quantile forecasts: quantiles of the weighted mixture of the members' distributions."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import iter_blocks, search_first_nonnegative
from hubscore.engine.combination.averages import scale_weights
from hubscore.engine.combination.distributions import fit_distributions
from hubscore.engine.combination.subset_ensembles import SubsetEnsemble

LEVEL_TOLERANCE = 1e-13  # a mean of cdfs this close to a level equals it
ROOT_PRECISION = 1e-11  # of a quantile, relative to the gap between the surrounding knots
MIN_DENSITY = 1e-280  # below this the tails underflow, so an excess of 0 need not be the smallest root
MAX_ITERATIONS = 100
SMALL_POOL_SIZE = 6  # member count up to which the fast paths do not amortise their tables
NEAR_LEVEL_MARGIN = 1e-11  # closer to a level than this, a direct sum of cdfs has rounded away the deciding tails
FAST_PATH_TOLERANCE = 1e-9  # of a quantile, relative to the range of a member's forecast


class QuantileEstimates(NamedTuple):
    """Quantiles estimated by a fast path. Each field is `(task, level, mixture)`."""

    x: Floats
    uncertain: Bools
    low: Floats  # with `high`, a knot-free bracket around x and the true quantile; NaN if unknown
    high: Floats


class QuantilePool(SubsetEnsemble):
    """General solver. At level t, finds the smallest x where the subset's weighted mean of `F_i(x)` reaches t.

    A binary search over a task's knots, and the points just before them, locates the quantile either at a jump or in
    a gap where all cdfs are continuous. Newton's method refines it within the gap.
    """

    def __init__(self, values: Floats, levels: Floats, weights: Floats | None = None) -> None:
        super().__init__(values, levels, weights)
        tasks, n, ids = values.shape
        self.members = fit_distributions(values.reshape(-1, ids), levels)
        self.forecast = np.arange(tasks * n).reshape(tasks, n)  # indices into `members`

    def combine_subsets(self, subsets: Bools) -> Floats:
        tasks, n, ids = self.values.shape
        weights = np.broadcast_to(self.get_subset_weights(subsets), (tasks, subsets.shape[1], n))
        task, subset, level = np.indices((tasks, subsets.shape[1], ids)).reshape(3, -1)
        if n > SMALL_POOL_SIZE:
            return self._solve_quantiles(task, weights[task, subset], level).reshape(tasks, -1, ids)

        # With few members it is cheaper to tabulate every mixture on the whole grid.
        x, normalized = self._grid[:, None], weights / weights.sum(-1, keepdims=True)
        body, tail, _ = self.members.evaluate_cdf(x, self.members.find_segment(self.forecast[..., None], x))
        body, tail, target = normalized @ body, normalized @ tail, self.levels[level]
        start = (task * subsets.shape[1] + subset) * x.shape[2]

        def get_excess(point: Ints) -> Floats:
            return compute_level_excess(body.take(start + point), tail.take(start + point), target)

        return self._search_grid(get_excess, task, normalized[task, subset], level).reshape(tasks, -1, ids)

    def _solve_quantiles(self, task: Ints, weights: Floats, level: Ints) -> Floats:
        """Return `(row,)`: one quantile of each mixture, whose `weights` are `(row, member)`."""
        target, forecast, weights = self.levels[level], self.forecast[task], weights / weights.sum(-1, keepdims=True)

        def get_excess(point: Ints) -> Floats:
            x = self._grid[task, point]
            return self._evaluate_mixture(x, self.members.find_segment(forecast, x[:, None]), weights, target)[0]

        return self._search_grid(get_excess, task, weights, level)

    def _search_grid(self, excess: Callable[[Ints], Floats], task: Ints, weights: Floats, level: Ints) -> Floats:
        """Like `_solve_quantiles`, given each mixture's `excess` over its level as a function of the grid index."""
        first, count = np.zeros_like(task), self._grid.shape[1] - 2
        below = search_first_nonnegative(lambda point, offset: excess(point + offset + 1), first, count)
        low, quantile = self._grid[task, below], self._grid[task, below + 1]
        low_excess, high_excess = excess(below), excess(below + 1)
        gap = np.flatnonzero((quantile - low > 1e-14 * (np.abs(low) + 1e-6)) & (high_excess >= 0) & (low_excess < 0))
        low, high = low[gap], quantile[gap]
        guess = low + (high - low) * low_excess[gap] / (low_excess - high_excess)[gap]
        tolerance = np.minimum(ROOT_PRECISION * (high - low), self.tolerance.take(task[gap]))
        quantile[gap] = self._refine_quantiles(task[gap], weights[gap], level[gap], guess, low, high, tolerance)

        lowest = np.flatnonzero(self.levels[level] == 0)
        quantile[lowest] = np.where(weights[lowest] > 0, self.values[task[lowest], :, 0], np.inf).min(-1)
        # The grid starts just below the minimum value, which may be outside a transform's domain.
        return np.maximum(quantile, self.values[:, :, 0].min(1)[task])

    def resolve_estimates(self, estimates: QuantileEstimates, get_weights: Callable[[Ints, Ints], Floats]) -> Floats:
        """Return the quantiles `(task, level, mixture)`, solving the uncertain estimates exactly.

        `get_weights(task, mixture)` returns those mixtures' weights `(row, member)`.
        """
        for bracketed in (True, False):
            uncertain = np.flatnonzero(estimates.uncertain & (np.isnan(estimates.low) != bracketed))
            for block in iter_blocks(len(uncertain), self.values.shape[1]):
                index = uncertain[block]
                task, level, mixture = np.unravel_index(index, estimates.x.shape)
                weights = get_weights(task, mixture)
                if bracketed:
                    x, low, high = (array.take(index) for array in (estimates.x, estimates.low, estimates.high))
                    solved = self._refine_quantiles(task, weights, level, x, low, high, self.tolerance[task])
                else:
                    solved = self._solve_quantiles(task, weights, level)
                estimates.x.put(index, solved)
        return estimates.x

    @cached_property
    def tolerance(self) -> Floats:
        """The maximum absolute error `(task,)` of a fast path's quantile."""
        widths: Floats = np.quantile(self.values[..., -1] - self.values[..., 0], 0.5, 1, method="lower")
        return FAST_PATH_TOLERANCE * widths

    @cached_property
    def _grid(self) -> Floats:
        points = self.values.reshape(len(self.values), -1)
        just_before = points - 1e-15 * (np.abs(points) + 1e-6)
        return np.sort(np.hstack([just_before, points]))

    def _evaluate_mixture(self, x: Floats, segment: Ints, weights: Floats, target: Floats) -> tuple[Floats, Floats]:
        """Return the mixture's cdf minus `target`, and its density."""
        terms = self.members.evaluate_cdf(x[:, None], segment)
        body, tail, density = (np.einsum("rm,rm->r", term, weights) for term in terms)
        return compute_level_excess(body, tail, target), density

    def _refine_quantiles(
        self, task: Ints, weights: Floats, level: Ints, x: Floats, low: Floats, high: Floats, tolerance: Floats
    ) -> Floats:
        """Like `_solve_quantiles`, from initial guesses x in knot-free brackets.

        Uses Newton's method, and bisection where a step leaves the bracket or exceeds half the previous step.
        """
        if not len(task):
            return x
        weights, target = weights / weights.sum(-1, keepdims=True), self.levels[level]
        segment = self.members.find_segment(self.forecast[task], low[:, None])
        root, active, step = x.copy(), np.arange(len(x)), high - low
        tolerance = tolerance + 1e-15 * np.abs(x)
        for _ in range(MAX_ITERATIONS):
            excess, density = self._evaluate_mixture(x, segment, weights, target)
            low, high = np.where(excess < 0, x, low), np.where(excess < 0, high, x)
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                newton = x - excess / density
            valid = (low <= newton) & (newton <= high) & (np.abs(newton - x) <= step / 2)
            valid &= density > MIN_DENSITY
            root[active] = updated = np.where(valid, newton, (low + high) / 2)
            step = np.abs(updated - x)
            keep = np.flatnonzero(step > tolerance)
            if not len(keep):
                break
            x, low, high, target, step, tolerance = (a[keep] for a in (updated, low, high, target, step, tolerance))
            active, segment, weights = active[keep], segment[keep], weights[keep]
        return root


def pool_quantiles(values: Floats, levels: Floats, weights: Floats | None) -> Floats:
    """Return the linear pool `(..., level)` of `(..., member, level)`. NaN or a weight of 0 marks an absent member."""
    scaled = scale_weights(values.sum(-1, keepdims=True), np.ones(1) if weights is None else weights)[..., 0]
    *shape, n = scaled.shape
    indices = np.arange(values.size // len(levels)).reshape(values.shape[:-1])
    forecast = np.broadcast_to(indices, scaled.shape).reshape(-1, n)
    values, scaled = values.reshape(-1, len(levels)), scaled.reshape(-1, n)
    counts = (scaled > 0).sum(1)
    pooled = np.full((len(scaled), len(levels)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        matching = np.flatnonzero(counts == count)
        for block in iter_blocks(len(matching), 2 * count * len(levels)):
            rows = matching[block]
            index = rows[:, None], np.nonzero(scaled[rows])[1].reshape(-1, count)
            pool = QuantilePool(values[forecast[index]], levels, scaled[index])
            pooled[rows] = pool.combine_subsets(np.ones((1, 1, count), bool))[:, 0]
    return pooled.reshape(*shape, len(levels))


def compute_level_excess(body: Floats, tail: Floats, target: Floats) -> Floats:
    """Return a mixture's cdf minus `target`. Between distant members `body == target`, so `tail` sets the sign."""
    excess = body - target
    return np.where(np.abs(excess) < LEVEL_TOLERANCE, 0.0, excess) + tail
