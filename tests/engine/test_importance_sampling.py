"""Sampled LASOMO is unbiased, has a calibrated standard error, and depends only on the task and the seed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hubscore.engine.runner import Runner
from tests.support.importance_cases import (
    COLUMNS,
    LEVELS,
    align_tasks,
    build_weights_option,
    generate_pool_edge_cases,
    generate_task,
    run_importance,
)

pytestmark = pytest.mark.filterwarnings("error")

LASOMO = {"importance_algorithm": "lasomo"}
WEIGHTS = build_weights_option([3, 1, 0.7, 1, 20, 0.01, 2, 5])


@pytest.mark.parametrize("subset_wt", ["equal", "perm_based"])
@pytest.mark.parametrize(
    ("output_type", "n", "options"),
    [
        ("quantile", 2, {"n_subsets": 2}),
        ("quantile", 16, {"n_subsets": 2}),
        ("quantile", 9, {"n_subsets": 2101}),
        ("quantile", 6, {"n_subsets": 99, "transform": "log1p"}),
        ("quantile", 3, {"n_subsets": 2, "ensemble_fun": "linear_pool"}),
        ("quantile", 7, {"n_subsets": 64, "ensemble_fun": "linear_pool", "transform": "sqrt"}),
        ("quantile", 6, {"n_subsets": 64, "ensemble_fun": "linear_pool", "weights": WEIGHTS}),
        ("quantile", 18, {}),
        ("quantile", 8, {"weights": WEIGHTS}),
        ("quantile", 8, {"agg_fun": "geometric_mean"}),
        ("cdf", 6, {"n_subsets": 64, "agg_fun": "median", "weights": WEIGHTS}),
        ("pmf", 10, {}),
        ("sample", 8, {"n_subsets": 100, "weights": WEIGHTS}),
        ("quantile", 12, {"n_subsets": 100, "agg_fun": "median"}),
        ("mean", 70, {"n_subsets": 50}),
        ("pmf", 5, {"n_subsets": 100, "agg_fun": "geometric_mean"}),
        ("sample", 8, {"n_subsets": 100}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_sampling_is_unbiased_and_std_error_is_calibrated(output_type, n, options, subset_wt):
    """Copies of one task with different names are independent repetitions."""
    repeat_count = 200
    case = generate_task(np.random.default_rng(n), output_type, n)
    options = {**LASOMO, **options, "subset_wt": subset_wt}
    exact = run_importance(align_tasks([case], output_type), **options, method="exact")["importance"]
    sampled = run_importance(align_tasks([case] * repeat_count, output_type), **options, method="sampled")
    error, variance = sampled["importance"] - exact, (sampled["std_error"] ** 2).mean(0)
    assert sampled["routes"][0]["route"] == "sampled"
    assert (np.abs(error.mean(0)) < 4.5 * np.sqrt(variance / repeat_count)).all()
    assert 0.8 < np.sqrt(((error**2).mean(0) / variance).mean()) < 1.2


@pytest.mark.parametrize("levels", [LEVELS, np.array([0.1, 0.25, 0.5, 0.75, 0.9])], ids=len)
def test_sampled_pool_is_unbiased_with_ties_and_extreme_tails(levels):
    options = {**LASOMO, "ensemble_fun": "linear_pool", "n_subsets": 32}
    for values in generate_pool_edge_cases(np.random.default_rng(0), 4, levels):
        case = values, values.mean(keepdims=True)[0]
        exact = run_importance(align_tasks([case], "quantile", levels), **options)["importance"]
        sampled = run_importance(align_tasks([case] * 40, "quantile", levels), **options, method="sampled")
        error, variance = sampled["importance"] - exact, (sampled["std_error"] ** 2).mean(0)
        assert (np.abs(error.mean(0)) <= 4.5 * np.sqrt(variance / 40) + 1e-6).all()


@pytest.mark.parametrize("subset_wt", ["equal", "perm_based"])
@pytest.mark.parametrize(
    ("output_type", "options"),
    [
        ("quantile", {}),
        ("quantile", {"transform": "log1p"}),
        ("quantile", {"ensemble_fun": "linear_pool"}),
        ("pmf", {}),
    ],
    ids=str,
)
def test_default_std_error_is_within_three_percent(output_type, options, subset_wt):
    rng = np.random.default_rng(0)
    forecasts = align_tasks([generate_task(rng, output_type, 22) for _ in range(6)], output_type)
    result = run_importance(forecasts, **LASOMO, **options, subset_wt=subset_wt)
    assert 0 < result["std_error"].mean() < 0.03 * np.abs(result["importance"]).mean()


@pytest.mark.parametrize("ensemble_fun", ["simple_ensemble", "linear_pool"])
def test_more_subsets_reduce_std_error(ensemble_fun):
    forecasts = align_tasks([generate_task(np.random.default_rng(0), "quantile", 22)], "quantile")
    few, many = (
        run_importance(forecasts, **LASOMO, ensemble_fun=ensemble_fun, n_subsets=n)["std_error"] for n in (100, 6400)
    )
    assert 6 < few.mean() / many.mean() < 16


@pytest.mark.parametrize(
    "options",
    [{}, {"subset_wt": "perm_based", "transform": "sqrt"}, {"subset_wt": "perm_based", "ensemble_fun": "linear_pool"}],
    ids=str,
)
def test_sampled_value_depends_on_seed_but_not_on_other_tasks(options):
    rng = np.random.default_rng(1)
    tasks = [generate_task(rng, "quantile", 25) for _ in range(8)]
    batched = run_importance(align_tasks(tasks, "quantile", names="abcdefgh"), **LASOMO, **options)
    single_task = align_tasks(tasks[7:], "quantile", names="h")
    same_seed, reseeded = (run_importance(single_task, **LASOMO, **options, seed=seed) for seed in (0, -1))
    for name in COLUMNS:
        assert_array_equal(same_seed[name], batched[name][7:])
    assert (reseeded["importance"] != batched["importance"][7:]).all()


@pytest.mark.parametrize("algorithm", [{}, LASOMO], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"ensemble_fun": "linear_pool"}, {"weights": WEIGHTS}, {"weights": WEIGHTS, "agg_fun": "median"}],
    ids=["pool", "weighted mean", "weighted median"],
)
def test_exact_values_are_bit_identical_in_any_batch(options, algorithm):
    rng = np.random.default_rng(3)
    tasks = [generate_task(rng, "quantile", n, kind) for n in (4, 8) for kind in ("smooth", "tied") * 3]
    batched = run_importance(align_tasks(tasks, "quantile"), **options, **algorithm)["importance"]
    for case, row in zip(tasks, batched, strict=True):
        assert_array_equal(
            run_importance(align_tasks([case], "quantile"), **options, **algorithm)["importance"][0],
            row[: len(case[0])],
        )


@pytest.mark.parametrize("options", [{}, {"agg_fun": "median"}, {"transform": "sqrt"}], ids=str)
def test_results_are_bit_identical_at_any_thread_count(options):
    rng = np.random.default_rng(2)
    forecasts = align_tasks([generate_task(rng, "quantile", n) for n in [9] * 2500 + [15, 16, 30] * 4], "quantile")
    serial, parallel = (run_importance(forecasts, Runner(threads), **LASOMO, **options) for threads in (1, 5))
    for name in COLUMNS:
        assert_array_equal(serial[name], parallel[name])


@pytest.mark.parametrize(
    ("n", "options"),
    [(32, {"method": "exact"}), (24, {"method": "exact", "transform": "sqrt"}), (40, {"n_subsets": 100_000})],
    ids=str,
)
def test_job_can_be_cancelled_within_one_long_task(n, options):
    reports = []

    def cancel_on_third_report(progress):
        reports.append(progress)
        if len(reports) == 3:
            raise InterruptedError

    forecasts = align_tasks([generate_task(np.random.default_rng(3), "quantile", n)], "quantile")
    with pytest.raises(InterruptedError):
        run_importance(forecasts, Runner(1, cancel_on_third_report), **LASOMO, **options)
    assert reports == [0, 0, 0]
