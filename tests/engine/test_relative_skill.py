"""Pairwise relative skill against a reference enumeration of the pairs."""

import tracemalloc
from math import inf, isnan, nan
from statistics import geometric_mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hubscore.engine.scoring import relative_skill
from hubscore.engine.scoring.relative_skill import compute_relative_skill, compute_skill_residuals


def compute_reference_skill(table, i):
    scored = [j for j in range(len(table[0])) if any(not isnan(row[j]) for row in table)]
    if scored == [i]:
        return 1
    shared = [[(row[i], row[j]) for row in table if not isnan(row[i] + row[j])] for j in scored if j != i]
    sums = [(sum(x for x, _ in pairs), sum(y for _, y in pairs)) for pairs in shared]
    if any(a == inf > b for a, b in sums):
        return inf
    if ratios := [a / b for a, b in sums if 0 < a < inf and 0 < b < inf]:
        return geometric_mean([1, *ratios])
    return 0 if any(a < b for a, b in sums) and not any(a > b for a, b in sums) else nan


@given(
    st.lists(st.lists(st.sampled_from([nan, nan, 0, 0.5, 1, 3, inf]), min_size=4, max_size=4), min_size=1, max_size=5)
)
def test_skill_matches_the_reference(table):
    np.testing.assert_allclose(
        compute_relative_skill(np.array(table, float)), [compute_reference_skill(table, i) for i in range(4)]
    )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ([[1, 4, nan], [0, 0, 0]], [0.5, 2, nan]),  # a tie at 0 is skipped
        ([[1, 4, 0]], [0.5, 2, 0]),  # a perfect model ranks first and does not affect the others
        ([[4, 1, nan], [0, nan, 5]], [2, 0.5, nan]),  # one zero score does not make the worse model perfect
        ([[1, 4, nan], [nan, nan, 9]], [0.5, 2, nan]),  # no shared task
        ([[1, 4, inf]], [0.5, 2, inf]),
        ([[0, nan, nan]], [1, nan, nan]),  # no other model
    ],
)
def test_degenerate_scores_affect_only_their_model(table, expected):
    np.testing.assert_allclose(compute_relative_skill(np.array(table, float)), expected)


def test_skill_is_independent_of_batching_and_residuals_are_derivatives(monkeypatch):
    rng = np.random.default_rng(0)
    scores = np.where(rng.random((3, 6, 7)) < 0.3, nan, rng.gamma(2, size=(3, 6, 7)))
    expected = np.array([compute_relative_skill(group) for group in scores])
    monkeypatch.setattr(relative_skill, "_PAIRS_PER_BLOCK", 50)
    np.testing.assert_allclose(compute_relative_skill(scores), expected)
    perturbed = scores * (1 + 1e-7 * (np.arange(6) == 2))[:, None]
    np.testing.assert_allclose(
        compute_skill_residuals(scores)[:, 2], np.log(compute_relative_skill(perturbed) / expected) / 1e-7, atol=1e-6
    )


def test_memory_is_not_quadratic_in_the_model_count():
    scores = np.random.default_rng(0).gamma(2, size=(4, 4000))
    tracemalloc.start()
    skill, peak = compute_relative_skill(scores), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(skill, scores.sum(0) / geometric_mean(scores.sum(0)))
    assert peak < 4000**2 * 8 / 4
