"""Routes for the history of a hub's revisions and of its standing analyses."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response

from hubscore.app.api.authorization import AdminHub, AnalysisName, CurrentService, ReadableHub
from hubscore.app.api.child_calls import run_in_child
from hubscore.app.api.hub_tables import add_table_route
from hubscore.app.api.openapi import describe_table_route
from hubscore.app.api.table_responses import TableParameters, build_table_response
from hubscore.app.service.history import build_history_view
from hubscore.app.service.revisions import erase_revisions, load_revision_table

router = APIRouter(tags=["history"])
add_table_route(
    router, "revisions", "One row per revision: its creation time and what it changed.", load_revision_table
)


@router.delete("/v1/hubs/{hub}/revisions", status_code=204)
async def delete_revisions(
    request: Request,
    hub: AdminHub,
    before: Annotated[int, Query(ge=0, description="The first revision to keep.", examples=[0])],
) -> None:
    """Erase the data, settings, jobs and history that only earlier revisions contain. This cannot be undone."""
    await run_in_child(request, erase_revisions, hub, before, hub_id=hub.id)


@router.get("/v1/hubs/{hub}/analyses/{name}/history", openapi_extra=describe_table_route())
async def get_history(
    service: CurrentService, hub: ReadableHub, name: AnalysisName, table: TableParameters
) -> Response:
    """Get the analysis's default aggregate from the last run of each round, regardless of `keep`."""
    view, metadata = await to_thread.run_sync(build_history_view, service, hub, name, table.query, table.sort)
    return await build_table_response(table, view, f"/v1/hubs/{hub.name}/analyses/{name}/history", metadata)
