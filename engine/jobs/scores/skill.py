"""Relative skill within each comparison set (`_comparison`) of an aggregate, with confidence intervals."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import find_run_starts
from hubscore.engine.jobs.confidence_bounds import RoundSums
from hubscore.engine.scoring.relative_skill import cap_scores, compute_relative_skill, compute_skill_residuals
from hubscore.schemas.aggregates import ScoresAggregate

_SKILL, _VARIANCE, _ROUNDS = pl.col("_skill"), pl.col("_variance"), pl.col("_rounds")


def compute_skill_tables(rows: pl.DataFrame, metric: str, options: ScoresAggregate) -> list[pl.DataFrame]:
    """Compute the relative skill columns of one metric from `AggregateGroups.rows`, as tables keyed by `_group`."""
    is_baseline = pl.col("model_id").eq_missing(pl.lit(options.baseline, pl.String))
    rows = rows.select("_comparison", "_group", "_task", "^_round$", metric, _baseline=is_baseline).drop_nulls(metric)
    rows = _add_skills(rows.sort("_comparison", "_task"), metric, bool(options.interval))
    skills = rows.group_by("_group").agg(pl.first("_comparison", "_baseline", "_skill")).sort("_group")
    baseline = _get_baseline_value(_SKILL)
    columns = {f"{metric}_relative_skill": _SKILL}
    if options.baseline is not None:
        columns[f"{metric}_scaled_relative_skill"] = pl.when(baseline > 0, baseline.is_finite()).then(_SKILL / baseline)
    values = skills.select("_group", **columns)
    if not options.interval:
        return [values]
    tables = [values]
    for name, (rounds, error) in zip(columns, _iter_log_errors(rows, options.interval), strict=False):
        skill = values[name].to_numpy()[np.searchsorted(values["_group"], rounds.group_ids)]
        tables.append(rounds.build_bounds_table(f"{name}_", rounds.seasons.compute_log_bounds(skill, skill * error)))
    return tables


def _get_baseline_value(column: pl.Expr, *within: str) -> pl.Expr:
    return pl.when("_baseline").then(column).max().over("_comparison", *within)


def _add_skills(rows: pl.DataFrame, metric: str, with_residuals: bool) -> pl.DataFrame:
    """Add `_skill` and, if `with_residuals`, `_residual`. `rows` is sorted by comparison set, then task."""
    scores = cap_scores(metric, rows[metric].to_numpy())
    skill, residual = np.zeros((2, len(rows)))
    for row_indices, comparison, task, model in _batch_comparison_sets(rows):
        stack = np.full((comparison.max() + 1, task.max() + 1, model.max() + 1), np.nan)
        stack[comparison, task, model] = scores[row_indices]
        skill[row_indices] = compute_relative_skill(stack)[comparison, model]
        if with_residuals:
            residual[row_indices] = compute_skill_residuals(stack)[comparison, task, model]
    return rows.with_columns(pl.Series("_skill", skill, nan_to_null=True), pl.Series("_residual", residual))


def _batch_comparison_sets(rows: pl.DataFrame) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """Batch comparison sets of similar size, so that thousands of them need only one kernel call.

    Yields each batch's row indices, and each row's indices into a `(comparison set, task, model)` array.
    """
    starts = find_run_starts(rows["_comparison"].to_numpy())
    comparison = np.arange(len(starts)).repeat(np.diff(starts, append=len(rows)))

    def to_local_index(id_column: pl.Series) -> Ints:
        ids = id_column.to_numpy().astype(np.int64)
        return np.asarray(ids - np.minimum.reduceat(ids, starts)[comparison])

    # Within a comparison set, tasks are sorted and group IDs form a range that no other set overlaps.
    task, model = to_local_index(rows["_task"].rle_id()), to_local_index(rows["_group"].rank("dense"))
    task_bits, model_bits = (np.frexp(np.maximum.reduceat(index, starts))[1] for index in (task, model))
    size_classes = 64 * task_bits + model_bits
    for size_class in np.unique(size_classes):
        batch = np.flatnonzero((size_classes == size_class)[comparison])
        yield (batch, np.cumsum(size_classes == size_class)[comparison[batch]] - 1, task[batch], model[batch])


def _iter_log_errors(rows: pl.DataFrame, level: float) -> Iterator[tuple[RoundSums, Floats]]:
    """Yield the standard errors of the groups' log skills, then those of their log scaled skills."""
    rounds = RoundSums.from_rows(rows, level)
    seasons, residuals = rounds.seasons, rounds.sum_by_round(rounds.rows["_residual"])
    # A skill that no model pair contributes to has no standard error.
    has_error = (seasons.sum_by_series(np.abs(residuals)) > 0) & np.isfinite(seasons.critical_values)
    variance = pl.Series(np.where(has_error, seasons.compute_standard_error(residuals) ** 2, np.nan), nan_to_null=True)
    cells = rounds.rows[rounds.row_starts].with_columns(_residual=residuals)
    groups = cells.unique("_group", keep="first", maintain_order=True)
    groups = groups.with_columns(_variance=variance, _rounds=seasons.lengths)
    groups = groups.with_columns(_overlap_variance=_estimate_short_overlap_variance())
    yield rounds, groups.select((_VARIANCE + pl.col("_overlap_variance")).sqrt()).to_series().to_numpy()

    # The errors of a model and the baseline are correlated in shared rounds, and independent in the other rounds.
    difference = pl.col("_residual") - _get_baseline_value(pl.col("_residual"), "_round")
    shared = RoundSums.from_rows(cells.with_columns(difference).drop_nulls("_residual"), level)
    lengths = shared.seasons.lengths
    _, error = shared.seasons.estimate_ratio(shared.sum_by_round(shared.rows["_residual"]), shared.row_counts)
    groups = groups.filter(pl.col("_group").is_in(pl.Series(shared.group_ids).implode()))
    shared_rounds = pl.Series(lengths)
    model_variance = _VARIANCE * (1 - shared_rounds / _ROUNDS)
    baseline_variance = _get_baseline_value(_VARIANCE) * (1 - shared_rounds / _get_baseline_value(_ROUNDS))
    unshared = pl.when("_baseline").then(0).otherwise(model_variance + baseline_variance + pl.col("_overlap_variance"))
    yield shared, np.sqrt((error * lengths) ** 2 + groups.select(unshared).to_series().to_numpy())


def _estimate_short_overlap_variance() -> pl.Expr:
    """Estimate the variance that competitors with few rounds add to a log skill.

    A pair's residuals sum to 0 over its shared rounds, so the low-frequency variance estimator misses the error of a
    short overlap. Each such pair gets the comparison set's mean per-round variance for both its models, doubled
    because models that participate briefly are often among the most erratic.
    """
    models = pl.len().over("_comparison")
    per_round = (_VARIANCE * _ROUNDS).mean().over("_comparison") * models / (models - 1)
    excess = 1 / _ROUNDS - 1 / _ROUNDS.max().over("_comparison")
    return 4 * per_round * (excess.sum().over("_comparison") - excess) / models**2
