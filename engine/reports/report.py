"""Assembles a job's report from the tables that it has, so that a new job kind needs no report code."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import polars as pl

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.importance.compute import ImportanceSummary
from hubscore.engine.jobs.kind import HeadlineSection
from hubscore.engine.jobs.scores.job import ScoresSummary
from hubscore.engine.reports.backtests import build_backtest_sections
from hubscore.engine.reports.content import Chart, ReportTable, Section
from hubscore.engine.reports.descriptions import (
    IMPORTANCE_DEFINITIONS,
    describe_importance_method,
    describe_job_filters,
    format_metric,
)
from hubscore.engine.reports.ensembles import build_ensemble_section, build_round_sections
from hubscore.engine.reports.filters import FilterOptions, JobView
from hubscore.engine.reports.membership import build_additions_section, build_pairs_section, compute_pairs
from hubscore.engine.reports.rankings import (
    Ranking,
    build_dominant_task_table,
    build_heatmaps,
    build_leaderboard,
    build_mean_scores_table,
    build_ranking_charts,
    build_scatter_chart,
    compute_importance_breakdowns,
    compute_skill_breakdowns,
    describe_rankings,
    rank_by_importance,
    rank_by_skill,
)
from hubscore.engine.reports.subsets import build_size_section

_PER_TASK_TABLES = ("ensemble", "importance", "scores")


@dataclass(frozen=True)
class Report:
    options: FilterOptions
    scope: str  # describes the tasks that the sections cover, unless they have a scope of their own
    sections: list[Section]
    round: str | None = None  # of the ensemble that is shown


def get_main_table(tables: Collection[str]) -> str | None:
    """Return the table whose tasks define a report's filter options."""
    return next((name for name in _PER_TASK_TABLES if name in tables), None)


def build_report(view: JobView, tables: set[str], hub: Hub | None, headline: list[HeadlineSection]) -> Report:
    """Build the report of a view with resolved filters. `headline` has the text for tables with no description here."""
    texts = [section.text for section in headline if section.table is None]
    if not (main := get_main_table(tables)):
        blocks = [ReportTable.from_all_columns("Result", s.text, s.table) for s in headline if s.table is not None]
        return Report(FilterOptions(), "", [Section("The answer", texts, blocks)])
    options = view.get_filter_options(main)
    if "weights" in tables:
        round_, sections = build_round_sections(view, hub)
        return Report(
            replace(options, excluded_columns=frozenset()), "", [*sections, *build_backtest_sections(view)], round_
        )
    if main == "ensemble":
        sections = [build_size_section(view, texts)] if "evaluation" in tables else []
        sections.append(build_ensemble_section(view, hub, "The ensemble and what happened", view.get_rows(main)))
        return Report(replace(options, excluded_columns=frozenset()), "", sections)
    if main == "scores":
        ranking = rank_by_skill(view, hub.config.baseline_model if hub else None)
        sections = list(_build_skill_sections(view, ranking)) if ranking else []
    else:
        ranking = rank_by_importance(view)
        sections = list(_build_importance_sections(view, ranking)) if ranking else []
    scope = describe_rankings([ranking], view.labels, describe_job_filters(view.job.request))
    return Report(options, scope, sections or [Section("Ranking", [view.explain_no_rows(main)])])


def has_report_text(tables: set[str]) -> bool:
    """Return whether the report for `tables` can be built without the job's headline."""
    return bool(tables & {"importance", "scores"})


def _build_skill_sections(view: JobView[ScoresSummary], ranking: Ranking) -> Iterator[Section]:
    blocks: list[Chart | ReportTable] = [build_leaderboard(ranking, None, {})] if ranking.metric else []
    blocks += [replace(chart, wide=True) for chart in build_ranking_charts(ranking, None)]
    note = "Each model's own forecasts, scored against what was observed. Scores are losses, so lower is better."
    yield Section("Ranking", [note], [*blocks, build_mean_scores_table(ranking)])
    if charts := list(build_heatmaps(ranking, compute_skill_breakdowns(view), view.labels, ratio=True)):
        yield Section("Where and when", [], charts)


def _build_importance_sections(view: JobView[ImportanceSummary], ranking: Ranking) -> Iterator[Section]:
    request, summary = view.job.request, view.job.summary
    note = f"Importance, in {format_metric(summary['metric'])}: {IMPORTANCE_DEFINITIONS[ranking.algorithm]}"
    if request:  # empty in `charts`, whose summary may have only the metric
        note += f" The method is to {describe_importance_method(request, summary['output_type'])}."
        if n_sampled := sum(route["n_tasks"] for route in summary["routes"] if not route["exact"]):
            note += f" For {n_sampled:,} tasks it is estimated by sampling."
    rows = view.get_evaluated_rows("importance").rows.drop_nulls("importance")
    ratios = rows.group_by("model_id").agg(value=pl.sum("score") / pl.sum("ensemble_score"))
    charts = [replace(chart, wide=True) for chart in build_ranking_charts(None, ranking)]
    description = "the model's own score over the ensemble's, on the same tasks"
    charts += build_scatter_chart(ratios, ranking, description, "score ratio")
    yield Section(
        "Ranking", [note], [build_leaderboard(None, ranking, {}), *build_dominant_task_table(ranking), *charts]
    )
    if request.get("additions"):
        yield build_additions_section(rank_by_importance(view, name="additions"))
    if request.get("pairs"):
        yield build_pairs_section(compute_pairs(view), ranking, view.filters)
    if charts := list(build_heatmaps(ranking, compute_importance_breakdowns(view), view.labels, ratio=False)):
        yield Section("Where and when", [], charts)
