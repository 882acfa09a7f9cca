"""Authentication and authorization dependencies. They run before any route reads a request body."""

import base64
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request

from hubscore.app.api.state import get_state
from hubscore.app.service import hubs, jobs
from hubscore.app.service.access import Permission, Principal, authenticate
from hubscore.app.service.context import Service
from hubscore.app.service.sessions import SESSION_COOKIE
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.jobs import JobBrief
from hubscore.schemas.errors import ForbiddenError, UnauthorizedError
from hubscore.schemas.responses import NAME_PATTERN


async def _get_service(request: Request) -> Service:
    return get_state(request.app).service


CurrentService = Annotated[Service, Depends(_get_service)]
HubName = Annotated[str, Path(alias="hub", pattern=NAME_PATTERN, examples=["demo"])]
AnalysisName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["weekly"])]
JobId = Annotated[str, Path(description="The `id` of a job, or the `job_id` of an analysis.")]


def _extract_token(request: Request) -> str | None:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if not scheme or scheme.lower() == "bearer":
        return value.strip() if scheme else None
    # Browsers attach Basic credentials to cross-site requests, so these must never authorize a write (CSRF).
    if scheme.lower() != "basic" or request.method != "GET":
        raise UnauthorizedError("send the token as 'Authorization: Bearer TOKEN'; Basic works on GET only")
    try:
        user, _, password = base64.b64decode(value).decode().partition(":")
    except ValueError:
        return ""
    return password or user


def _authenticate(request: Request, service: Service) -> Principal:
    """Return the request's principal. The session cookie counts only on a GET without a token."""
    cookie = request.cookies.get(SESSION_COOKIE, "") if request.method == "GET" else ""
    return authenticate(service, _extract_token(request), cookie)


def _get_principal(request: Request, service: CurrentService) -> Principal:
    principal = _authenticate(request, service)
    request.state.public = not (principal.permission or principal.session_hub_ids)
    return principal


CurrentPrincipal = Annotated[Principal, Depends(_get_principal)]


def require_admin(principal: CurrentPrincipal) -> None:
    if not principal.is_admin:
        raise (ForbiddenError if principal.permission else UnauthorizedError)("this needs the admin token")


@dataclass(frozen=True)
class _HubAccess:
    required: Permission

    def __call__(self, request: Request, service: CurrentService, name: HubName) -> StoredHub:
        principal = _authenticate(request, service)
        hub = principal.authorize(self.required, hubs.find_hub(service, name), f"there is no hub {name}")
        request.state.public = hub.public
        return hub


@dataclass(frozen=True)
class _JobAccess:
    required: Permission

    def __call__(self, request: Request, service: CurrentService, id: JobId) -> JobBrief:
        principal = _authenticate(request, service)
        job = principal.authorize(self.required, jobs.find_job(service, id), "there is no such job")
        request.state.public = job.public
        return job


def _require_hub_editor(request: Request, service: CurrentService, name: HubName) -> Principal:
    """Require the hub's write token, or the admin token, for which the hub need not exist yet."""
    principal = _authenticate(request, service)
    if not principal.is_admin:
        principal.authorize("write", hubs.find_hub(service, name), f"there is no hub {name}; the admin can create it")
    return principal


ReadableHub = Annotated[StoredHub, Depends(_HubAccess("read"))]
WritableHub = Annotated[StoredHub, Depends(_HubAccess("write"))]
AdminHub = Annotated[StoredHub, Depends(_HubAccess("admin"))]
HubEditor = Annotated[Principal, Depends(_require_hub_editor)]
ReadableJob = Annotated[JobBrief, Depends(_JobAccess("read"))]
WritableJob = Annotated[JobBrief, Depends(_JobAccess("write"))]
