"""Hubs, their versioned configuration, and their revision log."""

from collections import defaultdict
from dataclasses import dataclass, field, fields
from datetime import datetime
from itertools import pairwise
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from hubscore.app.store.schema import hub_configs, hubs, oracle_parts, revisions, submissions
from hubscore.app.store.submissions import SubmissionKey
from hubscore.engine.hub.config import HubConfig
from hubscore.schemas.errors import GoneError, InvalidInputError, NotFoundError


@dataclass(frozen=True)
class StoredHub:
    id: int
    name: str
    public: bool
    revision: int
    first_revision: int
    created_at: datetime
    pushed_digests: dict[str, str]  # by source, the last pushed file's; by `get_history_key`, the last commit read


def get_history_key(source: str) -> str:
    return f"{source} history"


_R = revisions.c
_SELECT_HUBS = sa.select(*(hubs.c[field.name] for field in fields(StoredHub)))
_SELECT_UUID = sa.select(_R.uuid).where(_R.hub_id == sa.bindparam("hub"), _R.revision == sa.bindparam("at"))
_CONFIG_COLUMNS = {field.name: field.name for field in fields(HubConfig)} | {"columns": "task_columns"}
# The user-editable config columns, by their API names.
_FILE_SETTINGS = ("tasks", "target_data", "validation", "models")
_USER_SETTINGS = (
    *_FILE_SETTINGS,
    *("non_members", "ensemble", "baseline", "ignore", "labels", "member_lists", "evaluation"),
)


def find_hub(connection: sa.Connection, name: str) -> StoredHub | None:
    row = connection.execute(_SELECT_HUBS.where(hubs.c.name == name)).first()
    return StoredHub(*row) if row else None


def get_hub(connection: sa.Connection, hub_id: int) -> StoredHub:
    if row := connection.execute(_SELECT_HUBS.where(hubs.c.id == hub_id)).first():
        return StoredHub(*row)
    raise NotFoundError("the hub has been deleted")


def list_visible_hubs(connection: sa.Connection, include_all: bool, hub_id: int | None) -> list[StoredHub]:
    """List the public hubs and the hub `hub_id`, or all hubs if `include_all`."""
    allowed = sa.true() if include_all else hubs.c.public | (hubs.c.id == hub_id)
    return [StoredHub(*row) for row in connection.execute(_SELECT_HUBS.where(allowed).order_by(hubs.c.name))]


def create_hub(connection: sa.Connection, name: str) -> bool:
    """Create a hub, or return False if it already exists."""
    hub_id = connection.scalar(insert(hubs).values(name=name).on_conflict_do_nothing().returning(hubs.c.id))
    if hub_id:
        save_config(connection, hub_id, 0, HubConfig())
        record_revision(connection, hub_id, 0)
    return bool(hub_id)


def lock_hub(connection: sa.Connection, hub_id: int, exclusive: bool = True) -> StoredHub:
    """Lock and return a hub. `exclusive` serializes writers; otherwise only deletion is blocked, without waiting."""
    query = _SELECT_HUBS.where(hubs.c.id == hub_id).with_for_update(key_share=True, read=not exclusive)
    if row := connection.execute(query).first():
        return StoredHub(*row)
    raise NotFoundError("the hub has been deleted")


def update_hub(connection: sa.Connection, hub_id: int, **values: object) -> None:
    connection.execute(hubs.update().where(hubs.c.id == hub_id).values(**values))


def delete_hub(connection: sa.Connection, hub_id: int) -> None:
    connection.execute(hubs.delete().where(hubs.c.id == hub_id))


def resolve_revision(hub: StoredHub, revision: int | None) -> int:
    if revision is not None and revision > hub.revision:
        raise InvalidInputError(f"revision {revision} does not exist: the hub is at {hub.revision}")
    if revision is not None and revision < hub.first_revision:
        raise GoneError(f"revision {revision} was erased: the hub's first revision is {hub.first_revision}")
    return hub.revision if revision is None else revision


def get_revision_uuid(connection: sa.Connection, hub_id: int, revision: int) -> UUID:
    """Return the revision's identity for cache keys and ETags. A database restore reuses `hub_id` and `revision`."""
    uuid: UUID | None = connection.scalar(_SELECT_UUID, {"hub": hub_id, "at": revision})
    if not uuid:
        raise _build_missing_error(connection, hub_id, revision)
    return uuid


def _build_missing_error(connection: sa.Connection, hub_id: int, revision: int) -> GoneError | NotFoundError:
    is_erased = connection.scalar(sa.select(hubs.c.first_revision > revision).where(hubs.c.id == hub_id))
    return GoneError(f"revision {revision} was erased") if is_erased else NotFoundError("the hub has been deleted")


def get_config(connection: sa.Connection, hub_id: int, revision: int) -> HubConfig:
    query = sa.select(hub_configs).where(hub_configs.c.hub_id == hub_id, hub_configs.c.revision <= revision)
    if not (row := connection.execute(query.order_by(hub_configs.c.revision.desc()).limit(1)).first()):
        raise _build_missing_error(connection, hub_id, revision)
    return HubConfig(**{field: getattr(row, column) for field, column in _CONFIG_COLUMNS.items()})


def save_config(connection: sa.Connection, hub_id: int, revision: int, hub_config: HubConfig) -> None:
    values = {column: getattr(hub_config, field) for field, column in _CONFIG_COLUMNS.items()}
    statement = insert(hub_configs).values(hub_id=hub_id, revision=revision, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["hub_id", "revision"], set_=values))


@dataclass
class RevisionRecord:
    """The time and the changes of one revision."""

    number: int
    made_at: datetime | None  # None if unknown
    observations: tuple[int, int, int]  # added, changed and removed counts
    stored: set[SubmissionKey] = field(default_factory=set)  # new submissions and replacements
    removed: set[SubmissionKey] = field(default_factory=set)  # replaced or withdrawn submissions
    source_deltas: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # net values added
    settings: list[str] = field(default_factory=list)


def record_revision(connection: sa.Connection, hub_id: int, revision: int) -> None:
    """Record a revision's timestamp, in the transaction that creates it."""
    counts = {"observations_added": 0, "observations_changed": 0, "observations_removed": 0}
    values = {"hub_id": hub_id, "revision": revision, "made_at": sa.func.clock_timestamp(), **counts}
    connection.execute(revisions.insert().values(values))


def record_observation_changes(
    connection: sa.Connection, hub_id: int, revision: int, added: int, changed: int, removed: int
) -> None:
    counts = {"observations_added": added, "observations_changed": changed, "observations_removed": removed}
    connection.execute(revisions.update().where(_R.hub_id == hub_id, _R.revision == revision).values(counts))


def list_revisions(connection: sa.Connection, hub_id: int, last: int) -> list[RevisionRecord]:
    """List the readable revisions up to `last`. Most of their changes are derived from the versioned data."""
    records = {}
    for row in connection.execute(sa.select(revisions).where(_R.hub_id == hub_id, _R.revision <= last)):
        counts = row.observations_added, row.observations_changed, row.observations_removed
        records[row.revision] = RevisionRecord(row.revision, row.made_at, counts)
    first, cols = min(records, default=0), submissions.c
    query = sa.select(cols.model_id, cols.round, cols.added_in, cols.removed_in).where(cols.hub_id == hub_id)
    for model, round_, added, removed in connection.execute(query):
        if added in records and added != removed:
            records[added].stored.add((model, round_))
        if removed in records and added != removed:
            records[removed].removed.add((model, round_))
    cols = oracle_parts.c
    query = sa.select(cols.source, cols.n_observations, cols.added_in, cols.removed_in).where(cols.hub_id == hub_id)
    for source, delta, added, removed in connection.execute(query):
        for number, change in ((max(added, first), delta), (removed, -delta)):
            if number in records:
                records[number].source_deltas[source] += change
    cols = hub_configs.c
    digests = sa.select(cols.revision, *(sa.func.md5(sa.cast(cols[name], sa.Text)) for name in _USER_SETTINGS))
    configs = connection.execute(digests.where(cols.hub_id == hub_id, cols.revision <= last).order_by(cols.revision))
    for (_, *before), (number, *after) in pairwise(configs):
        records[number].settings = [name for i, name in enumerate(_USER_SETTINGS) if before[i] != after[i]]
    return [records[number] for number in sorted(records)]
