"""Calibration of the recipe `trained`: its signals, its bounds, and the script that fits it."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy.special import ndtri

from hubscore.engine.jobs.ensemble import calibration
from hubscore.engine.jobs.ensemble.coefficients import SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS
from hubscore.engine.jobs.ensemble.quantile_shape import QuantileShape
from hubscore.engine.library.jobs import build_ensemble
from scripts import fit_calibration
from tests.support.ensemble_cases import (
    IS_MEDIAN,
    build_forecasts,
    build_oracle,
    build_tasks,
    generate_season,
    get_date,
    get_values,
    get_weights,
    run_recipe,
)

pytestmark = pytest.mark.filterwarnings("error")

TASKS = build_tasks(6)
IS_LAST_ROUND, IS_LAST_OBSERVED = pl.col("reference_date") == get_date(5), pl.col("target_end_date") == get_date(4)
MEMBERS = {"a": 90, "b": 100, "c": 112}


@pytest.fixture
def get_last_signals(monkeypatch):
    """Return a function that builds the last round, and returns the signals that calibrated it."""
    recorded, compute_signals = [], calibration.compute_signals
    monkeypatch.setattr(calibration, "compute_signals", lambda *a: recorded.append(compute_signals(*a)) or recorded[-1])

    def build_last_round(rows, oracle):
        build_ensemble(rows, oracle, recipes={"trained": "trained"}, n_last=1)
        return recorded.pop()

    return build_last_round


def test_trained_weight_is_shrunk_skill_to_power_minus_5():
    """On the square-root scale the errors are 1, 2 and 4, and that of the median is 2."""
    tasks = build_tasks(2, horizons=(0,))
    result = run_recipe(build_forecasts(tasks, "median", a=121, b=144, c=196), build_oracle(tasks), weights="trained")
    expected = ((np.array([0.5, 1, 2]) + 0.5 * 1.25) / 1.5) ** -5
    assert list(get_weights(result, "it", 1).values()) == pytest.approx(expected / expected.sum())


def test_series_signals_match_their_definitions(get_last_signals):
    """All members forecast 100. The last week's root is 11 in two locations and 8 in the third, after 10 throughout."""
    last = pl.when(pl.col("location") == "04").then(64).otherwise(121)
    oracle = build_oracle(TASKS, pl.when(IS_LAST_OBSERVED).then(last).otherwise(100))
    rows = build_forecasts(TASKS, a=100, b=100)
    shift = get_last_signals(rows, oracle).shift
    roots = np.sqrt(get_values(run_recipe(rows.filter(IS_LAST_ROUND)), "it")[:7])
    width = (roots[5] - roots[1]) * ndtri(0.9) / ndtri(0.95) / (3 / 4)  # three series give 3/4 of each signal
    assert shift["last_observation"] * width == pytest.approx([1, 1, -2] * 2)
    assert shift["growth"] == pytest.approx(0) and shift["last_miss"] == pytest.approx(0)
    assert np.sign(shift["local_trend"]).tolist() == [1, 1, -1] * 2

    shift = get_last_signals(rows, build_oracle(TASKS, pl.when(IS_LAST_OBSERVED).then(121).otherwise(100))).shift
    expected = np.log(1.1) * 10 * np.repeat([1, 2], 3) / width
    assert shift["growth"] == pytest.approx(expected) and shift["acceleration"] == pytest.approx(expected)
    assert shift["last_miss"] == pytest.approx(expected / np.sqrt(np.repeat([1, 2], 3)))


def test_revision_signal_is_specific_to_the_revised_series(get_last_signals):
    first = build_oracle(TASKS, pl.when(pl.col("location") == "02").then(81.0).otherwise(100))
    oracle = pl.concat(
        rows.with_columns(as_of=pl.col("target_end_date") + timedelta(days=lag))
        for rows, lag in ((first, 4), (build_oracle(TASKS), 11))
    )
    assert (
        np.sign(get_last_signals(build_forecasts(TASKS, **MEMBERS), oracle).shift["revision"]).tolist() == [0, 1, 0] * 2
    )


def test_delayed_observations_stretch_but_do_not_shift(get_last_signals):
    signals = get_last_signals(build_forecasts(TASKS, **MEMBERS), build_oracle(TASKS, 130).filter(~IS_LAST_OBSERVED))
    assert not np.any(list(signals.shift.values())) and signals.stretch["missing_observation"].all()


def test_negative_horizons_are_not_calibrated_and_give_no_signal(get_last_signals):
    tasks = build_tasks(6, horizons=(-1, 0, 1))
    rows, oracle = build_forecasts(tasks, a=100, b=100), build_oracle(tasks, 120)
    actual, expected = (get_last_signals(r, oracle) for r in (rows, rows.filter(pl.col("horizon") >= 0)))
    for name, signal in (actual.shift | actual.stretch).items():
        assert signal == pytest.approx([0, 0, 0, *(expected.shift | expected.stretch)[name]]), name


@pytest.mark.parametrize("gap_weeks", [3, 30])
@pytest.mark.parametrize("final_observation", [2, 50])
def test_miss_before_a_break_does_not_move_the_next_median(gap_weeks, final_observation):
    new_tasks = build_tasks(1).with_columns(pl.col(pl.Date) + timedelta(weeks=6 + gap_weeks))
    rows = pl.concat([build_forecasts(TASKS, a=10, b=10), build_forecasts(new_tasks, a=400, b=400)])
    oracle = build_oracle(
        TASKS, pl.when(pl.col("target_end_date") >= get_date(5)).then(final_observation).otherwise(10)
    )
    assert get_values(build_ensemble(rows, oracle, n_last=1), "trained", IS_MEDIAN) == pytest.approx(400)


@pytest.mark.parametrize("where", [pl.lit(True), pl.col("location") == "01"])
@pytest.mark.parametrize("observation", [0, -50, 1e6, 1e88])
def test_impossible_observation_barely_moves_the_ensemble(observation, where):
    oracle = build_oracle(TASKS, pl.when(IS_LAST_OBSERVED & where).then(float(observation)).otherwise(100))
    result = build_ensemble(build_forecasts(TASKS, **MEMBERS), oracle, n_last=1)
    assert get_values(result, "trained", IS_MEDIAN) == pytest.approx(100, rel=0.03)


def test_hub_without_target_dates_is_stretched_around_the_same_median():
    tasks = build_tasks(6, horizons=(0,))
    oracle = tasks.select("reference_date", "horizon", "location", oracle_value=160.0, as_of="target_end_date")
    result = build_ensemble(build_forecasts(tasks, a=100, b=100).drop("target_end_date"), oracle, n_last=1)
    assert get_values(result, "trained", IS_MEDIAN) == pytest.approx(100)
    assert result.tables["weights"].filter(recipe="trained")["n_training_tasks"].min() > 0
    assert (np.abs(get_values(result, "trained") - 100) <= np.abs(get_values(result, "equal") - 100) * 3.5 + 1e-9).all()


@pytest.mark.parametrize("levels", [["0.5"], ["0.5", "0.75"], ["0.25", "0.75"], ["0.025", "0.5", "0.975"]])
def test_any_levels_give_ordered_quantiles_in_one_location(levels):
    rows, oracle = generate_season(rounds=6)
    rows = rows.filter(pl.col("output_type_id").is_in(levels), location="01")
    quantiles = get_values(build_ensemble(rows, oracle), "trained").reshape(-1, len(levels))
    assert len(quantiles) == 12 and (quantiles > 0).all() and (np.diff(quantiles) >= 0).all()


def test_forecasts_of_zero_stay_zero():
    result = build_ensemble(build_forecasts(TASKS, a=0, b=0, c=0), build_oracle(TASKS, 0))
    assert get_values(result, "trained").tolist() == [0] * 7 * len(TASKS)


@pytest.mark.parametrize("seed", range(5))
def test_extreme_signals_keep_quantiles_ordered_and_within_bounds(seed):
    rng, levels = np.random.default_rng(seed), np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    ensemble = QuantileShape(np.sort(rng.gamma(2, 2, (500, 5))), levels)
    terms = (rng.choice([-1.5, 1.5], (500, len(named))) for named in (SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS))
    inputs = calibration.CalibrationInputs(ensemble, next(terms), next(terms), (0, 900))
    values = calibration.apply_coefficients(inputs, SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS)
    assert (np.diff(values) >= 0).all() and values.min() >= 0 and values.max() <= 900
    assert (np.abs(np.sqrt(values[:, 2]) - ensemble.centre) <= ensemble.width * (1 + 1e-9)).all()


def test_script_fits_coefficients_that_correct_a_bias_shared_by_hubs(tmp_path):
    for seed, name in enumerate(["north-2024", "south-2025"]):
        rows, oracle = generate_season(seed, rounds=10)
        (directory := tmp_path / name).mkdir()
        rows.with_columns(pl.col("value") * 0.8).write_parquet(directory / "model-output.parquet")
        oracle.rename({"oracle_value": "observation"}).write_parquet(directory / "time-series.parquet")
        (directory / "hub.json").write_text(json.dumps({"published": "team-m3", "non_members": ["team-m3"]}))
    all_series = [fit_calibration.read_series(path) for path in sorted(tmp_path.iterdir())]
    zeros = np.zeros(len(SHIFT_COEFFICIENTS) + len(STRETCH_COEFFICIENTS))
    uncalibrated = np.array([fit_calibration.score_series(series, zeros) for series in all_series])
    left_out = fit_calibration.cross_validate(all_series, fit_calibration.Series.get_hub)
    assert (left_out[:, :2] < uncalibrated[:, :2]).all()
    namespace, values = {}, fit_calibration.fit_coefficients(all_series)
    exec(fit_calibration.format_module(values), namespace)
    assert [*namespace["SHIFT_COEFFICIENTS"].values(), *namespace["STRETCH_COEFFICIENTS"].values()] == values.tolist()
