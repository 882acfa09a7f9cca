"""Erasure of a hub's earlier revisions. Every table with versioned or derived hub data must be handled here."""

import sqlalchemy as sa

from hubscore.app.store import analyses, blobs, hubs, observations, schema
from hubscore.app.store.schema import history, hub_configs, is_in_revision, jobs, oracle_parts, revisions, submissions

_C, _J, _P = hub_configs.c, jobs.c, oracle_parts.c


def erase_revisions(connection: sa.Connection, hub_id: int, before: int) -> None:
    """Delete everything that only the revisions earlier than `before` contain. Call in a transaction."""
    # The lock of a hub deletion: unlike `lock_hub`, it also excludes transactions that create jobs or store results.
    connection.execute(sa.select(schema.hubs.c.id).where(schema.hubs.c.id == hub_id).with_for_update())
    hub = hubs.lock_hub(connection, hub_id)
    if before <= hub.first_revision:
        return
    hubs.update_hub(connection, hub_id, first_revision=hubs.resolve_revision(hub, before))
    connection.execute(revisions.delete().where(revisions.c.hub_id == hub_id, revisions.c.revision < before))
    for table in (submissions, oracle_parts):
        connection.execute(table.delete().where(table.c.hub_id == hub_id, table.c.removed_in <= before))
    connection.execute(schema.pushes.delete().where(schema.pushes.c.hub_id == hub_id))  # with their staged files
    _merge_observation_deltas(connection, hub_id, before)
    _erase_configs(connection, hub_id, before)
    _erase_results(connection, hub, before)


def _merge_observation_deltas(connection: sa.Connection, hub_id: int, revision: int) -> None:
    """Replace each month's deltas up to `revision` with one, which has no superseded rows or tombstones."""
    query = sa.select(_P.source, _P.month, sa.func.max(_P.added_in), sa.func.sum(_P.n_observations))
    query = query.where(is_in_revision(oracle_parts)).group_by(_P.source, _P.month).having(sa.func.count() > 1)
    for source, month, last, count in connection.execute(query, {"hub": hub_id, "at": revision}).all():
        rows = observations.load_observations(connection, hub_id, revision, source, [month])
        in_month = (_P.hub_id == hub_id) & (_P.source == source) & (_P.month == month)
        connection.execute(oracle_parts.delete().where(in_month, _P.added_in < last))
        merged = {"n_observations": count, "observations": blobs.encode_table(rows.to_arrow())}
        connection.execute(oracle_parts.update().where(in_month, _P.added_in == last).values(merged))


def _erase_configs(connection: sa.Connection, hub_id: int, before: int) -> None:
    hubs.save_config(connection, hub_id, before, hubs.get_config(connection, hub_id, before))
    connection.execute(hub_configs.delete().where(_C.hub_id == hub_id, _C.revision < before))
    # A model's designations outlive its metadata, but affect only its submissions.
    submitters = set(connection.scalars(sa.select(submissions.c.model_id).where(submissions.c.hub_id == hub_id)))
    for row in connection.execute(sa.select(_C.revision, _C.models, _C.designations).where(_C.hub_id == hub_id)).all():
        used = {model: value for model, value in row.designations.items() if model in row.models or model in submitters}
        if used != row.designations:
            update = hub_configs.update().where(_C.hub_id == hub_id, _C.revision == row.revision)
            connection.execute(update.values(designations=used))


def _erase_results(connection: sa.Connection, hub: hubs.StoredHub, before: int) -> None:
    """Delete jobs and history. The worker of a running job loses its lease, and so cannot publish."""
    analysis = schema.analyses.c
    in_hub = history.c.analysis_id.in_(sa.select(analysis.id).where(analysis.hub_id == hub.id))
    connection.execute(history.delete().where(in_hub, history.c.revision < before))
    delete = jobs.delete().where(_J.hub_id == hub.id, _J.revision < before).returning(_J.analysis_id)
    affected = analysis.id.in_(set(connection.scalars(delete)) - {None})
    has_run = sa.exists().where(_J.analysis_id == analysis.id, _J.status.not_in(("failed", "cancelled")))
    analyses.schedule_runs(connection, hub.id, hub.revision, 0, affected, ~has_run)
