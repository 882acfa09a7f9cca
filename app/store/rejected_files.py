"""Files of a hub's checkout that `push` reported as rejected."""

from collections.abc import Sequence

import sqlalchemy as sa

from hubscore.app.store.schema import refusals
from hubscore.schemas.hubs import RejectedFile

_R = refusals.c


def list_rejections(connection: sa.Connection, hub_id: int) -> list[RejectedFile]:
    query = sa.select(_R.path, _R.sha256, _R.causes, _R.whole, _R.reported_at).where(_R.hub_id == hub_id)
    return [RejectedFile.model_construct(**row._asdict()) for row in connection.execute(query.order_by(_R.path))]


def replace_rejections(connection: sa.Connection, hub_id: int, reported: Sequence[RejectedFile]) -> None:
    """Replace the hub's list. An unchanged file keeps its `reported_at`. Requires the hub lock."""
    now = connection.execute(sa.select(sa.func.now())).scalar_one()
    since = {(old.path, old.sha256): old.reported_at for old in list_rejections(connection, hub_id)}
    connection.execute(refusals.delete().where(_R.hub_id == hub_id))
    rows = {new.path: {**new.model_dump(), "reported_at": since.get((new.path, new.sha256), now)} for new in reported}
    if rows:
        connection.execute(refusals.insert().values(hub_id=hub_id), list(rows.values()))
