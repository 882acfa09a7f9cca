"""Games for the WIS of a linear pool of quantile forecasts: an exact one, and an integral that is cheap to sample.

With F the pool's cdf, its quantile q at level t is above x exactly where `F(x) < t`. The level's loss,
`2 (1{y <= q} - t)(q - y)`, is therefore a constant plus twice the integral of `1{x >= y} - t` over those x. Evaluating
that integral at random points on the transformed scale is unbiased, and needs only a table of the members' cdfs at
those points.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import search_first_nonnegative, search_last_negative
from hubscore.engine.combination.leave_one_out_pool import compute_leave_one_out_pools
from hubscore.engine.combination.linear_pool import NEAR_LEVEL_MARGIN, QuantilePool, compute_level_excess
from hubscore.engine.combination.tabulated_pool import TabulatedPool
from hubscore.engine.jobs.importance.enumeration import compute_lasomo_by_enumeration
from hubscore.engine.jobs.importance.games import CombinerGame, LossGame, SeparableLoss, TaskBatch
from hubscore.engine.jobs.importance.sampling import RandomGenerators
from hubscore.engine.scoring.transforms import apply_transform, invert_transform

CONTROL_POINTS = 64  # integration points that the control variate uses
MIN_POINTS = 512  # integration points
MAX_POINTS = 8192
MAX_TABLE_SIZE = 2**21  # tabulated cdf values, above which no points are added


class LinearPoolGame(CombinerGame):
    ensemble: QuantilePool

    def __init__(self, batch: TaskBatch) -> None:
        super().__init__(batch, QuantilePool)

    def compute_lomo_losses(self) -> Floats:
        losses = self.batch.compute_loss(compute_leave_one_out_pools(self.ensemble))
        self.ensemble_loss = losses[:, -1]
        return losses[:, :-1]

    def compute_pair_losses(self) -> Floats:
        """Apply the leave-one-out solver to each leave-one-out subset, which is faster than solving every pair."""
        batch, losses = self.batch, []
        for member in range(batch.n - 1):
            batch.checkpoint()
            weights = None if batch.weights is None else np.delete(batch.weights, member, 1)
            game = LinearPoolGame(replace(batch, values=np.delete(batch.values, member, 1), weights=weights))
            losses.append(game.compute_lomo_losses()[:, member:])
        return np.concatenate(losses, 1)


def compute_lasomo_by_table(game: LossGame) -> Floats:
    """Compute exact LASOMO with tabulated cdfs. The many subsets amortize the cost of the table."""
    tabulated = CombinerGame(game.batch, TabulatedPool)
    tabulated.ensemble_loss = game.ensemble_loss  # a single subset would not amortize it
    return compute_lasomo_by_enumeration(tabulated)


class PoolIntegralGame(LossGame):
    """Randomized game with two replicates per task, each with separate points. Losses omit an additive constant."""

    def __init__(self, batch: TaskBatch, generators: RandomGenerators, subset_count: int) -> None:
        pool, transform = QuantilePool(batch.values, batch.levels), batch.options.transform
        knots = apply_transform(np.sort(batch.values.reshape(len(generators), -1)), transform)
        count = self.get_point_count(batch.n, subset_count) - 1
        point_sets = [_draw_points(*task, count) for task in zip(knots, batch.observed[:, 0], generators, strict=True)]
        scaled, widths = (np.concatenate(part) for part in zip(*point_sets, strict=True))
        task = np.arange(len(generators)).repeat(2)
        super().__init__(batch := batch.select_tasks(task))

        # A sentinel point, which searches never read, makes every count of points a valid index.
        self._x = invert_transform(np.pad(scaled, [(0, 0), (0, 1)], "edge"), transform)
        segment = pool.members.find_segment(pool.forecast[task, :, None], self._x[:, None])
        self._body, self._tail, _ = pool.members.evaluate_cdf(self._x[:, None], segment)
        self._cdf = self._body + self._tail  # (task, member, point)
        self._weights = np.ones((len(task), batch.n)) if batch.weights is None else batch.weights
        self._is_above = scaled >= batch.observed
        self._cumulative_widths = np.pad([widths * self._is_above, widths], [(0, 0), (0, 0), (1, 0)]).cumsum(-1)

    @staticmethod
    def get_point_count(n: int, subset_count: int) -> int:
        """Return the point count. It grows with `n` and `subset_count`, so that integration noise never dominates."""
        desired = MIN_POINTS * max(subset_count / 64, 1) ** 0.5 * max(n / 32, 1)
        return max(MIN_POINTS, 1 << int(np.log2(min(desired, MAX_POINTS, MAX_TABLE_SIZE / n))))

    def compute_losses(self, subsets: Bools) -> Floats:
        return self._integrate_in_blocks(subsets, flip=False)[..., 0]

    def compute_flip_losses(self, subsets: Bools) -> Floats:
        return self._integrate_in_blocks(subsets, flip=True)

    def get_separable_loss(self) -> SeparableLoss:
        """Approximate the loss at a few of the first replicate's points, with the integrand's steps smoothed."""
        levels = self.batch.levels
        edges = np.concatenate([[0], (levels[1:] + levels[:-1]) / 2, [1]])
        cumulative = np.append(0, levels.cumsum()), np.arange(len(edges))
        step, first = self._cdf.shape[2] // CONTROL_POINTS, np.arange(len(self._cdf)) // 2 * 2
        is_above = self._is_above[first, None, step // 2 :: step]
        cumulative_widths = self._cumulative_widths[1, first]
        cell_edges = np.append(cumulative_widths[:, ::step], cumulative_widths[:, -1:], 1)
        widths = np.diff(cell_edges)[:, None]

        def compute_terms(cdf: Floats) -> Floats:
            level_sum, count = (np.interp(cdf, edges, totals) for totals in cumulative)
            heights: Floats = (level_sum - count * is_above) * widths * (2 / len(levels))
            return heights

        return SeparableLoss(self._cdf[first, :, step // 2 :: step], compute_terms)

    @cached_property
    def member_losses(self) -> Floats:
        return self.compute_losses(np.eye(self.batch.n, dtype=bool)[None])

    @cached_property
    def _signed_cdf(self) -> Floats:
        """The change in a sum of cdfs when a member is added and when it is removed, `(task, member, 2, point)`."""
        weighted = self._cdf * self._weights[:, :, None]
        return np.stack([weighted, -weighted], 2)

    def _integrate_in_blocks(self, subsets: Bools, flip: bool) -> Floats:
        task_count, n, point_count = self._cdf.shape
        subsets = np.broadcast_to(subsets, (task_count, *subsets.shape[1:]))
        width = max(point_count / 4, len(self.batch.levels) * (n if flip else 1) * 2)
        losses = np.empty((task_count, subsets.shape[1], n if flip else 1))
        for block in self.batch.iter_blocks(subsets.shape[1], width):
            for tasks in self.batch.iter_blocks(task_count, width * (block.stop - block.start)):
                losses[tasks, block] = self._integrate_block(tasks, subsets[tasks, block], flip)
        return losses

    def _integrate_block(self, tasks: slice, subsets: Bools, flip: bool) -> Floats:
        """Return losses `(task, subset, member)` with each member flipped, or `(task, subset, 1)` without `flip`."""
        _, n, point_count = self._cdf.shape
        levels, weights = self.batch.levels, self._weights[tasks, None]
        task = np.arange(tasks.start, tasks.stop)[:, None, None]
        shares = subsets * weights
        sums, total = (shares @ self._cdf[tasks]).ravel(), shares.sum(-1, keepdims=True)
        start = point_count * np.arange(total.size).reshape(total.shape)
        is_removed = subsets & (subsets.sum(-1, keepdims=True) > 1)  # a sole member is added again instead
        target = levels[:, None, None, None] * (total + np.where(is_removed, -weights, weights) if flip else total)
        member_offset = ((task * n + np.arange(n)) * 2 + is_removed) * point_count - start

        tolerance = NEAR_LEVEL_MARGIN * total
        target -= tolerance

        def compute_excess(index: Ints, offset: int) -> Floats:
            excess: Floats = sums[offset:].take(index)
            if flip:
                excess += self._signed_cdf.ravel()[offset:].take(index + member_offset)
            excess -= target
            return excess

        first = np.broadcast_to(start, target.shape)  # (level, task, subset, member or 1)
        index = search_first_nonnegative(compute_excess, first, point_count - 1)
        tied = np.unravel_index(np.flatnonzero(compute_excess(index, 0) < 2 * tolerance), index.shape)
        index -= start
        for block in self.batch.iter_blocks(len(tied[0]), n):
            level, row, subset, member = ties = tuple(axis_index[block] for axis_index in tied)
            inside = subsets[row, subset]
            if flip:
                inside[np.arange(len(row)), member] = ~is_removed[row, subset, member]
            index[ties] = self._count_points_below(row + tasks.start, inside, levels[level], index[ties])
        index += task * point_count
        widths_above, widths = self._cumulative_widths
        spans = widths_above.take(index) - levels[:, None, None, None] * widths.take(index)
        losses: Floats = spans.sum(0) * (2 / len(levels))
        return losses

    def _count_points_below(self, task: Ints, inside: Bools, level: Floats, min_count: Ints) -> Ints:
        """Count the points below a pool's quantile, by the rules of `QuantilePool`. The minimum is `min_count`."""
        shares = inside * self._weights[task]
        shares /= shares.sum(1, keepdims=True)
        lowest = np.where(inside, self.batch.values[task, :, 0], np.inf).min(1)

        def compute_excess(count: Ints) -> Floats:
            body, tail = (np.einsum("rm,rm->r", part[task, :, count - 1], shares) for part in (self._body, self._tail))
            return np.where(level > 0, compute_level_excess(body, tail, level), self._x[task, count - 1] - lowest + 0.0)

        return search_last_negative(compute_excess, min_count, np.full_like(min_count, self._x.shape[1] - 1))


def _draw_points(knots: Floats, observed: float, generator: np.random.Generator, count: int) -> tuple[Floats, Floats]:
    """Return a random point in each of `count` cells that span `knots`, and the cell widths, as `(replicate, point)`.

    `knots` are sorted. Equal widths would spend most cells on one distant member, and an equal count per gap too few,
    so a gap's cell count is proportional to the square root of its width.
    """
    cells = np.append(0.0, np.sqrt(np.diff(knots)).cumsum())
    edges = np.interp(np.linspace(0, cells[-1], count + 1), cells, knots)
    if edges[0] < observed < edges[-1]:  # the integrand is discontinuous there
        edges[min(int(edges.searchsorted(observed)), count - 1)] = observed
    widths = np.diff(edges)
    return edges[:-1] + generator.random((2, count)) * widths, np.stack([widths, widths])
