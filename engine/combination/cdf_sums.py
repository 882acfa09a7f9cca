"""Leave-one-out sums of a task's member cdfs: their piecewise linear bodies and their normal tails."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import ndtr

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.combination.array_ops import iter_blocks, search_first_nonnegative, search_last_negative
from hubscore.engine.combination.distributions import SplineDistributions, compute_normal_pdf

NARROW_RANGE = 64  # vertices; most searches span no more
TAIL_CUTOFF_Z = -7.5  # below this z, a tail is under 3e-14 and is treated as 0
TAIL_VERTEX_OFFSETS = np.array([3, 2, 1.4, 1, 0.7, 0.45, 0.25, 0.1])  # standard deviations from the knot


@dataclass(frozen=True)
class CrossingSegment:
    """The segment in which a sum reaches its target: a straight line from `start` to `end`, then a jump."""

    start: Floats
    end: Floats
    slope: Floats
    start_excess: Floats  # the sum minus its target at `start`
    end_excess: Floats  # the same after the jump

    def find_linear_root(self) -> Floats:
        """Return where the straight line reaches the target, or `end` if only the jump does."""
        return np.fmin(self.start + np.abs(self.start_excess / self.slope), self.end)


class PolylineSum:
    """Sum of piecewise linear cdfs. All vertices are merged, so evaluation is one lookup for any member count."""

    def __init__(self, x: Floats, y: Floats) -> None:
        """The vertices `x` and `y` are `(task, member, vertex)`, and both are non-decreasing."""
        tasks, size = len(x), x[0].size
        run, jump = _compute_differences(x), _compute_differences(y)
        run[..., 0] = jump[..., 0] = 0
        sloping = run > 0
        run[~sloping] = np.inf
        slope = np.append((jump / run).ravel()[1:], 0.0).reshape(x.shape)  # to the right of each vertex
        jump[sloping] = 0
        # Integer slopes add exactly, so a steep edge leaves no rounding residue in later flat edges.
        unit = np.maximum(slope.max(2).sum(1), 1e-200)[:, None] / 2**62
        slope_change = _compute_differences((slope * (1 / unit[:, None])).astype(np.int64))

        order = _argsort_rows(x.reshape(tasks, size))
        order += size * np.arange(tasks)[:, None]
        self._merged_index = np.empty(x.size, np.intp)  # of each member's vertices
        self._merged_index[order.ravel()] = np.arange(x.size)
        self._merged_x, self._merged_slope = x.take(order), slope_change.take(order).cumsum(1) * unit
        rise = jump.take(order)
        rise[:, 0] = y[:, :, 0].sum(1)
        rise[:, 1:] += self._merged_slope[:, :-1] * np.diff(self._merged_x)
        self._merged_y = rise.cumsum(1)
        self._x, self._y, self._slope = x, y, slope
        # Per task, on the rounding error of the sum.
        self.error_bound = unit[:, 0] * (x[..., -1] - x[..., 0]).sum(1) + 1e-15 * size**0.5 * y[..., -1].sum(1)

    def find_crossing(self, target: Floats, gradient: Floats) -> CrossingSegment:
        """Return where the leave-one-out sum plus `gradient * x` reaches `target` `(task, level, omitted member)`."""
        tasks, n, count = self._x.shape
        first = np.broadcast_to(count * np.arange(tasks * n).reshape(tasks, 1, n), target.shape)
        last = first + (count - 1)
        others: Floats = self._merged_y.take(self._merged_index) - self._y.ravel()  # at each member's vertices

        def get_vertex_excess(vertex: Ints, offset: int = 0) -> Floats:
            return others[offset:].take(vertex) + gradient * self._x.ravel()[offset:].take(vertex) - target

        # The omitted member is linear between two of its vertices.
        vertex = search_first_nonnegative(get_vertex_excess, first, count) - 1
        current, following = np.maximum(vertex, first), np.minimum(vertex + 1, last)
        slope, current_x = self._slope.take(current) * (vertex >= first) - gradient, self._x.take(current)
        current_y = target + self._y.take(current) - gradient * current_x
        start = n * count * np.arange(tasks)[:, None, None]
        high = np.where(vertex < last, self._merged_index.take(following), start + n * count - 1)
        low = np.where(vertex < first, start, self._merged_index.take(current))
        low = np.minimum(low, high - 1)

        # The widest range determines a search's step count, so narrow the few wide ranges first.
        wide = np.flatnonzero(high - low > NARROW_RANGE)
        excess = partial(self._compute_excess, slope.take(wide), current_x.take(wide), current_y.take(wide))
        ends = search_last_negative(excess, low.take(wide), high.take(wide) - 1)
        low.ravel()[wide], high.ravel()[wide] = ends, ends + 1
        excess = partial(self._compute_excess, slope, current_x, current_y)
        index = search_last_negative(excess, low, high - 1)
        ends_at_vertex = self._merged_index.take(following) == index + 1
        end_excess = np.where(ends_at_vertex, get_vertex_excess(following), excess(index + 1))
        left, right = self._merged_x.take(index), self._merged_x.take(index + 1)
        return CrossingSegment(left, right, self._merged_slope.take(index) - slope, excess(index), end_excess)

    def _compute_excess(self, slope: Floats, x: Floats, y: Floats, index: Ints) -> Floats:
        """Return the sum at the merged vertices `index`, minus the line with `slope` through (x, y)."""
        excess: Floats = self._merged_y.take(index) - slope * (self._merged_x.take(index) - x) - y
        return excess


def _compute_differences[T: (np.float64, np.int64)](values: NDArray[T]) -> NDArray[T]:
    """Return first differences along the last axis, keeping the first value."""
    differences = np.empty_like(values)
    np.subtract(values.ravel()[1:], values.ravel()[:-1], out=differences.ravel()[1:])
    differences[..., 0] = values[..., 0]
    return differences


def _argsort_rows(x: Floats) -> Ints:
    """Return a stable `argsort` of each row, comparing about 11 significant digits.

    Indices are packed into the low bits of the keys, since `sort` is several times faster than `argsort`.
    """
    mask = (1 << x.shape[1].bit_length()) - 1
    keys: Ints = np.abs(x - x.min(1, keepdims=True)).view(np.int64)
    keys &= ~mask
    keys |= np.arange(x.shape[1])
    keys.sort()
    keys &= mask
    return keys


@dataclass(frozen=True)
class NormalTails:
    """Each tail adds `weight Phi(min(z, edge))` to its member's cdf, with `z = (x - origin) scale`.

    It is constant past its knot. Fields are `(task, member, side)`; an upper tail has negative `weight` and `scale`.
    """

    origin: Floats
    scale: Floats
    weight: Floats
    edge: Floats

    @classmethod
    def from_distributions(cls, members: SplineDistributions, forecast: Ints, weights: Floats) -> NormalTails:
        """Extract the tails of the forecasts with indices `forecast` `(task, member)`."""
        index = forecast[..., None], np.stack([np.zeros_like(forecast), members.knot_count[forecast]], -1)
        origin, scale = members.origin[index], members.scale[index]
        edge = (members.knots[forecast[..., None], [0, -1]] - origin) * scale
        return cls(origin, scale, members.tail_weight[index] * weights[..., None], edge)

    def compute_vertices(self) -> tuple[Floats, Floats]:
        """Return x and the tail's term `(task, member, side, vertex)`, from the outermost point towards the knot."""
        z = self.edge[..., None] - TAIL_VERTEX_OFFSETS
        return self.origin[..., None] + z / self.scale[..., None], self.weight[..., None] * ndtr(z)

    def compute_taylor_series(self, task: Ints, x: Floats, omitted: Ints, term_count: int) -> Floats:
        """Return `(term, row, point)`: the leave-one-out sum, or its first 4 Taylor coefficients, at x `(row, point)`.

        Each row belongs to one task. Its points should be close together, since a tail that affects one of them is
        evaluated for all.
        """
        n = self.origin.shape[1]
        series = np.empty((term_count, *x.shape))
        for points in iter_blocks(x.shape[1], n):
            for rows in iter_blocks(len(x), n * max(2, (points.stop - points.start) / 8)):
                block = rows, points
                series[:, rows, points] = self._compute_series_block(task[rows], x[block], omitted[block], term_count)
        return series

    def _compute_series_block(self, task: Ints, x: Floats, omitted: Ints, term_count: int) -> list[Floats]:
        origin, scale, weight, edge = (array[task] for array in (self.origin, self.scale, self.weight, self.edge))
        ends = [(end[:, None, None] - origin) * scale for end in (x.min(1), x.max(1))]
        is_constant = np.minimum(*ends) >= edge
        constant = np.einsum("rms,rms->rm", is_constant, self._edge_values[task])
        active = np.flatnonzero(~is_constant & (np.maximum(*ends) > TAIL_CUTOFF_Z) & (weight != 0))
        row, member = np.divmod(active // 2, origin.shape[1])
        starts = row.searchsorted(np.arange(len(x) + 1))
        summation = csr_array((weight.take(active), np.arange(len(active)), starts), (len(x), len(active)))

        scale, edge = scale.take(active)[:, None], edge.take(active)[:, None]
        z = x.take(row, 0)
        z -= origin.take(active)[:, None]
        z *= scale
        # An omitted or negligible tail is 0, and one past its knot is constant: neither needs the normal cdf.
        included = (omitted.take(row, 0) != member[:, None]) & (z > TAIL_CUTOFF_Z)
        varying = included & (z < edge)
        cdf = included * ndtr(edge)
        cdf[varying] = ndtr(z[varying])
        value = summation @ cdf
        value += constant.sum(1, keepdims=True) - np.take_along_axis(constant, omitted, 1)
        if term_count == 1:
            return [value]
        first = compute_normal_pdf(z) * scale * varying
        second = first * scale
        return [value, summation @ first, summation @ (second * z) / -2, summation @ (second * scale * (z * z - 1)) / 6]

    @cached_property
    def _edge_values(self) -> Floats:
        return self.weight * ndtr(self.edge)
