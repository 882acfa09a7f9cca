"""Routes for load balancers and monitoring."""

from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from hubscore.app.api.authorization import CurrentService, require_admin
from hubscore.app.api.metrics import render_metrics

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def check_liveness() -> dict[str, str]:
    """Report that the process is running, without querying the database."""
    return {"status": "ok"}


@router.get("/readyz")
def check_readiness(service: CurrentService) -> dict[str, str]:
    """Report that the database is reachable."""
    service.db.ping()
    return {"status": "ok"}


@router.get("/metrics", dependencies=[Depends(require_admin)], response_class=PlainTextResponse)
def get_metrics(service: CurrentService) -> Response:
    """Get the Prometheus metrics. Requires the admin token."""
    return Response(render_metrics(service), media_type=CONTENT_TYPE_LATEST)
