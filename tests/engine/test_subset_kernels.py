import numpy as np
import pytest

from hubscore.engine import optimize_ensemble_subset
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.combination.incremental import combine_prefixes, create_incremental_ensemble
from hubscore.engine.jobs.subset.members import compute_effective_size, compute_member_weights
from hubscore.engine.jobs.subset.objective import EnsemblePredictions, SubsetObjective
from hubscore.engine.jobs.subset.quantiles import (
    DrawWeights,
    compute_weighted_means,
    compute_weighted_quantiles,
    sort_with_labels,
)
from hubscore.engine.jobs.subset.search import select_top_members
from hubscore.engine.scoring.losses import compute_wis
from tests.support import reference_subset as reference

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LEVELS = np.array([0, 0.025, 0.31, 0.5, 0.975, 1])


def compute_pooled_quantiles(values, weights, levels):
    """Return the weighted quantiles of `(cell, draw, member)` values."""
    flat = values.reshape(len(values), -1)
    ordered, index = sort_with_labels(flat, np.broadcast_to(np.arange(flat.shape[1]), flat.shape))
    return compute_weighted_quantiles(ordered, index % values.shape[2], weights, levels)


@pytest.mark.parametrize("weighting", ["saturated", "tempered", "equal"])
@pytest.mark.parametrize(("members", "draws"), [(1, 1), (1, 7), (40, 1), (23, 10), (4, 300)])
@pytest.mark.parametrize("gaps", [0, 0.8])
@pytest.mark.parametrize("ties", [False, True])
def test_quantiles_and_means_of_every_size_match_reference(weighting, members, draws, gaps, ties):
    rng = np.random.default_rng([members, draws])
    # Widely separated members produce long runs without a draw of the top N.
    values = rng.normal(rng.normal(0, 3, (4, 1, members)), 1, (4, draws, members))
    values = values.round() if ties else values
    values[rng.random(values.shape) < gaps] = np.nan
    sizes = np.unique([*rng.integers(1, members + 1, 12), members])
    likelihoods = -np.sort(rng.uniform(0, 4, members)) if members > 2 else np.zeros(members)
    weights = DrawWeights(sizes, compute_member_weights(likelihoods, sizes, weighting))
    # At a level exactly on a high-weight draw's boundary, rounding of weights 1e15 times smaller decides.
    levels = LEVELS * (1 - 1e-3 * (LEVELS < 1)) if weighting == "tempered" else LEVELS

    actual = compute_pooled_quantiles(values, weights, levels)
    means = compute_weighted_means(values.transpose(0, 2, 1), weights)

    for cell, flat in enumerate(values.reshape(4, -1)):
        order = np.argsort(flat, kind="stable")
        for i in range(len(sizes)):
            w = weights.table[i, order % members] * ~np.isnan(flat[order])
            x, w = flat[order][w > 0], w[w > 0]
            if len(x):
                assert actual[cell, i] == pytest.approx(
                    [*reference.compute_quantiles(x, w, levels[:-1]), x[-1]], abs=1e-9
                )
                assert means[cell, i] == pytest.approx(np.average(x, weights=w))
            else:
                assert np.isnan([*actual[cell, i], means[cell, i]]).all()


def test_cell_with_only_the_lowest_weight_member_keeps_precision():
    values = np.random.default_rng(0).normal(size=(2, 50, 3))
    values[1, :, :2] = np.nan
    sizes = np.array([2, 3])
    weights = DrawWeights(sizes, compute_member_weights(np.array([0.0, -1, -2]), sizes, "tempered"))
    expected = np.quantile(values[1, :, 2], LEVELS, method="hazen")
    assert compute_pooled_quantiles(values, weights, LEVELS)[1, 1] == pytest.approx(expected, rel=1e-12)


def test_sort_distinguishes_adjacent_floats_and_ties_signed_zeros():
    rng = np.random.default_rng(1)
    close = [0.3, 0.1 + 0.2, -0.3, -0.1 - 0.2, 5e-324]
    separated = [0.0, -0.0, -2.0, 1e308, -1e308, np.nan, -np.nan]
    values = np.stack([rng.choice(close + separated, 200), rng.choice(separated, 200)])
    labels = np.stack([rng.permutation(200), rng.permutation(200)])
    sorted_values, sorted_labels = sort_with_labels(values, labels)
    order = np.lexsort((labels, values))
    np.testing.assert_array_equal(sorted_values, np.take_along_axis(values, order, 1))
    np.testing.assert_array_equal(sorted_labels, np.take_along_axis(labels, order, 1))


@pytest.mark.parametrize("weighting", ["saturated", "tempered", "equal"])
def test_weights_follow_their_formulas(weighting):
    likelihoods, sizes = np.array([-5, -5 - 1e-8, -6, -6.5, -40]), np.arange(1, 6)
    weights = compute_member_weights(likelihoods, sizes, weighting)
    for n, row in zip(sizes, weights, strict=True):
        w = reference.compute_weights(likelihoods[:n], weighting)
        assert row / row.sum() == pytest.approx([*w, *[0] * (5 - n)], rel=1e-12, abs=0)
        assert compute_effective_size(row[None], "kish") == pytest.approx(1 / (w @ w))
        assert compute_effective_size(row[None], "perplexity") == pytest.approx(np.exp(-w @ np.log(w)))


def test_weights_are_finite_for_extreme_likelihoods():
    weights = compute_member_weights(np.array([1.7e308, 0, -1.7e308]), np.array([3]), "tempered")
    assert weights[0] == pytest.approx([1, 10**-7.5, 1e-15], rel=1e-9, abs=0)


@pytest.mark.parametrize("method", ["mean", "median", "geometric_mean", "linear_pool"])
def test_incremental_ensemble_matches_direct_combination(method):
    rng, levels = np.random.default_rng(2), np.array([0.2, 0.5, 0.8])
    values, fallback = np.sort(rng.poisson(3, (7, 30, 3))).astype(float), rng.random((30, 3))
    values[rng.random((7, 30)) < 0.4] = np.nan
    ensemble, by_size = (
        create_incremental_ensemble(method, fallback, levels),
        combine_prefixes(values, np.array([3, 4, 7]), method, fallback, levels),
    )
    for n in range(7):
        extended = ensemble.evaluate_candidates(values[n:])
        for k, actual in enumerate(extended, n):
            expected = combine_forecasts(values[[*range(n), k]].swapaxes(0, 1), method, "quantile", levels=levels)
            assert actual == pytest.approx(np.where(np.isnan(expected), fallback, expected))
        if n + 1 in (3, 4, 7):
            assert by_size[(3, 4, 7).index(n + 1)] == pytest.approx(extended[0])
        ensemble.add_members(values[n : n + 1])


@pytest.mark.parametrize("seed", range(4))
def test_top_members_match_a_subset_job(seed):
    rows, oracle = reference.generate_hub(seed, models=9)
    hub = reference.ReferenceHub(rows.filter(target="cases"), oracle, candidates=[])
    models, levels, absent = sorted(hub.coverage), reference.HUB_LEVELS, np.full(5, np.nan)
    values = np.array([[hub.tasks[task].get(model, absent) for task in hub.observed] for model in models])
    observed = np.array([*hub.observed.values()])[:, None]
    arguments = values, levels, lambda quantiles: compute_wis(quantiles, observed, levels), "mean"
    job = optimize_ensemble_subset(rows.filter(target="cases"), oracle, min_coverage=0)
    assert [models[i] for i in select_top_members(*arguments)] == job.summary["optimal_model_ids"]
    assert [models[i] for i in select_top_members(*arguments, n=2)] == job.summary["optimal_model_ids"][:2]


def test_r2_is_undefined_for_a_prediction_that_varies_only_by_rounding():
    centre = np.array([[0.3, 1, -1], [0.1 + 0.2, 2, -2], [0.3, 3, -3]])
    columns = SubsetObjective("r2_bias").compute_metrics(
        [EnsemblePredictions(None, np.array([2.0, 4, 6]), centre, None)]
    )
    assert columns["r2"] == pytest.approx([np.nan, 1, 1], nan_ok=True)
    assert columns["score"] == pytest.approx([np.log(0.075) / 2, 1 - np.log(2) / 2, 1 - 5])
    assert columns["bias"] == pytest.approx([0.075, 0.5, -0.5])


@pytest.mark.parametrize(("observed", "score"), [([0, 0], -1), ([-4, -4], -5 / 4)])
def test_error_lowers_the_score_for_zero_or_negative_mean_observation(observed, score):
    predictions = EnsemblePredictions("t", np.array(observed, float), np.ones((2, 1)), None)
    assert SubsetObjective("mae").compute_metrics([predictions])["score"] == pytest.approx([score])
