"""Client-facing URLs, which behind a reverse proxy differ from those that this process receives."""

import re
from typing import Any
from urllib.parse import urlencode, urlsplit

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.routing import Match
from starlette.types import Scope

_HOST_PATTERN = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", re.ASCII)
_PREFIX_PATTERN = re.compile(r"(/[\w~-][\w.~-]*)+", re.ASCII)


def apply_public_url(scope: Scope, public_url: str | None) -> None:
    """Rewrite a request's scheme, host and path prefix to those that its client used.

    Forwarding headers are trusted from any sender, like `Host`: they affect only that sender's response, and the
    base URL is part of every ETag, so a shared cache cannot serve that response to another client.
    """
    headers = MutableHeaders(scope=scope)
    scheme, host, prefix = urlsplit(public_url)[:3] if public_url else _parse_forwarding_headers(headers)
    if scheme in ("http", "https"):
        scope["scheme"] = scheme
    if _HOST_PATTERN.fullmatch(host):
        headers["host"] = host
    if _PREFIX_PATTERN.fullmatch(prefix := prefix.rstrip("/")):
        scope["path"] = prefix + _resolve_route_path(scope, prefix, "text/html" in headers.get("accept", ""))
        scope["root_path"] = prefix


def _resolve_route_path(scope: Scope, prefix: str, accepts_html: bool) -> str:
    """Return the path without `prefix`. Only some proxies strip it, and a route may itself start with it."""

    def has_route(path: str) -> bool:
        candidate = {**scope, "path": path.rstrip("/") or "/", "root_path": ""}
        return any(route.matches(candidate)[0] != Match.NONE for route in scope["app"].routes)

    path: str = scope["path"]
    if not f"{path}/".startswith(f"{prefix}/"):
        return path
    remainder = path.removeprefix(prefix)
    # Both can be routes: under the prefix /v1, /v1/hubs/NAME is the hub's JSON if stripped, and its page if not.
    prefers_path = not remainder or (path.startswith("/v1/") and not accepts_html)
    return path if has_route(path) and (prefers_path or not has_route(remainder)) else remainder or "/"


def _parse_forwarding_headers(headers: MutableHeaders) -> tuple[str, str, str]:
    """Return the scheme, host and prefix reported by the proxy nearest to the client. Each may be empty."""

    def get_first(name: str) -> str:
        return headers.get(name, "").partition(",")[0].strip()

    forwarded = {key.lower(): value for key, value in re.findall(r'(?:^|;)\s*(\w+)="?([^";]*)', get_first("forwarded"))}
    scheme = get_first("x-forwarded-proto") or forwarded.get("proto", "")
    return scheme.lower(), get_first("x-forwarded-host") or forwarded.get("host", ""), get_first("x-forwarded-prefix")


def prefix_path(request: Request, path: str) -> str:
    """Return `path` with the proxy's path prefix, for `Location` and `links`."""
    return f"{request.scope.get('root_path', '')}{path}"


def get_route_path(request: Request) -> str:
    """Return the request's path without the proxy's path prefix."""
    return str(request.scope["path"]).removeprefix(prefix_path(request, ""))


def build_next_url(
    request: Request, path: str, items: list[tuple[str, Any]], offset: int, limit: int, total: int
) -> str | None:
    """Return the absolute URL of the page that starts at row `offset`, or None after the last page."""
    query = urlencode([*items, ("offset", offset), ("limit", limit)])
    return f"{str(request.base_url).rstrip('/')}{path}?{query}" if offset < total else None
