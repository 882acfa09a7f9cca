"""The job queue: procrastinate's own migrations, up to one whose new enum values must commit before use."""

from hubscore.migrations.scripts import run_queue_scripts

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_queue_scripts("00.00.00", "02.06.00")
