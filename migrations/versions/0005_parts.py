"""Jobs as parts, and result tables as the parts' segments."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    run_script(files("hubscore.migrations") / "versions" / "0005_parts.sql")
