import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import optimize_ensemble_subset, run_job, score
from hubscore.engine.jobs.subset import candidate_forecasts
from hubscore.engine.jobs.subset.headline import describe_selection
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.runner import Runner
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import SubsetOptions
from tests.support import reference_subset as reference
from tests.support.datasets import replace_values, require_real_hub
from tests.support.documents import read_code_block

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Forecasts left out")

HOLDOUT_ROUND = reference.ROUNDS[5]
ROUND, TARGET_DATE, MODEL, VALUE = map(pl.col, ("reference_date", "target_end_date", "model_id", "value"))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(candidate_forecasts, "VALUES_PER_CHUNK", 150)


def run_subset(rows, oracle, **options):
    return optimize_ensemble_subset(rows, oracle, **{"min_n": 1, **options})


def get_ranking(result):
    return result.tables["members"].drop_nulls("rank")["model_id"].to_list()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("search", ["top_n", "greedy"])
@pytest.mark.parametrize(
    ("output_type", "objective", "agg_fun"),
    [
        ("quantile", "wis", "mean"),
        ("quantile", "wis", "median"),
        ("quantile", "mae", "geometric_mean"),
        ("quantile", "wis", "linear_pool"),
        ("mean", "r2_bias", "mean"),
        ("median", "mae", "median"),
    ],
)
@pytest.mark.slow
def test_matches_reference_implementation(search, output_type, objective, agg_fun):
    rows, oracle = reference.generate_hub(1, output_type)
    method = {"ensemble_fun" if agg_fun == "linear_pool" else "agg_fun": agg_fun}
    result = run_subset(rows, oracle, search=search, objective=objective, **method)
    hub = reference.ReferenceHub(rows, oracle)
    order = hub.compute_greedy_order(objective, agg_fun) if search == "greedy" else hub.candidates
    assert get_ranking(result) == order
    assert result.tables["evaluation"]["n_stand_ins"][0] > 0
    for n, row in enumerate(result.tables["evaluation"].iter_rows(named=True), 1):
        assert row == pytest.approx({"ess": n, **hub.evaluate_members(order[:n], objective, agg_fun)})
    for model, skill, coverage in result.tables["members"]["model_id", "relative_skill", "coverage"].rows():
        assert (skill, coverage) == pytest.approx((hub.skill[model], hub.coverage[model]))

    expected = hub.build_ensemble(result.summary["optimal_model_ids"], agg_fun)
    actual = reference.group_by_task(result.tables["ensemble"])
    assert actual.keys() == expected.keys() > hub.observed.keys()
    for task, values in expected.items():
        assert list(actual[task]["hubscore-ensemble"].values()) == pytest.approx(values)
    assert result.summary["in_sample"]
    assert "holdout_score" not in result.tables["evaluation"].columns


def test_scoring_the_ensemble_table_reproduces_the_optimal_score():
    rows, oracle = reference.generate_hub(2, gaps=0.1)
    result = optimize_ensemble_subset(rows, oracle)
    scores = score(result.tables["ensemble"], oracle).join(oracle, on=["target", "target_end_date"])
    relative = scores.group_by("target").agg(pl.mean("wis") / pl.mean("oracle_value"))
    assert -relative["wis"].mean() == pytest.approx(result.summary["optimal_score"])
    assert result.tables["evaluation"]["n"].to_list() == [4, 5, 6]


def test_stride_evaluates_a_subset_of_sizes():
    rows, oracle = reference.generate_hub(2, models=14)
    all_sizes, strided = (
        run_subset(rows, oracle, stride=stride, holdout_from=HOLDOUT_ROUND).tables["evaluation"] for stride in (1, 3)
    )
    assert {1, 4, 7, 10, 13, 14} < set(strided["n"]) < set(all_sizes["n"])
    assert_frame_equal(strided, all_sizes.join(strided, on="n", how="semi", maintain_order="left"))


@pytest.mark.parametrize("search", ["top_n", "greedy"])
def test_identical_models_are_ordered_by_name(search):
    rows, oracle = reference.generate_hub(3, models=1, gaps=0)
    copies = pl.concat(rows.with_columns(model_id=pl.lit(name)) for name in "dbeac")
    result = run_subset(copies, oracle, search=search)
    assert result.summary["optimal_model_ids"] == list("abcde")
    assert result.summary["stability_flag"]


def test_perfect_model_ranks_first_with_finite_skills():
    rows, oracle = reference.generate_hub(3, "median", gaps=0)
    rows = rows.join(oracle, on=["target", "target_end_date"])
    rows = rows.with_columns(value=pl.when(MODEL == "m4").then("oracle_value").otherwise(VALUE))
    result = run_subset(rows.drop("oracle_value"), oracle)
    assert result.summary["optimal_model_ids"] == ["m4"]
    skill = result.tables["members"]["relative_skill"].to_list()
    assert skill[0] == 0 < min(skill[1:]) and skill == sorted(skill)


def test_min_coverage():
    rows, oracle = reference.generate_hub(4, gaps=0)
    rows = rows.remove(ROUND.is_in(reference.ROUNDS[3:]), model_id="m0")
    result = run_subset(rows, oracle)
    last = result.tables["members"]["rank", "model_id", "selected", "coverage"].row(-1)
    assert last == (None, "m0", False, 12 / 30)
    assert result.summary["left_out"] == {"m0": "min_coverage"}
    assert_frame_equal(result.tables["evaluation"], run_subset(rows.filter(MODEL != "m0"), oracle).tables["evaluation"])
    assert result.summary["optimal_indices"] == [int(model[1]) for model in result.summary["optimal_model_ids"]]
    assert "m0" in get_ranking(run_subset(rows, oracle, min_coverage=0.4))
    with pytest.raises(InvalidInputError, match=r"min_coverage \(1.0\)"):
        run_subset(*reference.generate_hub(4, gaps=0.5), min_coverage=1)


@pytest.mark.parametrize(("round_", "absent"), [("latest", "m1"), (reference.ROUNDS[2], "m2")])
def test_available_in(round_, absent):
    rows, oracle = reference.generate_hub(5, gaps=0)
    rows = rows.remove(model_id="m1", reference_date=reference.ROUNDS[-1])
    rows = rows.remove(model_id="m2", reference_date=reference.ROUNDS[2])
    assert set(rows["model_id"]) - set(get_ranking(run_subset(rows, oracle, available_in=round_))) == {absent}


def test_coverage_of_one_target_is_enough():
    rows, oracle = reference.generate_hub(5, gaps=0)
    rows = rows.remove(MODEL != "m0", target="deaths").remove(reference.ROUNDS[4] < ROUND, model_id="m1")
    members = run_subset(rows, oracle).tables["members"]
    assert members["rank"].null_count() == 0
    assert dict(members["model_id", "coverage"].rows()) == {f"m{m}": 1 if m != 1 else 10 / 15 for m in range(6)}


def test_targets_are_weighted_by_task_count():
    rows, oracle = reference.generate_hub(5, "median", models=2, gaps=0)
    rows = rows.remove(reference.ROUNDS[0] < ROUND, target="deaths").join(oracle, on=["target", "target_end_date"])
    cases = pl.col("target") == "cases"
    error = pl.when(MODEL == "m0").then(pl.when(cases).then(0.2).otherwise(0.01)).when(cases).then(0.1).otherwise(0.3)
    result = run_subset(rows.with_columns(value=pl.col("oracle_value") * (1 + error)).drop("oracle_value"), oracle)
    assert result.summary["optimal_model_ids"] == ["m1"]
    assert result.summary["optimal_score"] == pytest.approx(-(15 * 0.1 + 2 * 0.3) / 17)


@pytest.mark.parametrize(("poor", "flat", "n"), [(101.05, True, 8), (101.5, False, 4)])
def test_flatness_is_relative_to_the_best_score(poor, flat, n):
    rows, oracle = reference.generate_hub(5, "median", models=8, gaps=0)
    rows = rows.with_columns(value=pl.when(MODEL < "m4").then(101.04).otherwise(poor))
    summary = run_subset(rows, oracle.with_columns(oracle_value=100), min_n=4).summary
    assert (summary["stability_flag"], summary["optimal_n"]) == (flat, n)


@pytest.mark.parametrize(("transform", "scale"), [("log1p", np.log1p), ("sqrt", np.sqrt), ("log10", np.log10)])
def test_transform_applies_to_ranks_and_scores_but_not_to_the_ensemble(transform, scale):
    rows, oracle = reference.generate_hub(13, gaps=0)
    rows = rows.filter(target="cases")
    result = run_subset(rows, oracle, transform=transform)
    model_scores = score(rows, oracle, transform=transform).group_by("model_id").agg(pl.mean("wis"))
    assert get_ranking(result) == model_scores.sort("wis")["model_id"].to_list()
    hub = reference.ReferenceHub(rows, oracle, get_ranking(result))
    size = np.mean(list(hub.observed.values()))
    for n, actual in result.tables["evaluation"]["n", "score"].rows():
        ensemble = hub.build_ensemble(hub.candidates[:n])
        losses = [
            reference.compute_wis(scale(ensemble[task]), scale(y), reference.HUB_LEVELS)
            for task, y in hub.observed.items()
        ]
        assert actual == pytest.approx(-np.mean(losses) / (scale(2 * size) - scale(size)))
    expected = np.concatenate(list(hub.build_ensemble(result.summary["optimal_model_ids"]).values()))
    assert result.tables["ensemble"]["value"].to_numpy() == pytest.approx(expected)


def test_negative_forecast_is_scored_as_zero_under_a_transform():
    rows, oracle = reference.generate_hub(13, "median", gaps=0)
    is_modified = (MODEL == "m0") & ROUND.eq(reference.ROUNDS[1])
    negative, zero = (replace_values(rows, is_modified, value=value) for value in (-5.0, 0.0))
    actual, expected = (run_subset(frame, oracle, transform="sqrt") for frame in (negative, zero))
    assert all(table.equals(expected.tables[name]) for name, table in actual.tables.items())


@pytest.mark.parametrize("method", [{"agg_fun": "median"}, {"ensemble_fun": "linear_pool"}])
@pytest.mark.slow
def test_default_method_comes_from_the_hub_config(method):
    rows, oracle = reference.generate_hub(14)
    hub = resolve_hub(rows, oracle, None)
    hub = replace(hub, inventory=replace(hub.inventory, config=replace(hub.config, ensemble=method)))
    for options, explicit_options in (({}, method), ({"agg_fun": "mean"}, {})):
        actual, expected = run_subset(hub, None, **options), run_subset(rows, oracle, **explicit_options)
        assert_frame_equal(actual.tables["evaluation"], expected.tables["evaluation"])


def test_tasks_without_a_candidate_are_excluded():
    rows, oracle = reference.generate_hub(6, gaps=0)
    result = run_subset(rows.filter((MODEL == "m0") == ROUND.eq(reference.ROUNDS[0])), oracle)
    excluded = result.tables["exclusions"].filter(reason="too_few_models")
    assert excluded["model_id", "reference_date"].rows() == [("m0", reference.ROUNDS[0])] * 4
    assert result.summary["exclusions"]["too_few_models"] == 4
    assert result.tables["ensemble"]["reference_date"].min() == reference.ROUNDS[1]


def test_quantile_levels_are_per_target():
    rows, oracle = reference.generate_hub(7, gaps=0)
    rows = rows.remove(target="deaths", output_type_id="0.5")
    result = run_subset(rows, oracle)
    levels = result.tables["ensemble"].group_by("target").agg(pl.n_unique("output_type_id"))
    assert dict(levels.rows()) == {"cases": 5, "deaths": 4}
    assert result.tables["evaluation"].select(pl.col("score", "mae_deaths").null_count()).row(0) == (0, 6)
    with pytest.raises(InvalidInputError, match=r"mae needs quantile level 0\.5"):
        run_subset(rows, oracle, objective="mae")


def test_geometric_mean_rejects_negative_values():
    rows, oracle = reference.generate_hub(7)
    with pytest.raises(InvalidInputError, match="geometric_mean"):
        run_subset(rows.with_columns(VALUE - 10), oracle, agg_fun="geometric_mean")


def test_holdout_scores_later_rounds_with_the_earlier_selection():
    rows, oracle = reference.generate_hub(8)
    result = run_subset(rows, oracle, holdout_from=HOLDOUT_ROUND, search="greedy")
    past = reference.ReferenceHub(rows.filter(TARGET_DATE < HOLDOUT_ROUND), oracle)
    later = reference.ReferenceHub(rows.filter(ROUND >= HOLDOUT_ROUND), oracle, past.candidates)
    order = past.compute_greedy_order("wis", "mean")
    evaluation, summary = result.tables["evaluation"], result.summary
    for column, hub in (("score", past), ("holdout_score", later)):
        expected = [hub.evaluate_members(order[:n])["score"] for n in evaluation["n"]]
        assert evaluation[column].to_list() == pytest.approx(expected)
    assert summary["optimal_holdout_score"] == evaluation["holdout_score"][summary["optimal_n"] - 1]
    assert summary["diagnostics_holdout_score"] == evaluation["holdout_score"][-1]
    assert (summary["n_selection_tasks"], summary["n_holdout_tasks"]) == (18, 10)
    assert (summary["in_sample"], summary["warnings"]) == (False, [])


@pytest.mark.parametrize("search", ["top_n", "greedy"])
def test_selection_is_independent_of_holdout_data(search):
    rows, oracle = reference.generate_hub(9)
    before = run_subset(rows, oracle, holdout_from=HOLDOUT_ROUND, search=search)
    best, *_, worst = get_ranking(before)
    later = (
        rows.filter(TARGET_DATE >= HOLDOUT_ROUND)
        .remove(model_id=best)
        .remove(ROUND >= HOLDOUT_ROUND, output_type_id="0.1")
    )
    later = later.with_columns(VALUE * pl.when(worst == MODEL).then(7).otherwise(100))
    new_model = later.filter(model_id=worst).with_columns(model_id=pl.lit("a-newcomer"))
    new_target = later.filter(target="cases").with_columns(target=pl.lit("beds"))
    oracle = pl.concat(
        [oracle, oracle.filter(TARGET_DATE >= HOLDOUT_ROUND, target="cases").with_columns(target=pl.lit("beds"))]
    )
    oracle = oracle.with_columns(pl.col("oracle_value") * pl.when(TARGET_DATE >= HOLDOUT_ROUND).then(7).otherwise(1))
    modified = pl.concat([rows.filter(TARGET_DATE < HOLDOUT_ROUND), later, new_model, new_target])

    after = run_subset(modified, oracle, holdout_from=HOLDOUT_ROUND, search=search)

    assert after.tables["members"].drop_nulls("rank").equals(before.tables["members"].drop_nulls("rank"))
    assert after.tables["evaluation"].drop("holdout_score").equals(before.tables["evaluation"].drop("holdout_score"))
    assert after.summary["optimal_holdout_score"] != before.summary["optimal_holdout_score"]


def test_holdout_excludes_undated_tasks_from_selection():
    rows, oracle = reference.generate_hub(10, gaps=0)
    peak = {"target": pl.lit("peak"), "target_end_date": pl.lit(None, pl.Date)}
    peaks = rows.filter(ROUND == TARGET_DATE, target="cases").with_columns(**peak)
    result = run_subset(
        pl.concat([rows, peaks]), pl.concat([oracle, oracle.head(1).with_columns(**peak)]), holdout_from=HOLDOUT_ROUND
    )
    assert result.tables["members"].equals(run_subset(rows, oracle, holdout_from=HOLDOUT_ROUND).tables["members"])
    assert "'peak' has no observed task to select on" in result.summary["warnings"][0]


def test_holdout_warns_about_missing_observations_and_leakage():
    rows, oracle = reference.generate_hub(11, gaps=0)
    unobserved = run_subset(rows, oracle.filter(TARGET_DATE < HOLDOUT_ROUND), holdout_from=HOLDOUT_ROUND)
    assert unobserved.summary["optimal_holdout_score"] is None
    assert "holdout_score is null" in unobserved.summary["warnings"][0]
    assert (
        "holdout data"
        in run_subset(rows, oracle, holdout_from=HOLDOUT_ROUND, available_in="latest").summary["warnings"][0]
    )
    assert not run_subset(rows, oracle, holdout_from=HOLDOUT_ROUND, available_in=reference.ROUNDS[4]).summary[
        "warnings"
    ]
    undated = (frame.rename({"target_end_date": "week"}) for frame in (rows, oracle))
    assert "could not compare" in run_subset(*undated, holdout_from=HOLDOUT_ROUND).summary["warnings"][0]


def test_holdout_requires_a_task_with_an_earlier_target_date():
    rows, oracle = reference.generate_hub(11, gaps=0)
    with pytest.raises(InvalidInputError, match="holdout_from: no task of an earlier round"):
        run_subset(rows.filter(TARGET_DATE > ROUND), oracle, holdout_from=reference.ROUNDS[1])


@pytest.mark.usefixtures("small_chunks")
def test_results_are_independent_of_thread_count():
    rows, oracle = reference.generate_hub(12)
    options = SubsetOptions(search="greedy", agg_fun="median", holdout_from=str(HOLDOUT_ROUND))
    serial, parallel = (run_job(options, rows, oracle, Runner(threads)) for threads in (1, 5))
    assert json.dumps(serial.summary, allow_nan=False) == json.dumps(parallel.summary)
    assert all(table.equals(parallel.tables[name]) for name, table in serial.tables.items())


@pytest.mark.slow
def test_documented_flusight_example():
    directory = require_real_hub("flusight-season")
    rows = pl.scan_parquet(directory / "model-output.parquet").filter(target="wk inc flu hosp", output_type="quantile")
    frames = rows.collect(), pl.read_csv(directory / "oracle-output.csv", infer_schema=False)
    page, heading = "docs/subset.md", "Which models should be in next week's ensemble?"
    job = json.loads(read_code_block(page, heading, "json"))
    description = describe_selection(job, optimize_ensemble_subset(*frames, **job).summary)
    assert description.split() == read_code_block(page, heading, "text").split()
    summary = optimize_ensemble_subset(*frames, **job, holdout_from="2025-02-01").summary
    assert (summary["optimal_n"], summary["diagnostics_n"]) == (9, 37)
    scores = [summary["optimal_holdout_score"], summary["diagnostics_holdout_score"]]
    assert np.round(scores, 3).tolist() == [-0.146, -0.161]
