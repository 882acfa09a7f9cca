"""Round trips of declared tables through Postgres."""

from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.app.store import results
from hubscore.app.store.db import Database
from hubscore.engine.jobs.kind import StoredTableSpec
from tests.support.datasets import LOMO

MODELS = ["b", "a", "c"]
TABLES = {
    "only a key and a number": (("model_id",), pl.DataFrame({"model_id": MODELS, "weight": [0.1, None, float("inf")]})),
    "only a key": (("model_id",), pl.DataFrame({"model_id": MODELS})),
    "a number as the key": (("n",), pl.DataFrame({"n": [0.5, 2.0, 3.0], "score": [1.0, 2.0, 3.0]})),
    "values of every type": (
        ("recipe", "model_id"),
        pl.DataFrame(
            {"recipe": "top", "model_id": MODELS, "reason": ["x", None, "x"], "rank": [2**62, 1, None]}
            | {
                "selected": [True, None, False],
                "since": date(2026, 1, 3),
                "share": pl.Series([1, 2, 3], dtype=pl.Float32),
            }
        ),
    ),
    "floats and booleans as tasks": (
        ("model_id",),
        pl.DataFrame(
            {"model_id": "a", "dose": [0.1 + 0.2, 1e300, 5e-324, None, 2.0, 2.0], "adult": [True] * 5 + [False]}
        ).with_columns(wis=1.5),
    ),
    "no rows": (("model_id",), pl.DataFrame(schema={"model_id": str, "dose": float, "wis": float})),
}


@pytest.fixture(scope="module")
def table_writer(api, shared, toy):
    """Yield a function that stores a table for a job, one part per frame."""
    db, job = Database(shared.database_url), api.run_job(toy, LOMO)

    def store(name, keys, *frames):
        with db.transaction() as connection:
            for part, frame in enumerate(frames):
                results.save_tables(
                    connection, job["id"], part, {name: frame}, {name: StoredTableSpec("", keys)}, ["dose", "adult"]
                )
        return db, job["id"], name

    yield store
    api.request_json("DELETE", job["links"]["self"])
    db.engine.dispose()


@pytest.mark.parametrize("name", TABLES)
def test_table_round_trips(table_writer, name):
    keys, frame = TABLES[name]
    actual = results.load_table(*table_writer(name, keys, frame.head(1), frame.clear(), frame.slice(1)))
    assert_frame_equal(actual, frame.cast({pl.Float32: pl.Float64}), check_exact=True)


def test_wide_table_is_read_in_bounded_chunks(table_writer):
    models, doses = pl.DataFrame({"model_id": map(str, range(3000))}), pl.DataFrame({"dose": map(float, range(100))})
    frame = doses.join(models, how="cross", maintain_order="left_right").with_columns(wis=pl.row_index() / 7)
    chunks = list(results.iter_chunks(*table_writer("wide", ("model_id",), frame)))
    assert max(map(len, chunks)) <= 2**17
    assert_frame_equal(pl.concat(chunks), frame, check_exact=True)
