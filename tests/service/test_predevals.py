"""The predevals bundle through the API and the CLI."""

import json

import polars as pl
import pytest

from tests.support.datasets import ORACLE, ROWS
from tests.support.harness import ServiceTestClient
from tests.support.predevals_cases import (
    MODELS,
    ROUNDS,
    TARGET,
    infer_tasks_json,
    make_config_yaml,
    read_scores,
    write_checkout,
)

EVAL_SET = "2024/25 season, all"
CONFIG = make_config_yaml({"transform": False}, [{"eval_set_name": EVAL_SET}], transform_defaults={"fun": "sqrt"})
SCORES_PATH = f"scores/{TARGET}/{EVAL_SET}/scores.csv"


@pytest.fixture
def url(api):
    return f"{api.create_hub(ROWS, ORACLE, tasks=infer_tasks_json(ROWS))}/predevals"


def test_service_and_cli_produce_the_same_files(api, url, tmp_path):
    response = api.put(url, content=CONFIG, params={"wait": 60})
    info = response.json()
    assert (response.status_code, info["status"], info["stale"], len(info["files"])) == (201, "succeeded", False, 4)
    repeated = api.put(url, content=json.dumps(info["config"]))
    assert (repeated.status_code, repeated.json()) == (200, info)
    (config := tmp_path / "config.yml").write_bytes(CONFIG)
    out = tmp_path / "out"
    (stale_file := out / "scores/gone/All/scores.csv").parent.mkdir(parents=True)
    stale_file.touch()
    (out / "README.md").touch()
    process = api.run_cli("predevals", write_checkout(tmp_path / "hub"), "--config", config, "--out", out)
    assert process.returncode == 0, process.stderr
    written = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert written == {"README.md": b""} | {
        path: api.fetch_url(info["links"]["root"] + path).content for path in info["files"]
    }
    config.write_bytes(make_config_yaml({"metrics": "crps"}))
    process = api.run_cli("predevals", tmp_path / "hub", "--config", config, "--out", out)
    assert process.returncode == 1 and process.stderr.startswith("error: targets.0.metrics: crps")


def test_bundle_updates_with_the_hub_and_is_still_served_after_a_failed_run(api, url, shared):
    hub = url.removesuffix("/predevals")
    api.request_json("PUT", url, content=CONFIG, params={"wait": 60})
    first = api.fetch_url(f"{url}/{SCORES_PATH}")
    assert api.get(first.url, headers={"If-None-Match": first.headers["etag"]}).status_code == 304
    revision = api.request_json("DELETE", f"{hub}/model-output", params={"model_id": MODELS[1]})["revision"]
    assert api.request_json("GET", url, params={"wait": 60})["revision"] == revision
    second = api.get(first.url, headers={"If-None-Match": first.headers["etag"]})
    assert read_scores(second.content)["model_id"].to_list() == [MODELS[0], *MODELS[2:]]
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": MODELS[0]})
    info = api.request_json("GET", url, params={"wait": 60})
    assert (info["status"], info["stale"]) == ("failed", True) and "targets.0.baseline" in info["error"]
    third = api.fetch_url(first.url)
    assert third.content == second.content and third.headers["x-hubscore-stale"] == "true"
    # Predevals runs are not listed as jobs or analyses.
    assert api.request_json("GET", f"{hub}/jobs")["total"] == 0 and api.request_json("GET", f"{hub}/analyses") == {
        "analyses": []
    }
    assert not shared.count_rows("dashboard.analyses", "hub = %s", hub.split("/")[-1])
    api.request_json("DELETE", url)
    for method, path in (("GET", url), ("DELETE", url), ("GET", first.url)):
        api.assert_error_response(404, method, path)


def test_anonymous_access_requires_a_public_hub(api, url):
    api.request_json("PUT", url, content=CONFIG, params={"wait": 60})
    anonymous, options = api.with_token(None), f"{url}//predevals-options.json"
    anonymous.assert_error_response(401, "GET", options)
    api.request_json("PUT", url.removesuffix("/predevals"), json={"public": True})
    anonymous.assert_error_response(401, "PUT", url, content=CONFIG)
    responses = [
        anonymous.get(path) for path in (options, f"{url}/{SCORES_PATH}", f"{url}/scores/none.csv", f"{url}/a%00b")
    ]
    assert [response.status_code for response in responses] == [200, 200, 404, 404]
    assert all(response.headers["access-control-allow-origin"] == "*" for response in responses)
    assert responses[0].json()["eval_sets"] == [{"eval_set_name": EVAL_SET}]
    anonymous.assert_error_response(422, "GET", options, params={"colour": "red"})


def test_rejected_config_changes_nothing(api, url):
    before = api.request_json("PUT", url, content=CONFIG, params={"wait": 60})
    assert "eval_sets.0.eval_set_name" in api.assert_error_response(
        422, "PUT", url, content=make_config_yaml(sets=[{"eval_set_name": ".."}])
    )
    api.assert_error_response(413, "PUT", url, content=CONFIG + b"#" * 2**20)
    assert api.request_json("GET", url) == before
    assert "tasks.json" in api.assert_error_response(422, "PUT", f"{api.create_hub()}/predevals", content=CONFIG)


def test_bundle_requires_a_worker_and_updates_for_an_initially_empty_hub(stack):
    api = ServiceTestClient(stack.start_server(analysis_delay_seconds=0).url)
    hub = api.create_hub(oracle=ORACLE, tasks=infer_tasks_json(ROWS))
    url = f"{hub}/predevals"
    assert api.request_json("PUT", url, content=CONFIG, params={"wait": 0.2})["status"] == "queued"
    api.assert_error_response(409, "GET", f"{url}/{SCORES_PATH}")
    stack.start_process("worker")
    assert api.request_json("GET", url, params={"wait": 60})["files"] == ["predevals-options.json"]
    api.upload_rows(hub, ROWS.filter(pl.col("reference_date") == ROUNDS[0]))
    assert SCORES_PATH in api.request_json("GET", url, params={"wait": 60})["files"] and stack.count_rows("jobs") == 1
