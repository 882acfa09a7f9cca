"""Prometheus metrics. Request metrics are per process; job and worker metrics come from the database."""

from prometheus_client import REGISTRY, Gauge, Histogram, generate_latest

from hubscore.app.service.context import Service
from hubscore.app.service.jobs import get_queue_status
from hubscore.schemas.jobs import JOB_STATUSES

_REQUEST_SECONDS = Histogram("hubscore_request_seconds", "Time to answer a request.", ["method", "route", "status"])
_JOB_COUNT = Gauge("hubscore_jobs", "Stored jobs by status.", ["status"])
_OLDEST_QUEUED_SECONDS = Gauge("hubscore_oldest_queued_seconds", "Age of the oldest queued job.")
_WORKER_COUNT = Gauge("hubscore_workers", "Workers whose queue connections were recently active.")


def observe_request(method: str, route: str, status: int, seconds: float) -> None:
    _REQUEST_SECONDS.labels(method, route, status).observe(seconds)


def render_metrics(service: Service) -> bytes:
    """Return all metrics in the Prometheus text format."""
    backlog, worker_count = get_queue_status(service)
    for status in JOB_STATUSES:
        _JOB_COUNT.labels(status).set(backlog.by_status.get(status, 0))
    _OLDEST_QUEUED_SECONDS.set(backlog.oldest_queued_seconds)
    _WORKER_COUNT.set(worker_count)
    return generate_latest(REGISTRY)
