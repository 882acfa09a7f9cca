"""Selection and exclusion of forecasts, and the quantile levels on which they are scored."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, model_importance, optimize_ensemble_subset, run_job, score
from hubscore.engine.selection.alignment import ForecastBlock, build_dense_values
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import ImportanceOptions, ScoresOptions
from tests.support.datasets import IS_FIRST_ROW, ORACLE, QUANTILES, ROWS, build_tasks_json, replace_values

LEVEL, MODEL = pl.col("output_type_id"), pl.col("model_id")
QUARTILES = QUANTILES.filter(LEVEL.is_in(["0.25", "0.5", "0.75"]))
WIS = {"metrics": ["wis"]}


def get_exclusions(rows, oracle=ORACLE, options_model=ImportanceOptions, tasks=None, **values):
    return run_job(options_model(**values), rows, oracle, tasks=tasks).tables["exclusions"]


def test_targets_with_different_levels_are_scored_independently():
    rename = pl.lit("other").alias("target")
    oracle = pl.concat([ORACLE, ORACLE.with_columns(rename)])
    both = model_importance(pl.concat([QUANTILES, QUARTILES.with_columns(rename)]), oracle)
    assert_frame_equal(both.filter(target="wk inc hosp"), model_importance(QUANTILES, ORACLE))
    assert_frame_equal(both.filter(target="other"), model_importance(QUARTILES, ORACLE).with_columns(rename))
    assert aggregate(both).columns[:2] == ["model_id", "target"]


def test_tie_between_level_sets_selects_the_larger():
    alder = QUANTILES.filter(model_id="alder-arima")
    mixed = pl.concat([QUARTILES.filter(model_id="alder-arima").with_columns(model_id=pl.lit("a-short")), alder])
    actual = score(mixed, ORACLE, **WIS).filter(model_id="alder-arima")
    assert_frame_equal(actual, score(alder, ORACLE, **WIS))


def test_levels_outside_the_most_frequent_set_are_ignored():
    mixed = pl.concat([QUARTILES.filter(MODEL != "alder-arima"), QUANTILES.filter(model_id="alder-arima")])
    assert_frame_equal(score(mixed, ORACLE, **WIS), score(QUARTILES, ORACLE, **WIS))


@pytest.mark.parametrize("bad_level", [pl.lit(None), pl.lit("0.251")])
@pytest.mark.parametrize("tasks", [None, build_tasks_json("quantile", [0.25, 0.5, 0.75])])
def test_incomplete_or_mistyped_forecast_does_not_affect_other_scores(bad_level, tasks):
    # Even in a task with only one other model.
    pair = QUANTILES.filter(MODEL.is_in(["alder-arima", "dogwood-naive"]))
    invalid = (MODEL == "alder-arima") & (pl.col("location") == "02") & (pl.col("target_end_date") == "2025-01-11")
    rows = pair.with_columns(
        pl.when(invalid & (LEVEL == "0.25")).then(bad_level).otherwise(LEVEL).alias("output_type_id")
    )
    actual = score(rows.drop_nulls("output_type_id"), ORACLE, tasks=tasks, **WIS)
    assert_frame_equal(actual, score(pair.filter(~invalid), ORACLE, **WIS))


def test_optional_levels_are_scored_if_all_complete_forecasts_have_them():
    tasks = build_tasks_json("quantile", [0.25, 0.5, 0.75], target=["wk inc hosp"])
    assert_frame_equal(score(QUANTILES, ORACLE, tasks=tasks, **WIS), score(QUANTILES, ORACLE, **WIS))
    required_only = pl.concat([QUANTILES.filter(MODEL != "dogwood-naive"), QUARTILES.filter(model_id="dogwood-naive")])
    assert_frame_equal(score(required_only, ORACLE, tasks=tasks, **WIS), score(QUARTILES, ORACLE, **WIS))


def test_most_frequent_levels_are_used_if_no_forecast_has_the_required_ones():
    tasks = build_tasks_json("quantile", [0.1, 0.5, 0.9], target=["wk inc hosp"])
    assert_frame_equal(score(QUARTILES, ORACLE, tasks=tasks, **WIS), score(QUARTILES, ORACLE, **WIS))


def test_levels_are_resolved_per_round_from_tasks_json():
    early = build_tasks_json("quantile", [0.5], reference_date=["2025-01-04"])
    late = build_tasks_json("quantile", [0.25, 0.5, 0.75], reference_date=["2025-01-11", "2025-01-18"])
    first, dropped = pl.col("reference_date") == "2025-01-04", (MODEL == "dogwood-naive") & (LEVEL != "0.5")
    actual = score(QUANTILES.filter(~dropped), ORACLE, tasks={"rounds": early["rounds"] + late["rounds"]}, **WIS)
    parts = QUANTILES.filter(first, LEVEL == "0.5"), QUANTILES.filter(~first, MODEL != "dogwood-naive")
    assert_frame_equal(actual, pl.concat([score(rows, ORACLE, **WIS) for rows in parts]))


@pytest.mark.parametrize("options", [ImportanceOptions, ScoresOptions])
def test_invalid_forecast_is_excluded_without_failing_the_job(options):
    incomplete = get_exclusions(QUANTILES.filter(~IS_FIRST_ROW), options_model=options)
    negative = get_exclusions(
        replace_values(QUANTILES, IS_FIRST_ROW, value="-3"), options_model=options, transform="log"
    )
    assert incomplete.select("model_id", "location", "reason").rows() == [("alder-arima", "02", "incomplete")]
    assert negative.join(incomplete, incomplete.columns[:-1])["reason"].to_list() == ["outside_transform"]


def test_first_applicable_exclusion_reason_is_reported():
    three_models = QUANTILES.filter(MODEL.is_in(["alder-arima", "cedar-gbm", "dogwood-naive"]))
    task = (pl.col("target_end_date") == "2025-01-11") & (pl.col("location") == "02")
    rows = replace_values(three_models, task & (LEVEL == "0.025") & (MODEL == "cedar-gbm"), value="-3").filter(
        ~IS_FIRST_ROW
    )
    shifted = {"transform": {"fun": "log_shift", "offset": 0}}
    rows = rows.with_columns(pl.col("value").cast(float).replace(0, 0.001))
    actual = get_exclusions(rows, **shifted).filter(pl.col("target_end_date").cast(str) == "2025-01-11", location="02")
    assert actual["reason"].to_list() == ["incomplete", "outside_transform", "too_few_models"]
    assert get_exclusions(rows, ORACLE.filter(~task), **shifted).filter(reason="unobserved").height == 3


def test_exclude_list_drops_rows_matching_all_conditions_of_an_entry():
    exclude = [
        {"location": ["02"], "horizon": [1]},
        {"model_id": ["cedar-gbm"], "reference_date": {"max": "2025-01-04"}},
    ]
    first_entry = (pl.col("location") == "02") & (pl.col("horizon") == "1")
    second_entry = (MODEL == "cedar-gbm") & (pl.col("reference_date") == "2025-01-04")
    assert_frame_equal(
        score(QUANTILES, ORACLE, exclude=exclude), score(QUANTILES.filter(~first_entry, ~second_entry), ORACLE)
    )
    with pytest.raises(InvalidInputError, match="at least 1 item"):
        score(QUANTILES, ORACLE, exclude=[{}])


def test_filter_exclude_and_n_last():
    def get_selected(column, **options):
        return score(QUANTILES, ORACLE, **options)[column].unique().sort().cast(str).to_list()

    rounds = QUANTILES["reference_date"].unique().sort().to_list()
    assert get_selected("reference_date", n_last=1) == rounds[-1:]
    assert get_selected("reference_date", n_last=1, exclude={"reference_date": {"min": rounds[-1]}}) == rounds[-2:-1]
    assert get_selected("horizon", filter={"horizon": ["1", 7.0]}) == ["1"]
    assert get_selected("model_id", exclude={"model_id": {"max": "d"}, "location": ["02"]}) == [
        "dogwood-naive",
        "elm-renewal",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "output_type is needed"),
        ({"filter": {"region": ["02"]}}, "unknown column 'region'"),
        ({"filter": {"model_id": ["oak"]}}, "unknown model 'oak'"),
        ({"filter": {"horizon": ["soon"]}}, "'soon' is not an integer"),
        ({"filter": {"location": ["99"]}}, "nothing to score"),
        ({"algorithm": "lomo"}, "algorithm: unknown option"),
    ],
)
def test_invalid_selection_is_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        model_importance(ROWS, ORACLE, **options)


@pytest.mark.parametrize("name", ["task", "model", "len", "rank", "index", "weight", "Age Group", "literal", "round"])
@pytest.mark.slow
def test_task_columns_may_have_any_ordinary_name(name):
    rows, oracle = (frame.rename({"location": name}) for frame in (QUANTILES, ORACLE))
    expected = aggregate(model_importance(QUANTILES, ORACLE), by="location", na_action="worst", interval=0.9)
    actual = aggregate(model_importance(rows, oracle), by=name, na_action="worst", interval=0.9)
    assert_frame_equal(actual, expected.rename({"location": name}))
    assert aggregate(score(rows, oracle), by=["model_id", name], relative="wis").height == len(expected) * 5
    best = optimize_ensemble_subset(QUANTILES, ORACLE).summary["optimal_score"]
    assert optimize_ensemble_subset(rows, oracle).summary["optimal_score"] == pytest.approx(best)


def test_locations_match_without_leading_zeros():
    unpadded = pl.col("location").str.strip_chars_start("0")
    expected = model_importance(QUANTILES, ORACLE)
    for frames in ((QUANTILES.with_columns(unpadded), ORACLE), (QUANTILES, ORACLE.with_columns(unpadded))):
        with pytest.warns(UserWarning, match="'2'"):
            assert_frame_equal(model_importance(*frames), expected)


def test_letter_case_follows_the_oracle():
    uppercase = ROWS.with_columns(pl.col("target", "output_type_id").str.to_uppercase())
    assert_frame_equal(score(uppercase, ORACLE, output_type="pmf"), score(ROWS, ORACLE, output_type="pmf"))


@pytest.mark.parametrize("model_major", [False, True])
def test_dense_values_follow_the_requested_order_and_pad_with_nan(model_major):
    def build_block(task, model, values):
        return ForecastBlock(None, (), np.array(task), np.array(model), np.array(values, float), None, None)

    blocks = [build_block([0, 0, 1, 3], [0, 1, 0, 2], [[1], [2], [3], [4]]), build_block([2], [0], [[5, 6]])]
    actual = build_dense_values(blocks, np.array([0, 2, 3]), np.array([2, 0]), model_major=model_major)
    missing = [np.nan, np.nan]
    np.testing.assert_array_equal(actual, [[missing, [1, np.nan]], [missing, [5, 6]], [[4, np.nan], missing]])
    assert (actual.swapaxes(0, 1) if model_major else actual).flags.c_contiguous
