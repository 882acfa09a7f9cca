"""Report sections on the ensembles that a job built: their forecasts, and one round's weights and outliers."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.ensemble.options import TRAINED_RECIPE
from hubscore.engine.reports.content import UNSCALED, Chart, Column, ReportTable, Section
from hubscore.engine.reports.descriptions import capitalize
from hubscore.engine.reports.figures import models
from hubscore.engine.reports.figures.layout import assign_colors
from hubscore.engine.reports.filters import FilterOptions, JobView, ReportFilter, apply_labels, describe_tasks
from hubscore.engine.reports.forecasts import build_forecast_chart, build_location_selector
from hubscore.schemas.formatting import format_count

CURRENT_ENSEMBLE_TITLE = "This week's ensemble"
_MAX_LINES, _MAX_WEIGHTS = 6, 18


def get_recipe_colors(summary: EnsembleSummary) -> dict[str, str]:
    """Return the colour of each of a job's recipes in all its charts, the primary recipe first."""
    return assign_colors(sorted(summary["recipes"], key=lambda name: name != TRAINED_RECIPE))


def _get_latest_round(view: JobView, table: str) -> tuple[pl.DataFrame, str | None]:
    """Return the filtered rows of the last selected round, and that round."""
    rows, axes = view.get_rows(table), view.get_axes(table)
    last = next(reversed(FilterOptions.from_rows(rows, axes).rounds), None)
    return replace(view.filters, first_round=last, last_round=last).filter_rows(rows, axes), last


def _sort_primary_first(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    return rows.sort(pl.col(column) != TRAINED_RECIPE, column, maintain_order=True)


def build_ensemble_section(
    view: JobView, hub: Hub | None, title: str, rows: pl.DataFrame, colors: Mapping[str, str] | None = None
) -> Section:
    """Plot `rows`, which are of the job's table `ensemble`, against the observations."""
    axes = view.get_axes("ensemble")
    if rows.is_empty():
        return Section(title, [view.explain_no_rows("ensemble", is_scored=False)], context=UNSCALED)
    selector = build_location_selector(rows, view.filters, view.labels)
    names = _sort_primary_first(rows.select("model_id").unique(), "model_id")["model_id"].head(_MAX_LINES)
    rows = pl.concat(rows.filter(model_id=name) for name in names)
    chart = build_forecast_chart(rows, hub, selector, axes.round_column, colors)
    scope = describe_tasks(FilterOptions.from_rows(rows, axes), view.labels)
    return Section(title, [], [chart], selector, context=UNSCALED, scope=scope)


def build_round_sections(view: JobView[EnsembleSummary], hub: Hub | None) -> tuple[str | None, list[Section]]:
    """Return the last selected round and its sections. Only the caller can know whether that round is current."""
    rows, round_ = _get_latest_round(view, "ensemble")
    title = f"The ensemble of round {round_}" if round_ else "The ensemble"
    section = build_ensemble_section(view, hub, title, rows, get_recipe_colors(view.job.summary))
    if rows.is_empty():
        return None, [section]
    round_view = replace(view, filters=ReportFilter(view.filters.target, round_, round_))
    sections = [_add_weights(round_view, section, round_)]
    if len(outliers := round_view.get_rows("outliers")):
        sections.append(_build_outlier_section(view, outliers))
    return round_, sections


def _add_weights(view: JobView[EnsembleSummary], section: Section, round_: str | None) -> Section:
    weights = _sort_primary_first(view.get_rows("weights"), "recipe")
    recipes = weights["recipe"].unique(maintain_order=True).to_list()
    note = f"Built from {format_count(weights['model_id'].n_unique(), 'member')}"
    note += f"{f' for the round {round_}' if round_ else ''}, by {format_count(len(recipes), 'recipe')}: "
    note += "; ".join(_describe_recipe(view, name, weights) for name in recipes) + "."
    # Name the columns by index, since a recipe name may collide with another column.
    wide = weights.with_columns(pl.col("recipe").replace_strict(recipes, [f"_{i}" for i in range(len(recipes))]))
    wide = wide.pivot("recipe", index="model_id", values="weight").sort(-pl.col("_0"), "model_id", nulls_last=True)
    top = wide.head(_MAX_WEIGHTS)
    shares = {name: top[f"_{i}"].to_list() for i, name in enumerate(recipes[:_MAX_LINES])}
    caption = "Each member's weight by recipe." + f" The first {len(top)} of {len(wide)}." * (len(top) < len(wide))
    chart = Chart(
        "Weights", caption, models.plot_weights(top["model_id"].to_list(), shares, get_recipe_colors(view.job.summary))
    )
    columns = [Column(f"_{i}", name, "fine_percent", "Weight, %") for i, name in enumerate(recipes)]
    table = ReportTable.from_frame("Weights in numbers", "", wide, [Column("model_id", "Model", "model"), *columns])
    return replace(section, notes=[note], blocks=[*section.blocks, chart, table])


def _describe_recipe(view: JobView, name: str, weights: pl.DataFrame) -> str:
    rule = (view.job.request.get("recipes") or {}).get(name, {}).get("weights")
    row = weights.filter(recipe=name).row(0, named=True)
    method = row["method"].replace("_", " ")
    if rule in ("top", "skill", "trained") and not row["n_training_tasks"]:
        return f"{name}, the {method} of the members, as it has nothing to learn from yet"
    descriptions = {
        "equal": "of all alike",
        "top": "of the recent best",
        "skill": "weighted by recent skill",
        "trained": "weighted by recent skill" + " and then calibrated" * (row["spread"] != 1),
    }
    return f"{name}, the {method} {descriptions.get(str(rule), 'with given weights')}"


def _build_outlier_section(view: JobView[EnsembleSummary], rows: pl.DataFrame) -> Section:
    tasks = [name for name in view.job.summary["task_columns"] if name != view.job.summary["target_column"]]
    rows = rows.with_columns(
        pl.col("left_out_of").fill_null("none"), *(apply_labels(rows[n], view.labels) for n in tasks)
    )
    columns = [
        Column("model_id", "Model", "model"),
        *(Column(n, capitalize(n.replace("_", " ")), "text") for n in tasks),
    ]
    columns += [
        Column("size_ratio", "Size over the others'"),
        Column("left_out_of", "Recipes that leave it out", "text"),
    ]
    caption = "Forecasts of this round that are far larger or smaller than the other members'."
    return Section("Outliers", [], [ReportTable.from_frame("Outliers", caption, rows, columns)], context=UNSCALED)
