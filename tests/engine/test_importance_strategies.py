"""Every exact strategy agrees with the reference implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hubscore.schemas.options import ImportanceOptions
from tests.support import reference_importance as reference
from tests.support.importance_cases import LEVELS, align_tasks, build_weights_option, generate_task, run_importance

pytestmark = pytest.mark.filterwarnings("error")

LASOMO = {"importance_algorithm": "lasomo"}
ALGORITHMS = [{}, LASOMO, {**LASOMO, "subset_wt": "perm_based"}]
LOG_TRANSFORM = {"fun": "log_shift", "offset": 0.5}
parametrize_weights = pytest.mark.parametrize(
    "weights", [None, build_weights_option([3, 1, 0.7, 1, 40, 0.01])], ids=["equal", "weighted"]
)
ENSEMBLES = [
    *(
        (output_type, {"agg_fun": agg_fun, "transform": transform})
        for output_type, transforms in [
            ("quantile", (None, LOG_TRANSFORM)),
            ("median", (None, "sqrt")),
            ("mean", (None, "log1p")),
            ("pmf", (None,)),
            ("cdf", (None,)),
        ]
        for transform in transforms
        for agg_fun in ("mean", "median", "geometric_mean")
    ),
    ("pmf", {"min_log_score": -1}),
    ("cdf", {"ensemble_fun": "linear_pool"}),
    ("sample", {}),
    ("sample", {"transform": "sqrt"}),
]


def assert_matches_reference(tasks, output_type, options, levels=LEVELS, atol=1e-11):
    result = run_importance(align_tasks(tasks, output_type, levels), **options)
    for row, (values, observed) in enumerate(tasks):
        n = len(values)
        gains, member_scores, ensemble_score = reference.compute_importance(
            values, observed, levels, output_type, ImportanceOptions(**options)
        )
        assert_allclose(result["importance"][row, :n], gains, atol=atol)
        assert_allclose(result["score"][row, :n], member_scores, atol=atol)
        assert_allclose(result["ensemble_score"][row], ensemble_score, atol=atol)
        assert (result["std_error"][row, :n] == 0).all()
        assert all(np.isnan(result[name][row, n:]).all() for name in ("importance", "std_error", "score"))
    return result


@parametrize_weights
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
@pytest.mark.parametrize(("output_type", "ensemble"), ENSEMBLES, ids=str)
@pytest.mark.slow
def test_exact_strategies_match_reference(output_type, ensemble, algorithm, weights):
    rng = np.random.default_rng(1)
    kinds = ("smooth", "tied", "tied", "identical")
    tasks = [generate_task(rng, output_type, n, k) for n in (2, 3, 4, 6 if weights else 7) for k in kinds]
    assert_matches_reference(tasks, output_type, {**ensemble, **algorithm, "weights": weights})


@parametrize_weights
@pytest.mark.parametrize("algorithm", [{}, {**LASOMO, "transform": "sqrt"}], ids=str)
@pytest.mark.parametrize("levels", [LEVELS, np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97])], ids=len)
def test_pooled_quantiles_match_reference(levels, algorithm, weights):
    rng = np.random.default_rng(2)
    tasks = [generate_task(rng, "quantile", n, k, levels) for n in (2, 4) for k in ("smooth", "tied", "identical")]
    assert_matches_reference(
        tasks, "quantile", {"ensemble_fun": "linear_pool", "weights": weights, **algorithm}, levels, atol=1e-6
    )


@pytest.mark.parametrize("algorithm", [{}, LASOMO], ids=str)
def test_pool_kernels_for_larger_tasks_match_reference(algorithm):
    rng, levels = np.random.default_rng(6), np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    tasks = [generate_task(rng, "quantile", 7, kind, levels) for kind in ("smooth", "tied")]
    options = {"ensemble_fun": "linear_pool", "weights": build_weights_option(rng.random(7)), **algorithm}
    assert_matches_reference(tasks, "quantile", options, levels, atol=1e-8)


@pytest.mark.parametrize("subset_wt", ["equal", "perm_based"])
@pytest.mark.parametrize("n", [33, 70])
def test_rank_kernel_matches_analytic_result(n, subset_wt):
    """With one member at 0 and the others at 1, that member changes the median only of subsets of one other."""
    values = np.append(0.0, np.ones(n - 1))[:, None]
    result = run_importance(
        align_tasks([(values, np.ones(1))], "median"), agg_fun="median", subset_wt=subset_wt, **LASOMO
    )
    share = (n - 1) / (2 ** (n - 1) - 1) if subset_wt == "equal" else 1 / (n - 1)
    assert result["importance"][0, 0] == pytest.approx(-share / 2, rel=1e-9, abs=0)


@pytest.mark.parametrize("subset_wt", ["equal", "perm_based"])
@pytest.mark.parametrize("output_type", ["quantile", "median"])
def test_meet_in_the_middle_matches_enumeration(output_type, subset_wt):
    rng = np.random.default_rng(3)
    tasks = [generate_task(rng, output_type, n, k) for n in (13, 14, 15) for k in ("smooth", "tied", "identical")]
    result = run_importance(align_tasks(tasks, output_type), subset_wt=subset_wt, **LASOMO)
    assert [entry["route"] for entry in result["routes"]] == ["enumeration", "meet_in_the_middle"]
    for row, (values, observed) in enumerate(tasks):
        n = len(values)
        member = np.arange(2**n)[:, None] >> np.arange(n) & 1
        size = member.sum(1)
        error = member @ values / np.maximum(size, 1)[:, None] - observed
        loss = (2 * ((error >= 0) - (LEVELS if output_type == "quantile" else 0.5)) * error).mean(1)
        for i in range(n):
            others = np.flatnonzero((member[:, i] == 0) & (size > 0))
            weight = 1 / np.bincount(size[others])[size[others]] if subset_wt == "perm_based" else None
            gain = np.average(loss[others] - loss[others + 2**i], weights=weight)
            assert result["importance"][row, i] == pytest.approx(gain, abs=1e-11)


@pytest.mark.parametrize(
    ("output_type", "agg_fun", "n"),
    [("median", "mean", 30), ("quantile", "median", 301), ("cdf", "mean", 200), ("sample", "mean", 1100)],
)
def test_importance_of_large_tasks_sums_to_total_gain(output_type, agg_fun, n):
    """For any permutation of the members, the gains sum to the first member's loss minus the full ensemble's."""
    forecasts = align_tasks([generate_task(np.random.default_rng(4), output_type, n)], output_type)
    result = run_importance(forecasts, agg_fun=agg_fun, subset_wt="perm_based", method="exact", **LASOMO)
    gain = result["score"].mean() - result["ensemble_score"][0, 0]
    assert result["importance"].sum() * (n - 1) / n == pytest.approx(gain, rel=1e-7)


def test_auto_method_reports_strategies_by_model_count():
    rng = np.random.default_rng(5)
    result = run_importance(
        align_tasks([generate_task(rng, "median", n) for n in (40, 2, 13, 14, 20, 21)], "median"), **LASOMO
    )
    assert result["routes"] == [
        {"route": "enumeration", "exact": True, "n_tasks": 2, "min_models": 2, "max_models": 13},
        {"route": "meet_in_the_middle", "exact": True, "n_tasks": 2, "min_models": 14, "max_models": 20},
        {"route": "sampled", "exact": False, "n_tasks": 2, "min_models": 21, "max_models": 40},
    ]
    assert (result["std_error"][:, 0] > 0).tolist() == [True, False, False, False, False, True]
