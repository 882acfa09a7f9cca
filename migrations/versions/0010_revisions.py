"""Revision UUIDs, erasure of revisions, and a separate grant for private hubs in the dashboard views."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    run_script(files("hubscore.migrations") / "versions" / "0010_revisions.sql")
