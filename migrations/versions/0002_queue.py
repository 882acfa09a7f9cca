"""The rest of the job queue's schema, frozen as procrastinate 3.10 has it."""

from hubscore.migrations.scripts import run_queue_scripts

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_queue_scripts("02.06.01", "03.04.00")
