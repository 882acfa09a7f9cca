"""Grouping, ranking and ordering for the aggregates of a job's rows, and shared parts of ranking headlines."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from hubscore.engine.categorical import build_frame_keys, factorize_column
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.ingestion.reserved_columns import get_result_task_columns
from hubscore.engine.jobs.evaluation import drop_excluded_rows
from hubscore.engine.scoring.intervals import MIN_ROUNDS
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.aggregates import AggregateOptions, EvaluationOptions
from hubscore.schemas.errors import InvalidInputError

# Values equal to this many significant digits tie, so that ranks do not depend on summation order.
_TIE_DIGITS = 12


def add_key_ids(rows: pl.DataFrame, **keys: list[str]) -> pl.DataFrame:
    """For each keyword, add an integer column that is equal for rows with equal values in the listed task columns."""
    # A job's rows are contiguous by task, so only the first row of each run needs a key.
    names = {name for columns in keys.values() for name in columns}
    changes = [pl.col(name).ne_missing(pl.col(name).shift()) for name in names]
    is_run_start = rows.select(pl.any_horizontal(pl.int_range(pl.len()) == 0, *changes)).to_series()
    first_rows = rows.select(names).filter(is_run_start) if names else rows.head(1)
    run_index = is_run_start.cum_sum() - 1
    id_columns = (pl.Series(key, build_frame_keys(first_rows, columns)).rank("dense") for key, columns in keys.items())
    return rows.with_columns(ids.cast(pl.Int64).gather(run_index) for ids in id_columns)


@dataclass(frozen=True)
class AggregateGroups:
    """A job's rows with group IDs, ready for aggregation.

    `rows` has the integer columns `_task`, `_group`, `_comparison` and, if intervals are requested, `_round`.
    `_comparison` identifies a comparison set: the groups that differ only in model and are ranked against each other.
    `model_predicates` are not yet applied to `rows`, so that filtering out a model does not affect other models.
    """

    rows: pl.DataFrame
    by: list[str]
    model_predicates: list[pl.Expr]
    options: AggregateOptions
    roles: ColumnRoles
    submitted: pl.DataFrame | None  # `model_id` and `_season` of each model's seasons; None if there is one season

    @classmethod
    def from_rows(
        cls,
        rows: pl.DataFrame,
        options: AggregateOptions,
        roles: ColumnRoles,
        predicates: Sequence[pl.Expr],
        is_forecast: pl.Expr | None = None,
    ) -> AggregateGroups:
        """Select and group `rows`. `is_forecast` identifies the models' own rows in a table that is padded."""
        rows = select_aggregate_rows(rows, options, roles)
        by, task_columns = _resolve_group_columns(rows, options.by, roles), get_result_task_columns(rows.columns)
        seasons, submitted = roles.get_season_labels(rows), None
        if SEASON_COLUMN in by and SEASON_COLUMN not in rows.columns:
            rows = rows.with_columns(seasons)
        if "model_id" in by and seasons.n_unique() > 1:
            rows = rows.with_columns(_season=seasons.to_physical().cast(pl.Int32).fill_null(-1))
            forecasts = rows.lazy() if is_forecast is None else rows.lazy().filter(is_forecast)
            submitted = forecasts.select("model_id", "_season").unique().collect()
        if options.interval and roles.round_column not in rows.columns:
            raise InvalidInputError("interval requires a round column, but the hub has no round column")
        model_predicates = [predicate for predicate in predicates if "model_id" in predicate.meta.root_names()]
        rows = filter_rows(rows, [item for item in predicates if "model_id" not in item.meta.root_names()])
        task_keys = [name for name in by if name != "model_id"]
        rows = add_key_ids(rows, _task=task_columns, _comparison=task_keys)
        group = rows["_comparison"]
        if "model_id" in by:
            model_index, models = factorize_column(rows["model_id"])
            group = group * len(models) + pl.Series(model_index)
        rows = rows.with_columns(_group=group)
        if options.interval and roles.round_column:
            rows = rows.with_columns(_round=roles.get_round_indices(rows[roles.round_column]).fill_null(0))
        return cls(rows, by, model_predicates, options, roles, submitted)

    @property
    def is_by_model(self) -> bool:
        return "model_id" in self.by

    def filter_input_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows to aggregate. Model predicates apply here only if the groups are not by model."""
        return rows if self.is_by_model else filter_rows(rows, self.model_predicates)

    def compute_statistics(self, rows: pl.DataFrame, *statistics: pl.Expr) -> pl.DataFrame:
        """Return one row per group, with its keys and the `statistics` of `rows`."""
        return rows.group_by("_group").agg(*(pl.first(name) for name in ("_comparison", *self.by)), *statistics)

    def finalize_table(
        self, table: pl.DataFrame, rank_key: pl.Expr | None, extra_tables: Sequence[pl.DataFrame]
    ) -> pl.DataFrame:
        """Convert the output of `compute_statistics`, which must include the count `n`, to the served aggregate.

        `extra_tables` contain additional columns for some groups. Models are ranked by ascending `rank_key`.
        """
        for extra in extra_tables:
            table = table.join(extra.fill_nan(None), on="_group", how="left")
        order = [self._get_sort_key(table, name) for name in self.by if name != "model_id"]
        if self.is_by_model:
            table = self._add_task_counts(table).with_columns(_coverage=(pl.col("n") / pl.col("_tasks")).fill_null(0))
            if rank_key is not None:
                value = rank_key.round_sig_figs(_TIE_DIGITS)
                eligible_value = pl.when(pl.col("_coverage") >= self.options.min_coverage).then(value)
                table = table.with_columns(_rank=eligible_value.rank("min").over("_comparison").cast(pl.Int64))
                order += [pl.col("_rank"), value]
            order.append(pl.col("model_id"))
        table = table.sort(order, nulls_last=True)
        # A hub may have a task column named `coverage` or `rank`.
        names = {f"_{name}": f"model_{name}" if name in self.by else name for name in ("coverage", "rank")}
        table = filter_rows(table, self.model_predicates if self.is_by_model else ()).rename(names, strict=False)
        table = table.with_columns(pl.selectors.enum().cast(pl.String))
        return table.drop("_group", "_comparison", "_tasks", strict=False)

    def _add_task_counts(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add `_tasks`: the tasks of each group's comparison set, in the seasons in which its model submitted."""
        if self.submitted is None:
            return table.join(self.rows.group_by("_comparison").agg(_tasks=pl.n_unique("_task")), on="_comparison")
        by_season = self.rows.group_by("_comparison", "_season").agg(_tasks=pl.n_unique("_task"))
        seasons = table.select("_group", "_comparison", "model_id").join(self.submitted, "model_id")
        counts = seasons.join(by_season, ["_comparison", "_season"]).group_by("_group").agg(pl.sum("_tasks"))
        return table.join(counts, "_group", "left")

    def _get_sort_key(self, table: pl.DataFrame, name: str) -> pl.Expr:
        if name != self.roles.round_column or table[name].dtype != pl.String:
            return pl.col(name)
        return pl.col(name).map_batches(self.roles.get_round_indices, pl.Int64)


def select_aggregate_rows(rows: pl.DataFrame, options: EvaluationOptions, roles: ColumnRoles) -> pl.DataFrame:
    """Apply the options `evaluation` and `season`."""
    return roles.filter_season(drop_excluded_rows(rows, roles) if options.evaluation else rows, options.season)


def _resolve_group_columns(rows: pl.DataFrame, by: list[str], roles: ColumnRoles) -> list[str]:
    known = [name for name in ("model_id", "output_type") if name in rows] + get_result_task_columns(rows.columns)
    known += [SEASON_COLUMN] * (SEASON_COLUMN not in known)
    if unknown := [name for name in by if name not in known]:
        raise InvalidInputError(f"by: unknown column {unknown[0]!r}; the columns are {', '.join(known)}")
    if by:
        return list(dict.fromkeys(by))
    # Targets have different units, so by default their scores are not averaged together.
    target = roles.target_column
    if target and target in rows.columns and rows[target].ne_missing(rows[target].first()).any():
        return ["model_id", target]
    return ["model_id"]


def get_default_interval(roles: ColumnRoles) -> float | None:
    """Return the default confidence level, or None if the hub has no round column."""
    return 0.95 if roles.round_column else None


def add_verdict(ranking: pl.DataFrame, column: str, neutral: float, below: str, above: str) -> pl.DataFrame:
    """Copy the bounds of `column` to `lower` and `upper`, and add a `verdict`: on which side of `neutral` they lie.

    Without an interval, all three columns are null; the verdict is not "unclear".
    """
    nulls = pl.repeat(None, len(ranking), dtype=pl.Float64, eager=True)
    lower, upper = (ranking.get_column(f"{column}_{end}", default=nulls) for end in ("lower", "upper"))
    sides = pl.when(upper < neutral).then(pl.lit(below)).when(lower > neutral).then(pl.lit(above))
    verdict = sides.when(lower.is_not_null()).then(pl.lit("unclear"))
    return ranking.with_columns(lower=lower, upper=upper, verdict=verdict)


def build_ranking_notes(ranking: pl.DataFrame, options: AggregateOptions) -> list[str]:
    """Return sentences that explain the bounds and the nulls in the output of `add_verdict`."""
    notes = []
    if ranking["lower"].is_not_null().any():
        notes.append(f"The bounds are those of a {options.interval:.0%} interval over rounds.")
    if ranking["lower"].null_count():
        notes.append(f"An interval needs {MIN_ROUNDS} rounds; without one, a lead may be chance.")
    if (ranking["coverage"] < options.min_coverage).any():
        notes.append(f"A model that forecast under {options.min_coverage:.0%} of the tasks has no rank.")
    return notes
