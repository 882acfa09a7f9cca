import datetime as dt

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import optimize_ensemble_subset
from hubscore.engine.jobs.subset.from_arrays import frames_from_arrays
from hubscore.engine.library.calibration import optimize_arrays
from hubscore.schemas.errors import InvalidInputError

DRAWS, OBSERVED = np.arange(24.0).reshape(2, 3, 2, 2), np.arange(6.0).reshape(2, 3)


def test_each_non_nan_value_becomes_a_labelled_row():
    rows, oracle = frames_from_arrays(
        {"cases": np.where(DRAWS < 22, np.nan, DRAWS), "deaths": np.ma.masked_greater(DRAWS, 0)},
        {"cases": np.where(OBSERVED == 1, 7, np.nan)},
        locations=["01", "US"],
        dates=np.arange("2025-01-01", "2025-01-04", dtype="datetime64[D]"),
        members=["b", "a"],
    )
    assert rows.rows() == [
        ("a", "cases", "US", dt.date(2025, 1, 3), "sample", 1, 22),
        ("a", "cases", "US", dt.date(2025, 1, 3), "sample", 2, 23),
        ("b", "deaths", "01", dt.date(2025, 1, 1), "sample", 1, 0),
    ]
    assert oracle.rows() == [("cases", "01", dt.date(2025, 1, 2), 7)]


def test_default_labels_preserve_array_order():
    observed = np.arange(1.0, 133).reshape(11, 12)
    draws = np.tile(observed[:, :, None, None], (1, 1, 12, 2))
    draws[:, :, :10] *= 3
    rows, oracle = frames_from_arrays({"cases": draws}, {"cases": observed})
    likelihoods = {name: i / 10 for i, name in enumerate(rows["model_id"].unique().sort())}
    result = optimize_ensemble_subset(rows, oracle, likelihoods=likelihoods, min_n=2)
    assert result.summary["optimal_indices"] == [11, 10]
    medians = result.tables["ensemble"].filter(output_type="median")["value"]
    assert medians.to_list() == observed.ravel().tolist()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"draws": {}}, "at least one channel"),
        ({"draws": {"cases": DRAWS[0]}}, r"need the axes \(location, time, member, draw\)"),
        ({"draws": {"cases": [["many"]]}}, "not an array of numbers"),
        ({"draws": {"cases": DRAWS, "deaths": DRAWS[:, :, :1]}}, "'deaths' has length 1 on the member axis"),
        ({"observations": {"cases": OBSERVED.T}}, "length 3 on the location axis"),
        ({"observations": {"deaths": OBSERVED}}, "'deaths' has no draws"),
        ({"members": ["a", "a"]}, "members: expected 2 distinct"),
        ({"locations": ["a"]}, "locations: expected 2 distinct"),
        ({"dates": ["soon"] * 3}, "dates: "),
    ],
)
def test_invalid_arrays_raise_descriptive_errors(overrides, cause):
    with pytest.raises(InvalidInputError, match=cause):
        frames_from_arrays(**{"draws": {"cases": DRAWS}, "observations": {"cases": OBSERVED}, **overrides})


def generate_arrays(members=12):
    """Return draws, observations and likelihoods. A member's error grows as its likelihood falls."""
    rng = np.random.default_rng(0)
    observed, error = rng.uniform(50, 100, (2, 6)), rng.permutation(members) / 10
    draws = observed[:, :, None, None] * (1 + error[:, None]) + rng.normal(0, 3, (2, 6, members, 4))
    return draws, observed, -error


@pytest.mark.parametrize("named", [False, True])
def test_member_indices_are_preserved_with_failed_members_and_unsorted_names(named):
    draws, observed, likelihoods = generate_arrays()
    no_draws, no_likelihood = np.argsort(-likelihoods)[[0, 2]].tolist()
    draws[:, :, no_draws], draws[:, :, no_likelihood], likelihoods[no_likelihood] = np.nan, np.inf, -np.inf
    names, seeds = [f"run {12 - i}" for i in range(12)] if named else None, 2**62 + np.arange(12)
    selected = optimize_arrays({"cases": draws}, {"cases": observed}, likelihoods, seeds=seeds, members=names, min_n=3)

    valid = np.setdiff1d(range(12), [no_draws, no_likelihood])
    expected = optimize_arrays({"cases": draws[:, :, valid]}, {"cases": observed}, likelihoods[valid], min_n=3)
    assert_frame_equal(selected.tables["evaluation"], expected.tables["evaluation"])
    best = valid[np.argsort(-likelihoods[valid])[:3]]
    assert selected.optimal_indices.tolist() == selected.summary["optimal_indices"] == best.tolist()
    assert [selected.summary["models"][i] for i in best] == selected.summary["optimal_model_ids"]
    assert np.array_equal(selected.draws["cases"], draws[:, :, best]) and selected.seeds == seeds[best].tolist()
    assert selected.weights == pytest.approx(np.exp(likelihoods[best]) / np.exp(likelihoods[best]).sum())
    assert selected.left_out == {no_draws: "no_draws", no_likelihood: "no_likelihood"}


def test_base_weights_follow_member_order_and_masked_likelihoods_are_excluded():
    draws, observed, likelihoods = generate_arrays(4)
    masked = np.ma.masked_array(likelihoods, [0, 1, 0, 0])
    selected = optimize_arrays({"cases": draws}, {"cases": observed}, masked, base_weights=[1, np.nan, 3, 4])
    assert selected.weights == pytest.approx((selected.optimal_indices + 1) / 8)
    assert (selected.optimal_n, selected.left_out, selected.seeds) == (3, {1: "no_likelihood"}, None)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"likelihoods": [0]}, r"likelihoods must be a vector of 2, one for each member, but has shape \(1,\)"),
        ({"likelihoods": {"a": 0, "b": 0}}, "likelihoods must be a vector"),
        ({"likelihoods": [None, np.nan]}, "no member has both draws and a finite likelihood"),
        ({"seeds": [1, 2, 3]}, "seeds must be a vector of 2"),
        ({"seeds": [1, 2.5]}, "seeds.member-1"),
        ({"draws": {"cases": np.where(DRAWS == 3, np.inf, DRAWS)}}, "'member-1' has an infinite draw"),
        ({"objectiv": "wis"}, "objectiv"),
    ],
)
def test_optimize_arrays_raises_descriptive_errors(overrides, cause):
    with pytest.raises(InvalidInputError, match=cause):
        optimize_arrays(
            **{"draws": {"cases": DRAWS}, "observed": {"cases": OBSERVED}, "likelihoods": [0, 0], **overrides}
        )


def test_member_without_draws_triggers_a_warning():
    with pytest.warns(UserWarning, match="'member-0' had no draws"):
        frames_from_arrays({"cases": DRAWS * np.array([[np.nan], [1]])}, {"cases": OBSERVED})
