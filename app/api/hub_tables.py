"""Route factories that serve a hub's table at a revision, with filtering, sorting, pagination and all formats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Response

from hubscore.app.api.authorization import CurrentService, ReadableHub
from hubscore.app.api.openapi import describe_table_route
from hubscore.app.api.table_responses import TableParameters, build_table_response
from hubscore.app.service.cached_calls import TableView
from hubscore.app.service.context import Service
from hubscore.app.service.hub_tables import HubQuery, Loader, build_frame_view, expand_season
from hubscore.app.service.query import TableQuery
from hubscore.app.store import hubs
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.schemas.base import StrictModel

RevisionParameter = Annotated[int | None, Query(ge=0, description="Defaults to the latest.")]


def add_table_route(
    router: APIRouter,
    name: str,
    description: str,
    read: Loader,
    options: type[StrictModel] | None = None,
    cacheable: bool = True,
) -> None:
    """Add a route for the table that the module-level `read(service, hub_id, revision)` returns in a child process.

    With `options`, those parameters are parsed and passed as a fourth argument. A table that can change within
    a revision is not `cacheable`, and is read again for each request.
    """

    def build_view(_service: Service, hub_query: HubQuery) -> TableView:
        view = build_frame_view(read, options, hub_query)
        return view if cacheable else replace(view, call=replace(view.call, is_cacheable=False))

    add_view_route(router, name, description, build_view, options or StrictModel)


def add_view_route(
    router: APIRouter,
    name: str,
    description: str,
    build_view: Callable[[Service, HubQuery], TableView],
    options: type[StrictModel] = StrictModel,
) -> None:
    """Add a route for a table whose view does the filtering and sorting."""
    operation, spec = f"get_{name.replace('-', '_')}", describe_table_route(options)

    @router.get(f"/v1/hubs/{{hub}}/{name}", name=operation, description=description, openapi_extra=spec)
    async def get_table(
        service: CurrentService, hub: ReadableHub, table: TableParameters, revision: RevisionParameter = None
    ) -> Response:
        resolved = hubs.resolve_revision(hub, revision)
        filters = table.query.drop_parameters("revision")
        pinned = replace(table, query=TableQuery.from_items([*filters.items, ("revision", str(resolved))]))
        uuid = await to_thread.run_sync(service.run_query, hubs.get_revision_uuid, hub.id, resolved)
        if filters.get_values(SEASON_COLUMN):
            filters = await to_thread.run_sync(expand_season, service, hub.id, resolved, name, filters)
        view = build_view(service, HubQuery(hub.id, resolved, (uuid, hub.first_revision), filters, table.sort))
        return await build_table_response(pinned, view, f"/v1/hubs/{hub.name}/{name}", {"revision": resolved})
