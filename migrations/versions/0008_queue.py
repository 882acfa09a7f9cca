"""The job queue's schema as of procrastinate 3.12."""

from hubscore.migrations.scripts import run_queue_scripts

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    run_queue_scripts("03.04.01", "03.12.00")
