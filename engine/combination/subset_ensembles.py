"""Ensembles of many subsets of the same members: batched equivalents of `combine_forecasts`."""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.array_ops import search_sorted_ranges
from hubscore.engine.combination.averages import AVERAGES, HALF_WEIGHT_BOUNDS, compute_sorted_median
from hubscore.schemas.options import AggFun

# Finite substitute for log 0: any mean that includes it still underflows `exp`, but multiplying by 0 is not NaN.
LOG_ZERO = -1e200


class SubsetEnsemble(ABC):
    """Base class. `values` is `(task, member, id)`; `weights` is positive `(task, member)`, or None for equal weights.

    `subsets` arguments are `(task or 1, subset, member)`, and no subset is empty.
    """

    def __init__(self, values: Floats, levels: Floats, weights: Floats | None = None) -> None:
        self.values, self.levels, self.weights = values, levels, weights

    @abstractmethod
    def combine_subsets(self, subsets: Bools) -> Floats:
        """Return the ensemble of each subset as `(task, subset, id)`."""

    @classmethod
    def estimate_working_size(cls, n: int, id_count: int) -> int:
        """Return roughly how many elements `combine_subsets` allocates per task and subset, for sizing blocks."""
        return n * id_count

    def get_subset_weights(self, subsets: Bools) -> Floats:
        """Return `(task or 1, subset, member)`: each member's weight, or 0 outside the subset."""
        return subsets.astype(np.float64) if self.weights is None else subsets * self.weights[:, None]


def create_generic_ensemble(agg_fun: AggFun) -> type[SubsetEnsemble]:
    """Return a class that combines each subset separately, for an `agg_fun` without a specialised one."""

    class GenericSubsetEnsemble(SubsetEnsemble):
        def combine_subsets(self, subsets: Bools) -> Floats:
            members = np.where(subsets[..., None], self.values[:, None], np.nan)
            return AVERAGES[agg_fun](members, None if self.weights is None else self.weights[:, None])

    return GenericSubsetEnsemble


class SubsetMean(SubsetEnsemble):
    """Arithmetic means of all subsets as one matrix product."""

    def __init__(self, values: Floats, levels: Floats, weights: Floats | None = None) -> None:
        super().__init__(values, levels, weights)
        # A final row of ones sums the weights in the same product.
        self._rows = np.concatenate([values.swapaxes(1, 2), np.ones_like(values[:, None, :, 0])], 1)
        if weights is not None:
            self._rows *= weights[:, None]

    def combine_subsets(self, subsets: Bools) -> Floats:
        # Stored id-major, so that later inner loops run along the long subset axis.
        totals = self._rows @ subsets.astype(np.float64).swapaxes(1, 2)
        means: Floats = totals[:, :-1] / totals[:, -1:]
        return means.swapaxes(1, 2)

    @classmethod
    def estimate_working_size(cls, n: int, id_count: int) -> int:
        return (n + id_count) // 2


class SubsetGeometricMean(SubsetMean):
    def __init__(self, values: Floats, levels: Floats, weights: Floats | None = None) -> None:
        super().__init__(np.log(values, out=np.full(values.shape, LOG_ZERO), where=values > 0), levels, weights)

    def combine_subsets(self, subsets: Bools) -> Floats:
        return np.exp(super().combine_subsets(subsets))


class SubsetWeightedMedian(SubsetEnsemble):
    """Weighted medians. The members are sorted once, since their order is the same in every subset."""

    def __init__(self, values: Floats, levels: Floats, weights: Floats | None = None) -> None:
        assert weights is not None
        super().__init__(values, levels, weights)
        self._order = np.argsort(values, 1)
        self._sorted_values = np.take_along_axis(values, self._order, 1)

    def combine_subsets(self, subsets: Bools) -> Floats:
        weights = self.get_subset_weights(subsets)[np.arange(len(self.values))[:, None, None], :, self._order]
        return compute_sorted_median(self._sorted_values[:, None], np.moveaxis(weights, -1, 1))

    def combine_flipped(self, subsets: Bools) -> Floats:
        """Like `SubsetMedian.combine_flipped`. Weights are subtracted, so they must not span many orders of magnitude.

        A flip shifts the cumulative weights from its rank upwards, and leaves those below unchanged.
        """
        assert self.weights is not None
        task, n = np.arange(len(self.values))[:, None, None], subsets.shape[-1]
        order = self._order.swapaxes(1, 2)
        # From here on arrays are (task, subset, id, rank).
        inside = np.moveaxis(np.broadcast_to(subsets, (len(task), *subsets.shape[1:]))[task, :, order], -1, 1).copy()
        ordered, weight = self._sorted_values.swapaxes(1, 2)[:, None], self.weights[task, order][:, None]
        cumulative, rank = (inside * weight).cumsum(-1), np.arange(n)
        change = weight * ~inside - weight * (inside & (inside.sum(-1, keepdims=True) > 1))
        total = cumulative[..., -1:] + change
        start = np.arange(0, inside.size, n).reshape(*inside.shape[:-1], 1)

        def count_below(threshold: Floats) -> Ints:
            count: Ints = search_sorted_ranges(cumulative.ravel(), threshold, start, n) - start
            return count

        def find_value(threshold: Floats) -> Floats:
            """Return the least value of the flipped subset whose cumulative weight reaches `threshold`."""
            index = np.minimum(count_below(threshold), rank) + np.maximum(count_below(threshold - change) - rank, 0)
            return np.take_along_axis(ordered, index, -1)

        low, high = (find_value(fraction * total) for fraction in HALF_WEIGHT_BOUNDS)
        medians = (low + high) / 2
        return np.take_along_axis(medians, np.argsort(order)[:, None], -1).swapaxes(2, 3)


class SubsetMedian(SubsetEnsemble):
    """Equal-weight medians."""

    def combine_subsets(self, subsets: Bools) -> Floats:
        ordered, size = self._sort_subsets(subsets), subsets.sum(-1)
        return (_take_rank(ordered, (size - 1) // 2) + _take_rank(ordered, size // 2))[:, :, 0] / 2

    def combine_flipped(self, subsets: Bools) -> Floats:
        """Return `(task, subset, member, id)`: the ensemble with each member added or removed. A sole member stays.

        A flip moves each middle value by at most one rank, so one sort suffices.
        """
        ordered, size = self._sort_subsets(subsets), subsets.sum(-1)
        values = self.values[:, None]

        def take_half_removed(rank: Ints) -> Floats:
            current = _take_rank(ordered, rank)
            return np.where(values > current, current / 2, _take_rank(ordered, np.minimum(rank + 1, size - 1)) / 2)

        def take_inserted(rank: Ints) -> Floats:
            floor = np.where((rank > 0)[..., None, None], _take_rank(ordered, rank - 1), -np.inf)
            ceiling = _take_rank(ordered, np.minimum(rank, subsets.shape[-1] - 1))
            return np.minimum(np.maximum(values, floor), ceiling)

        medians = take_half_removed(np.maximum(size - 2, 0) // 2)
        medians += take_half_removed((size - 1) // 2)
        if subsets.all():
            return medians
        return np.where(subsets[..., None], medians, (take_inserted(size // 2) + take_inserted((size + 1) // 2)) / 2)

    def combine_added(self, member_count: int) -> Floats:
        """Return `(task, later model, id)`: the median of the first `member_count` models, 2 or more, and one other."""
        ordered = np.sort(self.values[:, :member_count].swapaxes(1, 2))[:, None]
        added = self.values[:, member_count:]
        ranks = member_count // 2, (member_count + 1) // 2
        low, high = (np.minimum(np.maximum(added, ordered[..., rank - 1]), ordered[..., rank]) for rank in ranks)
        medians: Floats = (low + high) / 2
        return medians

    def tabulate_pair_removals(self) -> tuple[NDArray[np.int8], Floats]:
        """Return each member's rank class `(task, member, id)`, and the medians `(task, class + 1, class + 1, id)`.

        Without two of three or more members, the median uses only the 3 or 4 middle values. A member's class is the
        first of them that is not below its value, else the last. Index 0 of the medians stands for removing nobody.
        """
        n = self.values.shape[1]
        start, class_count = (n - 3) // 2, 4 - n % 2
        middle = np.sort(self.values.swapaxes(1, 2))[..., start : start + class_count].swapaxes(1, 2).copy()
        classes = np.zeros(self.values.shape, np.int8)
        for rank in range(class_count - 1):
            classes += self.values > middle[:, rank, None]
        ranks = _get_middle_ranks(class_count)
        return classes, (middle[:, ranks[0]] + middle[:, ranks[1]]) / 2

    def _sort_subsets(self, subsets: Bools) -> Floats:
        """Return `(task, subset, id, rank)`: each subset's values in ascending order, padded with infinity."""
        absent = np.where(subsets, 0.0, np.inf)[:, :, None]
        ordered: Floats = np.add(self.values.swapaxes(1, 2)[:, None], absent, order="C")
        ordered.sort()
        return ordered


@cache
def _get_middle_ranks(count: int) -> Ints:
    """Return `(2, count + 1, count + 1)`: the two middle ranks of `count` values without those of two classes."""
    ranks = np.empty((2, count + 1, count + 1), np.int64)
    for pair in np.ndindex(count + 1, count + 1):
        remaining = list(range(count))
        for removed in filter(None, pair):  # two members of one class have adjacent ranks
            remaining.remove(next((rank for rank in remaining if rank >= removed - 1), remaining[-1]))
        ranks[:, pair[0], pair[1]] = remaining[(len(remaining) - 1) // 2], remaining[len(remaining) // 2]
    return ranks


def _take_rank(ordered: Floats, rank: Ints) -> Floats:
    """Return `(task, subset, 1, id)`: the value at one rank per subset."""
    return ordered[np.arange(len(ordered))[:, None], np.arange(ordered.shape[1]), :, rank][:, :, None]
