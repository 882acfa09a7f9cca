"""Routes that upload and download a hub's model output."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from hubscore.app.api.authorization import WritableHub
from hubscore.app.api.child_calls import run_in_child
from hubscore.app.api.hub_tables import add_table_route, add_view_route
from hubscore.app.api.openapi import describe_filters, describe_upload_body
from hubscore.app.api.request_body import run_upload
from hubscore.app.service import forecasts, hub_tables
from hubscore.app.service.query import TableQuery
from hubscore.engine.ingestion.model_output import UploadOrigin
from hubscore.schemas.hubs import ForecastChangeResponse

router = APIRouter(tags=["data"])

# The examples are valid for the demo hub.
_EXAMPLE_FORECASTS = """model_id,reference_date,target,horizon,location,target_end_date,output_type,output_type_id,value
team-model,2025-01-04,wk inc hosp,1,12,2025-01-11,quantile,0.25,24
team-model,2025-01-04,wk inc hosp,1,12,2025-01-11,quantile,0.75,33
"""
_EXAMPLE_WITHDRAWAL = {"model_id": "oak-seir"}
IdParameter = Annotated[str | None, Query(min_length=1, max_length=200)]


@router.post("/v1/hubs/{hub}/model-output", openapi_extra=describe_upload_body(_EXAMPLE_FORECASTS))
async def post_model_output(
    request: Request,
    hub: WritableHub,
    model_id: IdParameter = None,
    round_id: IdParameter = None,
    mode: forecasts.UploadMode | None = None,
    invalid: Literal["refuse", "skip"] = "refuse",
    pushed: Annotated[
        bool, Query(description="The files are of the hub's checkout: `push` may withdraw them.")
    ] = False,
) -> ForecastChangeResponse:
    """Atomically replace the submissions that the body contains."""
    origin = UploadOrigin(model_id, round_id, pushed)
    return await run_upload(request, forecasts.store_model_output, hub, origin, mode, invalid == "skip")


@router.delete("/v1/hubs/{hub}/model-output", openapi_extra=describe_filters(_EXAMPLE_WITHDRAWAL))
async def withdraw_model_output(request: Request, hub: WritableHub) -> ForecastChangeResponse:
    """Withdraw submissions by `model_id`, by round, or by both. They remain in earlier revisions."""
    filters = TableQuery.from_items(request.query_params.multi_items())
    return await run_in_child(request, forecasts.withdraw_submissions, hub, filters, hub_id=hub.id)


add_view_route(router, "model-output", "The hub's forecasts, one row per value.", hub_tables.build_model_output_view)
add_table_route(
    router,
    "submissions",
    "One row per model and round, with the hash of its source file.",
    hub_tables.load_submission_table,
    cacheable=False,  # a different file with the same rows changes the hash but not the revision
)
