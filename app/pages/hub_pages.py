"""A hub's own pages: the overview with the season's answers, and the four pages that have the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import polars as pl

from hubscore.app.pages import fragments
from hubscore.app.pages.analysis_status import describe_job
from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.pages.exclusions import build_exclusions_section
from hubscore.app.pages.fragments import RankingResult
from hubscore.app.pages.hub_state import ModelRoles
from hubscore.app.pages.hub_view import ADDITIONS, DROPS, IMPORTANCE, SKILL, HubView, describe_missing_option
from hubscore.app.pages.page import Page, encode_labels
from hubscore.app.pages.submission_files import list_recipes, load_hub_files
from hubscore.app.pages.submission_status import SubmissionStatus, get_refused_rounds
from hubscore.app.pages.urls import build_hub_path
from hubscore.app.service import executor
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.jobs.ensemble.options import TRAINED_RECIPE
from hubscore.engine.reports import membership, rankings
from hubscore.engine.reports.agreement import build_agreement_section, summarize_agreement
from hubscore.engine.reports.content import Column, KeyStat, ReportTable, Section
from hubscore.engine.reports.ensembles import CURRENT_ENSEMBLE_TITLE
from hubscore.engine.reports.filters import ReportFilter
from hubscore.schemas.formatting import format_count, join_names
from hubscore.schemas.hubs import RejectedFile

_OVERVIEW_MODEL_COUNT = 10


async def build_hub_page(loader: PageDataLoader, hub: StoredHub, filters: ReportFilter, tab: str) -> Page:
    """Build the page `tab`, one of `urls.TABS`."""
    # A new season has an ensemble and submissions before it has scores.
    view = await HubView.load(loader, hub, filters, is_scored=tab not in ("ensemble", "data"))
    if not view.outline.targets and tab != "data":
        return view.build_page([Section("No forecasts yet", ["Send some with hubscore push."])], tab=tab)
    builders = {
        "": _build_overview,
        "leaderboard": _build_leaderboard_page,
        "membership": _build_membership_page,
        "ensemble": _build_ensemble_page,
        "data": _build_data_page,
    }
    return replace(await builders[tab](view), tab=tab)


@dataclass(frozen=True)
class _Membership:
    """The evidence on changes to the ensemble's members."""

    additions: RankingResult
    drops: RankingResult
    pairs: pl.DataFrame | str  # or the reason that there are none
    roles: ModelRoles

    @classmethod
    async def load(cls, view: HubView, drops: RankingResult, additions: RankingResult) -> _Membership:
        additions = additions if drops.ranking else replace(drops, is_refused=True)
        pairs: pl.DataFrame | str = drops.cause
        if drops.ranking and (analysis := view.find_analysis("importance", "pairs")) and (job := analysis.job):
            pairs = describe_missing_option(analysis, "pairs")
            if job.request.get("pairs"):
                filters = replace(view.get_job_filters(job), horizons=(), locations=())
                pairs = await view.loader.load_fragment(job, fragments.compute_pairs, job.id, filters)
        return cls(additions, drops, pairs, await view.load_roles())

    def build_stats(self) -> list[KeyStat]:
        add = membership.summarize_change(self.additions.ranking, True, self.roles.members)
        drop = membership.summarize_change(self.drops.ranking, False, self.roles.former_members)
        return [
            _build_unknown_stat(add.name, self.additions.cause, "membership") if self.additions.is_refused else add,
            drop if self.drops.ranking else _build_unknown_stat(drop.name, self.drops.cause, "membership"),
            _build_unknown_stat(membership.ALIKE_TITLE, self.pairs, "membership")
            if isinstance(self.pairs, str)
            else membership.summarize_pairs(self.pairs),
        ]

    def build_sections(self, filters: ReportFilter) -> list[Section]:
        if not self.drops.ranking:
            return [Section("Membership", [self.drops.cause])]
        additions = membership.build_additions_section(self.additions.ranking, self.roles.members)
        return [
            replace(additions, notes=[self.additions.cause]) if self.additions.is_refused else additions,
            membership.build_drops_section(self.drops.ranking, self.roles.former_members),
            Section(membership.PAIRS_TITLE, [self.pairs])
            if isinstance(self.pairs, str)
            else membership.build_pairs_section(self.pairs, self.drops.ranking, filters),
        ]

    @property
    def algorithm(self) -> str:
        return self.drops.ranking.algorithm if self.drops.ranking else "lomo"


def _build_unknown_stat(name: str, cause: str, tab: str) -> KeyStat:
    return KeyStat(name, "Not known", cause, tab=tab)


async def _build_overview(view: HubView) -> Page:
    skill, drops, additions = await view.load_rankings(SKILL, DROPS, ADDITIONS)
    evidence = await _Membership.load(view, drops, additions)
    # What concerns this week is of the latest season, even if that has no scores yet.
    current = await HubView.load(view.loader, view.hub, view.filters, is_scored=False)
    refused, agreement = await view.load_refusals(), await _load_agreement(view)
    best, sections = _build_unknown_stat("Best model", skill.cause, "leaderboard"), []
    if skill.ranking:
        best = rankings.summarize_best_model(skill.ranking, evidence.roles.labels, evidence.roles.ineligible)
        top = replace(skill.ranking, table=skill.ranking.table.head(_OVERVIEW_MODEL_COUNT))
        table = replace(rankings.build_leaderboard(top, None, evidence.roles.labels), title="The leading models")
        link = {
            f"All {format_count(len(skill.ranking.table), 'model')}, with their importance": build_hub_path(
                view.hub.name, view.filters, "leaderboard"
            )
        }
        sections.append(Section("Top of the leaderboard", [], [table], links=link))
    if agreement["round"].n_unique() > 1:
        sections.append(build_agreement_section(agreement, with_table=False))
    stats = [
        best,
        *evidence.build_stats(),
        await _load_file_stat(current),
        (await _load_submission_status(current, refused)).stat,
        summarize_agreement(agreement),
        _build_data_stat(await _load_observation_sources(view), refused),
    ]
    return view.build_page(
        sections, [skill, evidence.drops], stats=stats, stats_title="The answers", algorithm=evidence.algorithm
    )


async def _build_leaderboard_page(view: HubView) -> Page:
    results, roles = await view.load_rankings(SKILL, IMPORTANCE), await view.load_roles()
    skill = await view.add_changes("scores", results[0].ranking)
    importance = await view.add_changes("importance", results[1].ranking)

    def build_section() -> Section:
        causes = list(dict.fromkeys(result.cause for result in results if result.cause))
        if not (skill or importance):
            return Section("Skill and importance", causes)
        table = rankings.build_leaderboard(skill, importance, roles.labels)
        if since := (skill and skill.previous_round) or (importance and importance.previous_round):
            table = replace(table, caption=f"{table.caption} Changes are since the round {since}.")
        charts = list(rankings.build_ranking_charts(skill, importance))
        if skill and importance:
            charts += rankings.build_scatter_chart(
                skill.table, importance, "each member's own relative skill", "relative skill"
            )
        notes = [f"There is no {'importance' if skill else 'skill'} to show. {cause}" for cause in causes]
        return Section("Skill and importance", notes, [table, *rankings.build_dominant_task_table(importance), *charts])

    section = await executor.run_in_thread(executor.COMPUTE_THREADS, build_section)
    algorithm = importance.algorithm if importance else "lomo"
    return view.build_page(
        [section], results, algorithm=algorithm, links=_build_report_links(view, "scores", "importance")
    )


async def _build_membership_page(view: HubView) -> Page:
    evidence = await _Membership.load(view, *await view.load_rankings(DROPS, ADDITIONS))
    sections = await executor.run_in_thread(executor.COMPUTE_THREADS, evidence.build_sections, view.shown)
    stats = [replace(stat, tab=None) for stat in evidence.build_stats()] if evidence.drops.ranking else []
    return view.build_page(
        sections, [evidence.drops], stats=stats, stats_title="Membership", algorithm=evidence.algorithm
    )


async def _build_ensemble_page(view: HubView) -> Page:
    agreement = build_agreement_section(await _load_agreement(view))
    if not (job := view.find_job("ensemble")):
        note = (
            f"No standing ensemble analysis has results for this target's {' or '.join(view.target.output_types)} "
            "forecasts."
        )
        return view.build_page([Section("Ensemble", [note]), agreement])
    filters, labels = (
        replace(view.get_job_filters(job), scale=None, plot_location=view.shown.plot_location),
        encode_labels(view.labels),
    )
    report = await view.loader.load_fragment(job, fragments.compute_report, job.id, filters, labels)
    sections, latest_round = list(report.sections), next(reversed(view.target.rounds), None)
    if report.round == latest_round and job.revision == view.hub.revision and sections[0].blocks:
        sections[0] = replace(sections[0], title=CURRENT_ENSEMBLE_TITLE)
    round_ = report.round or next(reversed(view.selected_rounds), None)
    files = await load_hub_files(view.loader, view.hub, job, round_, latest_round)
    return view.build_page(
        [files, *sections, agreement], options=report.options, links=_build_report_links(view, "ensemble")
    )


async def _build_data_page(view: HubView) -> Page:
    refused, sources = await view.load_refusals(), await _load_observation_sources(view)
    sections = [build_exclusions_section("Refusals and exclusions", view.jobs, refused)]
    if view.outline.targets:
        sections[:0] = (await _load_submission_status(view, refused)).section, _build_observation_section(sources)
    about = [*view.outline.about, *((f"Analysis {name}", describe_job(job)) for name, job in view.jobs.items())]
    links = {**_build_report_links(view), "The hub as JSON": f"/v1/hubs/{view.hub.name}"}
    return view.build_page(sections, about=about, links=links)


def _build_report_links(view: HubView, *kinds: str) -> dict[str, str]:
    """Link the reports of the analyses of `kinds`, or by default of all."""
    names = [run.name for run in view.analyses if run.job and (not kinds or run.job.kind in kinds)]
    query = "".join(build_hub_path(view.hub.name, view.filters).partition("?")[1:]) if kinds else ""
    return {f"Report of {name}": f"/v1/hubs/{view.hub.name}/analyses/{name}/report{query}" for name in names}


async def _load_agreement(view: HubView) -> pl.DataFrame:
    arguments = view.hub.id, view.hub.revision, view.filters.target, view.selected_rounds
    return await view.loader.load_fragment(view.hub.revision, fragments.compute_agreement, *arguments)


async def _load_observation_sources(view: HubView) -> pl.DataFrame:
    arguments = view.hub.id, view.hub.revision, view.filters.target
    return await view.loader.load_fragment(view.hub.revision, fragments.compute_observation_sources, *arguments)


async def _load_submission_status(view: HubView, refused: Sequence[RejectedFile]) -> SubmissionStatus:
    arguments = view.hub.id, view.hub.revision, view.filters.target, view.selected_rounds, get_refused_rounds(refused)
    return await view.loader.load_fragment(view.hub.revision, fragments.compute_submission_status, *arguments)


async def _load_file_stat(view: HubView) -> KeyStat:
    if not (job := view.find_job("ensemble")):
        return _build_unknown_stat("Ensemble", "No standing ensemble analysis has results for this target.", "ensemble")
    recipe, target, rounds = list_recipes(job)[0], view.filters.target, view.selected_rounds
    details = [await view.loader.load_fragment(job, fragments.compute_backtest_summary, job.id, target, recipe)]
    if loss := recipe == TRAINED_RECIPE and (target or "") in job.summary.get("trained_losses", {}):
        details.append("It has clearly lost to equal.")
    if rounds[-1:] == (job.summary["latest_round"],) and (outliers := job.summary["latest_outliers"]):
        details.append(f"Outliers: {join_names(outliers, 2)}.")
    name = "Latest file" if list(rounds[-1:]) == view.target.rounds[-1:] else f"File of {rounds[-1]}"
    return KeyStat(name, recipe, " ".join(details), "bad" if loss else None, "ensemble")


def _build_data_stat(sources: pl.DataFrame, refused: Sequence[RejectedFile]) -> KeyStat:
    detail = f"Refused: {format_count(len(refused), 'file')}." if refused else "No file has been refused."
    if sources.is_empty():
        return KeyStat(
            "Observations", "none", f"There are no observations, so nothing can be scored. {detail}", "bad", "data"
        )
    if not (until := max(sources["until"].drop_nulls(), default=None)):
        return KeyStat("Observed up to", "undated", detail, tab="data")
    age = f"{format_count(days, 'day')} ago. " if (days := (date.today() - until).days) > 0 else ""
    return KeyStat("Observed up to", str(until), age + detail, tab="data")


def _build_observation_section(sources: pl.DataFrame) -> Section:
    context = {"season": "all seasons", "scale": ""}
    if sources.is_empty():
        return Section(
            "Observations", ["There are no observations of this target, so nothing can be scored."], context=context
        )
    columns = [Column("source", "Source", "text"), Column("until", "Latest date", "text")]
    columns += [Column("n_locations", "Locations on that date"), Column("as_of", "Last revised", "text")]
    table = ReportTable.from_frame("Sources", "", sources, [*columns, Column("n", "Values")])
    return Section("Observations", [], [table], context=context)
