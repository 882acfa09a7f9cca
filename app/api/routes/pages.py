"""Routes for HTML pages and static assets. They ignore unknown query parameters."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse

from hubscore.app.api.authorization import CurrentPrincipal, CurrentService, ReadableHub
from hubscore.app.api.child_calls import cancel_on_disconnect
from hubscore.app.api.rendering import render_template
from hubscore.app.api.routes.results import RESULT_SOURCES
from hubscore.app.api.state import get_state
from hubscore.app.api.table_responses import evaluate_preconditions
from hubscore.app.pages import assets
from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.pages.hub_pages import build_hub_page
from hubscore.app.pages.model_page import build_model_page
from hubscore.app.pages.page import Page, describe_ignored_filters
from hubscore.app.pages.report_page import build_report_page
from hubscore.app.pages.urls import TABS, parse_filter
from hubscore.app.service.executor import COMPUTE_THREADS
from hubscore.app.service.hubs import list_hub_results
from hubscore.app.service.job_results import ResultSource
from hubscore.engine.reports.filters import ReportFilter
from hubscore.schemas.errors import NotFoundError

router = APIRouter(tags=["pages"], default_response_class=HTMLResponse)
type PageBuilder = Callable[[PageDataLoader, ReportFilter], Awaitable[Page]]


async def _respond_with_page(request: Request, hub_id: int, build: PageBuilder, metadata: dict[str, Any]) -> Response:
    loader = PageDataLoader(get_state(request.app).executor, hub_id)
    filters = parse_filter(request.query_params.multi_items())
    page = await cancel_on_disconnect(request, build(loader, filters))
    page = replace(page, notices=[*page.notices, *describe_ignored_filters(filters, page)])
    render = partial(render_template, request, "page.html", page=page)
    response = await to_thread.run_sync(render, limiter=COMPUTE_THREADS)
    cache_control = {"Cache-Control": response.headers["Cache-Control"]}
    response.headers.update(evaluate_preconditions(request, response.body, metadata, **cache_control))
    return response


@router.get("/")
def get_index_page(request: Request, service: CurrentService, principal: CurrentPrincipal) -> Response:
    """List the hubs that the caller may read, with their reports."""
    visible_hubs = list_hub_results(service, principal)
    request.state.public = all(hub.public for hub, _, _ in visible_hubs)
    return render_template(request, "index.html", hubs=visible_hubs)


def _add_tab_route(tab: str) -> None:
    @router.get(f"/hubs/{{hub}}/{tab}".removesuffix("/"), include_in_schema=not tab)
    async def get_hub_page(request: Request, hub: ReadableHub) -> Response:
        """Show the season's answers, with links to the hub's leaderboard, membership, ensemble and data."""

        async def load_page(loader: PageDataLoader, filters: ReportFilter) -> Page:
            return await build_hub_page(loader, hub, filters, tab)

        return await _respond_with_page(request, hub.id, load_page, {"revision": hub.revision})


for _tab in TABS:
    _add_tab_route(_tab)


@router.get("/hubs/{hub}/model", include_in_schema=False)
async def get_model_page(request: Request, hub: ReadableHub, model_id: str) -> Response:
    async def load_page(loader: PageDataLoader, filters: ReportFilter) -> Page:
        return await build_model_page(loader, hub, filters, model_id)

    return await _respond_with_page(request, hub.id, load_page, {"revision": hub.revision})


def _add_report_route(prefix: str, resolve_source: Callable[..., Any]) -> None:
    @router.get(f"{prefix}/report")
    async def get_report(request: Request, source: Annotated[ResultSource, Depends(resolve_source)]) -> Response:
        """Show the result as an HTML report with charts."""

        async def load_page(loader: PageDataLoader, filters: ReportFilter) -> Page:
            return await build_report_page(loader, source.job.id, filters, request.path_params.get("name"))

        return await _respond_with_page(request, source.job.hub_id, load_page, source.metadata)


for _prefix, _resolve_source in RESULT_SOURCES:
    _add_report_route(_prefix, _resolve_source)


@router.get("/static/{name}", include_in_schema=False)
def get_static_asset(request: Request, name: str, v: str = "") -> Response:
    if name not in assets.ASSET_NAMES:
        raise NotFoundError("there is no such file")
    asset, use_gzip = assets.load_asset(name), "gzip" in request.headers.get("accept-encoding", "")
    policy = "public, max-age=31536000, immutable" if v == asset.version else "no-cache"
    headers = {"Cache-Control": policy, "Vary": "Accept-Encoding"} | ({"Content-Encoding": "gzip"} if use_gzip else {})
    return Response(asset.gzipped if use_gzip else asset.content, 200, headers, asset.media_type)
