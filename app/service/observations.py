"""Storing and loading a hub's oracle output and time series."""

from collections.abc import Sequence

import polars as pl

from hubscore.app.service.context import Service
from hubscore.app.service.uploads import UploadedFile, load_conventions
from hubscore.app.store import hubs, observations
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.hub.columns import ColumnType, cast_task_columns, infer_type_from_values
from hubscore.engine.hub.observation_versions import (
    ObservationMergeMode,
    count_observation_changes,
    get_observation_task_columns,
    get_version_row_key,
    merge_observations,
    select_latest_versions,
)
from hubscore.engine.hub.settings import add_location_names
from hubscore.engine.ingestion.observations import VALUE_COLUMNS, read_observations
from hubscore.schemas.errors import MAX_ISSUES, InvalidInputError
from hubscore.schemas.hubs import ChangeResponse, ObservationSource, ObservationViewOptions


def store_observations(
    service: Service,
    hub: StoredHub,
    files: Sequence[UploadedFile],
    source: ObservationSource,
    mode: ObservationMergeMode,
) -> ChangeResponse:
    """Store one file of observations. The next push reads its own file of that source again."""
    if len(files) != 1:
        raise InvalidInputError(f"send the observations as one file, not {len(files)}")
    columns = (
        [] if mode == "whole" else service.run_query(observations.load_schema, hub.id, hub.revision, source).columns
    )
    raw_table = files[0].parse_table(service.settings.max_upload_rows)
    upload = read_observations(raw_table, *load_conventions(service, hub), source, columns)
    with service.db.transaction() as connection:
        hub = hubs.lock_hub(connection, hub.id)
        uploaded, revision = upload.versions, hub.revision
        months = None if mode == "whole" else observations.group_by_month(uploaded)
        before = observations.load_observations(connection, hub.id, revision, source, months)
        if before.is_empty():
            before = observations.load_schema(connection, hub.id, revision, source)
        before, dates = observations.attach_confirmations(connection, hub.id, source, before)
        after = merge_observations(before, uploaded, mode, dates)
        dates.update(uploaded["as_of"].unique().drop_nulls())
        added, changed, removed = count_observation_changes(before, after)
        config = hubs.get_config(connection, hub.id, revision)
        if (updated := add_location_names(config, upload.location_names)) != config:
            hubs.save_config(connection, hub.id, revision + 1, updated)
        has_changed = observations.save_observations(connection, hub.id, revision + 1, source, before, after, dates)
        if has_changed or updated != config:
            revision = service.increment_revision(connection, hub)
            hubs.record_observation_changes(connection, hub.id, revision, added, changed, removed)
        cleared = dict.fromkeys([source, hubs.get_history_key(source)])
        hubs.update_hub(connection, hub.id, pushed_digests=hub.pushed_digests | cleared)
    warnings = upload.warnings[:MAX_ISSUES]
    return ChangeResponse(revision=revision, added=added, changed=changed, removed=removed, warnings=warnings)


def load_observation_table(
    source: ObservationSource, service: Service, hub_id: int, revision: int, view: ObservationViewOptions
) -> pl.DataFrame:
    """Load observations in hubverse format, without the columns that the hub never uses."""
    with service.db.connect() as connection:
        rows = observations.load_observations(connection, hub_id, revision, source)
        config = hubs.get_config(connection, hub_id, revision)
    if not rows.columns:
        return pl.DataFrame(schema={VALUE_COLUMNS[source]: pl.Float64})
    months = observations.group_by_month(rows).values()
    rows = pl.concat([rows.clear(), *(month.sort(get_version_row_key(month)) for month in months)])
    rows = rows if view.versions == "all" else select_latest_versions(rows)
    types: dict[str, ColumnType] = {}
    for name in get_observation_task_columns(rows.columns):
        declared, inferred = config.get_column_type(name), infer_type_from_values(rows[name].unique())
        if declared in ("logical", "decimal", inferred, None):
            types[name] = declared or inferred
    rows = cast_task_columns(rows, types)
    unused = [name for name in ("output_type", "as_of") if rows[name].null_count() == len(rows)]
    unused += ["output_type_id"] * ("output_type" in unused)
    return rows.drop(unused).rename({"oracle_value": VALUE_COLUMNS[source]})
