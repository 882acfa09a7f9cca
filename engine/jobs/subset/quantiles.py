"""Weighted quantiles of a cell's draws, for many ensemble sizes at once.

A cell is sorted once and partitioned into runs of draws. A table of the cumulative weight before each run, for every
size, locates the run that contains a quantile, and only that run is scanned. Weights are only added, never subtracted
from a total, so a cell whose members all have weight 1e-15 loses no precision.
"""

from dataclasses import dataclass
from functools import cached_property
from math import isqrt

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class DrawWeights:
    """The weight of one draw of each member, for each ensemble size."""

    sizes: Ints  # (size,) ascending
    table: Floats  # (size, member), members by rank; positive for the top N and 0 for the rest

    @cached_property
    def padded(self) -> Floats:
        """`table` with a last column of zeros, for the dummy member that missing draws are assigned to."""
        return np.pad(self.table, ((0, 0), (0, 1)))

    @cached_property
    def is_nested(self) -> bool:
        """Whether each member has the same weight in every ensemble that contains it."""
        return bool(((self.table == self.table[-1]) | (self.table == 0)).all())


def compute_weighted_means(values: Floats, weights: DrawWeights) -> Floats:
    """Return `sum w x / sum w` as `(cell, size)`, from `(cell, member, draw)` values. NaN is a missing draw."""
    present = ~np.isnan(values)
    totals = np.einsum("cmd->cm", np.where(present, values, 0.0))
    with np.errstate(invalid="ignore"):
        means: Floats = (totals @ weights.table.T) / (present.sum(-1, dtype=np.float64) @ weights.table.T)
    return means


def compute_weighted_quantiles(values: Floats, member: Ints, weights: DrawWeights, levels: Floats) -> Floats:
    """Return `(cell, size, level)` quantiles from `(cell, draw)` values, sorted with NaN last, and their members.

    Draw k is at level `(cumsum(w)[k] - w[k] / 2) / sum(w)`. Quantiles are linear between those points, constant
    outside them, and NaN where the top N have no draw.
    """
    n_sizes, n_members = weights.table.shape
    run_length = _choose_run_length(values.shape[1], weights, len(levels))
    member = np.where(np.isnan(values), n_members, member)
    member = np.pad(member, ((0, 0), (0, -values.shape[1] % run_length)), constant_values=n_members)
    n_cells, width = member.shape

    # A query is one (size, cell, level). In this order, adjacent queries read the same row of weights.
    size, cell, _ = np.indices((n_sizes, n_cells, len(levels))).reshape(3, -1)
    column, row, first = cell * n_sizes + size, size * (n_members + 1), cell * width

    cumulative = _accumulate_run_weights(member, run_length, weights)
    total = cumulative[-1].reshape(n_cells, n_sizes).T[:, :, None]
    # Strictly positive, so that the draw that reaches it has a non-zero weight.
    threshold = np.maximum(total * levels, np.finfo(np.float64).tiny).ravel()
    run_index, weight_before = _find_run(cumulative, column, threshold)
    draw, partial_weight = _scan_run(
        member.ravel(), first + run_index * run_length, run_length, weights.padded, row, threshold - weight_before
    )

    # The quantile lies between that draw and its nearest neighbour in the ensemble, on one side.
    flat = member.ravel()
    draw_weight = weights.padded.take(row + flat.take(draw))
    past_middle = partial_weight - draw_weight / 2
    neighbour = _find_neighbour(flat, draw, past_middle > 0, weights.sizes.take(size))
    neighbour = np.where((neighbour < first) | (neighbour >= first + width), draw, neighbour)
    span = (draw_weight + weights.padded.take(row + flat.take(neighbour))) / 2

    shift = cell * (width - values.shape[1])
    near, far = (values.take(index - shift, mode="clip") for index in (draw, neighbour))
    with np.errstate(divide="ignore", invalid="ignore"):
        interpolated = near + (far - near) * (np.abs(past_middle) / span)
    result: Floats = np.where(total > 0, interpolated.reshape(n_sizes, n_cells, -1), np.nan).transpose(1, 0, 2)
    if (levels == 1).any():
        # The smallest weights are lost to rounding at the end of a cumulative sum, so take the maximum directly.
        for i, n in enumerate(weights.sizes):
            top_values = np.where(member[:, : values.shape[1]] < n, values, np.nan)
            result[:, i, levels == 1] = np.fmax.reduce(top_values, axis=1, keepdims=True)
    return result


def _choose_run_length(n_draws: int, weights: DrawWeights, n_levels: int) -> int:
    """Balance the cost of filling the table, which favours long runs, against scanning, which favours short ones."""
    table_cost = 1 if weights.is_nested else 2 + weights.table.shape[1] // 64
    return min(n_draws, max(1, isqrt(n_draws * table_cost // (2 * n_levels))))


def _accumulate_run_weights(member: Ints, run_length: int, weights: DrawWeights) -> Floats:
    """Return `(run + 1, cell * size)` cumulative weights before each run. The last row is the cell's total."""
    n_cells, width = member.shape
    n_sizes, n_members = weights.table.shape
    n_slots = (width // run_length + 1) * n_cells
    slot = (np.arange(width) // run_length + 1) * n_cells + np.arange(n_cells)[:, None]
    table: Floats
    if weights.is_nested:
        # A draw contributes to every size from the first that includes its member.
        first_size = np.searchsorted(weights.sizes, np.arange(n_members + 1), "right").clip(max=n_sizes - 1)
        index = slot * n_sizes + first_size.take(member)
        added = np.bincount(index.ravel(), weights.padded[-1].take(member).ravel(), n_slots * n_sizes)
        table = np.asarray(added, np.float64).reshape(n_slots, n_sizes)
        np.cumsum(table, axis=1, out=table)
    else:
        index = slot * (n_members + 1) + member
        counts = np.bincount(index.ravel(), np.ones(index.size), n_slots * (n_members + 1))
        table = counts.reshape(n_slots, -1) @ weights.padded.T
    table = table.reshape(-1, n_cells * n_sizes)
    for i in range(1, len(table)):  # much faster than cumsum along axis 0
        table[i] += table[i - 1]
    return table


def _find_run(cumulative: Floats, column: Ints, threshold: Floats) -> tuple[Ints, Floats]:
    """Bisect for the last run whose preceding weight is below `threshold`, and return it with that weight."""
    remaining, stride = len(cumulative) - 1, cumulative.shape[1]
    index = column.copy()
    while remaining > 1:
        half = remaining // 2
        index += (cumulative[half:].take(index) < threshold) * (half * stride)
        remaining -= half
    return index // stride, cumulative.take(index)


def _scan_run(
    member: Ints, start: Ints, run_length: int, table: Floats, row: Ints, threshold: Floats
) -> tuple[Ints, Floats]:
    """Return the draw at which a run's cumulative weight reaches `threshold`, and the part of its weight needed."""
    sums = np.empty((run_length + 1, len(start)))
    sums[0] = 0
    index = np.empty_like(start)
    for i in range(run_length):
        member[i:].take(start, out=index, mode="clip")
        index += row
        table.take(index, out=sums[i + 1], mode="clip")
        sums[i + 1] += sums[i]
    # The summation order differs from the table's, so the run's total can be lower by a rounding error.
    threshold = np.minimum(threshold, sums[-1])
    offset = (sums[1:] < threshold).sum(0, dtype=np.min_scalar_type(run_length)).astype(np.intp)
    return start + offset, threshold - sums.take(offset * len(start) + np.arange(len(start)))


def _find_neighbour(member: Ints, draw: Ints, upwards: Bools, size: Ints) -> Ints:
    """Return the nearest draw in the direction `upwards` whose member is in the top `size`; out of range if none."""
    # A downward search is an upward search in the reversed array. -1 is a sentinel at each end.
    mirrored = np.concatenate([member, [-1], member[::-1], [-1]], dtype=np.int32, casting="unsafe")
    last = 2 * len(member)
    index = _find_first_below(mirrored, np.where(upwards, draw, last - draw) + 1, size)
    return np.where(upwards, index, last - index)


def _find_first_below(ranks: Ints, start: Ints, limit: Ints) -> Ints:
    """Return the first index from `start` whose rank is below `limit`. The last rank must be below every limit."""
    missed = np.flatnonzero(ranks.take(start) >= limit)
    if len(missed):
        # Recurse on pairwise minima, so that the cost is logarithmic in the gap length.
        pairs = ranks[::2].copy()
        np.minimum(pairs[: len(ranks) // 2], ranks[1::2], out=pairs[: len(ranks) // 2])
        limit = limit.take(missed)
        left = 2 * _find_first_below(pairs, (start.take(missed) + 1) >> 1, limit)
        start[missed] = left + (ranks.take(left) >= limit)
    return start


_MAGNITUDE_MASK = np.iinfo(np.int64).max


def sort_with_labels(values: Floats, labels: Ints) -> tuple[Floats, Ints]:
    """Sort `(cell, draw)` values, NaN last, together with their non-negative labels, which break ties.

    A plain sort is several times faster than a stable argsort, so each label is packed into its value's lowest bits.
    """
    width = int(labels.max()).bit_length()
    values = values + 0.0  # -0.0 must tie with 0.0
    keys = _compute_sort_keys(values, width)
    keys[np.isnan(values)] = _MAGNITUDE_MASK >> width
    keys <<= width
    keys |= labels
    keys.sort()
    sorted_values, sorted_labels = np.sort(values), keys & ((1 << width) - 1)

    # Values that differ only in the dropped bits may have been ordered by label instead.
    keys >>= width
    ambiguous = ((keys[:, 1:] == keys[:, :-1]) & (sorted_values[:, 1:] > sorted_values[:, :-1])).any(1)
    for cell in np.flatnonzero(ambiguous):
        sorted_labels[cell] = labels[cell, np.lexsort((labels[cell], values[cell]))]
    return sorted_values, sorted_labels


def _compute_sort_keys(values: Floats, dropped_bits: int) -> Ints:
    """Return integers with the same order as the floats, without the lowest `dropped_bits` bits."""
    bits = values.view(np.int64)
    keys = bits >> 63
    keys &= _MAGNITUDE_MASK
    keys ^= bits
    keys >>= dropped_bits
    return keys
