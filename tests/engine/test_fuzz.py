"""For any input bytes, the readers return data or raise a `HubscoreError` with a 4xx status."""

import io
import random

import polars as pl
import pytest

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.model_output import read_model_output
from hubscore.engine.ingestion.observations import read_observations
from hubscore.schemas.errors import HubscoreError
from tests.support.datasets import ORACLE, ROWS

FRAGMENTS = [
    b"",
    b",",
    b";",
    b'"',
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"NA",
    b"-",
    b"1e999",
    b"[",
    b"{}",
    b"\\ud800",
    b"null",
]
UNUSUAL_DTYPES = [
    pl.Binary,
    pl.Boolean,
    pl.Float32,
    pl.UInt64,
    pl.Time,
    pl.Duration,
    pl.Datetime,
    pl.Decimal(9, 2),
    pl.Date,
]
READERS = {
    "model output": (ROWS.filter(model_id="birch-seir").head(60), lambda raw: read_model_output([raw], HubConfig())),
    "oracle": (
        ORACLE.head(30).with_columns(as_of=pl.lit("2025-03-01")),
        lambda raw: read_observations(raw, HubConfig()),
    ),
}


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        index = rng.randrange(len(data))
        if rng.random() < 0.5:
            data[index] = rng.randrange(256)
        else:
            data[index : index + rng.choice([0, 1, 8, 200])] = rng.choice(FRAGMENTS)
    return bytes(data)


def try_read(read, data):
    try:
        read(read_table(data, "2025-01-04-a-b.csv", max_rows=10_000))
    except HubscoreError as error:
        assert error.status in (413, 422) and error.to_document().model_dump_json()
        return "refused"
    return "read"


def fuzz_reader(reader, writer, seeds):
    frame, read = READERS[reader]
    getattr(frame, writer)(buffer := io.BytesIO())
    return [try_read(read, mutate_bytes(buffer.getvalue(), random.Random(seed))) for seed in seeds]


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ipc", "write_ipc_stream", "write_json"])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow
def test_corrupt_files_raise_only_client_errors(reader, writer):
    assert "refused" in fuzz_reader(reader, writer, range(300))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow
def test_unusual_dtypes_raise_only_client_errors(reader):
    frame, read = READERS[reader]
    outcomes = set()
    for name in frame.columns:
        numbers = pl.int_range(pl.len()) * 1000
        for column in (
            *(numbers.cast(dtype) for dtype in UNUSUAL_DTYPES),
            pl.lit(None),
            pl.lit(2**31 - 1).cast(pl.Date),
        ):
            frame.with_columns(column.alias(name)).write_parquet(buffer := io.BytesIO())
            outcomes.add(try_read(read, buffer.getvalue()))
    assert outcomes == {"read", "refused"}
