"""Routes for the files that the hubverse predevals dashboard reads, which are rebuilt when the hub changes."""

from contextlib import suppress
from functools import partial
from typing import Annotated
from uuid import UUID

from anyio import to_thread
from fastapi import APIRouter, Path, Request, Response

from hubscore.app.api.authorization import CurrentService, ReadableHub, WritableHub
from hubscore.app.api.child_calls import run_in_child
from hubscore.app.api.links import prefix_path
from hubscore.app.api.long_polling import NOT_MODIFIED, WaitSeconds, long_poll_status, wait_for_job
from hubscore.app.api.request_body import read_body
from hubscore.app.api.table_responses import evaluate_preconditions
from hubscore.app.service import predevals
from hubscore.app.service.context import Service
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.jobs.predevals.config import MAX_CONFIG_BYTES, OPTIONS_FILE
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.predevals import EXAMPLE_CONFIG, PredevalsInfo

router = APIRouter(tags=["predevals"])
_CONFIG_BODY = {
    "required": True,
    "content": {"application/yaml": {"schema": {"type": "string"}, "example": EXAMPLE_CONFIG}},
}
_FILE_RESPONSE = {
    "content": {"text/csv": {"schema": {"type": "string"}}, "application/json": {"schema": {"type": "object"}}}
}


def _load_bundle_status(request: Request, service: Service, hub: StoredHub) -> tuple[PredevalsInfo, UUID | None]:
    return predevals.describe_bundle(service, hub, prefix_path(request, f"/v1/hubs/{hub.name}/predevals"))


@router.put(
    "/v1/hubs/{hub}/predevals", responses={201: {"model": PredevalsInfo}}, openapi_extra={"requestBody": _CONFIG_BODY}
)
async def put_predevals(
    request: Request, response: Response, service: CurrentService, hub: WritableHub, wait: WaitSeconds
) -> PredevalsInfo:
    """Set the hub's predevals-config.yml. The bundle is built now, and again whenever the hub changes."""
    content = await read_body(request, MAX_CONFIG_BYTES)
    job_id, created = await run_in_child(request, predevals.put_config, hub, content, hub_id=hub.id)
    with suppress(NotFoundError):  # a later run may have replaced this one
        await wait_for_job(request, job_id, wait)
    response.status_code = 201 if created else 200
    return (await to_thread.run_sync(_load_bundle_status, request, service, hub))[0]


@router.get("/v1/hubs/{hub}/predevals", response_model=PredevalsInfo, responses={304: NOT_MODIFIED})
async def get_predevals(request: Request, service: CurrentService, hub: ReadableHub, wait: WaitSeconds) -> Response:
    """Get the bundle's config, files, warnings and latest run status. `wait` works as for an analysis."""
    return await long_poll_status(request, partial(_load_bundle_status, request, service, hub), wait)


@router.delete("/v1/hubs/{hub}/predevals", status_code=204)
def delete_predevals(service: CurrentService, hub: WritableHub) -> None:
    """Delete the bundle and its config."""
    predevals.delete_bundle(service, hub)


@router.get(
    "/v1/hubs/{hub}/predevals/{path:path}", response_class=Response, responses={200: _FILE_RESPONSE, 304: NOT_MODIFIED}
)
def get_predevals_file(
    request: Request, service: CurrentService, hub: ReadableHub, path: Annotated[str, Path(examples=[OPTIONS_FILE])]
) -> Response:
    """Get a file of the bundle: `predevals-options.json`, or `scores/<target>/<set>[/<by>]/scores.csv`."""
    file = predevals.read_bundle_file(service, hub, path)
    headers = evaluate_preconditions(request, file.content, {"revision": file.revision, "stale": file.stale})
    return Response(file.content, 200, headers, "application/json" if path.endswith(".json") else "text/csv")
