"""Ensemble forecasts of member subsets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from hubscore.engine.combination.array_ops import build_subset_masks
from hubscore.engine.combination.averages import AVERAGES, require_non_negative
from hubscore.engine.combination.leave_one_out_pool import compute_leave_one_out_pools
from hubscore.engine.combination.linear_pool import QuantilePool
from hubscore.engine.combination.subset_ensembles import (
    SubsetGeometricMean,
    SubsetMean,
    SubsetMedian,
    SubsetWeightedMedian,
)
from hubscore.engine.combination.tabulated_pool import TabulatedPool
from hubscore.schemas.errors import InvalidInputError
from tests.support import reference_importance as reference
from tests.support.importance_cases import LEVELS, generate_pool_edge_cases, generate_task

pytestmark = pytest.mark.filterwarnings("error")

NAN = np.nan
WIDE_LEVELS = np.array([0.01, 0.05, 0.2, 0.4, 0.5, 0.6, 0.8, 0.95, 0.99])


def pool_members(members, levels):
    members = np.array(members, float)
    return QuantilePool(members[None], np.array(levels)).combine_subsets(np.ones((1, 1, len(members)), bool))[0, 0]


@pytest.mark.parametrize(
    ("agg_fun", "expected"),
    [("mean", [7, 5, 2, NAN]), ("median", [4, 5, 2, NAN]), ("geometric_mean", [4, 4, 0, NAN])],
)
def test_averages_skip_absent_members(agg_fun, expected):
    values = np.array([[1, 2, 0, NAN], [16, NAN, 2, NAN], [4, 8, 4, NAN]])
    assert_allclose(AVERAGES[agg_fun](values, None), expected)
    assert_allclose(AVERAGES[agg_fun](values, np.ones(3)), expected)


def test_geometric_mean_rejects_negative_values():
    with pytest.raises(InvalidInputError, match=r"geometric_mean .* -0\.5"):
        require_non_negative(np.array([NAN, 0, -0.5]))


@pytest.mark.parametrize("n", [2, 3, 6])
@pytest.mark.parametrize(
    ("ensemble", "agg_fun"),
    [(SubsetMean, "mean"), (SubsetWeightedMedian, "median"), (SubsetGeometricMean, "geometric_mean")],
)
def test_subsets_match_the_averages(ensemble, agg_fun, n):
    rng = np.random.default_rng(n)
    values = np.stack([generate_task(rng, "quantile", n, kind)[0] for kind in ("smooth", "tied", "identical")])
    subsets, weights = build_subset_masks(1, 2**n, n), rng.random((3, n))
    expected = AVERAGES[agg_fun](values[:, None], subsets * weights[:, None])
    assert_allclose(ensemble(values, LEVELS, weights).combine_subsets(subsets[None]), expected)


@pytest.mark.parametrize("n", [2, 3, 6])
def test_flipped_medians_match_the_median(n):
    rng = np.random.default_rng(n)
    values = np.stack([generate_task(rng, "quantile", n, kind)[0] for kind in ("smooth", "tied", "identical")])
    subsets, number = build_subset_masks(1, 2**n, n), np.arange(1, 2**n)[:, None]
    expected = np.nanmedian(np.where(subsets[:, :, None], values[:, None], NAN), -2)
    flipped = number ^ (1 << np.arange(n))
    weights = rng.integers(1, 4, (3, n)) * 1.0
    weighted = SubsetWeightedMedian(values, LEVELS, weights)
    assert_allclose(
        weighted.combine_flipped(subsets[None]),
        weighted.combine_subsets(subsets[None])[:, np.where(flipped, flipped, number) - 1],
    )
    assert_allclose(SubsetMedian(values, LEVELS).combine_subsets(subsets[None]), expected)
    assert_allclose(
        SubsetMedian(values, LEVELS).combine_flipped(subsets[None]), expected[:, np.where(flipped, flipped, number) - 1]
    )


@pytest.mark.parametrize("levels", [WIDE_LEVELS, LEVELS, WIDE_LEVELS[3:6], WIDE_LEVELS[3:5], WIDE_LEVELS[4:5]], ids=len)
def test_pool_of_one_member_equals_that_member(levels):
    rng = np.random.default_rng(0)
    values = np.concatenate([generate_task(rng, "quantile", 30, kind, levels)[0] for kind in ("smooth", "tied")])
    # With two distinct values, one that occurs only at level 1 has no mass.
    values = values[(values[:, -1] == values[:, -2:].min(1)) | (levels[-1] < 1) | (np.diff(values) > 0)[:, :-1].any(1)]
    assert_allclose(
        QuantilePool(values[None], levels).combine_subsets(np.eye(len(values), dtype=bool)[None])[0], values, atol=1e-9
    )


@pytest.mark.parametrize("kind", ["smooth", "tied"])
@pytest.mark.parametrize(("n", "step"), [(4, 1), (9, 51)])
def test_pool_matches_bisection_of_the_mixture(kind, n, step):
    rng = np.random.default_rng(1)
    values = np.stack([generate_task(rng, "quantile", n, kind, WIDE_LEVELS)[0] for _ in range(5)])
    subsets = build_subset_masks(1, 2**n, n)[::step]
    expected = [[reference.pool_quantiles(members[subset], WIDE_LEVELS) for subset in subsets] for members in values]
    assert_allclose(QuantilePool(values, WIDE_LEVELS).combine_subsets(subsets[None]), expected, atol=1e-8)


def test_pool_of_normals_approximates_their_mixture():
    pooled = pool_members([norm.ppf(WIDE_LEVELS, 0, 1), norm.ppf(WIDE_LEVELS, 3, 2)], WIDE_LEVELS)
    assert_allclose((norm.cdf(pooled, 0, 1) + norm.cdf(pooled, 3, 2)) / 2, WIDE_LEVELS, atol=0.003)


def test_tails_determine_the_quantile_between_distant_members():
    pooled = pool_members([norm.ppf(WIDE_LEVELS, 0, 1), norm.ppf(WIDE_LEVELS, 60, 2)], WIDE_LEVELS)
    assert pooled[4] == pytest.approx(20)


def test_point_masses_pool_as_steps():
    levels = [0.1, 0.25, 0.5, 0.75, 0.9]
    assert_allclose(pool_members([[0] * 5, [7] * 5], levels), [0, 0, 0, 7, 7], atol=1e-12)
    # The first member's masses of 0.25 and 0.5 are normalised to 1/3 and 2/3.
    assert_allclose(pool_members([[1, 1, 2, 2, 2], [7] * 5], levels), [1, 2, 2, 7, 7])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("levels", [WIDE_LEVELS, LEVELS, WIDE_LEVELS[3:6], WIDE_LEVELS[3:5], WIDE_LEVELS[4:5]], ids=len)
class TestFastPathsMatchTheGeneralSolver:
    def generate_members(self, n, levels, weighted):
        rng = np.random.default_rng(n)
        values = generate_pool_edge_cases(rng, n, levels)
        return values, levels, rng.random(values.shape[:2]) ** 8 if weighted else None

    @pytest.mark.parametrize("n", [6, 7, 30])
    def test_leave_one_out_pools(self, n, levels, weighted):
        solver = QuantilePool(*self.generate_members(n, levels, weighted))
        self.assert_close(compute_leave_one_out_pools(solver), solver, ~np.eye(n + 1, n, dtype=bool)[None])

    @pytest.mark.parametrize(("n", "step"), [(7, 1), (11, 31)])
    def test_tabulated_pool(self, n, step, levels, weighted):
        members, subsets = self.generate_members(n, levels, weighted), build_subset_masks(1, 2**n, n)[None, ::step]
        self.assert_close(TabulatedPool(*members).combine_subsets(subsets), QuantilePool(*members), subsets)

    def assert_close(self, actual, general, subsets):
        for quantiles, expected, tolerance in zip(
            actual, general.combine_subsets(subsets), general.tolerance, strict=True
        ):
            assert_allclose(quantiles, expected, rtol=1e-11, atol=2 * tolerance + 1e-12)


def test_member_outside_the_subset_does_not_affect_its_pool():
    """Where two members' tails underflow between them, a third member's knot must not become the quantile."""
    values = np.stack([norm.ppf(WIDE_LEVELS, centre, 1) for centre in (0, 200, 100)])
    actual = QuantilePool(values[None], WIDE_LEVELS).combine_subsets(np.array([[[True, True, False]]]))
    assert_allclose(actual[0, 0], pool_members(values[:2], WIDE_LEVELS))
