"""Compositional targets are combined, weighted and judged as whole compositions."""

import numpy as np
import polars as pl
import pytest

from hubscore.engine.library.jobs import build_ensemble
from tests.support.ensemble_cases import build_tasks, build_tasks_json, get_values

CLADES = ["24A", "25B", "other"]
TASKS = build_tasks(4, horizons=(0,)).join(pl.DataFrame({"clade": CLADES}), how="cross", maintain_order="left_right")
RECIPES = {name: name for name in ("equal", "top", "skill", "trained")} | {
    "median": {"agg_fun": "median"},
    "geometric": {"agg_fun": "geometric_mean"},
}
MEMBERS = {"a": (0.001, 0.599, 0.4), "b": (0.002, 0.298, 0.7), "c": (0.3, 0.5, 0.2)}


def build_rows(proportions, name="value"):
    values = pl.col("clade").replace_strict(CLADES, proportions, return_dtype=pl.Float64)
    return TASKS.with_columns(values.alias(name)).drop_nulls(name)


def build_compositions(members, **options):
    config = build_tasks_json(TASKS, "mean", {"output_type_id": {"required": None}, "value": {"type": "double"}})
    metadata = {"target_id": "hosp", "target_keys": {"target": "hosp"}, "target_type": "compositional"}
    config["rounds"][0]["model_tasks"][0]["target_metadata"] = [metadata]
    rows = pl.concat(build_rows(values).with_columns(model_id=pl.lit(name)) for name, values in members.items())
    rows = rows.with_columns(output_type=pl.lit("mean"), output_type_id=pl.lit(None, pl.String))
    oracle = build_rows((0.1, 0.5, 0.4), "oracle_value").drop("reference_date", "horizon")
    return build_ensemble(rows, oracle, tasks=config, **{"recipes": RECIPES} | options)


def get_totals(result):
    return result.tables["ensemble"].group_by("model_id", "reference_date", "location").agg(pl.sum("value"))["value"]


@pytest.mark.parametrize("members", [MEMBERS, {"a": (1, 0, 0), "b": (0, 1, 0), "c": (0, 0, 1)}])
def test_every_recipe_sums_to_one_and_a_rare_category_is_no_outlier(members):
    result = build_compositions(members)
    assert get_totals(result).to_list() == pytest.approx([1] * 12 * len(RECIPES)) and not result.summary["outliers"]
    assert get_values(result, "equal") == pytest.approx(np.tile(np.mean(list(members.values()), 0), 12))


@pytest.mark.parametrize("others", ["a", "abc"])
def test_composition_in_percent_is_left_out_whole(others):
    members = {name: MEMBERS[name] for name in others}
    result, expected = build_compositions(members | {"percent": (0.1, 59.9, 40)}), build_compositions(members)
    assert result.summary["outliers"] == {"percent": len(TASKS)}
    assert get_values(result, "equal") == pytest.approx(get_values(expected, "equal"))


def test_member_that_omits_a_category_is_left_out_whole():
    result = build_compositions(MEMBERS | {"partial": (None, 0.5, 0.5)})
    assert get_values(result, "equal") == pytest.approx(get_values(build_compositions(MEMBERS), "equal"))


def test_sums_are_one_where_every_member_omits_a_category():
    result = build_compositions({"a": (None, 0.5, 0.5), "b": (0.2, None, 0.8)})
    assert get_totals(result).to_numpy() == pytest.approx(1)


def test_filtered_categories_are_not_rescaled_to_one():
    result = build_compositions(MEMBERS, filter={"clade": ["25B"]})
    assert get_values(result, "equal") == pytest.approx((0.599 + 0.298 + 0.5) / 3)
