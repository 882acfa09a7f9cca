"""Job results, and helpers that merge part results independently of the partitioning."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from hubscore.engine.hub.hub import Inventory
from hubscore.engine.selection.summary import JobSummary


@dataclass(frozen=True)
class Result[SummaryT = dict[str, Any]]:
    """The output of a job. `summary` contains plain JSON values. In `tables`, a missing number is null, never NaN."""

    summary: SummaryT
    tables: dict[str, pl.DataFrame]
    # Additional rows of tables that do not fit in memory at once. Only a `BatchedRunner` sets this.
    extra_chunks: Iterable[dict[str, pl.DataFrame]] = field(default=(), kw_only=True, repr=False)


@dataclass(frozen=True)
class CompletedParts[SummaryT = Any]:
    """The outputs of all parts of a job, ready to merge."""

    summaries: Sequence[SummaryT]  # in part order; parts without scorable tasks are omitted
    iter_chunks: Callable[[str], Iterator[pl.DataFrame]]  # yields a table's rows in order, in chunks of bounded size


def merge_summaries[SummaryT: JobSummary](summaries: Sequence[SummaryT]) -> SummaryT:
    """Sum the counts of the parts' summaries, and unite models and warnings. Other fields come from the first."""
    merged = copy(summaries[0])
    if "observed_values" in merged:
        observed = {(target, column, value) for part in summaries for target, column, value in part["observed_values"]}
        merged["observed_values"] = list(observed)
    merged["models"] = sorted({model for part in summaries for model in part["models"]})
    merged["n_tasks"] = sum(part["n_tasks"] for part in summaries)
    merged["exclusions"] = sum_counts([part["exclusions"] for part in summaries])
    merged["warnings"] = sorted({warning for part in summaries for warning in part["warnings"]})
    return merged


def sum_counts(counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part_counts in counts:
        total.update(part_counts)
    return dict(total)


def sort_tables_by_round(tables: dict[str, pl.DataFrame], inventory: Inventory) -> dict[str, pl.DataFrame]:
    """Sort rows by round, which is the order of parts. Most hubs' tables are already sorted."""
    rounds = inventory.rounds

    def sort_table(table: pl.DataFrame) -> pl.DataFrame:
        if len(rounds) < 2 or rounds.name not in table.columns:
            return table
        table_rounds = table[rounds.name].rle().struct.field("value")
        if table_rounds.equals(rounds.filter(rounds.is_in(table_rounds.implode()))):
            return table
        round_index = pl.col(rounds.name).replace_strict(rounds, range(len(rounds)), default=len(rounds))
        return table.sort(round_index, maintain_order=True)

    return {name: sort_table(table) for name, table in tables.items()}


def count_exclusions(exclusions: pl.DataFrame) -> pl.DataFrame:
    """Count excluded forecasts by task and reason, as `_count`. Unlike the rows, a job's counts fit in memory."""
    return exclusions.group_by(pl.exclude("model_id", "output_type"), maintain_order=True).len("_count")
