"""Authentication and authorization on every route."""

import json
import socket
from datetime import UTC, datetime

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ADMIN_TOKEN, wait_until

PUBLIC_PATHS = {"/", "/healthz", "/readyz", "/v1/hubs"}


def get_required_permission(method, path):
    if path in PUBLIC_PATHS:
        return "nothing"
    if (
        path == "/metrics"
        or "/tokens" in path
        or (method, path.removesuffix("/revisions")) == ("delete", "/v1/hubs/{hub}")
    ):
        return "admin"
    return "read" if method == "get" or path.endswith("/validations") else "write"


@pytest.mark.parametrize("public", [False, True])
def test_permissions_of_every_route_for_every_principal(api, public):
    hub, other = api.create_hub(QUANTILES, ORACLE, public=public), api.create_hub()
    default_permissions = {"nothing", "read"} if public else {"nothing"}
    principals = {
        "anonymous": (api.with_token(None), default_permissions),
        "another hub's writer": (api.with_token(api.create_token(other, "write")), default_permissions),
        "reader": (api.with_token(api.create_token(hub, "read")), {"nothing", "read"}),
        "writer": (api.with_token(api.create_token(hub, "write")), {"nothing", "read", "write"}),
    }
    request_count = 0
    for path, operations in api.request_json("GET", "/openapi.json")["paths"].items():
        for method in operations:
            job = api.request_json("PUT", f"{hub}/analyses/a", json=LOMO, params={"wait": 60})["job_id"]
            url = path.format(
                hub=hub.split("/")[-1],
                id=job,
                name="a",
                token_id=1,
                path="a.csv",
                push_id="0" * 64,
                source="time-series",
            )
            for name, (client, allowed) in principals.items():
                response = client.request(method, url)
                denied = response.status_code in (401, 403) or (
                    response.status_code == 404 and "there is no" in response.text
                )
                assert denied == (get_required_permission(method, path) not in allowed), (
                    f"{name}: {method} {path} {response.text[:200]}"
                )
                assert response.status_code < 500 and (name != "anonymous" or not denied or response.status_code == 401)
                if path in ("/", "/v1/hubs"):
                    assert (hub.split("/")[-1] in response.text) == ("read" in allowed)
                request_count += 1
    assert request_count > 200


def test_private_hub_is_indistinguishable_from_a_missing_hub(api, toy, lomo):
    other_hub_writer = api.with_token(api.create_token(api.create_hub(), "write"))
    for client, status in ((api.with_token(None), 401), (other_hub_writer, 404)):
        for url in (toy, "/v1/hubs/absent", lomo["links"]["self"], "/v1/jobs/absent"):
            client.assert_error_response(status, "GET", url)
        client.assert_error_response(status, "PUT", "/v1/hubs/absent")


def test_writer_cannot_make_a_hub_public(api, hub):
    writer = api.with_token(api.create_token(hub, "write"))
    writer.assert_error_response(403, "PUT", hub, json={"public": True, "non_members": ["x"]})
    assert writer.request_json("PUT", hub, json={"public": False})["non_members"] == []


def test_tokens_are_hashed_revocable_and_never_logged(api, shared, hub):
    created = api.request_json("POST", f"{hub}/tokens", json={"scope": "read", "name": "dashboard"})
    secret, reader = created["token"], api.with_token(created["token"])
    reader.request_json("GET", hub)
    for url in (f"{hub}?token={secret}", f"/{secret}", f"/v1/hubs/{secret}", f"/v1/jobs/{secret}"):
        assert reader.get(url).is_client_error
    assert secret not in str(shared.execute_sql("SELECT * FROM tokens")) + api.get(f"{hub}/tokens").text
    api.assert_error_response(404, "DELETE", f"{api.create_hub()}/tokens/{created['id']}")
    api.request_json("DELETE", f"{hub}/tokens/{created['id']}")
    reader.assert_error_response(401, "GET", hub, headers={"X-Request-ID": "after-revoking"})
    wait_until(lambda: "after-revoking" in shared.server.output)
    assert secret not in shared.server.output and ADMIN_TOKEN not in shared.server.output


def test_token_works_until_it_expires(api, shared, hub):
    expiring = api.request_json("POST", f"{hub}/tokens", json={"expires_at": "2100-01-01T02:00:00+02:00"})
    permanent = api.request_json("POST", f"{hub}/tokens", json={})
    expiries = [token["expires_at"] for token in api.request_json("GET", f"{hub}/tokens")["tokens"]]
    assert datetime.fromisoformat(expiries[0]) == datetime(2100, 1, 1, tzinfo=UTC) and expiries[1] is None
    api.with_token(expiring["token"]).request_json("GET", hub)
    shared.execute_sql("UPDATE tokens SET expires_at = now() WHERE id = %s", expiring["id"])
    assert "expired" in api.with_token(expiring["token"]).assert_error_response(401, "GET", hub)
    api.with_token(permanent["token"]).request_json("GET", hub)


@pytest.mark.parametrize("expires_at", ["2020-01-01", "soon", 3600, "9999-12-31T23:59:59-12:00"])
def test_expiry_must_be_a_future_timestamp(api, toy, expires_at):
    assert "expires_at" in api.assert_error_response(422, "POST", f"{toy}/tokens", json={"expires_at": expires_at})


def test_basic_auth_is_accepted_only_for_get(api, hub):
    anonymous, auth = api.with_token(None), ("anyone", api.create_token(hub, "write"))
    report = api.run_job(hub, LOMO)["links"]["report"]
    assert anonymous.get(report).headers["www-authenticate"].startswith("Basic")
    assert anonymous.get(report, auth=auth).status_code == 200
    anonymous.assert_error_response(401, "POST", f"{hub}/jobs", json=LOMO, auth=auth)


@pytest.mark.parametrize("route", ["POST /model-output", "PUT /oracle-output", "POST /jobs", "PUT ", "POST /tokens"])
def test_credentials_are_checked_before_the_body_is_read(api, toy, route):
    method, path = route.split(" ")
    url = httpx.URL(api.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(f"{method} {toy}{path} HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_logs_include_request_and_job_ids_and_metrics_are_updated(api, shared, toy):
    response = api.post(f"{toy}/jobs", json=LOMO, params={"wait": 60})
    job_id, request_id = response.json()["id"], response.headers["x-request-id"]

    def is_logged(**fields):
        lines = [json.loads(line) for line in shared.server.output.splitlines() if line.endswith("}")]
        return any(fields.items() <= line.items() for line in lines)

    wait_until(lambda: is_logged(event="job succeeded", job_id=job_id) and is_logged(request_id=request_id, status=200))
    assert is_logged(event="job accepted", job_id=job_id, request_id=request_id)
    samples = [s for family in text_string_to_metric_families(api.get("/metrics").text) for s in family.samples]

    def get_metric(name, **labels):
        (metric_value,) = [sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)]
        return metric_value

    assert get_metric("hubscore_request_seconds_count", method="POST", route="/v1/hubs/{hub}/jobs", status="200") >= 1
    assert get_metric("hubscore_workers") == 1
    assert 1 <= get_metric("hubscore_jobs", status="succeeded") <= shared.count_rows("jobs")
