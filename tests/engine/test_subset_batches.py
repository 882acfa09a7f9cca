"""A subset job returns the same result whether it reads its rounds in batches or all at once."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import run_job, synthetic_hub
from hubscore.engine.jobs.execution import run_single_part_job
from hubscore.engine.jobs.partitioning import PartSize, Tasks
from hubscore.engine.jobs.registry import prepare_job
from hubscore.engine.jobs.subset import search
from hubscore.engine.library.inputs import build_hub_from_tables, to_raw_table
from hubscore.engine.runner import Runner
from hubscore.schemas.options import SubsetOptions


@pytest.fixture(scope="module")
def hub():
    """A hub with two targets, in which one model starts late and one round lacks a location."""
    rows, oracle = (pl.concat([f, f.with_columns(target=pl.lit("deaths"))]) for f in synthetic_hub(4, 7, 3, 9))
    round_column, rounds = pl.col("reference_date"), rows["reference_date"].unique().sort()
    rows = rows.filter((pl.col("model_id") != rows["model_id"].min()) | (round_column >= rounds[3]))
    rows = rows.filter((round_column != rounds[5]) | (pl.col("location") != "02"))
    return build_hub_from_tables(to_raw_table(rows, "rows"), to_raw_table(oracle, "oracle"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"agg_fun": "median", "holdout_from": "2025-11-22", "transform": "sqrt"},
        {"filter": {"location": ["02"]}, "objective": "r2_bias"},
        {"search": "greedy", "agg_fun": "median"},
        {"n_last": 6, "available_in": "latest"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_results_are_independent_of_batching(hub, options):
    resolved, _ = prepare_job(SubsetOptions(**options), hub)
    expected, (_, actual) = (
        run_job(resolved, hub),
        run_single_part_job(resolved, hub, Tasks(), PartSize(1, 1), Runner()),
    )
    extra_rows = [tables["ensemble"] for tables in actual.extra_chunks]
    assert len(extra_rows) >= 5 and actual.summary == expected.summary
    for name, table in (actual.tables | {"ensemble": pl.concat([actual.tables["ensemble"], *extra_rows])}).items():
        assert_frame_equal(table, expected.tables[name], check_exact=True)


@pytest.mark.parametrize(
    "method",
    [{"agg_fun": "mean"}, {"agg_fun": "median"}, {"agg_fun": "geometric_mean"}, {"ensemble_fun": "linear_pool"}],
    ids=str,
)
@pytest.mark.slow
def test_greedy_search_is_independent_of_caching(hub, method, monkeypatch):
    options = SubsetOptions(search="greedy", n_splits=0, **method)
    cached = run_job(options, hub)
    monkeypatch.setattr(search, "MAX_CACHED_VALUES", 0)
    uncached = run_job(options, hub)
    assert uncached.summary == cached.summary
    for name, table in uncached.tables.items():
        assert_frame_equal(table, cached.tables[name], check_exact=True)
