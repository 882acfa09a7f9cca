"""Restriction of a job's rows to a season and to the tasks that the hub's `evaluation.exclude` retains."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.scales import describe_scale
from hubscore.engine.selection.evaluation import describe_exclude, parse_exclude, resolve_evaluation
from hubscore.engine.selection.predicates import build_predicates
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import LATEST_SEASON, Conditions, ConditionsList


@dataclass(frozen=True)
class EvaluatedRows:
    """The rows that a headline, a page or history shows."""

    rows: pl.DataFrame
    season: str | None  # None for all seasons
    exclude: ConditionsList  # the hub's conditions that removed rows of the season

    def describe(self, *clauses: str, labels: Mapping[str, Mapping[str, str]] = frozendict()) -> str:
        """Return a sentence that states the season, any further `clauses`, and what was excluded."""
        period = f"Season {self.season}" if self.season else "All rounds"
        excluded = [f"without {describe_exclude(self.exclude, labels)}"] if self.exclude else []
        return ", ".join([period, *clauses, *excluded]) + "."


def get_hub_roles(hub: Hub) -> ColumnRoles:
    """Return the roles of a table that has any of the hub's rounds."""
    config, rounds = hub.config, hub.inventory.rounds
    order = tuple(rounds) if rounds.dtype == pl.String else ()
    return ColumnRoles(config.round_column, config.target_column, order, resolve_evaluation(hub))


def build_exclude_predicates(schema: Mapping[str, Any], roles: ColumnRoles) -> list[tuple[Conditions, pl.Expr]]:
    """Return each alternative of the hub's `exclude` that applies to a table with `schema`, with its predicate."""

    def sort_rounds(extra: list[str]) -> list[str]:
        return roles.sort_rounds(pl.Series(list({*roles.rounds, *extra}), dtype=pl.String)).to_list()

    orders = {roles.round_column: sort_rounds} if roles.round_column and roles.rounds else {}
    predicates = []
    for conditions in parse_exclude(roles.evaluation["exclude"]) if roles.evaluation else ():
        # A table can lack a column, as compound tasks lack horizons. The job's warnings report invalid values.
        with suppress(InvalidInputError):
            predicates.append((conditions, pl.all_horizontal(build_predicates(conditions, schema, "exclude", orders))))
    return predicates


def drop_excluded_rows(rows: pl.DataFrame, roles: ColumnRoles) -> pl.DataFrame:
    """Return the rows that the hub's `exclude` does not match."""
    if not roles.evaluation:
        raise InvalidInputError("evaluation needs the hub's settings: pass a job's result or its unmodified table")
    predicates = [predicate for _, predicate in build_exclude_predicates(rows.schema, roles)]
    return rows.filter(~pl.any_horizontal(predicates)) if predicates else rows


def select_evaluated_rows(rows: pl.DataFrame, roles: ColumnRoles, season: str | None = LATEST_SEASON) -> EvaluatedRows:
    """Apply the hub's `exclude`, and select `season`: a name, `latest`, or None for all.

    A target that would lose all its rows keeps them, so that a job on the national total alone still has an answer.
    """
    predicates = build_exclude_predicates(rows.schema, roles)
    is_excluded = pl.any_horizontal(pl.repeat(False, pl.len()), *(predicate for _, predicate in predicates))
    is_total_loss = is_excluded.all()
    if roles.target_column in rows.columns:
        is_total_loss = is_total_loss.over(roles.target_column or "")
    flagged = rows.with_columns(_is_removed=is_excluded & ~is_total_loss)
    if season:
        columns = filter(None, [roles.get_season_values(rows.head(0))[0], "_is_removed"])
        season = roles.resolve_season(flagged.select(columns).filter(~pl.col("_is_removed")), season)
    flagged = roles.filter_season(flagged, season)
    removed = flagged.filter("_is_removed")
    applied = [conditions for conditions, predicate in predicates if removed.select(predicate.any()).item()]
    return EvaluatedRows(flagged.filter(~pl.col("_is_removed")).drop("_is_removed"), season, applied)


def get_latest_season_filter(rows: pl.DataFrame, roles: ColumnRoles) -> dict[str, list[str]]:
    """Return the rounds of the season that `select_evaluated_rows` selects, as text by column. Empty for all rounds."""
    column, values = roles.get_season_values(rows)
    season = select_evaluated_rows(rows, roles).season
    return {column: values[season]} if column and season else {}


def describe_scope(evaluated: EvaluatedRows, roles: ColumnRoles, request: Mapping[str, Any]) -> str:
    """Return the sentence of a headline that states its season, target, scale and exclusions."""
    targets = evaluated.rows.get_column(roles.target_column or "", default=pl.Series()).unique().drop_nulls()
    target = [f"target {targets[0]}"] if len(targets) == 1 else []
    return evaluated.describe(*target, f"on {describe_scale(request)}")
