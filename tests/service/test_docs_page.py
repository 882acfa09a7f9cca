"""`/docs` describes every route, and its examples work unmodified against the demo."""

import pytest

from tests.support.harness import ServiceStack, ServiceTestClient


@pytest.fixture(scope="module")
def demo(cluster, tmp_path_factory):
    with ServiceStack(cluster, tmp_path_factory.mktemp("demo")) as stack:
        process = stack.start_process("demo", "--port", "0")
        process.wait_for_output("Ctrl-C stops")
        yield ServiceTestClient(process.url)


def list_operations(api):
    paths = api.request_json("GET", "/openapi.json")["paths"]
    return [
        (method.upper(), path, operation) for path, methods in paths.items() for method, operation in methods.items()
    ]


def test_every_route_has_a_description(api):
    assert [
        (method, path) for method, path, operation in list_operations(api) if not operation.get("description")
    ] == []


def test_table_in_a_browser_is_unfiltered(demo, browser):
    page = browser.new_page()
    page.goto(f"{demo.url}/docs")
    page.click("[data-path='/v1/hubs/{hub}/analyses/{name}/scores/aggregate']")
    page.click("button.try-out__btn")
    with page.expect_response("**/scores/aggregate*") as response:
        page.click("button.execute")
    assert (
        response.value.json()["rows"]
        == demo.request_json("GET", "/v1/hubs/demo/analyses/scores/scores/aggregate")["rows"]
    )


def get_prefilled_parameters(operation, location):
    """Return the parameter values that Swagger UI shows by default."""
    values = {}
    for parameter in (p for p in operation.get("parameters", ()) if p["in"] == location):
        value = parameter.get("example", parameter["schema"].get("default"))
        values |= value if isinstance(value, dict) else {} if value is None else {parameter["name"]: value}
    return values


def list_example_bodies(operation):
    media, content = next(iter(operation.get("requestBody", {}).get("content", {None: None}).items()))
    if not content:
        return [{}]
    if media == "multipart/form-data":  # Swagger UI shows a file picker
        return [{"files": {"file": ("2026-04-11-team-model.csv", b"")}}]
    examples = (
        [entry["value"] for entry in content["examples"].values()] if "examples" in content else [content["example"]]
    )
    return [{"json" if media == "application/json" else "content": example} for example in examples]


def test_every_example_works(demo):
    routes = list_operations(demo)
    examples = {(method, path): get_prefilled_parameters(operation, "path") for method, path, operation in routes}
    token = demo.request_json("POST", "/v1/hubs/demo/tokens", json={})

    (manifest,) = list_example_bodies(next(item for _, path, item in routes if path.endswith("/pushes")))
    push_id = demo.request_json("POST", "/v1/hubs/demo/pushes", **manifest)["missing"]["push_id"]

    def get_example_job_id(path):
        """Return the job ID of the example analysis of the equivalent analysis route."""
        analysis_example = examples.get(("GET", path.replace("/v1/jobs/{id}", "/v1/hubs/{hub}/analyses/{name}")))
        return demo.request_json("GET", f"/v1/hubs/demo/analyses/{analysis_example['name']}")["job_id"]

    # Destructive operations run last, ending with the deletion of the hub.
    routes.sort(
        key=lambda item: (["GET", "POST", "PUT", "DELETE"].index(item[0]), "{id}" not in item[1], -len(item[1]))
    )
    routes.sort(key=lambda item: (item[0] == "DELETE", item[0] == "PUT" and "/analyses/" not in item[1]))
    for method, path, operation in routes:
        if path.endswith("/cancel"):
            continue  # needs a job that is still running
        url = path.format(
            **examples[method, path],
            token_id=token["id"],
            push_id=push_id,
            id="{id}" in path and get_example_job_id(path),
        )
        for body in list_example_bodies(operation):
            response = demo.request(method, url, params=get_prefilled_parameters(operation, "query"), **body)
            assert response.is_success, f"{method} {url}: {response.text[:300]}"
            if response.status_code == 202:
                assert demo.get_job(response.json(), wait=120)["status"] == "succeeded", body
            if method == "GET" and "filters" in str(operation):
                assert response.json() == demo.request_json("GET", url), url
