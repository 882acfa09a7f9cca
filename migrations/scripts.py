"""Runs a file of SQL inside a migration."""

from importlib.resources import files
from importlib.resources.abc import Traversable

from alembic import op


def run_script(script: Traversable) -> None:
    # Each migration is one transaction, in which CONCURRENTLY is an error. The queue's tables are small enough to lock.
    sql = script.read_text("utf-8").replace("INDEX CONCURRENTLY", "INDEX")
    # With no parameters, the driver accepts multiple statements and does not interpret percent signs.
    op.get_bind().exec_driver_sql(sql, execution_options={"no_parameters": True})


def run_queue_scripts(first: str, last: str) -> None:
    """Run the migrations that procrastinate ships for these versions, which its later releases do not change."""
    for script in sorted(files("procrastinate.sql.migrations").iterdir(), key=lambda script: script.name):
        if script.name.endswith(".sql") and first <= script.name[: len(first)] <= last:
            run_script(script)
