"""Cached access to the tables of a succeeded job, optionally on another scale or for one season and target."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import polars as pl

from hubscore.app.service.context import Service
from hubscore.app.store import jobs, results
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.jobs.evaluation import select_evaluated_rows
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.registry import KINDS
from hubscore.engine.jobs.rescaling import RescaledJob, rescale_job
from hubscore.engine.jobs.scales import get_job_scale
from hubscore.engine.selection.summary import build_job_evaluation
from hubscore.schemas.options import LATEST_SEASON


@dataclass(frozen=True)
class JobTables:
    """A job and its tables. Only the rows of `season` and `target` are read; a table without those columns is whole."""

    service: Service
    job_id: UUID
    scale: str | None = None  # on another scale than its own, the job is computed again in this process
    season: str | None = None  # a name, or `latest` for the last of `list_seasons`
    target: str | None = None

    @cached_property
    def job(self) -> jobs.Job:
        return self.service.run_query(jobs.get_job, self.job_id)

    @cached_property
    def summary(self) -> Mapping[str, Any]:
        """The stored summary. For a job of an earlier release, the hub at the job's revision supplies what it lacks."""
        summary: Mapping[str, Any] = self.job.summary
        if "evaluation" in summary:
            return summary
        hub = self.load_hub(cached=True)
        inventory = hub.inventory
        if rounds := summary.get("round_order"):
            inventory = inventory.filter_entries(pl.col(inventory.rounds.name).is_in(rounds))
        return {**summary, "evaluation": build_job_evaluation(hub, inventory), "baseline": hub.config.baseline_model}

    @property
    def finished_job(self) -> FinishedJob:
        return self._rescaled.finished_job if self._rescaled else self._stored_job

    @property
    def main_table(self) -> str:
        """The first table with task columns, which has a row for each of the job's tasks."""
        return next(name for name, table in KINDS[self.job.kind].tables.items() if table.has_task_columns)

    def load_hub(self, cached: bool = False) -> Hub:
        return self.service.load_hub(self.job.hub_id, self.job.revision, cached)

    def load_table(self, name: str) -> pl.DataFrame:
        return self._rescaled.tables[name] if self._rescaled else self._load_stored_table(name)

    def load_labels(self, name: str) -> pl.DataFrame:
        """Load the task columns of a stored table, for all seasons and targets."""
        load = partial(results.load_labels, self.service.db, self.job_id, name)
        return self.service.cache.get_or_compute((self.job_id, self.job.finished_at, name, "labels"), load)

    def get_column_roles(self, frame: pl.DataFrame) -> ColumnRoles:
        return ColumnRoles.from_summary(self.summary, frame.columns)

    def list_seasons(self) -> list[str]:
        """Return the seasons in which `target` has tasks that the hub's `exclude` retains, earliest first."""
        tasks = self._load_target_tasks()
        roles = self.get_column_roles(tasks)
        return roles.list_seasons(select_evaluated_rows(tasks, roles, None).rows)

    @cached_property
    def row_filter(self) -> dict[str, list[str]]:
        """The values of the target and round columns that `target` and `season` select."""
        target_column = self.job.summary.get("target_column")
        where = {target_column: [self.target]} if target_column and self.target is not None else {}
        season = next(reversed(self.list_seasons()), None) if self.season == LATEST_SEASON else self.season
        if season:
            # The exclusions have the rounds in which nothing was scored.
            labels = [self.load_labels(name) for name in (self.main_table, "exclusions")]
            roles = self.get_column_roles(labels[0])
            columns = [name for name in (roles.round_column, SEASON_COLUMN) if name and name in labels[0].columns]
            tasks = pl.concat(frame.select(columns).unique() for frame in labels)
            column, values = roles.get_season_values(tasks)
            if column:
                where[column] = values.get(roles.resolve_season(tasks, season) or "", [])
        return where

    def _load_target_tasks(self) -> pl.DataFrame:
        tasks, column = self.load_labels(self.main_table), self.job.summary.get("target_column")
        if self.target is None or column not in tasks.columns:
            return tasks
        return tasks.filter(pl.col(column).cast(pl.String) == self.target)

    @property
    def _stored_job(self) -> FinishedJob:
        return FinishedJob(self.job.request, self.summary, self._load_stored_table)

    def _get_cache_key(self, name: Hashable) -> Hashable:
        return self.job_id, self.job.finished_at, name, *((k, tuple(v)) for k, v in self.row_filter.items())

    def _load_stored_table(self, name: str) -> pl.DataFrame:
        load = partial(results.load_table, self.service.db, self.job_id, name, self.row_filter)
        return self.service.cache.get_or_compute(self._get_cache_key(name), load)

    @cached_property
    def _rescaled(self) -> RescaledJob | None:
        if not (scale := self.scale) or scale == get_job_scale(self.job.request):
            return None
        # The stored tasks determine the rounds, which options such as `n_last` selected.
        tasks, where = self.load_labels(self.main_table), self.row_filter
        where = {name: values for name, values in where.items() if name in tasks.columns}
        for name, values in where.items():
            tasks = tasks.filter(pl.col(name).cast(pl.String).is_in(values))
        if tasks.is_empty():
            return None  # the stored tables have no such rows on any scale
        if round_column := self.get_column_roles(tasks).round_column:
            where[round_column] = tasks[round_column].unique().cast(pl.String).to_list()

        def compute_job() -> RescaledJob:
            return rescale_job(self._stored_job, self.load_hub(cached=True), scale, where)

        return self.service.cache.get_or_compute(self._get_cache_key(("scale", scale)), compute_job)
