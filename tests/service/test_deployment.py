"""Installation, migrations and invalid settings."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.resources import files

import polars as pl
import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from psycopg.conninfo import conninfo_to_dict

from hubscore.app.store.db import Database
from hubscore.app.store.migrate import is_application_object, migrate_database
from hubscore.app.store.schema import metadata
from tests.support.datasets import LOMO, ORACLE, QUANTILES, ROOT, require_program
from tests.support.harness import HUBSCORE_EXECUTABLE, ServiceStack, ServiceTestClient, build_environment


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_declared_schema():
    """Write json defaults as Postgres prints them. Otherwise Alembic compares them with =, which json lacks."""
    copy = sa.MetaData()
    for table in metadata.tables.values():
        for column in table.to_metadata(copy).columns:
            if isinstance(column.type, sa.JSON) and isinstance(
                default := getattr(column.server_default, "arg", 0), str
            ):
                column.server_default = sa.DefaultClause(sa.text(f"'{default}'::json"))
    return copy


def test_migrations_match_the_declared_schema(stack):
    db = Database(stack.database_url)
    migrate_database(db)
    with db.connect() as connection:
        options = {"include_name": is_application_object, "compare_server_default": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), copy_declared_schema()) == []
    db.engine.dispose()


def test_migrations_match_the_procrastinate_schema(cluster, stack, tmp_path):
    assert stack.start_process("migrate").popen.wait(60) == 0
    queries = (
        "SELECT table_name, column_name, udt_name FROM information_schema.columns WHERE table_name ~ '^procrastinate'",
        "SELECT oid::regprocedure::text FROM pg_proc WHERE proname ~ '^procrastinate'",
    )
    with ServiceStack(cluster, tmp_path) as reference:
        reference.execute_sql((files("procrastinate.sql") / "schema.sql").read_text())
        assert [sorted(stack.execute_sql(query)) for query in queries] == [
            sorted(reference.execute_sql(query)) for query in queries
        ]


def recreate_database(cluster, stack, encoding):
    name = conninfo_to_dict(stack.database_url)["dbname"]
    with psycopg.connect(cluster.url, autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name}")
        connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")


def test_sql_ascii_database_stores_unicode_names(cluster, stack):
    recreate_database(cluster, stack, "SQL_ASCII")
    assert stack.start_process("migrate").popen.wait(60) == 0
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    unicode_columns = pl.col("location", "target") + " 東京é"
    hub = api.create_hub(
        QUANTILES.with_columns(unicode_columns, pl.col("model_id") + "ü"), ORACLE.with_columns(unicode_columns)
    )
    request = {**LOMO, "filter": {"location": ["02 東京é"]}}
    api.request_json("PUT", f"{hub}/analyses/a", json=request, params={"wait": 60})
    rows = api.get_frame(f"{hub}/analyses/a/importance")
    assert set(rows["location"]) == {"02 東京é"} and rows["model_id"].str.ends_with("ü").all()
    with psycopg.connect(stack.database_url, client_encoding="UTF8") as connection:
        view_rows = connection.execute("SELECT model_id, location FROM dashboard.importance").fetchall()
    assert sorted(view_rows) == sorted(rows.select("model_id", "location").rows())


def test_latin1_database_is_rejected(cluster, stack):
    recreate_database(cluster, stack, "LATIN1")
    process = stack.start_process("migrate")
    assert process.popen.wait(60) == 1 and "ENCODING 'UTF8'" in process.output and "Traceback" not in process.output


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("worker", {}, "set HUBSCORE_DATABASE_URL"),
        ("migrate", {"database_url": "secret words"}, "not a PostgreSQL URL"),
        ("migrate", {"database_url": "postgresql://me:secret@/db?host=/nonexistent"}, "cannot migrate"),
        ("serve --port 0", {"database_url": "postgresql:///db"}, "set HUBSCORE_ADMIN_TOKEN"),
        ("serve", {"max_body_bytes": "big"}, "HUBSCORE_MAX_BODY_BYTES"),
    ],
)
@pytest.mark.slow
def test_invalid_settings_are_reported_without_traceback_or_secrets(command, settings, message):
    result = subprocess.run(
        [HUBSCORE_EXECUTABLE, *command.split()], env=build_environment(**settings), capture_output=True, text=True
    )
    assert result.returncode == 1 and message in result.stderr
    assert "Traceback" not in result.stderr and "secret " not in result.stderr.replace("same secret on", "")


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_demo_runs_when_installed_outside_the_checkout(tmp_path, source):
    git, copy, target = require_program("git"), tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build"))
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run_command(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "All"]):
            run_command(git, *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    # Reuse the installed dependencies. A path in a .pth file does not activate the editable install.
    venv.create(target)
    (next(target.glob("lib/python*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = target / "bin/python"
    run_command(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=tmp_path)
    shutil.rmtree(copy)
    assert str(target) in run_command(python, "-c", "import hubscore.app as app; print(app.__file__)", cwd=tmp_path)
    env = build_environment(data_dir=tmp_path / "data")
    if (conda := ROOT / ".venv/postgres/bin").exists():
        env["PATH"] = f"{conda}{os.pathsep}{env['PATH']}"
    assert run_command(target / "bin/hubscore", "demo", "--exit", env=env, cwd=tmp_path).count("/report") == 4
