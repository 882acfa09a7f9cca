"""Cooperative games, in Shapley's sense: the loss L(S) of the ensemble of any subset S of a task's members."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import Checkpoint, iter_blocks
from hubscore.engine.combination.combine import normalize_pmfs
from hubscore.engine.combination.subset_ensembles import (
    SubsetEnsemble,
    SubsetGeometricMean,
    SubsetMean,
    SubsetMedian,
    SubsetWeightedMedian,
)
from hubscore.engine.scoring.metrics import MainMetric
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.schemas.options import ImportanceOptions, Transform

_LOG, _LOG1P = Transform(fun="log"), Transform(fun="log1p")


@dataclass(frozen=True)
class TaskBatch:
    """Tasks with the same number of models, as dense arrays. This is the input of every importance kernel."""

    values: Floats  # (task, member, id), untransformed
    weights: Floats | None  # (task, member), in (0, 1]; None if all of the job's weights are equal
    observed: Floats  # (task, 1 or id), transformed
    levels: Floats  # (id,); 0.5 for output types other than quantile
    metric: MainMetric
    options: ImportanceOptions
    checkpoint: Checkpoint

    @property
    def n(self) -> int:
        return int(self.values.shape[1])

    def select_tasks(self, task_indices: Ints) -> TaskBatch:
        weights = None if self.weights is None else self.weights[task_indices]
        return replace(self, values=self.values[task_indices], weights=weights, observed=self.observed[task_indices])

    def compute_loss(self, forecasts: Floats) -> Floats:
        """Score forecasts `(task, ..., id)`, and return their losses `(task, ...)`."""
        observed = np.expand_dims(self.observed, tuple(range(1, forecasts.ndim - 1)))
        loss = self.metric.loss(apply_transform(forecasts, self.options.transform), observed, self.levels)
        return np.minimum(loss, 0.0 - self.options.min_log_score) if self.metric.name == "log_score" else loss

    def compute_errors(self) -> Floats:
        """Return each member's transformed values minus the observation, `(task, member, id)`."""
        return apply_transform(self.values, self.options.transform) - self.observed[:, None]

    def iter_blocks(self, count: int, width: float) -> Iterator[slice]:
        """Partition `count` items of `width` numbers each into blocks, and check for cancellation between blocks."""
        return iter_blocks(count, width, self.checkpoint)


@dataclass(frozen=True)
class SeparableLoss:
    """A loss that is a sum over ids, where each term is a function of the subset's weighted mean of `values`."""

    values: Floats  # (task, member, id)
    compute_terms: Callable[[Floats], Floats]  # maps means to loss terms, both (task, any, id)


class LossGame(ABC):
    """Base class of the games. `subsets` are masks `(task or 1, subset, member)`, and no subset is empty.

    Blocks are sized for one task, so that a task's result is independent of the others. Callers limit the task count.
    """

    def __init__(self, batch: TaskBatch) -> None:
        self.batch = batch

    @abstractmethod
    def compute_losses(self, subsets: Bools) -> Floats:
        """Return L(S), `(task, subset)`."""

    def compute_flip_losses(self, subsets: Bools) -> Floats:
        """Return L(S with one member added or removed), `(task, subset, member)`; finite even if no member remains."""
        mask_count, subset_count, n = subsets.shape
        losses = np.empty((len(self.batch.values), subset_count, n))
        is_sole_member = subsets & (subsets.sum(-1, keepdims=True) == 1)
        for members in self.batch.iter_blocks(n, n / 8):
            member = np.arange(members.start, members.stop)
            for block in self.batch.iter_blocks(subset_count, len(member) * n / 8):
                flipped = subsets[:, block, None].repeat(len(member), 2)
                flipped[:, :, member - members.start, member] ^= ~is_sole_member[:, block, members]
                block_losses = self.compute_losses(flipped.reshape(mask_count, -1, n))
                losses[:, block, members] = block_losses.reshape(len(losses), -1, len(member))
        return losses

    def compute_lomo_losses(self) -> Floats:
        """Return the loss of the ensemble without each member, `(task, member)`."""
        return self.compute_flip_losses(np.ones((1, 1, self.batch.n), bool))[:, 0]

    def compute_added_losses(self, member_count: int) -> Floats:
        """Return the loss of the first `member_count` models with each later one added, `(task, later model)`."""
        subsets = np.eye(self.batch.n, dtype=bool)[member_count:] | (np.arange(self.batch.n) < member_count)
        return self.compute_losses(subsets[None])

    def compute_pair_losses(self) -> Floats:
        """Return the loss without each pair of three or more members, `(task, pair)` in `np.triu_indices` order."""
        members, losses = np.arange(self.batch.n), []
        first, second = np.triu_indices(self.batch.n, 1)
        for block in self.batch.iter_blocks(len(first), self.batch.n / 8):
            losses.append(
                self.compute_losses(((members != first[block, None]) & (members != second[block, None]))[None])
            )
        return np.concatenate(losses, 1)

    def compute_interactions(self) -> Floats:
        """Return `L(A - i - j) - L(A - i) - L(A - j) + L(A)`, in the shape of `compute_pair_losses`."""
        first, second = np.triu_indices(self.batch.n, 1)
        shifts = self.compute_lomo_losses() - self.ensemble_loss[:, None] / 2
        return self.compute_pair_losses() - shifts.take(first, 1) - shifts.take(second, 1)

    def get_separable_loss(self) -> SeparableLoss | None:
        """Return the loss in separable form, if it has one. Sampling then needs fewer subsets."""
        return None

    @cached_property
    def member_losses(self) -> Floats:
        """Each member's individual loss, `(task, member)`."""
        return self.batch.compute_loss(self.batch.values)

    @cached_property
    def ensemble_loss(self) -> Floats:
        """The loss of the ensemble of all members, `(task,)`."""
        return self.compute_losses(np.ones((1, 1, self.batch.n), bool))[:, 0]


class CombinerGame(LossGame):
    """Game that builds and scores the ensemble of each subset."""

    def __init__(self, batch: TaskBatch, ensemble: type[SubsetEnsemble] = SubsetMean) -> None:
        super().__init__(batch)
        self.ensemble = ensemble(batch.values, batch.levels, batch.weights)

    def compute_losses(self, subsets: Bools) -> Floats:
        width = self.ensemble.estimate_working_size(*self.batch.values.shape[1:])
        return self._score_in_blocks(self.ensemble.combine_subsets, subsets, width)

    def compute_pair_losses(self) -> Floats:
        batch = self.batch
        if type(self.ensemble) is SubsetMean and batch.options.transform == _LOG1P:
            # The transform dominates, and `log` is over twice as fast. A mean commutes with the shift.
            shifted = replace(
                batch, values=batch.values + 1, options=batch.options.model_copy(update={"transform": _LOG})
            )
            return CombinerGame(shifted).compute_pair_losses()
        return super().compute_pair_losses()

    def get_separable_loss(self) -> SeparableLoss | None:
        if type(self.ensemble) is SubsetMean:
            return SeparableLoss(self.batch.values, self._compute_terms)
        if type(self.ensemble) is SubsetGeometricMean and self.batch.metric.terms:
            # A single 0 makes the geometric mean 0, which no quadratic can approximate.
            logs = np.where((self.batch.values > 0).all(1, keepdims=True), self.ensemble.values, 0.0)
            return SeparableLoss(logs, lambda means: self._compute_terms(np.exp(means)))
        return None

    def _compute_terms(self, forecasts: Floats) -> Floats:
        batch = self.batch
        if not batch.metric.terms:
            return batch.compute_loss(forecasts)[..., None]  # log score of the only category that MeanPmfGame retains
        errors = apply_transform(forecasts, batch.options.transform) - batch.observed[:, None]
        return batch.metric.terms(errors, batch.levels, len(batch.levels))

    def _score_in_blocks(self, combine: Callable[[Bools], Floats], subsets: Bools, width: int) -> Floats:
        blocks = self.batch.iter_blocks(subsets.shape[1], width)
        return np.concatenate([self._score_ensembles(combine(subsets[:, block])) for block in blocks], 1)

    def _score_ensembles(self, forecasts: Floats) -> Floats:
        if self.batch.metric.name == "log_score":
            forecasts = forecasts if type(self.ensemble) is SubsetMean else normalize_pmfs(forecasts)
        return self.batch.compute_loss(forecasts)


class MedianGame(CombinerGame):
    """Game of median ensembles, which flips members without sorting again."""

    ensemble: SubsetMedian | SubsetWeightedMedian

    def __init__(self, batch: TaskBatch) -> None:
        super().__init__(batch, SubsetMedian if batch.weights is None else SubsetWeightedMedian)

    def compute_flip_losses(self, subsets: Bools) -> Floats:
        return self._score_in_blocks(self.ensemble.combine_flipped, subsets, self.batch.values[0].size)

    def compute_added_losses(self, member_count: int) -> Floats:
        if isinstance(self.ensemble, SubsetMedian):
            return self._score_ensembles(self.ensemble.combine_added(member_count))
        return self.compute_flip_losses((np.arange(self.batch.n) < member_count)[None, None])[:, 0, member_count:]

    def compute_pair_losses(self) -> Floats:
        return compute_pair_losses_by_flips(self)

    def compute_interactions(self) -> Floats:
        """At each id, the loss without two members depends only on their rank classes: a 4 x 4 table."""
        if not (isinstance(self.ensemble, SubsetMedian) and self.batch.metric.terms):
            return super().compute_interactions()
        classes, medians = self.ensemble.tabulate_pair_removals()
        task_count, n, id_count = classes.shape
        losses = self._compute_terms(medians.reshape(task_count, -1, id_count)).reshape(medians.shape)
        table = losses[:, 1:, 1:] - losses[:, 1:, :1] - losses[:, :1, 1:] + losses[:, :1, :1]
        indicators = (classes[:, :, None] == np.arange(table.shape[1], dtype=np.int8)[:, None]).astype(np.float64)
        effects = np.einsum("tmal,tabl->tmbl", indicators, table).reshape(task_count, n, -1)
        return take_upper_triangle(effects @ indicators.reshape(task_count, n, -1).mT)


def compute_pair_losses_by_flips(game: LossGame) -> Floats:
    """Remove a second member from each leave-one-out subset, for games in which a flip is cheaper than a subset."""
    return take_upper_triangle(game.compute_flip_losses(~np.eye(game.batch.n, dtype=bool)[None]))


def take_upper_triangle(matrices: Floats) -> Floats:
    """Convert `(task, member, member)` to `(task, pair)`."""
    return matrices.reshape(len(matrices), -1).take(np.flatnonzero(np.tri(matrices.shape[1], k=-1).T), 1)


class MeanPmfGame(CombinerGame):
    """Game of mean pmfs. The log score reads only the observed category, so the others are dropped first."""

    def __init__(self, batch: TaskBatch) -> None:
        probability = (batch.values * batch.observed[:, None]).sum(-1, keepdims=True)
        super().__init__(replace(batch, values=probability, observed=np.ones((len(probability), 1))))
