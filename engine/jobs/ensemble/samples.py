"""Pooling of one round's sample forecasts by resampling whole trajectories from the members."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.jobs.ensemble.round_forecasts import RoundDraws, RoundForecasts

_DEFAULT_MAX_DRAWS = 10_000  # unless tasks.json requires more


@dataclass(frozen=True)
class _SampleTask:
    target_index: int
    row: int
    draws: RoundDraws
    members: dict[str, tuple[int, float]]  # (column, share) of each member with a positive weight


@dataclass(frozen=True)
class _SampleLayout:
    columns: tuple[str, ...]  # tasks that are equal in these columns form one compound task
    is_declared: bool  # whether tasks.json defines the compound task
    min_draws: int
    max_draws: int


def pool_samples(
    targets: Sequence[RoundForecasts], shares: Sequence[Floats], config: HubConfig, seed: int
) -> list[tuple[Floats, Ints]]:
    """Pool all `targets` of one round together, since a trajectory may span targets. `shares` are `(task, member)`.

    Return each target's draws `(task, draw)`, right-padded with NaN, and the id of each task's first draw.
    """
    draws_by_target: list[dict[int, tuple[int, Floats]]] = [{} for _ in targets]
    groups = [
        (layout, tasks, _get_member_trajectories(tasks))
        for layout, compound in _group_compound_tasks(targets, shares, config)
        for tasks in _partition_by_coverage(compound, layout.is_declared)
    ]
    # A submission file must have one sample count: the mean over tasks, within every layout's range if possible.
    total_draw_count = sum(draws.size for *_, trajectories in groups for draws in trajectories.values())
    shared_count = round(total_draw_count / max(sum(len(tasks) for _, tasks, _ in groups), 1))
    layouts = {layout for layout, *_ in groups}
    shared_count = min([shared_count, *(layout.max_draws for layout in layouts)])
    shared_count = max([shared_count, *(layout.min_draws for layout in layouts)])
    next_id = 1
    for layout, tasks, trajectories in groups:
        # One seed per round, so that dependence across compound tasks is preserved where possible.
        rng = np.random.default_rng([seed % 2**64, zlib.crc32(str(targets[0].round).encode())])
        values = _resample_trajectories(tasks, trajectories, min(shared_count, layout.max_draws), rng)
        for task, draws in zip(tasks, values, strict=True):
            draws_by_target[task.target_index][task.row] = next_id, draws
        next_id += values.shape[1]
    pooled: list[tuple[Floats, Ints]] = []
    for forecasts, rows in zip(targets, draws_by_target, strict=True):
        width = max((len(draws) for _, draws in rows.values()), default=1)
        values, first_ids = np.full((len(forecasts.tasks), width), np.nan), np.zeros(len(forecasts.tasks), np.int64)
        for row, (first_ids[row], draws) in rows.items():
            values[row, : len(draws)] = draws
        pooled.append((values, first_ids))
    return pooled


def _get_sample_rules(forecasts: RoundForecasts, config: HubConfig) -> _SampleLayout:
    spec = config.get_output_spec(forecasts.target, forecasts.round, "sample", forecasts.model_task)
    min_draws = (spec and spec.min_samples) or 1
    max_draws = (spec and spec.max_samples) or max(_DEFAULT_MAX_DRAWS, min_draws)
    if spec and spec.compound_taskid_set is not None:
        columns = tuple(name for name in spec.compound_taskid_set if name in forecasts.tasks)
        return _SampleLayout(columns, True, min_draws, max_draws)
    spanned = {"horizon", *config.rules.find_composition_columns(forecasts.target, forecasts.round)[:1]}
    columns = tuple(name for name, dtype in forecasts.tasks.schema.items() if dtype != pl.Date and name not in spanned)
    return _SampleLayout(columns, False, min_draws, max_draws)


def _group_compound_tasks(
    targets: Sequence[RoundForecasts], shares: Sequence[Floats], config: HubConfig
) -> Iterator[tuple[_SampleLayout, list[_SampleTask]]]:
    compounds: dict[tuple[_SampleLayout, tuple[object, ...]], list[_SampleTask]] = defaultdict(list)
    for index, (forecasts, weights) in enumerate(zip(targets, shares, strict=True)):
        assert forecasts.draws
        rules = _get_sample_rules(forecasts, config)
        for row, task in enumerate(forecasts.tasks.iter_rows(named=True)):
            if total := weights[row].sum():
                columns = np.flatnonzero(weights[row])
                members = {forecasts.members[i]: (int(i), weights[row, i] / total) for i in columns}
                key = tuple(task[name] for name in rules.columns)
                compounds[rules, key].append(_SampleTask(index, row, forecasts.draws, members))
    return ((rules, tasks) for (rules, _), tasks in compounds.items())


def _partition_by_coverage(tasks: list[_SampleTask], is_declared: bool) -> Iterator[list[_SampleTask]]:
    """Yield sets of tasks that some members forecast completely, starting with the one that retains the most weight.

    A trajectory comes from a single member. A declared compound task cannot have two sets of draws, so the remaining
    tasks of the first set's targets are dropped.
    """
    while tasks:
        shares_by_member: dict[str, dict[int, float]] = defaultdict(dict)
        for i, task in enumerate(tasks):
            for name, (_, share) in task.members.items():
                shares_by_member[name][i] = share
        coverages = shares_by_member.values()
        retained_weight = {
            indices: sum(shares[i] for shares in coverages if shares.keys() >= set(indices) for i in indices)
            for indices in sorted({tuple(shares) for shares in coverages})
        }
        best = max(retained_weight, key=lambda indices: (round(retained_weight[indices], 9), len(indices)))
        yield [tasks[i] for i in best]
        used, finished_targets = set(best), {tasks[i].target_index for i in best} if is_declared else set()
        tasks = [task for i, task in enumerate(tasks) if i not in used and task.target_index not in finished_targets]


def _get_member_trajectories(tasks: list[_SampleTask]) -> dict[str, Floats]:
    """Return the draws `(task, trajectory)` of each member that forecast all of `tasks`."""
    names = sorted(set.intersection(*(set(task.members) for task in tasks)))
    return {name: _get_trajectories(tasks, name) for name in names}


def _resample_trajectories(
    tasks: list[_SampleTask], trajectories: dict[str, Floats], draw_count: int, rng: np.random.Generator
) -> Floats:
    """Return draws `(task, draw)`. Each member supplies its share to within one draw, repeating only if needed."""
    edges = np.cumsum([sum(task.members[name][1] for task in tasks) for name in trajectories])
    member = np.searchsorted(edges[:-1] / edges[-1], (np.arange(draw_count) + rng.random()) / draw_count, "right")
    selected = [
        draws[:, np.resize(rng.permutation(draws.shape[1]), quota)]
        for draws, quota in zip(trajectories.values(), np.bincount(member, minlength=len(trajectories)), strict=True)
    ]
    return np.concatenate(selected, 1)[:, rng.permutation(draw_count)]


def _get_trajectories(tasks: list[_SampleTask], member: str) -> Floats:
    """Return the member's draws `(task, trajectory)`, matched by id across all tasks, or by position if none match."""
    rows = [task.draws.values[task.row, task.members[member][0]] for task in tasks]
    set_indices = [int(task.draws.id_set[task.row, task.members[member][0]]) for task in tasks]
    if len(set(set_indices)) > 1:
        ids = {index: tasks[0].draws.id_sets[index].to_numpy().astype(str) for index in set(set_indices)}
        if len(shared := reduce(np.intersect1d, ids.values())):
            columns = {index: np.intersect1d(ids[index], shared, return_indices=True)[1] for index in ids}
            return np.array([row[columns[index]] for row, index in zip(rows, set_indices, strict=True)])
    count = min(int((~np.isnan(row)).sum()) for row in rows)
    return np.array([row[:count] for row in rows])
