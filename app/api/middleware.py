"""Per-request middleware: request ID, logging, metrics, error responses, common headers and CORS.

CORS allows any origin to read a public hub, and nothing else.
"""

import re
import time
from uuid import uuid4

import structlog
from anyio import to_thread
from fastapi import Request, Response
from polars.exceptions import PanicException
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hubscore.app.api.errors import build_error_response
from hubscore.app.api.links import apply_public_url, get_route_path
from hubscore.app.api.metrics import observe_request
from hubscore.app.api.state import get_state
from hubscore.app.service import hubs, jobs

log = structlog.get_logger(__name__)
_TRACKING_PARAMETER = re.compile(rb"(utm_(source|medium|campaign|term|content|id)|fbclid|gclid|mc_[ce]id)=")
_LOG_FIELDS = {"hub": "hub", "id": "job_id"}  # by path parameter
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Expose-Headers": "ETag, X-Hubscore-Job-Id, X-Hubscore-Revision, X-Hubscore-Stale",
}
_PREFLIGHT_HEADERS = {
    **_CORS_HEADERS,
    "Access-Control-Allow-Methods": "GET",
    "Access-Control-Allow-Headers": "Accept, Authorization, If-None-Match",
    "Access-Control-Max-Age": "600",
}


async def _handle_preflight(request: Request) -> Response | None:
    """Return the response to a CORS preflight for a GET of a public hub or job, or else None."""
    match = re.match(r"/v1/(hubs|jobs)/([\w.-]+)(/|$)", get_route_path(request))
    if not match or request.headers.get("access-control-request-method") != "GET":
        return None
    find_resource = hubs.find_hub if match[1] == "hubs" else jobs.find_job
    resource = await to_thread.run_sync(find_resource, get_state(request.app).service, match[2])
    return Response(None, 204, _PREFLIGHT_HEADERS) if resource and resource.public else None


def _strip_tracking_parameters(query: bytes) -> bytes:
    """Remove the parameters that newsletters and social sites add to links, which routes would reject as unknown."""
    return b"&".join(item for item in query.split(b"&") if not _TRACKING_PARAMETER.match(item))


class RequestMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        apply_public_url(scope, get_state(scope["app"]).service.settings.public_url)
        scope["query_string"] = _strip_tracking_parameters(scope["query_string"])
        request, start, status = Request(scope), time.perf_counter(), 0
        client_id = request.headers.get("x-request-id", "")
        request_id = client_id if re.fullmatch(r"[\w.-]{1,64}", client_id, re.ASCII) else uuid4().hex
        request.state.public = False

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                headers.update({"X-Request-ID": request_id, "X-Content-Type-Options": "nosniff"})
                # Caches must always revalidate, since a hub can become private or a token can be revoked.
                headers.setdefault("Cache-Control", "no-cache" if request.state.public else "private, no-cache")
                if request.state.public and request.method == "GET":
                    headers.update(_CORS_HEADERS)
            await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                preflight = await _handle_preflight(request) if request.method == "OPTIONS" else None
                await (preflight or self._app)(scope, receive, send_with_headers)
            except (Exception, PanicException) as error:
                if status:
                    raise  # the response has started, so only aborting the connection can signal the error
                await build_error_response(request, error)(scope, receive, send_with_headers)
            finally:
                # Log only the route pattern and validated IDs: any other part of the URL could contain a token.
                route, seconds = getattr(scope.get("route"), "path", "other"), time.perf_counter() - start
                path_params = scope.get("path_params", {}) if status < 400 else {}
                ids = {field: path_params[name] for name, field in _LOG_FIELDS.items() if name in path_params}
                method = request.method if route != "other" and status != 405 else "other"
                observe_request(method, route, status, seconds)
                log.info("request", method=method, route=route, status=status, ms=round(seconds * 1000, 1), **ids)
