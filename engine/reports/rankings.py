"""Model rankings by skill and importance, overall and by round, horizon and location, with their tables and charts."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.aggregates import add_verdict, get_default_interval
from hubscore.engine.jobs.evaluation import EvaluatedRows
from hubscore.engine.jobs.importance.aggregate import DOMINANT_TASK_SHARE, aggregate_importance, find_dominant_tasks
from hubscore.engine.jobs.importance.compute import ImportanceSummary
from hubscore.engine.jobs.scales import get_job_scale
from hubscore.engine.jobs.scores.aggregate import aggregate_scores
from hubscore.engine.jobs.scores.job import ScoresSummary
from hubscore.engine.reports.content import Chart, Column, Format, KeyStat, ReportTable
from hubscore.engine.reports.descriptions import capitalize, format_metric, format_scale
from hubscore.engine.reports.figures import models as figures
from hubscore.engine.reports.figures.layout import split_at_gaps
from hubscore.engine.reports.figures.models import MAX_MODELS
from hubscore.engine.reports.filters import FilterOptions, JobView, Labels, apply_labels, describe_tasks
from hubscore.engine.scoring.intervals import MIN_ROUNDS
from hubscore.engine.scoring.metrics import is_metric, parse_nominal_coverage
from hubscore.engine.selection.evaluation import describe_exclude
from hubscore.schemas.aggregates import ImportanceAggregate, ScoresAggregate
from hubscore.schemas.formatting import format_count, join_names

IMPORTANCE_HEADING = "Importance (%, higher is better)"
MAX_GROUPS = 400  # per breakdown; more would be unreadable
_MAX_HEATMAP_COLUMNS = 150
_FULL_COVERAGE = 0.9  # below this, the best model's lead is qualified


@dataclass(frozen=True)
class Ranking:
    """A per-model aggregate, best first. `table` has the columns `value`, `lower`, `upper` and `tone`."""

    table: pl.DataFrame
    metric: str | None  # the underlying loss
    scope: FilterOptions  # the task values that were scored
    excluded: str  # describes the tasks that the hub's `exclude` removed, if any
    scale: str  # its display name
    algorithm: str = "lomo"  # of importance
    dominant_tasks: Mapping[str, str] = frozendict()  # by model: a sentence on the task that gives most of its value
    baseline: str | None = None  # the model whose skill is the denominator of the column `scaled`
    previous_round: str | None = None  # reference round of the columns `change` and `moved`

    def find_row(self, model: str) -> dict[str, Any] | None:
        """Return the model's row, or None if it has no value."""
        return next(self.table.filter(pl.col("value").is_not_null(), model_id=model).iter_rows(named=True), None)

    def add_changes(self, previous: pl.DataFrame, round_: str | None) -> Ranking:
        """Add each model's `change` in value and ranks `moved` up since the `previous` aggregate."""
        column = next((n for n in ("relative_importance", f"{self.metric}_relative_skill") if n in previous), None)
        if not column or previous.is_empty():
            return self
        before = previous.select("model_id", _value=column, _rank="rank")
        table = self.table.join(before, "model_id", "left", maintain_order="left")
        changes = {"change": pl.col("value") - pl.col("_value"), "moved": pl.col("_rank") - pl.col("rank")}
        return replace(self, table=table.with_columns(**changes).drop("_value", "_rank"), previous_round=round_)


def _add_value_and_tone(table: pl.DataFrame, column: str, neutral: float, below: str, above: str) -> pl.DataFrame:
    table = add_verdict(table, column, neutral, below, above)
    return table.with_columns(value=pl.col(column), tone=pl.col("verdict").replace("unclear", None))


def _aggregate_skill(
    rows: pl.DataFrame, axes: ColumnRoles, metric: str | None, by: list[str], interval: float | None
) -> pl.DataFrame:
    table = aggregate_scores(rows, ScoresAggregate(by=by, relative=[metric] if metric else [], interval=interval), axes)
    if not metric:
        table = table.with_columns(rank=pl.lit(None, pl.Int64), _null=pl.lit(None, pl.Float64))
    return _add_value_and_tone(table, f"{metric}_relative_skill" if metric else "_null", 1, "good", "bad")


def _aggregate_importance(rows: pl.DataFrame, axes: ColumnRoles, by: list[str], interval: float | None) -> pl.DataFrame:
    table = aggregate_importance(rows, ImportanceAggregate(by=by, interval=interval), axes).filter(pl.col("n") > 0)
    table = _add_value_and_tone(table, "relative_importance", 0, "bad", "good")
    # A value that mostly comes from one task is no evidence about the others, whatever its interval.
    return table.with_columns(pl.when(pl.col("max_task_share").fill_null(0) <= DOMINANT_TASK_SHARE).then("tone"))


def _create_ranking(
    view: JobView, name: str, evaluated: EvaluatedRows, table: pl.DataFrame, metric: str | None
) -> Ranking:
    scope = FilterOptions.from_rows(evaluated.rows, view.get_axes(name))
    return Ranking(
        table,
        metric,
        scope,
        describe_exclude(evaluated.exclude, view.labels),
        format_scale(get_job_scale(view.job.request)),
    )


def rank_by_skill(view: JobView[ScoresSummary], baseline: str | None, intervals: bool = True) -> Ranking | None:
    """Rank models from a job's `scores`, with the mean of every metric. Return None if no scores match the filters."""
    evaluated, axes, metric = (
        view.get_evaluated_rows("scores"),
        view.get_axes("scores"),
        view.job.summary["main_metric"],
    )
    if (rows := evaluated.rows).is_empty():
        return None
    level = get_default_interval(axes) if intervals and metric else None
    # Drop the other metrics to avoid computing their intervals.
    metric_rows = rows.drop(name for name in rows.columns if is_metric(name) and metric not in (None, name))
    table = _aggregate_skill(metric_rows, axes, metric, ["model_id"], level)
    base = table.filter(pl.col("model_id").eq_missing(baseline), pl.col("value").is_finite(), pl.col("value") > 0)
    table = table.with_columns(scaled=pl.col("value") / base["value"][0]) if len(base) else table
    means = rows.group_by("model_id").agg(pl.mean(n) for n in rows.columns if is_metric(n) and n not in table.columns)
    table = table.join(means, "model_id", maintain_order="left")
    return replace(_create_ranking(view, "scores", evaluated, table, metric), baseline=baseline if len(base) else None)


def rank_by_importance(
    view: JobView[ImportanceSummary], intervals: bool = True, name: str = "importance"
) -> Ranking | None:
    """Rank models from a job's table `importance` or `additions`. Return None if no scored rows match the filters."""
    evaluated, axes = view.get_evaluated_rows(name), view.get_axes(name)
    if (rows := evaluated.rows.drop_nulls("importance")).is_empty():
        return None
    table = _aggregate_importance(evaluated.rows, axes, ["model_id"], get_default_interval(axes) if intervals else None)
    dominated = table.filter(pl.col("max_task_share") > DOMINANT_TASK_SHARE)["model_id"].to_list()
    tasks = _describe_dominant_tasks(rows.filter(pl.col("model_id").is_in(dominated)), axes, view.labels)
    algorithm = view.job.request.get("importance_algorithm", "lomo") if name == "importance" else "lomo"
    ranking = _create_ranking(view, name, evaluated, table, view.job.summary["metric"])
    return replace(ranking, algorithm=algorithm, dominant_tasks=tasks)


def _describe_dominant_tasks(rows: pl.DataFrame, axes: ColumnRoles, labels: Labels) -> dict[str, str]:
    tasks = find_dominant_tasks(rows, axes)
    columns = [name for name in tasks.columns if name not in ("model_id", "max_task_share", axes.target_column)]
    tasks = tasks.with_columns(apply_labels(tasks[name], labels) for name in columns)

    def describe_row(row: Mapping[str, Any]) -> str:
        task = ", ".join(f"{name.replace('_', ' ')} {row[name]}" for name in columns)
        return f"One task gives {row['max_task_share']:.0%} of its effect" + (f": {task}." if task else ".")

    return {row["model_id"]: describe_row(row) for row in tasks.iter_rows(named=True)}


def build_dominant_task_table(ranking: Ranking | None) -> Iterator[ReportTable]:
    """Yield a table that names the task behind each value that mostly comes from one, if there are any."""
    if ranking and ranking.dominant_tasks:
        rows = ranking.table.filter(pl.col("model_id").is_in(list(ranking.dominant_tasks)))
        rows = rows.with_columns(task=pl.col("model_id").replace(dict(ranking.dominant_tasks)))
        columns = [Column("model_id", "Model", "model"), Column("value", "Value, %", "signed_percent")]
        caption = "These models get no verdict. Check the task's forecasts and its observation."
        yield ReportTable.from_frame(
            "Effects that rest on one task", caption, rows, [*columns, Column("task", "Task", "text")]
        )


def describe_rankings(rankings: Sequence[Ranking | None], labels: Labels, clauses: Iterable[str]) -> str:
    """Describe the tasks that the first of `rankings` covers, then `clauses`."""
    if not (ranking := next(filter(None, rankings), None)):
        return describe_tasks(FilterOptions(), labels, ["no scored task", *clauses])
    return describe_tasks(ranking.scope, labels, [*[f"without {ranking.excluded}"] * bool(ranking.excluded), *clauses])


def _get_breakdown_columns(rows: pl.DataFrame, axes: ColumnRoles) -> dict[str, str]:
    columns = {"round": axes.round_column or "", "horizon": "horizon", "location": "location"}
    return {axis: name for axis, name in columns.items() if name in rows and 1 < rows[name].n_unique() <= MAX_GROUPS}


def _list_score_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if is_metric(name) and not parse_nominal_coverage(name)]


def compute_skill_breakdowns(view: JobView[ScoresSummary]) -> dict[str, pl.DataFrame]:
    """Return per-model skill by "round", "horizon" and "location". Each table is sorted by its first (key) column."""
    rows, axes = view.get_evaluated_rows("scores").rows, view.get_axes("scores")
    metric = view.job.summary["main_metric"]
    rows = rows.drop(name for name in _list_score_columns(rows) if name != metric)
    columns = _get_breakdown_columns(rows, axes) if metric else {}
    return {axis: _aggregate_skill(rows, axes, metric, [name, "model_id"], None) for axis, name in columns.items()}


def compute_importance_breakdowns(view: JobView, model: str | None = None) -> dict[str, pl.DataFrame]:
    """Return importance in the format of `compute_skill_breakdowns`, with intervals if `model` is specified."""
    rows, axes = view.get_evaluated_rows("importance").rows, view.get_axes("importance")
    columns = _get_breakdown_columns(rows, axes)
    rows = (rows if model is None else rows.filter(model_id=model)).drop_nulls("importance")
    level = None if model is None else get_default_interval(axes)
    if rows.is_empty():
        return {}
    return {axis: _aggregate_importance(rows, axes, [name, "model_id"], level) for axis, name in columns.items()}


def format_skill_heading(metric: str | None) -> str:
    return f"Relative {format_metric(metric or 'skill')} (lower is better)"


def build_estimate_columns(prefix: str, title: str, group: str, cell_format: Format) -> list[Column]:
    """Return the columns for a ranking's value, interval and change, whose source names start with `prefix`."""
    return [
        Column(f"{prefix}value", title, cell_format, group, f"{prefix}tone"),
        Column(f"{prefix}lower", "95% low", cell_format, group),
        Column(f"{prefix}upper", "95% high", cell_format, group),
        Column(f"{prefix}change", "Change", "change" if cell_format == "ratio" else cell_format, group),
    ]


def build_coverage_columns(names: list[str], prefix: str = "") -> list[Column]:
    levels = {name: level for name in names if (level := parse_nominal_coverage(name))}
    ordered = sorted(levels, key=levels.__getitem__)
    return [Column(prefix + name, f"{levels[name]:g}%", "percent", "Coverage (%)") for name in ordered]


def join_aggregates(key: str, skill: pl.DataFrame | None, importance: pl.DataFrame | None) -> pl.DataFrame:
    """Join two aggregates on `key`, with column prefixes `s_` and `i_`, and `n` from the first that has it."""
    by_prefix = {"s_": skill, "i_": importance}
    frames = [f.select(key, pl.exclude(key).name.prefix(prefix)) for prefix, f in by_prefix.items() if f is not None]
    joined = frames[0]
    if len(frames) > 1:
        joined = joined.join(frames[1], key, "full", coalesce=True, nulls_equal=True, maintain_order="left_right")
    return joined.with_columns(n=pl.coalesce("^[si]_n$"))


def build_leaderboard(skill: Ranking | None, importance: Ranking | None, roles: Mapping[str, str]) -> ReportTable:
    """Build a table with one row per model. `roles` maps models to "ensemble", "baseline" and so on."""
    rows = join_aggregates("model_id", skill.table if skill else None, importance.table if importance else None)
    prefix = "s_" if skill else "i_"
    rows = rows.with_columns(role=pl.col("model_id").replace_strict(roles, default=None, return_dtype=pl.String))
    columns = [Column("model_id", "Model", "model"), Column(f"{prefix}rank", "Rank")]
    if skill:
        columns += build_estimate_columns("s_", "Skill", format_skill_heading(skill.metric), "ratio")
        columns.append(Column("s_scaled", "Over baseline", "ratio", format_skill_heading(skill.metric)))
        coverages = build_coverage_columns(skill.table.columns, "s_")
        columns += coverages if len(coverages) <= 2 else [coverages[0], coverages[-1]]
    columns += build_estimate_columns("i_", "Value", IMPORTANCE_HEADING, "signed_percent")
    columns.append(Column(f"{prefix}moved", "Ranks gained", "signed"))
    if ranking := skill or importance:
        mean = f"s_{ranking.metric}" if skill else "i_score"
        columns.append(Column(mean, f"Mean {format_metric(ranking.metric or '')}"))
    columns += [Column(f"{prefix}coverage", "Tasks, %", "percent"), Column("role", "Role", "text")]
    return ReportTable.from_frame(
        "Leaderboard", " ".join(_describe_leaderboard(rows, prefix, skill, importance)), rows, columns
    )


def _describe_leaderboard(
    rows: pl.DataFrame, prefix: str, skill: Ranking | None, importance: Ranking | None
) -> Iterator[str]:
    if skill and skill.metric:
        yield "A skill of 1 is typical" + (f", and the baseline is {skill.baseline}." if skill.baseline else ".")
    if importance:
        yield f"Importance is by {importance.algorithm.upper()}."
    if rows[f"{prefix}lower"].null_count() < len(rows):
        yield "Blue is clearly good and orange clearly bad, by the 95% interval."
    else:
        yield f"Intervals need {MIN_ROUNDS} scored rounds, so a lead here may be chance."
    if (rows[f"{prefix}coverage"] < 0.5).any():
        yield "A model that forecast under half of the tasks has no rank."
    if importance and importance.dominant_tasks:
        yield f"The importance of {join_names(list(importance.dominant_tasks), 3)} rests on one task, named below."


def build_mean_scores_table(skill: Ranking) -> ReportTable:
    columns = [Column("model_id", "Model", "model")]
    columns += [Column(name, capitalize(format_metric(name))) for name in _list_score_columns(skill.table)]
    columns += [*build_coverage_columns(skill.table.columns), Column("n", "Tasks")]
    caption = "Each model over its own tasks, which differ in difficulty. Lower is better, but for bias and coverage."
    return ReportTable.from_frame("Mean scores", caption, skill.table, columns)


def take_extremes(rows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return the first and last `count` rows, without duplicates."""
    return pl.concat([rows.head(count), rows.tail(count)]) if len(rows) > 2 * count else rows


def _limit_models(ranking: Ranking) -> tuple[pl.DataFrame, str]:
    """Return at most `MAX_MODELS` rows to plot, and a note if any were omitted."""
    rows, half = ranking.table.drop_nulls("value"), MAX_MODELS // 2
    return take_extremes(rows, half), f" The first and last {half} of {len(rows)} models." * (len(rows) > MAX_MODELS)


def build_ranking_charts(skill: Ranking | None, importance: Ranking | None) -> Iterator[Chart]:
    if skill:
        name = format_metric(skill.metric or "")
        caption = f"Each model's {name} against the others' on shared tasks."
        yield from build_estimate_chart("Skill", caption, skill, f"relative {name} (left is better)", ratio=True)
    if importance:
        subject = "the ensemble's" if importance.algorithm == "lomo" else "the average sub-ensemble's"
        caption = f"How much each member lowers {subject} {format_metric(importance.metric or '')}."
        yield from build_estimate_chart("Importance", caption, importance, "importance (right is better)", ratio=False)


def build_estimate_chart(title: str, caption: str, ranking: Ranking, axis_title: str, ratio: bool) -> Iterator[Chart]:
    rows, truncation_note = _limit_models(ranking)
    if rows.is_empty():
        return
    caption += " Lines are 95% intervals." * rows["lower"].is_not_null().any() + truncation_note
    n_ranked = rows["rank"].count()
    divider_index = n_ranked if 0 < n_ranked < len(rows) else None
    caption += " Those below the dotted line forecast too few tasks for a rank." * bool(divider_index)
    yield Chart(title, caption, figures.plot_estimates(rows, axis_title, ratio, divider_index=divider_index))


def summarize_best_model(skill: Ranking, roles: Mapping[str, str], ineligible: Collection[str]) -> KeyStat:
    """Answer which model is best. The hub's own ensembles, among the `ineligible` models, do not compete."""
    ranked = skill.table.drop_nulls("rank")
    if (rivals := ranked.filter(~pl.col("model_id").is_in(list(ineligible)))).is_empty():
        return KeyStat("Best model", "None ranked", "No two models share enough scored tasks.", tab="leaderboard")
    best = rivals.row(0, named=True)
    detail = f"Relative {format_metric(skill.metric or '')} {best['value']:.2f}"
    detail += f", {best['scaled']:.2f} of the baseline's." if best.get("scaled") else "."
    if best["coverage"] < _FULL_COVERAGE:
        detail += f" It forecast {best['coverage']:.0%} of the tasks."
    if best["lower"] is None:
        detail += " With so few rounds, its lead may be chance."
    elif overlap_count := (rivals["lower"][1:].fill_null(0) <= best["upper"]).sum():
        detail += f" Its 95% interval overlaps those of {format_count(int(overlap_count), 'other')}."
    for model, rank in ranked.select("model_id", "rank").iter_rows():
        detail += f" The hub's ensemble ranks {rank} of {len(ranked)}." * (roles.get(model) == "ensemble")
    return KeyStat("Best model", best["model_id"], detail, tab="leaderboard")


def build_scatter_chart(skill: pl.DataFrame, importance: Ranking, long_name: str, short_name: str) -> Iterator[Chart]:
    """Plot importance against `skill` (columns `model_id`, `value`), labelled by `long_name` and `short_name`."""
    rows = importance.table.drop_nulls("rank").select("model_id", "tone", importance="value")
    rows = rows.join(skill.select("model_id", skill="value"), "model_id", maintain_order="left")
    rows = rows.filter(pl.col("skill").is_finite(), pl.col("importance").is_finite()).head(2 * MAX_MODELS)
    if len(rows) > 2:
        caption = (
            f"The x axis is {long_name}. A good model can add little if it duplicates others, and a weak one can help. "
            "Point at a dot for its name. Only ranked members are drawn, and a hollow dot lies off the scale."
        )
        figure = figures.plot_skill_vs_importance(rows, short_name)
        yield Chart("Good alone, or good for the ensemble?", caption, figure, True)


def build_heatmaps(
    ranking: Ranking, breakdowns: Mapping[str, pl.DataFrame], labels: Labels, ratio: bool
) -> Iterator[Chart]:
    models = _limit_models(ranking)[0]["model_id"].to_list()
    for axis, rows in breakdowns.items() if models else ():
        values = rows.to_series().unique(maintain_order=True)
        truncation_note = f" The last {_MAX_HEATMAP_COLUMNS} of {len(values)}." * (len(values) > _MAX_HEATMAP_COLUMNS)
        values = values.tail(_MAX_HEATMAP_COLUMNS)
        names = apply_labels(values, labels).to_list()
        column_index = {value: i for i, value in enumerate(values)}
        if axis == "location":
            column_index = dict(zip(values, np.argsort(np.argsort(names)).tolist(), strict=True))
            names.sort()
        matrix, row_index = np.full((len(models), len(values)), np.nan), {model: i for i, model in enumerate(models)}
        for value, model, number in rows.select(values.name, "model_id", "value").drop_nulls("value").iter_rows():
            if model in row_index and value in column_index:
                matrix[row_index[model], column_index[value]] = number
        if axis == "round" and not values.has_nulls():
            # Insert an empty column at each gap, with a unique whitespace label.
            breaks = [run.start for run in split_at_gaps(values.to_list())[1:]]
            matrix = np.insert(matrix, breaks, np.nan, axis=1)
            for count, index in enumerate(reversed(breaks), 1):
                names.insert(index, " " * count)
        title = f"{'Skill' if ratio else 'Importance'} by {axis}"
        caption = f"Blue is good, orange is bad, and white was not scored.{truncation_note}"
        yield Chart(title, caption, figures.plot_heatmap(models, names, matrix, ratio), wide=axis != "horizon")
