"""Routes that submit, poll, cancel and delete jobs, and the admission check that analyses share."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import structlog
from anyio import to_thread
from fastapi import APIRouter, Header, Query, Request, Response

from hubscore.app.api.authorization import CurrentService, ReadableHub, ReadableJob, WritableHub, WritableJob
from hubscore.app.api.child_calls import cancel_on_disconnect
from hubscore.app.api.links import build_next_url, prefix_path
from hubscore.app.api.long_polling import WaitSeconds, wait_for_job
from hubscore.app.api.openapi import describe_job_body
from hubscore.app.api.request_body import read_json
from hubscore.app.api.state import get_state
from hubscore.app.api.table_responses import Offset
from hubscore.app.process_pool.limits import ResourceLimitError, ResourceLimits
from hubscore.app.service import job_creation, jobs
from hubscore.app.service.job_planning import InconclusiveEstimateError, JobPlan
from hubscore.app.service.job_results import build_job_links
from hubscore.app.store.db import DATABASE_ERRORS
from hubscore.app.store.hubs import StoredHub, resolve_revision
from hubscore.app.store.jobs import Job
from hubscore.schemas.jobs import JobInfo, JobList, JobStatus
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, JobOptions

router = APIRouter(tags=["jobs"])
log = structlog.get_logger(__name__)
_TASK_COUNT_TIMEOUT_SECONDS = 20


def _build_job_info(request: Request, job: Job) -> JobInfo:
    return JobInfo(
        **vars(job), links=build_job_links(prefix_path(request, f"/v1/jobs/{job.id}"), job.kind, job.request)
    )


@router.post(
    "/v1/hubs/{hub}/jobs", status_code=202, responses={200: {"model": JobInfo}}, openapi_extra=describe_job_body()
)
async def post_job(
    request: Request,
    response: Response,
    service: CurrentService,
    hub: WritableHub,
    wait: WaitSeconds,
    idempotency_key: Annotated[str | None, Header(max_length=200, pattern=r"^[ -~]+$")] = None,
) -> JobInfo:
    """Queue a job and return 202. With `wait`, return 200 if the job finishes in time, even if it failed."""
    options = await read_json(request, JOB_REQUEST_ADAPTER.validate_python)
    accept = partial(job_creation.create_job, service, hub, options, idempotency_key)
    job = await admit_job(request, hub, options, accept)
    log.info("job accepted", job_id=str(job.id))
    if wait and not job.finished_at:
        with suppress(*DATABASE_ERRORS):  # the job is accepted, and a 503 would cause a duplicate submission
            job = await wait_for_job(request, job.id, wait)
    response.status_code = 200 if job.finished_at else 202
    response.headers["Location"] = prefix_path(request, f"/v1/jobs/{job.id}")
    return _build_job_info(request, job)


@router.get("/v1/hubs/{hub}/jobs")
def list_jobs(
    request: Request,
    service: CurrentService,
    hub: ReadableHub,
    status: JobStatus | None = None,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> JobList:
    """List the hub's jobs, newest first."""
    page, total = jobs.list_jobs(service, hub.id, status, offset, limit)
    items = [("status", status)] if status else []
    next_url = build_next_url(request, f"/v1/hubs/{hub.name}/jobs", items, offset + limit, limit, total)
    return JobList(jobs=[_build_job_info(request, job) for job in page], total=total, next=next_url)


@router.get("/v1/jobs/{id}")
async def get_job(request: Request, job: ReadableJob, wait: WaitSeconds) -> JobInfo:
    """Get a job's current state. `wait` blocks until it finishes."""
    return _build_job_info(request, await wait_for_job(request, job.id, wait))


@router.post("/v1/jobs/{id}/cancel")
def cancel_job(request: Request, service: CurrentService, job: WritableJob) -> JobInfo:
    """Cancel a queued or running job."""
    return _build_job_info(request, jobs.cancel_job(service, job.id))


@router.delete("/v1/jobs/{id}", status_code=204)
def delete_job(service: CurrentService, job: WritableJob) -> None:
    """Delete a job and its results, stopping it if it is running."""
    jobs.delete_job(service, job.id)


async def admit_job[T](
    request: Request, hub: StoredHub, options: JobOptions, accept: Callable[[JobPlan | None], T]
) -> T:
    """Call `accept(None)`. If the hub's inventory cannot decide admission, retry with a plan from exact task counts."""
    with suppress(InconclusiveEstimateError):
        return await to_thread.run_sync(accept, None)
    executor, revision = get_state(request.app).executor, resolve_revision(hub, options.revision)
    limits = ResourceLimits(executor.service.settings.request_bytes, _TASK_COUNT_TIMEOUT_SECONDS)
    count_call = executor.run_write(hub.id, job_creation.compute_exact_plan, hub.id, revision, options, limits=limits)
    try:
        plan = await cancel_on_disconnect(request, count_call)
    except ResourceLimitError:
        plan = JobPlan(options)  # a worker counts the tasks, and fails the job if it exceeds a limit
    return await to_thread.run_sync(accept, plan)
