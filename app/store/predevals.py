"""Files of predevals bundles. Each bundle belongs to a run of the analysis `PREDEVALS`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from hubscore.app.store.analyses import BUNDLE_PREFIX
from hubscore.app.store.schema import analyses, jobs, predevals_files, served_runs

PREDEVALS = f"{BUNDLE_PREFIX}predevals"
_A, _F, _S = analyses.c, predevals_files.c, served_runs.c


@dataclass(frozen=True)
class ServedFile:
    revision: int
    stale: bool
    content: bytes | None  # None if the bundle has no such file


def save_files(connection: sa.Connection, job_id: UUID, files: Mapping[str, bytes]) -> None:
    rows = [{"job_id": job_id, "path": path, "content": content} for path, content in files.items()]
    connection.execute(predevals_files.insert(), rows)


def find_served_file(connection: sa.Connection, hub_id: int, path: str) -> ServedFile | None:
    """Find a file of the hub's latest bundle, in one query because the next run deletes this run's files."""
    joined = analyses.join(served_runs, _S.analysis_id == _A.id)
    joined = joined.outerjoin(predevals_files, (_F.job_id == _S.job_id) & (_F.path == path))
    query = sa.select(_S.revision, _S.stale, _F.content).select_from(joined)
    row = connection.execute(query.where(_A.hub_id == hub_id, _A.name == PREDEVALS)).first()
    return ServedFile(*row) if row else None


def get_run_summary(connection: sa.Connection, job_id: UUID | None) -> dict[str, Any]:
    """Return a run's `files` and `warnings`."""
    return connection.scalar(sa.select(jobs.c.summary).where(jobs.c.id == job_id)) or {"files": [], "warnings": []}


def get_task_id_labels(connection: sa.Connection, hub_id: int) -> dict[str, dict[str, str]]:
    """Return the labels in a hub's predevals config, by task column and value."""
    request = connection.scalar(sa.select(_A.request).where(_A.hub_id == hub_id, _A.name == PREDEVALS))
    return dict(request["config"].get("task_id_text", {})) if request else {}
