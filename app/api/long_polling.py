"""Long polling (`?wait=`) for jobs and analyses. A waiting request occupies no thread or database connection."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated
from uuid import UUID

from anyio import to_thread
from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel

from hubscore.app.api.authorization import CurrentService
from hubscore.app.api.state import get_state
from hubscore.app.api.table_responses import check_etag, evaluate_preconditions
from hubscore.app.service import jobs
from hubscore.app.store.jobs import Job
from hubscore.schemas.errors import InvalidInputError, NotFoundError

NOT_MODIFIED = {"description": "Not modified: If-None-Match matches the ETag."}
_JOB_POLL_SECONDS = 2.0  # a database outage loses notifications
_HUB_POLL_SECONDS = 1.0  # hub changes send no notification, unlike finished runs


async def parse_wait(
    service: CurrentService, wait: Annotated[float, Query(ge=0, description="Seconds to wait for the job to end.")] = 0
) -> float:
    if not wait <= service.settings.max_wait_seconds:
        raise InvalidInputError(f"wait: the limit is {service.settings.max_wait_seconds:g} seconds")
    return wait


WaitSeconds = Annotated[float, Depends(parse_wait)]


async def _should_stop(request: Request, remaining_seconds: float) -> bool:
    return remaining_seconds <= 0 or get_state(request.app).events.closing or await request.is_disconnected()


async def wait_for_job(request: Request, job_id: UUID, timeout: float) -> Job:
    """Return the job when it finishes, or its current state after `timeout` seconds."""
    state, deadline = get_state(request.app), time.monotonic() + timeout
    with state.events.watch_job(job_id) as finished:
        while True:
            finished.clear()
            job = await to_thread.run_sync(jobs.get_job, state.service, job_id)
            remaining = deadline - time.monotonic()
            if job.finished_at or await _should_stop(request, remaining):
                return job
            with suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), min(remaining, _JOB_POLL_SECONDS))


async def long_poll_status(
    request: Request, load_status: Callable[[], tuple[BaseModel, UUID | None]], wait: float
) -> Response:
    """Respond once no run is pending and the status differs from the client's ETag, or after `wait` seconds.

    `load_status` returns the status and the job ID of a pending run, if any.
    """
    deadline = time.monotonic() + wait
    while True:
        status, pending = await to_thread.run_sync(load_status)
        body = status.model_dump_json()
        _, is_unchanged = check_etag(request, body, {})
        remaining = deadline - time.monotonic()
        if not (pending or is_unchanged) or await _should_stop(request, remaining):
            return Response(body, 200, evaluate_preconditions(request, body, {}), "application/json")
        if pending:
            with suppress(NotFoundError):
                await wait_for_job(request, pending, remaining)
        else:
            await asyncio.sleep(min(remaining, _HUB_POLL_SECONDS))
