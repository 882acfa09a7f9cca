"""Kernels that score subsets one by one, and so work for any game. Each returns importance `(task, member)`."""

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.array_ops import build_subset_masks
from hubscore.engine.jobs.importance.games import LossGame
from hubscore.engine.jobs.importance.subset_weights import get_subset_coefficients


def compute_lomo(game: LossGame) -> Floats:
    """Compute `L(A - i) - L(A)`, where A is the set of all members."""
    return game.compute_lomo_losses() - game.ensemble_loss[:, None]


def compute_lasomo_by_enumeration(game: LossGame) -> Floats:
    """Compute `losses @ C`, where C is the matrix of subset coefficients, one block of subsets at a time."""
    batch = game.batch
    inside, outside = get_subset_coefficients(batch.n, batch.options)
    importance = np.zeros(batch.values.shape[:2])
    for block in batch.iter_blocks(2**batch.n - 1, batch.n):
        subsets = build_subset_masks(block.start + 1, block.stop + 1, batch.n)
        size = np.bitwise_count(np.arange(block.start + 1, block.stop + 1))[:, None]
        # Each column of C sums to 0, so subtracting a constant affects only the rounding error.
        losses = game.compute_losses(subsets[None]) - game.ensemble_loss[:, None]
        importance += (losses[:, None] @ np.where(subsets, inside[size], outside[size]))[:, 0]
    return importance
