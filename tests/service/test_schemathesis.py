"""Valid and invalid requests generated from the OpenAPI document never cause a 500."""

import os
import subprocess
import sys
from pathlib import Path

from hubscore.engine.jobs.registry import KINDS
from tests.support.datasets import LOMO, ORACLE, ROWS
from tests.support.harness import ServiceTestClient

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_server_error(stack):
    # A low max_wait_seconds keeps the generated long polls short.
    api = ServiceTestClient(stack.start_server(worker_count=1, max_wait_seconds=5).url)
    hub = api.create_hub(ROWS, ORACLE)
    api.request_json("PUT", f"{hub}/analyses/a", json=LOMO, params={"wait": 5})
    jobs = {kind: api.submit_job(hub, {**LOMO, "kind": kind}) for kind in KINDS}
    ids = {kind: api.get_job(job, wait=5)["id"] for kind, job in jobs.items()}
    (stack.directory / "schemathesis.toml").write_text(f"""
        [parameters]
        "path.hub" = "{hub.split("/")[-1]}"
        "path.name" = "a"
        "path.id" = "{ids["importance"]}"
        [[operations]]
        include-path-regex = "/scores"
        parameters = {{ "path.id" = "{ids["scores"]}" }}
        [[operations]]
        include-path-regex = "/(draws|ensemble|evaluation|members)"
        parameters = {{ "path.id" = "{ids["subset"]}" }}
        [[operations]]
        include-path-regex = "/(backtest|outliers|submission|weights)$"
        parameters = {{ "path.id" = "{ids["ensemble"]}" }}
    """)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json", "--checks", CHECKS]
    command += ["--header", f"Authorization: Bearer {api.token}", "--seed", os.environ.get("FUZZ_SEED", "1")]
    command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "10"), "--phases", "examples,coverage,fuzzing"]
    # DELETE runs last, so that the other routes are tested on a hub with data.
    for methods in ("--exclude-method", "--include-method"):
        result = subprocess.run([*command, methods, "DELETE"], cwd=stack.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert '"status": 500' not in stack.processes[0].output and "job crashed" not in stack.processes[0].output
