"""Reading a large Parquet file column by column returns the same values as a single read."""

import polars as pl
import pytest

from hubscore.engine.ingestion import file_formats
from hubscore.engine.ingestion.file_formats import read_table
from tests.support.harness import write_to_bytes


@pytest.mark.parametrize("distinct", [1, 127, 128, 129, 2**15])
@pytest.mark.slow
def test_column_wise_read_matches_single_read(monkeypatch, distinct):
    number = pl.when(pl.int_range(40_000) % 11 > 0).then(pl.int_range(40_000) % distinct)
    dtypes = {"text": pl.String, "integer": pl.Int64, "date": pl.Date, "logical": pl.Boolean, "value": pl.Float64}
    frame = pl.select(*(number.cast(dtype).alias(name) for name, dtype in dtypes.items()), empty=None)
    data = write_to_bytes(frame.write_parquet, row_group_size=7000)
    single_read = read_table(data).table
    monkeypatch.setattr(file_formats, "_MAX_SINGLE_READ_ROWS", 0)
    assert read_table(data).table.to_pydict() == single_read.to_pydict() == frame.to_dict(as_series=False)
