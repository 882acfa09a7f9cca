"""Versions of a checkout's observations, read from the git history of files that have no `as_of` column."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_snapshots import get_target_columns, select_changes
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.ingestion.conventions import HubConventions
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.git_state import FileVersion, list_file_versions, read_blob
from hubscore.engine.ingestion.observation_files import ObservationFiles
from hubscore.engine.ingestion.observation_tables import CombinedTable, combine_tables, read_column_names
from hubscore.engine.ingestion.observations import VALUE_COLUMNS, drop_partial_counts, read_observations
from hubscore.engine.runner import get_core_count
from hubscore.schemas.errors import HubscoreError
from hubscore.schemas.hubs import ObservationSource


@dataclass(frozen=True)
class ObservationHistory:
    versions: pl.DataFrame  # what each day's last commit changed; a null value is a withdrawal
    commit: str  # the last commit that changed the files

    def encode_file(self, source: ObservationSource) -> bytes:
        """Return the versions as a Parquet file of `source`."""
        rows = self.versions.rename({"oracle_value": VALUE_COLUMNS[source]})
        empty = [name for name in ("output_type", "output_type_id") if rows[name].is_null().all()]
        rows.drop(empty).write_parquet(buffer := io.BytesIO())
        return buffer.getvalue()


def read_observation_history(
    root: Path, files: ObservationFiles, current: CombinedTable, config: HubConfig, since: str | None = None
) -> ObservationHistory | None:
    """Return the versions from commit `since` on, or None if the files have `as_of` or fewer than two versions.

    A commit is skipped if its files are invalid or have other columns than `current`.
    """
    conventions = HubConventions.from_data(config, pl.DataFrame(), Observations())
    read_table_versions = partial(_read_versions, files, config, conventions)
    with suppress(HubscoreError):  # the reader of `current` reports it
        if not current.content or "as_of" in read_column_names(current.content, current.name):
            return None
        if len(commits := list_file_versions(root, current.paths, since)) < (1 if since else 2):
            return None
        latest = read_table_versions(current.content)
        targets = latest.select(get_target_columns(latest, config)).unique()

        def read_snapshot(version: FileVersion) -> pl.DataFrame | None:
            with suppress(HubscoreError):
                contents = {path: read_blob(root, blob) for path, blob in version.blobs.items()}
                rows = read_table_versions(combine_tables(files, contents, config).content or b"")
                if rows.columns == latest.columns and rows["as_of"].is_null().all():
                    rows = rows.join(targets, targets.columns, "semi", nulls_equal=True) if targets.width else rows
                    rows = rows.with_columns(as_of=pl.lit(version.day))
                    return drop_partial_counts(rows, config) if files.source == "time-series" else rows
            return None

        changes, previous = [], latest.clear()
        with ThreadPoolExecutor(thread_count := get_core_count()) as pool:
            for snapshot in pool.map(read_snapshot, commits, buffersize=2 * thread_count):
                if snapshot is not None and len(snapshot):
                    changes.append(select_changes(previous, snapshot, config))
                    previous = snapshot
        if len(changes) >= (1 if since else 2):
            return ObservationHistory(pl.concat(changes), commits[-1].commit)
    return None


def _read_versions(
    files: ObservationFiles, config: HubConfig, conventions: HubConventions, content: bytes
) -> pl.DataFrame:
    return read_observations(read_table(content), config, conventions, files.source, pushed=True).versions
