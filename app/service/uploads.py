"""Parsing of uploaded request bodies and files. No lock or connection stays open during parsing."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import SEEK_END, BufferedIOBase, BufferedReader
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import IO, cast

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from hubscore.app.service.context import Service
from hubscore.app.store import hubs, observations, submissions
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.hub.columns import cast_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.conventions import RECENT_MONTHS, RECENT_SUBMISSIONS, HubConventions, TextValues
from hubscore.engine.ingestion.file_formats import FileContent, RawTable, read_declared_row_count, read_table
from hubscore.schemas.errors import InvalidInputError

MAX_FILES = 5000


@dataclass(frozen=True)
class UploadedFile:
    name: str | None
    stream: IO[bytes]

    def compute_sha256(self) -> str:
        self.stream.seek(0)
        return hashlib.file_digest(cast(BufferedIOBase, self.stream), "sha256").hexdigest()

    def get_declared_row_count(self) -> int:
        return read_declared_row_count(self.stream)

    def parse_table(self, max_rows: int, rows_used: int = 0) -> RawTable:
        return read_table(self.read_content(), self.name, max_rows, rows_used)

    def read_content(self) -> FileContent:
        if isinstance(self.stream, BufferedReader) and self.stream.seek(0, SEEK_END):
            return mmap(self.stream.fileno(), 0, access=ACCESS_READ)
        self.stream.seek(0)
        return self.stream.read()


def parse_tables(files: Sequence[UploadedFile], max_rows: int) -> Iterator[RawTable | InvalidInputError]:
    """Parse one file at a time. `max_rows` limits the total over all files."""
    row_count = 0
    for file in files:
        try:
            # Pop from a list, so that the consumer has the only reference and can free the table early.
            holder = [file.parse_table(max_rows, row_count)]
        except InvalidInputError as error:
            yield error
        else:
            row_count += len(holder[0].table)
            yield holder.pop()


def load_conventions(
    service: Service, hub: StoredHub, config: HubConfig | None = None, staged_values: Iterable[TextValues] = ()
) -> tuple[HubConfig, HubConventions]:
    """Return `config` (default: the hub's), and the conventions of the hub's recent data and `staged_values`."""
    with service.db.connect() as connection:
        config = config or hubs.get_config(connection, hub.id, hub.revision)
        recent_ids = submissions.list_newest_ids(connection, hub.id, RECENT_SUBMISSIONS, hub.revision)
        recent = submissions.load_forecasts(connection, recent_ids)
        observed = observations.load_all_sources(connection, hub.id, hub.revision, last_months=RECENT_MONTHS)
    return config, HubConventions.from_data(config, cast_task_columns(recent, config.columns), observed, staged_values)


@dataclass(frozen=True)
class SpooledBody:
    """A request body that the API has written to disk."""

    path: Path
    content_type: str
    size: int


@dataclass(frozen=True)
class RowEstimateExceeded:
    """Returned instead of a result if the files declare more rows than the call's memory limit was sized for."""

    row_count: int


def call_with_files[T](
    service: Service,
    body: SpooledBody,
    max_rows: int | None,
    function: Callable[..., T],
    hub: object,
    *arguments: object,
) -> T | RowEstimateExceeded:
    """Run `function(service, hub, files, *arguments)` on a raw body or its multipart files."""
    with body.path.open("rb") as stream:
        is_multipart = body.content_type.lower().startswith("multipart/")
        files = asyncio.run(_parse_multipart(stream, body)) if is_multipart else [UploadedFile(None, stream)]
        if max_rows is not None and (row_count := sum(file.get_declared_row_count() for file in files)) > max_rows:
            return RowEstimateExceeded(row_count)
        return function(service, hub, files, *arguments)


class _EndTrackingParser(MultiPartParser):
    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def _parse_multipart(stream: IO[bytes], body: SpooledBody) -> list[UploadedFile]:
    async def read_chunks() -> AsyncGenerator[bytes]:
        while chunk := stream.read(2**20):
            yield chunk

    headers = Headers({"content-type": body.content_type})
    parser = _EndTrackingParser(headers, read_chunks(), max_files=MAX_FILES, max_fields=10)
    parser.spool_max_size = body.size  # keep files in memory, where the memory limit counts them
    try:
        form = await parser.parse()
    except (MultiPartException, LookupError) as error:
        raise InvalidInputError(f"the multipart body cannot be read: {getattr(error, 'message', error)}") from None
    if not parser.has_ended:
        raise InvalidInputError("the multipart body is truncated")
    files = []
    for name, part in form.multi_items():
        if not isinstance(part, UploadFile):
            raise InvalidInputError(f"the part {name!r} is not a file; options go in the query string")
        files.append(UploadedFile(part.filename, part.file))
    return files
