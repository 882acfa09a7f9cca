"""Routes for standing analyses: jobs that rerun when their hub changes."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response

from hubscore.app.api.authorization import AnalysisName, CurrentService, ReadableHub, WritableHub
from hubscore.app.api.links import prefix_path
from hubscore.app.api.long_polling import NOT_MODIFIED, WaitSeconds, long_poll_status, wait_for_job
from hubscore.app.api.openapi import describe_job_body
from hubscore.app.api.request_body import read_json
from hubscore.app.api.routes.jobs import admit_job
from hubscore.app.service import analyses, job_creation
from hubscore.app.store.hubs import StoredHub
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.jobs import AnalysisInfo, AnalysisList, DefaultAnalyses, RetentionOptions
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, JobOptions

router = APIRouter(tags=["analyses"])
_WHEN_DESCRIPTION = "first: only on the first request. now: always. never: neither now nor on a later first."
WhenParameter = Annotated[job_creation.DefaultAnalysesMode, Query(description=_WHEN_DESCRIPTION)]
_ANALYSIS_BODY = describe_job_body(**RetentionOptions.model_json_schema()["properties"])


def _get_base_path(request: Request, hub: StoredHub) -> str:
    return prefix_path(request, f"/v1/hubs/{hub.name}/analyses")


def _parse_analysis_body(fields: dict[str, Any]) -> tuple[JobOptions, int]:
    retention = RetentionOptions.from_dict({"keep": fields.pop("keep")} if "keep" in fields else {})
    return JOB_REQUEST_ADAPTER.validate_python(fields), retention.keep


@router.get("/v1/hubs/{hub}/analyses")
def list_analyses(request: Request, service: CurrentService, hub: ReadableHub) -> AnalysisList:
    """List the hub's standing analyses by name, each with its runs."""
    return analyses.list_analyses(service, hub, _get_base_path(request, hub))


@router.get("/v1/hubs/{hub}/analyses/{name}", response_model=AnalysisInfo, responses={304: NOT_MODIFIED})
async def get_analysis(
    request: Request, service: CurrentService, hub: ReadableHub, name: AnalysisName, wait: WaitSeconds
) -> Response:
    """Get an analysis and its runs. `wait` blocks until all runs finish and, with If-None-Match, until a change."""
    load_status = partial(analyses.get_status, service, hub, name, _get_base_path(request, hub))
    return await long_poll_status(request, load_status, wait)


@router.put("/v1/hubs/{hub}/analyses/{name}", responses={201: {"model": AnalysisInfo}}, openapi_extra=_ANALYSIS_BODY)
async def put_analysis(
    request: Request,
    response: Response,
    service: CurrentService,
    hub: WritableHub,
    name: AnalysisName,
    wait: WaitSeconds,
) -> AnalysisInfo:
    """Create or update an analysis from a job's body plus `keep`. It runs immediately unless it is up to date."""
    options, keep = await read_json(request, _parse_analysis_body)
    run_options = await to_thread.run_sync(job_creation.get_effective_options, service, hub, name, options)
    accept = partial(job_creation.put_analysis, service, hub, name, options, run_options, keep)
    job_id, created = await admit_job(request, hub, run_options, accept)
    with suppress(NotFoundError):  # later runs may have evicted this one
        await wait_for_job(request, job_id, wait)
    response.status_code = 201 if created else 200
    info, _ = await to_thread.run_sync(analyses.get_status, service, hub, name, _get_base_path(request, hub))
    return info


@router.delete("/v1/hubs/{hub}/analyses/{name}", status_code=204)
def delete_analysis(service: CurrentService, hub: WritableHub, name: AnalysisName) -> None:
    """Delete an analysis with its runs and its history."""
    analyses.delete_analysis(service, hub, name)


@router.post("/v1/hubs/{hub}/default-analyses")
def create_default_analyses(
    service: CurrentService, hub: WritableHub, when: WhenParameter = "first"
) -> DefaultAnalyses:
    """Create the analyses `scores`, `importance` and `ensemble`, as `push` does. Existing ones are left unchanged.

    Each further output type of the hub's ensemble gets its own, such as `ensemble-pmf`.
    """
    return DefaultAnalyses(created=job_creation.create_default_analyses(service, hub, when))
