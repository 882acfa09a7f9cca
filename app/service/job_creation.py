"""Creation of jobs and analyses. Requests are validated first, so an error is a 422 instead of a failed job."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, Literal
from uuid import UUID

import sqlalchemy as sa

from hubscore.app.service.context import Service
from hubscore.app.service.hub_loader import load_cached_hub, load_hub
from hubscore.app.service.job_planning import JobPlan, plan_from_forecasts, plan_from_inventory
from hubscore.app.settings import Settings
from hubscore.app.store import analyses, hubs, jobs
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.jobs import Job
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import filter_members
from hubscore.engine.jobs.submission.hub_file import get_output_type, list_published_output_types
from hubscore.engine.selection.matching import filter_compatible_rows
from hubscore.engine.selection.selection import NothingToScoreError, apply_default_output_type
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.jobs import RetentionOptions
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, EnsembleOptions, JobOptions

DefaultAnalysesMode = Literal["first", "now", "never"]
_DEFAULT_KINDS = ("scores", "importance", "ensemble")
_DEFAULT_OPTIONS = {"importance": {"additions": True, "pairs": True}}


def create_job(
    service: Service, hub: StoredHub, options: JobOptions, idempotency_key: str | None, plan: JobPlan | None
) -> Job:
    """Queue a job. Without `plan`, may raise `InconclusiveEstimateError`: retry with one from `compute_exact_plan`."""
    # Exclude defaults, so that the hash is stable when a release adds an option.
    explicit = {"kind": options.kind, **options.model_dump(mode="json", exclude_defaults=True)}
    sha256 = hashlib.sha256(json.dumps(explicit, sort_keys=True).encode()).hexdigest() if idempotency_key else None
    revision = hubs.resolve_revision(hub, options.revision)
    with service.db.transaction() as connection:
        if idempotency_key:
            jobs.lock_idempotency_key(connection, hub.id, idempotency_key)
            if existing := jobs.find_by_idempotency_key(connection, hub.id, idempotency_key):
                if existing.request_sha256 != sha256:
                    raise InvalidInputError("this Idempotency-Key was used for a different request")
                return existing
        limit = service.settings.max_queued_jobs
        if jobs.count_queued_jobs(connection, hub.id) >= limit:
            hint = "wait for some, or cancel them"
            raise InvalidInputError(f"the hub has {limit} queued jobs (HUBSCORE_MAX_QUEUED_JOBS): {hint}")
        plan = plan or _estimate_plan(service, connection, hub.id, revision, options)
        request = {**plan.options.model_dump(mode="json"), "revision": revision}
        hubs.lock_hub(connection, hub.id, exclusive=False)
        hubs.get_revision_uuid(connection, hub.id, revision)  # raises if it was erased before the lock was acquired
        key_columns = {"idempotency_key": idempotency_key, "request_sha256": sha256}
        return jobs.create_job(connection, hub.id, request, plan.parts, plan.cost, 0, **key_columns)


def put_analysis(
    service: Service,
    hub: StoredHub,
    name: str,
    options: JobOptions,
    effective: JobOptions,
    keep: int,
    plan: JobPlan | None,
) -> tuple[UUID, bool]:
    """Create or update an analysis, validated with the options `effective`. `plan` is as for `create_job`.

    `options` is stored unresolved, because data-dependent defaults may change between revisions.
    """
    if options.revision is not None:
        raise InvalidInputError("revision: a standing analysis follows the hub's current revision")
    with service.db.transaction() as connection:
        plan = plan or _estimate_plan(service, connection, hub.id, hub.revision, effective)
        request = options.model_dump(mode="json")
        return analyses.upsert_analysis(connection, hubs.lock_hub(connection, hub.id), name, request, keep, plan.cost)


def compute_exact_plan(service: Service, hub_id: int, revision: int, options: JobOptions) -> JobPlan:
    """Plan a job from its forecasts. Run this in a child process, under resource limits."""
    with service.db.connect() as connection:
        hub = load_hub(service.db, connection, hub_id, revision)
    return _plan_or_defer(plan_from_forecasts, hub, options, service.settings)


def _estimate_plan(
    service: Service, connection: sa.Connection, hub_id: int, revision: int, options: JobOptions
) -> JobPlan:
    hub = load_cached_hub(service.db, connection, hub_id, revision)
    return _plan_or_defer(plan_from_inventory, hub, options, service.settings)


def _plan_or_defer(
    planner: Callable[[Hub, JobOptions, Settings], JobPlan], hub: Hub, options: JobOptions, settings: Settings
) -> JobPlan:
    try:
        return planner(hub, options, settings)
    except NothingToScoreError:
        return JobPlan(options)  # the job is accepted, and fails with this error when it runs


def create_default_analyses(service: Service, hub: StoredHub, mode: DefaultAnalysesMode) -> list[str]:
    """Create the default analyses that the hub lacks, and return their names.

    One transaction covers all, so an interrupted push creates all or none. They are not validated against the hub's
    data: a run that cannot succeed yet reports its error, and the next revision schedules another.
    """
    with service.db.transaction() as connection:
        hub = hubs.lock_hub(connection, hub.id)
        is_first = analyses.record_first_push(connection, hub.id)
        if mode == "never" or (mode == "first" and not is_first):
            return []
        created = []
        for name, fields in _list_default_requests(load_hub(service.db, connection, hub.id, hub.revision)).items():
            request = JOB_REQUEST_ADAPTER.validate_python(fields).model_dump(mode="json")
            if analyses.create_default_analysis(connection, hub, name, request, RetentionOptions().keep):
                created.append(name)
        return created


def _list_default_requests(hub: Hub) -> dict[str, dict[str, Any]]:
    """Return each default analysis by name: one of each kind for the main output type, then `<kind>-<output type>`.

    Further output types are those of the hub's ensemble. Without one, only the week's file needs them.
    """
    requests: dict[str, dict[str, Any]] = {
        kind: {"kind": kind, **_DEFAULT_OPTIONS.get(kind, {})} for kind in _DEFAULT_KINDS
    }
    if not hub.inventory.hub_models:
        return requests
    published, submitted = list_published_output_types(hub), filter_members(hub.inventory).output_types
    main_type, sources = get_output_type(hub, EnsembleOptions()), (hub.observations.oracle, hub.observations.series)
    for output_type in submitted:
        if output_type != main_type and output_type in (published or submitted):
            is_evaluated = published and any(len(filter_compatible_rows(rows, output_type)) for rows in sources)
            for kind in _DEFAULT_KINDS if is_evaluated else ["ensemble"]:
                requests[f"{kind}-{output_type}"] = {**requests[kind], "output_type": output_type}
    return requests


def get_effective_options(service: Service, hub: StoredHub, name: str, options: JobOptions) -> JobOptions:
    """Return `options` as the analysis's next run will use them: a default analysis selects its output type."""
    with service.db.connect() as connection:
        if options.output_type or not any(item.is_default for item in analyses.list_analyses(connection, hub, name)):
            return options
        hub_data = load_hub(service.db, connection, hub.id, hub.revision)
    return apply_default_output_type(hub_data, options)
