"""Routes through which `hubscore push` applies a checkout as one revision."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request

from hubscore.app.api.authorization import WritableHub
from hubscore.app.api.openapi import describe_json_body, describe_upload_body
from hubscore.app.api.request_body import run_upload
from hubscore.app.service import push_staging, pushes
from hubscore.schemas.hubs import ObservationSource
from hubscore.schemas.pushes import DIGEST_PATTERN, PushManifest, PushResponse

router = APIRouter(tags=["pushes"])
_EXAMPLE_MANIFEST = {"submissions": [{"path": "model-output/team-model/2026-04-11-team-model.csv", "sha256": "0" * 64}]}
_EXAMPLE_OBSERVATIONS = "target,location,target_end_date,observation\nwk inc hosp,02,2026-05-02,12\n"
PushId = Annotated[str, Path(pattern=DIGEST_PATTERN, description="`missing.push_id` of the manifest's response.")]


@router.post("/v1/hubs/{hub}/pushes", openapi_extra=describe_json_body(PushManifest, _EXAMPLE_MANIFEST))
async def post_manifest(request: Request, hub: WritableHub) -> PushResponse:
    """Apply a checkout's manifest as one revision, or list the files to upload before posting it again."""
    return await run_upload(request, pushes.post_manifest, hub)


@router.post("/v1/hubs/{hub}/pushes/{push_id}/submissions", status_code=204, openapi_extra=describe_upload_body())
async def stage_submissions(request: Request, hub: WritableHub, push_id: PushId) -> None:
    """Stage submission files for a day. Each part's file name is its path in the manifest, percent-encoded.

    Up to 32 MiB of the files may be compressed, each as one Zstandard frame.
    """
    await run_upload(request, push_staging.stage_submissions, hub, push_id, queue="staging")


@router.put(
    "/v1/hubs/{hub}/pushes/{push_id}/observations/{source}",
    status_code=204,
    openapi_extra=describe_upload_body(_EXAMPLE_OBSERVATIONS),
)
async def stage_observations(
    request: Request,
    hub: WritableHub,
    push_id: PushId,
    source: Annotated[ObservationSource, Path(examples=["time-series"])],
    sha256: Annotated[str, Query(pattern=DIGEST_PATTERN, description="As in the manifest.", examples=["0" * 64])],
    history_commit: Annotated[str | None, Query(pattern=DIGEST_PATTERN, description="Of the second file.")] = None,
) -> None:
    """Stage the oracle output or the time series for a day: one file, and optionally one of its dated history."""
    await run_upload(request, push_staging.stage_observations, hub, push_id, source, sha256, history_commit)
