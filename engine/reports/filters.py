"""Report filters, their available values, and display labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.evaluation import EvaluatedRows, build_exclude_predicates, select_evaluated_rows
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.selection.evaluation import parse_exclude, resolve_evaluation
from hubscore.schemas.formatting import format_count, join_names

ALL_SEASONS = "all"
_MAX_NAMED_LOCATIONS = 4
Labels = Mapping[str, Mapping[str, str]]  # task column -> value -> display name


@dataclass(frozen=True)
class ReportFilter:
    """The values that a user selected, as strings. An empty field applies no filter."""

    target: str | None = None
    first_round: str | None = None
    last_round: str | None = None
    horizons: tuple[str, ...] = ()
    locations: tuple[str, ...] = ()
    plot_location: str | None = None  # the location whose forecasts are plotted
    season: str | None = None  # a name or `ALL_SEASONS`; `resolve_season` replaces None
    scale: str | None = None

    @property
    def season_name(self) -> str | None:
        return None if self.season == ALL_SEASONS else self.season

    @property
    def is_narrowed(self) -> bool:
        """Whether rounds, horizons or locations are selected."""
        return bool(self.first_round or self.last_round or self.horizons or self.locations)

    def order_round_range(self, rounds: Sequence[str]) -> ReportFilter:
        """Swap the first and last round if they are reversed. `rounds` are the known ones, earliest first."""
        first, last = self.first_round or "", self.last_round or ""
        is_reversed = first in rounds and last in rounds and rounds.index(first) > rounds.index(last)
        return replace(self, first_round=last, last_round=first) if is_reversed else self

    def resolve_season(self, seasons: Mapping[str, Sequence[str]], default: str | None) -> ReportFilter:
        """Set `season` to the one requested, else the one of the selected rounds, else `default`, else the last.

        `seasons` has the rounds of each season, earliest first.
        """
        if not seasons:
            return replace(self, season=None)
        if self.season in (ALL_SEASONS, *seasons):
            return self
        by_round: dict[str | None, str] = {round_: name for name, rounds in seasons.items() for round_ in rounds}
        season = default or list(seasons)[-1]
        if self.last_round:
            season = by_round.get(self.last_round, ALL_SEASONS)
        return replace(
            self, season=ALL_SEASONS if self.first_round and by_round.get(self.first_round) != season else season
        )

    def filter_rows(self, rows: pl.DataFrame, axes: ColumnRoles) -> pl.DataFrame:
        """Return the matching rows. Filters on columns that `rows` lacks are ignored."""
        target = () if self.target is None else (self.target,)
        selected: dict[str, Sequence[str]] = {axes.target_column or "": target}
        selected |= {"horizon": self.horizons, "location": self.locations}
        predicates = []
        if self.season_name:
            column, seasons = axes.get_season_values(rows)
            predicates += _build_predicates(rows[column], seasons.get(self.season_name, ())) if column else []
        for name, values in selected.items():
            if values and name in rows.columns:
                predicates += _build_predicates(rows[name], values)
        bounds = list(filter(None, (self.first_round, self.last_round)))
        if bounds and axes.round_column and axes.round_column in rows.columns:
            order = sort_rounds([*get_distinct_strings(rows[axes.round_column]), *bounds], axes)
            start = order.index(self.first_round) if self.first_round else 0
            end = order.index(self.last_round) + 1 if self.last_round else None
            predicates += _build_predicates(rows[axes.round_column], order[start:end])
        return rows.filter(predicates) if predicates else rows

    def drop_excluded_rows(self, rows: pl.DataFrame, axes: ColumnRoles) -> EvaluatedRows:
        """Apply the hub's `exclude`, except to horizons and locations that are selected, such as a national total."""
        if axes.evaluation:
            selected = {axes.target_column, "horizon" * bool(self.horizons), "location" * bool(self.locations)}
            exclude = [item for item in parse_exclude(axes.evaluation["exclude"]) if not item.keys() <= selected]
            axes = replace(axes, evaluation={**axes.evaluation, "exclude": exclude})
        return select_evaluated_rows(rows, axes, None)


def _build_predicates(column: pl.Series, selected: Iterable[str]) -> list[pl.Expr]:
    """Return a membership predicate for `column`, or an empty list if all its values are selected."""
    values = column.unique()
    matching = values.filter(values.cast(pl.String).is_in(list(selected)))
    return [pl.col(column.name).is_in(matching.implode())] * (len(matching) < len(values))


def get_distinct_strings(column: pl.Series) -> list[str]:
    """Return the distinct non-null values as strings, sorted in their original dtype."""
    return column.unique().drop_nulls().sort().cast(pl.String).to_list()


def sort_rounds(rounds: Iterable[str], axes: ColumnRoles) -> list[str]:
    names = pl.Series(list(set(rounds)), dtype=pl.String)
    return names.gather(axes.get_round_indices(names).arg_sort()).to_list()


@dataclass(frozen=True)
class FilterOptions:
    """The distinct values of each filterable column, as sorted strings."""

    targets: list[str] = field(default_factory=list)
    rounds: list[str] = field(default_factory=list)
    horizons: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)
    seasons: list[str] = field(default_factory=list)
    scales: list[str] = field(default_factory=list)
    excluded_columns: frozenset[str] = frozenset()  # those in which the hub's `exclude` hides values by default

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, axes: ColumnRoles) -> FilterOptions:
        """Collect the rounds, horizons and locations of `rows`."""

        def get_values(name: str | None) -> list[str]:
            return get_distinct_strings(rows[name]) if name and name in rows.columns else []

        return cls([], sort_rounds(get_values(axes.round_column), axes), get_values("horizon"), get_values("location"))


def describe_tasks(shown: FilterOptions, labels: Labels, clauses: Iterable[str] = ()) -> str:
    """Return text such as "26 rounds, 2025-10-18 to 2026-04-11; horizons 1, 2; 12 locations", then `clauses`."""
    parts = []
    if rounds := shown.rounds:
        parts.append(f"{len(rounds):,} rounds, {rounds[0]} to {rounds[-1]}" if rounds[1:] else f"round {rounds[0]}")
    if shown.horizons:
        parts.append(f"horizon{'s' * (len(shown.horizons) > 1)} {join_names(shown.horizons, 12)}")
    if len(shown.locations) > _MAX_NAMED_LOCATIONS:
        parts.append(format_count(len(shown.locations), "location"))
    elif shown.locations:
        names = list(get_display_names(labels, "location", shown.locations).values())
        parts.append(f"location{'s' * (len(names) > 1)} " * names[0].isdigit() + join_names(names))
    return "; ".join([*parts, *dict.fromkeys(clauses)])


def get_display_names(labels: Labels, column: str | None, values: Iterable[str]) -> dict[str, str]:
    """Map each value to its display name. Duplicate names get the value as a suffix."""
    known = labels.get(column or "", {})
    names = {value: known.get(value) or value for value in values}
    counts = Counter(names.values())
    return {value: name if counts[name] == 1 else f"{name} ({value})" for value, name in names.items()}


@dataclass(frozen=True)
class JobView[SummaryT: Mapping[str, Any] = Any]:
    """A finished job with a user's filters and display labels. Without `SummaryT`, it may be of any kind."""

    job: FinishedJob[SummaryT]
    filters: ReportFilter = ReportFilter()
    labels: Labels = frozendict()

    def get_axes(self, table: str) -> ColumnRoles:
        return ColumnRoles.from_summary(self.job.summary, self.job.load_table(table).columns)

    def get_rows(self, table: str) -> pl.DataFrame:
        return self.filters.filter_rows(self.job.load_table(table), self.get_axes(table))

    def get_evaluated_rows(self, table: str) -> EvaluatedRows:
        """Return the filtered rows less those that the hub excludes."""
        return self.filters.drop_excluded_rows(self.get_rows(table), self.get_axes(table))

    def get_filter_options(self, table: str) -> FilterOptions:
        """Return the rounds, horizons and locations that the selected target and season have."""
        axes = self.get_axes(table)
        rows = ReportFilter(self.filters.target, season=self.filters.season).filter_rows(
            self.job.load_table(table), axes
        )
        predicates = build_exclude_predicates(rows.schema, axes)
        excluded = {name for item, predicate in predicates if rows.select(predicate.any()).item() for name in item}
        return replace(FilterOptions.from_rows(rows, axes), excluded_columns=frozenset(excluded))

    def explain_no_rows(self, table: str, is_scored: bool = True) -> str:
        """Return a sentence that names the filters which leave no row of `table`."""
        filters, axes = self.filters, self.get_axes(table)
        rows = ReportFilter(filters.target, season=filters.season).filter_rows(self.job.load_table(table), axes)
        subject = "of this target" + f" in the season {filters.season_name}" * bool(filters.season_name)
        first, last = filters.first_round or "the first", filters.last_round or "the latest"
        causes = {f"a round from {first} to {last}": ReportFilter(None, filters.first_round, filters.last_round)}
        for column, selection in (
            ("horizon", ReportFilter(horizons=filters.horizons)),
            ("location", ReportFilter(locations=filters.locations)),
        ):
            names = get_display_names(self.labels, column, selection.horizons or selection.locations)
            causes[f"the {column} {join_names(list(names.values()), 5)}"] = selection
        if rows.is_empty() or not filters.is_narrowed:
            return f"No forecast {subject} has been {'scored' if is_scored else 'combined'}."
        noun = "scored task" if is_scored else "ensemble"
        if unmatched := [text for text, selection in causes.items() if selection.filter_rows(rows, axes).is_empty()]:
            return f"No {noun} {subject} has {' or '.join(unmatched)}."
        return f"No {noun} {subject} has the chosen rounds, horizons and locations together."


@dataclass(frozen=True)
class TableOutline:
    """The targets of a table, and the rounds and seasons of one of them."""

    targets: list[str]
    target: str | None
    rounds: list[str]
    seasons: dict[str, list[str]]
    default_season: str | None  # the latest with a task that the hub does not exclude

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, axes: ColumnRoles, target: str | None) -> TableOutline:
        """Outline `target`, or by default the largest. Only the task columns of `rows` are used."""
        targets = get_distinct_strings(rows[axes.target_column]) if axes.target_column in rows.columns else []
        target = _get_default_target(rows, axes) if target is None else target
        rows = ReportFilter(target).filter_rows(rows, axes)
        default_season = select_evaluated_rows(rows, axes).season
        return cls(
            targets, target, FilterOptions.from_rows(rows, axes).rounds, axes.get_season_values(rows)[1], default_season
        )

    def resolve_filters(self, filters: ReportFilter) -> ReportFilter:
        filters = replace(filters, target=self.target).order_round_range(self.rounds)
        return filters.resolve_season(self.seasons, self.default_season)


def get_hub_roles(hub: Hub) -> ColumnRoles:
    """Return the roles that filter a hub's own forecasts, as a job's filter its tables."""
    config, rounds = hub.config, tuple(hub.inventory.rounds.cast(pl.String))
    return ColumnRoles(config.round_column, config.target_column, rounds, resolve_evaluation(hub))


def apply_labels(column: pl.Series, labels: Labels) -> pl.Series:
    """Replace a task column's values with their display names."""
    names = get_display_names(labels, column.name, get_distinct_strings(column))
    return column.cast(pl.String).replace(names).fill_null("none")


def _get_default_target(rows: pl.DataFrame, axes: ColumnRoles) -> str | None:
    """Return the target with the most rows. Reports show one target at a time because units differ."""
    if not axes.target_column or axes.target_column not in rows.columns:
        return None
    counts = rows.group_by(_target=axes.target_column).agg(_size=pl.len()).drop_nulls()
    return next(iter(counts.sort("_size", "_target", descending=[True, False])["_target"].cast(pl.String)), None)
