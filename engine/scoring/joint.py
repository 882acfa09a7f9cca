"""Multivariate scores of draws that span several tasks (Gneiting and Raftery 2007; Scheuerer and Hamill 2015).

Draws are `(draw, task)` and observations `(task,)`. The cost is quadratic in either, so the work is done in blocks.
`checkpoint` is called between blocks, and raises if the job is cancelled.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.array_ops import Checkpoint, iter_blocks

_BLOCK_SIZE = 2**18


def compute_energy_score(draws: Floats, observed: Floats, checkpoint: Checkpoint) -> float:
    """Return `mean |X - y| - mean |X - X'| / 2` over all pairs of draws, with Euclidean distances."""
    return float(compute_energy_gram([draws], observed, checkpoint)[0, 0])


def compute_energy_gram(members: Sequence[Floats], observed: Floats, checkpoint: Checkpoint) -> Floats:
    """Return G `(member, member)` such that `w' G w` is the energy score of the members' mixture with weights w.

    `G[i, j] = (mean |X_i - y| + mean |X_j - y| - mean |X_i - X_j|) / 2`.
    """
    counts = np.array([len(draws) for draws in members])
    pooled, starts = np.concatenate(members), np.cumsum(counts) - counts
    pairwise = np.zeros((len(members), len(members)))
    for i, draws in enumerate(members):
        remaining = pooled[starts[i] :]
        blocks = iter_blocks(len(draws), len(remaining), checkpoint, _BLOCK_SIZE)
        sums = sum(cdist(draws[block], remaining).sum(0) for block in blocks)
        pairwise[i, i:] = pairwise[i:, i] = np.add.reduceat(sums, starts[i:] - starts[i]) / (counts[i] * counts[i:])
    errors = np.add.reduceat(cdist(observed[None], pooled)[0], starts) / counts
    return (errors[:, None] + errors - pairwise) / 2


def compute_variogram_score(draws: Floats, observed: Floats, checkpoint: Checkpoint) -> float:
    """Return the sum over all ordered pairs of tasks of `(|y_i - y_j|^0.5 - mean |X_i - X_j|^0.5)^2`."""
    by_task, total = np.ascontiguousarray(draws.T), 0.0
    for block in iter_blocks(len(observed), draws.size, checkpoint, _BLOCK_SIZE):
        expected = np.sqrt(np.abs(by_task[block, None] - by_task)).mean(-1)
        total += np.square(np.sqrt(np.abs(observed[block, None] - observed)) - expected).sum()
    return float(total)


JOINT_FORMULAS = {"energy_score": compute_energy_score, "variogram_score": compute_variogram_score}
