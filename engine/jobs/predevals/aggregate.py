"""Aggregation of per-forecast scores into the rows of a scores.csv."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import factorize_column, find_run_starts
from hubscore.engine.jobs.aggregates import add_key_ids
from hubscore.engine.jobs.predevals.config import TargetPlan
from hubscore.engine.jobs.predevals.scoring import IMPORTANCE_COLUMN, TargetScores
from hubscore.engine.scoring.relative_skill import cap_scores, compute_relative_skill


@dataclass(frozen=True)
class TargetScoreMatrix:
    """All score columns of a target, with one row per task and model that has a score. Rows are sorted by task."""

    tasks: pl.DataFrame  # all tasks with a forecast, scored or not
    models: pl.Series
    row_starts: Ints  # (task + 1,) index of each task's first row
    model: Ints  # (row,)
    values: dict[str, Floats]  # (row,) by column name; NaN if missing

    @classmethod
    def from_scores(cls, scores: TargetScores, columns: Sequence[str]) -> TargetScoreMatrix:
        """`columns` are the hub's task columns. `scores` must have at least one table."""
        labels = pl.concat([table.select(columns) for table in (*scores.tables, *scores.excluded_tasks)])
        task = add_key_ids(labels, _task=list(columns))["_task"].to_numpy() - 1
        task_rows = np.zeros(task.max() + 1, np.int64)
        task_rows[task] = np.arange(len(task))
        model, models = factorize_column(pl.concat([table["model_id"] for table in scores.tables]))
        cell = task[: len(model)] * len(models) + model
        # Each table is already sorted, which makes a stable sort fast.
        order = np.argsort(cell, kind="stable")
        starts, row = find_run_starts(cell[order]), np.empty(len(cell), np.int64)
        row[order] = np.arange(len(starts)).repeat(np.diff(starts, append=len(cell)))
        values: dict[str, Floats] = defaultdict(lambda: np.full(len(starts), np.nan))
        for table, rows in zip(scores.tables, np.split(row, np.cumsum([len(t) for t in scores.tables])), strict=False):
            for column in table.drop("model_id", *columns):
                values[column.name][rows] = column.to_numpy()
        task, model = np.divmod(cell[order[starts]], len(models))
        return cls(labels[task_rows], models, np.searchsorted(task, np.arange(len(task_rows) + 1)), model, dict(values))


class EvalSetScores:
    """The scores of one evaluation set, arranged once for all its breakdowns."""

    def __init__(self, matrix: TargetScoreMatrix, plan: TargetPlan, task_mask: Bools) -> None:
        sizes = np.diff(matrix.row_starts)
        rows, task_mask = np.flatnonzero(task_mask.repeat(sizes)), task_mask & (sizes > 0)
        self._plan, self._tasks = plan, matrix.tasks.filter(task_mask)
        used = np.bincount(matrix.model[rows], minlength=len(matrix.models)) > 0
        self._models, self._model = matrix.models.filter(used), (np.cumsum(used) - 1)[matrix.model[rows]]
        self._task = np.arange(task_mask.sum()).repeat(sizes[task_mask])
        names = [*(column.name for column in plan.columns if not column.is_relative), IMPORTANCE_COLUMN]
        values = {
            name: matrix.values[name][rows] if name in matrix.values else np.full(len(rows), np.nan) for name in names
        }
        self._missing_rows = {name: np.flatnonzero(np.isnan(column)) for name, column in values.items()}
        self._zero_filled = {name: np.where(np.isnan(column), 0, column) for name, column in values.items()}
        self._relative_columns = [column for column in plan.columns if column.is_relative]
        self._comparisons = np.full((len(self._relative_columns), len(self._tasks), len(self._models)), np.nan)
        for comparison, column in zip(self._comparisons, self._relative_columns, strict=True):
            comparison[self._task, self._model] = cap_scores(column.metric, values[column.absolute_name])

    def is_empty(self) -> bool:
        return self._tasks.is_empty()

    def has_baseline(self) -> bool:
        return self._plan.config.baseline in self._models

    def build_table(self, by: str | None) -> pl.DataFrame:
        """Return one row per model or, with `by`, per model and value of that task column."""
        labels = self._tasks.get_column(by or "", default=pl.repeat(None, len(self._tasks), eager=True))
        group, groups = factorize_column(labels.alias(by or ""))
        key, size = self._model * len(groups) + group[self._task], len(self._models) * len(groups)
        rows = np.bincount(key, minlength=size)
        cells = np.flatnonzero(rows)
        counts = {
            name: (rows - np.bincount(key[nan], minlength=size))[cells] for name, nan in self._missing_rows.items()
        }
        with np.errstate(invalid="ignore"):
            values = {name: np.bincount(key, self._zero_filled[name], size)[cells] / counts[name] for name in counts}
        skills = self._compute_scaled_skills(group, rows.reshape(-1, len(groups)) > 0)
        values |= {
            column.name: skill.ravel()[cells] for column, skill in zip(self._relative_columns, skills, strict=True)
        }
        plan = self._plan
        blocks = {kind: [c for c in plan.columns if c.output_type == kind] for kind in plan.output_types}
        names = [*(column.name for block in blocks.values() for column in block), IMPORTANCE_COLUMN]
        totals = {f"n_{kind}": np.max([counts[c.absolute_name] for c in block], 0) for kind, block in blocks.items()}
        first = next(iter(totals.values()))
        totals = {"n": first} if all(np.array_equal(first, count) for count in totals.values()) else totals
        return pl.DataFrame(
            [
                self._models.gather(cells // len(groups)),
                *([groups.gather(cells % len(groups))] if by else []),
                *(pl.Series(name, values[name], nan_to_null=True) for name in names),
                *(pl.Series(name, count) for name, count in totals.items()),
            ]
        )

    def _compute_scaled_skills(self, group: Ints, present: Bools) -> Floats:
        """Return skills `(column, model, group)`, given each task's `group` and the `(model, group)` mask `present`."""
        skills = np.full((len(self._relative_columns), *present.shape), np.nan)
        if not self._relative_columns or not self.has_baseline():
            return skills
        baseline, order = self._models.index_of(self._plan.config.baseline), np.argsort(group, kind="stable")
        for index, tasks in enumerate(np.split(order, find_run_starts(group[order])[1:])):
            if present[baseline, index]:
                models, comparisons = np.flatnonzero(present[:, index]), self._comparisons.take(tasks, 1)
                # If most models cover few locations, each group contains only a few models.
                if 2 * len(models) < len(present):
                    skills[:, models, index] = compute_relative_skill(comparisons.take(models, 2))
                else:
                    skills[:, :, index] = compute_relative_skill(comparisons)
        baseline_skill = skills[:, baseline, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            scaled: Floats = skills / baseline_skill
        return np.where((baseline_skill > 0) & np.isfinite(baseline_skill), scaled, np.nan).astype(float)
