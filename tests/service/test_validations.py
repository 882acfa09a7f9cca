"""POST /v1/hubs/{hub}/validations and `hubscore validate`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.checkouts import WEEKS, PushedCheckout, build_forecasts, build_hub_files, build_task_grid
from tests.support.documents import read_code_block
from tests.support.git_repositories import commit_files

CHECKS = "default: {validate_model_data: {counts: {fn: opt_check_tbl_counts_lt_popn}}}"


def test_route_and_command_give_the_same_verdicts(api, tmp_path):
    checkout = PushedCheckout(api, tmp_path)
    config = {
        "hub-config/admin.json": {"file_format": ["csv"]},
        "hub-config/model-metadata-schema.json": {"required": ["license"]},
        "hub-config/validations.yml": CHECKS,
        "auxiliary-data/locations.csv": "location,population\nnorth,1000\n",
    }
    checkout.push(build_hub_files({"ant-a": 100}, metadata={"ant-a": {"license": "MIT"}}) | config, "--no-analyses")
    revision = checkout.get_info()["revision"]
    small, large = (build_forecasts(build_task_grid(1), median).write_csv() for median in (10, 900))
    contents = {
        f"model-output/ant-a/{WEEKS[0]}-ant-a.csv": small,
        f"model-output/bee-b/{WEEKS[0]}-bee-b.csv": large,
        f"model-output/cat-c/{WEEKS[0]}-cat-c.parquet": small,
        f"model-output/ant-a/{WEEKS[0]}-dog-d.csv": small,
        "model-metadata/bee-b.yml": "model_id: bee-b\n",
    }
    reader = api.with_token(api.create_token(checkout.hub, "read"))
    files = [("file", (name, content.encode())) for name, content in contents.items()]
    verdicts = reader.request_json("POST", f"{checkout.hub}/validations", files=files, params={"window": False})
    checks = [[failure["check"] for failure in verdict["failures"]] for verdict in verdicts]
    assert checks == [
        [],
        ["counts"],
        ["file_format"],
        ["file_location", "metadata_exists"],
        ["metadata_matches_schema"],
    ]
    assert checkout.get_info()["revision"] == revision

    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    process = api.run_cli("validate", *contents, "--dir", tmp_path, "--no-window", "--format", "json")
    assert (process.returncode, json.loads(process.stdout)) == (1, verdicts)


def test_body_without_file_names_is_refused(api, hub):
    assert "multipart" in api.request("POST", f"{hub}/validations", content=b"a,b\n").json()["detail"]
    (verdict,) = api.request_json("POST", f"{hub}/validations", files={"file": ("r1-ant-a.csv", b"a,b\n")})
    assert verdict["failures"][0]["check"] == "valid_config"


def test_pull_request_step_judges_changed_files_by_the_base_rules(tmp_path):
    files = build_hub_files({"ant-a": 100}, metadata={"ant-a": {}})
    commit_files(tmp_path, files | {"hub-config/admin.json": {"file_format": ["csv"]}})
    name = f"model-output/ant-a/{WEEKS[0]}-ant-a"
    changes = {f"{name}.csv": None, f"{name}.parquet": files[f"{name}.csv"], "model-output/README.md": "Forecasts"}
    commit_files(tmp_path, changes | {"hub-config/admin.json": {"file_format": ["parquet"]}})
    workflow = yaml.safe_load(read_code_block("docs/automation.md", "Checking pull requests", "yaml"))
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "GITHUB_ACTIONS": "true"}
    command = ["bash", "-eo", "pipefail", "-c", workflow["jobs"]["validate"]["steps"][-1]["run"]]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode and process.stdout.count("INVALID") == 1
    assert f"::error file={name}.parquet,title=file_format::" in process.stdout
