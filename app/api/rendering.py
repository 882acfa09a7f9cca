"""Jinja template rendering, with autoescaping of all values."""

import csv
import io
import re
from collections.abc import Iterator
from http import HTTPStatus
from itertools import groupby
from typing import Any
from urllib.parse import quote

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from hubscore.app.api.links import get_route_path, prefix_path
from hubscore.app.pages import urls
from hubscore.app.pages.assets import CONTENT_SECURITY_POLICY, get_inline_style_ids, load_asset
from hubscore.app.service.sessions import SESSION_COOKIE
from hubscore.engine.reports.content import ReportTable
from hubscore.engine.reports.filters import get_display_names
from hubscore.schemas.errors import HubscoreError

_ERROR_TITLES = {
    403: "You may not see this page",
    404: "Page not found",
    405: "Page not found",
    409: "There are no results to show",
    410: "These results are no longer stored",
    413: "This is too large to show",
    422: "This address cannot be shown",
    503: "The service is busy",
}
_MAX_WORD_LENGTH = 24  # a longer run of letters may break anywhere


def _split_at_line_breaks(name: str) -> list[str]:
    """Split a name where it may wrap: after underscores and slashes, as browsers do after hyphens."""
    return list(filter(None, re.split(rf"(?<=[_/])|([^\s_/-]{{{_MAX_WORD_LENGTH}}})", name)))


def format_csv(table: ReportTable) -> str:
    """Return the displayed headings and cells as CSV, with exactly one line per row, as pages.js requires."""

    def escape(cell: str) -> str:
        # Prevent spreadsheets from evaluating the cell as a formula.
        cell = " ".join(cell.split())
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell) else cell

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(escape(f"{c.group}: {c.title}" if c.group else c.title) for c in table.columns)
    for row in table.rows:
        writer.writerow(cell if c.is_numeric else escape(cell) for c, (cell, _) in zip(table.columns, row, strict=True))
    return buffer.getvalue()


def _get_column_groups(table: ReportTable) -> Iterator[tuple[str, int]]:
    return ((name, len(list(columns))) for name, columns in groupby(table.columns, lambda column: column.group))


def _build_slug(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text.lower().replace("'", "")))


_loader = PackageLoader("hubscore.app.pages")
_templates = Environment(
    loader=_loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_templates.filters.update(
    slug=_build_slug,
    split_at_line_breaks=_split_at_line_breaks,
    groups=_get_column_groups,
    csv=lambda t: quote("\ufeff" + format_csv(t), ","),
)
_templates.tests["table"] = lambda block: isinstance(block, ReportTable)
_templates.globals.update(urls=urls, get_display_names=get_display_names, get_inline_style_ids=get_inline_style_ids)
for _name in _templates.list_templates():
    _templates.get_template(_name)  # compiles it ahead of the first view


def render_error_page(request: Request, error: HubscoreError) -> HTMLResponse:
    """Render an error without database access. Private and nonexistent hubs get the same page."""
    if error.status != 401:
        title = _ERROR_TITLES.get(error.status, "Something went wrong")
        detail = "There is nothing at this address" if error.detail == HTTPStatus(error.status).phrase else error.detail
        return render_template(request, "error.html", error.status, title=title, detail=detail, error=error)
    next_url = f"{quote(get_route_path(request))}?{request.url.query}".removesuffix("?")
    problem = "This page is private, or does not exist."
    return render_template(request, "sign_in.html", 401, sessions=[], next=next_url, problem=problem)


def render_template(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    root = prefix_path(request, "")
    text = _templates.get_template(template).render(
        root=root,
        asset_url=lambda name: f"{root}/static/{name}?v={load_asset(name).version}",
        current_path=quote(get_route_path(request)),
        signed_in=SESSION_COOKIE in request.cookies,
        **context,
    )
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Referrer-Policy": "same-origin"}
    # no-store: the browser cache must not show a private hub after sign-out.
    headers["Cache-Control"] = "private, no-cache" if request.state.public else "private, no-store"
    return HTMLResponse(text.encode(errors="replace"), status, headers)
