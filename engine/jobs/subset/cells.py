"""Partitioning of aligned forecasts into chunks of cells that are small enough for a dense array."""

from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import find_run_starts
from hubscore.engine.selection.alignment import ForecastBlock


@dataclass(frozen=True)
class CellChunk:
    """A subset of a block's tasks (cells), with the row range of each task's forecasts."""

    block: ForecastBlock
    start: Ints  # (cell,) first row in the block
    count: Ints  # (cell,) row count

    def __len__(self) -> int:
        return len(self.start)

    @property
    def width(self) -> int:
        return int(self.block.values.shape[1])

    @property
    def task(self) -> Ints:
        return self.block.task[self.start]

    @property
    def observed(self) -> Floats:
        return self.block.observed[:, 0][self.start]

    def select_cells(self, selector: Bools | slice) -> CellChunk:
        return CellChunk(self.block, self.start[selector], self.count[selector])

    def split_chunks(self, max_cells: int) -> list[CellChunk]:
        step = max(1, max_cells)
        return [self.select_cells(slice(i, i + step)) for i in range(0, len(self), step)]


def get_block_cells(block: ForecastBlock) -> CellChunk:
    start = find_run_starts(block.task)
    return CellChunk(block, start, np.diff(start, append=len(block.task)))


def get_model_ranks(models: list[str], ranked: list[str]) -> Ints:
    """Return each model's zero-based index in `ranked`, or `len(ranked)` if it is absent."""
    rank_by_model = {model: i for i, model in enumerate(ranked)}
    return np.array([rank_by_model.get(model, len(ranked)) for model in models], np.int64)
