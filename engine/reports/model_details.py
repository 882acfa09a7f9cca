"""Report sections for one model: skill and importance breakdowns, forecasts and calibration."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.packed import unpack_forecasts
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.ingestion.reserved_columns import get_result_task_columns
from hubscore.engine.jobs.importance.compute import ImportanceSummary
from hubscore.engine.reports.content import UNSCALED, Chart, Column, KeyStat, ReportTable, Section
from hubscore.engine.reports.descriptions import EXCLUSION_DESCRIPTIONS, capitalize, format_metric
from hubscore.engine.reports.figures import models, series
from hubscore.engine.reports.filters import JobView, Labels, ReportFilter, apply_labels, get_hub_roles
from hubscore.engine.reports.forecasts import build_forecast_chart, build_location_selector, compute_calibration_curve
from hubscore.engine.reports.rankings import (
    IMPORTANCE_HEADING,
    Ranking,
    build_coverage_columns,
    build_estimate_columns,
    format_skill_heading,
    join_aggregates,
    take_extremes,
)
from hubscore.engine.reports.verdicts import describe_interval, describe_verdict
from hubscore.schemas.options import PROBABILITY_TYPES, OutputType

Breakdowns = Mapping[str, pl.DataFrame]
_TITLES = {"round": "When", "location": "Where", "horizon": "How far ahead"}
_N_EXTREME_TASKS = 5  # at each end of the ranking
_N_EXTREME_LOCATIONS = 8


def build_model_stats(
    model: str, skill: Ranking | None, importance: Ranking | None, additions: Ranking | None, absence: str
) -> Iterator[KeyStat]:
    """Yield a model's key statistics. `absence` says why it has no importance, and is shown if it has none."""
    if skill and (row := skill.find_row(model)):
        verdict = {
            "good": "It is clearly better than the typical model.",
            "bad": "It is clearly worse than the typical model.",
        }
        detail = [
            _describe_rank(skill, row),
            describe_interval(row, ratio=True),
            verdict.get(row["tone"], "Lower is better; 1 is typical."),
        ]
        value = models.format_estimate(row["value"], ratio=True)
        yield KeyStat(
            f"Relative {format_metric(skill.metric or '')}", value, " ".join(filter(None, detail)), row["tone"]
        )
    if importance and (effect := importance.find_row(model)):
        detail = [_describe_rank(importance, effect), describe_interval(effect), describe_verdict(importance, effect)]
        value = models.format_estimate(effect["value"], ratio=False)
        yield KeyStat(
            f"Importance ({importance.algorithm.upper()})", value, " ".join(filter(None, detail)), effect["tone"]
        )
    else:
        yield KeyStat("Importance", "none", absence)
    if additions and (effect := additions.find_row(model)):
        detail = [describe_interval(effect), describe_verdict(additions, effect, is_addition=True)]
        value = models.format_estimate(effect["value"], ratio=False)
        yield KeyStat("Gain if added", value, " ".join(filter(None, detail)), effect["tone"], "membership")
    if skill and (row := next(skill.table.filter(model_id=model).iter_rows(named=True), None)):
        if (coverage := row.get("interval_coverage_95")) is not None:
            yield KeyStat("95% coverage", f"{coverage:.0%}", "The share of observations inside its 95% intervals.")
        yield KeyStat("Tasks scored", f"{row['n']:,}", f"{row['coverage']:.0%} of those that any model forecast.")


def _describe_rank(ranking: Ranking, row: Mapping[str, Any]) -> str:
    return f"Rank {row['rank']} of {ranking.table['rank'].count()}." if row["rank"] else "Too few tasks for a rank."


def describe_model_exclusions(view: JobView, model: str) -> str | None:
    """Say why the job left out the model's forecasts of the selected tasks, or return None if it left out none."""
    counts = view.get_rows("exclusions").filter(model_id=model)["reason"].value_counts(sort=True)
    reasons = [
        f"{count:,} of its forecasts {EXCLUSION_DESCRIPTIONS.get(reason, reason)}" for reason, count in counts.rows()
    ]
    return "; ".join(reasons) + "." if reasons else None


def build_breakdown_sections(
    model: str, skill: Breakdowns, importance: Breakdowns, metric: str | None, labels: Labels
) -> Iterator[Section]:
    for axis, title in _TITLES.items():
        frames = (tables[axis].filter(model_id=model) if axis in tables else None for tables in (skill, importance))
        scores, effects = (None if rows is None or rows.is_empty() else rows for rows in frames)
        if (primary := scores if effects is None else effects) is None:
            continue
        key = primary.columns[0]
        rows = join_aggregates(key, scores, effects)
        rows = rows.with_columns(label=apply_labels(rows[key], labels))
        columns = [
            Column("label", capitalize(axis), "text"),
            *build_estimate_columns("i_", "Value", IMPORTANCE_HEADING, "signed_percent"),
            Column("s_value", "Skill", "ratio", format_skill_heading(metric)),
            Column("s_rank", "Rank", group=format_skill_heading(metric)),
            *build_coverage_columns([] if scores is None else scores.columns, "s_"),
            Column("i_score" if scores is None else f"s_{metric}", f"Mean {format_metric(metric or 'score')}"),
            Column("n", "Tasks"),
        ]
        if axis == "location":
            rows = rows.sort(pl.col("s_value") if effects is None else -pl.col("i_value"), nulls_last=True)
        charts = [
            _build_breakdown_chart(axis, frame.drop_nulls("value"), labels, ratio)
            for frame, ratio in ((effects, False), (scores, True))
            if frame is not None and frame["value"].count()
        ]
        table = ReportTable.from_frame(f"By {axis}", "", rows, columns)
        yield Section(title, _summarize_effects(axis, effects, labels), [*charts, table])


def _summarize_effects(axis: str, effects: pl.DataFrame | None, labels: Labels) -> list[str]:
    if effects is None or not len(rows := effects.drop_nulls("value").sort("value")):
        return []
    names, values = apply_labels(rows.to_series(), labels), rows["value"]
    text = f"Its importance was above zero in {(values > 0).sum()} of {len(rows)} {axis}s."
    for i, extreme, applies in ((-1, "highest", values[-1] > 0), (0, "lowest", values[0] < 0)):
        where = f"in {'location ' * names[i].isdigit()}{names[i]}" if axis == "location" else f"at {axis} {names[i]}"
        text += f" It was {extreme} {where} ({values[i]:+.1%})." * applies
    return [text]


def _build_breakdown_chart(axis: str, rows: pl.DataFrame, labels: Labels, ratio: bool) -> Chart:
    measure, key = "Skill" if ratio else "Importance", rows.columns[0]
    title, caption = (f"{measure} by {axis}", "Below 1 is better." if ratio else "Above zero, it helped the ensemble.")
    label = "relative skill" if ratio else "importance"
    if axis == "round":
        points = rows.select(x=key, y="value").drop_nulls()
        if ratio:
            return Chart(title, caption, series.plot_ratios_by_round({"skill": points}, label))
        return Chart(title, caption, series.plot_fractions_by_round(points, label))
    if axis == "location":
        if len(rows) > 2 * _N_EXTREME_LOCATIONS:
            caption += f" The best and the worst {_N_EXTREME_LOCATIONS}; the table has all."
        rows = take_extremes(rows.sort("value", descending=not ratio), _N_EXTREME_LOCATIONS)
    rows = rows.with_columns(label=f"{axis} " * (axis == "horizon") + apply_labels(rows[key], labels))
    return Chart(title, caption, models.plot_estimates(rows, label, ratio, "label"))


def build_extreme_tasks_section(view: JobView[ImportanceSummary], model: str) -> Iterator[Section]:
    """Yield a section with the tasks where `model` has its highest and lowest importance."""
    rows = view.get_evaluated_rows("importance").rows.filter(model_id=model)
    rows = rows.drop_nulls("importance").sort(-pl.col("importance"))
    if rows.is_empty():
        return
    rows = take_extremes(rows, _N_EXTREME_TASKS)
    name, target = format_metric(view.job.summary["metric"]), view.get_axes("importance").target_column
    tasks = [column for column in get_task_columns(get_result_task_columns(rows.columns)) if column != target]
    rows = rows.with_columns(apply_labels(rows[column], view.labels) for column in tasks)
    columns = [Column(column, capitalize(column.replace("_", " ")), "text") for column in tasks]
    columns += [Column("importance", f"{capitalize(name)} saved"), Column("score", f"Its {name}")]
    columns.append(Column("ensemble_score", f"Ensemble's {name}"))
    caption = f"How much lower the ensemble's {name} was with this model. Below zero, the model hurt."
    if view.job.request.get("importance_algorithm") == "lasomo":
        caption = caption.replace("the ensemble's", "the average sub-ensemble's")
    yield Section("Best and worst tasks", [], [ReportTable.from_frame("Largest effects", caption, rows, columns)])


def build_forecast_sections(
    hub: Hub, model: str, output_type: OutputType, filters: ReportFilter, labels: Labels
) -> list[Section]:
    """Build the sections for a model's forecasts and its calibration, compared with the published ensemble's."""
    config, axes = hub.config, get_hub_roles(hub)
    # The inventory lacks a task column named `season`, so only the forecasts can be filtered by one.
    entry_filters = replace(filters, season=None) if SEASON_COLUMN in config.columns else filters

    def read_forecasts(name: str) -> pl.DataFrame:
        predicates = [pl.col("model_id") == name, pl.col("output_type") == output_type]
        entries = entry_filters.filter_rows(hub.inventory.filter_entries(*predicates).entries, axes)
        inventory = replace(hub.inventory, entries=entries)
        return unpack_forecasts(filters.filter_rows(hub.read_forecasts(inventory, predicates), axes))

    def compute_curve(forecasts: pl.DataFrame) -> pl.DataFrame:
        return compute_calibration_curve(filters.drop_excluded_rows(forecasts, axes).rows, hub)

    title = "Forecasts and what happened"
    if (rows := read_forecasts(model)).is_empty():
        return [Section(title, [f"It has no {output_type} forecast for this choice."], context=UNSCALED)]
    selector = build_location_selector(rows, filters, labels)
    sections = [
        Section(title, [], [build_forecast_chart(rows, hub, selector, config.round_column)], selector, context=UNSCALED)
    ]
    if output_type in ("mean", "median") or (curve := compute_curve(rows)).is_empty():
        return sections
    lines, published = {model: curve}, config.published_model
    if published and published != model and len(ensemble_rows := read_forecasts(published)):
        lines[published] = compute_curve(ensemble_rows)
    x_title, y_title = "quantile level", "observations below it"
    caption = "On the dotted line is ideal. Above it the forecasts ran high, below it low; flatter is overconfident."
    if output_type in PROBABILITY_TYPES:
        x_title, y_title = "stated chance", "came true"
        caption = "On the dotted line is ideal; flatter is overconfident."
    columns = [Column(key, f"{capitalize(text)}, %", "fine_percent") for key, text in (("x", x_title), ("y", y_title))]
    table = ReportTable.from_frame("Calibration in numbers", "", curve, [*columns, Column("n", "Cases")])
    chart = Chart("Stated against observed", caption, series.plot_calibration(lines, x_title, y_title))
    return [*sections, Section("Calibration", [], [chart, table], context=UNSCALED)]
