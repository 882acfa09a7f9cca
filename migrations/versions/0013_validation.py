"""A hub's `validation` setting."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("ALTER TABLE hub_configs ADD validation json NOT NULL DEFAULT '{}'")
