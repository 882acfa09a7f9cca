"""Expensive page fragments. Each is computed in a resource-limited child process, and its result is immutable.

Labels are passed as JSON text because the arguments form the cache key and must be hashable.
"""

import json
import pickle
import re
from collections import ChainMap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

import polars as pl

from hubscore.app.pages import hub_state
from hubscore.app.pages.hub_state import ModelRoles
from hubscore.app.pages.job_views import create_job_view
from hubscore.app.pages.submission_status import RefusedRounds, SubmissionStatus, build_submission_status
from hubscore.app.service.context import Service
from hubscore.app.service.job_tables import JobTables
from hubscore.engine.hub.members import build_agreement_table
from hubscore.engine.jobs.evaluation import drop_excluded_rows
from hubscore.engine.jobs.registry import KINDS
from hubscore.engine.jobs.scales import get_job_scale
from hubscore.engine.reports import backtests, membership, model_details, rankings
from hubscore.engine.reports import report as reports
from hubscore.engine.reports.content import Section
from hubscore.engine.reports.descriptions import format_sentence
from hubscore.engine.reports.filters import FilterOptions, ReportFilter, TableOutline
from hubscore.engine.reports.rankings import Ranking
from hubscore.engine.runner import Runner
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import OutputType

_MEMORY_PER_PICKLED_BYTE = 6  # small Python objects use several times their pickled size


@dataclass(frozen=True)
class PageFragment:
    value: Any
    n_bytes: int  # estimated size in the cache


def compute_fragment(service: Service, function: Callable[..., object], *arguments: object) -> PageFragment:
    value = function(service, *arguments)
    return PageFragment(value, _MEMORY_PER_PICKLED_BYTE * len(pickle.dumps((value, arguments))))


@dataclass(frozen=True)
class RankingRequest:
    job_id: UUID
    table: str  # `scores`, `importance` or `additions`
    filters: ReportFilter
    has_intervals: bool = True


@dataclass(frozen=True)
class RankingResult:
    options: FilterOptions = field(default_factory=FilterOptions)
    ranking: Ranking | None = None
    cause: str = ""  # of a missing ranking
    is_refused: bool = False  # whether the job cannot be read for the requested scale or season


def compute_outline(service: Service, hub_id: int, revision: int) -> hub_state.HubOutline:
    return hub_state.build_outline(service.load_hub(hub_id, revision, cached=True))


def compute_roles(
    service: Service, hub_id: int, revision: int, target: str | None, rounds: tuple[str, ...]
) -> ModelRoles:
    return hub_state.build_model_roles(service.load_hub(hub_id, revision, cached=True), target, rounds)


def compute_submission_status(
    service: Service, hub_id: int, revision: int, target: str | None, rounds: tuple[str, ...], refused: RefusedRounds
) -> SubmissionStatus:
    return build_submission_status(service.load_hub(hub_id, revision, cached=True), target, rounds, refused)


def compute_observation_sources(service: Service, hub_id: int, revision: int, target: str | None) -> pl.DataFrame:
    return hub_state.summarize_observation_sources(service.load_hub(hub_id, revision, cached=True), target)


def compute_agreement(
    service: Service, hub_id: int, revision: int, target: str | None, rounds: tuple[str, ...]
) -> pl.DataFrame:
    table = build_agreement_table(service.load_hub(hub_id, revision, cached=True).inventory)
    table = table.filter(pl.col("target").cast(pl.String).eq_missing(target))
    return table.filter(pl.col("round").cast(pl.String).is_in(rounds)) if rounds else table


def compute_table_outline(service: Service, job_id: UUID, target: str | None) -> TableOutline:
    tables = JobTables(service, job_id)
    tasks = (
        tables.load_labels(name) if (name := reports.get_main_table(KINDS[tables.job.kind].tables)) else pl.DataFrame()
    )
    return TableOutline.from_rows(tasks, tables.get_column_roles(tasks), target)


def find_scored_season(service: Service, job_id: UUID, target: str | None, seasons: tuple[str, ...]) -> str | None:
    """Return the last of `seasons` with a scored task that the hub does not exclude.

    It reads the seasons from the last backwards, so the page that follows finds its rows in the cache.
    """
    excluded_only: list[str] = []  # a target whose tasks are all excluded still shows them
    for season in reversed(seasons):
        view = create_job_view(service, job_id, ReportFilter(target, season=season))
        table = view.job.request["kind"]
        if len(tasks := view.job.load_table(table).select(pl.exclude(pl.Float64))):
            if len(drop_excluded_rows(tasks, view.get_axes(table))):
                return season
            excluded_only.append(season)
    return next(iter(excluded_only), None)


def compute_rankings(
    service: Service, requests: tuple[RankingRequest, ...], labels: str, baseline: str | None
) -> list[RankingResult]:
    """Compute a page's rankings in threads, so that Postgres reads one table while another is aggregated."""

    def get_group(request: RankingRequest) -> Hashable:
        # On another scale than its own, a job's rankings share one recomputation, so they run in turn.
        is_stored = request.filters.scale == get_job_scale(JobTables(service, request.job_id).job.request)
        return request if is_stored else request.job_id

    def rank_group(group: list[RankingRequest]) -> dict[RankingRequest, RankingResult]:
        return {request: _compute_ranking(service, request, labels, baseline) for request in group}

    groups: dict[Hashable, list[RankingRequest]] = {}
    for request in requests:
        groups.setdefault(get_group(request), []).append(request)
    by_request = ChainMap(*Runner(service.settings.threads).map(rank_group, list(groups.values())))
    return [by_request[request] for request in requests]


def _compute_ranking(service: Service, request: RankingRequest, labels: str, baseline: str | None) -> RankingResult:
    table, intervals = request.table, request.has_intervals
    try:
        view = create_job_view(service, request.job_id, request.filters, labels)
        options = view.get_filter_options(table)
    except InvalidInputError as error:
        return RankingResult(cause=describe_refusal(error), is_refused=True)
    if table == "scores":
        ranking = rankings.rank_by_skill(view, baseline, intervals)
    else:
        ranking = rankings.rank_by_importance(view, intervals, table)
    return RankingResult(options, ranking, "" if ranking else view.explain_no_rows(table))


def describe_refusal(error: InvalidInputError) -> str:
    return format_sentence(re.sub(r"^(scale|season): ", "", error.detail))


def compute_pairs(service: Service, job_id: UUID, filters: ReportFilter) -> pl.DataFrame:
    return membership.compute_pairs(create_job_view(service, job_id, filters))


def compute_backtest_summary(service: Service, job_id: UUID, target: str | None, recipe: str) -> str:
    return backtests.describe_backtest(create_job_view(service, job_id, ReportFilter(target)), recipe)


def compute_skill_by_dimension(service: Service, job_id: UUID, filters: ReportFilter) -> model_details.Breakdowns:
    """Return the breakdowns of all models. Model pages share them, since relative skill needs every model's scores."""
    return rankings.compute_skill_breakdowns(create_job_view(service, job_id, filters))


def compute_model_effects(
    service: Service, job_id: UUID, filters: ReportFilter, model_id: str, labels: str
) -> tuple[model_details.Breakdowns, list[Section]]:
    """Return one model's importance breakdowns and the section on its best and worst tasks."""
    view = create_job_view(service, job_id, filters, labels)
    breakdowns = rankings.compute_importance_breakdowns(view, model_id)
    return breakdowns, list(model_details.build_extreme_tasks_section(view, model_id))


def compute_model_exclusions(service: Service, job_id: UUID, filters: ReportFilter, model_id: str) -> str | None:
    view = create_job_view(service, job_id, replace(filters, scale=None))
    return model_details.describe_model_exclusions(view, model_id)


def compute_forecast_sections(
    service: Service, hub_id: int, revision: int, model: str, output: OutputType, filters: ReportFilter, labels: str
) -> list[Section]:
    hub = service.load_hub(hub_id, revision, cached=True)
    return model_details.build_forecast_sections(hub, model, output, filters, json.loads(labels))


def compute_report(service: Service, job_id: UUID, filters: ReportFilter, labels: str) -> reports.Report:
    tables = JobTables(service, job_id)
    kind = KINDS[tables.job.kind]
    headline = [] if reports.has_report_text(set(kind.tables)) else kind.build_headline(tables.finished_job)
    view = create_job_view(service, job_id, filters, labels)
    return reports.build_report(view, set(kind.tables), tables.load_hub(cached=True), headline)
