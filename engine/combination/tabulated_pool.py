"""Table-based linear pool of quantiles, for very many subsets of a few members.

Between adjacent vertices of the members' polylines, every cdf is linear or a short section of a normal tail, which a
cubic approximates closely. A subset's cubic is the sum of its members', and these sums are tabulated per group of
members. The general solver takes over where the cubic may be too inaccurate, or a cdf only touches a level.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import (
    build_subset_masks,
    iter_blocks,
    search_first_nonnegative,
    search_sorted_ranges,
)
from hubscore.engine.combination.distributions import SPLINE_STEPS, compute_normal_pdf
from hubscore.engine.combination.linear_pool import NEAR_LEVEL_MARGIN, SMALL_POOL_SIZE, QuantileEstimates, QuantilePool

COARSE_GRID_STRIDE = 32  # vertices between coarse grid points, at which every subset's sum is precomputed
MAX_GROUP_SIZE = 5  # members whose subsets share a table


class TabulatedPool(QuantilePool):
    @classmethod
    def estimate_working_size(cls, n: int, id_count: int) -> int:
        # The tables are rebuilt for each block of subsets, so blocks should be large.
        return super().estimate_working_size(n, id_count) if n <= SMALL_POOL_SIZE else max(n, id_count // 2)

    def combine_subsets(self, subsets: Bools) -> Floats:
        tasks, n, ids = self.values.shape
        if n <= SMALL_POOL_SIZE:
            return super().combine_subsets(subsets)
        weights = np.broadcast_to(self.get_subset_weights(subsets), (tasks, *subsets.shape[1:]))
        inside = np.broadcast_to(subsets.astype(np.float64), weights.shape)
        groups = np.array_split(np.arange(n), -(-n // MAX_GROUP_SIZE))
        masks = [subsets[..., group] @ (1 << np.arange(len(group))) for group in groups]
        masks = [np.broadcast_to(mask, weights.shape[:2]) for mask in masks]
        total = np.broadcast_to(np.einsum("tsm->ts", self.get_subset_weights(subsets)), weights.shape[:2])
        shape = tasks, ids, subsets.shape[1]
        estimates = QuantileEstimates(np.empty(shape), np.empty(shape, bool), np.empty(shape), np.empty(shape))
        for block in iter_blocks(tasks, ids * max(subsets.shape[1], SPLINE_STEPS * n * n)):
            x, cubics = self._fit_cubics(block)
            tables = [_build_table(cubics[:, :, group], mask[block]) for group, mask in zip(groups, masks, strict=True)]
            coarse_sums = inside[block] @ cubics[0, :, :, COARSE_GRID_STRIDE::COARSE_GRID_STRIDE].copy()
            block_total, tolerance = total[block, None], self.tolerance[block, None, None]
            for levels in iter_blocks(ids, 2 * block_total.size):
                target = self.levels[levels, None] * block_total
                parts = _solve_from_tables(x, coarse_sums, tables, target, block_total, tolerance)
                for output, part in zip(estimates, parts, strict=True):
                    output[block, levels] = part
        # A single member's cdf touches every level. The pool equals its quantiles unless it has point masses.
        task, subset = np.nonzero(np.broadcast_to(subsets.sum(-1) == 1, total.shape))
        member = inside[task, subset].argmax(1)
        smooth = self.members.knot_count[self.forecast[task, member]] == max(ids, 3)
        estimates.x[task, :, subset] = self.values[task, member]
        estimates.uncertain[task, :, subset], estimates.low[task, :, subset] = ~smooth[:, None], np.nan
        return self.resolve_estimates(estimates, lambda task, subset: weights[task, subset]).swapaxes(1, 2)

    def _fit_cubics(self, tasks: slice) -> tuple[Floats, Floats]:
        """Return all vertices in order, and each weighted cdf from one to the next as `(5, task, member, vertex)`.

        The first axis has the 4 cubic coefficients, in the relative position within the gap, and an error bound.
        """
        members, forecast = self.members, self.forecast[tasks]
        x = np.sort(members.compute_vertices(forecast)[0].reshape(len(forecast), 1, -1))
        gaps = np.diff(x, append=x[..., -1:])
        segment = members.find_segment(forecast[..., None], x)
        # Evaluate at the midpoint of each gap, so that rounding cannot select an adjacent edge.
        body, slope = members.evaluate_linear_term(x + gaps / 2, segment)
        cubics = np.zeros((5, *segment.shape))
        cubics[1] = rise = slope * gaps
        cubics[0] = body - rise / 2

        in_tail = np.flatnonzero(members.tail_weight.take(segment) != 0)
        tail_segment = segment.take(in_tail)
        origin, scale, weight = (a.take(tail_segment) for a in (members.origin, members.scale, members.tail_weight))
        left, run = (np.broadcast_to(array, segment.shape).take(in_tail) for array in (x, gaps))
        for cubic, term in zip(cubics, _fit_hermite_cubic((left - origin) * scale, run * scale), strict=True):
            cubic.ravel()[in_tail] += weight * term
        np.abs(cubics[4], out=cubics[4])
        return x[:, 0], cubics if self.weights is None else cubics * self.weights[tasks, :, None]


def _fit_hermite_cubic(z: Floats, run: Floats) -> tuple[Floats, ...]:
    """Return the coefficients and error bound of the normal cdf's cubic Hermite interpolant on `[z, z + run]`."""
    start = ndtr(z)
    rise = ndtr(z + run) - start
    start_slope, end_slope = (run * compute_normal_pdf(point) for point in (z, z + run))
    # The error is at most run^4 / 384 times the fourth derivative, `(3 z - z^3) phi(z)`.
    z_max = np.maximum(np.abs(z), np.abs(z + run))
    derivative = compute_normal_pdf(np.maximum(z_max - np.abs(run), 0)) * z_max * np.maximum(z_max * z_max - 3, 3)
    second, third = 3 * rise - 2 * start_slope - end_slope, start_slope + end_slope - 2 * rise
    return start, start_slope, second, third, (run * run) ** 2 / 384 * derivative


def _build_table(cubics: Floats, bitmask: Ints) -> tuple[Floats, Ints]:
    """Return the flattened sums of a group's cubics over all its subsets, and the offset of each `bitmask` in them."""
    _, tasks, size, vertices = cubics.shape
    sums = build_subset_masks(0, 2**size, size).astype(np.float64) @ cubics
    return sums.reshape(5, -1), (((np.arange(tasks)[:, None] << size) + bitmask) * vertices)[:, None]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _solve_from_tables(
    x: Floats, coarse_sums: Floats, tables: list[tuple[Floats, Ints]], target: Floats, total: Floats, tolerance: Floats
) -> QuantileEstimates:
    """Return where each sum of cdfs reaches its `target` `(task, level, subset)`."""

    def sum_tables(term: int, indices: Sequence[Ints], offset: int = 0) -> Floats:
        total, *parts = (sums[term, offset:].take(i) for (sums, _), i in zip(tables, indices, strict=True))
        for part in parts:
            total += part
        return total

    def get_excess(vertex: Ints, offset: int) -> Floats:
        return sum_tables(0, [rows + vertex for _, rows in tables], offset + 1) - target

    # The sum reaches its target within this gap, or at the jump that ends it.
    count = coarse_sums.shape[2]
    row = count * np.arange(total.size).reshape(total.shape)
    coarse_index = search_sorted_ranges(coarse_sums.ravel(), target, row, count) - row
    span = min(COARSE_GRID_STRIDE, x.shape[1] - 1)
    first_gap = np.minimum(coarse_index * COARSE_GRID_STRIDE, x.shape[1] - 1 - span)
    gap = search_first_nonnegative(get_excess, first_gap, span - 1)
    indices = [rows + gap for _, rows in tables]
    start, first, second, third, error = (sum_tables(term, indices) for term in range(5))
    deficit, rise, surplus = target - start, first + second + third, sum_tables(0, indices, 1) - target
    t = np.clip(deficit / rise, 0, 1)
    for _ in range(2):
        residual = t * (first + t * (second + t * third)) - deficit
        step = residual / (first + t * (2 * second + 3 * t * third))
        t -= step

    gap += x.shape[1] * np.arange(len(x))[:, None, None]
    low, high = x.take(gap), x.take(gap + 1)
    within = (deficit > 0) & (rise > deficit)
    root = low + t * (high - low)
    quantiles = np.where(within, np.fmin(np.fmax(root, low), high), np.where(deficit > 0, high, low))
    inaccurate = within & ~((high - low) * ((error + 1e-15 * total) / rise + step * step) < tolerance)
    distance = np.minimum(abs(deficit), abs(surplus))
    distance = np.minimum(distance, abs(rise - deficit))
    touches = (distance < NEAR_LEVEL_MARGIN * total) | (target == 0)
    low[touches] = np.nan
    return QuantileEstimates(quantiles, inaccurate | touches, low, high)
