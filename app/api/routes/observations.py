"""Routes that upload and download a hub's oracle output and time series."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from hubscore.app.api.authorization import WritableHub
from hubscore.app.api.hub_tables import add_table_route
from hubscore.app.api.openapi import describe_upload_body
from hubscore.app.api.request_body import run_upload
from hubscore.app.service.observations import load_observation_table, store_observations
from hubscore.engine.ingestion.observations import VALUE_COLUMNS
from hubscore.schemas.hubs import ChangeResponse, ObservationSource, ObservationViewOptions

router = APIRouter(tags=["observations"])
_MODE_DESCRIPTION = (
    "With overrule, the file's value takes precedence regardless of as_of, and a blank value retracts it."
)


def _add_observation_routes(source: ObservationSource) -> None:
    path, identifier = f"/v1/hubs/{{hub}}/{source}", source.replace("-", "_")
    example = f"target,location,target_end_date,{VALUE_COLUMNS[source]}\nwk inc hosp,02,2026-05-02,12\n"
    body = describe_upload_body(example)

    @router.post(path, name=f"add_{identifier}", openapi_extra=body)
    async def add_observations(
        request: Request,
        hub: WritableHub,
        mode: Annotated[Literal["add", "overrule"], Query(description=_MODE_DESCRIPTION)] = "add",
    ) -> ChangeResponse:
        """Add and revise observations. Every `as_of` version is stored, and the newest is the current value."""
        return await run_upload(request, store_observations, hub, source, mode)

    @router.put(path, name=f"replace_{identifier}", openapi_extra=body)
    async def replace_observations(request: Request, hub: WritableHub) -> ChangeResponse:
        """Replace all observations. Those that remain keep their earlier versions."""
        return await run_upload(request, store_observations, hub, source, "whole")

    description = "The latest value of each observation, or with `versions=all` every change to it."
    add_table_route(router, source, description, partial(load_observation_table, source), ObservationViewOptions)


for _source in VALUE_COLUMNS:
    _add_observation_routes(_source)
