"""One target and season of a hub, with the standing analyses that cover it. The hub's pages are built from this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
import sqlalchemy as sa

from hubscore.app.pages import fragments
from hubscore.app.pages.analysis_status import AnalysisView, load_analysis_view
from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.pages.fragments import RankingRequest, RankingResult
from hubscore.app.pages.hub_state import HubOutline, ModelRoles, TargetOutline
from hubscore.app.pages.page import Page, encode_labels, merge_filter_options, resolve_scale
from hubscore.app.store import analyses, history, rejected_files
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.jobs import Job, get_job
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.columns import format_value
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.jobs.scales import get_job_scale, list_scales
from hubscore.engine.reports.content import Section
from hubscore.engine.reports.descriptions import describe_job_filters, format_scale
from hubscore.engine.reports.filters import ALL_SEASONS, FilterOptions, Labels, ReportFilter
from hubscore.engine.reports.rankings import Ranking, describe_rankings
from hubscore.schemas.hubs import RejectedFile

type RankingSource = tuple[str, str | None]  # a table, and the option that the preferred analysis has

SKILL: RankingSource = ("scores", None)
IMPORTANCE: RankingSource = ("importance", None)
DROPS: RankingSource = ("importance", "additions")
ADDITIONS: RankingSource = ("additions", "additions")


@dataclass(frozen=True)
class HubView:
    hub: StoredHub
    loader: PageDataLoader
    outline: HubOutline
    labels: Labels
    analyses: list[AnalysisView]
    filters: ReportFilter  # as requested, with the displayed target
    shown: ReportFilter  # with the displayed season and scale too
    seasons: dict[str, list[str]]  # the target's rounds in each

    @classmethod
    async def load(
        cls,
        loader: PageDataLoader,
        hub: StoredHub,
        filters: ReportFilter,
        model: str | None = None,
        is_scored: bool = True,
    ) -> HubView:
        """Load the view. The default target is the largest one that `model` forecasts and an analysis covers.

        The default season is the latest, or with `is_scored` the latest with scored tasks, but never one after the
        last that `model` took part in.
        """
        outline, labels = await loader.load_outline(hub.revision)
        analysis_views = await loader.run_query(
            lambda c: [load_analysis_view(c, analysis) for analysis in analyses.list_analyses(c, hub)]
        )
        view = cls(hub, loader, outline, labels, analysis_views, filters, filters, {})
        if filters.target is None or filters.target not in outline.targets:
            candidates = [replace(view, filters=replace(filters, target=name)) for name in outline.targets]
            view = min(candidates, key=lambda v: (model not in (None, *v.target.last_rounds), not v.jobs), default=view)
        filters, seasons, default = view.filters.order_round_range(view.target.rounds), view.target.seasons, None
        if (job := view.ranking_job) and is_scored:
            if SEASON_COLUMN in job.summary["task_columns"]:  # such a column replaces the seasons of rounds
                table = await loader.load_fragment(job, fragments.compute_table_outline, job.id, filters.target)
                seasons = dict.fromkeys(table.seasons, view.target.rounds)
            if filters.season not in (ALL_SEASONS, *seasons):
                names = {_get_job_season(job, name, rounds): name for name, rounds in seasons.items()}
                found = await loader.load_fragment(
                    job, fragments.find_scored_season, job.id, filters.target, tuple(names)
                )
                default = names[found] if found else None
        last_round = view.target.last_rounds.get(model or "")
        own_season = next((name for name in reversed(seasons) if last_round in seasons[name]), None)
        default = next((name for name in seasons if name in (default, own_season)), None)
        shown = replace(
            filters.resolve_season(seasons, default), scale=resolve_scale(job, filters.scale) if job else None
        )
        return replace(view, filters=filters, shown=shown, seasons=seasons)

    @property
    def target(self) -> TargetOutline:
        return self.outline.targets.get(self.filters.target) or TargetOutline(None, [], [], {}, {})

    @property
    def season_rounds(self) -> tuple[str, ...]:
        return tuple(self.seasons.get(self.shown.season_name or "", self.target.rounds))

    @property
    def selected_rounds(self) -> tuple[str, ...]:
        """The season's rounds from the first selected to the last, or all of them if that selects none."""
        rounds = pl.Series("round", self.season_rounds, pl.String).to_frame()
        filters, roles = replace(self.shown, season=None), ColumnRoles("round", None, tuple(self.target.rounds))
        return tuple(filters.filter_rows(rounds, roles)["round"]) or self.season_rounds

    def find_analysis(self, kind: str, option: str | None = None) -> AnalysisView | None:
        """Return the analysis of `kind` that covers the target.

        It prefers one with results, then one with `option` set, and for an option LOMO, then one named `kind`.
        """

        def covers_target(view: AnalysisView) -> bool:
            if not view.job:
                return True
            job_targets = view.job.request.get("filter", {}).get(self.outline.target_column)
            if isinstance(job_targets, list) and self.filters.target not in set(map(format_value, job_targets)):
                return False
            return view.job.summary["output_type"] in self.target.output_types

        def get_sort_key(view: AnalysisView) -> tuple[bool, ...]:
            request = view.job.request if view.job else {}
            is_lasomo = request.get("importance_algorithm") == "lasomo"
            return not view.job, not request.get(option or ""), bool(option) and is_lasomo, view.name != kind

        candidates = [view for view in self.analyses if view.analysis.request["kind"] == kind and covers_target(view)]
        return min(candidates, key=get_sort_key, default=None)

    def find_job(self, kind: str, option: str | None = None) -> Job | None:
        return analysis.job if (analysis := self.find_analysis(kind, option)) else None

    @property
    def ranking_job(self) -> Job | None:
        """The job that decides the default season and scale."""
        return self.find_job("scores") or self.find_job("importance")

    @property
    def jobs(self) -> dict[str, Job]:
        """The jobs that the target's pages show, by the name of their analysis."""
        choices = (SKILL, IMPORTANCE, DROPS, ("ensemble", None))
        return {view.name: view.job for choice in choices if (view := self.find_analysis(*choice)) and view.job}

    def get_job_filters(self, job: Job) -> ReportFilter:
        """Return the filters with which to rank the job's models."""
        season = self.shown.season and _get_job_season(job, self.shown.season, self.season_rounds)
        return replace(self.shown, plot_location=None, season=season, scale=resolve_scale(job, self.shown.scale))

    async def load_roles(self) -> ModelRoles:
        arguments = self.hub.id, self.hub.revision, self.filters.target, self.selected_rounds
        return await self.loader.load_fragment(self.hub.revision, fragments.compute_roles, *arguments)

    async def load_refusals(self) -> list[RejectedFile]:
        return await self.loader.run_query(lambda connection: rejected_files.list_rejections(connection, self.hub.id))

    async def load_rankings(self, *sources: RankingSource) -> list[RankingResult]:
        """Rank the models of each source."""
        results: dict[int, RankingResult] = {}
        requests: dict[int, tuple[Job, RankingRequest]] = {}
        for index, (table, option) in enumerate(sources):
            kind = "scores" if table == "scores" else "importance"
            if not (analysis := self.find_analysis(kind, option)) or not (job := analysis.job):
                subject = f"this target's {' or '.join(self.target.output_types)} forecasts"
                results[index] = RankingResult(cause=f"No standing {kind} analysis has results for {subject}.")
            elif table == "additions" and not job.request.get(table):
                results[index] = RankingResult(cause=describe_missing_option(analysis, table), is_refused=True)
            else:
                requests[index] = job, RankingRequest(job.id, table, self.get_job_filters(job))
        if requests:
            results |= zip(requests, await self._run_requests(*requests.values()), strict=True)
        return [results[index] for index in range(len(sources))]

    async def _run_requests(self, *requests: tuple[Job, RankingRequest]) -> list[RankingResult]:
        jobs, arguments = [job for job, _ in requests], tuple(request for _, request in requests)
        labels, baseline = encode_labels(self.labels), self.outline.baseline
        return await self.loader.load_fragment(jobs, fragments.compute_rankings, arguments, labels, baseline)

    async def add_changes(self, kind: str, ranking: Ranking | None) -> Ranking | None:
        """Add to a ranking by the analysis of `kind` its changes since the previous round of the season, if known."""
        if not (ranking and (analysis := self.find_analysis(kind)) and analysis.job):
            return ranking

        def read_previous_run(connection: sa.Connection) -> tuple[history.HistoryEntry, pl.DataFrame] | None:
            entry = history.find_previous_entry(connection, analysis.analysis)
            return (entry, history.load_aggregate(connection, analysis.analysis.id, entry.round)) if entry else None

        previous_run = await self.loader.run_query(read_previous_run)
        if not previous_run or previous_run[0].round not in self.season_rounds:
            return ranking
        (entry, previous), filters = previous_run, self.get_job_filters(analysis.job)
        previous = ReportFilter(filters.target).filter_rows(previous, ColumnRoles(None, self.outline.target_column))
        labelled = previous.select("season", "scale").unique().rows() if "scale" in previous else []
        if not filters.is_narrowed and labelled == [(filters.season_name, filters.scale)]:
            return ranking.add_changes(previous, entry.round)
        # History has one aggregate per target. Any other needs the previous job's rows, if they are retained.
        job = await self.loader.run_query(lambda c: entry.job_id and get_job(c, entry.job_id))
        if not job or get_job_scale(job.request) != filters.scale:
            return ranking
        (result,) = await self._run_requests(
            (job, RankingRequest(job.id, kind, self.get_job_filters(job), has_intervals=False))
        )
        return ranking.add_changes(result.ranking.table, entry.round) if result.ranking else ranking

    def build_page(self, sections: list[Section], results: Sequence[RankingResult] = (), **fields: Any) -> Page:
        """Build a page of the hub. `results` are its rankings, which determine its scope, scale and filter options."""
        options = merge_filter_options(
            [*(result.options for result in results), fields.pop("options", FilterOptions())]
        )
        options = replace(
            options,
            targets=list(filter(None, self.outline.targets)),
            rounds=list(self.season_rounds),
            seasons=list(self.seasons),
        )
        rankings: list[Ranking] = [result.ranking for result in results if result.ranking]
        if results and (job := self.ranking_job):
            options = replace(options, scales=list_scales(job.request))
            scales = dict.fromkeys(ranking.scale for ranking in rankings) or [format_scale(self.shown.scale)]
            ranked_jobs = {name: job for name, job in self.jobs.items() if job.kind != "ensemble"}
            clauses = [
                f"{text} ({name})" for name, job in ranked_jobs.items() for text in describe_job_filters(job.request)
            ]
            fields |= {"scale": " and ".join(scales), "scope": describe_rankings(rankings, self.labels, clauses)}
        notices = [*(view.notice for view in self.analyses if view.notice), *fields.pop("notices", ())]
        title = fields.pop("title", self.hub.name)
        return Page(
            self.hub.name, title, self.filters, self.shown, options, self.labels, sections, notices=notices, **fields
        )


def _get_job_season(job: Job, season: str, rounds: Sequence[str]) -> str:
    """Return the job's name for the hub's `season`, which has `rounds`. A new year renames 2026 to 2026/27."""
    seasons = job.summary.get("evaluation", {}).get("seasons", {})
    if season in (ALL_SEASONS, *seasons) or SEASON_COLUMN in job.summary["task_columns"]:
        return season
    return next(
        (name for name, bounds in seasons.items() if bounds["from"] in rounds or bounds["to"] in rounds), season
    )


def describe_missing_option(analysis: AnalysisView, option: str) -> str:
    if analysis.analysis.request.get(option) and not analysis.analysis.stale:
        return f"The analysis {analysis.name} left out its {option}, since the run would have exceeded the job limits."
    return f"The analysis {analysis.name} does not compute this. Set its option {option} to true."
