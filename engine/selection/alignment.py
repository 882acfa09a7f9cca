"""Alignment of selected forecasts with observations as the arrays that kernels take, excluding unscorable ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import build_frame_keys, find_run_starts
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.packed import ID_SEPARATOR
from hubscore.engine.scoring.transforms import clamp_to_domain, is_outside_domain
from hubscore.engine.selection.forecast_index import ForecastIndex
from hubscore.engine.selection.matching import build_observed_array, detect_unit_mismatch, match_observations
from hubscore.engine.selection.output_id_sets import OutputIds, OutputIdSet, resolve_output_ids
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.engine.selection.summary import JobSummary, detect_row_unit_mismatch, list_task_values
from hubscore.schemas.options import OutputType, Transform

EXCLUSION_REASONS = ("ignored", "out_of_bounds", "unobserved", "incomplete", "outside_transform", "too_few_models")
_INCLUDED = len(EXCLUSION_REASONS)
_REASON_CODES = {name: code for code, name in enumerate(EXCLUSION_REASONS)}


@dataclass(frozen=True)
class ForecastBlock:
    """Forecasts of one target that share their levels, categories or thresholds.

    Rows are sorted by task, then model, and all forecasts of a task are in one block. Mean and median
    forecasts have one column. Samples have no `ids`, and their rows are right-padded with NaN.
    """

    target: str | None
    ids: tuple[str, ...]
    task: Ints  # (forecast,) row of AlignedForecasts.tasks
    model: Ints  # (forecast,) index into AlignedForecasts.models
    values: Floats  # (forecast, id)
    observed: Floats  # (forecast, 1); for pmf and cdf (forecast, id) of 0 and 1. NaN if not yet observed.
    draw_set: Ints  # (forecast,) for samples, the row of AlignedForecasts.draw_sets with its draw ids
    ordered: bool = False  # for pmf and cdf, whether tasks.json defines the order of `ids`
    model_task: int = 0  # from `HubRules.find_model_tasks`: 0 unless the target's rules differ between model tasks

    @cached_property
    def levels(self) -> Floats:
        """The quantile levels, ascending."""
        return np.array(self.ids, dtype=np.float64)


@dataclass(frozen=True)
class AlignedForecasts:
    """Validated forecasts and their observations, grouped into blocks."""

    output_type: OutputType
    tasks: pl.DataFrame  # typed task columns, sorted; every task has a forecast in some block
    models: list[str]  # sorted; every model has a forecast in some block
    blocks: list[ForecastBlock]
    draw_sets: pl.Series  # lists of draw ids, in the order of a block's columns
    exclusions: pl.DataFrame  # model_id, task columns, output_type, reason
    warnings: list[str] = field(default_factory=list)  # without counts, to be independent of partitioning
    config: HubConfig = field(default_factory=HubConfig)

    def get_forecast_indices(self) -> tuple[Ints, Ints]:
        """Return the task and model index of every forecast, in block order."""
        return np.concatenate([b.task for b in self.blocks]), np.concatenate([b.model for b in self.blocks])

    def build_key_columns(self, task: Ints, model: Ints) -> pl.DataFrame:
        """Return the leading columns of a result table: `model_id` and the task columns."""
        model_ids = pl.Series("model_id", self.models, pl.String).gather(model)
        return self.tasks[task].insert_column(0, model_ids) if self.tasks.width else model_ids.to_frame()

    def build_summary(self) -> JobSummary:
        """Return the summary fields that all job kinds share."""
        counts = dict(self.exclusions["reason"].value_counts().iter_rows())
        is_observed = np.zeros(len(self.tasks), bool)
        for block in self.blocks:
            is_observed[block.task] = ~np.isnan(block.observed[:, 0])
        return {
            "output_type": self.output_type,
            "models": self.models,
            "n_tasks": len(self.tasks),
            "exclusions": dict.fromkeys(EXCLUSION_REASONS, 0) | dict(sorted(counts.items())),
            "warnings": self.warnings,
            "observed_values": list_task_values(self.tasks.filter(is_observed), self.config),
        }


def build_dense_values(
    blocks: Sequence[ForecastBlock], tasks: Ints, models: Ints, *, model_major: bool = False
) -> Floats:
    """Return the values of `blocks` as a `(task, model, id)` array, with NaN for missing forecasts and draws.

    `tasks` and `models` are distinct indices into `AlignedForecasts`, in output order. With `model_major`, each
    model's values are contiguous in memory, so `swapaxes(0, 1)` of the result is C-contiguous.
    """
    shape, width = (len(tasks), len(models)), max(block.values.shape[1] for block in blocks)
    dense = np.full((*(shape[::-1] if model_major else shape), width), np.nan)
    dense = dense.swapaxes(0, 1) if model_major else dense
    for block in blocks:
        keys = tasks.astype(block.task.dtype)  # with another dtype, searchsorted would copy the block's array
        starts = np.searchsorted(block.task, keys)
        counts = np.searchsorted(block.task, keys, "right") - starts
        task = np.arange(len(tasks)).repeat(counts)
        rows = np.arange(len(task)) + (starts + counts - counts.cumsum())[task]
        column_by_model = np.full(max(block.model[rows].max(initial=0), models.max(initial=0)) + 1, -1)
        column_by_model[models] = np.arange(len(models))
        column = column_by_model[block.model[rows]]
        if (keep := column >= 0).any():
            dense[task[keep], column[keep], : block.values.shape[1]] = block.values.take(rows[keep], axis=0)
    return dense


@dataclass(frozen=True)
class _BlockKey:
    """The properties that all forecasts of a block share."""

    target: str | None
    model_task: int
    output_ids: OutputIdSet
    unit_mismatch: str | None  # why the observations are unusable, if they are


def align_forecasts(
    selection: ForecastSelection,
    *,
    transform: Transform | None = None,
    min_models: int = 1,
    keep_unobserved: bool = False,
) -> AlignedForecasts:
    """Build blocks from `selection`. `keep_unobserved` retains unobserved forecasts, still listed as exclusions."""
    index, output_type = ForecastIndex.from_selection(selection), selection.output_type
    matches = match_observations(index.tasks, selection.hub, output_type, selection.as_of).get_snapshot()
    shard_index, shard_count = selection.shard
    in_shard = index.task * shard_count // len(index.tasks) == shard_index
    reason = np.where(index.ignored & in_shard, _REASON_CODES["ignored"], _INCLUDED)
    blocks, warnings = [], []
    for key, rows in _group_into_blocks(index, selection, matches, in_shard):
        ids = key.output_ids.ids
        by_task = build_observed_array(matches[: 0 if key.unit_mismatch else None], len(index.tasks), output_type, ids)
        unobserved = np.isnan(by_task[index.task[rows], 0])
        # Filter before copying the values, which dominates the cost.
        rows, unobserved_rows = rows[keep_unobserved | ~unobserved], rows[unobserved]
        if len(rows):
            task = index.task[rows]
            values = index.gather_values(rows, key.output_ids) if ids else index.gather_draws(rows)
            observed = by_task[task]
            incomplete, (out_of_domain, clamped) = np.isnan(values[:, 0]), np.zeros((2, len(rows)), bool)
            if transform:
                original, values = values, clamp_to_domain(values, transform, output_type)
                if values is not original:
                    clamped |= (values > original).any(1)
                out_of_domain |= is_outside_domain(values, transform).any(1)
                out_of_domain |= is_outside_domain(observed[:, 0], transform)
            keep = ~(incomplete | out_of_domain)
            too_few = np.bincount(task[keep], minlength=len(index.tasks))[task] < min_models
            codes = range(_REASON_CODES["incomplete"], _INCLUDED)
            reason[rows] = np.select([incomplete, out_of_domain, too_few], codes, _INCLUDED)
            keep &= ~too_few
            if transform and clamped[keep].any():  # included rows only: a part without any has no summary
                warnings.append(f"forecast values outside the domain of {transform.fun} were raised to 0")
            if not keep.all():
                rows, values, observed = rows[keep], values[keep], observed[keep]
        unobserved_rows = unobserved_rows[reason[unobserved_rows] == _INCLUDED]  # other reasons take precedence
        reason[unobserved_rows] = _REASON_CODES["out_of_bounds" if key.unit_mismatch else "unobserved"]
        if len(rows):
            arrays = index.task[rows], index.model[rows], values, observed, index.id_set[rows]
            blocks.append(
                ForecastBlock(key.target, () if ids == ("",) else ids, *arrays, key.output_ids.ordered, key.model_task)
            )
            warnings += _list_category_warnings(blocks[-1]) if output_type == "pmf" else []
    exclusions = _build_exclusions(index, reason, output_type)
    if not blocks:
        counts = dict(exclusions["reason"].value_counts().iter_rows())
        detail = describe_empty_result(selection.hub, counts, exclusions.row(0, named=True) if counts else {})
        raise NothingToScoreError(detail, exclusions)

    tasks, new_task = _compact_indices([block.task for block in blocks], len(index.tasks))
    models, new_model = _compact_indices([block.model for block in blocks], len(index.models))
    return AlignedForecasts(
        output_type,
        index.tasks.filter(tasks),
        index.models.filter(models).to_list(),
        [replace(block, task=new_task[block.task], model=new_model[block.model]) for block in blocks],
        index.id_sets.str.split(ID_SEPARATOR),
        exclusions,
        list(dict.fromkeys(warnings)),
        selection.config,
    )


def _group_into_blocks(
    index: ForecastIndex, selection: ForecastSelection, matches: pl.DataFrame, in_shard: Bools
) -> list[tuple[_BlockKey, Ints]]:
    """Return each block's key and its rows in `in_shard`. Rows of other shards also determine the output ids."""
    config, output_type = selection.config, selection.output_type
    columns = (config.target_column, config.round_column)
    model_tasks = config.rules.find_model_tasks(index.tasks, output_type)
    group_keys = build_frame_keys(index.tasks, filter(None, columns)).astype(np.int64) * (model_tasks.max() + 1)
    _, starts, group = np.unique(group_keys + model_tasks, True, True)
    active = np.flatnonzero(~index.ignored)
    id_counts = {} if output_type == "sample" else _count_id_sets(index, group, active)
    occurred: dict[int, set[str]] = defaultdict(set)
    if output_type == "pmf":
        for task, category, _ in matches.filter(pl.col("oracle_value") == 1).iter_rows():
            occurred[group[task]].add(category)

    key_indices: dict[_BlockKey, int] = {}
    check_units = cache(lambda target, spec: detect_unit_mismatch(selection.hub, target, spec, output_type))
    block_of = np.zeros(len(starts), np.int64)
    labels = (index.tasks[name].gather(starts).cast(pl.String) if name else [None] * len(starts) for name in columns)
    for i, (target, round_, model_task) in enumerate(zip(*labels, model_tasks[starts].tolist(), strict=True)):
        spec = config.get_output_spec(target, round_, output_type, model_task)
        ids = resolve_output_ids(id_counts[i], spec, output_type, occurred[i]) if i in id_counts else OutputIdSet()
        mismatch = check_units(target, config.get_output_spec(target, round_, output_type))
        block_of[i] = key_indices.setdefault(_BlockKey(target, model_task, ids, mismatch), len(key_indices))
    key = block_of[group] * 64
    if output_type == "sample":
        # Group tasks with similar draw counts, which bounds the padding.
        key += np.ceil(np.log2(np.maximum.reduceat(index.count, find_run_starts(index.task)))).astype(np.int64)
    active, block_keys = active[in_shard[active]], list(key_indices)
    active_keys = key[index.task][active]
    order = np.argsort(active_keys, kind="stable")
    run_starts = find_run_starts(active_keys[order])
    keys = active_keys[order][run_starts]
    runs = np.split(active[order], run_starts[1:]) if len(order) else []
    blocks = [(block_keys[key // 64], rows) for key, rows in zip(keys.tolist(), runs, strict=True)]
    return sorted(blocks, key=lambda block: (block[0].target is None, block[0].target or "", block[0].model_task))


def _count_id_sets(index: ForecastIndex, group: Ints, rows: Ints) -> dict[int, dict[OutputIds, int]]:
    """Count, for each task group, the forecasts among `rows` that have each set of output ids."""
    pairs = pl.Series("pair", group[index.task[rows]] * len(index.ids) + index.id_set[rows]).value_counts()
    id_counts: dict[int, dict[OutputIds, int]] = defaultdict(dict)
    for pair, count in pairs.iter_rows():
        id_counts[pair // len(index.ids)][index.ids[pair % len(index.ids)]] = count
    return id_counts


def _list_category_warnings(block: ForecastBlock) -> list[str]:
    """Return warnings for observed categories to which no model assigned probability, which suggests a misspelling."""
    starts = find_run_starts(block.task)
    unpredicted = (np.add.reduceat(block.values, starts) == 0) & (block.observed[starts] == 1)
    names = [] if block.ordered else [block.ids[column] for column in np.flatnonzero(unpredicted.any(0))]
    return [f"observed category {name!r} has probability 0 in every model: check its spelling" for name in names]


def _compact_indices(used: list[Ints], count: int) -> tuple[Bools, Ints]:
    keep = np.zeros(count, bool)
    for indices in used:
        keep[indices] = True
    return keep, np.cumsum(keep) - 1


def _build_exclusions(index: ForecastIndex, reason: Ints, output_type: str) -> pl.DataFrame:
    rows = np.flatnonzero(reason != _INCLUDED)
    types = pl.repeat(output_type, len(rows), eager=True).alias("output_type")
    reasons = pl.Series("reason", EXCLUSION_REASONS).gather(reason[rows])
    return pl.DataFrame([index.models.gather(index.model[rows]), *index.tasks[index.task[rows]], types, reasons])


def describe_empty_result(hub: Hub, counts: Mapping[str, int], first_row: Mapping[str, Any]) -> str:
    """Return the error message for a job with nothing to score, from exclusion counts by reason and their first row."""
    config, observations = hub.config, hub.observations
    detail = "nothing to score: " + ", ".join(f"{count} {reason}" for reason, count in sorted(counts.items()) if count)
    if observations.is_empty():
        return f"{detail}; the hub has no oracle output or time series"
    if first_row.get("reason") == "out_of_bounds":
        return f"{detail}; {detect_row_unit_mismatch(hub, first_row, first_row['output_type'])}"
    detail += "; first exclusion: " + ", ".join(f"{name} {value}" for name, value in first_row.items())
    has_dates = any(config.find_date_column(rows.columns) for rows in (observations.oracle, observations.series))
    if has_dates and first_row and config.get_target_dates(pl.DataFrame([dict(first_row)]))[0] is None:
        detail += "; it has no target date to match: add a date column, or a horizon and time_unit in tasks.json"
    return detail
