"""`hubscore demo`: run the service with a synthetic hub and one job of each kind."""

import io
import shlex
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import httpx
import polars as pl

from hubscore.app.cli.client import ServiceClient, stdout
from hubscore.app.cli.run import print_result, wait_for_job
from hubscore.app.serve import ApiServer, get_admin_token_path, run_server
from hubscore.app.settings import Settings
from hubscore.engine.library.synthetic import BASELINE_ID, DemoHub, build_demo_hub
from hubscore.schemas.errors import ConflictError
from hubscore.schemas.predevals import EXAMPLE_CONFIG

HUB_NAME = "demo"
_HOLDOUT_ROUND_COUNT = 10
# The effect of dropping a member is its LOMO, whereas the demo's leaderboard shows LASOMO.
_MEMBERSHIP_REQUEST = {"kind": "importance", "additions": True, "pairs": True}
_RANKING_KINDS = ("scores", "importance")


def _build_job_requests(hub: DemoHub) -> list[dict[str, object]]:
    return [
        {"kind": "scores", "metrics": ["wis", "ae_median", *(f"interval_coverage_{p}" for p in (50, 80, 95))]},
        {"kind": "subset", "min_n": 1, "search": "greedy", "holdout_from": hub.rounds[-_HOLDOUT_ROUND_COUNT]},
        {"kind": "ensemble"},
        {
            "kind": "importance",
            "importance_algorithm": "lasomo",
            "subset_wt": "perm_based",
            "additions": True,
            "pairs": True,
        },
    ]


def run_demo(settings: Settings, port: int, exit_when_done: bool) -> None:
    failures: list[Exception] = []

    def on_startup(server: ApiServer) -> None:
        try:
            client_settings = settings.model_copy(update={"url": server.url, "token": server.settings.admin_token})
            client = ServiceClient(client_settings, HUB_NAME, use_proxies=False)
            hub = build_demo_hub(date.today())
            _load_demo_hub(client, hub)
            _run_jobs(client, hub, settings, exit_when_done)
        except Exception as error:
            failures.append(error)
        if exit_when_done or failures:
            server.should_exit = True

    run_server(settings, "127.0.0.1", port, worker_count=2, on_started=on_startup)
    if failures:
        raise failures[0]


def _to_parquet(frame: pl.DataFrame) -> bytes:
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def _load_demo_hub(client: ServiceClient, hub: DemoHub) -> None:
    """Upload and analyse the previous week first, so that the hub page shows week-on-week changes."""
    existing = client.request_json("PUT", client.hub_path, json={})
    if existing["revision"] and not (existing["public"] and BASELINE_ID in existing["model_metadata"]):
        raise ConflictError(f"the demo did not create this database's hub named {HUB_NAME}; use another database")
    if not set(existing["rounds"]) >= set(hub.rounds):
        # The forecasts of an earlier week's demo have other dates. Earlier revisions keep them.
        if outdated := [model for model in existing["models"] if model in hub.settings["models"]]:
            client.request_json("DELETE", f"{client.hub_path}/model-output", params={"model_id": outdated})
        _upload_hub(client, hub.drop_latest_week())
        requests = [request for request in _build_job_requests(hub) if request["kind"] in _RANKING_KINDS]
        for job in _create_analyses(client, requests):
            wait_for_job(client, job)
    _upload_hub(client, hub)
    client.request_json("PUT", f"{client.hub_path}/predevals", content=EXAMPLE_CONFIG, params={"wait": 60})
    stdout.print(f"Loaded {len(hub.model_output):,} synthetic rows into the public hub '{HUB_NAME}'.")


def _upload_hub(client: ServiceClient, hub: DemoHub) -> None:
    client.request_json("PUT", client.hub_path, json=hub.settings)
    client.request_json("POST", f"{client.hub_path}/model-output", content=_to_parquet(hub.model_output))
    client.request_json("PUT", f"{client.hub_path}/oracle-output", content=_to_parquet(hub.oracle_output))


def _create_analysis(client: ServiceClient, name: object, request: Mapping[str, object]) -> Any:
    """Create or update an analysis, and return its job."""
    analysis = client.request_json("PUT", f"{client.hub_path}/analyses/{name}", json=request)
    return client.request_json("GET", f"/v1/jobs/{analysis['runs'][0]['id']}")


def _create_analyses(client: ServiceClient, requests: Sequence[Mapping[str, object]]) -> list[Any]:
    """Create one analysis per request, named after its kind, and return their jobs."""
    return [_create_analysis(client, request["kind"], request) for request in requests]


def _run_jobs(client: ServiceClient, hub: DemoHub, settings: Settings, exit_when_done: bool) -> None:
    for job in _create_analyses(client, _build_job_requests(hub)):
        stdout.print()
        print_result(client, wait_for_job(client, job))
    wait_for_job(client, _create_analysis(client, "membership", _MEMBERSHIP_REQUEST))
    page_url = f"{client.url}/hubs/{HUB_NAME}"
    # Request the page now to detect a broken installation and to warm the cache.
    httpx.get(page_url, timeout=120, trust_env=False).raise_for_status()
    stdout.print(f"\nThe hub's page: {page_url}    The API: {client.url}/docs")
    aggregate_url = f"{client.url}{client.hub_path}/analyses/importance/importance/aggregate"
    stdout.print(f"Try:  curl '{aggregate_url}?by=model_id&format=csv'")
    if not settings.admin_token:
        stdout.print(f"To write:  export HUBSCORE_TOKEN=$(cat {shlex.quote(str(get_admin_token_path(settings)))})")
    if not exit_when_done:
        stdout.print("Serving. Ctrl-C stops everything.")
