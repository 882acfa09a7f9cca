"""Migration of a database to this release's schema."""

from importlib.resources import files

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from hubscore.app.store.db import Database
from hubscore.schemas.errors import ConflictError, InvalidInputError, ServiceUnavailableError

_ADVISORY_LOCK_ID = 0x68756273636F7265  # "hubscore"


def migrate_database(db: Database) -> None:
    """Apply pending migrations, each atomically. An advisory lock serializes hosts that start concurrently."""
    config = Config()
    config.set_main_option("script_location", str(files("hubscore.migrations")).replace("%", "%%"))
    try:
        with db.engine.connect() as connection:
            connection.detach()  # so that exiting the block closes the connection and releases the lock
            connection.execute(sa.select(sa.func.pg_advisory_lock(_ADVISORY_LOCK_ID)))
            _check_encoding(connection)
            connection.commit()
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except sa.exc.DBAPIError as error:
        raise ServiceUnavailableError(f"cannot migrate the database: {error.orig}") from None
    except CommandError as error:
        raise ConflictError(f"the database was migrated by a later release than this one: {error}") from None


def _check_encoding(connection: sa.Connection) -> None:
    """Reject a new database whose encoding cannot represent all of Unicode. SQL_ASCII stores UTF-8 unchanged."""
    encoding = connection.scalar(sa.select(sa.func.current_setting("server_encoding")))
    if encoding not in ("UTF8", "SQL_ASCII") and not sa.inspect(connection).has_table("alembic_version"):
        raise InvalidInputError(
            f"the database's encoding is {encoding}, which cannot represent all of Unicode: "
            "create one with CREATE DATABASE hubscore ENCODING 'UTF8' LOCALE 'C' TEMPLATE template0"
        )


def is_application_object(name: str | None, object_type: str, _parents: object) -> bool:
    """Exclude procrastinate's tables when Alembic compares a database with the declared schema."""
    return not (object_type == "table" and (name or "").startswith("procrastinate_"))
