"""The importance job on data frames: agreement with R, the result's shape, and option validation."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, run_job
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import ImportanceOptions
from tests.support.datasets import REFERENCE_DIRECTORY, TOY_DIRECTORY

pytestmark = pytest.mark.filterwarnings("error")

TASK_COLUMNS = ["reference_date", "horizon", "location", "target_end_date", "target"]
PERM_BASED = {"importance_algorithm": "lasomo", "subset_wt": "perm_based"}
ALGORITHMS = {"lomo": {}, "lasomo-equal": {"importance_algorithm": "lasomo"}, "lasomo-perm": PERM_BASED}
ENSEMBLES = {"mean": {}, "median": {"agg_fun": "median"}, "pool": {"ensemble_fun": "linear_pool"}}
R_CASES = {
    f"{group}-toy-{output_type}-{ensemble}-{name}": {
        "output_type": output_type,
        **ENSEMBLES[ensemble],
        **algorithm,
    }
    for group, output_type, ensembles in [
        ("core", "quantile", ("mean", "median")),
        ("pool", "quantile", ("pool",)),
        ("types", "mean", ("mean", "median", "pool")),
        ("types", "median", ("mean", "median")),
        ("types", "pmf", ("mean", "pool")),
    ]
    for ensemble in ensembles
    for name, algorithm in ALGORITHMS.items()
} | {
    "types-toy-median-geometric": {"output_type": "median", "agg_fun": "geometric_mean", **PERM_BASED},
    "types-toy-pmf-floor": {"output_type": "pmf", "min_log_score": -1, **PERM_BASED},
}


@pytest.fixture(scope="module")
def toy():
    return [pl.read_csv(TOY_DIRECTORY / f"{name}-output.csv", infer_schema=False) for name in ("model", "oracle")]


def build_point_task(values, output_type="median"):
    """Return forecasts and oracle for one task, with observation 1 and one model per value."""
    models = [f"m{i:02}" for i in range(len(values))]
    rows = pl.DataFrame({"model_id": models, "value": np.array(values, float)})
    rows = rows.with_columns(location=pl.lit("a"), output_type=pl.lit(output_type), output_type_id=None)
    return rows, pl.DataFrame({"location": ["a"], "oracle_value": [1.0]})


@pytest.mark.parametrize("case", R_CASES)
@pytest.mark.slow
def test_values_match_r(toy, case):
    expected = pl.read_csv(REFERENCE_DIRECTORY / f"expected/{case}.csv", infer_schema=False).sort(
        "model_id", *TASK_COLUMNS
    )
    rows = (
        model_importance(*toy, **R_CASES[case])
        .cast(dict.fromkeys(TASK_COLUMNS, pl.String))
        .sort("model_id", *TASK_COLUMNS)
    )
    assert_frame_equal(rows.select("model_id", *TASK_COLUMNS), expected.select("model_id", *TASK_COLUMNS))
    expected_values = expected["importance"].cast(pl.Float64).to_numpy()
    # R's pool is a grid of 10,000 points a model.
    tolerance = 0.01 if case.startswith("pool") else 1e-10
    assert_allclose(
        rows["importance"].to_numpy(), expected_values, atol=tolerance * np.nanmean(np.abs(expected_values))
    )


def test_table_has_a_row_for_every_task_and_model(toy):
    result = run_job(ImportanceOptions(output_type="sample", **PERM_BASED), *toy)
    rows, summary = result.tables["importance"], result.summary
    value_columns = ["importance", "std_error", "score"]
    assert rows.columns[0] == "model_id"
    assert rows.columns[-5:] == ["output_type", *value_columns, "ensemble_score"]
    assert rows["model_id"].to_list() == summary["models"] * summary["n_tasks"]
    is_missing = rows["importance"].is_null()
    assert is_missing.any()
    assert all(rows[name].is_null().equals(is_missing) for name in value_columns)
    assert rows["ensemble_score"].is_finite().sum() == len(rows)
    assert summary["metric"] == "crps"
    assert [(entry["route"], entry["n_tasks"]) for entry in summary["routes"]] == [("closed_form", summary["n_tasks"])]


def test_sampled_values_are_independent_of_filters_and_column_order(toy):
    forecasts, oracle = toy
    options = {"output_type": "quantile", "method": "sampled", **PERM_BASED}
    expected = model_importance(forecasts, oracle, **options).filter(location="02").drop_nulls("importance")
    actual = model_importance(forecasts[:, ::-1], oracle, filter={"location": ["02"]}, **options)
    actual = actual.drop_nulls("importance").select(expected.columns)
    assert_frame_equal(actual, expected, check_row_order=False, check_exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_type": "median", "ensemble_fun": "linear_pool"}, "ensemble_fun: medians"),
        ({"output_type": "mean", "ensemble_fun": "linear_pool", "agg_fun": "median"}, "agg_fun.*linear_pool"),
        ({"output_type": "sample", "agg_fun": "median"}, "agg_fun.*samples"),
        ({"output_type": "pmf", "transform": "sqrt"}, "transform"),
    ],
)
def test_incompatible_options_are_rejected(toy, options, message):
    with pytest.raises(InvalidInputError, match=message):
        model_importance(*toy, **options)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (build_point_task(range(33)), {"method": "exact", **PERM_BASED}, "exact reaches 32 models.*33.*sampled"),
        (
            build_point_task(range(25)),
            {"method": "exact", "transform": "sqrt", **PERM_BASED},
            "exact reaches 24 models",
        ),
        (build_point_task([2, -3]), {"agg_fun": "geometric_mean"}, "geometric_mean.*-3"),
        (build_point_task([2, 1e200], "mean"), {}, r"overflow.*1e\+200"),
    ],
)
def test_forecasts_beyond_limits_are_rejected(frames, options, message):
    with pytest.raises(InvalidInputError, match=message):
        model_importance(*frames, **options)


def test_weights_are_applied_and_unweighted_models_are_excluded():
    """The mean of 2 and 6, weighted 3 to 1, is 3, and its error is 2."""
    result = run_job(ImportanceOptions(weights={"m00": 3, "m01": 1, "m02": 0}), *build_point_task([2, 6, 50, 90]))
    rows = result.tables["importance"].select("model_id", "importance", "ensemble_score")
    assert rows.rows() == [("m00", pytest.approx(3), 2), ("m01", pytest.approx(-1), 2)]
    assert [warning for warning in result.summary["warnings"] if "weights" in warning] == [
        "weights: m03 has no weight and is excluded"
    ]


def test_equal_weights_use_exact_strategies():
    frames, options = build_point_task(range(40)), {"agg_fun": "median", **PERM_BASED}
    weights = {f"m{i:02}": 0.3 for i in range(40)}
    assert_frame_equal(model_importance(*frames, weights=weights, **options), model_importance(*frames, **options))


@pytest.mark.parametrize("agg_fun", ["mean", "median", "geometric_mean"])
def test_dominant_weight_causes_no_precision_loss(agg_fun):
    rows = model_importance(
        *build_point_task([2, 6, 6]), agg_fun=agg_fun, weights={"m00": 1e300, "m01": 1e-300, "m02": 1e-300}
    )
    assert_allclose(rows["importance"], [4, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"m00": 1, "m01": -1}}, "weights.*m01"),
        ({"weights": {"m00": 1, "m01": float("nan")}}, "weights.*m01"),
        ({"weights": {"m00": 1, "m01": 0}}, "at least two"),
        ({"weights": {"m00": 1, "typo": 1}}, "unknown model 'typo'"),
        ({"weights": {"m00": 1, "m01": 1}, "exclude": {"model_id": ["m00"]}}, "at least two of the selected"),
    ],
)
def test_invalid_weights_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        model_importance(*build_point_task([2, 6, 9]), **options)
