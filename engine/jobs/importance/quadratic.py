"""Games whose loss is quadratic in the members: `L(S)` is the mean of a Gram matrix G over S x S.

For the squared error and RPS of a mean, G contains the products of the members' errors. For the CRPS of pooled
draws it is the integral of `(F_i - H)(F_j - H)`, where H is the step function at the observation.
"""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.jobs.importance.games import CombinerGame, LossGame, TaskBatch, compute_pair_losses_by_flips
from hubscore.engine.jobs.importance.subset_weights import get_size_shares


class QuadraticGame(LossGame):
    @abstractmethod
    def compute_row_means(self) -> Floats:
        """Return the row means of G, `(task, member)`."""


class MeanSquareGame(CombinerGame, QuadraticGame):
    def compute_row_means(self) -> Floats:
        errors = self.batch.compute_errors()
        means: Floats = np.einsum("tml,tl->tm", errors, errors.mean(1))
        return means


class GramGame(QuadraticGame):
    """Game that scores subsets directly from G."""

    @property
    @abstractmethod
    def gram(self) -> Floats:
        """G, `(task, member, member)`."""

    def compute_losses(self, subsets: Bools) -> Floats:
        shares = subsets if self.batch.weights is None else subsets * self.batch.weights[:, None]
        shares = shares / shares.sum(-1, keepdims=True)
        return (self._multiply_gram(shares) * shares).sum(-1)

    def compute_flip_losses(self, subsets: Bools) -> Floats:
        if self.batch.weights is not None:
            return super().compute_flip_losses(subsets)  # subtracting a dominant weight would lose precision
        inside, sign = subsets.astype(np.float64), np.where(subsets, -1.0, 1.0)
        products = inside @ self.gram
        total = (products * inside).sum(-1, keepdims=True) + 2 * sign * products + self.member_losses[:, None]
        losses: Floats = total / np.maximum(inside.sum(-1, keepdims=True) + sign, 1) ** 2
        return losses

    def compute_pair_losses(self) -> Floats:
        return compute_pair_losses_by_flips(self) if self.batch.weights is None else super().compute_pair_losses()

    def compute_row_means(self) -> Floats:
        return self._multiply_gram(np.full((1, 1, self.batch.n), 1 / self.batch.n))[:, 0]

    def _multiply_gram(self, mixtures: Floats) -> Floats:
        """Multiply G by weights `(task or 1, mixture, member)` that sum to 1. Return `(task, mixture, member)`."""
        products: Floats = mixtures @ self.gram
        return products


class PrecomputedGramGame(GramGame):
    """Game whose batch values are G, as for the energy score."""

    @property
    def gram(self) -> Floats:
        return self.batch.values

    @cached_property
    def member_losses(self) -> Floats:
        return np.diagonal(self.gram, axis1=1, axis2=2)


class PooledDrawsGame(GramGame):
    """Game of pooled samples. A member's weight is split among its draws. Transforms commute with pooling."""

    def __init__(self, batch: TaskBatch) -> None:
        super().__init__(batch)
        errors = batch.compute_errors()
        task_count, _, draw_count = errors.shape
        present = ~np.isnan(errors)
        errors[~present] = 0.0
        mass = present / present.sum(-1, keepdims=True)
        self._distance = (np.abs(errors) * mass).sum(-1)  # (task, member): E|X - y|
        order = np.argsort(errors.reshape(task_count, -1), kind="stable")
        self._errors, self._mass = (np.take_along_axis(a.reshape(task_count, -1), order, 1) for a in (errors, mass))
        self._member = order // draw_count

    @cached_property
    def gram(self) -> Floats:
        return self._multiply_from_draws(np.eye(self.batch.n)[None])

    def _multiply_gram(self, mixtures: Floats) -> Floats:
        # Building G scans the draws once per member, which only many mixtures amortize.
        return super()._multiply_gram(mixtures) if mixtures.shape[1] > 1 else self._multiply_from_draws(mixtures)

    def _multiply_from_draws(self, mixtures: Floats) -> Floats:
        """Multiply G by each mixture Z, as `(E|X_i - y| + E|Z - y| - E|X_i - Z|) / 2`."""
        task_count, n = self._distance.shape
        flat_index = (self._member + n * np.arange(task_count)[:, None]).ravel()
        distances = np.empty((task_count, mixtures.shape[1], n))
        for row, weights in enumerate(mixtures.swapaxes(0, 1)):
            self.batch.checkpoint()
            mass = self._mass * np.broadcast_to(weights, (task_count, n)).take(flat_index).reshape(task_count, -1)
            share, moment = np.cumsum(mass, 1), np.cumsum(mass * self._errors, 1)
            to_mixture = self._errors * (2 * share - 1) - 2 * moment + moment[:, -1:]
            distances[:, row] = np.bincount(flat_index, (to_mixture * self._mass).ravel()).reshape(task_count, n)
        products: Floats = (self._distance[:, None] + (mixtures @ self._distance[:, :, None]) - distances) / 2
        return products


def compute_closed_form(game: LossGame) -> Floats:
    """Return LOMO or LASOMO importance `(task, member)` for equal weights."""
    assert isinstance(game, QuadraticGame)
    shares = get_size_shares(game.batch.n, game.batch.options)
    return compute_quadratic_importance(game.member_losses, game.compute_row_means(), shares)


def compute_quadratic_importance(diagonal: Floats, row_means: Floats, shares: Floats) -> Floats:
    """Return importance `(..., member)` from G's diagonal and row means, and the size `shares` `(..., n + 1)`.

    A random subset of k of the other members contains each with probability `k / (n - 1)`, and each pair with
    probability `k (k - 1) / ((n - 1)(n - 2))`. These give the expected sum of G over S and over S + i.
    """
    n = diagonal.shape[-1]
    cross = n * row_means - diagonal
    singles = diagonal.sum(-1, keepdims=True) - diagonal
    pairs = cross.sum(-1, keepdims=True) - 2 * cross
    k = np.arange(1, n)
    p_single, p_pair = k[:, None] / (n - 1), (k * (k - 1))[:, None] / ((n - 1) * max(n - 2, 1))
    with_member = shares[..., 1:n] / (k + 1) ** 2
    difference = shares[..., 1:n] / k**2 - with_member
    importance: Floats = singles * (difference @ p_single) + pairs * (difference @ p_pair)
    importance -= diagonal * with_member.sum(-1, keepdims=True) + cross * (2 * with_member @ p_single)
    return importance
