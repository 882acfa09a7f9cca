"""Routes for browser sign-in with a token, and for sign-out."""

import re
from urllib.parse import parse_qsl, urlsplit

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from hubscore.app.api.authorization import CurrentService
from hubscore.app.api.links import prefix_path
from hubscore.app.api.rendering import render_template
from hubscore.app.api.request_body import read_body
from hubscore.app.service import sessions
from hubscore.app.service.sessions import SESSION_COOKIE, Session
from hubscore.schemas.errors import ForbiddenError

router = APIRouter(include_in_schema=False)
_MAX_FORM_BYTES = 2**15
_LOCAL_PATH_PATTERN = re.compile(r"/(hubs|v1)/[!-\[\]-~]*")


async def _read_form(request: Request) -> dict[str, str]:
    """Return the form's fields. Reject a cross-site request."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site not in ("same-origin", "none") if site else origin and urlsplit(origin).netloc != request.url.netloc:
        raise ForbiddenError("cross-site request rejected: submit this form from a hubscore page")
    body = await read_body(request, _MAX_FORM_BYTES)
    return dict(parse_qsl(body.decode(errors="replace")))


async def _read_sessions(request: Request, service: CurrentService) -> list[Session]:
    return await to_thread.run_sync(sessions.read_sessions, service, request.cookies.get(SESSION_COOKIE, ""))


def _redirect_with_sessions(request: Request, path: str, active: list[Session]) -> Response:
    """Redirect and set the cookie. SameSite=Lax sends it on cross-site navigation, but no other cross-site request."""
    response = RedirectResponse(prefix_path(request, path), 303, {"Cache-Control": "no-store"})
    value, max_age = sessions.format_cookie(active), sessions.SESSION_SECONDS if active else 0
    root, secure = prefix_path(request, "") or "/", request.url.scheme == "https"
    response.set_cookie(SESSION_COOKIE, value, max_age, path=root, secure=secure, httponly=True, samesite="lax")
    return response


@router.get("/sign-in")
async def get_sign_in_page(request: Request, service: CurrentService, next: str = "") -> Response:
    active = await _read_sessions(request, service)
    return render_template(request, "sign_in.html", sessions=active, next=next, problem=None)


@router.post("/sign-in")
async def sign_in(request: Request, service: CurrentService) -> Response:
    form = await _read_form(request)
    path, active = form.get("next", ""), await _read_sessions(request, service)
    if not (new := await to_thread.run_sync(sessions.create_session, service, form.get("token", "").strip())):
        problem = "That token is not valid. It may have expired or been revoked."
        return render_template(request, "sign_in.html", 403, sessions=active, next=path, problem=problem)
    if not _LOCAL_PATH_PATTERN.fullmatch(path):
        path = f"/hubs/{new.hub}" if new.hub else "/"
    return _redirect_with_sessions(request, path, [*(other for other in active if other.hub_id != new.hub_id), new])


@router.post("/sign-out")
async def sign_out(request: Request, service: CurrentService) -> Response:
    """End the session for the form's `hub` (`*` for the admin session), or all sessions if it is absent."""
    if not (hub := (await _read_form(request)).get("hub")):
        return _redirect_with_sessions(request, "/", [])
    remaining = [session for session in await _read_sessions(request, service) if (session.hub or "*") != hub]
    return _redirect_with_sessions(request, "/sign-in", remaining)
