"""Confidence intervals for all groups of an aggregate, vectorized.

Each function takes the `RoundSums` of `AggregateGroups.rows` and returns lower and upper bounds, NaN where undefined.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import find_run_starts
from hubscore.engine.scoring.intervals import IntervalEstimator

_MIN_TAIL_ROUNDS = 4
_SLOPE_ERROR_FACTOR = 1.1  # the slope of the quantile function is itself an estimate


@dataclass(frozen=True)
class RoundSums:
    """Rows indexed for summation within each group and round."""

    rows: pl.DataFrame  # sorted by group, then round
    row_starts: Ints  # (round,)
    seasons: IntervalEstimator
    group_ids: Ints  # (series,) `_group` values
    row_counts: Floats  # (round,)

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, level: float) -> RoundSums:
        rows = rows.sort("_group", "_round", maintain_order=True)
        group = rows["_group"].to_numpy()
        starts = np.union1d(find_run_starts(group), find_run_starts(rows["_round"].to_numpy()))
        group_starts = find_run_starts(group[starts])
        seasons = IntervalEstimator(np.diff(group_starts, append=len(starts)), level)
        row_counts = np.diff(starts, append=len(rows)).astype(np.float64)
        return cls(rows, starts, seasons, group[starts][group_starts], row_counts)

    def sum_by_round(self, values: Floats | pl.Series) -> Floats:
        """Sum values of shape `(row,)` to shape `(round,)`."""
        return np.add.reduceat(np.asarray(values, np.float64), self.row_starts)

    def build_bounds_table(self, prefix: str, bounds: tuple[Floats, Floats]) -> pl.DataFrame:
        """Return `_group`, `<prefix>lower` and `<prefix>upper`. Both bounds are NaN if either is not finite."""
        lower, upper = np.where(np.isfinite(np.stack(bounds)).all(0), bounds, np.nan)
        return pl.DataFrame({"_group": self.group_ids, f"{prefix}lower": lower, f"{prefix}upper": upper})


def compute_mean_bounds(rounds: RoundSums, column: str, per: str | None = None) -> tuple[Floats, Floats]:
    """Bound the mean of a column of loss differences or, with `per`, the ratio of its sum to that column's sum."""
    seasons, sums = rounds.seasons, rounds.sum_by_round(rounds.rows[column])
    denominators = rounds.sum_by_round(rounds.rows[per]) if per else rounds.row_counts
    magnitude, _ = seasons.estimate_ratio(np.abs(sums), denominators)
    return seasons.compute_skewed_bounds(*seasons.estimate_ratio(sums, denominators), magnitude)


def compute_loss_bounds(rounds: RoundSums, column: str) -> tuple[Floats, Floats]:
    """Bound the mean of a loss; the lower bound is positive. An all-zero loss has no scale, and so no interval."""
    mean, error = rounds.seasons.estimate_ratio(rounds.sum_by_round(rounds.rows[column]), rounds.row_counts)
    return rounds.seasons.compute_log_bounds(mean, error)[0], rounds.seasons.compute_skewed_bounds(mean, error, mean)[1]


def compute_proportion_bounds(rounds: RoundSums, proportions: pl.Series) -> tuple[Floats, Floats]:
    """Bound the mean of values in [0, 1]."""
    mean, error = rounds.seasons.estimate_ratio(rounds.sum_by_round(proportions), rounds.row_counts)
    return rounds.seasons.compute_wilson_bounds(mean, error, rounds.seasons.sum_by_series(rounds.row_counts))


def compute_quantile_bounds(rounds: RoundSums, column: str, level: float) -> tuple[Floats, Floats]:
    """Bound a quantile by Woodruff's method, from the standard error of the proportion of values below it."""
    seasons, values = rounds.seasons, rounds.rows[column].to_numpy()
    count = seasons.sum_by_series(rounds.row_counts).astype(np.int64)
    sorted_values, offsets = rounds.rows.sort("_group", column)[column].to_numpy(), np.cumsum(count) - count

    def get_quantile(probability: Floats | float) -> Floats:
        index = np.clip(np.nan_to_num(probability), 0, 1) * (count - 1)
        below, above = (sorted_values[offsets + side(index).astype(np.int64)] for side in (np.floor, np.ceil))
        return np.asarray(below + index % 1 * (above - below))

    estimate = get_quantile(level)
    side = np.sign(estimate.repeat(count) - values)
    _, error = seasons.estimate_ratio(rounds.sum_by_round((side + 1) / 2), rounds.row_counts)
    error = _SLOPE_ERROR_FACTOR * np.maximum(error, np.sqrt(level * (1 - level) / count))
    # The slope of the quantile function extrapolates beyond the observed values, which short seasons require.
    low, high = np.maximum(level - error, 0), np.minimum(level + error, 1)
    lower, upper = seasons.compute_bounds(estimate, error * (get_quantile(high) - get_quantile(low)) / (high - low))
    margin = seasons.critical_values * error
    if level < 0.5:
        lower = np.minimum(lower, get_quantile(level - margin))
    if level > 0.5:
        upper = np.maximum(upper, get_quantile(level + margin))
    # A tail that is observed in only a few rounds cannot be bounded reliably.
    tail_rounds = seasons.sum_by_series(np.sign(rounds.sum_by_round((side * (0.5 - level) >= 0).astype(np.float64))))
    is_reliable = (tail_rounds >= _MIN_TAIL_ROUNDS) & (seasons.lengths * min(level, 1 - level) > 1.499)
    return np.where(is_reliable, lower, np.nan), np.where(is_reliable, upper, np.nan)
