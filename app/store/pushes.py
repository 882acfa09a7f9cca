"""Unfinished pushes with their staged files, and the checkout that each hub was last pushed from.

A file is validated when it is uploaded, and staged until a manifest that lists it is applied. No route reads it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta

import sqlalchemy as sa
from pydantic import Field
from sqlalchemy.dialects.postgresql import ARRAY, insert

from hubscore.app.store.db import get_driver_connection
from hubscore.app.store.schema import checkouts, pushes, staged_files
from hubscore.app.store.submissions import SubmissionHeader
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.submission_files import FileOutcome
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.pushes import Commit

_P, _F, _C = pushes.c, staged_files.c, checkouts.c
_RETENTION = timedelta(days=1)  # since a push was last used

type FileKey = tuple[str, str]  # path and sha256


class StagedFile(FileOutcome):
    """A staged file's outcome, with what a push needs to know of its data without decoding it."""

    submission: SubmissionHeader | None = None
    location_names: dict[str, str] = Field({})
    observed_values: dict[str, set[str]] = Field({})  # of the task columns of observations
    history_row_count: int = 0  # the leading rows of observations that are versions from git history
    history_commit: str | None = None


def get_last_checkout(connection: sa.Connection, hub_id: int) -> tuple[str | None, Commit | None]:
    """Return the last repository and commit that a push of the hub named."""
    row = connection.execute(sa.select(_C.repository, _C.commit).where(_C.hub_id == hub_id)).first()
    return (row.repository, row.commit and Commit.model_validate(row.commit)) if row else (None, None)


def save_last_checkout(connection: sa.Connection, hub_id: int, repository: str | None, commit: Commit | None) -> None:
    values = {"repository": repository, "commit": commit and commit.model_dump(mode="json")}
    statement = insert(checkouts).values(hub_id=hub_id, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["hub_id"], set_=values))


def open_push(connection: sa.Connection, hub_id: int, push_id: str, config: HubConfig) -> None:
    """Record the config under which a push's files are read, or renew the push."""
    values = {"config": asdict(config), "used_at": sa.func.now()}
    statement = insert(pushes).values(hub_id=hub_id, id=push_id, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["hub_id", "id"], set_=values))


def renew_push(connection: sa.Connection, hub_id: int, push_id: str) -> HubConfig:
    """Postpone a push's expiry, and return its config."""
    update = pushes.update().where(_P.hub_id == hub_id, _P.id == push_id).values(used_at=sa.func.now())
    if not (config := connection.scalar(update.returning(_P.config))):
        raise NotFoundError("the hub has no such push: POST its manifest again")
    return HubConfig(**config)


def stage_files(
    connection: sa.Connection, hub_id: int, push_id: str, files: Mapping[FileKey, tuple[StagedFile, bytes | None]]
) -> None:
    """Store each file's record and encoded data. Call it in a transaction."""
    renew_push(connection, hub_id, push_id)  # locks the push, so that concurrent uploads of one file take turns
    connection.execute(staged_files.delete().where(_match_files(hub_id, push_id, files)))
    cursor = get_driver_connection(connection).cursor()
    with cursor.copy("COPY staged_files (hub_id, push_id, path, sha256, record, data) FROM STDIN BINARY") as copy:
        copy.set_types(["int4", "text", "text", "text", "text", "bytea"])
        for key, (record, data) in files.items():
            copy.write_row((hub_id, push_id, *key, record.model_dump_json(exclude_defaults=True), data))


def list_files(
    connection: sa.Connection, hub_id: int, push_id: str, paths: Sequence[str] | None = None
) -> dict[FileKey, StagedFile]:
    query = sa.select(_F.path, _F.sha256, _F.record).where(_F.hub_id == hub_id, _F.push_id == push_id, ~_F.is_applied)
    rows = connection.execute(query if paths is None else query.where(_F.path.in_(paths)))
    return {(path, sha256): StagedFile.model_validate_json(record) for path, sha256, record in rows}


def load_data(connection: sa.Connection, hub_id: int, push_id: str, keys: Sequence[FileKey]) -> list[bytes]:
    """Load the encoded data of the files `keys`, in that order."""
    query = """SELECT data FROM unnest(%s::text[], %s::text[]) WITH ORDINALITY k (path, sha256, n)
               JOIN staged_files USING (path, sha256) WHERE hub_id = %s AND push_id = %s ORDER BY n"""
    parameters = [[path for path, _ in keys], [sha256 for _, sha256 in keys], hub_id, push_id]
    return [data for (data,) in get_driver_connection(connection).execute(query, parameters, binary=True)]


def _match_files(hub_id: int, push_id: str, keys: Iterable[FileKey]) -> sa.ColumnElement[bool]:
    names = sa.cast([sha256 + path for path, sha256 in keys], ARRAY(sa.Text))
    return (_F.hub_id == hub_id) & (_F.push_id == push_id) & (_F.sha256 + _F.path).in_(sa.select(sa.func.unnest(names)))


def mark_applied(connection: sa.Connection, hub_id: int, push_id: str, keys: Iterable[FileKey]) -> None:
    """Leave the files for a worker to delete: for a large hub that takes a second, under the hub's lock."""
    connection.execute(
        staged_files.update().where(_match_files(hub_id, push_id, keys), ~_F.is_applied).values(is_applied=True)
    )


def delete_unused_files(connection: sa.Connection) -> None:
    """Delete abandoned pushes and applied files. A push that is in use is skipped, since it locks its files too."""
    idle = sa.select(_P.hub_id, _P.id).with_for_update(skip_locked=True)
    expired = idle.where(_P.used_at < sa.func.now() - _RETENTION)
    connection.execute(pushes.delete().where(sa.tuple_(_P.hub_id, _P.id).in_(expired.correlate(None))))
    applied = idle.where(sa.exists().where(_F.hub_id == _P.hub_id, _F.push_id == _P.id, _F.is_applied))
    for hub_id, push_id in connection.execute(applied).all():
        connection.execute(staged_files.delete().where(_F.hub_id == hub_id, _F.push_id == push_id, _F.is_applied))
