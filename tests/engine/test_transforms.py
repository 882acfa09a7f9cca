"""Scale transforms, and values outside their domains."""

import math
from typing import get_args

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, run_job, score
from hubscore.engine.scoring.transforms import apply_transform, clamp_to_domain, invert_transform, is_outside_domain
from hubscore.schemas.options import Transform, TransformName
from tests.support.datasets import ORACLE, ROWS

REFERENCE_FUNCTIONS = {
    "log_shift": math.log,
    **{name: getattr(math, name) for name in ("sqrt", "log1p", "log", "log2", "log10")},
}
TRANSFORMS = [Transform(fun=name) for name in get_args(TransformName)] + [Transform(fun="log_shift", offset=2)]


def build_median_frames(*values):
    locations = [f"p{i}" for i in range(len(values))]
    rows = pl.DataFrame({"location": locations, "value": values}, strict=False)
    labels = {"model_id": pl.lit("a"), "output_type": pl.lit("median"), "output_type_id": None}
    return rows.with_columns(**labels), pl.DataFrame({"location": locations, "oracle_value": 100})


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_scores_inverse_and_domain(transform):
    reference = REFERENCE_FUNCTIONS[transform.fun]
    error = score(*build_median_frames(7), transform=transform)["ae_point"].item()
    assert error == pytest.approx(reference(100 + transform.offset) - reference(7 + transform.offset))
    values = np.array([-3, -2, -1, -0.5, 0, 0.5, 40])
    with np.errstate(all="ignore"):
        scaled = apply_transform(values, transform)
    inside = np.isfinite(scaled)
    np.testing.assert_array_equal(is_outside_domain(values, transform), ~inside)
    np.testing.assert_allclose(invert_transform(scaled[inside], transform), values[inside], atol=1e-12)


def test_negative_forecast_is_clamped_to_zero_if_zero_is_in_the_domain():
    with pytest.warns(UserWarning, match="raised to 0"):
        errors = score(*build_median_frames(-5, -0.5), transform="log1p")["ae_point"]
    assert errors.to_list() == pytest.approx([math.log(101), math.log(101 / 0.5)])
    exclusions = run_job({"kind": "scores", "transform": "log"}, *build_median_frames(-5, 0, 3)).tables["exclusions"]
    assert exclusions["reason"].to_list() == ["outside_transform"] * 2


@pytest.mark.parametrize(("negative", "warns"), [("p0", True), ("p1", False)])
def test_only_scored_forecasts_trigger_the_clamping_warning(negative, warns):
    """Otherwise the warning would depend on partitioning, since a part with nothing to score has no summary."""
    rows, oracle = build_median_frames(*(-5 if location == negative else 5 for location in ("p0", "p1")))
    rows = pl.concat([rows, build_median_frames(7)[0].with_columns(model_id=pl.lit("b"))])  # p1 has too few models
    summary = run_job({"kind": "importance", "transform": "sqrt"}, rows, oracle).summary
    assert summary["warnings"] == ["forecast values outside the domain of sqrt were raised to 0"] * warns


def test_clamped_quantiles_do_not_cross_and_absent_draws_stay_absent():
    values, transform = np.array([[-5, -0.5, 3], [-0.5, 0, np.nan]]), Transform(fun="log1p")
    np.testing.assert_array_equal(clamp_to_domain(values, transform, "quantile"), [[0, 0, 3], [-0.5, 0, np.nan]])
    np.testing.assert_array_equal(clamp_to_domain(values, transform, "sample"), [[0, -0.5, 3], [-0.5, 0, np.nan]])


@pytest.mark.filterwarnings("ignore:forecast values")
@pytest.mark.parametrize("algorithm", ["lomo", "lasomo"])
@pytest.mark.parametrize(
    "options",
    [
        {"output_type": "quantile"},
        {"output_type": "quantile", "agg_fun": "median"},
        {"output_type": "quantile", "ensemble_fun": "linear_pool"},
        {"output_type": "mean", "agg_fun": "geometric_mean"},
        {"output_type": "sample"},
    ],
)
def test_members_are_clamped_before_they_are_combined(options, algorithm):
    rows = ROWS.with_columns(pl.col("value").cast(float) - 30 * (pl.col("model_id") == "cedar-gbm"))
    rows = rows.filter(output_type=options["output_type"])
    assert rows["value"].min() < 0
    actual, expected = (
        model_importance(model_output, ORACLE, transform="sqrt", importance_algorithm=algorithm, **options)
        for model_output in (rows, rows.with_columns(pl.col("value").clip(0)))
    )
    assert_frame_equal(actual, expected)
