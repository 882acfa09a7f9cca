"""Exact LASOMO of a median ensemble for any number of models, under a loss that is a sum over ids.

The median of a subset is the midpoint of two members, of ranks j <= l. A pair is the middle of
`C(j, m) C(n - 1 - l, m)` subsets with m members on each side. A model's share of those depends only on
whether its rank is below, at, between or above j and l, so importance by rank is a weighted sum of the
losses of all pairs.
"""

from functools import lru_cache

import numpy as np
from scipy.special import gammaln

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.jobs.importance.games import LossGame
from hubscore.engine.jobs.importance.subset_weights import get_size_shares
from hubscore.engine.scoring.transforms import apply_transform

RANKS_PER_BLOCK = 32  # few enough that their subset counts can share one scale factor
MAX_CACHED_MODELS = 128  # maximum model count for which pair weights are cached


def compute_lasomo_by_ranks(game: LossGame) -> Floats:
    """Return importance `(task, member)`."""
    batch = game.batch
    task_count, n, id_count = batch.values.shape
    assert batch.metric.terms
    values = batch.values.swapaxes(1, 2).reshape(-1, n)  # (row, member), a row for each task and id
    order = np.argsort(values)
    halves = np.ascontiguousarray(np.take_along_axis(values, order, 1).T) / 2
    observed = np.broadcast_to(batch.observed, (task_count, id_count)).ravel()
    levels = np.tile(batch.levels, task_count)
    shares = tuple(get_size_shares(n, batch.options))

    contributions = np.empty((n, 4, len(values)))
    for first in range(0, n, RANKS_PER_BLOCK):
        batch.checkpoint()
        weights = (_get_cached_pair_weights if n <= MAX_CACHED_MODELS else _compute_pair_weights)(shares, first)
        for block in batch.iter_blocks(len(weights), halves.size):
            ranks = slice(first + block.start, first + block.stop)
            errors = apply_transform(halves[ranks, None] + halves, batch.options.transform)  # (rank, rank, row)
            errors -= observed
            losses = batch.metric.terms(errors, levels, id_count)
            np.matmul(weights[block], losses, out=contributions[ranks])
    by_rank, to_lower, to_higher, to_all = contributions.swapaxes(0, 1)
    by_rank[:-1] += np.cumsum(to_lower[:0:-1], 0)[::-1]
    by_rank[1:] += np.cumsum(to_higher[:-1], 0)
    by_rank += to_all.sum(0)

    by_member = np.empty_like(values)
    np.put_along_axis(by_member, order, by_rank.T, 1)
    return by_member.reshape(task_count, id_count, n).sum(1)


def _compute_pair_weights(shares: tuple[float, ...], first: int) -> Floats:
    """Return the weights `(rank, 4, other rank)` of pair losses, for the block of ranks that starts at `first`.

    The second axis is the recipient: that rank, each lower rank, each higher rank, and all ranks.
    """
    n = len(shares) - 1
    ranks = np.arange(first, min(first + RANKS_PER_BLOCK, n))
    as_lower, to_lower, to_all = _compute_lower_rank_weights(np.array(shares), ranks)
    # The higher member of a pair is the lower one in reversed order.
    as_higher, to_higher, _ = _compute_lower_rank_weights(np.array(shares), n - 1 - ranks)[:, :, ::-1]
    is_higher = np.arange(n) < ranks[:, None]
    return np.stack([np.where(is_higher, as_higher, as_lower), to_lower, to_higher, to_all], 1)


_get_cached_pair_weights = lru_cache(maxsize=256)(_compute_pair_weights)


@np.errstate(divide="ignore")
def _compute_lower_rank_weights(shares: Floats, ranks: Ints) -> Floats:
    """Return the weights `(3, rank, other rank)` of a pair's loss for its lower rank, each rank below that, and all.

    A subset of size s contributes `w(s)` to all models, and a further `-w(s - 1) - w(s)` to its members.
    """
    n = len(shares) - 1
    log_factorial = gammaln(np.arange(n + 1) + 1)

    def compute_log_comb(set_size: Ints, k: Ints) -> Floats:
        logs = log_factorial[set_size] - log_factorial[k] - log_factorial[np.abs(set_size - k)]
        return np.where(k <= set_size, logs, -np.inf)

    # Counts and weights can each overflow, so they are multiplied in log space.
    log_weight = np.log(shares) - np.append(compute_log_comb(np.array(n - 1), np.arange(n)), 0)
    others = np.arange(ranks.min(), n)
    m = np.arange(min(ranks.max(), n - 1 - ranks.min()) + 1)
    below, above = compute_log_comb(ranks[:, None], m), compute_log_comb(n - 1 - others[:, None], m)
    log_scale = below.max(0)
    counts = np.exp(below - log_scale)

    def weight_counts(logs: Floats, middle: int) -> Floats:
        """Return weights `(3, ..., m)` from the log counts of subsets with 1 or 2 members in the `middle`."""
        sizes = (np.minimum(2 * m + extra, n) for extra in (middle, middle - 1))
        outside, joining = (np.exp(logs + log_weight[size]) for size in sizes)
        return np.stack([-outside - joining, (-outside - joining) * m, outside])

    weights = np.zeros((3, len(ranks), n))
    weights[:, :, others] = counts @ weight_counts(above + log_scale, 2).swapaxes(1, 2) * (others > ranks[:, None])
    weights[:, np.arange(len(ranks)), ranks] = weight_counts(below + above[ranks - others[0]], 1).sum(-1)
    weights[1] /= np.maximum(ranks, 1)[:, None]
    return weights
