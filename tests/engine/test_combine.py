"""Weighted combination methods against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hubscore.engine.combination.combine import combine_forecasts
from tests.support import reference_importance as reference
from tests.support.importance_cases import LEVELS, generate_task

pytestmark = pytest.mark.filterwarnings("error")

METHODS = ["mean", "median", "geometric_mean", "linear_pool"]


def generate_members(output_type):
    """Return values `(task, member, id)` and weights. Members are absent by NaN or zero weight, all in task 0."""
    rng = np.random.default_rng(0)
    values = np.stack([generate_task(rng, output_type, 6, kind)[0] for kind in ("smooth", "tied", "identical") * 8])
    weights = rng.gamma(1, 1, values.shape[:2]) * (rng.random(values.shape[:2]) < 0.8)
    values[rng.random(values.shape[:2]) < 0.2] = values[0] = np.nan
    return values, weights


@pytest.mark.parametrize("output_type", ["quantile", "mean", "pmf", "cdf"])
@pytest.mark.parametrize("method", METHODS)
def test_combination_matches_the_definition(method, output_type):
    values, weights = generate_members(output_type)
    for passed, effective in [
        (weights, weights),
        (None, np.ones_like(weights)),
        (weights[1], weights[[1] * len(values)]),
    ]:
        actual = combine_forecasts(values, method, output_type, weights=passed, levels=LEVELS)
        for row, members, member_weights in zip(actual, values, effective, strict=True):
            present = ~np.isnan(members[:, 0]) & (member_weights > 0)
            if present.any():
                members, member_weights = members[present], member_weights[present]
                expected = reference.combine_members(members, member_weights, method, output_type, LEVELS)
                assert_allclose(row, expected, atol=1e-8)
            else:
                assert np.isnan(row).all()


@pytest.mark.parametrize("scale", [1e-300, 1e300])
@pytest.mark.parametrize("method", METHODS)
def test_combination_is_invariant_to_weight_scale_and_member_order(method, scale):
    values, weights = generate_members("quantile")
    expected = combine_forecasts(values, method, "quantile", weights=weights, levels=LEVELS)
    actual = combine_forecasts(values[:, ::-1], method, "quantile", weights=weights[:, ::-1] * scale, levels=LEVELS)
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_values_broadcast_against_multiple_weight_vectors(method):
    values, weights = generate_members("quantile")
    batched = combine_forecasts(values[3], method, "quantile", weights=weights, levels=LEVELS)
    assert_allclose(batched[5], combine_forecasts(values[3], method, "quantile", weights=weights[5], levels=LEVELS))


def test_equal_weights_match_the_unweighted_median():
    values, _ = generate_members("quantile")
    assert_allclose(
        combine_forecasts(values, "median", "quantile", weights=np.full(6, 0.1)),
        combine_forecasts(values, "median", "quantile"),
    )


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((0.6, 0.3, 0.1), 10), ((0.4, 0.2, 0.4), 20), ((0.3, 0.1, 0.2), 15), ((1, 0, 1), 25), ((0.1, 0.2, 0.3), 30)],
)
def test_weighted_median_interpolates_only_at_an_exact_half(weights, expected):
    values = np.array([[10.0], [20], [40]])
    assert combine_forecasts(values, "median", "mean", weights=np.array(weights, float)) == [expected]
