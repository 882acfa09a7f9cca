"""Dashboard views of additions and pairs, and the season and scale of history."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    run_script(files("hubscore.migrations") / "versions" / "0014_evaluation_views.sql")
