"""Subset optimisation of a hub's quantile, mean or median forecasts, and its validation on holdout rounds."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Ints
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.hub.output_spec import format_level
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.subset import result_tables, rounds
from hubscore.engine.jobs.subset.batch_alignment import align_batches
from hubscore.engine.jobs.subset.candidate_forecasts import CandidateChunk, get_covered_tasks
from hubscore.engine.jobs.subset.objective import EnsemblePredictions, SubsetObjective, compute_gain
from hubscore.engine.jobs.subset.result_tables import build_subset_result
from hubscore.engine.jobs.subset.search import SubsetChoice, SubsetSearch
from hubscore.engine.jobs.subset.summary import HubModelFields, SplitSummary, SubsetSummary, ValidationSummary
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.intervals import compute_ratio_interval
from hubscore.engine.selection.alignment import AlignedForecasts, align_forecasts
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import SubsetOptions

type _ValidatedChoice = tuple[SubsetChoice, HubModelFields, list[str]]  # the list holds warnings


@dataclass(frozen=True)
class HoldoutSplit:
    """A selection as of one round, and its predictions from that round onwards."""

    summary: SplitSummary
    predictions: list[EnsemblePredictions]  # of two ensembles: the selected members, and all candidates
    round_index: Ints  # (task,) for each task in `predictions`


def evaluate_holdout(search: SubsetSearch, choice: SubsetChoice, start: int, task_mask: Bools) -> list[HoldoutSplit]:
    """Return the split at round index `start`, evaluated on `task_mask`, unless no candidate forecast those tasks."""

    def predict_chunk(chunk: CandidateChunk) -> EnsemblePredictions:
        pair = [chunk.combine_members(members, search.method) for members in (choice.selected, choice.order)]
        return chunk.build_predictions(np.stack(pair), search.objective)

    chunks = search.build_chunks(choice.candidates, task_mask)
    if not (predictions := chunks.map_chunks(predict_chunk, search.runner, 0)):
        return []
    summary: SplitSummary = {
        "holdout_from": str(search.timeline.rounds[start]),
        "n": len(choice.selected),
        "n_candidates": len(choice.order),
        "n_tasks": len(chunks.task),
        "gain": _compute_holdout_gain(predictions, search.objective),
    }
    return [HoldoutSplit(summary, predictions, search.timeline.round_index[chunks.task])]


def evaluate_rolling_splits(search: SubsetSearch, progress_end: float) -> list[HoldoutSplit]:
    """Repeat the selection at `n_splits` evenly spaced rounds, and evaluate each one up to the next split."""
    timeline, observed, n_splits = search.timeline, search.model_scores.observed, search.options.n_splits or 0
    indices = np.unique(timeline.round_index[observed & (timeline.round_index >= 0)]).tolist()
    starts = sorted({indices[len(indices) * k // (n_splits + 1)] for k in range(1, n_splits + 1)}) if indices else []
    splits = []
    for i, (start, end) in enumerate(pairwise([*starts, len(timeline.rounds)]), 1):
        # Candidates must be available in the split's round, not in the job's `available_in` round.
        available_in = None if search.options.available_in is None else timeline.rounds[start]
        known = observed & timeline.get_known_tasks(start)
        holdout_mask = observed & (start <= timeline.round_index) & (timeline.round_index < end)
        # An early split may have no data to select on, which must not fail the job.
        with suppress(InvalidInputError):
            choice = search.select_members(known, available_in, progress_end * i / len(starts))
            splits += evaluate_holdout(search, choice, start, holdout_mask)
    return splits


def summarise_validation(splits: list[HoldoutSplit], objective: SubsetObjective) -> ValidationSummary | None:
    """Return the summary's `validation` field: the gain over all candidates, per split and overall."""
    chunks = [chunk for split in splits for chunk in split.predictions]
    if not chunks or (overall := _compute_holdout_gain(chunks, objective)) is None:
        return None
    index = np.unique(np.concatenate([split.round_index for split in splits]), return_inverse=True)[1]
    lower = upper = None
    if objective.name != "r2_bias":
        losses = objective.compute_relative_losses(chunks)
        selected, full = (np.asarray(np.bincount(index, column), float) for column in losses.T)
        _, min_ratio, max_ratio = compute_ratio_interval(selected, full, losses=True)
        if np.isfinite([min_ratio, max_ratio]).all():
            lower, upper = 1 - max_ratio, 1 - min_ratio
    summaries = [split.summary for split in splits]
    return {"gain": overall, "lower": lower, "upper": upper, "n_rounds": int(index.max()) + 1, "splits": summaries}


def _compute_holdout_gain(predictions: list[EnsemblePredictions], objective: SubsetObjective) -> float | None:
    selected, full = objective.compute_metrics(predictions)["score"].tolist()
    return compute_gain(selected, full, objective.name)


def optimise_hub_models(options: SubsetOptions, selection: ForecastSelection, runner: Runner) -> Result[SubsetSummary]:
    """Select the subset of hub models whose ensemble scores best."""
    with runner.time_stage("align"):
        aligned = align_forecasts(selection, transform=options.transform, keep_unobserved=True)
    return _optimise_aligned(options, aligned, selection.inventory, [slice(None)], runner)


def optimise_in_batches(
    options: SubsetOptions, batches: Iterable[ForecastSelection], runner: Runner
) -> tuple[Result[SubsetSummary], Inventory]:
    """Run `optimise_hub_models` in about the memory of one batch of rounds.

    The result's tables hold the first batch's ensemble rows, and the rest are generated lazily.
    """
    with ExitStack() as stack:
        spill_file = stack.enter_context(TemporaryFile())
        aligned, inventory, slices = align_batches(batches, options.transform, spill_file, runner)
        result = _optimise_aligned(options, aligned, inventory, slices, runner)
        return replace(result, extra_chunks=_yield_then_close(result.extra_chunks, stack.pop_all())), inventory


def _yield_then_close(tables: Iterable[dict[str, pl.DataFrame]], files: ExitStack) -> Iterator[dict[str, pl.DataFrame]]:
    with files:
        yield from tables


def _optimise_aligned(
    options: SubsetOptions, aligned: AlignedForecasts, inventory: Inventory, task_slices: list[slice], runner: Runner
) -> Result[SubsetSummary]:
    with runner.time_stage("kernel"):
        search = SubsetSearch(aligned, inventory, options, runner)
        observed = search.model_scores.observed
        if not observed.any():
            raise NothingToScoreError("nothing to score: none of the selected tasks has an observation")
        available_in = rounds.parse_available_round(options.available_in, inventory)
        select = _select_on_all_rounds if options.holdout_from is None else _select_before_holdout
        choice, details, warnings = select(search, available_in)

        ensembles = (_build_selected_ensemble(search, choice, task_slice) for task_slice in task_slices)
        scored = (block.target for block in aligned.blocks if choice.task_mask[block.task].any())
        warnings = choice.size_search.omissions + warnings + result_tables.get_unscored_warnings(aligned, scored)
        if (uncovered := ~get_covered_tasks(aligned, choice.candidates)).any():
            warnings.append(f"no candidate forecast {uncovered.sum()} tasks, which have no score or ensemble")
            aligned = _add_uncovered_exclusions(aligned, uncovered & observed)
        details["n_selection_tasks"] = int(choice.task_mask.sum())
        members, first = _build_members_table(choice, options), next(filter(None, ensembles))
        result = build_subset_result(options, aligned, choice.size_search, members, first, warnings, details)
        remaining = ({"ensemble": result_tables.build_ensemble_table(rows, aligned)} for rows in ensembles if rows)
        return replace(result, extra_chunks=remaining) if len(task_slices) > 1 else result


def _select_on_all_rounds(search: SubsetSearch, available_in: rounds.Round | None) -> _ValidatedChoice:
    """Select on every observed task, and validate the same search at earlier rounds."""
    splits = evaluate_rolling_splits(search, 0.55)
    choice = search.select_members(search.model_scores.observed, available_in, 0.9)
    warnings = search.timeline.get_date_warnings() if splits else []
    return choice, {"validation": summarise_validation(splits, search.objective)}, warnings


def _select_before_holdout(search: SubsetSearch, available_in: rounds.Round | None) -> _ValidatedChoice:
    """Select on the tasks known by `holdout_from`, and score every size from that round onwards."""
    round_ = rounds.parse_holdout_round(str(search.options.holdout_from), search.inventory)
    timeline, observed = search.timeline, search.model_scores.observed
    round_index = timeline.rounds.index(round_)
    if not (known := observed & timeline.get_known_tasks(round_index)).any():
        raise NothingToScoreError(f"holdout_from: no task of an earlier round is observed with a date before {round_}")
    choice, warnings = search.select_members(known, available_in, 0.7), timeline.get_date_warnings()

    holdout_chunks = search.build_chunks(choice.candidates, observed & (timeline.round_index >= round_index))
    evaluation = choice.size_search.evaluation
    sizes, scores = evaluation["n"].to_numpy(), pl.repeat(None, len(evaluation), dtype=pl.Float64, eager=True)
    if holdout_chunks.task_mask.any():
        holdout_evaluation, omissions = search.evaluate_sizes(holdout_chunks, choice.order, sizes, 0.9)
        scores = holdout_evaluation["score"]
        warnings += [f"in the holdout, {omission}" for omission in omissions]
    else:
        warnings.append(f"no task from {round_} onwards can be scored yet, so holdout_score is null")
    if available_in is not None and timeline.rounds.index(available_in) >= round_index:
        warnings.append(f"available_in ({available_in}) is in the holdout, so the candidates depend on holdout data")

    size_search = replace(choice.size_search, evaluation=evaluation.with_columns(holdout_score=scores))
    splits = evaluate_holdout(search, choice, round_index, holdout_chunks.task_mask)
    details: HubModelFields = {
        "n_holdout_tasks": int(holdout_chunks.task_mask.sum()),
        "optimal_holdout_score": scores[sizes.tolist().index(len(choice.selected))],
        "diagnostics_holdout_score": scores[-1],
        "validation": summarise_validation(splits, search.objective),
    }
    return replace(choice, size_search=size_search), details, warnings


def _build_members_table(choice: SubsetChoice, options: SubsetOptions) -> pl.DataFrame:
    candidates = choice.candidates
    ranked = [candidates[i] for i in choice.order]
    table = result_tables.build_members_table(ranked, choice.ineligible, np.ones(len(choice.selected)), options)
    skills = np.array([choice.skill.get(model, np.nan) for model in table["model_id"]])
    return table.with_columns(
        pl.Series("relative_skill", np.where(np.isfinite(skills), skills, np.nan), nan_to_null=True),
        pl.Series("coverage", [choice.coverage[model] for model in table["model_id"]]),
    )


def _build_selected_ensemble(search: SubsetSearch, choice: SubsetChoice, task_slice: slice) -> list[pl.DataFrame]:
    def build_rows(chunk: CandidateChunk) -> pl.DataFrame:
        ids = [format_level(level) for level in chunk.block.levels]
        values = chunk.combine_members(choice.selected, search.method)
        return result_tables.build_ensemble_rows(search.aligned.tasks[chunk.task], chunk.output_type, values, ids)

    task_mask = np.zeros(len(search.aligned.tasks), bool)
    task_mask[task_slice] = True
    return search.build_chunks(choice.candidates, task_mask).map_chunks(build_rows, search.runner, 1)


def _add_uncovered_exclusions(aligned: AlignedForecasts, task_mask: Bools) -> AlignedForecasts:
    """Add the forecasts of the tasks in `task_mask` to the exclusions, with reason `too_few_models`."""
    task, model = aligned.get_forecast_indices()
    rows = aligned.build_key_columns(task[task_mask[task]], model[task_mask[task]])
    rows = rows.with_columns(output_type=pl.lit(aligned.output_type), reason=pl.lit("too_few_models"))
    exclusions = pl.concat([aligned.exclusions, rows]).sort([*aligned.tasks.columns, "model_id"], nulls_last=True)
    return replace(aligned, exclusions=exclusions)
