"""A hub's `evaluation` setting."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.execute("ALTER TABLE hub_configs ADD evaluation json NOT NULL DEFAULT '{}'")
