"""The Compose file and its documented procedures. Commands run as plain processes, without containers."""

import json
import os
import shutil
import subprocess
import sysconfig

import pytest
from psycopg.conninfo import conninfo_to_dict

from hubscore.app.embedded_postgres import EmbeddedPostgres, find_postgres_binaries
from hubscore.app.settings import Settings
from tests.support.datasets import LOMO, ORACLE, ROOT, ROWS, require_program
from tests.support.documents import read_code_block
from tests.support.harness import (
    ADMIN_TOKEN,
    LoggedProcess,
    ServiceStack,
    ServiceTestClient,
    build_environment,
    wait_until,
)

# A stub for `docker compose`: the real Compose validates the options, and database commands run locally.
FAKE_DOCKER_SCRIPT = """#!/bin/sh
verb=$2
shift 2
DOCKER_HOST="unix://$PWD/no-engine" "$COMPOSE" "$verb" --help "$@" > /dev/null < /dev/null || exit 1
echo "$verb" >> steps
if [ "$verb $1 $2" = "exec -T db" ]; then shift 2; exec "$@"; fi
"""


def run_compose_config(**variables):
    command = [require_program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(
        command, env={"PATH": os.environ["PATH"], **variables}, cwd=ROOT, capture_output=True, text=True
    )


def test_compose_has_no_default_secrets():
    assert "POSTGRES_PASSWORD" in run_compose_config(HUBSCORE_ADMIN_TOKEN="x").stderr
    assert "HUBSCORE_ADMIN_TOKEN" in run_compose_config(POSTGRES_PASSWORD="x").stderr


def test_compose_commands_and_health_checks_run_as_plain_processes(stack):
    services = json.loads(run_compose_config(POSTGRES_PASSWORD="x", HUBSCORE_ADMIN_TOKEN=ADMIN_TOKEN).stdout)[
        "services"
    ]
    assert "ports" not in services["db"] and services["db"]["volumes"][0]["type"] == "volume"
    overrides = {"HUBSCORE_DATABASE_URL": stack.database_url, "HUBSCORE_ALIVE_FILE": str(stack.directory / "alive")}

    def build_service_environment(name):
        service_variables = {
            key: overrides.get(key, value) for key, value in services[name]["environment"].items() if value
        }
        return (
            build_environment()
            | service_variables
            | {"PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
        )

    def start_service(name):
        command = [
            {"8000": "0", "0.0.0.0": "127.0.0.1"}.get(argument, argument) for argument in services[name]["command"]
        ]
        stack.processes.append(LoggedProcess(command, stack.directory / f"{name}.log", build_service_environment(name)))
        return stack.processes[-1]

    def is_healthy(name):
        kind, *arguments = services[name]["healthcheck"]["test"]
        arguments = [argument.replace("http://127.0.0.1:8000", api.url).replace("$$", "$") for argument in arguments]
        return (
            subprocess.run(
                arguments, shell=kind == "CMD-SHELL", env=build_service_environment(name), capture_output=True
            ).returncode
            == 0
        )

    assert start_service("migrate").popen.wait(60) == 0
    api = ServiceTestClient(start_service("api").url)
    assert is_healthy("api") and not is_healthy("worker")
    start_service("worker")
    api.run_job(api.create_hub(ROWS, ORACLE), LOMO)
    wait_until(lambda: is_healthy("worker"))


def test_every_setting_in_dot_env_reaches_the_services(tmp_path):
    host_only = {"database_url", "data_dir", "alive_file", "url", "token"}
    variables = {f"HUBSCORE_{name.upper()}": f"my-{name}" for name in Settings.model_fields.keys() - host_only}
    lines = [f"{name}={value}" for name, value in variables.items()]
    (tmp_path / ".env").write_text("\n".join([*lines, "POSTGRES_PASSWORD=x", "HUBSCORE_WORKERS=5"]))
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    command = [require_program("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}))["services"]
    api, worker = (set(services[name]["environment"].items()) for name in ("api", "worker"))
    assert variables.items() - api == set()
    assert variables.items() - worker == {("HUBSCORE_ADMIN_TOKEN", "my-admin_token")}
    assert services["worker"]["deploy"]["replicas"] == 5


@pytest.mark.slow
def test_backup_restore_and_upgrade_steps(tmp_path):
    (tmp_path / "docker").write_text(FAKE_DOCKER_SCRIPT)
    (tmp_path / "docker").chmod(0o755)
    with EmbeddedPostgres(tmp_path / "postgres-data") as cluster, ServiceStack(cluster, tmp_path) as stack:
        env = {
            "PATH": f"{tmp_path}:{find_postgres_binaries()}:{os.environ['PATH']}",
            "COMPOSE": require_program("docker-compose"),
        }
        env["PGHOST"] = conninfo_to_dict(cluster.url)["host"]
        url = cluster.url.replace("///postgres", "///hubscore")

        def run_documented_steps(heading):
            subprocess.run(
                ["sh", "-c", read_code_block("docs/operations.md", heading, "sh")], env=env, cwd=tmp_path, check=True
            )

        stack.execute_sql("CREATE DATABASE hubscore")
        server = stack.start_server(database_url=url)
        hub = (api := ServiceTestClient(server.url)).create_hub(ROWS, ORACLE)
        run_documented_steps("Back up under Compose")
        dump = (tmp_path / "hubscore.dump").read_bytes()
        (tmp_path / "hubscore.dump").write_bytes(dump[: len(dump) // 2])
        with pytest.raises(subprocess.CalledProcessError):
            run_documented_steps("Restore under Compose")
        api.request_json("DELETE", hub)  # the hub still exists, so the failed restore lost no data
        server.kill()
        (tmp_path / "hubscore.dump").write_bytes(dump)
        run_documented_steps("Restore under Compose")
        assert len(ServiceTestClient(stack.start_server(database_url=url).url).get_frame(f"{hub}/model-output")) == len(
            ROWS
        )
        (tmp_path / "steps").unlink()
        run_documented_steps("Upgrade under Compose")
    assert (tmp_path / "steps").read_text().split() == ["build", "stop", "exec", "up"]
