"""Readers for JSON bodies and uploads. Routes call them because FastAPI would read the body before authorization."""

import asyncio
import fcntl
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import from_json

from hubscore.app.api.child_calls import cancel_on_disconnect
from hubscore.app.api.state import get_state
from hubscore.app.process_pool.limits import ResourceLimitError, ResourceLimits
from hubscore.app.service.cached_calls import compute_memory_limit
from hubscore.app.service.context import Service
from hubscore.app.service.uploads import RowEstimateExceeded, SpooledBody, UploadedFile, call_with_files
from hubscore.app.store.hubs import StoredHub
from hubscore.schemas import errors
from hubscore.schemas.formatting import decode_text

MAX_JSON_BYTES = 8 * 2**20
# Peak memory in bytes, with a margin: per byte of the most compact text, and per row of a compressed file.
_MEMORY_PER_BYTE, _MEMORY_PER_ROW = 50, 400
_SPOOL_PREFIX = "hubscore-upload-"


async def stream_body(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield the body's chunks. Raise if it exceeds `max_bytes` or the client stops sending."""
    size_error = errors.PayloadTooLargeError(f"the body is over the limit of {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    if request.headers.get("content-encoding", "identity") != "identity":
        raise errors.InvalidInputError(
            "the body must not be compressed with Content-Encoding; Parquet is compact and is read as it is"
        )
    size, chunks, timeout = 0, request.stream(), get_state(request.app).service.settings.client_stall_seconds
    while True:
        try:
            async with asyncio.timeout(timeout):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"request body timed out: no data received for {timeout:g} s (HUBSCORE_CLIENT_STALL_SECONDS)"
            raise errors.RequestTimeoutError(message) from None
        if chunk is None:
            return
        size += len(chunk)
        if size > max_bytes:
            raise size_error
        yield chunk


async def read_body(request: Request, max_bytes: int) -> bytes:
    return b"".join([chunk async for chunk in stream_body(request, max_bytes)])


async def read_json[T](request: Request, validate: Callable[[dict[str, Any]], T]) -> T:
    """Parse and validate the body as a JSON object. Content-Type is ignored, so that plain `curl -d` works."""
    text = decode_text(await read_body(request, MAX_JSON_BYTES), "the body")
    try:
        fields = from_json(text or "{}")
    except ValueError as error:
        raise errors.InvalidInputError(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise errors.InvalidInputError("the body must be a JSON object")
    try:
        return validate(fields)
    except ValidationError as error:
        raise errors.InvalidInputError.from_pydantic(error) from None


async def run_upload[*Args, T](
    request: Request,
    store: Callable[[Service, StoredHub, list[UploadedFile], *Args], T],
    hub: StoredHub,
    *args: *Args,
    queue: Literal["write", "read", "staging"] = "write",
) -> T:
    """Spool the body to disk, and call the module-level `store(service, hub, files, *args)` in a child process.

    The child can be killed at any time, so `store` must do no expensive work after it commits. A call
    that stores nothing goes in the `queue` of reads, so that readers cannot delay the hub's writes.
    """
    executor = get_state(request.app).executor
    settings = executor.service.settings

    async def try_upload(size: int, max_rows: int | None) -> T | RowEstimateExceeded:
        memory = compute_memory_limit(executor.service, size)
        limits = ResourceLimits(memory, settings.max_request_seconds, "the upload", "send it in parts")
        call = (call_with_files, body, max_rows, store, hub, *args)
        try:
            runners = {"read": executor.run_uncached_read, "staging": executor.run_staging}
            run = runners.get(queue) or partial(executor.run_write, size=size)
            return await cancel_on_disconnect(request, run(hub.id, *call, limits=limits))
        except ResourceLimitError as error:
            raise errors.PayloadTooLargeError(error.detail) from None

    async with _spool_body(request, settings.max_body_bytes) as body:
        data_bytes = _MEMORY_PER_BYTE * body.size
        outcome = await try_upload(data_bytes, (data_bytes + settings.request_bytes // 4) // _MEMORY_PER_ROW)
        while isinstance(outcome, RowEstimateExceeded):
            outcome = await try_upload(data_bytes + _MEMORY_PER_ROW * outcome.row_count, None)
        return outcome


@asynccontextmanager
async def _spool_body(request: Request, max_bytes: int) -> AsyncIterator[SpooledBody]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0, prefix=_SPOOL_PREFIX))
            fcntl.flock(file, fcntl.LOCK_EX)
            async for chunk in stream_body(request, max_bytes):
                while chunk:
                    chunk = chunk[file.write(chunk) :]
        except OSError as error:
            message = f"cannot write the upload to the API's temporary directory: {error.strerror}"
            raise errors.InsufficientStorageError(message) from None
        yield SpooledBody(Path(file.name), request.headers.get("content-type", ""), file.tell())


def remove_orphaned_spool_files() -> None:
    """Delete the spool files of killed API processes. A running process locks each file before writing to it."""
    with suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{_SPOOL_PREFIX}*"):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size:
                    with path.open("rb") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        path.unlink()
