"""Routes that manage hubs, their rejected files and their ensemble members."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from hubscore.app.api.authorization import (
    AdminHub,
    CurrentPrincipal,
    CurrentService,
    HubEditor,
    HubName,
    ReadableHub,
    WritableHub,
)
from hubscore.app.api.child_calls import run_in_child
from hubscore.app.api.hub_tables import add_table_route
from hubscore.app.api.openapi import describe_json_body, describe_upload_body
from hubscore.app.api.request_body import read_json, run_upload
from hubscore.app.service import hubs
from hubscore.schemas.hubs import ChangeResponse, HubInfo, HubList, HubListItem, HubUpdate, RejectedFileList

router = APIRouter(tags=["hubs"])
_HUB_BODY = describe_json_body(HubUpdate, {"public": True})
_EXAMPLE_MEMBERS = "round,model_id\n2026-04-11,aspen-arima\n2026-04-11,beech-seir\n"


@router.get("/v1/hubs")
def list_hubs(service: CurrentService, principal: CurrentPrincipal) -> HubList:
    """List the hubs that the caller may read."""
    return HubList(hubs=[HubListItem(**asdict(hub)) for hub in hubs.list_hubs(service, principal)])


@router.put("/v1/hubs/{hub}", responses={201: {"model": HubInfo}}, openapi_extra=_HUB_BODY)
async def put_hub_config(request: Request, response: Response, principal: HubEditor, name: HubName) -> HubInfo:
    """Create the hub, or update the fields in the body. Every field except `public` increments the revision."""
    change = await read_json(request, HubUpdate.from_dict)
    hub_id = principal.hub_id or 0  # the admin's requests share one queue
    info, created = await run_in_child(request, hubs.put_hub, name, change, principal.is_admin, hub_id=hub_id)
    response.status_code = 201 if created else 200
    return info


@router.get("/v1/hubs/{hub}")
def get_hub(service: CurrentService, hub: ReadableHub) -> HubInfo:
    """Get the hub's contents, its settings, and the properties that hubscore inferred."""
    return hubs.get_hub_info(service, hub)


@router.delete("/v1/hubs/{hub}", status_code=204)
def delete_hub(service: CurrentService, hub: AdminHub) -> None:
    """Delete the hub with all its data, jobs and tokens."""
    hubs.delete_hub(service, hub)


@router.get("/v1/hubs/{hub}/refusals")
def list_rejected_files(service: CurrentService, hub: ReadableHub) -> RejectedFileList:
    """List the files of the hub's checkout that were rejected in the last `push`, with the reasons."""
    return hubs.list_rejected_files(service, hub)


add_table_route(router, "members", "Each round's members, by target.", hubs.load_member_table)
add_table_route(
    router, "agreement", "How well each round's members reproduce the published ensemble.", hubs.load_agreement_table
)


@router.put("/v1/hubs/{hub}/members", openapi_extra=describe_upload_body(_EXAMPLE_MEMBERS))
async def put_members(request: Request, hub: WritableHub) -> ChangeResponse:
    """Set the members of the rounds in the file, overriding the model metadata. A blank `target` means all targets."""
    return await run_upload(request, hubs.set_member_lists, hub)


@router.delete("/v1/hubs/{hub}/members")
async def delete_members(request: Request, hub: WritableHub) -> ChangeResponse:
    """Delete the uploaded member lists, so that the members of every round are inferred."""
    return await run_in_child(request, hubs.set_member_lists, hub, None, hub_id=hub.id)
