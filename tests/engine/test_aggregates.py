"""Importance aggregates, compared with plain numpy."""

import numpy as np
import pytest

from hubscore.engine import aggregate, model_importance, synthetic_hub
from hubscore.engine.jobs.importance.aggregate import find_most_important_models, summarize_importance
from tests.support.datasets import ORACLE, QUANTILES

ROWS = model_importance(QUANTILES, ORACLE)
IMPORTANCE, SCORE = (ROWS[name].to_numpy().reshape(-1, 5) for name in ("importance", "score"))
FILLS = {
    "drop": (np.nan, np.nan),
    "zero": (0, np.nan),
    "worst": (np.nanmin(IMPORTANCE, 1, keepdims=True), np.nanmax(SCORE, 1, keepdims=True)),
    "average": (np.nanmean(IMPORTANCE, 1, keepdims=True), np.nanmean(SCORE, 1, keepdims=True)),
}


@pytest.mark.parametrize("na_action", FILLS)
@pytest.mark.parametrize("fun", ["mean", "median", "min", "max", "sum", "quantile"])
def test_aggregate_matches_numpy_for_every_fun_and_na_action(fun, na_action):
    prob = [0.3] if fun == "quantile" else []
    actual = aggregate(ROWS.reverse(), fun=fun, na_action=na_action, prob=next(iter(prob), None))
    assert actual["relative_importance"].is_sorted(descending=True) and actual["rank"].to_list() == [1, 2, 3, 4, 5]
    actual = actual.sort("model_id")
    for name, values, fill in zip(("importance", "score"), (IMPORTANCE, SCORE), FILLS[na_action], strict=True):
        expected = getattr(np, f"nan{fun}")(np.where(np.isnan(values), fill, values), *prob, axis=0)
        np.testing.assert_allclose(actual[name], expected)
    filled, ensemble = (
        np.where(np.isnan(IMPORTANCE), FILLS[na_action][0], IMPORTANCE),
        ROWS["ensemble_score"].to_numpy(),
    )
    relative = np.nansum(filled, 0) / (ensemble.reshape(-1, 5) * ~np.isnan(filled)).sum(0)
    np.testing.assert_allclose(actual["relative_importance"], relative)
    np.testing.assert_allclose(actual["coverage"], 1 - np.isnan(IMPORTANCE).mean(0))
    assert actual["n_missing"].to_list() == np.isnan(IMPORTANCE).sum(0).tolist()
    assert set(actual["n"] + actual["n_missing"]) == {len(IMPORTANCE)}


def test_summary_and_winners():
    summary = summarize_importance(ROWS)
    np.testing.assert_array_equal(summary["min_importance"], np.nanmin(IMPORTANCE, 0))
    np.testing.assert_array_equal(summary["max_importance"], np.nanmax(IMPORTANCE, 0))
    assert summary["n_tasks"].to_list() == (~np.isnan(IMPORTANCE)).sum(0).tolist()
    winners = find_most_important_models(ROWS)
    assert winners["model_id"].to_list() == summary["model_id"].gather(np.nanargmax(IMPORTANCE, 1)).to_list()


@pytest.mark.parametrize("options", [{"fun": "mean"}, {"fun": "sum", "na_action": "worst"}, {"fun": "median"}])
@pytest.mark.slow
def test_aggregate_std_error_matches_spread_over_seeds(options):
    hub = synthetic_hub(models=9, locations=2, rounds=4)
    job = {"importance_algorithm": "lasomo", "method": "sampled", "n_subsets": 100}
    runs = [aggregate(model_importance(*hub, **job, seed=seed), **options).sort("model_id") for seed in range(12)]
    spread = np.std([run["importance"] for run in runs], axis=0, ddof=1)
    assert 0.7 < np.mean(spread / np.mean([run["std_error"] for run in runs], axis=0)) < 1.4
    assert "std_error" not in aggregate(ROWS).columns
