"""Candidate models' forecasts as dense arrays, in chunks of a few hundred tasks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.jobs.subset.cells import get_block_cells, get_model_ranks
from hubscore.engine.jobs.subset.objective import EnsemblePredictions, SubsetObjective
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.losses import compute_wis
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, build_dense_values
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import EnsembleMethod, OutputType

VALUES_PER_CHUNK = 1 << 18


@dataclass(frozen=True)
class CandidateChunk:
    """The candidates' forecasts for some tasks of one block. Each task has at least one forecast."""

    output_type: OutputType
    block: ForecastBlock
    task: Ints  # (task,) row of AlignedForecasts.tasks
    observed: Floats  # (task,)
    values: Floats  # (candidate, task, id), best skill first; NaN where a candidate has no forecast

    @property
    def fallback(self) -> Floats:
        return get_fallback_forecasts(self.values)

    def combine_members(self, members: list[int], method: EnsembleMethod) -> Floats:
        """Return the `(task, id)` ensemble of `members`, with the fallback forecast where all of them are missing."""
        forecasts = self.values[members].swapaxes(0, 1)
        combined = combine_forecasts(forecasts, method, self.output_type, levels=self.block.levels)
        return np.where(np.isnan(combined), self.fallback, combined)

    def build_predictions(self, ensembles: Floats, objective: SubsetObjective) -> EnsemblePredictions:
        """Pair `(ensemble, task, id)` values with the observations. The centre is NaN without a median level."""
        ids, loss = self.block.ids, None
        if not ids or "0.5" in ids:
            centre = ensembles[:, :, ids.index("0.5") if ids else 0]
        elif objective.name == "wis":
            centre = np.full(ensembles.shape[:2], np.nan)
        else:
            raise InvalidInputError(f"objective: {objective.name} needs quantile level 0.5, which some tasks lack")
        if objective.name == "wis":
            observed = apply_transform(self.observed[:, None], objective.transform)
            loss = compute_wis(apply_transform(ensembles, objective.transform), observed, self.block.levels).T
        return EnsemblePredictions(self.block.target, self.observed, centre.T.copy(), loss)


class CandidateChunks:
    """The tasks in a mask that any candidate forecast, as chunks that are materialised only while in use."""

    def __init__(self, aligned: AlignedForecasts, candidates: list[str], task_mask: Bools, is_pooled: bool) -> None:
        # A linear pool is slow, so smaller chunks balance the load better and report progress more often.
        max_values = VALUES_PER_CHUNK // (8 if is_pooled else 1) // len(candidates)
        self.n_candidates = len(candidates)
        self.task_mask = task_mask & get_covered_tasks(aligned, candidates)
        self._output_type = aligned.output_type
        self._models = np.array([aligned.models.index(model) for model in candidates])
        blocks = (cells.select_cells(self.task_mask[cells.task]) for cells in map(get_block_cells, aligned.blocks))
        self._cell_chunks = [chunk for cells in blocks for chunk in cells.split_chunks(max_values // cells.width)]

    @property
    def task(self) -> Ints:
        """The rows of `AlignedForecasts.tasks`, in chunk order."""
        return np.concatenate([chunk.task for chunk in self._cell_chunks])

    def map_chunks[T](self, function: Callable[[CandidateChunk], T], runner: Runner, progress_end: float) -> list[T]:
        return runner.map(lambda index: function(self[index]), range(len(self)), progress_end)

    def count_chunks_within(self, max_values: int) -> int:
        """Return the number of leading chunks whose total size is at most `max_values`."""
        sizes = [self.n_candidates * len(cells) * cells.width for cells in self._cell_chunks]
        return int((np.cumsum(sizes) <= max_values).sum())

    def __len__(self) -> int:
        return len(self._cell_chunks)

    def __getitem__(self, index: int) -> CandidateChunk:
        cells = self._cell_chunks[index]
        values = build_dense_values([cells.block], cells.task, self._models, model_major=True).swapaxes(0, 1)
        return CandidateChunk(self._output_type, cells.block, cells.task, cells.observed, values)


def get_fallback_forecasts(ranked: Floats) -> Floats:
    """Return `(task, id)` values from the first candidate in `(candidate, task, id)` that forecast each task."""
    first_candidate = np.isnan(ranked[:, :, 0]).argmin(0)
    forecasts: Floats = ranked[first_candidate, np.arange(ranked.shape[1])]
    return forecasts


def get_covered_tasks(aligned: AlignedForecasts, candidates: list[str]) -> Bools:
    """Return the `(task,)` mask of tasks that any candidate forecast."""
    is_candidate = get_model_ranks(aligned.models, candidates) < len(candidates)
    task_mask = np.zeros(len(aligned.tasks), bool)
    for block in aligned.blocks:
        rows = is_candidate[block.model]
        task_mask[block.task[rows]] = True
    return task_mask
