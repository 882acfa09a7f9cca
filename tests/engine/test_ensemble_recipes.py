"""Results of each recipe of the ensemble job."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import optimize_ensemble_subset, read_hub, score
from hubscore.engine.jobs.ensemble.job import ENSEMBLE_KIND
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.partitioning import CostEstimate, PartSize
from hubscore.engine.jobs.registry import execute_job, prepare_job
from hubscore.engine.jobs.result import CompletedParts
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.library.jobs import build_ensemble, resolve_hub
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import select_forecasts
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import EnsembleOptions
from tests.support.checkouts import write_files
from tests.support.ensemble_cases import (
    IS_MEDIAN,
    TASK_COLUMNS,
    build_forecasts,
    build_oracle,
    build_probability_forecasts,
    build_probability_oracle,
    build_tasks,
    generate_season,
    get_date,
    get_values,
    get_weights,
    run_recipe,
)
from tests.support.published_hubs import TEAM_MODELS, build_published_hub

TASKS = build_tasks()
IS_LAST_ROUND = pl.col("reference_date") == get_date(9)
SIX_MODELS = {"best": 100, "low": 70, "lower": 50, "high": 140, "higher": 200, "highest": 300}


@pytest.fixture(scope="module")
def season():
    rows, oracle = generate_season()
    recipes = {name: name for name in ("equal", "top", "skill", "trained")}
    return rows, oracle, build_ensemble(rows, oracle, recipes=recipes)


@pytest.mark.parametrize(
    ("agg_fun", "of_three", "of_two"),
    [("mean", 190, 1300 / 7), ("median", 150, 100), ("geometric_mean", 100 * 2**0.7, 100 * 4 ** (2 / 7))],
)
def test_explicit_weights_are_renormalized_over_present_members(agg_fun, of_three, of_two):
    only_first = pl.when(pl.col("location") == "01").then(200)
    rows = build_forecasts(build_tasks(1, ("01", "02"), (0,)), a=100, b=only_first, c=400, unlisted=150)
    result = run_recipe(rows, weights={"a": 5, "b": 3, "c": 2}, agg_fun=agg_fun)
    assert get_values(result, "it", IS_MEDIAN) == pytest.approx([of_three, of_two])
    assert get_weights(result, "it", 0) == pytest.approx({"a": 0.5, "b": 0.3, "c": 0.2, "unlisted": 0})
    assert any("no weight for unlisted" in warning for warning in result.summary["warnings"])


def test_explicit_weights_never_fall_back_to_another_model():
    rows = build_forecasts(build_tasks(2), a=pl.when(pl.col("reference_date") == get_date(0)).then(100), b=200)
    result = run_recipe(rows, weights={"a": 1})
    assert result.tables["ensemble"]["reference_date"].unique().to_list() == [get_date(0)]
    assert any("omits the tasks" in warning for warning in result.summary["warnings"])


def test_linear_pool_is_wider_than_the_mean():
    pooled, mean = (
        get_values(run_recipe(build_forecasts(build_tasks(1), a=100, b=200), **r), "it")
        for r in ({"ensemble_fun": "linear_pool"}, {})
    )
    assert pooled[0] < mean[0] and pooled[6] > mean[6]


def test_learning_recipes_use_median_without_observations():
    result = build_ensemble(build_forecasts(TASKS, a=100, b=110, c=300))
    for recipe, centre in (("equal", 170), ("top", 110), ("trained", 110)):
        assert get_values(result, recipe, IS_MEDIAN) == pytest.approx(centre)
    assert set(result.tables["weights"].filter(recipe="trained")["method"]) == {"median"}
    assert result.tables["scores"].is_empty() and result.tables["backtest"]["ratio"].is_null().all()
    assert not any(result.summary["exclusions"].values())
    assert any("could not be trained" in warning for warning in result.summary["warnings"])


@pytest.mark.parametrize("output_type", ["quantile", "median", "mean"])
@pytest.mark.parametrize("recipe", [{"weights": "trained"}, {"weights": "skill"}, {"weights": "top", "n": 1}])
@pytest.mark.slow
def test_learning_recipes_find_the_best_member(output_type, recipe):
    result = run_recipe(build_forecasts(TASKS, output_type, **SIX_MODELS), build_oracle(TASKS), **recipe)
    actual = get_weights(result, "it", 9)
    assert max(actual, key=actual.get) == "best" and sum(actual.values()) == pytest.approx(1)
    assert get_values(result, "it", IS_LAST_ROUND, IS_MEDIAN.fill_null(True)) == pytest.approx(100, abs=5)


@pytest.mark.parametrize("recipe", [{"weights": "trained"}, {"weights": "skill"}, {"weights": "top", "n": 1}])
@pytest.mark.parametrize(
    ("output_type", "truth", "models"),
    [
        ("pmf", [0, 1, 0], {"best": (0.1, 0.8, 0.1), "overconfident": (1, 0, 0), "diffuse": (0.4, 0.3, 0.3)}),
        ("cdf", [0, 1, 1], {"best": (0.1, 0.9, 1), "overconfident": (1, 1, 1), "diffuse": (0.4, 0.5, 0.6)}),
    ],
)
def test_learning_recipes_support_probability_forecasts(output_type, truth, models, recipe):
    ids = ["1", "2", "3"]
    result = run_recipe(
        build_probability_forecasts(TASKS, output_type, ids, **models),
        build_probability_oracle(TASKS, output_type, ids, truth),
        **recipe,
    )
    assert get_weights(result, "it", 9)["best"] > 0.7
    by_task = get_values(result, "it").reshape(-1, 3)
    assert np.allclose(by_task.sum(1), 1) if output_type == "pmf" else (np.diff(by_task) >= 0).all()
    (row,) = result.tables["backtest"].to_dicts()
    assert row["ratio"] < 1 and row["log_ratio"] is None


def test_median_of_disjoint_pmfs_falls_back_to_mean():
    rows = build_probability_forecasts(build_tasks(1), "pmf", ["x", "y", "z"], a=(1, 0, 0), b=(0, 1, 0), c=(0, 0, 1))
    assert get_values(run_recipe(rows, agg_fun="median"), "it") == pytest.approx(1 / 3)


def test_skill_weight_is_sqrt_scale_relative_skill_to_power_minus_8():
    result = run_recipe(build_forecasts(TASKS, "median", a=121, b=144), build_oracle(TASKS), weights="skill")
    assert get_weights(result, "it", 9) == pytest.approx({"a": 256 / 257, "b": 1 / 257})  # errors of 1 and 2


def test_top_selects_same_members_as_subset_job_on_window(season):
    rows, oracle, result = season
    window = rows.filter(pl.col("reference_date").is_between(get_date(7), get_date(14)))
    subset = optimize_ensemble_subset(window, oracle.filter(pl.col("as_of") <= get_date(15)))
    expected = subset.summary["optimal_model_ids"]
    assert {model for model, weight in get_weights(result, "top", 15).items() if weight} == set(expected)


def test_top_pools_selected_members():
    rows = build_forecasts(TASKS, **SIX_MODELS)
    result = run_recipe(rows, build_oracle(TASKS), weights="top", ensemble_fun="linear_pool")
    selected = {model: weight for model, weight in get_weights(result, "it", 9).items() if weight}
    explicit = run_recipe(rows.filter(IS_LAST_ROUND), weights=selected, ensemble_fun="linear_pool")
    assert 4 <= len(selected) < 6
    assert get_values(result, "it", IS_LAST_ROUND) == pytest.approx(get_values(explicit, "it"))


def test_top_falls_back_to_median_where_no_selected_member_forecast():
    best = pl.when(~(IS_LAST_ROUND & (pl.col("location") == "04"))).then(100)
    result = run_recipe(build_forecasts(TASKS, best=best, a=150, b=160, c=300), build_oracle(TASKS), weights="top", n=1)
    assert get_values(result, "it", IS_LAST_ROUND, IS_MEDIAN) == pytest.approx([100, 100, 160] * 2)


def test_new_member_is_average_in_trained_and_excluded_from_top_and_skill():
    rows = build_forecasts(TASKS, **SIX_MODELS, new=pl.when(IS_LAST_ROUND).then(100))
    result = build_ensemble(rows, build_oracle(TASKS), recipes={name: name for name in ("top", "skill", "trained")})
    trained = get_weights(result, "trained", 9)
    assert trained["highest"] < trained["new"] < trained["best"]
    assert get_weights(result, "top", 9)["new"] == get_weights(result, "skill", 9)["new"] == 0


def test_rounds_before_window_are_ignored():
    early = pl.col("reference_date") < get_date(7)
    rows = build_forecasts(
        TASKS, early_best=pl.when(early).then(100).otherwise(130), late_best=pl.when(early).then(200).otherwise(100)
    )
    short, long = (
        get_weights(run_recipe(rows, build_oracle(TASKS), weights="top", n=1, window=w), "it", 9) for w in (2, 8)
    )
    assert (short["late_best"], long["early_best"]) == (1, 1)


def test_training_continues_when_hub_changes_levels():
    rows = build_forecasts(TASKS, **SIX_MODELS).filter(
        IS_LAST_ROUND | pl.col("output_type_id").is_in(["0.25", "0.5", "0.75"])
    )
    result = run_recipe(rows, build_oracle(TASKS), weights="trained")
    assert get_weights(result, "it", 9)["best"] > 0.3 and len(get_values(result, "it", IS_LAST_ROUND)) == 6 * 7


def test_uncalibrated_ensemble_can_be_rebuilt_from_weights_table(season):
    rows, _, result = season
    keys, weight = ["recipe", *TASK_COLUMNS, "output_type_id"], pl.col("weight")
    weights = result.tables["weights"].filter(pl.col("recipe") != "trained", method="mean")
    means = rows.join(weights, ["model_id", "reference_date", "target"]).group_by(keys)
    means = means.agg(rebuilt=(weight * pl.col("value")).sum() / weight.sum())
    compared = means.join(result.tables["ensemble"].rename({"model_id": "recipe"}), keys)
    assert compared["recipe"].n_unique() == 3 and np.allclose(compared["rebuilt"], compared["value"])


def test_weights_table_gives_the_overall_change_by_calibration(season):
    rows, _, result = season
    weights = result.tables["weights"].filter(recipe="trained", reference_date=get_date(15))
    members = rows.filter(IS_MEDIAN).join(weights, ["model_id", "reference_date", "target"])
    medians = members.group_by(TASK_COLUMNS).agg(((pl.col("value").sqrt().dot("weight")) / pl.sum("weight")) ** 2)
    calibrated = get_values(result, "trained", IS_MEDIAN, pl.col("reference_date") == get_date(15))
    assert weights["scale"][0] == pytest.approx(calibrated.sum() / medians["value"].sum()) != 1


def test_trained_corrects_for_upward_revisions(season):
    rows, oracle, result = season
    final = oracle.sort("as_of").unique(["location", "target_end_date"], keep="last").drop("as_of")
    revised, unrevised = (
        job.tables["weights"].filter(pl.col("reference_date") > get_date(5), recipe="trained")["scale"].mean()
        for job in (result, build_ensemble(rows, final))
    )
    assert 1.01 < revised / unrevised < 1.1**0.5


@pytest.mark.parametrize("unit", [1e-6, 1e5])
@pytest.mark.slow
def test_results_are_invariant_to_units(season, unit):
    rows, oracle, result = season
    recipes = {name: name for name in result.summary["recipes"]}
    rescaled = build_ensemble(
        rows.with_columns(pl.col("value") * unit), oracle.with_columns(pl.col("oracle_value") * unit), recipes=recipes
    )
    assert np.allclose(rescaled.tables["ensemble"]["value"] / unit, result.tables["ensemble"]["value"], rtol=1e-6)
    assert_frame_equal(*(job.tables["backtest"].drop("^log_.*$") for job in (rescaled, result)), rel_tol=1e-5)


def test_negative_values_are_combined_without_quantile_crossing(season):
    rows, oracle, _ = season
    result = build_ensemble(rows.with_columns(pl.col("value") - 150), oracle.with_columns(pl.col("oracle_value") - 150))
    quantiles = result.tables["ensemble"]["value"].to_numpy().reshape(-1, 7)
    assert quantiles.min() < 0 and (np.diff(quantiles) >= 0).all()
    assert result.tables["backtest"].filter(recipe="trained")["ratio"].item() < 1
    assert result.tables["backtest"]["log_ratio"].is_null().all()


def test_scores_and_backtest_match_scores_job(season):
    rows, oracle, _ = season
    benchmark = rows.filter(model_id="team-m2")
    result = build_ensemble(rows, oracle, benchmark="team-m2", exclude={"model_id": ["team-m2"]})
    assert "team-m2" not in result.summary["models"]
    all_rows = pl.concat([result.tables["ensemble"], benchmark])
    assert_frame_equal(result.tables["scores"], score(all_rows, oracle), check_row_order=False)
    row = result.tables["backtest"].filter(recipe="trained").row(0, named=True)
    for name, transform in (("ratio", None), ("log_ratio", {"fun": "log_shift", "offset": row["log_offset"]})):
        scores = score(all_rows, oracle, transform=transform)
        joined = scores.filter(model_id="trained").join(scores.filter(model_id="team-m2"), TASK_COLUMNS)
        assert row[name] == pytest.approx(joined["wis"].sum() / joined["wis_right"].sum())
    assert (row["n_tasks"], row["n_rounds"]) == (len(joined), 22)
    assert row["interval_coverage_50"] == pytest.approx(joined["interval_coverage_50"].mean())
    assert row["benchmark_interval_coverage_95"] == pytest.approx(joined["interval_coverage_95_right"].mean())
    assert row["lower"] < row["ratio"] < row["upper"] and row["log_lower"] < row["log_ratio"] < row["log_upper"]


@pytest.mark.slow
def test_merged_parts_match_unpartitioned_job_within_estimated_rows(season):
    hub = resolve_hub(*season[:2], None)
    options, selection = prepare_job(EnsembleOptions(), hub)
    expected, counts = execute_job(options, selection, Runner()), TaskCounts.from_inventory(selection.inventory)
    estimate = CostEstimate.from_parts(ENSEMBLE_KIND.plan_parts(options, counts, hub, PartSize(4, 2**28)))
    assert estimate.rows >= len(expected.tables["ensemble"])
    partitions = (counts.rounds[:1], counts.rounds[1:19], counts.rounds[19:])
    parts = [ENSEMBLE_KIND.run(options, select_forecasts(hub, options, rounds), Runner()) for rounds in partitions]
    merged = ENSEMBLE_KIND.merge_parts(
        options, CompletedParts([p.summary for p in parts], lambda n: (p.tables[n] for p in parts))
    )
    for name, table in expected.tables.items():
        chunks = [merged.tables[name]] if name in merged.tables else [part.tables[name] for part in parts]
        assert_frame_equal(pl.concat(chunks), table, check_exact=True)
    assert merged.summary.items() <= expected.summary.items()


def test_equal_is_default_benchmark_even_if_not_a_requested_recipe():
    result = run_recipe(build_forecasts(TASKS, **SIX_MODELS), build_oracle(TASKS), weights="trained")
    assert set(result.tables["scores"]["model_id"]) == {"it", "equal"}
    assert set(result.tables["ensemble"]["model_id"]) == set(result.tables["weights"]["recipe"]) == {"it"}
    assert result.tables["backtest"].select("recipe", "benchmark", "log_offset").rows() == [("it", "equal", 1)]


def test_equal_is_the_published_ensemble_with_each_rounds_method_and_its_outliers(tmp_path):
    hub = read_hub(write_files(tmp_path, build_published_hub([("median", TEAM_MODELS), ("mean", TEAM_MODELS), None])))
    result = build_ensemble(hub, recipes={"equal": "equal"})
    assert result.tables["weights"].unique("reference_date", maintain_order=True)["method"][:2].to_list() == [
        "median",
        "mean",
    ]

    last = max(tmp_path.glob("model-output/ant-a/*"))
    rows = pl.read_csv(last, infer_schema=False)
    for factor, expected in ((1e3, "mean"), (1e88, "equal, mean")):
        rows.with_columns(pl.col("value").cast(pl.Float64) * factor).write_csv(last)
        result = build_ensemble(read_hub(tmp_path), recipes={"equal": "equal", "mean": {"agg_fun": "mean"}})
        assert set(result.tables["outliers"]["left_out_of"]) == {expected}


def test_latest_season_trains_on_the_one_before_and_heads_the_headline():
    later = build_tasks(3).with_columns(pl.col(pl.Date).dt.offset_by("52w"))
    tasks = pl.concat([TASKS, later])
    rows, oracle = build_forecasts(tasks, **SIX_MODELS), build_oracle(tasks)
    result, latest = build_ensemble(rows, oracle), build_ensemble(rows, oracle, season="latest")
    assert_frame_equal(
        latest.tables["weights"], result.tables["weights"].filter(pl.col("reference_date") > get_date(9))
    )
    season, overall, *_ = ENSEMBLE_KIND.build_headline(FinishedJob({}, result.summary, result.tables.__getitem__))
    assert "Season 2026" in season.text and "all of the job's rounds" in overall.text
    assert season.table["ratio"].to_list() == pytest.approx(latest.tables["backtest"]["ratio"].to_list())


def test_hub_without_rounds_or_targets_is_one_untrained_round():
    result = build_ensemble(build_forecasts(build_tasks(1), a=100, b=110, c=300).drop("reference_date", "target"))
    assert get_values(result, "trained", IS_MEDIAN) == pytest.approx(110)
    assert result.summary["latest_round"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipes": {"x": {"weights": {"nobody": 1}}}}, "unknown model 'nobody'"),
        ({"recipes": {"x": {"weights": {"a": 0}}}}, "above 0"),
        ({"recipes": {"x": {"weights": {"a": -1}}}}, "greater than or equal to 0"),
        ({"recipes": {"x": {"weights": "skill", "n": 3}}}, "n applies only to"),
        ({"recipes": {"x": {"window": 3}}}, "window applies only to"),
        ({"recipes": {"x": {"ensemble_fun": "linear_pool"}}}, "recipe x: .*linear_pool"),
        ({"recipes": {"../x": "equal"}}, "must start with a letter"),
        ({"recipes": {}}, "at least 1"),
        ({"benchmark": "nobody"}, "neither a recipe"),
        ({"benchmark": "a", "recipes": {"a": "equal"}}, "Rename it"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        build_ensemble(build_forecasts(build_tasks(1), "median", a=1, b=2), **options)


def test_lookback_cost_limits_the_number_of_parts(season):
    hub = resolve_hub(*season[:2], None)
    options, selection = prepare_job(EnsembleOptions(), hub)
    counts = TaskCounts.from_inventory(selection.inventory)
    assert len(ENSEMBLE_KIND.plan_parts(options, counts, hub, PartSize(1e-6, 2**28))) <= 4
