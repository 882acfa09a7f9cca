"""Incremental equivalent of `combine_forecasts` for an equal-weight ensemble to which members are added.

Values are `(task, id)`, and NaN where a member is absent. A pmf is not normalised.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.schemas.options import EnsembleMethod

# log(0) is intended, and a sum that overflows results in a null score.
_ignore_float_errors = np.errstate(divide="ignore", over="ignore")


class IncrementalEnsemble(ABC):
    """Base class. `values` is the ensemble of the members added so far."""

    def __init__(self, fallback: Floats) -> None:
        """`fallback` provides the values of tasks that no member has forecast."""
        self.values = fallback
        self.count: Ints = np.zeros((len(fallback), 1), np.int64)

    @_ignore_float_errors
    def evaluate_candidates(self, candidates: Floats) -> Floats:
        """Return the ensemble that would result from adding each of `candidates` `(candidate, task, id)`."""
        combined = self._combine_candidates(candidates)
        candidate, task = np.nonzero(np.isnan(candidates[:, :, 0]))
        combined[candidate, task] = self.values[task]
        return combined

    @_ignore_float_errors
    def add_members(self, members: Floats) -> None:
        """Add `members` `(member, task, id)`. The result is bit-identical however the additions are batched."""
        added_count = (~np.isnan(members[:, :, :1])).sum(0)
        self.count += added_count
        self.values = np.where(added_count > 0, self._accumulate(members), self.values)

    @abstractmethod
    def _combine_candidates(self, candidates: Floats) -> Floats:
        """Return a new array, which must be valid only where the candidate is present."""

    @abstractmethod
    def _accumulate(self, members: Floats) -> Floats:
        """Store `members`, already included in `count`. Return the ensemble, valid where any of them is present."""


class _IncrementalMean(IncrementalEnsemble):
    def __init__(self, fallback: Floats) -> None:
        super().__init__(fallback)
        self._total: Floats = np.zeros_like(fallback)

    def _combine_candidates(self, candidates: Floats) -> Floats:
        combined = candidates + self._total
        combined /= self.count + 1.0
        return combined

    def _accumulate(self, members: Floats) -> Floats:
        for member in members:
            self._total += np.where(np.isnan(member), 0.0, member)
        divisor: Floats = np.maximum(self.count, 1.0)
        return self._total / divisor


class _IncrementalGeometricMean(_IncrementalMean):
    def _combine_candidates(self, candidates: Floats) -> Floats:
        return np.exp(super()._combine_candidates(np.log(candidates)))

    def _accumulate(self, members: Floats) -> Floats:
        return np.exp(super()._accumulate(np.log(members)))


class _IncrementalMedian(IncrementalEnsemble):
    """Inserting x into sorted values s puts `clip(x, s[k - 1], s[k])` at index k."""

    def __init__(self, fallback: Floats) -> None:
        super().__init__(fallback)
        # (rank, task, id), with sentinels -inf and inf; absent members are inf too.
        self._sorted = np.stack([np.full_like(fallback, -np.inf), np.full_like(fallback, np.inf)])

    def _combine_candidates(self, candidates: Floats) -> Floats:
        task, count = np.arange(len(self.count)), self.count[:, 0]
        bounds = ((self._sorted[rank, task], self._sorted[rank + 1, task]) for rank in (count // 2, (count + 1) // 2))
        low, high = (np.minimum(np.maximum(candidates, floor), ceiling) for floor, ceiling in bounds)
        low += high
        low /= 2
        return low

    def _accumulate(self, members: Floats) -> Floats:
        old = self._sorted
        self._sorted = new = np.empty((len(old) + len(members), *members.shape[1:]))
        new[0], new[-1] = -np.inf, np.inf
        inner = new[1:-1]
        # fmin ignores NaN, so an absent member changes nothing.
        if len(members) == 1:
            np.fmin(members[0], old[1:], out=inner)
            np.maximum(inner, old[:-1], out=inner)
        else:
            np.concatenate([old[1:-1], np.fmin(members, np.inf)], out=inner).sort(0)
        task, count = np.arange(len(self.count)), np.maximum(self.count[:, 0], 1)
        return (new[(count + 1) // 2, task] + new[count // 2 + 1, task]) / 2


class _RecomputedEnsemble(IncrementalEnsemble):
    """Recombines all members on each call, for a method without an incremental algorithm."""

    def __init__(self, fallback: Floats, method: EnsembleMethod, levels: Floats) -> None:
        super().__init__(fallback)
        self._method, self._levels = method, levels
        self._members: list[Floats] = []

    def _accumulate(self, members: Floats) -> Floats:
        self._members += list(members)
        changed, ensemble = (~np.isnan(members[:, :, 0])).sum(0) > 0, np.ones_like(self.values)
        ensemble[changed] = self._combine_members(self._members, changed)
        return ensemble

    def _combine_candidates(self, candidates: Floats) -> Floats:
        combined = np.ones_like(candidates)
        for ensemble, candidate in zip(combined, candidates, strict=True):
            present = ~np.isnan(candidate[:, 0])
            ensemble[present] = self._combine_members([*self._members, candidate], present)
        return combined

    def _combine_members(self, members: list[Floats], tasks: Bools) -> Floats:
        values = np.stack([member[tasks] for member in members], -2)
        return combine_forecasts(values, self._method, "quantile", levels=self._levels)


INCREMENTAL_ENSEMBLES: dict[EnsembleMethod, Callable[[Floats], IncrementalEnsemble]] = {
    "mean": _IncrementalMean,
    "median": _IncrementalMedian,
    "geometric_mean": _IncrementalGeometricMean,
}


def create_incremental_ensemble(method: EnsembleMethod, fallback: Floats, levels: Floats) -> IncrementalEnsemble:
    """Return an ensemble without members. `levels` is empty unless the forecasts are quantiles."""
    if method == "linear_pool" and not len(levels):
        method = "mean"
    if method in INCREMENTAL_ENSEMBLES:
        return INCREMENTAL_ENSEMBLES[method](fallback)
    return _RecomputedEnsemble(fallback, method, levels)


def combine_prefixes(members: Floats, sizes: Ints, method: EnsembleMethod, fallback: Floats, levels: Floats) -> Floats:
    """Return `(size, task, id)`: the ensemble of the first N `members` `(member, task, id)` for ascending `sizes` N."""
    ensemble, combined = create_incremental_ensemble(method, fallback, levels), np.empty((len(sizes), *fallback.shape))
    for i, (start, size) in enumerate(pairwise([0, *sizes])):
        ensemble.add_members(members[start:size])
        combined[i] = ensemble.values
    return combined
