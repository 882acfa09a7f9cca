"""Error responses: a problem document, or an HTML page for a browser."""

import errno
from collections.abc import Mapping
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hubscore.app.api.links import get_route_path
from hubscore.app.api.rendering import render_error_page
from hubscore.app.store.db import classify_database_error
from hubscore.schemas.errors import HubscoreError, InvalidInputError, ServiceUnavailableError, build_field_issue
from hubscore.schemas.responses import NAME_PATTERN

log = structlog.get_logger(__name__)
PROBLEM_MEDIA_TYPE = "application/problem+json"


def _translate_error(error: BaseException) -> HubscoreError:
    if problem := error if isinstance(error, HubscoreError) else classify_database_error(error):
        if problem.status >= 500:
            log.error("request failed", error=problem.detail, cause=str(getattr(error, "orig", error))[:300])
        return problem
    if isinstance(error, RequestValidationError):
        issues = [build_field_issue(item["loc"][1:], item["msg"]) for item in error.errors()]
        return InvalidInputError.from_issues(issues)
    if isinstance(error, ClientDisconnect):
        return InvalidInputError("the client disconnected before the response")
    if isinstance(error, HTTPException):
        problem = HubscoreError(error.detail)
        problem.status = error.status_code
        return problem
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
        return _translate_error(ServiceUnavailableError(f"the server is out of resources ({error.strerror}): retry"))
    log.error("request crashed", exc_info=error)
    return HubscoreError("internal error; the log has the details under this response's X-Request-ID")


def _describe_url_error(item: Mapping[str, Any]) -> str:
    """Describe an invalid URL parameter to a page's reader, without the pattern that it failed."""
    source, name = item["loc"][0], item["loc"][-1]
    if item["type"] == "missing":
        return f"the address lacks the parameter {name}"
    if item["type"] != "string_pattern_mismatch":
        return str(build_field_issue(item["loc"][1:], item["msg"]))
    text = f"{str(item['input'])[:100]!r} is not a valid {'name' if source == 'path' else name}"
    rule = ". A name has up to 63 letters, digits, dots, hyphens and underscores, and starts with a letter or digit"
    return text + rule if item["ctx"]["pattern"] == NAME_PATTERN else text


def build_error_response(request: Request, error: BaseException) -> Response:
    problem = _translate_error(error)
    headers = dict(getattr(error, "headers", None) or {})
    if problem.status == 304:
        return Response(None, 304, headers)
    is_page = request.method == "GET" or get_route_path(request) in ("/sign-in", "/sign-out")
    is_browser = is_page and "text/html" in request.headers.get("accept", "")
    if problem.status == 401:
        # A browser gets the sign-in form, because it would cache Basic credentials with no way to sign out.
        use_basic = request.url.path.endswith("/report") and not is_browser
        headers["WWW-Authenticate"] = 'Basic realm="hubscore"' if use_basic else "Bearer"
    if problem.status == 503:
        headers["Retry-After"] = "2"
    if problem.status == 408:
        headers["Connection"] = "close"
    if is_browser:
        if isinstance(error, RequestValidationError):
            problem = InvalidInputError.from_details(map(_describe_url_error, error.errors()), None)
        page = render_error_page(request, problem)
        page.headers.update(headers)
        return page
    body = problem.to_document().model_dump_json(exclude_none=True)
    return Response(body, problem.status, headers, PROBLEM_MEDIA_TYPE)


def install_error_handlers(app: FastAPI) -> None:
    """Override FastAPI's two built-in exception handlers. All other exceptions reach `RequestMiddleware`."""

    async def handle_error(request: Request, error: Exception) -> Response:
        return build_error_response(request, error)

    app.add_exception_handler(RequestValidationError, handle_error)
    app.add_exception_handler(HTTPException, handle_error)
