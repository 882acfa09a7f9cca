"""Metrics against R's values and against their definitions."""

import math
from statistics import mean, median, pvariance, stdev

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy.special import logsumexp
from scipy.stats import iqr, norm

from hubscore.engine import aggregate, model_importance, run_job, score
from hubscore.engine.scoring.metrics import METRIC_FORMULAS, MetricInputs
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import ScoresOptions
from tests.support.datasets import ORACLE, QUANTILES, REFERENCE_DIRECTORY, ROWS, build_tasks_json

CATEGORY_ORDER = ["low", "moderate", "high", "very high"]
small_floats = st.integers(-4, 4).map(float)


def assert_matches_r(actual, name):
    expected = pl.read_csv(
        REFERENCE_DIRECTORY / f"expected/{name}.csv", schema_overrides={"location": str}, try_parse_dates=True
    )
    assert_frame_equal(
        actual.select(expected.columns), expected, check_row_order=False, check_dtypes=False, rel_tol=1e-7
    )


@pytest.mark.parametrize("output_type", ["quantile", "mean", "median", "pmf", "sample"])
def test_toy_hub_scores_match_r(output_type):
    order = {"output_type_id_order": CATEGORY_ORDER} if output_type == "pmf" else {}
    assert_matches_r(score(ROWS, ORACLE, output_type=output_type, **order), f"scores-toy-{output_type}")


def test_relative_skill_matches_r():
    actual = aggregate(score(QUANTILES, ORACLE), by=["model_id", "location"], relative="wis", baseline="birch-seir")
    assert_matches_r(actual, "scores-toy-relative")


@pytest.mark.parametrize(("output_type", "metric"), [("quantile", "wis"), ("cdf", "rps"), ("sample", "crps")])
def test_importance_and_scores_jobs_report_the_same_model_score(output_type, metric):
    options = {"output_type": output_type, "transform": None if output_type == "cdf" else "sqrt"}
    actual = model_importance(ROWS, ORACLE, **options)["score"].drop_nulls()
    np.testing.assert_allclose(actual, score(ROWS, ORACLE, **options)[metric])


def test_cdf_rps_is_the_sum_of_squares():
    rows = ROWS.filter(output_type="cdf").join(ORACLE, on=[c for c in ORACLE.columns if c != "oracle_value"])
    total = ((rows["value"].cast(float) - rows["oracle_value"].cast(float)) ** 2).sum()
    assert score(ROWS, ORACLE, output_type="cdf")["rps"].sum() == pytest.approx(total)


def test_category_order_comes_from_the_job_or_tasks_json():
    expected = score(ROWS, ORACLE, output_type="pmf", output_type_id_order=CATEGORY_ORDER)
    assert_frame_equal(score(ROWS, ORACLE, tasks=build_tasks_json("pmf", CATEGORY_ORDER), output_type="pmf"), expected)
    assert_frame_equal(score(ROWS, ORACLE, output_type="pmf"), expected.drop("rps"))
    with pytest.raises(InvalidInputError, match="rps needs the order"):
        score(ROWS, ORACLE, output_type="pmf", metrics=["rps"])
    with pytest.raises(InvalidInputError, match="lacks 'very high'"):
        score(ROWS, ORACLE, output_type="pmf", output_type_id_order=CATEGORY_ORDER[:3])


def test_metric_without_required_levels_is_null_with_a_warning():
    result = run_job(ScoresOptions(metrics=["interval_coverage_80", "interval_coverage_60"]), QUANTILES, ORACLE)
    assert result.tables["scores"].null_count().row(0)[-2:] == (0, 51)
    assert "interval_coverage_60 is null" in result.summary["warnings"][0]


def compute_metrics(output_type, values, observed, levels=()):
    forecasts = MetricInputs(np.array([values]), np.array([[observed]]), np.array(levels))
    results = {name: metric(forecasts) for name, metric in METRIC_FORMULAS[output_type].items()}
    return {name: value[0] for name, value in results.items() if value is not None}


@given(st.sampled_from([(0.25, 0.5, 0.75), (0, 0.1, 0.9, 1), (0.025, 0.25, 0.5, 0.75, 0.975)]), small_floats, st.data())
def test_quantile_metrics(levels, y, data):
    q = sorted(data.draw(st.lists(small_floats, min_size=len(levels), max_size=len(levels))))
    actual, pairs = compute_metrics("quantile", q, y, levels), list(zip(levels, q, strict=True))
    assert actual["wis"] == pytest.approx(mean(2 * ((y <= v) - t) * (v - y) for t, v in pairs))
    assert actual["overprediction"] + actual["underprediction"] + actual["dispersion"] == pytest.approx(actual["wis"])
    mirrored = compute_metrics("quantile", [-v for v in reversed(q)], -y, levels)
    assert actual["overprediction"] == pytest.approx(mirrored["underprediction"])
    if y == median(q):
        level = 0.5
    elif y < median(q):
        level = max((t for t, v in pairs if v <= y), default=0)
    else:
        level = min((t for t, v in pairs if v >= y), default=1)
    assert actual["bias"] == pytest.approx(1 - 2 * level)


def compute_reference_log_score(x, y):
    bandwidth = 1.06 * min(stdev(x), iqr(x) / 1.34) * len(x) ** -0.2 if len(x) > 1 else 0
    return math.log(len(x)) - logsumexp(norm.logpdf(y, x, bandwidth)) if bandwidth else math.nan


@given(st.lists(small_floats, min_size=1, max_size=7), small_floats)
def test_sample_metrics_with_absent_draws(x, y):
    def compute_crps(point):
        return mean(abs(a - point) for a in x) - mean(abs(a - b) for a in x for b in x) / 2

    middle, variance = median(x), pvariance(x)
    expected = {
        "crps": compute_crps(y),
        "dispersion": compute_crps(middle),
        "overprediction": (compute_crps(y) - compute_crps(middle)) * (middle > y),
        "underprediction": (compute_crps(y) - compute_crps(middle)) * (middle < y),
        "bias": 1 - 2 * mean(a < y for a in x) - mean(a == y for a in x),
        "dss": (mean(x) - y) ** 2 / variance + math.log(variance) if variance else math.nan,
        "log_score": compute_reference_log_score(x, y),
        "mad": 1.4826 * median(abs(a - middle) for a in x),
        "ae_median": abs(middle - y),
        "se_mean": (mean(x) - y) ** 2,
    }
    assert compute_metrics("sample", [*x, math.nan, math.nan], y) == pytest.approx(expected, nan_ok=True)


def test_sample_log_score_matches_r():
    # -log(mean(dnorm(y, x, bw.nrd(x)))), which is what scoringRules::logs_sample computes.
    assert compute_metrics("sample", [1, 2, 4.5, 0.5, 9], 3)["log_score"] == pytest.approx(2.22433650767408, rel=1e-12)
    assert compute_metrics("sample", [2.5, 2, 1, 3, 8], 1.5)["log_score"] == pytest.approx(1.49061681043124, rel=1e-12)


def test_scaled_skill_is_null_where_the_baseline_is_absent():
    rows = score(QUANTILES, ORACLE).filter((pl.col("model_id") != "birch-seir") | (pl.col("location") != "02"))
    actual = aggregate(rows, by=["location", "model_id"], relative="wis", baseline="birch-seir")
    assert (actual["wis_scaled_relative_skill"].is_null() == (actual["location"] == "02")).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relative": "bias"}, "not a loss"),
        ({"relative": "crps"}, "no metric 'crps'"),
        ({"relative": "wis", "by": "location"}, "must include model_id"),
        ({"relative": "wis", "baseline": "oak"}, "no model 'oak'"),
        ({"by": "wis"}, "unknown column 'wis'"),
    ],
)
def test_invalid_aggregate_options_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        aggregate(score(QUANTILES, ORACLE), **options)
