"""Routes that manage a hub's tokens."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Path, Request, Response

from hubscore.app.api.authorization import AdminHub, CurrentService
from hubscore.app.api.openapi import describe_json_body
from hubscore.app.api.request_body import read_json
from hubscore.app.service import access
from hubscore.schemas.tokens import NewToken, TokenList, TokenRequest

router = APIRouter(tags=["tokens"])
_TOKEN_BODY = describe_json_body(TokenRequest, {"scope": "write", "name": "weekly automation"})


@router.post("/v1/hubs/{hub}/tokens", status_code=201, openapi_extra=_TOKEN_BODY)
async def create_token(request: Request, response: Response, service: CurrentService, hub: AdminHub) -> NewToken:
    """Create a token for this hub. Its secret appears only in this response."""
    response.headers["Cache-Control"] = "no-store"
    return await to_thread.run_sync(access.create_token, service, hub, await read_json(request, TokenRequest.from_dict))


@router.get("/v1/hubs/{hub}/tokens")
def list_tokens(service: CurrentService, hub: AdminHub) -> TokenList:
    """List the hub's tokens, including expired ones, without their secrets."""
    return access.list_tokens(service, hub)


@router.delete("/v1/hubs/{hub}/tokens/{token_id}", status_code=204)
def revoke_token(service: CurrentService, hub: AdminHub, token_id: Annotated[int, Path(ge=0, lt=2**31)]) -> None:
    """Delete a token, with immediate effect."""
    access.revoke_token(service, hub, token_id)
