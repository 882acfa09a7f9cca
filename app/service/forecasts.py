"""Adding, replacing and withdrawing submissions, each in one transaction."""

from collections.abc import Mapping, Sequence
from typing import Literal

import polars as pl
import sqlalchemy as sa

from hubscore.app.service.context import Service
from hubscore.app.service.query import TableQuery
from hubscore.app.service.revisions import commit_revision
from hubscore.app.service.uploads import UploadedFile, load_conventions, parse_tables
from hubscore.app.store import hubs, submissions
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.submissions import Provenance, StoredSubmission, Submission, SubmissionKey
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.packed import count_forecast_changes, merge_forecasts
from hubscore.engine.ingestion.model_output import UploadOrigin, read_model_output
from hubscore.schemas.errors import MAX_ISSUES, ConflictError, InvalidInputError, NotFoundError, ValidationIssue
from hubscore.schemas.hubs import ForecastChangeResponse
from hubscore.schemas.pushes import ChangeCounts

UploadMode = Literal["replace", "merge"]
StoredSubmissions = dict[SubmissionKey, StoredSubmission]


def store_model_output(
    service: Service,
    hub: StoredHub,
    files: Sequence[UploadedFile],
    origin: UploadOrigin,
    mode: UploadMode | None,
    skip_invalid: bool,
) -> ForecastChangeResponse:
    """Validate uploaded forecasts and store them, creating a revision if any submission changed."""
    if skip_invalid and mode == "replace":
        raise InvalidInputError("invalid=skip cannot be combined with mode=replace; use mode=merge or invalid=refuse")
    raw_tables = parse_tables(files, service.settings.max_upload_rows)
    config, conventions = load_conventions(service, hub)
    upload = read_model_output(raw_tables, config, conventions, origin, skip_invalid)
    uploaded = submissions.split_forecasts(upload.forecasts, upload.config)
    hashes = [file.compute_sha256() for file in files]
    # Record no hash for a partially accepted file, so that `push` uploads it again.
    accepted = [] if upload.errors else uploaded
    file_hashes = {item.key: hashes[item.file_index] for item in accepted if item.file_index is not None}
    with service.db.transaction() as connection:
        hub = hubs.lock_hub(connection, hub.id)
        old_config = hubs.get_config(connection, hub.id, hub.revision)
        # A concurrent upload may have set the hub's columns since this one was parsed.
        config = old_config.merge_columns(upload.columns)
        if config.entry_columns != upload.config.entry_columns:
            raise ConflictError("the hub's round or target column changed while the upload was parsed: retry it")
        counts, revision = ChangeCounts(), hub.revision
        written = write_submissions(
            connection, hub, config, uploaded, file_hashes, "merge" if skip_invalid else mode, counts, origin.pushed
        )
        if written:
            revision = commit_revision(service, connection, hub, old_config, config, bool(written))
    return ForecastChangeResponse(
        revision=revision,
        **dict(counts),
        submissions=len(written),
        warnings=upload.warnings[:MAX_ISSUES],
        n_skipped=upload.skipped_count,
        skipped=upload.errors[:MAX_ISSUES],
    )


def write_submissions(
    connection: sa.Connection,
    hub: StoredHub,
    config: HubConfig,
    items: list[Submission],
    file_hashes: Mapping[SubmissionKey, str],
    mode: UploadMode | None,
    counts: ChangeCounts,
    pushed: bool,
) -> list[SubmissionKey]:
    """Store the new and changed `items` in the hub's next revision, add to `counts`, and return their keys."""
    existing = {row.key: row for row in submissions.find_existing(connection, hub.id, items)}
    new, changed = [item for item in items if item.key not in existing], _filter_changed(items, existing)
    if changed and mode == "merge":
        merged = merge_forecasts(_load_existing(connection, changed, existing), submissions.concat_forecasts(changed))
        changed = _filter_changed(submissions.split_forecasts(merged.with_columns(_file=None), config), existing)
    elif mode is None:
        _check_no_data_loss(changed, existing)
    if changed:
        before = _load_existing(connection, changed, existing)
        added, modified, removed = count_forecast_changes(before, submissions.concat_forecasts(changed))
        counts.added, counts.changed, counts.removed = (
            counts.added + added,
            counts.changed + modified,
            counts.removed + removed,
        )
    counts.added += sum(item.forecast_count for item in new)
    unchanged = (file_hashes.keys() & existing.keys()) - {item.key for item in changed}
    submissions.record_file_hashes(connection, {existing[key].id: file_hashes[key] for key in unchanged}, pushed)
    if new or changed:
        submissions.mark_removed(connection, [existing[item.key].id for item in changed], hub.revision + 1)
        to_store = [(item, Provenance(file_hashes.get(item.key), pushed)) for item in new + changed]
        submissions.insert_submissions(connection, hub.id, hub.revision + 1, to_store)
    return [item.key for item in new + changed]


def _filter_changed(items: list[Submission], existing: StoredSubmissions) -> list[Submission]:
    return [item for item in items if item.key in existing and existing[item.key].digest != item.digest]


def _load_existing(connection: sa.Connection, items: list[Submission], existing: StoredSubmissions) -> pl.DataFrame:
    return submissions.load_forecasts(connection, [existing[item.key].id for item in items])


def _check_no_data_loss(changed: list[Submission], existing: StoredSubmissions) -> None:
    losses = []
    for item in changed:
        kept = {(entry.target, entry.output_type) for entry in item.contents}
        for entry in existing[item.key].contents:
            if (entry.target, entry.output_type) not in kept:
                lost = f"{entry.output_type} forecasts of {entry.target or 'the hub'}"
                losses.append(ValidationIssue(detail=f"{item.model_id} {item.round} would lose its {lost}"))
    if losses:
        raise ConflictError(f"{losses[0]}: pass mode=merge to keep them, or mode=replace to drop them", losses)


def withdraw_submissions(service: Service, hub: StoredHub, query: TableQuery) -> ForecastChangeResponse:
    """Remove the submissions that match `query`, in a new revision."""
    if not query.items:
        raise InvalidInputError("a filter is required to withdraw submissions: pass model_id, round_id, or both")
    with service.db.transaction() as connection:
        hub = hubs.lock_hub(connection, hub.id)
        config = hubs.get_config(connection, hub.id, hub.revision)
        entries = submissions.build_inventory(submissions.list_submissions(connection, hub.id, hub.revision), config)
        filter_columns = ["model_id"]
        if config.round_column:
            entries = entries.with_columns(round_id=config.round_column)
            filter_columns = list(dict.fromkeys([*filter_columns, config.round_column, "round_id"]))
        matches = entries.filter(query.build_predicates(entries.select(filter_columns).schema))
        if matches.is_empty():
            raise NotFoundError("no submission matches")
        submissions.mark_removed(connection, matches["_id"].unique().to_list(), hub.revision + 1)
        new_config = config.clear_columns() if len(matches) == len(entries) else config
        revision = commit_revision(service, connection, hub, config, new_config, has_new_forecasts=True)
    removed = int(matches["_forecasts"].sum())
    return ForecastChangeResponse(revision=revision, removed=removed, submissions=matches["_id"].n_unique())
