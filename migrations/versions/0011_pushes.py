"""The staged files of unfinished pushes, and the checkout that each hub was last pushed from."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    run_script(files("hubscore.migrations") / "versions" / "0011_pushes.sql")
