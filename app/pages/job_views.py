"""Views of a job that read only what a page shows: one target and season, or one round's ensembles."""

import json
from dataclasses import replace
from functools import cache, partial
from uuid import UUID

import polars as pl

from hubscore.app.service.context import Service
from hubscore.app.service.job_tables import JobTables
from hubscore.app.store import results
from hubscore.engine.hub.seasons import SEASON_COLUMN, get_season_rounds
from hubscore.engine.jobs.scales import get_job_scale
from hubscore.engine.reports.filters import FilterOptions, JobView, ReportFilter


def create_job_view(service: Service, job_id: UUID, filters: ReportFilter, labels: str = "{}") -> JobView:
    """Create a view for resolved `filters`. It retains its tables, since the process cache may not fit them all."""
    tables = JobTables(service, job_id, target=filters.target)
    if tables.job.kind == "ensemble":
        return _create_ensemble_view(tables, filters, labels)
    if filters.scale in (None, get_job_scale(tables.job.request)):
        job = replace(tables.finished_job, load_table=cache(partial(_load_season_rows, tables, filters.season_name)))
    else:
        job = replace(tables, scale=filters.scale, season=filters.season_name).finished_job
    return JobView(job, filters, json.loads(labels))


def _load_season_rows(tables: JobTables, season: str | None, name: str) -> pl.DataFrame:
    """Load one season of a stored table. The hub's inventory has its rounds, so no other season's rows are read."""

    def load_rows() -> pl.DataFrame:
        where, summary = dict(tables.row_filter), tables.summary
        if season and SEASON_COLUMN in summary["task_columns"]:
            where[SEASON_COLUMN] = [season]
        elif season and summary["round_column"]:
            seasons = get_season_rounds(tables.load_hub(cached=True).inventory, summary["evaluation"]["seasons"])
            where[summary["round_column"]] = seasons.get(season, [])
        # Without padding for the models of other seasons, a page's tables fit the cache together.
        return results.load_table(tables.service.db, tables.job_id, name, where, is_padded=False)

    key = "page", tables.job_id, tables.job.finished_at, name, tables.target, season
    return tables.service.cache.get_or_compute(key, load_rows)


def _create_ensemble_view(tables: JobTables, filters: ReportFilter, labels: str) -> JobView:
    """Create a view that reads the forecasts of the last selected round only, and all rounds of the other tables."""

    @cache
    def load_table(name: str) -> pl.DataFrame:
        if name != "ensemble":
            return tables.load_table(name)
        tasks, where = tables.load_labels(name), dict(tables.row_filter)
        if (roles := tables.get_column_roles(tasks)).round_column:
            # Without a match, any round of the season shows which filter is the cause.
            candidates = (filters, ReportFilter(filters.target, season=filters.season))
            rounds = (FilterOptions.from_rows(item.filter_rows(tasks, roles), roles).rounds for item in candidates)
            where[roles.round_column] = next(filter(None, rounds), [])[-1:]
        return results.load_table(tables.service.db, tables.job_id, name, where)

    return JobView(replace(tables.finished_job, load_table=load_table), filters, json.loads(labels))
