"""Submissions: one model's forecasts for one round, each stored as an immutable blob."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa
from psycopg.types.json import Json
from sqlalchemy.dialects.postgresql import ARRAY

from hubscore.app.store import blobs
from hubscore.app.store.db import get_driver_connection
from hubscore.app.store.schema import is_in_revision, submissions
from hubscore.engine.hub.columns import get_dtype, parse_series
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.packed import ID_SEPARATOR, flatten_values, get_forecast_key
from hubscore.schemas.errors import NotFoundError

_S = submissions.c
_BATCH_SIZE = 250  # blobs per query
_CURRENT = (_S.hub_id == sa.bindparam("hub")) & _S.removed_in.is_(None)
_ENTRY_SCHEMA = pl.Schema(
    {"_id": pl.Int32, "_arrived": pl.Int32}
    | dict.fromkeys(["model_id", "_round", "_target", "output_type"], pl.String)
    | dict.fromkeys(["_forecasts", "_values", "_widest", "_task_set"], pl.Int64)
)


type SubmissionKey = tuple[str, str]  # model_id and round


class ContentEntry(NamedTuple):
    """The inventory of a submission's forecasts for one target and output type. Stored as a JSON array."""

    target: str | None
    output_type: str
    forecast_count: int
    value_count: int
    max_width: int  # the value count of the longest forecast
    task_set: int  # a hash of the forecast tasks


@dataclass(frozen=True)
class SubmissionHeader:
    contents: list[ContentEntry]
    model_id: str
    round: str
    digest: str

    @property
    def key(self) -> SubmissionKey:
        return self.model_id, self.round

    @property
    def forecast_count(self) -> int:
        return sum(entry.forecast_count for entry in self.contents)


@dataclass(frozen=True)
class Submission(SubmissionHeader):
    blob: bytes  # the packed forecasts
    file_index: int | None = None  # index of the uploaded file, if it came from exactly one

    @property
    def header(self) -> SubmissionHeader:
        return SubmissionHeader(self.contents, self.model_id, self.round, self.digest)


@dataclass(frozen=True)
class StoredSubmission(SubmissionHeader):
    id: int
    added_in: int
    arrived_in: int
    file_sha256: str | None
    pushed: bool | None


@dataclass(frozen=True)
class Provenance:
    file_sha256: str | None  # set if the submission came entirely from one file
    pushed: bool | None
    arrived_in: int | None = None  # defaults to the first revision with this model and round


def split_forecasts(forecasts: pl.DataFrame, config: HubConfig) -> list[Submission]:
    """Split packed forecasts into submissions, each in a canonical row order."""
    key, round_column = get_forecast_key(forecasts), config.round_column
    group_columns = ["model_id", *filter(None, [round_column])]
    forecasts = forecasts.sort(list(dict.fromkeys(group_columns + key)), nulls_last=True)
    forecasts = forecasts.with_columns(_part=pl.struct(group_columns).rle_id())
    target = pl.col(config.target_column) if config.target_column in key else pl.lit(None, pl.String)
    size = pl.col("value").list.len()
    counts = forecasts.group_by("_part", target.alias("_target"), "output_type", maintain_order=True).agg(
        pl.len(),
        _values=size.sum(),
        _widest=size.max(),
        _task_set=(pl.struct(key[1:]).hash().bitwise_xor() // 2).cast(pl.Int64),
    )
    contents: dict[int, list[ContentEntry]] = {}
    for part, *entry in counts.iter_rows():
        contents.setdefault(part, []).append(ContentEntry(*entry))
    parts = forecasts.group_by("_part", maintain_order=True).agg(
        pl.col("model_id").first(),
        round=pl.first(round_column) if round_column else pl.lit(""),
        size=pl.len(),
        file=pl.when(pl.col("_file").n_unique() == 1).then(pl.first("_file")),
    )
    table = forecasts.select(*key, "output_type_id", "value").rechunk().to_arrow()
    values, offsets = flatten_values(forecasts)
    lines = forecasts.select(pl.concat_str(pl.col(*key, "output_type_id").fill_null(""), separator="\t")).to_series()
    text = memoryview(lines.str.join("\n").cast(pl.Binary).item())
    line_starts = np.append(0, (lines.str.len_bytes().cast(pl.Int64) + 1).cum_sum())
    bounds = pairwise(np.concatenate([[0], parts["size"].cum_sum()]).tolist())
    result = []
    for (part, model, round_, _, file_index), (start, stop) in zip(parts.iter_rows(), bounds, strict=True):
        digest = hashlib.sha256(ID_SEPARATOR.join(key).encode())
        digest.update(text[line_starts[start] : line_starts[stop] - 1])
        digest.update(values[offsets[start] : offsets[stop]].data)
        blob = blobs.encode_table(table[start:stop])
        result.append(Submission(contents[part], model, round_, digest.hexdigest(), blob, file_index))
    return result


def concat_forecasts(items: Sequence[Submission]) -> pl.DataFrame:
    return blobs.decode_tables(item.blob for item in items)


def _select_where(connection: sa.Connection, where: sa.ColumnElement[bool], **values: int) -> list[StoredSubmission]:
    query = sa.select(*(_S[field.name] for field in fields(StoredSubmission))).where(where)
    rows = connection.execute(query.order_by(_S.model_id, _S.round), values)
    return [StoredSubmission(list(map(ContentEntry._make, contents)), *others) for contents, *others in rows]


def find_existing(connection: sa.Connection, hub_id: int, uploaded: Sequence[Submission]) -> list[StoredSubmission]:
    """Find the stored submissions that `uploaded` would replace."""
    return _select_where(connection, _CURRENT & _match_keys(uploaded), hub=hub_id)


def _match_keys(items: Iterable[Submission]) -> sa.ColumnElement[bool]:
    arrays = (sa.cast(list(values), ARRAY(sa.Text)) for values in zip(*(item.key for item in items), strict=True))
    keys = sa.func.unnest(*arrays).table_valued("model_id", "round").render_derived()
    return (_S.model_id == keys.c.model_id) & (_S.round == keys.c.round)


def insert_submissions(
    connection: sa.Connection, hub_id: int, revision: int, new: Sequence[tuple[Submission, Provenance]]
) -> None:
    earlier = sa.select(_S.model_id, _S.round, sa.func.min(_S.arrived_in)).group_by(_S.model_id, _S.round)
    earlier = earlier.where(_S.hub_id == hub_id, _match_keys(item for item, _ in new))
    arrivals = {(model, round_): first for model, round_, first in connection.execute(earlier)}
    columns = "hub_id, added_in, arrived_in, model_id, round, digest, file_sha256, pushed, contents, forecasts"
    cursor = get_driver_connection(connection).cursor()
    with cursor.copy(f"COPY submissions ({columns}) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "int4", "int4", "text", "text", "text", "text", "bool", "json", "bytea"])
        for item, provenance in new:
            arrived_in = provenance.arrived_in or arrivals.get(item.key, revision)
            attributes = (item.digest, provenance.file_sha256, provenance.pushed, Json(item.contents))
            copy.write_row((hub_id, revision, arrived_in, *item.key, *attributes, item.blob))


def mark_removed(connection: sa.Connection, ids: list[int], revision: int) -> None:
    connection.execute(submissions.update().where(_S.id == sa.any_(sa.literal(ids))).values(removed_in=revision))


def record_file_hashes(connection: sa.Connection, hashes: dict[int, str], pushed: bool) -> None:
    """Record the hashes of new files with unchanged content, so that `push` does not upload them again."""
    update = submissions.update().where(_S.id == sa.bindparam("row")).values(file_sha256=sa.bindparam("hash"))
    if rows := [{"row": id_, "hash": sha256} for id_, sha256 in hashes.items()]:
        connection.execute(update.values(pushed=True) if pushed else update, rows)


def list_submissions(connection: sa.Connection, hub_id: int, revision: int) -> list[StoredSubmission]:
    return _select_where(connection, is_in_revision(submissions), hub=hub_id, at=revision)


def list_newest_ids(connection: sa.Connection, hub_id: int, limit: int, revision: int) -> list[int]:
    query = sa.select(_S.id).where(_CURRENT, _S.added_in <= revision).order_by(_S.id.desc()).limit(limit)
    return list(connection.scalars(query, {"hub": hub_id}))


def build_inventory(rows: Sequence[StoredSubmission], config: HubConfig) -> pl.DataFrame:
    """Build one row per submission, target and output type, with a subset of the packed forecast columns."""
    entries = [(row.id, row.arrived_in, row.model_id, row.round, *entry) for row in rows for entry in row.contents]
    columns = dict(pl.DataFrame(entries, _ENTRY_SCHEMA, orient="row").to_dict())
    for name, texts in ((config.target_column, columns.pop("_target")), (config.round_column, columns["_round"])):
        if name:
            columns[name] = parse_series(texts, get_dtype(config.columns[name]))
    return pl.DataFrame(columns)


def load_forecasts(
    connection: sa.Connection, ids: Sequence[int], transform: Callable[[pl.DataFrame], pl.DataFrame] = lambda f: f
) -> pl.DataFrame:
    """Load packed forecasts with string columns. `transform` runs per batch, so dropped rows never accumulate."""
    query = "SELECT forecasts FROM unnest(%s::int[]) WITH ORDINALITY w (id, n) JOIN submissions USING (id) ORDER BY n"
    frames = []
    for batch in batched(ids, _BATCH_SIZE, strict=False):
        rows = get_driver_connection(connection).execute(query, [list(batch)], binary=True).fetchall()
        if len(rows) < len(batch):
            raise NotFoundError("the hub has been deleted")
        frames.append(transform(blobs.decode_tables(row[0] for row in rows)))
    return pl.concat(frames, how="diagonal") if frames else pl.DataFrame()
