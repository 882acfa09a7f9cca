import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import optimize_ensemble_subset, run_job
from hubscore.engine.jobs.subset import calibration, pooling
from hubscore.engine.jobs.subset.from_arrays import frames_from_arrays
from hubscore.engine.runner import Runner
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import SubsetOptions
from tests.support import reference_subset as reference
from tests.support.datasets import REFERENCE_DIRECTORY

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OBSERVATION_TARGETS = {"observation_targets": {"cases": "cases observed", "deaths": "deaths observed"}}
R_CASES = {
    "defaults": ("counts", 60, {}),
    "flat": ("flat", 40, {}),
    "stride": ("counts", 60, {"min_n": 4, "stride": 7}),
    "wis": ("counts", 48, {"objective": "wis", "min_n": 5}),
    "tempered": ("counts", 60, {"objective": "wis", "weighting": "tempered", "min_n": 20}),
    "r2-mean": (
        "counts",
        57,
        {"objective": "r2_bias", "min_n": 5, "central_method": "mean", "ess_method": "perplexity"},
    ),
    "gaps": ("gaps", 9, {"min_n": 3, "central_method": {"deaths": "mean"}, **OBSERVATION_TARGETS}),
    "gaps-tempered": (
        "gaps",
        48,
        {
            "objective": "r2_bias",
            "min_n": 20,
            "weighting": "tempered",
            "ess_method": "perplexity",
            **OBSERVATION_TARGETS,
        },
    ),
}
DRAW_IDS = {
    "identical": lambda m: range(1, 5),
    "unequal": lambda m: range(7 + m % 2, 10 + m),
    "text": lambda m: ["9", "10", "11", "a"] if m % 2 else ["9", "10", "11"],
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(pooling, "QUANTILES_PER_CHUNK", 16)
    monkeypatch.setattr(pooling, "IDS_PER_CHUNK", 40)
    monkeypatch.setattr(calibration, "SIZES_PER_BATCH", 4)


def run_subset(rows, oracle, likelihoods, **options):
    return optimize_ensemble_subset(rows, oracle, likelihoods=likelihoods, **{"min_n": 1, **options})


def build_calibration(*members, observed):
    """Build a calibration with one location, and one draw per member and time."""
    draws = np.array(members, float).T[None, :, :, None]
    rows, oracle = frames_from_arrays({"cases": draws}, {"cases": [observed]})
    return rows, oracle, {f"member-{i}": -float(i) for i in range(len(members))}


@pytest.mark.parametrize("name", R_CASES)
def test_matches_r_reference(name):
    hub, optimal_n, options = R_CASES[name]
    directory = REFERENCE_DIRECTORY / f"draws-{hub}"
    result = optimize_ensemble_subset(
        pl.read_parquet(directory / "model-output.parquet"),
        pl.read_csv(directory / "oracle-output.csv", infer_schema=False),
        likelihoods=json.loads((directory / "likelihoods.json").read_text()),
        **options,
    )
    assert result.summary["optimal_n"] == optimal_n
    assert result.summary["stability_flag"] == (name in ("flat", "tempered"))
    assert result.tables["exclusions"].filter(pl.col("target").str.ends_with("observed")).is_empty()
    # R merges draws whose positions collide in floating point.
    tolerance = {"rel_tol": 2e-3, "abs_tol": 1e-3} if "tempered" in name else {"rel_tol": 1e-9, "abs_tol": 1e-9}
    for table, suffix in (("evaluation", ""), ("ensemble", "-ensemble")):
        actual = result.tables[table].drop("model_id", strict=False)
        path = REFERENCE_DIRECTORY / f"expected/subset-draws-{name}{suffix}.csv"
        expected = pl.read_csv(path, schema_overrides=actual.schema)
        assert_frame_equal(actual, expected, check_column_order=False, **tolerance)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("ids", DRAW_IDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "wis", "weighting": "equal", "central_method": {"b": "mean"}},
        {"objective": "r2_bias", "weighting": "tempered", "central_method": {"a": "mean"}},
    ],
)
@pytest.mark.slow
def test_matches_reference_on_three_channels_with_gaps_and_ties(ids, options):
    data = reference.generate_calibration(3, targets="abc", ids=DRAW_IDS[ids])
    evaluation = run_subset(*data, min_n=4, **options).tables["evaluation"]
    assert evaluation["n"].to_list() == list(range(4, 10))
    for row in evaluation.iter_rows(named=True):
        assert row == pytest.approx(reference.evaluate_calibration(*data, row["n"], **options))


def test_ensemble_covers_unobserved_cells_at_requested_levels():
    rows, oracle, likelihoods = reference.generate_calibration(4, ids=DRAW_IDS["unequal"])
    result = run_subset(rows, oracle.head(12), likelihoods, min_n=5, envelope_quantiles=[1, 0.1, 0.1 + 1e-12, 0])
    selected, ensemble = result.summary["optimal_model_ids"], result.tables["ensemble"]
    pools = reference.pool_draws(rows, selected, result.summary["optimal_weights"])
    assert len(ensemble) == len(pools) * 6 == 16 * 6
    for (target, day), (values, w) in pools.items():
        cell_rows = ensemble.filter(target=target, target_end_date=day)
        assert cell_rows["output_type_id"].to_list() == [None, None, "0", "0.1", "0.5", "1"]
        expected = [np.average(values, weights=w), *reference.compute_quantiles(values, w, [0.5, 0, 0.1, 0.5, 1])]
        assert cell_rows["value"].to_list() == pytest.approx(expected)
    assert result.summary["exclusions"]["unobserved"] > 0


def test_observation_level_draws_affect_only_quantiles():
    rows, oracle, likelihoods = reference.generate_calibration(5, gaps=0)
    is_first_round = pl.col("target_end_date") == reference.ROUNDS[0]
    noisy = rows.filter(~is_first_round, target="cases").with_columns(pl.col("value") + 100, target=pl.lit("seen"))
    baseline = run_subset(rows, oracle, likelihoods)
    result = run_subset(pl.concat([rows, noisy]), oracle, likelihoods, observation_targets={"cases": "seen"})
    assert_frame_equal(result.tables["evaluation"], baseline.tables["evaluation"], check_exact=True)
    is_replaced = ~is_first_round & (pl.col("target") == "cases") & (pl.col("output_type") == "quantile")
    expected = baseline.tables["ensemble"].with_columns(pl.col("value") + 100 * is_replaced)
    assert_frame_equal(result.tables["ensemble"], expected)
    assert result.summary["warnings"] == [
        "channel draws replace the missing observation-level draws in 1 cell of 'cases'"
    ]


def test_members_seeds_and_indices():
    rows, oracle, _ = build_calibration([9, 9], [1, 2], [1, 2], [9, 9], observed=[1, 2])
    likelihoods = {"member-0": -9, "member-2": -1, "member-1": -1, "member-3": -1.5}
    seeds = {"member-2": 2**62, "member-0": 7}
    result = run_subset(rows, oracle, likelihoods, seeds=seeds, min_n=2, central_method="mean")
    assert result.tables["members"].drop("left_out").rows() == [
        (1, "member-1", -1, None, 0.5, True),
        (2, "member-2", -1, 2**62, 0.5, True),
        (3, "member-3", -1.5, None, 0, False),
        (4, "member-0", -9, 7, 0, False),
    ]
    summary = json.loads(json.dumps(result.summary, allow_nan=False))
    assert (summary["optimal_indices"], summary["optimal_seeds"]) == ([1, 2], [None, 2**62])
    assert (summary["optimal_score"], summary["diagnostics_n"], summary["in_sample"]) == (0, 4, True)


def test_min_n_is_clamped_with_a_warning():
    result = run_subset(*reference.generate_calibration(6), min_n=None)
    assert result.tables["evaluation"]["n"].to_list() == [9]
    assert result.summary["warnings"] == ["min_n was lowered from 30 to the number of members, 9"]


def test_stride_refines_around_the_best_coarse_size():
    data = reference.generate_calibration(7, members=30)
    all_sizes = run_subset(*data, min_n=2).tables["evaluation"]
    coarse = all_sizes.filter(pl.col("n").is_in([*range(2, 30, 5), 30]))
    best = coarse["n"][coarse["score"].arg_max()]
    expected = all_sizes.filter(pl.col("n").is_in(coarse["n"].to_list()) | ((pl.col("n") - best).abs() <= 5))
    assert len(coarse) < len(expected) < len(all_sizes)
    assert_frame_equal(run_subset(*data, min_n=2, stride=5).tables["evaluation"], expected)


@pytest.mark.parametrize(("last", "flat", "n"), [(105, True, 3), (107, False, 1)])
def test_optimum_is_the_largest_size_if_flat_and_otherwise_the_first_maximum(last, flat, n):
    data = build_calibration([100], [100], [last], observed=[100])
    summary = run_subset(*data, weighting="equal", central_method="mean").summary
    assert (summary["stability_flag"], summary["optimal_n"]) == (flat, n)


def test_r2_of_a_constant_prediction_is_omitted_from_the_score():
    data = build_calibration([2, 2, 2], [1, 2, 4], observed=[1, 2, 3])
    result = run_subset(*data, objective="r2_bias", central_method="mean")
    assert result.tables["evaluation"].select("score", "r2_cases").row(0) == (0, None)
    assert result.summary["optimal_n"] == 2
    assert "'cases' do not vary, so r2 is left out" in result.summary["warnings"][0]


@pytest.mark.parametrize("objective", ["mae", "wis", "r2_bias"])
def test_all_zero_channel_is_omitted_with_a_warning(objective):
    rows, oracle, likelihoods = reference.generate_calibration(12, gaps=0)
    zeros = oracle.with_columns(pl.col("oracle_value") * (pl.col("target") == "cases"))
    result = run_subset(rows, zeros, likelihoods, objective=objective)
    cases_only = run_subset(rows.filter(target="cases"), oracle, likelihoods, objective=objective)
    assert_frame_equal(result.tables["evaluation"].select("score"), cases_only.tables["evaluation"].select("score"))
    assert result.tables["evaluation"]["mae_deaths"].min() > 0
    assert "'deaths' are all 0" in result.summary["warnings"][0] and "left out" in result.summary["warnings"][0]


def test_all_observations_zero():
    data = build_calibration([1, 3], [9, 9], observed=[0, 0])
    summary = run_subset(*data).summary
    assert (summary["optimal_score"], "plain mae" in summary["warnings"][0]) == (-2, True)
    with pytest.raises(InvalidInputError, match="undefined at every size"):
        run_subset(*data, objective="r2_bias")


def test_constant_observations_still_count_for_bias():
    result = run_subset(*build_calibration([3, 5], observed=[2, 2]), objective="r2_bias")
    assert result.summary["optimal_score"] == pytest.approx(-np.log(2) / 2)


@pytest.mark.parametrize("objective", ["mae", "r2_bias"])
def test_score_is_null_for_a_size_without_predictions_for_a_channel(objective):
    rows, oracle, _ = reference.generate_calibration(13, members=2, gaps=0)
    result = run_subset(
        rows.remove(model_id="m00", target="deaths"), oracle, {"m00": 0, "m01": -1}, objective=objective
    )
    assert (result.tables["evaluation"]["score"][0], result.summary["optimal_n"]) == (None, 2)


@pytest.mark.parametrize("failed", [None, float("nan"), float("-inf")])
def test_failed_members_are_excluded_without_shifting_indices(failed):
    rows, oracle, likelihoods = reference.generate_calibration(14)
    rows = rows.remove(model_id="m01")
    result = run_subset(rows, oracle, likelihoods | {"m00": failed, "m01": 0}, seeds={"m01": 1})
    del likelihoods["m00"], likelihoods["m01"]
    expected = run_subset(rows.remove(model_id="m00"), oracle, likelihoods)
    for table in ("evaluation", "ensemble"):
        assert_frame_equal(result.tables[table], expected.tables[table])
    summary = json.loads(json.dumps(result.summary, allow_nan=False))
    assert summary["left_out"] == {"m00": "no_likelihood", "m01": "no_draws"}
    assert summary["optimal_indices"] == [int(model[1:]) for model in summary["optimal_model_ids"]]
    assert "'m01' (no draws); 'm00' (no finite likelihood)" in summary["warnings"][0]
    last = result.tables["members"].tail(2).select("rank", "weight", "left_out")
    assert last.rows() == [(None, 0, "no_likelihood"), (None, 0, "no_draws")]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "name",
    [
        pl.col("draw") + 1000,
        pl.format("run{}", "draw"),
        pl.col("draw") + 100 * pl.col("target_end_date").cast(pl.Int32),
        pl.format("{}-{}-{}", "target", "target_end_date", "draw"),
    ],
)
@pytest.mark.slow
def test_results_are_independent_of_draw_ids(name):
    rows, oracle, likelihoods = reference.generate_calibration(15, gaps=0, ids=lambda m: range(7, 10 + m % 3))
    draw_id = pl.when(pl.col("model_id") < "m05").then(name.cast(pl.String)).otherwise("output_type_id")
    renamed = (
        rows.with_columns(draw=pl.col("output_type_id").cast(int)).with_columns(output_type_id=draw_id).drop("draw")
    )
    before, after = (run_subset(frame, oracle, likelihoods, objective="wis") for frame in (rows, renamed))
    assert all(table.equals(after.tables[name]) for name, table in before.tables.items())


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("unit", [1, 1e-310, 1e307])
def test_base_weights_are_only_rescaled_within_the_top_n(unit):
    rows, oracle, likelihoods = reference.generate_calibration(16)
    shares = {model: 1 + i % 4 * 0.37 for i, model in enumerate(likelihoods)}
    base = {model: unit * share for model, share in shares.items()} | {"m03": 0}
    result = run_subset(rows, oracle, likelihoods, base_weights=base, min_n=3, objective="wis")
    del likelihoods["m03"]
    for row in result.tables["evaluation"].iter_rows(named=True):
        assert row == pytest.approx(reference.evaluate_calibration(rows, oracle, likelihoods, row["n"], "wis", shares))
    selected = np.array([shares[model] for model in result.summary["optimal_model_ids"]])
    assert result.summary["optimal_weights"] == pytest.approx(selected / selected.sum())
    assert result.summary["left_out"] == {"m03": "no_weight"}


def test_cell_without_selected_draws_is_omitted_with_a_warning():
    result = run_subset(*build_calibration([1, 2, np.nan], [9, 9, 9], observed=[1, 2, 3]))
    assert result.summary["optimal_n"] == 1
    assert set(result.tables["ensemble"]["time"]) == {0, 1}
    assert "omits 1 cell in which" in result.summary["warnings"][0]


def test_unobserved_channels():
    rows, oracle, likelihoods = reference.generate_calibration(8, gaps=0)
    result = run_subset(rows, oracle.filter(target="cases"), likelihoods)
    cases_only = run_subset(rows.filter(target="cases"), oracle, likelihoods)
    assert_frame_equal(result.tables["evaluation"], cases_only.tables["evaluation"])
    assert set(result.tables["ensemble"]["target"]) == {"cases", "deaths"}
    assert "'deaths' has no observed task" in result.summary["warnings"][0]
    with pytest.raises(InvalidInputError, match="nothing to score"):
        run_subset(rows.filter(target="deaths"), oracle.filter(target="cases"), likelihoods)


def test_hub_without_targets_has_unsuffixed_column_names():
    rows, oracle, likelihoods = reference.generate_calibration(9, targets=["cases"])
    result = run_subset(rows.drop("target"), oracle.drop("target"), likelihoods)
    assert result.tables["evaluation"].columns == ["n", "score", "ess", "r2", "bias", "mae"]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("weighting", ["saturated", "tempered"])
def test_results_are_independent_of_thread_count_and_progress_advances(weighting):
    rows, oracle, likelihoods = reference.generate_calibration(10, members=12)
    options = SubsetOptions(likelihoods=likelihoods, min_n=1, objective="wis", weighting=weighting)
    progress = []
    serial, parallel = (run_job(options, rows, oracle, runner) for runner in (Runner(1, progress.append), Runner(5)))
    assert serial.summary == parallel.summary
    assert all(table.equals(parallel.tables[name]) for name, table in serial.tables.items())
    assert progress[-1] == 1
    assert np.diff(progress).max() < 0.1


def test_a_job_stops_when_its_progress_callback_raises():
    def cancel(progress):
        if progress > 0:
            raise InterruptedError

    rows, oracle, likelihoods = reference.generate_calibration(11)
    with pytest.raises(InterruptedError):
        run_job(SubsetOptions(likelihoods=likelihoods), rows, oracle, Runner(2, cancel))
