"""Browser sign-in and sign-out, and HTML error pages."""

import time

import pytest

from hubscore.app.service import sessions
from hubscore.app.service.sessions import SESSION_COOKIE
from hubscore.app.store.tokens import TokenSigningKey
from tests.support.browser_helpers import sign_in, visit_page, wait_for_charts
from tests.support.datasets import LOMO, QUANTILES

ACCEPT_HTML = {"Accept": "text/html"}


def get_hub_name(hub):
    return hub.rpartition("/")[2]


def create_session_client(api, token):
    client = api.with_token(None)
    assert client.post("/sign-in", data={"token": token}).status_code == 303
    return client


def test_sign_in_to_several_hubs_then_sign_out_of_one_and_of_all(api, page):
    first, second, other = (api.create_hub(QUANTILES) for _ in range(3))
    requested_path = f"/hubs/{get_hub_name(first)}/model?model_id=cedar-gbm"
    response = page.goto(requested_path)
    assert response.status == 401 and response.headers["www-authenticate"] == "Bearer"
    for token, title in (("wrong", "Sign in"), (api.create_token(first, "read"), "cedar-gbm")):
        page.fill("#token", token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert page.inner_text("h1") == title
    assert (
        page.url.endswith(requested_path)
        and "Forecasts" in wait_for_charts(page)
        and page.evaluate("document.cookie") == ""
    )
    sign_in(page, api.create_token(second, "write"))
    assert page.inner_text("h1") == get_hub_name(second)
    text = visit_page(page, "/", 390)
    assert get_hub_name(first) in text and get_hub_name(second) in text and get_hub_name(other) not in text

    visit_page(page, "/sign-in", 390)
    with page.expect_navigation():
        page.get_by_label(f"Sign out of {get_hub_name(first)}").click()
    assert [page.goto(f"/hubs/{get_hub_name(hub)}").status for hub in (first, second)] == [401, 200]
    with page.expect_navigation():
        page.get_by_role("button", name="Sign out").click()
    assert page.context.cookies() == [] and page.goto(f"/hubs/{get_hub_name(second)}").status == 401


@pytest.mark.parametrize("admin", [False, True])
def test_cookie_is_read_only_and_contains_no_token(api, shared, hub, admin):
    token = api.token if admin else api.create_token(hub, "write")
    client = create_session_client(api, token)
    response = client.fetch_url(hub.removeprefix("/v1"))
    assert (
        response.headers["cache-control"] == "private, no-store"
        and "access-control-allow-origin" not in response.headers
    )
    assert client.request_json("GET", f"{hub}/model-output")["rows"]
    for method, path in (("POST", f"{hub}/jobs"), ("PUT", hub), ("DELETE", hub), ("GET", f"{hub}/tokens")):
        client.assert_error_response(401, method, path, json=LOMO)
    assert token not in client.cookies[SESSION_COOKIE] and token not in shared.server.output
    api.with_token(client.cookies[SESSION_COOKIE]).assert_error_response(401, "GET", hub)


def test_session_ends_with_its_token_and_rejects_tampering(api, shared, hub, toy):
    revoked, expired, valid = (api.request_json("POST", f"{hub}/tokens", json={}) for _ in range(3))
    clients = [create_session_client(api, created["token"]) for created in (revoked, expired, valid)]
    api.request_json("DELETE", f"{hub}/tokens/{revoked['id']}")
    shared.execute_sql("UPDATE tokens SET expires_at = now() WHERE id = %s", expired["id"])
    assert [client.get(hub).status_code for client in clients] == [401, 401, 200]
    token_id, expiry, signature = clients[2].cookies[SESSION_COOKIE].split(".")
    assert int(expiry) < time.time() + 31 * 86400
    other_id = api.request_json("POST", f"{toy}/tokens", json={})["id"]
    for cookie in (
        f"0.{expiry}.{signature}",
        f"{other_id}.{expiry}.{signature}",
        f"{token_id}.{int(expiry) + 1}.{signature}",
        "x",
    ):
        for path in (hub, toy):
            api.with_token(None).assert_error_response(
                401, "GET", path, headers={"Cookie": f"{SESSION_COOKIE}={cookie}"}
            )


@pytest.mark.parametrize(("seconds_left", "expected_status"), [(600, 200), (-1, 401)])
def test_correctly_signed_session_expires(api, hub, seconds_left, expected_status):
    signer = sessions._create_signer(TokenSigningKey(0, api.token, None, None))
    cookie = signer.sign(f"0.{int(time.time()) + seconds_left}").decode()
    response = api.with_token(None).get(hub, headers={"Cookie": f"{SESSION_COOKIE}={cookie}"})
    assert response.status_code == expected_status


def test_private_hub_page_matches_missing_hub_page(api, hub, toy):
    for client in (api.with_token(None), create_session_client(api, api.create_token(toy, "read"))):
        private, absent = (
            client.get(f"/hubs/{hub_name}", headers=ACCEPT_HTML) for hub_name in (get_hub_name(hub), "absent")
        )
        assert private.status_code == absent.status_code == 401
        assert (
            private.text.replace(get_hub_name(hub), "absent") == absent.text
            and get_hub_name(hub) not in client.fetch_url("/").text
        )


def test_cookie_and_redirect_use_the_proxy_headers(api, toy):
    proxy = {"X-Forwarded-Prefix": "/scores", "X-Forwarded-Proto": "https"}
    for next_url in ("//elsewhere.example/hubs/", "https://elsewhere.example", "/\\elsewhere.example", ""):
        response = api.with_token(None).post("/sign-in", data={"token": api.token, "next": next_url}, headers=proxy)
        assert response.headers["location"] == "/scores/"
    assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/scores"} <= set(response.headers["set-cookie"].split("; "))
    assert (
        'action="/scores/sign-in"'
        in api.with_token(None).get(f"/hubs/{get_hub_name(toy)}", headers=proxy | ACCEPT_HTML).text
    )


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "cross-site"}, {"Origin": "https://elsewhere.example"}])
@pytest.mark.parametrize("path", ["/sign-in", "/sign-out"])
def test_cross_site_forms_are_rejected(api, path, headers):
    api.with_token(None).assert_error_response(403, "POST", path, data={"token": api.token}, headers=headers)


def test_browsers_get_html_error_pages(api, page, toy):
    sign_in(page, api.token)
    cases = {
        "/nowhere": (404, "nothing at this address"),
        f"/hubs/{get_hub_name(toy)}/model?model_id=<b>x": (404, "no model '<b>x'"),
        f"{toy}/model-output?colour=red": (422, "colour"),
    }
    for path, (status, message) in cases.items():
        assert page.goto(path).status == status and message in page.inner_text("main")
        api.assert_error_response(status, "GET", path)
