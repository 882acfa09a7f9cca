"""The forecasts of one target in one round, which is the unit for which an ensemble is built."""

from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import build_frame_keys, find_run_starts
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, align_forecasts, build_dense_values
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.schemas.options import EnsembleMethod, OutputType

# Outlier detection and weighting of samples use these quantiles of each member's draws.
DRAW_LEVELS = np.array([0.025, 0.05, 0.25, 0.5, 0.75, 0.95, 0.975])
_EPOCH = date(1970, 1, 1)
type RoundKey = tuple[str | None, str | None, int]  # target, round and model task


@dataclass(frozen=True)
class RoundDraws:
    """The sample forecasts of one round and target."""

    values: Floats  # (task, member, draw), padded on the right with NaN
    id_set: Ints  # (task, member): index into `id_sets` of the draws' ids
    id_sets: pl.Series


@dataclass(frozen=True, eq=False)
class RoundForecasts:
    """Dense arrays of only one round's members and tasks for one target, so other rounds cannot affect them."""

    output_type: OutputType
    target: str | None
    round: str | None  # as a string, like `target`
    model_task: int  # as in `ForecastBlock`; a target's model tasks with different rules are ensembled separately
    round_date: date | None
    deadline: date | None  # None only if `round_date` is
    tasks: pl.DataFrame
    task_indices: Ints  # (task,): indices into the aligned forecasts' tasks
    days_ahead: Floats  # (task,): from the round's date to the target date; NaN if either is unknown
    members: list[str]
    ids: tuple[str, ...]
    published_method: EnsembleMethod  # of the hub's own ensemble in this round and target
    is_ordered: bool  # whether a pmf's categories have an order
    values: Floats  # (task, member, id), NaN where a member is absent
    draws: RoundDraws | None
    # Observations by deadline, with the latest under None. Each is `(task, 1)`, or `(task, id)` for pmf and cdf,
    # and NaN where missing.
    observed_as_of: dict[date | None, Floats] = field(default_factory=dict)

    @property
    def key(self) -> RoundKey:
        return self.target, self.round, self.model_task

    @cached_property
    def present(self) -> Bools:
        """Whether each member forecast each task, `(task, member)`."""
        return ~np.isnan(self.values[:, :, 0])

    @cached_property
    def is_past(self) -> Bools:
        """Whether each task's week ended before the week of the round, as at a negative horizon, `(task,)`."""
        return self.days_ahead <= -7

    @property
    def values_type(self) -> OutputType:
        """The output type of `values`, which are quantiles for a sample forecast."""
        return "quantile" if self.draws else self.output_type

    @cached_property
    def levels(self) -> Floats:
        """The quantile levels of `values`; empty for other output types."""
        return np.array(self.ids if self.values_type == "quantile" else (), np.float64)


def align_without_observations(selection: ForecastSelection) -> AlignedForecasts:
    """Align forecasts as if nothing had been observed, since a later observation can add a category to a pmf."""
    unobserved_hub = replace(selection.hub, read_observations=Observations)
    return align_forecasts(replace(selection, hub=unobserved_hub), keep_unobserved=True)


def get_round_target_columns(config: HubConfig) -> list[str]:
    """Return the names of the hub's round and target columns, omitting those that it lacks."""
    return [name for name in (config.round_column, config.target_column) if name]


def group_by_target_round(aligned: AlignedForecasts) -> dict[RoundKey, RoundForecasts]:
    """Regroup aligned forecasts by target, round and model task."""
    group = build_frame_keys(aligned.tasks, get_round_target_columns(aligned.config))
    chunks_by_group: dict[tuple[int, int], list[tuple[ForecastBlock, Ints]]] = {}
    for block in aligned.blocks:
        block_groups = group[block.task]
        order = np.argsort(block_groups, kind="stable")
        for rows in np.split(order, find_run_starts(block_groups[order])[1:]):
            chunks_by_group.setdefault((block_groups.item(rows[0]), block.model_task), []).append((block, rows))
    target_days = aligned.config.get_target_dates(aligned.tasks).cast(pl.Int32).cast(pl.Float64).to_numpy()
    round_forecasts = (_build_round_forecasts(aligned, chunks, target_days) for chunks in chunks_by_group.values())
    return {forecasts.key: forecasts for forecasts in round_forecasts}


def _build_round_forecasts(
    aligned: AlignedForecasts, chunks: list[tuple[ForecastBlock, Ints]], target_days: Floats
) -> RoundForecasts:
    """Merge one group's chunks. Only samples have several, where draw counts differ widely between tasks.

    `target_days` has the target date of each aligned task, in days since `_EPOCH`.
    """
    task_indices = np.unique(np.concatenate([block.task[rows] for block, rows in chunks]))
    models = np.unique(np.concatenate([block.model[rows] for block, rows in chunks]))
    first_block, config = chunks[0][0], aligned.config
    values = build_dense_values([block for block, _ in chunks], task_indices, models)
    id_set = np.zeros(values.shape[:2], np.int64)
    for block, rows in chunks:
        task, member = np.searchsorted(task_indices, block.task[rows]), np.searchsorted(models, block.model[rows])
        id_set[task, member] = block.draw_set[rows]
    tasks, is_sample = aligned.tasks[task_indices], aligned.output_type == "sample"
    round_ = tasks[config.round_column].cast(pl.String)[0] if config.round_column else None
    round_date = None if round_ is None else config.get_round_date(round_)
    published_method = config.get_published_method(aligned.output_type, first_block.target, round_)
    return RoundForecasts(
        output_type=aligned.output_type,
        target=first_block.target,
        round=round_,
        model_task=first_block.model_task,
        round_date=round_date,
        deadline=None if round_ is None else config.get_round_deadline(round_),
        tasks=tasks,
        task_indices=task_indices,
        days_ahead=target_days[task_indices] - ((round_date - _EPOCH).days if round_date else np.nan),
        members=[aligned.models[model] for model in models],
        ids=tuple(map(str, DRAW_LEVELS)) if is_sample else first_block.ids,
        published_method=config.resolve_method(None, None, aligned.output_type, published_method),
        is_ordered=first_block.ordered,
        values=compute_draw_quantiles(values) if is_sample else values,
        draws=RoundDraws(values, id_set, aligned.draw_sets) if is_sample else None,
    )


def compute_draw_quantiles(draws: Floats) -> Floats:
    """Reduce NaN-padded `(..., draw)` to `(..., level)` at `DRAW_LEVELS`. np.nanquantile would loop in Python."""
    sorted_draws, last_index = np.sort(draws), np.maximum((~np.isnan(draws)).sum(-1, keepdims=True) - 1, 0)
    position = DRAW_LEVELS * last_index
    low, high = (np.take_along_axis(sorted_draws, f(position).astype(np.int64), -1) for f in (np.floor, np.ceil))
    quantiles: Floats = low + (high - low) * (position % 1)
    return quantiles
