"""The aggregate that a standing analysis retains for each run after the run's tables are deleted."""

from dataclasses import dataclass, field

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.evaluation import select_evaluated_rows
from hubscore.engine.jobs.kind import DerivedTableSpec, FinishedJob
from hubscore.engine.jobs.registry import KINDS
from hubscore.engine.jobs.scales import get_job_scale


@dataclass(frozen=True)
class RunRanking:
    """The model ranking of one run."""

    round: str | None  # the hub's latest round
    output_type: str
    target_column: str | None
    aggregate: pl.DataFrame = field(default_factory=pl.DataFrame)


def get_history_table(kind: str) -> DerivedTableSpec | None:
    """Return the derived table whose history an analysis of this kind records, if any."""
    return next((table for table in KINDS[kind].derived_tables.values() if table.get_history_options), None)


def compute_history_aggregate(table: DerivedTableSpec, job: FinishedJob) -> pl.DataFrame:
    """Aggregate a run's latest season under the hub's `exclude`, and label the rows with their `season` and `scale`.

    It always groups by target, so that runs with different target sets are comparable.
    """
    assert table.get_history_options
    rows = job.load_table(table.source)
    roles = ColumnRoles.from_summary(job.summary, rows.columns)
    evaluated = select_evaluated_rows(rows, roles)
    by = ["model_id", *(name for name in [roles.target_column] if name in rows.columns)]
    options = table.get_history_options(job.summary, evaluated.rows)
    aggregate = table.compute(evaluated.rows, options.model_copy(update={"by": by}), roles, ()).filter(pl.col("n") > 0)
    return aggregate.with_columns(season=pl.lit(evaluated.season, pl.String), scale=pl.lit(get_job_scale(job.request)))
