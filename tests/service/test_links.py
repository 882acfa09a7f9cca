"""Links use the base URL that the client requested."""

import html
import re

import pytest

from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ServiceTestClient


@pytest.mark.parametrize(
    ("headers", "base"),
    [
        ({"Host": "hub.example", "X-Forwarded-Proto": "https"}, "https://hub.example"),
        (
            {"X-Forwarded-Proto": "https, http", "X-Forwarded-Host": "hub.example:8443, inner"},
            "https://hub.example:8443",
        ),
        ({"Forwarded": 'for=192.0.2.1;Proto=https;host="hub.example", proto=http'}, "https://hub.example"),
        ({"Host": "hub.example", "X-Forwarded-Prefix": "/a/b/"}, "http://hub.example/a/b"),
        ({"Host": "hub.example", "X-Forwarded-Prefix": "//elsewhere.example"}, "http://hub.example"),
        ({"Host": "hub.example", "X-Forwarded-Prefix": '/"><b>', "X-Forwarded-Host": "a/b"}, "http://hub.example"),
    ],
)
def test_next_url_uses_the_proxy_headers(api, lomo, headers, base):
    path = lomo["links"]["importance"]
    response = api.get(path, params={"limit": 1}, headers=headers)
    assert response.json()["next"] == f"{base}{path}?offset=1&limit=1"
    assert response.headers["etag"] != api.get(path, params={"limit": 1}).headers["etag"]


def assert_links_use_prefix(api, prefix, base):
    hub = api.create_hub(QUANTILES, ORACLE, public=True)
    posted = api.post(f"{hub}/jobs", json=LOMO, params={"wait": 60})
    job, analysis = posted.json(), api.request_json("PUT", f"{hub}/analyses/a", json=LOMO, params={"wait": 60})
    assert posted.headers["location"] == job["links"]["self"] == f"{prefix}/v1/jobs/{job['id']}"
    paths = [*job["links"].values(), *analysis["links"].values()]
    for page in ("/", "/docs", job["links"]["report"]):
        page_links = re.findall(r"""(?:href=|src=|url: )["'](/[^"']*)""", api.fetch_url(page).text)
        assert page_links
        paths += map(html.unescape, page_links)
    for path in set(paths):
        assert path.startswith(f"{prefix}/")
        assert api.get(path).is_success and api.get(path.removeprefix(prefix)).is_success, path
    for path in (f"{hub}/jobs", f"{hub}/model-output", analysis["links"]["importance"]):
        assert api.request_json("GET", path, params={"limit": 1})["next"].startswith(f"{base}/v1/")
    assert api.get(f"{hub}/jobs/").headers["location"] == f"{base}{hub}/jobs"
    assert api.request_json("GET", "/openapi.json")["servers"] == [{"url": prefix}]
    assert api.options(hub, headers={"Access-Control-Request-Method": "GET"}).status_code == 204


def test_links_use_the_forwarded_prefix(api):
    proxied = api.with_token(api.token)
    proxied.headers.update({"X-Forwarded-Prefix": "/scores", "X-Forwarded-Proto": "https", "Host": "hub.example"})
    assert_links_use_prefix(proxied, "/scores", "https://hub.example/scores")


def test_public_url_overrides_the_proxy_headers(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, public_url="https://hub.example/a/b/").url)
    api.headers["X-Forwarded-Host"] = "elsewhere.example"
    assert_links_use_prefix(api, "/a/b", "https://hub.example/a/b")


@pytest.mark.parametrize("is_stripped", [True, False])
@pytest.mark.parametrize("prefix", ["/hubs", "/v1", "/v1/hubs", "/v1/jobs", "/static", "/docs", "/sign-in"])
def test_prefix_equal_to_the_start_of_a_route(api, toy, lomo, prefix, is_stripped):
    page = toy.removeprefix("/v1")
    media_types = dict.fromkeys(["/", page, "/docs", "/sign-in", lomo["links"]["report"]], "text/html")
    media_types |= dict.fromkeys(["/v1/hubs", toy, f"{toy}/members", lomo["links"]["self"]], "application/json")
    for path, media_type in (media_types | {"/static/pages.css": "text/css"}).items():
        headers = {"X-Forwarded-Prefix": prefix, "Accept": "text/html" if media_type == "text/html" else "*/*"}
        response = api.get(path if is_stripped else prefix + path, headers=headers)
        assert response.status_code == 200 and response.headers["content-type"].startswith(media_type), path
        assert ("<form" in response.text) >= (path == "/sign-in") and ("swagger" in response.text) == (path == "/docs")
