"""Routes that validate files against a hub's rules, and serve its own complete submission file."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from hubscore.app.api.authorization import CurrentService, ReadableHub
from hubscore.app.api.child_calls import fetch_cached
from hubscore.app.api.file_responses import FILE_RESPONSES, build_file_response
from hubscore.app.api.long_polling import parse_wait, wait_for_job
from hubscore.app.api.openapi import describe_upload_body
from hubscore.app.api.request_body import run_upload
from hubscore.app.api.table_responses import evaluate_preconditions
from hubscore.app.service import submissions, upload_validation
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.options import SubmissionOptions
from hubscore.schemas.validation import Verdict

router = APIRouter(tags=["submissions"])


class _SubmissionQuery(SubmissionOptions):
    wait: float = Field(0, ge=0, description="Seconds to wait for pending runs of the ensemble analyses.")


@router.get("/v1/hubs/{hub}/submission", response_class=Response, responses=FILE_RESPONSES)
async def get_hub_submission(
    request: Request, service: CurrentService, hub: ReadableHub, query: Annotated[_SubmissionQuery, Query()]
) -> Response:
    """Get one round's complete file, with every target and output type, for the hub's current revision."""
    deadline = time.monotonic() + await parse_wait(service, query.wait)
    for job_id in await to_thread.run_sync(submissions.list_pending_runs, service, hub) if query.wait else ():
        with suppress(NotFoundError):  # a later run may have replaced it
            await wait_for_job(request, job_id, deadline - time.monotonic())
    options = SubmissionOptions(**query.model_dump(exclude={"wait"}))
    revision, call = await to_thread.run_sync(submissions.build_hub_file_call, service, hub, options)
    headers = evaluate_preconditions(request, (call.data_version, options), {"revision": revision, "stale": False})
    return build_file_response(await fetch_cached(request, call), headers)


@router.post("/v1/hubs/{hub}/validations", openapi_extra=describe_upload_body())
async def post_validations(
    request: Request,
    hub: ReadableHub,
    window: Annotated[bool, Query(description="Check that the round's submission window is open.")] = True,
    derived_task_id: Annotated[list[str] | None, Query(description="In addition to those of tasks.json.")] = None,
) -> list[Verdict]:
    """Validate submissions and model metadata files, as `hubscore validate` does. Nothing is stored."""
    submitted_at = datetime.now(UTC) if window else None
    derived = tuple(derived_task_id or ())
    return await run_upload(request, upload_validation.validate_uploads, hub, submitted_at, derived, queue="read")
