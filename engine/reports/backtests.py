"""The report section and the key statistic that compare an ensemble job's recipes with its benchmark."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.ensemble.backtest import FLATTERED_NOTICE
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.reports.content import Chart, Column, ReportTable, Section
from hubscore.engine.reports.descriptions import format_metric, format_season
from hubscore.engine.reports.ensembles import get_recipe_colors
from hubscore.engine.reports.figures import series
from hubscore.engine.reports.figures.layout import PALETTE
from hubscore.engine.reports.filters import FilterOptions, JobView, ReportFilter, describe_tasks
from hubscore.engine.reports.rankings import build_coverage_columns
from hubscore.engine.scoring.intervals import MIN_ROUNDS, compute_ratio_interval
from hubscore.engine.scoring.relative_skill import cap_scores
from hubscore.engine.selection.evaluation import describe_exclude


def _get_backtest_rows(view: JobView[EnsembleSummary]) -> pl.DataFrame:
    return view.get_rows("backtest").filter(pl.col("n_tasks") > 0)


def describe_backtest(view: JobView[EnsembleSummary], recipe: str) -> str:
    """Return a sentence with the recipe's backtest result for the view's target."""
    rows, metric = _get_backtest_rows(view).filter(recipe=recipe).drop_nulls("ratio"), view.job.summary["main_metric"]
    if rows.is_empty() or not metric:
        return "It has no backtest yet."
    row = rows.row(0, named=True)
    interval = f" ({row['lower']:.2f} to {row['upper']:.2f})" if row["lower"] is not None else ""
    text = f"{recipe} scored {row['ratio']:.2f}{interval} times the {format_metric(metric)} of {row['benchmark']}"
    kind = "flattered backtest" if view.job.summary.get("flattered") else "backtest"
    return f"In a {kind} of all {row['n_rounds']} rounds, {text}, on the natural scale."


def _build_ratio_columns(rows: pl.DataFrame, groups: Mapping[str, str]) -> tuple[pl.DataFrame, list[Column]]:
    """Return `rows` with tones, and the columns of each ratio. `groups` has the headings by column prefix."""
    columns = [Column("recipe", "Recipe", "text")]
    for prefix, group in groups.items():
        lower, upper, tone = f"{prefix}lower", f"{prefix}upper", f"{prefix}tone"
        verdict = pl.when(pl.col(upper) < 1).then(pl.lit("good")).when(pl.col(lower) > 1).then(pl.lit("bad"))
        rows = rows.with_columns(verdict.alias(tone))
        columns.append(Column(f"{prefix}ratio", "Ratio", "ratio", group, tone))
        columns += [Column(lower, "95% low", "ratio", group), Column(upper, "95% high", "ratio", group)]
    return rows, [
        *columns,
        *build_coverage_columns(rows.columns),
        Column("n_rounds", "Rounds"),
        Column("n_tasks", "Tasks"),
    ]


def _format_ratio_heading(metric: str) -> str:
    return f"{format_metric(metric)} over the benchmark's (lower is better)"


def build_backtest_sections(view: JobView[EnsembleSummary]) -> list[Section]:
    """Build the sections on the selected tasks and on all the target's, so the view must have all of its `scores`."""
    rows, metric = _get_backtest_rows(view), view.job.summary["main_metric"]
    if rows.is_empty() or not metric:
        note = "There is none yet: no task that the benchmark forecast too has been observed."
        return [Section("Backtest", [note], context={"season": "", "scale": ""})]
    benchmark, axes = rows["benchmark"][0], view.get_axes("scores")
    paired, is_flattered = _pair_scores(view, benchmark, metric), bool(view.job.summary.get("flattered"))
    selected = view.filters.drop_excluded_rows(view.filters.filter_rows(paired, axes), axes)
    sums = _sum_by_round(selected.rows, axes, metric)
    caveat = {"caveat": "flattered" * is_flattered}  # in the context, so that downloads are marked too
    seasons = axes.list_seasons(paired)
    context = {"season": format_season(None if seasons[1:] else seasons[0]) if seasons else ""}
    context["scale"] = "natural and log scales" if rows["log_ratio"].count() else "natural scale"
    whole = Section(
        "Backtest",
        [f"Each recipe as it would have been built at the time, against the benchmark {benchmark}."],
        [_build_backtest_table(rows, metric)],
        context=context | caveat,
        scope=describe_tasks(FilterOptions.from_rows(paired, axes), view.labels),
        warnings=[FLATTERED_NOTICE] * is_flattered,
    )
    charts = list(_build_round_chart(view, sums, metric))
    if len(selected.rows) in (0, len(paired)) or sums.is_empty():
        return [replace(whole, blocks=[*whole.blocks, *charts])]
    clauses = [f"without {describe_exclude(selected.exclude, view.labels)}"] * bool(selected.exclude)
    scope = describe_tasks(FilterOptions.from_rows(selected.rows, axes), view.labels, clauses)
    blocks: list[Chart | ReportTable] = [_build_selection_table(sums, metric), *charts]
    return [
        whole,
        Section("Backtest of the chosen tasks", [], blocks, context={"scale": "natural scale"} | caveat, scope=scope),
    ]


def _build_backtest_table(rows: pl.DataFrame, metric: str) -> ReportTable:
    rows, columns = _build_ratio_columns(rows, {"": _format_ratio_heading(metric), "log_": "On the log scale"})
    caption = "Of all these tasks, whatever is chosen above."
    if (coverage := rows["benchmark_interval_coverage_95"][0]) is not None:
        caption += f" The benchmark's 95% intervals contained {coverage:.0%} of the observations."
    if rows["lower"].has_nulls():
        caption += f" Intervals need {MIN_ROUNDS} scored rounds."
    return ReportTable.from_frame("Recipes against the benchmark", caption, rows, columns)


def _pair_scores(view: JobView[EnsembleSummary], benchmark: str, metric: str) -> pl.DataFrame:
    """Return the recipes' scores in all of the target's tasks that the benchmark forecast, with its `_benchmark`."""
    rows, tasks = (
        replace(view, filters=ReportFilter(view.filters.target)).get_rows("scores"),
        view.job.summary["task_columns"],
    )
    rows = rows.select("model_id", *tasks, metric).drop_nulls(metric)
    rows = rows.with_columns(pl.Series(metric, cap_scores(metric, rows[metric].to_numpy())))
    benchmark_rows = rows.filter(model_id=benchmark).select(*tasks, _benchmark=metric)
    recipe_rows = rows.filter(pl.col("model_id").is_in(view.job.summary["recipes"]))
    return (
        recipe_rows.join(benchmark_rows, tasks, nulls_equal=True)
        if tasks
        else recipe_rows.join(benchmark_rows, how="cross")
    )


def _sum_by_round(paired: pl.DataFrame, axes: ColumnRoles, metric: str) -> pl.DataFrame:
    """Return each recipe's sums `score` and `benchmark` by round `x`, in round order; empty in a hub without rounds."""
    if not axes.round_column:
        return pl.DataFrame()
    groups = paired.group_by(recipe="model_id", x=axes.round_column)
    sums = groups.agg(score=pl.sum(metric), benchmark=pl.sum("_benchmark"), n_tasks=pl.len())
    return sums.sort(axes.get_round_indices(sums["x"]), "recipe")


def _build_selection_table(sums: pl.DataFrame, metric: str) -> ReportTable:
    records = []
    for (recipe,), rounds in sums.group_by("recipe", maintain_order=True):
        interval = compute_ratio_interval(rounds["score"].to_numpy(), rounds["benchmark"].to_numpy(), losses=True)
        records.append((recipe, *interval, len(rounds), rounds["n_tasks"].sum()))
    rows = pl.DataFrame(records, ["recipe", "ratio", "lower", "upper", "n_rounds", "n_tasks"], orient="row")
    rows, columns = _build_ratio_columns(
        rows.fill_nan(None).sort("ratio", nulls_last=True), {"": _format_ratio_heading(metric)}
    )
    return ReportTable.from_frame("Recipes in the chosen tasks", "", rows, columns)


def _build_round_chart(view: JobView[EnsembleSummary], sums: pl.DataFrame, metric: str) -> Iterator[Chart]:
    if sums.is_empty() or sums["x"].n_unique() < 2:
        return
    colors, ratios = (
        get_recipe_colors(view.job.summary),
        sums.select("recipe", "x", y=pl.col("score") / pl.col("benchmark")),
    )
    if lines := {name: rows for name in list(colors)[: len(PALETTE)] if len(rows := ratios.filter(recipe=name))}:
        caption = (
            f"Each recipe's {format_metric(metric)} over the benchmark's, on the natural scale. Below 1 is better."
        )
        axis_title = "ratio to benchmark" + " (flattered)" * bool(view.job.summary.get("flattered"))
        yield Chart("Round by round", caption, series.plot_ratios_by_round(lines, axis_title, colors), wide=True)
