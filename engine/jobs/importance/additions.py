"""The `additions` table: how much each non-member would lower the ensemble's loss, `L(A) - L(A + i)`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import find_run_starts
from hubscore.engine.combination.array_ops import iter_blocks
from hubscore.engine.jobs.importance.compute import build_importance_table, build_task_batch, get_member_weights
from hubscore.engine.jobs.importance.strategies import build_plan
from hubscore.engine.jobs.joint import CompoundTasks
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.joint import compute_energy_gram
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.engine.selection.candidates import align_candidates, read_candidate_forecasts, select_candidate_inventory
from hubscore.engine.selection.forecast_index import ForecastIndex
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.schemas.options import ImportanceOptions


@dataclass(frozen=True)
class _CandidateChunk:
    """Tasks of one block that have equal numbers of members, and of candidates."""

    block: ForecastBlock  # of the members
    member_rows: Ints  # (task, member) rows of `block`
    candidates: Ints  # (task, candidate) model indices
    get_values: Callable[[], Floats]  # (task, member + candidate, id)


def compute_additions(
    options: ImportanceOptions,
    selection: ForecastSelection,
    aligned: AlignedForecasts,
    joint: CompoundTasks | None,
    ensemble_score: Floats,
    runner: Runner,
) -> tuple[pl.DataFrame, list[str]]:
    """Return the table for the members' tasks in `aligned`, and the candidates of the whole job.

    `ensemble_score` is `L(A)` of each task. `joint` has the draws of the compound tasks, if the job has such.
    """
    with runner.time_stage("load"):
        inventory = select_candidate_inventory(selection.hub, options)
        all_models = inventory.models
        if round_column := selection.config.round_column:
            inventory = inventory.filter_entries(pl.col(round_column).is_in(aligned.tasks[round_column].implode()))
        forecasts = read_candidate_forecasts(selection.hub, options, inventory)
    # Padding to the job's candidates needs a row for each task, even where this part has no candidate.
    models = inventory.models or all_models[:1]
    chunks: list[_CandidateChunk] = []
    if len(forecasts):
        with runner.time_stage("align"):
            index = ForecastIndex.from_selection(replace(selection, forecasts=forecasts, ignored=pl.DataFrame()))
            blocks = align_candidates(joint.single if joint else aligned, index, models, options.transform)
            if options.agg_fun == "geometric_mean":
                blocks = [_drop_negative_forecasts(block) for block in blocks]
        if joint:
            chunks += _iter_compound_chunks(aligned, joint, blocks, runner)
        else:
            chunks += (chunk for pair in zip(aligned.blocks, blocks, strict=True) for chunk in _iter_chunks(*pair))

    plan, member_weights = build_plan(options, aligned.output_type), get_member_weights(options, aligned.models)
    listed_weights = np.array([(options.weights or {}).get(model) or np.nan for model in models])
    effect, score = np.full((2, len(aligned.tasks), len(models)), np.nan)

    @np.errstate(over="ignore", invalid="ignore")
    def process_chunk(chunk: _CandidateChunk) -> None:
        block, first_rows, n = chunk.block, chunk.member_rows[:, 0], chunk.member_rows.shape[1]
        weights = None
        if member_weights is not None:  # a candidate without a weight gets the members' mean
            weights, listed = member_weights[block.model[chunk.member_rows]], listed_weights[chunk.candidates]
            weights = np.hstack([weights, np.where(np.isnan(listed), (weights / n).sum(1, keepdims=True), listed)])
        batch = build_task_batch(options, aligned, block, first_rows, chunk.get_values(), weights, runner)
        game, task = plan.create_game(batch), block.task[first_rows, None]
        effect[task, chunk.candidates] = ensemble_score[task] - game.compute_added_losses(n)
        score[task, chunk.candidates] = game.member_losses[:, n:]

    with runner.time_stage("kernel"):
        runner.map(process_chunk, chunks)
        # A non-member's overflow must not fail the members' job.
        is_finite = np.isfinite(effect) & np.isfinite(score)
        effect, std_error, score = (np.where(is_finite, values, np.nan) for values in (effect, 0.0, score))
        return build_importance_table(
            replace(aligned, models=models), effect, std_error, score, ensemble_score
        ), all_models


def _drop_negative_forecasts(block: ForecastBlock) -> ForecastBlock:
    keep = (block.values >= 0).all(1)
    return replace(block, task=block.task[keep], model=block.model[keep], values=block.values[keep])


def _iter_chunks(members: ForecastBlock, candidates: ForecastBlock) -> Iterator[_CandidateChunk]:
    def get_values(member_rows: Ints, candidate_rows: Ints) -> Floats:
        parts = members.values.take(member_rows, 0), candidates.values.take(candidate_rows, 0)
        if parts[0].shape[2] != parts[1].shape[2]:  # samples with different numbers of draws
            paddings = ([(0, 0), (0, 0), (0, width - part.shape[2])] for part in parts)
            return np.concatenate(list(map(partial(np.pad, constant_values=np.nan), parts, paddings, strict=True)), 1)
        return np.concatenate(parts, 1)

    if not len(candidates.task):
        return
    width, starts = max(members.values.shape[1], candidates.values.shape[1]), find_run_starts(candidates.task)
    first_members, ends = (np.searchsorted(members.task, candidates.task[starts], side) for side in ("left", "right"))
    sizes = np.stack([ends - first_members, np.diff(starts, append=len(candidates.task))], 1)
    for n, count in np.unique(sizes, axis=0).tolist():
        tasks = np.flatnonzero((sizes[:, 0] == n) & (sizes[:, 1] == count))
        for part in iter_blocks(len(tasks), (n + count) * width / 2):
            rows = first_members[tasks[part], None] + np.arange(n), starts[tasks[part], None] + np.arange(count)
            yield _CandidateChunk(members, rows[0], candidates.model[rows[1]], partial(get_values, *rows))


def _iter_compound_chunks(
    aligned: AlignedForecasts, joint: CompoundTasks, blocks: list[ForecastBlock], runner: Runner
) -> Iterator[_CandidateChunk]:
    """Yield a chunk for each compound task. A candidate needs the same draw ids in all of its single tasks."""
    forecasts: dict[int, dict[int, tuple[int, Floats]]] = defaultdict(dict)  # by single task and model
    for block in blocks:
        for task, model, draw_set, values in zip(block.task, block.model, block.draw_set, block.values, strict=True):
            forecasts[task][model] = draw_set, values[~np.isnan(values)]

    def get_values(compound: int, tasks: list[int], models: list[int]) -> Floats:
        members, observed = joint.gather_arrays(joint.forecast_indices[compound])
        draws = (np.array([forecasts[task][model][1] for task in tasks]).T for model in models)
        members += [apply_transform(values, joint.transform) for values in draws]
        return compute_energy_gram(members, observed, runner.report_progress)[None]

    for block in aligned.blocks:
        for rows in np.split(np.arange(len(block.task)), find_run_starts(block.task)[1:]):
            compound = block.task[rows[0]]
            tasks = [joint.blocks[number].task[row] for number, row in joint.forecast_indices[compound][0]]
            complete = (model for model in forecasts[tasks[0]] if all(model in forecasts[task] for task in tasks))
            if models := [model for model in complete if len({forecasts[task][model][0] for task in tasks}) == 1]:
                yield _CandidateChunk(
                    block, rows[None], np.array([models]), partial(get_values, compound, tasks, models)
                )
