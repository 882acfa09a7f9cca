"""Application of a push's manifest: the whole checkout becomes one revision, in one transaction, or nothing does."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import batched
from typing import get_args

import polars as pl
import sqlalchemy as sa
from pydantic import ValidationError

from hubscore.app.service.context import Service
from hubscore.app.service.forecasts import write_submissions
from hubscore.app.service.hub_loader import load_uncommitted_hub
from hubscore.app.service.push_observations import ObservationPush, count_unobserved_tasks
from hubscore.app.service.revisions import (
    commit_revision,
    drop_redundant_columns,
    lacks_round_fits,
    migrate_submissions,
)
from hubscore.app.service.uploads import UploadedFile
from hubscore.app.store import blobs, hubs, pushes, rejected_files, submissions
from hubscore.app.store.hubs import StoredHub, get_history_key
from hubscore.app.store.pushes import FileKey, StagedFile
from hubscore.app.store.submissions import StoredSubmission, Submission, SubmissionKey
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_snapshots import drop_conflicts
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.hub.settings import add_location_names, apply_settings
from hubscore.engine.ingestion.column_migration import apply_column_rules
from hubscore.engine.ingestion.conventions import HubConventions
from hubscore.engine.ingestion.observations import read_location_names
from hubscore.engine.ingestion.submission_files import merge_file_columns
from hubscore.engine.ingestion.submission_names import SubmissionName
from hubscore.engine.ingestion.task_rules import is_unlisted_round
from hubscore.engine.ingestion.warning_collector import WarningCollector
from hubscore.schemas.errors import ConflictError, InvalidInputError
from hubscore.schemas.formatting import join_names
from hubscore.schemas.hubs import HubUpdate, ModelMetadata, ObservationSource, RejectedFile, describe_refusal
from hubscore.schemas.pushes import ManifestFile, MissingFiles, PushManifest, PushReport, PushResponse

_WRITE_BATCH_FILES = 200
_DELETED = "deleted"  # in place of the digest of a pushed observation file that the checkout no longer has
_FORCE_HINT = "check --hub, or pass --force"


def post_manifest(service: Service, hub: StoredHub, files: Sequence[UploadedFile]) -> PushResponse:
    """Apply the manifest in `files` if the service has all its files, and else list the missing ones."""
    try:
        manifest = PushManifest.model_validate_json(bytes(files[0].read_content()) if len(files) == 1 else b"")
    except ValidationError as error:
        raise InvalidInputError.from_pydantic(error) from None
    with service.db.transaction() as connection:
        return _Push(service, connection, hubs.lock_hub(connection, hub.id), manifest).run()


def _get_key(path: str) -> SubmissionKey | None:
    return (name.model, name.round) if (name := SubmissionName.from_path(path)) else None


class _Push:
    def __init__(self, service: Service, connection: sa.Connection, hub: StoredHub, manifest: PushManifest) -> None:
        self._service, self._connection, self._hub, self._manifest = service, connection, hub, manifest
        self._old_config = hubs.get_config(connection, hub.id, hub.revision)
        settings = manifest.settings.model_dump(include={"tasks", "target_data", "validation"}, exclude_none=True)
        self._config = apply_settings(self._old_config, HubUpdate.from_dict(settings))
        self._stored = submissions.list_submissions(connection, hub.id, hub.revision)
        self._reported = rejected_files.list_rejections(connection, hub.id)
        self._known_refusals = {(old.path, old.sha256) for old in self._reported}
        self._refusals, self._warnings = list(manifest.refusals), WarningCollector()
        self._report = PushReport(revision=hub.revision)
        self._keys = {file.path: _get_key(file.path) for file in manifest.submissions}
        self._unchanged = self._match_stored_files()

    def run(self) -> PushResponse:
        connection, hub, manifest = self._connection, self._hub, self._manifest
        repository, last_commit = pushes.get_last_checkout(connection, hub.id)
        if not manifest.force:
            if repository and manifest.repository and repository != manifest.repository:
                detail = f"this is a checkout of {manifest.repository}, but the hub was pushed from {repository}"
                raise ConflictError(f"{detail}: {_FORCE_HINT}")
            if self._config.tasks != self._old_config.tasks and self._config.rules.targets:
                self._require_shared_target(())
            if last_commit and manifest.commit and manifest.commit.is_older_than(last_commit):
                return PushResponse(newer_commit=last_commit.id)
        layout = drop_redundant_columns(connection, self._stored, apply_column_rules(self._config))
        push_id = _compute_push_id(layout)
        pushes.open_push(connection, hub.id, push_id, layout)  # locks the push, so that its files stay as listed
        staged = pushes.list_files(connection, hub.id, push_id)
        files = [file for file in manifest.submissions if file.path not in self._unchanged]
        sources = {name: file for name, file in manifest.observations.items() if self._must_read(name, file)}
        file_keys = [(file.path, file.sha256) for file in files]
        source_keys = [(name, file.sha256) for name, file in sources.items()]
        missing_paths = [path for path, sha256 in file_keys if (path, sha256) not in staged]
        missing_sources = [name for name, sha256 in source_keys if (name, sha256) not in staged]
        if missing_paths or missing_sources:
            limit = self._service.settings.max_body_bytes
            commits = {name: id_ for name in missing_sources if (id_ := hub.pushed_digests.get(get_history_key(name)))}
            missing = MissingFiles(
                push_id=push_id,
                submissions=missing_paths,
                observations=missing_sources,
                history_commits=commits,
                max_body_bytes=limit,
            )
            return PushResponse(missing=missing)

        records = {key: staged[key] for key in file_keys}
        if not manifest.force:
            self._require_shared_target([*records.values(), *(staged[key] for key in source_keys)])
        self._config = migrate_submissions(connection, hub, self._config, layout)
        has_new_forecasts = self._apply_submissions(push_id, records)
        self._apply_settings()
        has_new_observations = self._apply_observations(push_id, sources, staged)
        pushes.mark_applied(connection, hub.id, push_id, [*records, *source_keys])
        if commit := manifest.commit:  # one dated in the future must not block the next ones
            last_commit = commit.model_copy(update={"time": min(commit.time, datetime.now(UTC))})
        pushes.save_last_checkout(connection, hub.id, manifest.repository or repository, last_commit)
        self._complete_report()
        has_new_config = self._config != self._old_config or lacks_round_fits(self._config)
        if has_new_forecasts or has_new_observations or has_new_config:
            self._commit_revision(has_new_forecasts)
        return PushResponse(report=self._report)

    def _commit_revision(self, has_new_forecasts: bool) -> None:
        connection, hub, report = self._connection, self._hub, self._report
        configs = self._old_config, self._config
        report.revision = commit_revision(self._service, connection, hub, *configs, has_new_forecasts)
        totals = sum((Counter(dict(counts)) for counts in report.observations.values()), Counter[str]())
        counts = totals["added"], totals["changed"], totals["removed"]
        hubs.record_observation_changes(connection, hub.id, report.revision, *counts)

    def _match_stored_files(self) -> dict[str, StoredSubmission]:
        """Return the stored submission of each file that need not be read again, by path."""
        pushed = [row for row in self._stored if row.pushed]
        by_key, named_keys = {(row.key, row.file_sha256): row for row in pushed}, set(self._keys.values())
        # A file's name need not spell the round as its rows do.
        by_model = {(row.model_id, row.file_sha256): row for row in pushed if row.key not in named_keys}
        # New bounds may admit the forecasts that were left out of a file.
        retried = {file.path for file in self._reported if self._config.tasks != self._old_config.tasks}
        matches = {}
        for file in self._manifest.submissions:
            key = self._keys[file.path] or ("", "")
            row = by_key.get((key, file.sha256)) or by_model.pop((key[0], file.sha256), None)
            if row and file.path not in retried:
                matches[file.path] = row
        return matches

    def _must_read(self, source: ObservationSource, file: ManifestFile) -> bool:
        return self._hub.pushed_digests.get(source) != file.sha256 or self._manifest.withdraw == "prune"

    def _require_shared_target(self, records: Sequence[StagedFile]) -> None:
        """Refuse a checkout whose forecasts and tasks.json, or else observations, have none of the stored targets."""
        stored = {entry.target for row in self._stored for entry in row.contents} - {None}
        targets = {entry.target for record in records if record.submission for entry in record.submission.contents}
        if self._manifest.settings.tasks:
            targets |= {entry.name for entry in self._config.rules.targets}
        if not targets:
            column = self._config.target_column or ""
            targets = {target for record in records for target in record.observed_values.get(column, ())}
        if stored and targets - {None} and stored.isdisjoint(targets) and not self._unchanged:
            new, old = (join_names(sorted(filter(None, names)), 3) for names in (targets, stored))
            raise ConflictError(f"this checkout has the targets {new}, but the hub has {old}: {_FORCE_HINT}")

    def _apply_submissions(self, push_id: str, records: dict[FileKey, StagedFile]) -> bool:
        """Store the accepted files, withdraw the deleted ones, and return whether any forecast changed."""
        connection, hub, manifest = self._connection, self._hub, self._manifest
        self._config = merge_file_columns(self._config, records.values())
        accepted: dict[SubmissionKey, FileKey] = {}
        taken = {row.key for row in self._unchanged.values()}
        for file, record in records.items():
            key = record.submission.key if record.columns and record.submission else None
            if key and (key in taken or accepted.setdefault(key, file) != file):
                record.columns, record.causes = {}, ["another file has the same round and model"]
            if file not in self._known_refusals:
                self._warnings.add_outcome(file[0], record)
            if record.causes:
                self._refusals.append(
                    RejectedFile(path=file[0], sha256=file[1], causes=record.causes, whole=not record.columns)
                )
        self._refusals += [old for old in self._reported if not old.whole and old.path in self._unchanged]
        has_changed = False
        for files in batched(accepted.values(), _WRITE_BATCH_FILES, strict=False):
            data = pushes.load_data(connection, hub.id, push_id, files)
            headers = (header for file in files if (header := records[file].submission))
            items = [Submission(**vars(header), blob=blob) for header, blob in zip(headers, data, strict=True)]
            hashes = {item.key: sha256 for item, (_, sha256) in zip(items, files, strict=True)}
            written = write_submissions(
                connection, hub, self._config, items, hashes, manifest.mode, self._report.forecasts, pushed=True
            )
            has_changed |= bool(written)
        self._report.n_stored = len(self._unchanged) + len(accepted)
        self._withdraw_deleted_files(set(accepted))
        return has_changed or bool(self._report.withdrawn)

    def _withdraw_deleted_files(self, accepted: set[SubmissionKey]) -> None:
        """Withdraw the pushed submissions that have no file, unless the checkout seems to be a partial copy.

        It does for a round if it lacks most of that round's models. A renamed model counts as present.
        """
        connection, hub, manifest = self._connection, self._hub, self._manifest
        present = {*filter(None, (*self._keys.values(), *map(_get_key, manifest.unsent_paths))), *accepted}
        if accepted or self._config != self._old_config:
            self._stored = submissions.list_submissions(connection, hub.id, hub.revision + 1)
        files = {(row.model_id, row.file_sha256) for row in self._unchanged.values() if row.key not in present}
        candidates = [row for row in self._stored if row.pushed is not False]
        present |= {row.key for row in candidates if (row.model_id, row.file_sha256) in files}
        file_counts = Counter(round_ for _, round_ in present)
        stored_counts = Counter(r.round for r in candidates if r.key not in accepted or r.arrived_in <= hub.revision)
        withdrawn = []
        for row in (row for row in candidates if row.key not in present):
            has_most_models = 2 * file_counts[row.round] > stored_counts[row.round]
            is_complete = has_most_models or is_unlisted_round(self._config, row.round)
            if manifest.withdraw == "prune" or (manifest.withdraw == "auto" and row.pushed and is_complete):
                withdrawn.append(row)
            else:
                self._report.retained.append(f"{row.round}-{row.model_id}")
        ids = {row.id for row in withdrawn}
        submissions.mark_removed(connection, list(ids), hub.revision + 1)
        self._stored = [row for row in self._stored if row.id not in ids]
        if not self._stored:
            self._config = self._config.clear_columns()
        self._report.withdrawn = [f"{row.round}-{row.model_id}" for row in withdrawn]
        self._report.forecasts.removed += sum(row.forecast_count for row in withdrawn)

    def _apply_settings(self) -> None:
        """Apply the metadata and location names. A model with submissions keeps metadata that the checkout lacks."""
        if models := self._manifest.settings.models:
            stored_models = {row.model_id for row in self._stored}
            retained = {
                name: ModelMetadata(**fields) for name, fields in self._config.models.items() if name in stored_models
            }
            self._config = apply_settings(self._config, HubUpdate(models=retained | models), self._hub.revision + 1)
        conventions = HubConventions.from_data(self._config, pl.DataFrame(), Observations())
        tables = ((table.path, table.content) for table in self._manifest.location_tables)
        names, warnings = read_location_names(tables, conventions)
        self._config = add_location_names(self._config, names, overwrite=True)
        self._report.warnings += warnings

    def _apply_observations(
        self, push_id: str, sources: dict[ObservationSource, ManifestFile], staged: dict[FileKey, StagedFile]
    ) -> bool:
        """Apply the changed and the deleted observation files, and return whether any observation changed."""
        connection, hub, manifest = self._connection, self._hub, self._manifest
        push, digests = ObservationPush(connection, hub, self._config), dict(hub.pushed_digests)
        for source, file in sources.items():
            record = staged[source, file.sha256]
            try:
                if not record.causes:
                    data = pushes.load_data(connection, hub.id, push_id, [(source, file.sha256)])
                    rows, count = blobs.decode_tables(data), record.history_row_count
                    push.apply_file(source, rows[count:], drop_conflicts(rows[:count]))
                    digests[source] = file.sha256
                    if record.history_commit:
                        digests[get_history_key(source)] = record.history_commit
                    self._config = add_location_names(self._config, record.location_names)
                    self._warnings.add_warnings(record.warnings)
            except InvalidInputError as error:
                record.causes = describe_refusal(error)
            if record.causes:
                self._refusals.append(RejectedFile(path=file.path, sha256=file.sha256, causes=record.causes))
        present = [source for source, file in manifest.observations.items() if digests.get(source) == file.sha256]
        for source in get_args(ObservationSource):
            is_unsent = any(path.startswith(f"target-data/{source}") for path in manifest.unsent_paths)
            has_file = source in manifest.observations or is_unsent
            if is_deleted := not has_file and digests.get(source) is not None:
                digests[source] = _DELETED
            if is_deleted or (source in sources and source in present):
                push.withdraw_absent_targets(source, present, manifest.withdraw == "prune")
        hubs.update_hub(connection, hub.id, pushed_digests=digests)
        self._report.observations = {source: update.counts for source, update in push.updates.items()}
        if not self._report.n_stored and self._refusals and (manifest.submissions or not present):
            self._report.failure = f"nothing could be stored: {self._refusals[0].path}: {self._refusals[0].causes[0]}"
        if (has_changed := push.save_changes()) and manifest.withdraw != "prune":
            self._require_observed_tasks(push)
        return has_changed

    def _require_observed_tasks(self, push: ObservationPush) -> None:
        if push.can_unobserve_tasks(self._report.observations):
            revisions = self._hub.revision, self._hub.revision + 1
            before, after = (load_uncommitted_hub(self._connection, self._hub.id, n, self._config) for n in revisions)
            lost, total = count_unobserved_tasks(before, after)
            if 2 * lost > total:
                raise ConflictError(
                    f"this push would leave {lost:,} of {total:,} observed tasks unobserved, so nothing was changed: "
                    "check the files in target-data, or pass --prune"
                )

    def _complete_report(self) -> None:
        report, known = self._report, self._known_refusals
        for refusal in (refusal for refusal in self._refusals if refusal.whole):
            (report.known_refusals if (refusal.path, refusal.sha256) in known else report.new_refusals).append(refusal)
        report.warnings += self._warnings.format_lines()
        rejected_files.replace_rejections(self._connection, self._hub.id, self._refusals)


def _compute_push_id(config: HubConfig) -> str:
    """Hash what decides how a file is read, so that a repeated push finds the files that it staged before."""
    unlisted = sorted(config.columns.keys() - {*config.rules.allowed_values, *config.rules.derived_columns})
    context = [config.tasks, config.target_data, unlisted]
    return hashlib.sha256(json.dumps(context, sort_keys=True).encode()).hexdigest()
