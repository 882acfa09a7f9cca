"""A new ensemble needs only a combiner: the built-in ones give the same results without their fast paths."""

import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, optimize_ensemble_subset
from hubscore.engine.combination import incremental
from hubscore.engine.jobs.importance import strategies
from tests.support.datasets import ORACLE, QUANTILES


@pytest.mark.parametrize("agg_fun", ["mean", "median", "geometric_mean"])
@pytest.mark.slow
def test_results_are_equal_without_fast_paths(monkeypatch, agg_fun):
    def compute_tables():
        variants = ({}, {"importance_algorithm": "lasomo"})
        subset = optimize_ensemble_subset(QUANTILES, ORACLE, agg_fun=agg_fun, search="greedy", min_n=1)
        return [*(model_importance(QUANTILES, ORACLE, agg_fun=agg_fun, **v) for v in variants), *subset.tables.values()]

    fast = compute_tables()
    monkeypatch.delitem(strategies.FAST_ENSEMBLES, agg_fun)
    monkeypatch.delitem(incremental.INCREMENTAL_ENSEMBLES, agg_fun)
    for actual, expected in zip(compute_tables(), fast, strict=True):
        assert_frame_equal(actual, expected)
    # Without the fast path, sampling draws different subsets, so results agree only within the standard error.
    sampled = model_importance(QUANTILES, ORACLE, agg_fun=agg_fun, importance_algorithm="lasomo", method="sampled")
    error = (sampled["importance"] - fast[1]["importance"]).abs()
    assert 0 < error.mean() < sampled["std_error"].mean() < 0.03 * fast[1]["importance"].abs().mean()
