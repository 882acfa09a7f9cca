"""The web pages' charts as plotly figures, for notebooks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

lazy from plotly.graph_objects import Figure

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.result import Result
from hubscore.engine.library.inputs import IMPORTANCE_COLUMNS, Frame, to_result_table
from hubscore.engine.reports.content import Chart, Section
from hubscore.engine.reports.descriptions import format_season
from hubscore.engine.reports.figures.layout import escape_text
from hubscore.engine.reports.filters import ALL_SEASONS, JobView, ReportFilter, TableOutline
from hubscore.engine.reports.model_details import build_breakdown_sections, build_forecast_sections
from hubscore.engine.reports.rankings import compute_importance_breakdowns, compute_skill_breakdowns
from hubscore.engine.reports.report import build_report, get_main_table
from hubscore.engine.scoring.metrics import is_metric, parse_nominal_coverage
from hubscore.schemas.errors import InvalidInputError

_TITLE_HEIGHT = 50  # pixels, with a legend


def charts(
    result: Result[Any] | Frame,
    hub: Hub | None = None,
    *,
    model_id: str | None = None,
    target: str | None = None,
    season: str | None = None,
    first_round: str | date | None = None,
    last_round: str | date | None = None,
    horizons: Sequence[int] = (),
    locations: Sequence[str] = (),
    place: str | None = None,
) -> dict[str, Figure]:
    """Return the charts of a result's report, or of one model's page.

    Args:
        result: The return value of `run_job`, `score` or `model_importance`.
        hub: The result's hub, which adds observations, location names and the baseline.
        model_id: The model whose page to chart instead of the report.
        target: The target to chart. Defaults to the one with the most rows.
        season: The season to chart, or "all". Defaults to the latest with scored tasks.
        first_round: The first round to include.
        last_round: The last round to include.
        horizons: The horizons to include. Defaults to all.
        locations: The locations to include. Defaults to all.
        place: The location whose forecasts are plotted. Defaults to the largest.

    Returns:
        Plotly figures by title.

    Example:
        >>> from hubscore.engine import model_importance, synthetic_hub
        >>> figures = charts(model_importance(*synthetic_hub()), horizons=[1])
        >>> "Importance by round" in figures
        True
    """
    result = result if isinstance(result, Result) else _wrap_in_result(result)
    rounds = (None if round_ is None else str(round_) for round_ in (first_round, last_round))
    location_ids = (locations,) if isinstance(locations, str) else tuple(locations)
    scope = ReportFilter(target, next(rounds), next(rounds), tuple(map(str, horizons)), location_ids, place, season)
    if main := get_main_table(result.tables):
        axes = ColumnRoles.from_summary(result.summary, result.tables[main].columns)
        outline = TableOutline.from_rows(result.tables[main], axes, target)
        if season not in (None, ALL_SEASONS):
            scope = replace(scope, season=axes.resolve_season(result.tables[main], season or ""))
        scope = outline.resolve_filters(scope) if scope.season is None else replace(scope, target=outline.target)
    view = JobView(FinishedJob({}, result.summary, result.tables.__getitem__), scope, hub.config.labels if hub else {})
    if model_id is None:
        sections = build_report(view, set(result.tables), hub, []).sections
    else:
        sections = list(_iter_model_sections(view, set(result.tables), hub, model_id))
    figures = {}
    context = {"target": scope.target or "", "season": format_season(scope.season_name) if scope.season else ""}
    for section in sections:
        for chart in (block for block in section.blocks if isinstance(block, Chart)):
            figures[chart.title] = _to_plotly_figure(chart, [*{**context, **section.context}.values()])
    if not figures:
        filters = "model_id, target, season, rounds, horizons and locations"
        raise InvalidInputError(f"nothing to draw: no scored rows match {filters}")
    return figures


def _to_plotly_figure(chart: Chart, context: Sequence[str]) -> Figure:
    """Convert a chart, with a title above it in place of a page's headings."""
    layout, text = chart.figure["layout"], " · ".join(filter(None, (chart.title, *context)))
    title = {"text": escape_text(text), "font": {"size": 14}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 8}}
    margin = layout["margin"] | {"t": layout["margin"]["t"] + _TITLE_HEIGHT}
    sizes = {"margin": margin, "height": layout["height"] + _TITLE_HEIGHT}
    return Figure(chart.figure["data"], {**layout, **sizes, "title": title, "template": "none"})


def _wrap_in_result(frame: Frame) -> Result:
    """Wrap a job's main table in a `Result`, inferring the summary fields that its columns determine."""
    rows = to_result_table(frame)
    if set(IMPORTANCE_COLUMNS) <= set(rows.columns):
        return Result({"metric": "score"}, {"importance": rows})
    metrics = list(filter(is_metric, rows.columns))
    if not metrics or "model_id" not in rows.columns:
        raise InvalidInputError("result must be a Result, or a job's importance or scores table")
    losses = [m for m in metrics if m != "bias" and not parse_nominal_coverage(m) and (rows[m] >= 0).all()]
    return Result({"main_metric": next(iter(losses), None)}, {"scores": rows})


def _iter_model_sections(view: JobView, tables: set[str], hub: Hub | None, model: str) -> Iterator[Section]:
    if not (table := next((name for name in ("importance", "scores") if name in tables), None)):
        raise InvalidInputError("model_id needs a result with importance or scores")
    skill = compute_skill_breakdowns(view) if table == "scores" else {}
    importance = compute_importance_breakdowns(view, model) if table == "importance" else {}
    yield from build_breakdown_sections(model, skill, importance, None, view.labels)
    if hub:
        default_type = min(hub.inventory.output_types, key=lambda name: name != "quantile")
        output_type = view.job.summary.get("output_type", default_type)
        yield from build_forecast_sections(hub, model, output_type, view.filters, view.labels)
