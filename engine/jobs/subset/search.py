"""Selection of hub models on a set of tasks: the candidates, their order, and the ensemble size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.averages import require_non_negative
from hubscore.engine.combination.combine import parse_method
from hubscore.engine.combination.incremental import IncrementalEnsemble, combine_prefixes, create_incremental_ensemble
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.subset.candidate_forecasts import CandidateChunk, CandidateChunks, get_fallback_forecasts
from hubscore.engine.jobs.subset.cells import get_model_ranks
from hubscore.engine.jobs.subset.objective import EnsemblePredictions, SubsetObjective
from hubscore.engine.jobs.subset.options import DEFAULT_MIN_MODELS
from hubscore.engine.jobs.subset.rounds import Round, TaskTimeline
from hubscore.engine.jobs.subset.size_search import SizeSearchResult, search_sizes, select_optimal_size
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.metrics import MAIN_METRICS
from hubscore.engine.scoring.relative_skill import compute_relative_skill
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.engine.selection.selection import NothingToScoreError
from hubscore.schemas.options import EnsembleMethod, SubsetOptions, Transform

TIE_DIGITS = 12  # scores equal to this many digits are tied, regardless of summation order
_FORECASTS_PER_CHUNK = 1 << 13
# Greedy search caches chunks and their ensembles between steps up to this many values, about one season's.
# Further chunks are rebuilt at each step, which trades time for memory.
MAX_CACHED_VALUES = 2**22


class ModelScores:
    """Each model's individual scores, computed once and reused for coverage and skill on any set of tasks."""

    def __init__(self, aligned: AlignedForecasts, transform: Transform | None, runner: Runner) -> None:
        self.aligned = aligned
        self.observed: Bools = np.zeros(len(aligned.tasks), bool)
        loss = MAIN_METRICS[aligned.output_type].loss

        def score_block(block: ForecastBlock) -> Floats:
            self.observed[block.task] = ~np.isnan(block.observed[:, 0])
            losses = []
            for start in range(0, len(block.task), _FORECASTS_PER_CHUNK):
                rows = slice(start, start + _FORECASTS_PER_CHUNK)
                observed = apply_transform(block.observed[rows], transform)
                losses.append(loss(apply_transform(block.values[rows], transform), observed, block.levels))
            return np.concatenate(losses)

        scores = runner.map(score_block, aligned.blocks, until=0)
        # For each target, the task, model and score of each forecast.
        self._targets: list[tuple[Ints, Ints, Floats]] = []
        for target in sorted({block.target for block in aligned.blocks}, key=str):
            blocks = [(b.task, b.model, s) for b, s in zip(aligned.blocks, scores, strict=True) if b.target == target]
            task, model, target_scores = map(np.concatenate, zip(*blocks, strict=True))
            self._targets.append((task, model, target_scores))

    def compute_coverage(self, task_mask: Bools) -> dict[str, float]:
        """Return each model's maximum, over targets, of the fraction of the tasks in `task_mask` that it forecast."""
        coverage = np.zeros(len(self.aligned.models))
        for task, model, _ in self._targets:
            if (selected := task_mask[task]).any():
                n_tasks = np.count_nonzero(np.bincount(task[selected]))
                coverage = np.maximum(coverage, np.bincount(model[selected], minlength=len(coverage)) / n_tasks)
        return dict(zip(self.aligned.models, coverage.tolist(), strict=True))

    def compute_skill(self, task_mask: Bools, candidates: list[str]) -> dict[str, float]:
        """Return the candidates' relative skill on the tasks in `task_mask`, best first."""
        order, skill = _rank_by_skill(self._iter_score_tables(task_mask, candidates), len(candidates))
        return {candidates[i]: float(skill[i]) for i in order}

    def _iter_score_tables(self, task_mask: Bools, candidates: list[str]) -> Iterator[Floats]:
        column = get_model_ranks(self.aligned.models, candidates)
        for task, model, score in self._targets:
            if (selected := task_mask[task] & (column[model] < len(candidates))).any():
                tasks, models = task[selected], model[selected]
                row = np.cumsum(np.bincount(tasks) > 0) - 1
                table = np.full((row[-1] + 1, len(candidates)), np.nan)
                table[row[tasks], column[models]] = score[selected]
                yield table


@np.errstate(divide="ignore", invalid="ignore")
def _rank_by_skill(score_tables: Iterable[Floats], n_candidates: int) -> tuple[Ints, Floats]:
    """Return the candidates' indices, best first with ties in input order, and each candidate's relative skill.

    Skill is the geometric mean over the targets' `(task, candidate)` score tables, weighted by task count.
    """
    total, count = np.zeros((2, n_candidates))
    for scores in score_tables:
        log_skill = np.log(compute_relative_skill(scores))
        total += np.where(np.isnan(log_skill), 0, len(scores) * log_skill)
        count += len(scores) * ~np.isnan(log_skill)
    return np.argsort((total / count).round(TIE_DIGITS), kind="stable"), np.exp(total / count)


@dataclass(frozen=True)
class SubsetChoice:
    """The result of one search over hub models."""

    coverage: dict[str, float]  # of every model
    ineligible: dict[str, str]  # by model, the option that excludes it from the candidates
    skill: dict[str, float]  # of the candidates, best first
    order: list[int]  # indices into `skill`, in order of addition to the ensemble
    task_mask: Bools  # the tasks used for selection
    size_search: SizeSearchResult

    @property
    def candidates(self) -> list[str]:
        return list(self.skill)

    @property
    def selected(self) -> list[int]:
        return self.order[: self.size_search.optimal_n]


class SubsetSearch:
    """Selects hub models on any subset of a job's tasks."""

    def __init__(self, aligned: AlignedForecasts, inventory: Inventory, options: SubsetOptions, runner: Runner) -> None:
        self.aligned, self.inventory, self.options, self.runner = aligned, inventory, options, runner
        self.method = parse_method(options.ensemble_fun, options.agg_fun)
        self.objective, self.timeline = SubsetObjective.from_options(options), TaskTimeline(aligned.tasks, inventory)
        self.model_scores = ModelScores(aligned, options.transform, runner)

    def build_chunks(self, candidates: list[str], task_mask: Bools) -> CandidateChunks:
        """Return the candidates' forecasts for `task_mask`, after checking that the method can combine them."""
        chunks = CandidateChunks(self.aligned, candidates, task_mask, is_pooled=self.method == "linear_pool")
        if self.method == "geometric_mean":
            chunks.map_chunks(lambda chunk: require_non_negative(chunk.values), self.runner, 0)
        return chunks

    def select_members(self, task_mask: Bools, available_in: Round | None, progress_end: float) -> SubsetChoice:
        """Select on the observed tasks in `task_mask`, among the models that submitted `available_in` if it is set."""
        coverage = self.model_scores.compute_coverage(task_mask)
        ineligible = self._find_ineligible(coverage, available_in)
        skill = self.model_scores.compute_skill(task_mask, [model for model in coverage if model not in ineligible])
        chunks, order = self.build_chunks(list(skill), task_mask), list(range(len(skill)))
        if self.options.search == "greedy":
            order = self._order_greedily(chunks, progress_end)
        evaluate = partial(self.evaluate_sizes, chunks, order, progress_end=progress_end)
        size_search = search_sizes(lambda sizes, _: evaluate(sizes), len(order), self.options, batch_size=len(order))
        return SubsetChoice(coverage, ineligible, skill, order, chunks.task_mask, size_search)

    def evaluate_sizes(
        self, chunks: CandidateChunks, order: list[int], sizes: Ints, progress_end: float
    ) -> tuple[pl.DataFrame, list[str]]:
        """Return one row for each of the ascending `sizes`, and warnings about terms omitted from the score."""

        def predict_chunk(chunk: CandidateChunk) -> tuple[EnsemblePredictions, Ints]:
            ensembles = combine_prefixes(chunk.values[order], sizes, self.method, chunk.fallback, chunk.block.levels)
            return chunk.build_predictions(ensembles, self.objective), np.isnan(chunk.values[order, :, 0]).argmin(0)

        predictions, first_present = zip(*chunks.map_chunks(predict_chunk, self.runner, progress_end), strict=True)
        covered_counts = np.bincount(np.concatenate(first_present), minlength=len(order)).cumsum()
        table, omissions = self.objective.evaluate_sizes(sizes, sizes.astype(np.float64), predictions)
        return table.with_columns(n_stand_ins=pl.Series(covered_counts[-1] - covered_counts[sizes - 1])), omissions

    def _order_greedily(self, chunks: CandidateChunks, progress_end: float) -> list[int]:
        """Order candidates by forward selection: each step adds the one that scores best, with ties broken by skill."""
        cache: dict[int, tuple[CandidateChunk, IncrementalEnsemble]] = {}
        order: list[int] = []
        n_cached, remaining = chunks.count_chunks_within(MAX_CACHED_VALUES), list(range(chunks.n_candidates))

        def predict_chunk(index: int) -> EnsemblePredictions:
            if index in cache:
                chunk, ensemble = cache[index]
                ensemble.add_members(chunk.values[order[-1:]])
            else:
                chunk = chunks[index]
                ensemble = create_incremental_ensemble(self.method, chunk.fallback, chunk.block.levels)
                if order:
                    ensemble.add_members(chunk.values[order])
                if index < n_cached:
                    cache[index] = chunk, ensemble
            return chunk.build_predictions(ensemble.evaluate_candidates(chunk.values[remaining]), self.objective)

        while len(remaining) > 1:
            progress = progress_end * (1 - ((len(remaining) - 1) / chunks.n_candidates) ** 2)
            predictions = self.runner.map(predict_chunk, range(len(chunks)), progress)
            scores = np.nan_to_num(self.objective.compute_metrics(predictions)["score"], nan=-np.inf)
            order.append(remaining.pop(int(np.isclose(scores, scores.max(), 10.0**-TIE_DIGITS, 0).argmax())))
        return order + remaining

    def _find_ineligible(self, coverage: dict[str, float], available_in: Round | None) -> dict[str, str]:
        min_coverage = self.options.min_coverage or 0
        entries, available = self.inventory.entries, set(coverage)
        if available_in is not None:
            available = set(entries["model_id"].filter(entries[self.inventory.rounds.name] == available_in).unique())
        ineligible = {
            model: "available_in" if model not in available else "min_coverage"
            for model, fraction in coverage.items()
            if model not in available or fraction < min_coverage or not fraction
        }
        if len(ineligible) == len(coverage):
            rule = f"forecast min_coverage ({min_coverage}) of a target's tasks in the selection"
            rule += "" if available_in is None else f" and submitted the available_in round ({available_in})"
            best = max((fraction for model, fraction in coverage.items() if model in available), default=0)
            raise NothingToScoreError(f"nothing to score: no model has {rule}; the best coverage is {best:.3g}")
        return ineligible


def select_top_members(
    values: Floats,
    levels: Floats,
    loss: Callable[[Floats], Floats],
    method: EnsembleMethod,
    n: int | None = None,
) -> Ints:
    """Return the candidates that a subset job with default options would select, in order of skill.

    For jobs that repeat the search in every round. `values` is one target's `(candidate, task, id)`, NaN where
    missing, and `loss` maps `(..., task, id)` to `(..., task)`. If `n` is set, return the top `n` without a search.
    """
    present = ~np.isnan(values[:, :, 0])
    order, _ = _rank_by_skill([np.where(present, loss(values), np.nan).T], len(values))
    if n is not None or len(order) <= DEFAULT_MIN_MODELS:
        return order[:n]
    ranked, sizes = values[order], np.arange(DEFAULT_MIN_MODELS, len(order) + 1)
    ensembles = combine_prefixes(ranked, sizes, method, get_fallback_forecasts(ranked), levels)
    best_index, _ = select_optimal_size(-loss(ensembles)[:, present.any(0)].sum(1), relative=True)
    return order[: sizes[best_index]]
