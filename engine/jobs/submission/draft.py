"""The rows of a submission file in progress, and the record of what was left out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.model_tasks import format_task_column
from hubscore.engine.validation.report import describe_task
from hubscore.schemas.formatting import format_count

TARGET = "_target"  # the target's name, or "" in a hub without a target column
MEMBER_COUNT = "_member_count"
MODEL_TASK = "_model_task"  # `ModelTaskRules.index`
SERIES_KEY = (TARGET, "output_type")  # what a published ensemble's layout and rounding are inferred for


def format_tasks(rows: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Return `rows` with their task columns as text, and with the column `TARGET`."""
    texts = rows.with_columns(format_task_column(rows[name]) for name in get_task_columns(config.columns))
    target = pl.col(config.target_column).fill_null("") if config.target_column else pl.lit("")
    return texts.with_columns(target.alias(TARGET), pl.col("output_type").cast(pl.String))


@dataclass
class Draft:
    """Model output of one round, with text task columns and the internal columns `TARGET` and `MEMBER_COUNT`."""

    rows: pl.DataFrame
    config: HubConfig
    round: str
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was inferred
    omitted_counts: Counter[str] = field(default_factory=Counter)  # tasks by reason
    _examples: dict[str, str] = field(default_factory=dict)

    @property
    def task_key(self) -> list[str]:
        """The columns that identify one forecast."""
        return [*get_task_columns(self.config.columns), "output_type"]

    def omit_tasks(self, is_omitted: pl.Expr | pl.Series, reason: str) -> None:
        """Remove each forecast that has a row for which `is_omitted` is true. `reason` completes "N tasks ..."."""
        marked = self.rows.with_columns(_omitted=is_omitted).with_columns(pl.col("_omitted").any().over(self.task_key))
        if len(omitted := marked.filter("_omitted")):
            self.rows = marked.filter(~pl.col("_omitted")).drop("_omitted")
            self.omitted_counts[reason] += omitted.n_unique(self.task_key)
            columns = [name for name in self.task_key if name != self.config.round_column]
            self._examples.setdefault(reason, describe_task(omitted.row(0, named=True), columns))

    def iter_omission_warnings(self) -> Iterator[str]:
        for reason, count in self.omitted_counts.items():
            yield f"the file omits {format_count(count, 'task')} {reason}, such as {self._examples[reason]}"
