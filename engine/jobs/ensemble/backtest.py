"""Backtest: scores the ensembles and the benchmark against the latest observations, and compares their sums."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_versions import select_latest_versions
from hubscore.engine.jobs.ensemble.build import RecipeEnsemble, insert_round_and_target
from hubscore.engine.jobs.ensemble.options import get_round_labels
from hubscore.engine.jobs.ensemble.round_forecasts import (
    DRAW_LEVELS,
    RoundForecasts,
    RoundKey,
    align_without_observations,
    compute_draw_quantiles,
    group_by_target_round,
)
from hubscore.engine.scoring.intervals import compute_ratio_interval
from hubscore.engine.scoring.metrics import MAIN_METRICS, METRIC_FORMULAS, MetricInputs
from hubscore.engine.scoring.relative_skill import cap_scores
from hubscore.engine.selection.matching import filter_compatible_rows
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError, select_forecasts
from hubscore.schemas.options import NUMERIC_TYPES, EnsembleOptions, OutputType

COVERAGE_METRICS = ("interval_coverage_50", "interval_coverage_90", "interval_coverage_95")
SUMMED_METRICS = ("score", "log_scale_score", *COVERAGE_METRICS)
FLATTERED_NOTICE = (
    "The backtest is flattered: some observations have no versions, so training saw revisions made after each "
    "deadline. Push a clone with its git history, or observations with as_of."
)
_RATIO_COLUMNS = {"score": ("ratio", "lower", "upper"), "log_scale_score": ("log_ratio", "log_lower", "log_upper")}


@dataclass(frozen=True)
class _TaskScores:
    """Arrays `(task,)` by metric; NaN where the forecast or observation is missing or the metric does not apply."""

    metrics: dict[str, Floats]  # for the table `scores`
    summed: dict[str, Floats]  # for the backtest


def read_benchmark(
    options: EnsembleOptions, selection: ForecastSelection, model: str
) -> dict[RoundKey, RoundForecasts]:
    """Return a model's forecasts for the selected rounds by target and round, ignoring the filters on members."""
    model_options = options.model_copy(update={"filter": {**options.filter, "model_id": [model]}, "exclude": []})
    with suppress(NothingToScoreError):
        model_selection = select_forecasts(selection.hub, model_options, get_round_labels(selection.inventory))
        return group_by_target_round(align_without_observations(model_selection))
    return {}


def align_benchmark(forecasts: RoundForecasts, benchmark: RoundForecasts | None) -> Floats:
    """Return the benchmark's values `(task, id)` at the tasks and ids of `forecasts`; NaN where it has none."""
    missing = np.full((len(forecasts.tasks), forecasts.values.shape[2]), np.nan)
    if not benchmark or not set(benchmark.ids) >= set(forecasts.ids):
        return missing
    if forecasts.output_type == "pmf" and len(benchmark.ids) != len(forecasts.ids):
        return missing
    columns = [benchmark.ids.index(id_) for id_ in forecasts.ids] or [0]
    values = benchmark.draws.values[:, 0] if benchmark.draws else benchmark.values[:, 0, columns]
    tasks, indexed = forecasts.tasks, benchmark.tasks.with_row_index("_row")
    row = tasks.join(indexed, tasks.columns, "left", nulls_equal=True, maintain_order="left")["_row"]
    aligned: Floats = np.where(row.is_null().to_numpy()[:, None], np.nan, values[row.fill_null(0).to_numpy()])
    return aligned


def compute_log_offset(hub: Hub, target: str | None, output_type: OutputType) -> float | None:
    """Return the log-scale offset: 1 for counts, otherwise 1% of the median positive observation."""
    column = hub.config.target_column
    for versions in (hub.observations.oracle, hub.observations.series) if output_type in NUMERIC_TYPES else ():
        target_rows = versions.filter(pl.col(column).eq_missing(target)) if column and column in versions else versions
        if len(rows := select_latest_versions(filter_compatible_rows(target_rows, output_type))):
            observed = rows["oracle_value"].to_numpy()
            if (observed < 0).any():
                return None
            return 1.0 if (observed % 1 == 0).all() else float(np.median(observed[observed > 0])) / 100
    return None


def score_round(
    ensembles: Sequence[RecipeEnsemble],
    models: Mapping[str, Floats],
    benchmark: str,
    offset: float | None,
    config: HubConfig,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `scores` rows of one round and target, and each ensemble's score sums with the benchmark's."""
    forecasts = ensembles[0].target_round.forecasts
    entries = {**{ensemble.recipe: ensemble.values for ensemble in ensembles}, **models}
    scored = {name: _score_tasks(forecasts, values, offset) for name, values in sorted(entries.items())}
    main_scores: Floats = np.stack([scores.summed["score"] for scores in scored.values()], 1)
    task, entry = np.argwhere(~np.isnan(main_scores)).T
    metrics = (
        pl.Series(name, np.array([scores.metrics[name] for scores in scored.values()])[entry, task], nan_to_null=True)
        for name in METRIC_FORMULAS[forecasts.output_type]
    )
    rows = pl.DataFrame([pl.Series("model_id", list(scored)).gather(entry), *forecasts.tasks[task], *metrics])

    sums = []
    for ensemble in ensembles:
        recipe_scores, benchmark_scores = scored[ensemble.recipe].summed, scored[benchmark].summed
        is_shared = ~np.isnan(recipe_scores["score"]) & ~np.isnan(benchmark_scores["score"])
        totals = {name: recipe_scores[name][is_shared].sum() for name in SUMMED_METRICS}
        totals |= {f"benchmark_{name}": benchmark_scores[name][is_shared].sum() for name in SUMMED_METRICS}
        labels = {"recipe": ensemble.recipe, "benchmark": benchmark, "log_offset": offset or np.nan}
        sums.append({**labels, "n_tasks": int(is_shared.sum()), **totals})
    return rows, insert_round_and_target(forecasts, config, pl.DataFrame(sums).fill_nan(None))


@np.errstate(over="ignore", invalid="ignore")  # extreme values give infinite or null scores
def _score_tasks(forecasts: RoundForecasts, values: Floats, offset: float | None) -> _TaskScores:
    observed = forecasts.observed_as_of[None]
    is_scorable = ~np.isnan(values[:, 0] + observed[:, 0])
    inputs = MetricInputs(values[is_scorable], observed[is_scorable], forecasts.levels)

    def scatter_scores(scores: Floats | None) -> Floats:
        out = np.full(len(is_scorable), np.nan)
        out[is_scorable] = np.nan if scores is None else scores
        return out

    main_metric, formulas = MAIN_METRICS[forecasts.output_type], METRIC_FORMULAS[forecasts.output_type]
    skipped = ["rps"] if forecasts.output_type == "pmf" and not forecasts.is_ordered else []
    metrics = {
        name: scatter_scores(formula(inputs) if is_scorable.any() and name not in skipped else None)
        for name, formula in formulas.items()
    }
    log_scores = None
    if offset:
        log_values, log_observed = (np.log(np.maximum(array, 0) + offset) for array in (inputs.values, inputs.observed))
        log_scores = main_metric.loss(log_values, log_observed, forecasts.levels)
    capped = cap_scores(main_metric.name, metrics[main_metric.name])
    summed = {"score": capped, "log_scale_score": scatter_scores(log_scores)}
    if forecasts.draws:
        quantiles = MetricInputs(compute_draw_quantiles(inputs.values), inputs.observed, DRAW_LEVELS)
        summed |= {name: scatter_scores(METRIC_FORMULAS["quantile"][name](quantiles)) for name in COVERAGE_METRICS}
    else:
        summed |= {name: metrics.get(name, scatter_scores(None)) for name in COVERAGE_METRICS}
    return _TaskScores(metrics, summed)


def build_backtest_table(sums: pl.DataFrame, target_column: str | None) -> pl.DataFrame:
    """Compare each recipe with its benchmark, by target. `sums` must be sorted by round."""
    keys = ["recipe", *filter(None, [target_column]), "benchmark"]
    groups = sums.partition_by(keys)
    labels = pl.concat(group.select(keys).head(1) for group in groups)
    statistics = pl.DataFrame([_compute_backtest_row(group) for group in groups]).fill_nan(None)
    return labels.hstack(statistics).sort(*keys[1:-1], "ratio", "recipe", nulls_last=True)


@np.errstate(invalid="ignore")
def _compute_backtest_row(rounds: pl.DataFrame) -> dict[str, float]:
    offset, rounds = rounds["log_offset"].to_numpy()[0], rounds.filter(pl.col("n_tasks") > 0)
    n_tasks = rounds["n_tasks"].to_numpy().sum()
    row: dict[str, float] = {"n_rounds": len(rounds), "n_tasks": int(n_tasks)}
    for score, names in _RATIO_COLUMNS.items():
        scores, benchmark_scores = rounds[score].to_numpy(), rounds[f"benchmark_{score}"].to_numpy()
        row |= zip(names, compute_ratio_interval(scores, benchmark_scores, losses=True), strict=True)
    for name in (*COVERAGE_METRICS, *(f"benchmark_{name}" for name in COVERAGE_METRICS)):
        row[name] = float(rounds[name].to_numpy().sum() / n_tasks)
    return {**row, "log_offset": float(offset)}
