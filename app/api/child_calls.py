"""Calls that a request runs in a child process. They are cancelled when the client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Request
from starlette.requests import ClientDisconnect

from hubscore.app.api.state import get_state
from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.context import Service


async def fetch_cached[T](request: Request, call: CachedCall[T]) -> T:
    """Return the result of `call` from the cache, or else compute it in a child process."""
    return await cancel_on_disconnect(request, get_state(request.app).executor.run_read(call))


async def run_in_child[*Args, T](
    request: Request, function: Callable[[Service, *Args], T], *arguments: *Args, hub_id: int
) -> T:
    """Run the module-level `function(service, *arguments)` once, uncached, with the memory limit of a job."""
    return await cancel_on_disconnect(request, get_state(request.app).executor.run_write(hub_id, function, *arguments))


async def cancel_on_disconnect[T](request: Request, awaitable: Awaitable[T]) -> T:
    """Await `awaitable`, and cancel it if the client disconnects. Any unread request body is discarded."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, disconnect = asyncio.ensure_future(awaitable), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
