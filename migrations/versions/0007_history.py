"""Default analyses, their history, the times of revisions, predevals bundles, and views of more tables."""

from importlib.resources import files

from hubscore.migrations.scripts import run_script

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for name in ("0007_tables.sql", "0007_views.sql"):
        run_script(files("hubscore.migrations") / "versions" / name)
