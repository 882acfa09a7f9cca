"""An ensemble is robust to unit errors, and independent of data from after its round."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import run_job
from hubscore.engine.library.jobs import build_ensemble
from hubscore.engine.runner import Runner
from tests.support.ensemble_cases import (
    IS_MEDIAN,
    LEVELS,
    build_forecasts,
    build_oracle,
    build_probability_forecasts,
    build_probability_oracle,
    build_tasks,
    build_tasks_json,
    generate_season,
    get_date,
    get_values,
    run_recipe,
)

TASKS = build_tasks()
IS_LAST_ROUND = pl.col("reference_date") == get_date(9)
RECIPES = {
    "equal": "equal",
    "median": {"agg_fun": "median"},
    "geometric": {"agg_fun": "geometric_mean"},
    "pool": {"ensemble_fun": "linear_pool"},
    "explicit": {"weights": {"best": 9, "other0": 1}},
    "explicit_median": {"weights": {"best": 9, "other0": 1}, "agg_fun": "median"},
    "single": {"weights": {"best": 1}},
    "top": {"weights": "top", "n": 1},
    "skill": "skill",
    "trained": "trained",
}
CUTOFF = get_date(18)
IS_LATER_ROUND, IS_LATER_VERSION = pl.col("reference_date") > CUTOFF, pl.col("as_of") > CUTOFF


def build_members(others, output_type="quantile", tasks=TASKS):
    return build_forecasts(tasks, output_type, best=100, **{f"other{i}": centre for i, centre in enumerate(others)})


def inject_unit_error(rows, factor, *predicates):
    return rows.with_columns(
        pl.col("value") * pl.when(pl.col("model_id") == "best", *predicates).then(factor).otherwise(1)
    )


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize(
    ("others", "where"),
    [
        ((120,), pl.col("reference_date") > get_date(4)),
        ((80, 120), IS_LAST_ROUND & (pl.col("location") == "02")),
        ((80, 90, 112, 120, 130), IS_LAST_ROUND),
    ],
)
@pytest.mark.slow
def test_unit_error_changes_no_recipe_by_more_than_a_factor_of_two(factor, others, where):
    rows = build_members(others)
    baseline, result = (
        build_ensemble(r, build_oracle(TASKS), recipes=RECIPES) for r in (rows, inject_unit_error(rows, factor, where))
    )
    ratio = result.tables["ensemble"]["value"] / baseline.tables["ensemble"]["value"]
    assert ratio.is_between(0.5, 2).all()
    assert result.summary["outliers"] == {"best": len(TASKS.filter(where))} and not baseline.summary["outliers"]
    assert any("forecasts of best are" in warning for warning in result.summary["warnings"])
    assert result.tables["outliers"]["left_out_of"].str.contains("trained").all()


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("output_type", ["mean", "median"])
def test_unit_error_in_point_forecast_is_detected(output_type, factor):
    result = build_ensemble(
        inject_unit_error(build_members((80, 120), output_type), factor, IS_LAST_ROUND), build_oracle(TASKS)
    )
    assert result.tables["ensemble"]["value"].is_between(60, 130).all() and list(result.summary["outliers"]) == ["best"]


def test_unit_error_in_one_quantile_is_detected():
    result = build_ensemble(inject_unit_error(build_members((80, 120)), 1000, pl.col("output_type_id") == "0.975"))
    assert result.tables["ensemble"]["value"].max() < 200


def test_unit_error_rounded_to_zero_is_detected():
    result = run_recipe(inject_unit_error(build_members((80, 120)), 0), weights={"best": 9, "other0": 1})
    assert get_values(result, "it", IS_MEDIAN) == pytest.approx(80)


def test_unit_error_is_detected_where_others_forecast_zero():
    is_zero_task = pl.col("location") == "01"
    others = pl.when(is_zero_task).then(0).otherwise(5)
    plausible, extreme = (
        get_values(
            run_recipe(
                build_forecasts(build_tasks(1), a=others, b=others, c=pl.when(is_zero_task).then(c).otherwise(5))
            ),
            "it",
            is_zero_task,
            IS_MEDIAN,
        )
        for c in (3, 3000)
    )
    assert plausible == pytest.approx(1) and extreme == pytest.approx(0)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_observation_or_previous_round_identifies_outlier_of_two_members(factor):
    first = build_tasks(1)
    earlier = build_oracle(first.with_columns(pl.col("target_end_date") - timedelta(weeks=3)))
    by_observation = build_ensemble(inject_unit_error(build_members((120,), tasks=first), factor), earlier)
    by_last_round = build_ensemble(inject_unit_error(build_members((120,)), factor, IS_LAST_ROUND))
    for result in (by_observation, by_last_round):
        assert result.tables["ensemble"].filter(IS_MEDIAN)["value"].is_between(100, 120.001).all()
        assert list(result.summary["outliers"]) == ["best"]


def test_both_of_two_members_are_reported_without_a_reference():
    result = build_ensemble(inject_unit_error(build_members((120,), tasks=build_tasks(1)), 1000))
    assert list(result.summary["outliers"]) == ["best", "other0"]
    assert any("best and other0 differ" in warning for warning in result.summary["warnings"])


@pytest.mark.parametrize("outlier", [10, 400, 1500])
def test_plausible_extreme_among_three_members_has_full_weight(outlier):
    result = build_ensemble(build_forecasts(TASKS, a=100, b=110, c=outlier), build_oracle(TASKS, outlier))
    assert get_values(result, "equal", IS_MEDIAN) == pytest.approx((210 + outlier) / 3)
    assert get_values(result, "trained", IS_LAST_ROUND, IS_MEDIAN) == pytest.approx(outlier, rel=0.2)
    assert not result.summary["outliers"]


def test_fixed_recipe_retains_outlier_that_causes_no_distortion():
    rows = inject_unit_error(build_members((80, 90, 120, 130)), 0.001)
    assert get_values(run_recipe(rows), "it", IS_MEDIAN) == pytest.approx(420.1 / 5)
    result = run_recipe(rows, agg_fun="median")
    assert get_values(result, "it", IS_MEDIAN) == pytest.approx(90)
    assert result.tables["outliers"]["left_out_of"].is_null().all() and list(result.summary["outliers"]) == ["best"]


def test_trained_ensemble_is_robust_to_a_mistyped_observation():
    typo = pl.when(pl.col("target_end_date") == get_date(8)).then(1e5).otherwise(100)
    result = build_ensemble(build_members((80, 90, 112, 120)), build_oracle(TASKS, typo))
    assert get_values(result, "trained", IS_LAST_ROUND, IS_MEDIAN) == pytest.approx(100, rel=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_quantiles_never_cross_and_stay_within_member_range(seed):
    rows, oracle = generate_season(seed, rounds=8)
    widths = np.random.default_rng(seed).uniform(0, 6, len(rows) // 7).repeat(7)
    centre = pl.col("value").to_physical().gather(pl.int_range(pl.len()) // 7 * 7 + 3)
    rows = rows.with_columns(value=(centre + (pl.col("value") - centre) * widths).clip(0))
    recipes = {"trained": "trained", "median": {"weights": "skill", "agg_fun": "median"}, "pool": RECIPES["pool"]}
    quantiles = build_ensemble(rows, oracle, recipes=recipes).tables["ensemble"]["value"].to_numpy().reshape(-1, 7)
    assert (np.diff(quantiles) >= 0).all() and quantiles.min() >= 0


@pytest.fixture(scope="module")
def season():
    rows, oracle = generate_season(targets=("hosp", "visits"))
    return rows, oracle, build_until_cutoff(rows, oracle)


def build_until_cutoff(rows, oracle, **options):
    result = build_ensemble(rows, oracle, recipes={n: n for n in ("equal", "top", "skill", "trained")}, **options)
    return [result.tables[name].filter(pl.col("reference_date") <= CUTOFF) for name in ("ensemble", "weights")]


def assert_tables_equal(actual, expected):
    for actual_table, expected_table in zip(actual, expected, strict=True):
        assert_frame_equal(actual_table, expected_table, check_exact=True)


@pytest.mark.slow
def test_later_forecasts_have_no_effect(season):
    rows, oracle, expected = season
    new_member = rows.filter(IS_LATER_ROUND, model_id="team-m0").with_columns(model_id=pl.lit("a-newcomer"))
    changed = pl.concat(
        [
            rows.filter(~IS_LATER_ROUND | IS_MEDIAN),
            new_member.filter(IS_MEDIAN, location="01").with_columns(location=pl.lit("06")),
        ]
    )
    changed = changed.with_columns(pl.col("value") * pl.when(IS_LATER_ROUND).then(1000).otherwise(1))
    for variant in (rows.filter(~IS_LATER_ROUND), changed):
        assert_tables_equal(build_until_cutoff(variant, oracle), expected)


@pytest.mark.slow
def test_later_observations_and_versions_have_no_effect(season):
    rows, oracle, expected = season
    tripled = oracle.with_columns(pl.col("oracle_value") * pl.when(IS_LATER_VERSION).then(3).otherwise(1))
    rewritten = oracle.unique(["target", "location", "target_end_date"]).with_columns(
        oracle_value=7.0, as_of=get_date(40)
    )
    for observed in (oracle.filter(~IS_LATER_VERSION), tripled, pl.concat([oracle, rewritten])):
        assert_tables_equal(build_until_cutoff(rows, observed), expected)


def test_versions_before_the_round_date_affect_the_round(season):
    rows, oracle, expected = season
    recent = pl.col("as_of").is_between(CUTOFF - timedelta(days=6), CUTOFF)
    changed = oracle.with_columns(pl.col("oracle_value") * pl.when(recent).then(2).otherwise(1))
    differs = (build_until_cutoff(rows, changed)[0]["value"] - expected[0]["value"]).abs() > 1e-9
    assert expected[0].filter(differs)["reference_date"].unique().to_list() == [CUTOFF]


@pytest.mark.slow
def test_unversioned_observation_is_unavailable_until_after_its_date(season):
    rows, oracle, _ = season
    final = oracle.sort("as_of").unique(["target", "location", "target_end_date"], keep="last").drop("as_of")
    assert_tables_equal(
        build_until_cutoff(rows, final), build_until_cutoff(rows, final.filter(pl.col("target_end_date") < CUTOFF))
    )


def test_later_observation_adds_no_pmf_category():
    rows = build_probability_forecasts(TASKS, "pmf", ["down", "up"], a=(0.3, 0.7), b=(0.6, 0.4))
    oracle = build_probability_oracle(TASKS, "pmf", ["up"], [1])
    new_category = oracle.with_columns(output_type_id=pl.lit("sideways"), as_of=get_date(30))
    expected, actual = (build_ensemble(rows, o) for o in (oracle, pl.concat([oracle, new_category], how="diagonal")))
    assert_frame_equal(actual.tables["ensemble"], expected.tables["ensemble"], check_exact=True)


def test_observations_in_other_units_affect_neither_training_nor_earlier_rounds():
    spec = {"output_type_id": {"required": list(LEVELS)}, "value": {"type": "double", "minimum": 0, "maximum": 1}}
    rows, config = build_forecasts(TASKS, a=0.1, b=0.2, c=0.4), build_tasks_json(TASKS, "quantile", spec)
    shares = build_oracle(TASKS, 0.1).with_columns(as_of=pl.col("target_end_date") + timedelta(days=4))
    counts = shares.with_columns(oracle_value=500.0)
    expected, only_counts, later_counts = (
        build_ensemble(rows, oracle, tasks=config)
        for oracle in (shares, counts, pl.concat([shares, counts.with_columns(as_of=get_date(30))]))
    )
    assert get_values(only_counts, "trained", IS_MEDIAN) == pytest.approx(0.2)
    assert_frame_equal(later_counts.tables["ensemble"], expected.tables["ensemble"], check_exact=True)
    assert later_counts.tables["scores"].is_empty()
    assert any("other units" in warning for warning in later_counts.summary["warnings"])


def test_as_of_reproduces_earlier_rounds(season):
    rows, oracle, expected = season
    assert_tables_equal(build_until_cutoff(rows, oracle, as_of=CUTOFF), expected)


@pytest.mark.parametrize(
    ("options", "weeks"),
    [
        ({"filter": {"reference_date": [CUTOFF]}}, [18]),
        ({"filter": {"reference_date": [get_date(2), CUTOFF]}}, [2, 18]),
        ({"n_last": 5}, [17, 18]),
        ({"exclude": {"reference_date": {"max": get_date(17)}}}, [18]),
    ],
)
def test_round_filters_select_output_rounds_but_not_training_rounds(season, options, weeks):
    rows, oracle, expected = season
    is_selected = pl.col("reference_date").is_in([get_date(week) for week in weeks])
    assert_tables_equal(build_until_cutoff(rows, oracle, **options), [table.filter(is_selected) for table in expected])


def test_targets_are_trained_independently(season):
    rows, oracle, expected = season
    actual = build_until_cutoff(rows, oracle, filter={"target": ["visits"]})
    assert_tables_equal(actual, [table.filter(target="visits") for table in expected])


def test_summary_counts_the_rows_of_the_exclusions_table():
    rows = build_members((80, 120), tasks=build_tasks(1)).filter((pl.col("model_id") != "best") | ~IS_MEDIAN)
    result = build_ensemble(rows)
    assert {reason: count for reason, count in result.summary["exclusions"].items() if count} == {"incomplete": 6}
    assert len(result.tables["exclusions"]) == 6


@pytest.mark.slow
def test_results_are_independent_of_thread_count(season):
    rows, oracle, _ = season
    serial, parallel = (run_job({"kind": "ensemble"}, rows, oracle, Runner(threads)) for threads in (1, 3))
    assert_tables_equal(serial.tables.values(), parallel.tables.values())


@pytest.mark.parametrize("other_recipes", [{}, {"equal": "equal"}])
def test_summary_reports_the_targets_in_which_trained_has_lost_to_equal(other_recipes):
    tasks = build_tasks(targets=("lost", "won"))
    oracle = build_oracle(tasks, pl.when(pl.col("target") == "won").then(100).otherwise(150))
    rows, recipes = build_forecasts(tasks, a=100, b=200, c=140), {"trained": {"weights": {"a": 1}}, **other_recipes}
    result = build_ensemble(rows, oracle, recipes=recipes, benchmark="c")
    ((target, sentence),) = result.summary["trained_losses"].items()
    assert target == "lost" and "clearly lost to equal for lost" in sentence and sentence in result.summary["warnings"]
    assert set(result.tables["backtest"]["recipe"]) == set(result.tables["scores"]["model_id"]) - {"c"} == set(recipes)


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("latest_observations", [(0,), (0, 0, 0, 0), (1e6,), (0.01,), (-1,)])
def test_outage_or_typo_does_not_select_the_unit_error_of_two_members(latest_observations, factor):
    dates = [get_date(8 - lag) for lag in range(len(latest_observations))]
    observed = pl.col("target_end_date").replace_strict(
        dates, latest_observations, default=100, return_dtype=pl.Float64
    )
    rows = inject_unit_error(build_members((120,)), factor, IS_LAST_ROUND)
    result = build_ensemble(rows, build_oracle(TASKS, observed), n_last=1)
    assert list(result.summary["outliers"]) == ["best"] and get_values(result, "equal", IS_MEDIAN) == pytest.approx(120)


@pytest.mark.parametrize("enormous", [{"x": 1e88}, {"x": 1e88, "y": 1e88}, {"x": 1e88, "y": 1e20, "b": 100}])
@pytest.mark.parametrize("has_observations", [True, False])
def test_enormous_forecasts_are_left_out_even_without_a_sound_majority(enormous, has_observations):
    result = build_ensemble(
        build_forecasts(TASKS, a=100, **enormous), build_oracle(TASKS) if has_observations else None
    )
    assert result.tables["ensemble"].filter(IS_MEDIAN)["value"].to_numpy() == pytest.approx(100, rel=0.01)
    assert set(result.summary["outliers"]) == set(enormous) - {"b"}
