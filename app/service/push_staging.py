"""Validation and staging of the files that a push uploads. Nothing here changes the hub."""

import hashlib
from collections.abc import Iterator, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_args
from urllib.parse import unquote

import polars as pl

from hubscore.app.service.context import Service
from hubscore.app.service.uploads import UploadedFile, load_conventions
from hubscore.app.store import blobs, observations, pushes, submissions
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.pushes import FileKey, StagedFile
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.conventions import HubConventions, get_text_values
from hubscore.engine.ingestion.file_formats import FileContent
from hubscore.engine.ingestion.observations import read_observations
from hubscore.engine.ingestion.submission_files import read_submission_files
from hubscore.engine.runner import get_core_count
from hubscore.schemas.errors import HubscoreError, InvalidInputError, PayloadTooLargeError
from hubscore.schemas.hubs import ObservationSource, describe_refusal
from hubscore.schemas.pushes import MAX_BATCH_BYTES

_BYTES_PER_ROW = 200
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

type StagedFiles = dict[FileKey, tuple[StagedFile, bytes | None]]


def stage_submissions(service: Service, hub: StoredHub, files: Sequence[UploadedFile], push_id: str) -> None:
    """Read submission files on all cores, and stage each one's forecasts or the causes of its refusal."""
    paths = [unquote(file.name or "") for file in files]
    if not all(0 < len(path) <= 500 and path.isprintable() for path in paths):
        raise InvalidInputError("send a multipart body, with each file's path in the manifest as its file name")
    config = service.run_query(pushes.renew_push, hub.id, push_id)
    observed = service.run_query(pushes.list_files, hub.id, push_id, get_args(ObservationSource))
    _, conventions = load_conventions(service, hub, config, [record.observed_values for record in observed.values()])
    # A file that would exceed the memory limit is refused alone, rather than failing its batch.
    max_rows = min(service.settings.max_upload_rows, service.settings.max_job_bytes // _BYTES_PER_ROW)
    read = partial(_read_submissions, config, conventions, max_rows)
    contents = list(zip(paths, _iter_contents(files), strict=True))
    thread_count = -(-(service.settings.threads or get_core_count()) // 2)  # two batches are staged at once
    share = -(-len(files) // thread_count) or 1
    with ThreadPoolExecutor(thread_count) as pool:
        results = list(pool.map(read, (contents[start : start + share] for start in range(0, len(files), share))))
    with service.db.transaction() as connection:
        pushes.stage_files(connection, hub.id, push_id, {key: file for part in results for key, file in part.items()})


def _iter_contents(files: Sequence[UploadedFile]) -> Iterator[FileContent]:
    """Yield each file's content, decompressed if it was sent as a Zstandard frame."""
    remaining_bytes = MAX_BATCH_BYTES
    for file in files:
        content = file.read_content()
        if content[:4] == _ZSTD_MAGIC:
            try:
                content = (decompressor := zstd.ZstdDecompressor()).decompress(content, remaining_bytes + 1)
            except zstd.ZstdError as error:
                raise InvalidInputError(f"{file.name} cannot be decompressed: {error}") from None
            if (remaining_bytes := remaining_bytes - len(content)) < 0:
                raise PayloadTooLargeError(f"the compressed files expand past the limit of {MAX_BATCH_BYTES:,} bytes")
            if not decompressor.eof:
                raise InvalidInputError(f"{file.name} cannot be decompressed: it is truncated")
        yield content


def _read_submissions(
    config: HubConfig, conventions: HubConventions, max_rows: int, files: Sequence[tuple[str, FileContent]]
) -> StagedFiles:
    keys = [(path, hashlib.sha256(content).hexdigest()) for path, content in files]
    contents = [(path.rpartition("/")[2], content) for path, content in files]
    batch = read_submission_files(contents, config, conventions, max_rows)
    records = [StagedFile(**dict(outcome)) for outcome in batch.outcomes]
    encoded: list[bytes | None] = [None] * len(files)
    for outcome, frame in batch.iter_layouts():
        for item in submissions.split_forecasts(frame, config.with_columns(outcome.columns, outcome.round_column)):
            assert item.file_index is not None  # a pushed file has one submission
            records[item.file_index].submission, encoded[item.file_index] = item.header, item.blob
    return dict(zip(keys, zip(records, encoded, strict=True), strict=True))


def stage_observations(
    service: Service,
    hub: StoredHub,
    files: Sequence[UploadedFile],
    push_id: str,
    source: ObservationSource,
    sha256: str,
    history_commit: str | None,
) -> None:
    """Stage a source's observations under the hash that the manifest gives them, or the causes of their refusal."""
    if len(files) not in (1, 2):
        raise InvalidInputError(
            f"send the observations as one file, and their history as another, not {len(files)} files"
        )
    config = service.run_query(pushes.renew_push, hub.id, push_id)
    columns = service.run_query(observations.load_schema, hub.id, hub.revision, source).columns
    record, data = StagedFile(), None
    try:
        context = load_conventions(service, hub, config)
        tables = (file.parse_table(service.settings.max_upload_rows) for file in files)
        upload, *history = (read_observations(raw, *context, source, columns, pushed=True) for raw in tables)
    except HubscoreError as error:
        if error.status not in (413, 422):
            raise
        record.causes = describe_refusal(error)
    else:
        record.warnings, record.location_names = upload.warnings, upload.location_names
        record.observed_values, rows = get_text_values(upload.versions), upload.versions
        if history and history[0].versions.columns == rows.columns:
            earlier = history[0].versions.drop_nulls("as_of")
            record.history_row_count, record.history_commit = len(earlier), history_commit
            rows = pl.concat([earlier, rows])
        data = blobs.encode_table(rows.to_arrow())
    with service.db.transaction() as connection:
        pushes.stage_files(connection, hub.id, push_id, {(source, sha256): (record, data)})
