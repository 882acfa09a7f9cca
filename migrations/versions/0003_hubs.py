"""Hubs, jobs, results and the views for dashboards."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("0003_tables.sql", "0003_views.sql"):
        run_script(files("hubscore.migrations") / "versions" / name)
