"""Configuring and serving a hub's predevals bundle, which workers build."""

from uuid import UUID

import sqlalchemy as sa

from hubscore.app.service.context import Service
from hubscore.app.service.hub_loader import load_hub
from hubscore.app.store import analyses, hubs, predevals
from hubscore.app.store.analyses import Analysis
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.predevals import PREDEVALS, ServedFile
from hubscore.engine.jobs.predevals.bundle import validate_config
from hubscore.engine.jobs.predevals.config import OPTIONS_FILE, parse_config
from hubscore.schemas.errors import ConflictError, NotFoundError
from hubscore.schemas.predevals import PredevalsInfo


def put_config(service: Service, hub: StoredHub, content: bytes) -> tuple[UUID, bool]:
    """Validate and store a config. Return the id of the run that builds the bundle, and whether the config is new."""
    config = parse_config(content)
    with service.db.transaction() as connection:
        validate_config(load_hub(service.db, connection, hub.id, hub.revision), config)
        request = {"kind": "predevals", "config": config.model_dump(mode="json", exclude_unset=True)}
        return analyses.upsert_analysis(
            connection, hubs.lock_hub(connection, hub.id), PREDEVALS, request, keep=1, cost=None
        )


def get_bundle_analysis(connection: sa.Connection, hub: StoredHub) -> Analysis:
    """Return the analysis that keeps the hub's bundle up to date."""
    if matches := analyses.list_analyses(connection, hub, PREDEVALS):
        return matches[0]
    raise NotFoundError("the hub has no predevals bundle: PUT its predevals-config.yml first")


def describe_bundle(service: Service, hub: StoredHub, base_path: str) -> tuple[PredevalsInfo, UUID | None]:
    """Return the bundle's status, and the id of its pending run."""
    with service.db.snapshot() as connection:
        analysis = get_bundle_analysis(connection, hub)
        runs = analyses.list_runs(connection, analysis.id)
        summary = predevals.get_run_summary(connection, analysis.job_id)
    info = PredevalsInfo(
        config=analysis.request["config"],
        status=runs[0].status,
        error=runs[0].error,
        revision=analysis.revision,
        stale=analysis.stale,
        links={"self": base_path, "root": f"{base_path}/", "options": f"{base_path}/{OPTIONS_FILE}"},
        **summary,
    )
    return info, analyses.find_pending_run(runs)


def delete_bundle(service: Service, hub: StoredHub) -> None:
    with service.db.transaction() as connection:
        analyses.delete_analysis(connection, get_bundle_analysis(connection, hubs.lock_hub(connection, hub.id)).id)


def read_bundle_file(service: Service, hub: StoredHub, path: str) -> ServedFile:
    """Read a file of the latest bundle. Leading slashes are stripped: the dashboard requests its options with two."""
    with service.db.connect() as connection:
        file = predevals.find_served_file(connection, hub.id, "" if "\0" in path else path.lstrip("/"))
        if not file:
            runs = analyses.list_runs(connection, get_bundle_analysis(connection, hub).id)
            errors = [run.error for run in runs if run.error]
            raise ConflictError("the bundle has not been built yet" + "".join(f" ({error})" for error in errors[:1]))
    if file.content is None:
        raise NotFoundError("the bundle has no such file; an evaluation set without observations has no files")
    return file
