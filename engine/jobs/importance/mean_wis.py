"""Importance kernels for the WIS and absolute error of a mean ensemble without a transform.

With `e` the ensemble's error, the loss at level t is `|e| + (1 - 2t) e`. The linear term has a closed form, and so
has `|e|` where all members' errors have the same sign. The kernels differ in how they handle the other levels.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.combination.array_ops import build_subset_masks
from hubscore.engine.jobs.importance.games import CombinerGame, LossGame, TaskBatch
from hubscore.engine.jobs.importance.subset_weights import get_size_shares, get_subset_coefficients


class MeanWisGame(CombinerGame):
    """Game that flips a member by adding its errors to the subset's total, or subtracting them."""

    def compute_flip_losses(self, subsets: Bools) -> Floats:
        """Use `|T - s e| = 2 max(T, s e) - T - s e`, with `s` 1 to remove and -1 to add. It saves one array pass."""
        errors, levels = self.batch.compute_errors(), self.batch.levels
        task_count, n, id_count = errors.shape
        inside = np.ascontiguousarray(subsets.swapaxes(1, 2), np.float64)
        sign = 2 * inside - 1
        totals = errors.swapaxes(1, 2) @ inside  # (task, level, subset)
        loss = np.empty((task_count, n, subsets.shape[1]))
        ones = np.ones(id_count)
        for members in self.batch.iter_blocks(n, totals.size / 2):
            larger = np.einsum("tml,tms->tmls", errors[:, members], sign[:, members])
            np.maximum(larger, totals[:, None], out=larger)
            np.matmul(ones, larger, out=loss[:, members])
        loss -= (levels @ totals)[:, None]
        loss -= (errors @ (1 - levels))[:, :, None] * sign
        loss /= np.maximum(inside.sum(1, keepdims=True) - sign, 1) * (id_count / 2)
        return loss.swapaxes(1, 2)

    def compute_pair_losses(self) -> Floats:
        """Without i and j, the total error is `a_i + a_j` for `a = T / 2 - e`.

        Its absolute value is linear in `a` at a level where no pair changes the sign, which is most of them.
        """
        errors, levels = self.batch.compute_errors(), self.batch.levels
        _, n, id_count = errors.shape
        halves = np.ascontiguousarray(errors.swapaxes(0, 1))  # (member, task, level), for fast reductions
        halves = halves.sum(0) / 2 - halves
        sign = (halves.min(0) >= 0).astype(np.float64) - (halves.max(0) <= 0)
        linear = np.einsum("mtl,tl->tm", halves, sign + (1 - 2 * levels))
        first, second = np.triu_indices(n, 1)
        loss: Floats = linear.take(first, 1) + linear.take(second, 1)
        # Each pass takes one such level from every task that has one left, so a task's sum is in level order.
        task, level = np.nonzero(sign == 0)
        depth = np.arange(len(task)) - np.searchsorted(task, task)
        for step in range(depth.max(initial=-1) + 1):
            self.batch.checkpoint()
            rows = np.flatnonzero(depth == step)
            values = halves[:, task[rows], level[rows]]
            totals = values.take(first, 0) + values.take(second, 0)
            loss[task[rows]] += np.abs(totals, out=totals).T
        loss /= (n - 2) * id_count
        return loss


def compute_lasomo_by_totals(game: LossGame) -> Floats:
    return _compute_lasomo(game.batch, _enumerate_totals)


def compute_lasomo_by_halves(game: LossGame) -> Floats:
    return _compute_lasomo(game.batch, _combine_half_totals)


def _compute_lasomo(batch: TaskBatch, absolute_kernel: Callable[[Floats, TaskBatch], Floats]) -> Floats:
    """Compute LASOMO. `absolute_kernel` maps errors `(row, member)` to importance under the loss `|mean|`."""
    errors = batch.compute_errors()
    _, n, id_count = errors.shape
    by_member = np.ascontiguousarray(errors.swapaxes(0, 1))  # reductions over a short inner axis are slow
    common_sign = (by_member.min(0) >= 0).astype(np.float64) - (by_member.max(0) <= 0)
    linear = np.einsum("tml,tl->tm", errors, common_sign + (1 - 2 * batch.levels))
    # Adding i to k others moves their mean by (e_i - mean) / (k + 1).
    influence = get_size_shares(n, batch.options) @ (1 / np.arange(1, n + 2))
    importance: Floats = (linear.mean(1, keepdims=True) - linear) * (influence * n / (n - 1))

    task, level = np.nonzero(common_sign == 0)
    if len(task):
        starts = np.flatnonzero(np.diff(task, prepend=-1))
        importance[task[starts]] += np.add.reduceat(absolute_kernel(errors[task, :, level], batch), starts)
    importance /= id_count
    return importance


def _enumerate_totals(errors: Floats, batch: TaskBatch) -> Floats:
    """Compute `|errors @ subsets| @ C`, where the coefficients C include the division by subset size."""
    subsets = _get_subset_matrix(batch.n)
    size = subsets.sum(0).astype(np.intp)[:, None]
    inside, outside = (coefficients[size] for coefficients in _get_total_coefficients(batch))
    factors = np.where(subsets.T, inside, outside).copy(order="C")
    importance = np.empty_like(errors)
    for block in batch.iter_blocks(len(errors), len(factors)):
        totals = errors[block] @ subsets
        np.abs(totals, out=totals)
        np.matmul(totals, factors, out=importance[block])
    return importance


def _combine_half_totals(errors: Floats, batch: TaskBatch) -> Floats:
    """Meet in the middle: a subset's total is `a + b`, with one total from each half of the members."""
    half = batch.n // 2
    factors = _get_total_coefficients(batch)
    importance = np.empty_like(errors)
    for block in batch.iter_blocks(len(errors), (half + 1) << (batch.n - half)):
        left, right = errors[block, :half], errors[block, half:]
        importance[block, :half] = _compute_half_importance(left, right, factors)
        importance[block, half:] = _compute_half_importance(right, left, factors)
    return importance


def _compute_half_importance(errors: Floats, other_errors: Floats, factors: tuple[Floats, Floats]) -> Floats:
    """Return the importance of the members whose errors are `errors`.

    For each total a and each subset size of the other half, the sum over b of `|a + b|` follows from the count and
    the sum of the b below `-a`. These are prefix sums over the sorted b.
    """
    subsets, other_subsets = _get_subset_matrix(errors.shape[1]), _get_subset_matrix(other_errors.shape[1])
    a, b = errors @ subsets, other_errors @ other_subsets
    row_count, count = a.shape
    row = np.arange(row_count)[:, None]
    order = np.argsort(np.hstack([-a, b]))
    is_a = order < count
    count_below = np.empty(a.shape, np.intp)
    count_below[row, order[is_a].reshape(a.shape)] = np.nonzero(is_a)[1].reshape(a.shape) - np.arange(count)
    ascending = order[~is_a].reshape(b.shape) - count

    # The real part is the count and the imaginary part the sum, so that one cumsum accumulates both.
    size_count = len(other_subsets) + 1
    prefix_sums = np.zeros((row_count, b.shape[1] + 1, size_count), np.complex128)
    prefix_sums[row, np.arange(1, b.shape[1] + 1), np.bitwise_count(ascending)] = 1 + 1j * b[row, ascending]
    np.cumsum(prefix_sums, 1, out=prefix_sums)
    signed = prefix_sums[row, count_below]
    signed -= prefix_sums[:, -1:] / 2
    absolute = signed.real * a[:, :, None]  # minus half the sum of |a + b|
    absolute += signed.imag

    size = np.bitwise_count(np.arange(count))[:, None] + np.arange(size_count)
    inside, outside = (np.einsum("rsk,sk->rs", absolute, factor[size]) for factor in factors)
    importance: Floats = -2 * ((inside - outside) @ subsets.T + outside.sum(1, keepdims=True))
    return importance


def _get_total_coefficients(batch: TaskBatch) -> tuple[Floats, Floats]:
    """Return the subset coefficients for totals instead of means."""
    inside, outside = get_subset_coefficients(batch.n, batch.options)
    size = np.maximum(np.arange(batch.n + 1), 1)
    return inside / size, outside / size


@lru_cache(maxsize=32)
def _get_subset_matrix(n: int) -> Floats:
    """Return the 0/1 matrix `(member, subset)` of all subsets, starting with the empty one."""
    return np.ascontiguousarray(build_subset_masks(0, 2**n, n).T, np.float64)
