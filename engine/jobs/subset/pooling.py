"""Weighted pooling of the top members' draws in each cell, and the draw order that breaks ties between values."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import factorize_column, find_run_starts
from hubscore.engine.jobs.subset.cells import CellChunk, get_block_cells, get_model_ranks
from hubscore.engine.jobs.subset.quantiles import (
    DrawWeights,
    compute_weighted_means,
    compute_weighted_quantiles,
    sort_with_labels,
)
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import AlignedForecasts

# Chunk sizes: large enough to amortise numpy's overhead, small enough to stay in cache.
DRAWS_PER_CHUNK = 1 << 18
QUANTILES_PER_CHUNK = 1 << 15
IDS_PER_CHUNK = 1 << 19


@dataclass(frozen=True)
class DrawOrder:
    """The position of each draw among its member's draw ids, which orders draws of equal value."""

    max_draws: Ints  # (model,) maximum over cells
    n_sets: int
    pairs: Ints  # (pair,) distinct values of `model * n_sets + draw_set`, ascending
    starts: Ints  # (pair,) offset in `flat_positions`
    flat_positions: Ints  # the positions of all pairs, concatenated

    def get_positions(self, model: Ints, draw_set: Ints, width: int) -> Ints:
        """Return zero-based positions as `(forecast, width)`. Columns past a forecast's last draw are undefined."""
        start = self.starts[np.searchsorted(self.pairs, model.astype(np.int64) * self.n_sets + draw_set)]
        positions: Ints = self.flat_positions.take(start[:, None] + np.arange(width), mode="clip")
        return positions.astype(np.int64)


def compute_draw_order(aligned: AlignedForecasts, runner: Runner) -> DrawOrder:
    n_sets = len(aligned.draw_sets)
    keys = [block.model.astype(np.int64) * n_sets + block.draw_set for block in aligned.blocks]
    pairs = _sort_unique(np.concatenate(keys))
    model, draw_set = np.divmod(pairs, n_sets)
    counts = aligned.draw_sets.list.len().to_numpy().astype(np.int64)[draw_set]
    starts = np.cumsum(counts) - counts

    first_pair = find_run_starts(model)
    max_draws = np.maximum.reduceat(counts, first_pair)

    def rank_chunk(chunk: Ints) -> Ints:
        ids, pair = aligned.draw_sets.gather(draw_set[chunk]).explode(), np.repeat(chunk, counts[chunk])
        first_model = model[chunk[0]]
        owner = model[pair] - first_model
        n_ids, positions = _rank_draw_ids(ids, owner)
        # A member with different draw ids in each cell is ranked as if it reused the same ids.
        per_cell = (2 * max_draws[first_model : first_model + len(n_ids)] <= n_ids)[owner]
        return np.where(per_cell, _rank_draw_ids(ids, pair - chunk[0])[1], positions) if per_cell.any() else positions

    # With gaps, there can be as many ids as draws, so rank them in chunks of whole models.
    chunk_starts = find_run_starts(starts[first_pair] // IDS_PER_CHUNK)
    chunk_positions = runner.map(rank_chunk, np.split(np.arange(len(pairs)), first_pair[chunk_starts[1:]]), until=0)
    return DrawOrder(max_draws, n_sets, pairs, starts, np.concatenate(chunk_positions))


def _rank_draw_ids(ids: pl.Series, owner: Ints) -> tuple[Ints, Ints]:
    """Return each owner's number of distinct ids, and each id's rank among them.

    Ids sort numerically if all of the owner's are integers, and otherwise by length first, so s9 precedes s10.
    """
    id_index, names = factorize_column(ids)
    numbers = names.cast(pl.Int128, strict=False)
    by_number, by_length = (
        keys.rank("ordinal").to_numpy().astype(np.int64) - 1 for keys in (numbers.fill_null(0), names.str.len_chars())
    )
    has_text_ids = np.bincount(owner, numbers.is_null().to_numpy()[id_index]) > 0
    code = owner * len(names) + np.where(has_text_ids[owner], by_length[id_index], by_number[id_index])
    distinct = _sort_unique(code)
    n_ids = np.bincount(distinct // len(names))
    return n_ids, (np.searchsorted(distinct, code) - (np.cumsum(n_ids) - n_ids)[owner]).astype(np.int32)


def _sort_unique(numbers: Ints) -> Ints:
    return pl.Series(numbers).unique().sort().to_numpy()


class DrawPool:
    """The draws of ranked members, pooled for any ensemble size."""

    def __init__(self, aligned: AlignedForecasts, ranked: list[str], runner: Runner) -> None:
        self.aligned = aligned
        self.cells = [get_block_cells(block) for block in aligned.blocks]
        self._rank, self._order = get_model_ranks(aligned.models, ranked), compute_draw_order(aligned, runner)
        max_draws = np.ones(len(ranked) + 1)
        max_draws[self._rank] = self._order.max_draws
        # Exactly 1 if all members have the same draw count, so that equal weights sum without rounding error.
        self._draw_scale = self._order.max_draws.max() / max_draws

    def compute_draw_weights(self, sizes: Ints, weights: Floats) -> DrawWeights:
        """Divide `(size, member)` weights by each member's maximum draw count in any cell, up to a common factor."""
        return DrawWeights(sizes, weights * self._draw_scale[: weights.shape[1]])

    def partition_cells(self, cells: list[CellChunk], weights: DrawWeights, n_levels: int) -> list[CellChunk]:
        n_sizes, n_members = weights.table.shape
        max_cells, max_draws = QUANTILES_PER_CHUNK // (n_sizes * n_levels), DRAWS_PER_CHUNK // n_members
        return [chunk for part in cells for chunk in part.split_chunks(min(max_cells, max_draws // part.width))]

    def summarise_cells(
        self, cells: CellChunk, weights: DrawWeights, levels: Floats, with_mean: bool
    ) -> tuple[Floats | None, Floats]:
        """Return `(cell, size)` means and `(cell, size, level)` quantiles, NaN where the top N have no draw."""
        block, (n_sizes, n_members) = cells.block, weights.table.shape
        cell = np.repeat(np.arange(len(cells)), cells.count)
        row = np.arange(len(cell)) + (cells.start - np.cumsum(cells.count) + cells.count)[cell]
        member = self._rank[block.model[row]]
        in_top_n = member < n_members
        row, cell, member = row[in_top_n], cell[in_top_n], member[in_top_n]
        slot, width = cell * n_members + member, cells.width
        values = np.full((len(cells) * n_members, width), np.nan)
        values[slot] = block.values.take(row, axis=0)
        mean = compute_weighted_means(values.reshape(len(cells), n_members, width), weights) if with_mean else None
        if not len(levels):
            return mean, np.empty((len(cells), n_sizes, 0))

        # Ties are ordered by draw position, then by member rank. One label encodes both.
        bits = n_members.bit_length()
        labels = np.zeros(values.shape, np.int64)
        labels[slot] = self._order.get_positions(block.model[row], block.draw_set[row], width) << bits | member[:, None]
        ordered, owner = sort_with_labels(values.reshape(len(cells), -1), labels.reshape(len(cells), -1))
        max_draws = max(1, int((~np.isnan(ordered)).any(0).sum()))
        owner = owner[:, :max_draws] & ((1 << bits) - 1)
        return mean, compute_weighted_quantiles(np.ascontiguousarray(ordered[:, :max_draws]), owner, weights, levels)
