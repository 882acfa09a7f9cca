"""The interval kernel against its formula."""

import numpy as np
import pytest
from scipy.stats import t

from hubscore.engine.scoring.intervals import IntervalEstimator, compute_ratio_interval


def compute_mean_interval(values, level=0.95):
    return compute_ratio_interval(values, np.ones(len(values)), level)


def compute_reference_half_width(x, term_count, level):
    rounds = len(x)
    c = [
        np.sqrt(2 / rounds) * x @ np.cos(np.pi * j * (np.arange(rounds) + 0.5) / rounds)
        for j in range(1, term_count + 1)
    ]
    return (
        max(np.sqrt(10 / rounds), 1.08) * t.ppf((1 + level) / 2, term_count) * np.sqrt(np.mean(np.square(c)) / rounds)
    )


@pytest.mark.parametrize(("rounds", "term_count"), [(6, 2), (17, 2), (27, 4), (41, 6), (52, 6), (150, 11)])
def test_mean_and_ratio_follow_the_formula(rounds, term_count):
    x, y = np.random.default_rng(rounds).gamma(2, size=(2, rounds))
    half = compute_reference_half_width(x, term_count, 0.9)
    assert compute_mean_interval(x, 0.9) == pytest.approx((x.mean(), x.mean() - half, x.mean() + half))
    ratio = x.sum() / y.sum()
    half = compute_reference_half_width(x - ratio * y, term_count, 0.95) / y.mean()
    assert compute_ratio_interval(x, y) == pytest.approx((ratio, ratio - half, ratio + half))
    assert compute_ratio_interval(x, y, losses=True).lower == pytest.approx(
        1 / compute_ratio_interval(y, x, losses=True).upper
    )


@pytest.mark.parametrize("rounds", [0, 1, 2, 5])
def test_too_few_rounds_yield_no_interval(rounds):
    assert np.isnan(compute_mean_interval(np.arange(rounds, dtype=float))[1:]).all()


def test_batched_series_match_individual_series():
    lengths = np.array([7, 3, 40, 1, 19])
    x = np.random.default_rng(0).normal(size=lengths.sum())
    estimator = IntervalEstimator(lengths, 0.95)
    expected = [compute_mean_interval(part)[1:] for part in np.split(x, lengths.cumsum()[:-1])]
    np.testing.assert_allclose(
        np.transpose(estimator.compute_bounds(*estimator.estimate_ratio(x, np.ones(len(x))))), expected
    )
