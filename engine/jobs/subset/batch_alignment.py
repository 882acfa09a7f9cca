"""Alignment of a large selection in batches of rounds, with the forecast values spilled to a file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import IO, Literal, cast

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, align_forecasts, describe_empty_result
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.schemas.options import Transform


@dataclass(frozen=True)
class FileBackedRows:
    """A substitute for `ForecastBlock.values` that reads rows from a file. A memory map would count as memory use."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Floats:
        (first, end, _), width = rows.indices(self.shape[0]), self.shape[1]
        data = os.pread(self.file.fileno(), 8 * width * (end - first), self.offset + 8 * width * first)
        return np.frombuffer(data).reshape(-1, width)

    def take(self, rows: Ints, axis: Literal[0]) -> Floats:
        first = int(rows.min())
        return np.take(self[first : int(rows.max()) + 1], rows - first, axis)


def align_batches(
    batches: Iterable[ForecastSelection], transform: Transform | None, file: IO[bytes], runner: Runner
) -> tuple[AlignedForecasts, Inventory, list[slice]]:
    """Return the alignment and inventory of all `batches` combined, and each batch's slice of the tasks."""
    parts: list[AlignedForecasts] = []
    exclusions, entries = [], []
    for batch in batches:
        entries.append(batch.inventory.entries)
        hub = batch.hub
        with runner.time_stage("align"):
            try:
                part = align_forecasts(batch, transform=transform, keep_unobserved=True)
            except NothingToScoreError as error:
                exclusions.append(cast(pl.DataFrame, error.exclusions))
            else:
                exclusions.append(part.exclusions)
                parts.append(replace(part, blocks=[_spill_block(block, file) for block in part.blocks]))
                del part
        del batch  # free it before the next batch is read
    all_exclusions = pl.concat(exclusions)
    if not parts:
        counts = dict(all_exclusions["reason"].value_counts().iter_rows())
        raise NothingToScoreError(describe_empty_result(hub, counts, all_exclusions.row(0, named=True)))

    models = sorted({model for part in parts for model in part.models})
    ends = np.cumsum([len(part.tasks) for part in parts]).tolist()
    task_slices = [slice(end - len(part.tasks), end) for part, end in zip(parts, ends, strict=True)]
    blocks = []
    for part, tasks in zip(parts, task_slices, strict=True):
        model_index = np.searchsorted(models, part.models).astype(np.int32)
        for block in part.blocks:
            blocks.append(replace(block, task=block.task + tasks.start, model=model_index[block.model]))
    aligned = replace(
        parts[0],
        tasks=pl.concat([part.tasks for part in parts], rechunk=True),
        models=models,
        blocks=sorted(blocks, key=lambda block: (block.target is None, block.target or "")),
        exclusions=all_exclusions,
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )
    return aligned, replace(hub.inventory, entries=pl.concat(entries)), task_slices


def _spill_block(block: ForecastBlock, file: IO[bytes]) -> ForecastBlock:
    values = cast(Floats, FileBackedRows(file, file.tell(), block.values.shape))
    file.write(np.ascontiguousarray(block.values).data)
    file.flush()
    return replace(block, values=values, task=block.task.astype(np.int32), draw_set=np.empty(0, np.int32))
