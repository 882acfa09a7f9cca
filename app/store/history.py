"""History of a standing analysis: the last run of each round, with its aggregate."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

import polars as pl
import sqlalchemy as sa
from pydantic_core import to_jsonable_python
from sqlalchemy.dialects.postgresql import insert

from hubscore.app.store import hubs
from hubscore.app.store.analyses import Analysis
from hubscore.app.store.results import COLUMN_DTYPES, get_type_name
from hubscore.app.store.schema import history, jobs
from hubscore.engine.hub.columns import format_value, parse_series
from hubscore.engine.jobs.history import RunRanking

_H, _J = history.c, jobs.c


@dataclass(frozen=True)
class HistoryEntry:
    round: str | None
    revision: int
    version: int  # of the analysis's request
    job_id: UUID | None  # None once the run is deleted
    finished_at: datetime
    output_type: str
    n_scored: int


def record_run(connection: sa.Connection, job_id: UUID, ranking: RunRanking) -> None:
    """Record a run that is being published, unless the round already has a newer one."""
    run = connection.execute(sa.select(_J.analysis_id, _J.revision, _J.analysis_version).where(_J.id == job_id)).one()
    table = ranking.aggregate
    # Store floats as strings, because JSON cannot represent infinity.
    rows = to_jsonable_python(table.with_columns(pl.selectors.float().cast(pl.String)).to_dicts())
    values = {
        "revision": run.revision,
        "version": run.analysis_version,
        "job_id": job_id,
        "finished_at": sa.func.clock_timestamp(),
        "output_type": ranking.output_type,
        "n_scored": table["n"].sum() if len(table) else 0,
        "target_column": ranking.target_column,
        "column_types": {name: get_type_name(dtype) for name, dtype in table.schema.items()},
        "rows": rows,
    }
    upsert = insert(history).values(analysis_id=run.analysis_id, round=ranking.round or "", **values)
    is_newer = sa.tuple_(_H.revision, _H.version) <= sa.tuple_(run.revision, run.analysis_version)
    connection.execute(upsert.on_conflict_do_update(history.primary_key, set_=values, where=is_newer))


def list_entries(connection: sa.Connection, hub_id: int, analysis_id: int) -> list[HistoryEntry]:
    """List an analysis's history entries in round order, without their aggregates."""
    round_name = sa.func.nullif(_H.round, "")
    query = sa.select(round_name, _H.revision, _H.version, _J.id, _H.finished_at, _H.output_type, _H.n_scored)
    query = query.outerjoin(jobs, _J.id == _H.job_id).where(_H.analysis_id == analysis_id)
    by_round = {row[0]: HistoryEntry(*row) for row in connection.execute(query)}
    if len(by_round) < 2:
        return list(by_round.values())
    config = hubs.get_config(connection, hub_id, max(entry.revision for entry in by_round.values()))
    order = config.sort_rounds(pl.Series(list(filter(None, by_round)), dtype=pl.String))
    return [by_round[round_] for round_ in (None, *order) if round_ in by_round]


def find_previous_entry(connection: sa.Connection, analysis: Analysis) -> HistoryEntry | None:
    """Find the entry to compare the served run with: the latest earlier one with a different `n_scored`.

    A week's observations often arrive just before its round opens, so the previous round can equal the current one.
    """
    items = list_entries(connection, analysis.hub_id, analysis.id)
    i = next((i for i, entry in enumerate(items) if entry.job_id and entry.job_id == analysis.job_id), 0)
    comparable = [e for e in items[:i] if (e.version, e.output_type) == (items[i].version, items[i].output_type)]
    earlier = [entry for entry in comparable if entry.n_scored != items[i].n_scored] or comparable
    return earlier[-1] if earlier else None


def load_aggregate(connection: sa.Connection, analysis_id: int, round_: str | None) -> pl.DataFrame:
    """Load one entry's aggregate, which is empty if the job kind has none."""
    query = sa.select(history).where(_H.analysis_id == analysis_id, _H.round == (round_ or ""))
    entry = connection.execute(query).first()
    if not entry or not entry.rows:
        return pl.DataFrame()

    def parse_column(name: str, column_type: str) -> pl.Series:
        texts = [None if row[name] is None else format_value(row[name]) for row in entry.rows]
        return parse_series(pl.Series(name, texts, pl.String), COLUMN_DTYPES[column_type]())

    return pl.DataFrame([parse_column(name, column_type) for name, column_type in entry.column_types.items()])
