"""Monte Carlo estimate of LASOMO importance, with its standard error.

Each stratum of subset sizes gets two independent draws, called replicates. The squared differences between replicates
sum to an unbiased estimate of the variance. By default a pilot sample determines each task's subset count. The pilot is
then discarded: reusing it, or stopping as soon as the error looks small, would bias the estimate.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import binom

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.jobs.importance.games import LossGame, SeparableLoss, TaskBatch
from hubscore.engine.jobs.importance.quadratic import compute_quadratic_importance
from hubscore.engine.jobs.importance.subset_weights import get_size_shares

MIN_SUBSETS = 32  # with fewer, the standard error is itself too noisy
TARGET_RELATIVE_ERROR = 0.022  # mean standard error / mean |importance|; under 3% even after a poor pilot
# From 48 to 8192. There are few distinct counts, so that tasks can be batched by count.
SUBSET_COUNTS = np.sort(np.outer([48, 64], 2 ** np.arange(8)), None)
EXACT_PAIR_MODEL_COUNTS = range(4, 65)  # where scoring all pairs costs less than the subsets that it saves
# An unshrunk control variate can leave residuals in only a few rare subsets, and a sample that misses those
# understates its error.
CONTROL_SHRINKAGE = 0.8
KNOT_VARIANCES = 2  # squared distance from the centre to a parabola's outer knots, in variances of a subset's mean

RandomGenerators = Sequence[np.random.Generator]


class SampledGameFactory(NamedTuple):
    """Creates the game to sample for a batch, from its random generators and its subset count."""

    # The batch's game, or a randomized game with the same expected importance and one task per replicate.
    create_game: Callable[[TaskBatch, RandomGenerators, int], LossGame]
    get_width: Callable[[int, int], int] = lambda _n, _subsets: 0  # numbers stored per member by that game


def derive_task_seeds(tasks: pl.DataFrame, seed: int) -> list[int]:
    """Return a seed for each task that depends only on the task's column values and the job's `seed`."""
    rows = tasks.cast(pl.String).iter_rows(named=True)
    keys = (json.dumps([seed, sorted((k, v) for k, v in row.items() if v is not None)]) for row in rows)
    return [int.from_bytes(hashlib.sha256(key.encode()).digest()) for key in keys]


def sample_importance(batch: TaskBatch, factory: SampledGameFactory, seeds: Sequence[int]) -> tuple[Floats, Floats]:
    """Estimate importance and its standard error, each `(task, member)`."""
    generators = [np.random.default_rng(seed) for seed in seeds]
    if batch.options.n_subsets:
        return _estimate_importance(batch, factory, generators, batch.options.n_subsets)

    pilot_count = get_pilot_size(batch.values.shape[2])
    importance, std_error = _estimate_importance(batch, factory, generators, pilot_count, is_pilot=True)
    required = pilot_count * (std_error.sum(1) / (TARGET_RELATIVE_ERROR * np.abs(importance).sum(1) + 1e-300)) ** 2
    counts = SUBSET_COUNTS[SUBSET_COUNTS[:-1].searchsorted(np.maximum(required, 1.5 * pilot_count))]
    for count in np.unique(counts).tolist():
        tasks = np.flatnonzero(counts == count)
        selected = [generators[task] for task in tasks]
        importance[tasks], std_error[tasks] = _estimate_importance(batch.select_tasks(tasks), factory, selected, count)
    return importance, std_error


def get_pilot_size(id_count: int) -> int:
    """Return the pilot's subset count. With few ids, subsets are cheap and a few can dominate the variance."""
    return min(max(MIN_SUBSETS, 768 // id_count), 128)


def _estimate_importance(
    batch: TaskBatch, factory: SampledGameFactory, generators: RandomGenerators, count: int, is_pilot: bool = False
) -> tuple[Floats, Floats]:
    """Return importance and its standard error from at least `count` subsets per task."""
    stratum_count = (max(count, MIN_SUBSETS) + 1) // 2
    width = max(2 * stratum_count * max(batch.values.shape[1:]), batch.n * factory.get_width(batch.n, count))
    estimates = []
    for tasks in batch.iter_blocks(len(generators), width):
        game = factory.create_game(batch.select_tasks(np.arange(tasks.start, tasks.stop)), generators[tasks], count)
        estimates.append(_estimate_from_replicates(game, generators[tasks], stratum_count, is_pilot))
    importance, variance = np.concatenate(estimates, 1)
    return importance, np.sqrt(variance)


def _estimate_from_replicates(
    game: LossGame, generators: RandomGenerators, stratum_count: int, is_pilot: bool
) -> tuple[Floats, Floats]:
    """Return importance and its variance."""
    batch, n, task_count = game.batch, game.batch.n, len(generators)
    shares, exact_part = get_size_shares(n, batch.options).copy(), np.zeros((len(batch.values), n))
    is_perm_based = batch.options.subset_wt == "perm_based"
    if is_perm_based and n in EXACT_PAIR_MODEL_COUNTS:
        # A pilot needs only the magnitude of importance, so it approximates a pair's loss by its members' mean loss.
        losses = game.member_losses
        pair_gains = (losses.mean(1, keepdims=True) - losses) / 2 if is_pilot else _compute_pair_gains(game)
        exact_part += shares[1] * pair_gains
        shares[1] = 0
    separable = game.get_separable_loss()
    # A control variate fits large subsets best, so more draws go to small ones, unless large ones are very numerous.
    design = SamplingDesign.from_size_shares(shares, 1.0 if not separable else 1.7 if n <= 64 else 1.3)
    control = ControlVariate(separable, batch.weights, design) if separable else None
    if control:
        exact_part += control.importance
    if is_perm_based:
        # For any permutation of the members, the gains sum to the first member's loss minus the full ensemble's. That
        # determines the mean over members, which carries much of the noise.
        exact_part += ((game.member_losses.mean(1) - game.ensemble_loss) / (n - 1) - exact_part.mean(1))[:, None]

    importance, variance = exact_part.reshape(task_count, -1, n).mean(1), _estimate_game_variance(game, task_count)
    for block in batch.iter_blocks(stratum_count, 2 * max(batch.values.shape[1:])):
        subsets, size = design.draw_subsets(generators, block, stratum_count)
        subsets, size = subsets.reshape(len(batch.values), -1, n), size.reshape(len(batch.values), -1)
        terms = game.compute_flip_losses(subsets) - game.compute_losses(subsets)[..., None]
        if control:
            terms -= control.compute_flip_changes(subsets, size)
        terms *= design.get_flip_factors(subsets, size)
        if is_perm_based:
            terms -= terms.mean(-1, keepdims=True)
        terms = terms.reshape(task_count, 2, -1, n)
        importance += np.einsum("twsm->tm", terms) / (2 * stratum_count)
        differences = terms[:, 0] - terms[:, 1]
        variance += np.einsum("tsm,tsm->tm", differences, differences) / (2 * stratum_count) ** 2
    return importance, variance


def _estimate_game_variance(game: LossGame, task_count: int) -> Floats:
    """Return the variance `(task, member)` that a randomized game adds at any subset count; 0 for other games.

    A loss's error is about the difference between replicates in the members' losses, and enters with its weight.
    """
    n = game.batch.n
    member_losses = game.member_losses.reshape(task_count, -1, n)
    shares = get_size_shares(n, game.batch.options)[:n]
    squared_weights = 2 * (shares**2 / binom(n - 1, np.arange(n))).sum()
    variance: Floats = ((member_losses[:, 0] - member_losses[:, -1]) ** 2).mean(1, keepdims=True) / 4 * squared_weights
    return variance.repeat(n, 1)


def _compute_pair_gains(game: LossGame) -> Floats:
    """Return the mean of `L(j) - L(j + i)` over the other members j, `(task, member)`."""
    n = game.batch.n
    pairs = _get_pair_masks(n)
    pair_loss_sums = (game.compute_losses(pairs[None])[:, None] @ pairs.astype(np.float64))[:, 0]
    gains: Floats = (game.member_losses.sum(1, keepdims=True) - game.member_losses - pair_loss_sums) / (n - 1)
    return gains


@cache
def _get_pair_masks(n: int) -> Bools:
    """Return the masks `(subset, member)` of all subsets of two members."""
    first, second = np.eye(n, dtype=bool)[np.stack(np.triu_indices(n, 1))]
    pairs: Bools = first | second
    return pairs


@dataclass(frozen=True)
class SamplingDesign:
    """Sampling probabilities and weights of subsets. All arrays are indexed by subset size, from 0 to n.

    A drawn subset S gives every model one paired difference: with S + i if the model is outside, with S - i if
    inside. A pair whose smaller side has k members is therefore reached from sizes k and k + 1. It is weighted by its
    share divided by the probability of both, which makes the estimate unbiased.
    """

    probability: Floats
    outside: Floats  # the factor of `L(S) - L(S + i)`
    inside: Floats  # the factor of `L(S - i) - L(S)`

    @classmethod
    def from_size_shares(cls, shares: Floats, power: float) -> SamplingDesign:
        """Sample each size in proportion to its share divided by `size ** power`, as small subsets vary most."""
        n = len(shares) - 1
        k = np.arange(n)
        probability = np.append(0.0, (shares[:-1] + shares[1:]) / (k + 1) ** power)
        probability /= probability.sum()
        pair_probability = (probability[:-1] * (n - k) + probability[1:] * (k + 1)) / n
        factor = np.divide(shares[:-1], pair_probability, out=np.zeros(n), where=pair_probability > 0)
        return cls(probability, np.append(factor, 0.0), np.append(0.0, factor))

    def draw_subsets(self, generators: RandomGenerators, block: slice, stratum_count: int) -> tuple[Bools, Ints]:
        """Draw subsets `(task, replicate, stratum, member)` for a block of strata, and return them with their sizes.

        The size distribution is partitioned into equiprobable strata. A subset is the members with the lowest keys.
        """
        stratum = np.arange(block.start, block.stop)
        uniforms = np.stack([generator.random((2, len(stratum), len(self.probability))) for generator in generators])
        position = (stratum + uniforms[..., 0]) / stratum_count
        size = np.searchsorted(np.cumsum(self.probability)[:-1], position, side="right")
        keys = uniforms[..., 1:]
        return keys <= np.take_along_axis(np.sort(keys), size[..., None] - 1, -1), size

    def get_flip_factors(self, subsets: Bools, size: Ints) -> Floats:
        """Return the factor of the change in loss when each member is added or removed, `(task, subset, member)`."""
        return subsets * (self.inside + self.outside)[size, None] - self.outside[size, None]

    def compute_reached_shares(self, size_masks: Bools) -> Floats:
        """Return the share `(..., k)` of subsets of k other models that is reached from `size_masks` `(..., size)`."""
        n = len(self.probability) - 1
        fraction, probability = np.arange(n + 1) / n, size_masks * self.probability
        from_inside = np.roll(probability * fraction * self.inside, -1, -1)
        return probability * (1 - fraction) * self.outside + from_inside


class ControlVariate:
    """A quadratic approximation of a loss. Its importance is exact, so only the residual has to be sampled.

    Each id's term of a separable loss is replaced by the parabola `b m + a m^2`, where m is the subset's mean minus the
    mean of all members. m varies more in small subsets, so each octave of subset sizes has a separate parabola.
    The estimate is unbiased regardless of the quality of the fit.
    """

    def __init__(self, loss: SeparableLoss, weights: Floats | None, design: SamplingDesign) -> None:
        n = loss.values.shape[1]
        relative_weights = np.ones((1, n)) if weights is None else weights / weights.mean(1, keepdims=True)
        centre = relative_weights[:, None] @ loss.values / n
        # With unequal weights, the mean of these offsets equals m to first order.
        self._offsets = (loss.values - centre) * relative_weights[..., None]
        squares = self._offsets**2

        self._octave = np.log2(np.maximum(np.arange(n + 1), 1)).astype(np.intp)
        size_masks = self._octave == np.arange(self._octave[-1] + 1)[:, None]
        typical_size = np.minimum(1.5 * 2.0 ** np.arange(len(size_masks)), n - 0.5)[:, None]
        squared_spread = KNOT_VARIANCES * squares.mean(1, keepdims=True) * (n - typical_size) / (typical_size * (n - 1))
        self._slope, self._curve = _fit_parabolas(loss, centre, np.sqrt(squared_spread))

        self._linear = self._slope @ self._offsets.mT  # (task, octave, member), as is the next
        self._square = self._curve @ squares.mT
        shares = design.compute_reached_shares(size_masks)
        self.importance = compute_quadratic_importance(self._linear + self._square, self._linear / 2, shares).sum(1)

    def compute_flip_changes(self, subsets: Bools, size: Ints) -> Floats:
        """Return the change in the quadratic when each member is added or removed, `(task, subset, member)`."""
        inside = subsets.astype(np.float64)
        cells = np.arange(len(subsets))[:, None], self._octave[size]
        total = inside @ self._offsets
        curved = self._curve[cells] * total
        linear, square = (np.einsum("tsl,tsl->ts", part, total)[..., None] for part in (self._slope[cells], curved))
        sign = 1 - 2 * inside
        inverse_size = 1 / np.maximum(size[..., None] + sign, 1)

        changes: Floats = (2 * curved) @ self._offsets.swapaxes(1, 2)
        changes *= sign
        changes += self._square[cells]
        changes += square
        changes *= inverse_size
        changes += self._linear[cells] * sign
        changes += linear
        changes *= inverse_size
        changes -= (linear + square / size[..., None]) / size[..., None]
        return changes


def _fit_parabolas(loss: SeparableLoss, centre: Floats, spread: Floats) -> tuple[Floats, Floats]:
    """Return b and a, `(task, octave, id)`, fitted at the centre and a knot on each side within the members' range."""
    minimum, maximum = loss.values.min(1, keepdims=True), loss.values.max(1, keepdims=True)
    centre = np.clip(centre, minimum, maximum)
    low, high = np.maximum(centre - spread, minimum), np.minimum(centre + spread, maximum)
    # Where the members nearly agree, differences of the loss would be rounding error.
    is_distinct = np.minimum(centre - low, high - centre) > 1e-9 * np.abs(centre) + 1e-100
    down, up = (np.where(is_distinct, step, np.inf) for step in (centre - low, high - centre))
    middle = loss.compute_terms(centre)
    left, right = (middle - loss.compute_terms(low)) / down, (loss.compute_terms(high) - middle) / up
    curvature = (right - left) / (down + up)
    return CONTROL_SHRINKAGE * (right - curvature * (high - centre)), CONTROL_SHRINKAGE * curvature
