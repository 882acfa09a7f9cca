"""Categorical encoding of columns."""

from datetime import date

import numpy as np
import polars as pl
import pytest

from hubscore.engine.categorical import factorize_column

VALUES = [
    (pl.String, ["", "b", "B", "é", "10", "9", "a string too long to be inlined in its view"]),
    (pl.Int64, [-1, 0, 2, 10, 2**40]),
    (pl.UInt32, [0, 7]),
    (pl.Float64, [-1.5, -0.0, 0.0, 1e300]),
    (pl.Date, [date(2025, 1, 4), date(1969, 12, 31)]),
    (pl.Boolean, [True, False]),
    (pl.Null, []),
]


@pytest.mark.parametrize(("dtype", "values"), VALUES)
@pytest.mark.parametrize("rows", [0, 1, 200])
def test_factorize_column_indexes_sorted_values_with_null_last(dtype, values, rows):
    sample = [[*values, None][i] for i in np.random.default_rng(rows).integers(len(values) + 1, size=rows + 3)]
    # Two chunks, the first a slice, as in concatenated parts.
    column = pl.concat([pl.Series("x", sample[:50], dtype)[3:], pl.Series("x", sample[50:], dtype)], rechunk=False)
    expected = sorted(set(sample[3:]) - {None}) + [None] * (None in sample[3:])
    codes, distinct = factorize_column(column)
    assert (distinct.name, distinct.dtype, distinct.to_list()) == ("x", dtype, expected)
    assert codes.tolist() == [expected.index(value) for value in sample[3:]]
