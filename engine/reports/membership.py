"""Report sections and key statistics on whom to add to an ensemble, whom to drop, and who duplicates whom."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.jobs.aggregates import get_default_interval
from hubscore.engine.jobs.importance.pairs import aggregate_evaluated_pairs
from hubscore.engine.reports.content import Chart, Column, KeyStat, ReportTable, Section
from hubscore.engine.reports.descriptions import format_metric
from hubscore.engine.reports.figures.models import MAX_MODELS, format_estimate, plot_pair_matrix
from hubscore.engine.reports.filters import JobView, ReportFilter
from hubscore.engine.reports.rankings import (
    Ranking,
    build_dominant_task_table,
    build_estimate_chart,
    build_estimate_columns,
)
from hubscore.engine.reports.verdicts import describe_interval, describe_verdict, get_evidence_label
from hubscore.engine.scoring.intervals import MIN_ROUNDS
from hubscore.schemas.formatting import format_count, join_names

ADDITIONS_TITLE, DROPS_TITLE, PAIRS_TITLE = "Whom to add", "Whom to drop", "Who duplicates whom"
ALIKE_TITLE = "Most alike"
_NO_CANDIDATES = "No model outside the ensemble has a scored forecast of these tasks."
_NO_PAIRS = "No two members share scored tasks with a third."
_MAX_PAIRS = 15
_FALSE_POSITIVE_ODDS = 40  # without an effect, one 95% interval in this many lies on a given side of zero


def _list_candidates(ranking: Ranking, is_addition: bool, ineligible: Collection[str]) -> list[dict[str, Any]]:
    """Return the rows of the models to add or drop: those with a clear effect first, then the ranked, then by value."""
    rows = ranking.table.drop_nulls("value").filter(~pl.col("model_id").is_in(list(ineligible)))
    is_clear = pl.col("tone").eq_missing("good" if is_addition else "bad")
    order = (~pl.col("is_clear"), pl.col("rank").is_null(), -pl.col("value") if is_addition else pl.col("value"))
    return rows.with_columns(is_clear=is_clear).sort(order).to_dicts()


def summarize_change(ranking: Ranking | None, is_addition: bool, ineligible: Collection[str] = ()) -> KeyStat:
    """Answer whom to add or to drop. `ineligible` are the models that have since joined or left."""
    title, tab = ADDITIONS_TITLE if is_addition else DROPS_TITLE, "membership"
    if not ranking or not (rows := _list_candidates(ranking, is_addition, ineligible)):
        return KeyStat(title, "No candidate", _NO_CANDIDATES if is_addition else "No member was scored.", tab=tab)
    best, clear = rows[0], [row["model_id"] for row in rows if row["is_clear"]]
    effect = f"{format_estimate(best['value'], ratio=False)}"
    measure = "gain if added" if is_addition else f"importance ({ranking.algorithm.upper()})"
    if clear:
        others = f"{len(clear) - 1} more {'would help' if is_addition else 'hurt'} too." * (len(clear) > 1)
        detail = [f"Its {measure} is {effect}.", describe_interval(best), others]
        return KeyStat(title, clear[0], " ".join(filter(None, detail)), best["tone"], tab)
    detail = [f"The {'highest' if is_addition else 'lowest'} {measure} is {effect}, of {best['model_id']}."]
    is_unclear = best["lower"] is not None and not best["tone"] and best["model_id"] not in ranking.dominant_tasks
    detail.append("That could be chance." if is_unclear else describe_verdict(ranking, best, is_addition))
    has_intervals = any(row["lower"] is not None for row in rows)
    return KeyStat(title, "No clear case" if has_intervals else "Too early to say", " ".join(detail), tab=tab)


def _describe_evidence(ranking: Ranking, is_addition: bool, ineligible: Collection[str]) -> list[str]:
    rows = [row for row in _list_candidates(ranking, is_addition, ineligible) if row["lower"] is not None]
    if not rows:
        return [
            f"There is no verdict yet: an interval needs {MIN_ROUNDS} scored rounds, so any effect here may be chance."
        ]
    noun, verb = ("non-member", "would have clearly helped") if is_addition else ("member", "clearly hurt")
    subject = f"Of {format_count(len(rows), noun)} with an interval"
    if not (clear := [row["model_id"] for row in rows if row["is_clear"]]):
        return [f"{subject}, none {verb} the ensemble."]
    caveat = f"If none had any effect, about {len(rows) / _FALSE_POSITIVE_ODDS:.1f} would seem to by chance."
    if len(clear) > 1:
        caveat += " Each effect is that of one change alone, so they do not add up."
    return [f"{subject}, {len(clear)} {verb} the ensemble: {join_names(clear)}. {caveat}"]


def _build_change_section(
    ranking: Ranking, is_addition: bool, definition: str, measure: str, statuses: Mapping[str, str]
) -> Section:
    table = ranking.table.drop_nulls("value")
    table = table if is_addition else table.sort(pl.col("rank").is_null(), "value")
    labels = (
        [get_evidence_label(ranking, row, is_addition), statuses.get(row["model_id"])] for row in table.to_dicts()
    )
    rows = table.with_columns(pl.Series("evidence", ["; ".join(filter(None, parts)) for parts in labels], pl.String))
    columns = [
        Column("model_id", "Model", "model"),
        *build_estimate_columns("", "Value", f"{measure} (%)", "signed_percent"),
    ]
    columns += [Column("coverage", "Tasks, %", "percent"), Column("evidence", "Evidence", "text")]
    numbers = ReportTable.from_frame("Additions" if is_addition else "Drops", definition, rows, columns)
    caption = "Right of zero, the ensemble is better with the model."
    charts = build_estimate_chart(measure, caption, replace(ranking, table=table), measure.lower(), ratio=False)
    blocks: list[Chart | ReportTable] = [replace(numbers, wide=False), *charts, *build_dominant_task_table(ranking)]
    title = ADDITIONS_TITLE if is_addition else DROPS_TITLE
    return Section(title, _describe_evidence(ranking, is_addition, statuses), blocks)


def build_additions_section(ranking: Ranking | None, joined: Collection[str] = ()) -> Section:
    """Build the section from a ranking of `additions`. `joined` are the models that are members by now."""
    if not ranking:
        return Section(ADDITIONS_TITLE, [_NO_CANDIDATES])
    definition = (
        f"How much lower the ensemble's {format_metric(ranking.metric or '')} would have been with each non-member, "
        "on the tasks that it forecast."
    )
    return _build_change_section(ranking, True, definition, "Gain if added", dict.fromkeys(joined, "has joined"))


def build_drops_section(ranking: Ranking, left: Collection[str] = ()) -> Section:
    """Build the section from a ranking of `importance`. `left` are the models that are no longer members."""
    metric, measure = format_metric(ranking.metric or ""), "Loss if dropped"
    definition = (
        f"How much higher the ensemble's {metric} would have been without each member. "
        "Below zero, dropping it is a gain."
    )
    if ranking.algorithm != "lomo":
        measure = "Importance"
        definition = (
            "This analysis uses LASOMO, an average over all sub-ensembles. "
            "It is not the effect of dropping a member from the whole ensemble, which a LOMO analysis gives."
        )
    return _build_change_section(ranking, False, definition, measure, dict.fromkeys(left, "has left"))


def compute_pairs(view: JobView) -> pl.DataFrame:
    """Return the pairs of members in the selected rounds, those with the most alike errors first."""
    axes = view.get_axes("pair_sums")
    pairs = aggregate_evaluated_pairs(view.get_rows("pair_sums"), axes, None, get_default_interval(axes))
    pairs = (
        pairs
        if "lower" in pairs
        else pairs.with_columns(lower=pl.lit(None, pl.Float64), upper=pl.lit(None, pl.Float64))
    )
    order = (-pl.col("error_correlation"), -pl.col("relative_interaction"), "model_id", "other_model_id")
    return pairs.sort(order, nulls_last=True)


def _filter_frequent_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Drop the pairs that share few tasks, since chance puts these at both ends of any ranking."""
    return pairs.filter(4 * pl.col("n_tasks") >= pl.max("n_tasks"))


def summarize_pairs(pairs: pl.DataFrame) -> KeyStat:
    if (frequent := _filter_frequent_pairs(pairs)).is_empty():
        return KeyStat(ALIKE_TITLE, "No pair", _NO_PAIRS, tab="membership")
    pair = frequent.row(0, named=True)
    detail = f"Their interaction is {format_estimate(pair['relative_interaction'], ratio=False)}."
    if pair["error_correlation"] is not None:
        typical = frequent.select(pl.median("error_correlation")).item()
        detail = f"Their errors correlate at {pair['error_correlation']:.2f}, and a typical pair's at {typical:.2f}."
    return KeyStat(ALIKE_TITLE, f"{pair['model_id']} and {pair['other_model_id']}", detail, tab="membership")


def _order_by_similarity(correlations: Floats) -> list[int]:
    """Return an order of the models in which similar ones are neighbours, by joining chains at their closest ends."""
    chains = {i: [i] for i in range(len(correlations))}  # by the model at either end
    rows, columns = np.triu_indices(len(correlations), 1)
    for index in np.argsort(-np.nan_to_num(correlations[rows, columns], nan=-1), kind="stable"):
        first, second = int(rows[index]), int(columns[index])
        if first in chains and second in chains and chains[first] is not chains[second]:
            left, right = chains.pop(first), chains.pop(second)
            chain = (left if left[-1] == first else left[::-1]) + (right if right[0] == second else right[::-1])
            chains[chain[0]] = chains[chain[-1]] = chain
    return next(iter(chains.values()))


def _build_pair_chart(pairs: pl.DataFrame) -> Chart:
    ends = pl.concat(pairs.select("n_tasks", model=name) for name in ("model_id", "other_model_id"))
    sizes = ends.group_by("model").agg(pl.max("n_tasks")).sort(-pl.col("n_tasks"), "model")
    models = sizes["model"].head(MAX_MODELS).to_list()
    indices = {model: i for i, model in enumerate(models)}
    values = np.full((len(models), len(models), 2), np.nan)
    for first, second, *numbers in pairs.select(
        "model_id", "other_model_id", "error_correlation", "relative_interaction"
    ).iter_rows():
        if first in indices and second in indices:
            values[indices[first], indices[second]] = values[indices[second], indices[first]] = np.array(numbers, float)
    order = _order_by_similarity(values[..., 0])
    values = values[np.ix_(order, order)]
    caption = (
        "Darker pairs have more alike errors. Columns are the models in the same order; white pairs share few tasks."
    )
    caption += f" The {len(models)} of {len(sizes)} members with the most tasks." * (len(models) < len(sizes))
    return Chart(
        "Map of the members",
        caption,
        plot_pair_matrix([models[i] for i in order], values[..., 0], values[..., 1]),
        wide=True,
    )


def _describe_pair_evidence(pairs: pl.DataFrame) -> str:
    if not (count := pairs["lower"].count()):
        return f"There is no verdict yet: an interval needs {MIN_ROUNDS} scored rounds."
    if (clear := pairs.drop_nulls("tone")).is_empty():
        return f"Of {format_count(count, 'pair')} with an interval, none clearly covers for each other."
    top = clear.sort("relative_interaction").row(-1, named=True)
    chance, largest = count / _FALSE_POSITIVE_ODDS, format_estimate(top["relative_interaction"], ratio=False)
    return (
        f"Of {format_count(count, 'pair')} with an interval, {len(clear)} had an interaction clearly above zero, where "
        f"chance alone would give about {chance:.1f}. "
        f"The largest is {largest}, of {top['model_id']} and {top['other_model_id']}."
    )


def build_pairs_section(pairs: pl.DataFrame, importance: Ranking, filters: ReportFilter) -> Section:
    """Build the section. A pair gets no verdict if the `importance` of either member rests on one task."""
    if pairs.is_empty():
        return Section(PAIRS_TITLE, [_NO_PAIRS])
    note = (
        "Members with alike errors and an interaction above zero cover for each other: dropping both costs more than "
        "their importances suggest."
    )
    is_dominated = pl.any_horizontal(pl.col("model_id", "other_model_id").is_in(list(importance.dominant_tasks)))
    frequent = _filter_frequent_pairs(pairs).with_columns(
        tone=pl.when(pl.col("lower") > 0, ~is_dominated).then(pl.lit("good")), value="relative_interaction"
    )
    columns = [Column("model_id", "Model", "model"), Column("other_model_id", "Other model", "model")]
    columns += [Column("error_correlation", "Error correlation", "ratio")]
    columns += [*build_estimate_columns("", "Value", "Interaction (%)", "signed_percent"), Column("n_tasks", "Tasks")]
    caption = "Of the pairs that share at least a quarter as many tasks as any pair does."
    table = ReportTable.from_frame("Most alike pairs", caption, frequent.head(_MAX_PAIRS), columns)
    scope = "all horizons and locations of the chosen rounds, since pairs are summed by round"
    charts = [_build_pair_chart(frequent)] if frequent["error_correlation"].count() else []
    return Section(
        PAIRS_TITLE,
        [note, _describe_pair_evidence(frequent)],
        [*charts, table],
        scope=scope * bool(filters.horizons or filters.locations),
    )
