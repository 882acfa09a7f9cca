"""The round and target columns of a job's tables, and the seasons of their rounds, as recorded in the job's summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from hubscore.engine.hub.columns import ROUND_COLUMNS, get_natural_sort_key
from hubscore.engine.hub.seasons import SEASON_COLUMN, Evaluation, Seasons, group_rounds, infer_seasons, resolve_season


@dataclass(frozen=True)
class ColumnRoles:
    round_column: str | None = None
    target_column: str | None = None
    rounds: tuple[str, ...] = ()  # as text, earliest first; empty if the natural sort order is chronological
    evaluation: Evaluation | None = field(default=None, hash=False)  # None for rows whose job is unknown

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any], columns: Sequence[str]) -> ColumnRoles:
        """Read the roles from a job's summary, defaulting to the standard hubverse names among `columns`."""
        round_column = summary.get("round_column", next((name for name in ROUND_COLUMNS if name in columns), None))
        target_column = summary.get("target_column", "target" if "target" in columns else None)
        return cls(round_column, target_column, tuple(summary.get("round_order") or ()), summary.get("evaluation"))

    def get_round_indices(self, rounds: pl.Series) -> pl.Series:
        """Return each row's zero-based index among the distinct values of `rounds`."""
        if rounds.dtype != pl.String:
            return rounds.rank("dense").cast(pl.Int64) - 1
        order = self.sort_rounds(rounds.unique().drop_nulls())
        return rounds.cast(pl.Enum(order)).to_physical().cast(pl.Int64)

    def sort_rounds(self, rounds: pl.Series) -> pl.Series:
        """Sort distinct rounds that are given as text."""
        indices = {name: i for i, name in enumerate(self.rounds)}
        return pl.Series(sorted(rounds, key=lambda n: (indices.get(n, 0), get_natural_sort_key(n))), dtype=pl.String)

    def get_season_values(self, rows: pl.DataFrame) -> tuple[str | None, dict[str, list[str]]]:
        """Return the column that determines the season, and its values as text in each season that has rows.

        That is the round column, unless a task column is named `season`.
        """
        column = SEASON_COLUMN if SEASON_COLUMN in rows.columns else self.round_column
        if not column or column not in rows.columns:
            return None, {}
        values = rows[column].unique().drop_nulls()
        if column == SEASON_COLUMN:
            return column, {name: [name] for name in sorted(values.cast(pl.String), key=get_natural_sort_key)}
        seasons: Seasons = {}
        if self.evaluation:
            seasons = self.evaluation["seasons"]
        elif values.dtype == pl.Date:
            seasons = infer_seasons({str(day): day for day in values})
        return column, group_rounds(values.cast(pl.String), seasons, self.sort_rounds)

    def list_seasons(self, rows: pl.DataFrame) -> list[str]:
        """Return the seasons that have rows, earliest first."""
        return list(self.get_season_values(rows)[1])

    def get_season_labels(self, rows: pl.DataFrame) -> pl.Series:
        """Return each row's season, as an enum in chronological order. It is null for a round outside every season."""
        column, grouped = self.get_season_values(rows)
        if not (column and grouped):
            return pl.Series(SEASON_COLUMN, dtype=pl.Enum([])).clear(len(rows))
        names = {value: name for name, values in grouped.items() for value in values}
        runs = rows[column].rle()  # rows are contiguous by round
        labels = runs.struct.field("value").cast(pl.String).replace_strict(names, default=None)
        return labels.cast(pl.Enum(list(grouped))).gather(rows[column].rle_id()).alias(SEASON_COLUMN)

    def resolve_season(self, rows: pl.DataFrame, season: str) -> str | None:
        """Validate a season's name. `latest` is the last season that has rows, or None if there is none."""
        available = self.list_seasons(rows)
        is_declared = self.evaluation and SEASON_COLUMN not in rows.columns
        names = list(self.evaluation["seasons"]) if self.evaluation and is_declared else available
        return resolve_season(season, names, available, "the job")

    def filter_season(self, rows: pl.DataFrame, season: str | None) -> pl.DataFrame:
        """Return the rows of `season`: a name, `latest`, or None for all."""
        if not (name := season and self.resolve_season(rows, season)):
            return rows
        return rows.filter(self.get_season_labels(rows).cast(pl.String) == name)
