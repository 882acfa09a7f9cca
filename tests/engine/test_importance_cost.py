"""A task's estimated cost bounds its memory use, and the cost of any smaller task."""

import tracemalloc

import numpy as np
import pytest

from hubscore.engine.jobs.importance.cost import estimate_task_cost
from hubscore.schemas.options import ImportanceOptions
from tests.support.importance_cases import align_tasks, generate_task, run_importance

LASOMO = {"importance_algorithm": "lasomo", "subset_wt": "perm_based"}
POOL = {"ensemble_fun": "linear_pool"}


@pytest.mark.parametrize(
    ("output_type", "n", "options"),
    [
        ("median", 2000, {**LASOMO, "agg_fun": "median"}),
        ("quantile", 2000, {"transform": "log1p"}),
        ("quantile", 2000, LASOMO),
        ("quantile", 800, POOL),
        ("quantile", 500, {**LASOMO, **POOL, "n_subsets": 32}),
        ("sample", 2000, LASOMO),
    ],
    ids=str,
)
@pytest.mark.slow
def test_large_tasks_stay_within_max_bytes(output_type, n, options):
    large_task = generate_task(np.random.default_rng(0), output_type, n)
    forecasts = align_tasks([large_task], output_type)
    tracemalloc.start()
    try:
        run_importance(forecasts, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < estimate_task_cost(ImportanceOptions(**options), output_type, *large_task[0].shape).max_bytes < 2**29


@pytest.mark.parametrize("method", ["auto", "exact", "sampled"])
@pytest.mark.parametrize("ensemble", [{}, {"agg_fun": "median"}, {"transform": "sqrt"}, POOL], ids=str)
def test_cost_bounds_are_monotonic_in_model_count(ensemble, method):
    options = ImportanceOptions(**LASOMO, **ensemble, method=method)
    costs = [estimate_task_cost(options, "quantile", n, 23) for n in range(2, 70)]
    assert all(0 < cost.typical_seconds < cost.max_seconds for cost in costs)
    assert (np.diff([(cost.max_seconds, cost.max_bytes) for cost in costs], axis=0) >= 0).all()
