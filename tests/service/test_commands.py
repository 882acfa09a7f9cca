"""`hubscore run`, and which modules and platforms each command needs."""

import json
import subprocess
import sys
import uuid

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support.checkouts import WEEKS, build_hub_files, write_files
from tests.support.datasets import LOMO, require_real_hub
from tests.support.harness import HUBSCORE_EXECUTABLE, build_environment

POSIX_MODULES = ["fcntl", "grp", "pwd", "resource", "termios", "uvloop"]
SERVER_MODULES = ["alembic", "fastapi", "procrastinate", "psycopg", "sqlalchemy", "starlette", "uvicorn"]
TABLE_MODULES = ["numpy", "polars", "pyarrow", "scipy"]
PREDEVALS_CONFIG = {
    "schema_version": "https://raw.githubusercontent.com/hubverse-org/hubPredEvalsData/main/inst/schema/v1.1.0/"
    "config_schema.json",
    "rounds_idx": 0,
    "targets": [{"target_id": "flu", "metrics": ["wis"]}],
    "eval_sets": [{"eval_set_name": "All"}],
}
# Runs the CLI without the modules in argv[1] and without the attributes that Windows or macOS lacks.
RESTRICTED_CLI = """
import asyncio, os, signal, sys  # the standard library's asyncio has a separate Windows implementation
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
for name in "fork register_at_fork geteuid getuid killpg setsid sched_getaffinity sysconf nice O_NOFOLLOW".split():
    delattr(os, name)
for name in "SIGHUP SIGKILL SIGALRM SIGUSR1 SIGCHLD SIGPIPE alarm setitimer".split():
    delattr(signal, name)
os.process_cpu_count = os.cpu_count  # as defined on platforms without sched_getaffinity
from hubscore.app.cli.main import main
sys.platform = os.environ.get("TEST_PLATFORM", sys.platform)
main()
"""


def run_restricted_cli(blocked_modules, *arguments, env=None, **options):
    """Run a command without POSIX features and `blocked_modules`. An implicit text encoding in hubscore is an error."""
    flags = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    command = [sys.executable, *flags, "-c", RESTRICTED_CLI, " ".join(POSIX_MODULES + blocked_modules), *arguments]
    process = subprocess.run(command, env=env or build_environment(), capture_output=True, text=True, **options)
    warnings = [line for line in process.stderr.splitlines() if "EncodingWarning" in line]
    assert [line for line in warnings if "site-packages" not in line] == []
    return process


@pytest.mark.parametrize(
    ("job", "code", "expected_text"),
    [
        (LOMO, 0, "relative_importance"),
        ({"kind": "subset", "output_type": "quantile"}, 0, "relative_skill"),
        ({"kind": "scores", "output_type": "mean"}, 0, "se_point_relative_skill"),
        ({"kind": "scores", "output_type": "quantile", "metrics": ["bias"]}, 0, "cedar-gbm"),
        ({"kind": "scores"}, 1, "output_type is needed"),
        ({**LOMO, "filter": {"location": ["99"]}}, 1, "failed: nothing to score"),
    ],
)
def test_run_reports_result_or_error(api, toy, tmp_path, job, code, expected_text):
    (tmp_path / "job.json").write_text(json.dumps(job))
    process = api.run_cli("run", tmp_path / "job.json", "--hub", toy.split("/")[-1])
    assert process.returncode == code and expected_text in (process.stderr if code else process.stdout)


def test_local_run_matches_service_run(api, tmp_path):
    checkout, name = require_real_hub("covid"), f"covid-{uuid.uuid4().hex[:8]}"
    (tmp_path / "job.json").write_text('{"kind": "importance"}')
    command = [HUBSCORE_EXECUTABLE, "run", tmp_path / "job.json", "--dir", checkout, "--out", tmp_path / "local"]
    local = subprocess.run(command, env=build_environment(), capture_output=True, text=True, check=True)
    api.run_cli("push", checkout, "--hub", name, check=True)
    served = api.run_cli("run", tmp_path / "job.json", "--hub", name, "--out", tmp_path / "served", check=True)
    assert local.stdout.split("Wrote")[0] == served.stdout.split("Report:")[0] and "UMass-gbqr" in local.stdout
    for table in ("importance.csv", "exclusions.csv"):
        assert_frame_equal(
            *(pl.read_csv(tmp_path / directory / table, infer_schema_length=None) for directory in ("local", "served"))
        )
    assert json.loads((tmp_path / "local/job.json").read_text())["request"]["agg_fun"] == "median"


@pytest.mark.parametrize(("arguments", "expected_text"), [([], "either --hub"), (["--dir", "."], "is not a hub")])
def test_run_reports_invalid_arguments(api, tmp_path, arguments, expected_text):
    process = api.run_cli("run", "-", *arguments, input='{"kind": "scores"}', cwd=tmp_path)
    assert process.returncode == 1 and expected_text in process.stderr


def test_ensemble_submission_is_written_and_pushed_as_non_member(api, tmp_path):
    checkout = write_files(tmp_path / "hub", build_hub_files({"ant-a": 60, "bee-b": 98}))
    name = f"hub-{uuid.uuid4().hex[:8]}"
    api.run_cli("push", checkout, "--hub", name, check=True)
    for directory, arguments in (("local", ("--dir", checkout)), ("served", ("--hub", name))):
        api.run_cli("run", "-", *arguments, "--out", tmp_path / directory, input='{"kind": "ensemble"}', check=True)
    file = f"{WEEKS[1]}-hubscore-trained.csv"
    assert (tmp_path / "local" / file).read_text() == (tmp_path / "served" / file).read_text()
    write_files(checkout, {f"model-output/hubscore-trained/{file}": (tmp_path / "local" / file).read_text()})
    assert "warning" not in api.run_cli("push", checkout, "--hub", name, check=True).stderr
    info = api.request_json("GET", f"/v1/hubs/{name}")
    assert "hubscore-trained" in info["models"] and info["members"] == ["ant-a", "bee-b"]


def test_help_needs_no_posix_server_or_table_modules():
    process = run_restricted_cli(SERVER_MODULES + TABLE_MODULES, "--help")
    assert process.returncode == 0 and "predevals" in process.stdout, process.stderr


def test_service_clients_need_no_posix_or_server_modules(api, tmp_path):
    write_files(tmp_path / "hub", build_hub_files({"ant-a": 60, "bee-b": 98}) | {"job.json": LOMO})
    name, env = f"hub-{uuid.uuid4().hex[:8]}", build_environment(url=api.url, token=api.token)
    for blocked_modules, arguments, expected_text in (
        ([], ["push", "hub"], "4 of 4 files sent"),  # parses small files to detect empty ones
        (TABLE_MODULES, ["push", "hub"], "0 of 4 files sent"),
        (TABLE_MODULES, ["run", "hub/job.json", "--out", "out/lomo"], "Wrote to out/lomo"),
    ):
        process = run_restricted_cli(SERVER_MODULES + blocked_modules, *arguments, "--hub", name, env=env, cwd=tmp_path)
        assert process.returncode == 0 and expected_text in process.stdout, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["run", "hub/job.json", "--dir", "hub"], ["predevals", "hub", "--config", "hub/predevals.yml"]]
)
def test_local_commands_need_no_posix_or_server_modules(tmp_path, arguments):
    files = {"job.json": {"kind": "ensemble"}, "predevals.yml": PREDEVALS_CONFIG}
    write_files(tmp_path / "hub", build_hub_files({"ant-a": 60, "bee-b": 98}) | files)
    process = run_restricted_cli(SERVER_MODULES, *arguments, "--out", "out/local", cwd=tmp_path)
    assert process.returncode == 0 and "to out/local" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("command", "platform"), [("serve", "win32"), ("worker", "darwin"), ("migrate", "win32"), ("demo", "darwin")]
)
@pytest.mark.slow
def test_server_commands_exit_with_one_line_on_other_platforms(command, platform):
    process = run_restricted_cli(SERVER_MODULES, command, env=build_environment() | {"TEST_PLATFORM": platform})
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1, process.stderr
    assert process.stderr.startswith(f"error: hubscore {command} needs Linux")
