import polars as pl
import pytest

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.subset.options import resolve_subset_options
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import SubsetOptions
from tests.support.reference_subset import ROUNDS

LIKELIHOODS = {"a": -1.0, "b": -2.0}


def resolve_options(output_type, round_column="reference_date", **options):
    """Resolve `options` against an inventory, as on job submission. The hub's model c is not selected."""
    inventory = pl.DataFrame({"model_id": ["a", "b"], "reference_date": ROUNDS[:2], "target": ["cases", "seen"]})
    config = HubConfig(columns={"target": "text"}, round_column=round_column)
    selected = Inventory(inventory.with_columns(output_type=pl.lit(output_type)), config, frozenset("abc"))
    defaults = {"likelihoods": LIKELIHOODS} if output_type == "sample" else {}
    return resolve_subset_options(SubsetOptions.from_dict(defaults | options), selected)


@pytest.mark.parametrize(
    ("output_type", "defaults"),
    [
        ("sample", (30, "mae", "saturated", "median", None, None)),
        ("quantile", (4, "wis", "equal", "median", "mean", 0.5)),
        ("mean", (4, "mae", "equal", "mean", "mean", 0.5)),
        ("median", (4, "mae", "equal", "median", "mean", 0.5)),
    ],
)
def test_defaults_depend_on_output_type_and_resolution_is_idempotent(output_type, defaults):
    options = resolve_options(output_type)
    names = ("min_n", "objective", "weighting", "central_method", "agg_fun", "min_coverage")
    assert tuple(getattr(options, name) for name in names) == defaults
    assert resolve_options(output_type, **options.model_dump(mode="json", exclude={"output_type"})) == options


def test_likelihoods_may_name_models_that_the_filter_drops():
    assert resolve_options("sample", likelihoods={**LIKELIHOODS, "c": 0}).likelihoods["c"] == 0


@pytest.mark.parametrize(
    ("output_type", "options", "cause"),
    [
        ("pmf", {}, "not pmf"),
        ("cdf", {}, "not cdf"),
        ("sample", {"likelihoods": None}, "likelihoods: sample output needs"),
        ("sample", {"likelihoods": {"a": 0}}, "missing value for model 'b'"),
        ("sample", {"likelihoods": {"a": 0, "b": "high"}}, "likelihoods.b"),
        ("sample", {"likelihoods": {"a": None, "b": None, "z": 0}}, "every member is left out"),
        ("sample", {"base_weights": {"a": 1}}, "base_weights: missing value for model 'b'"),
        ("sample", {"base_weights": {"a": 1, "b": -1}}, "base_weights.b"),
        ("sample", {"base_weights": {"a": 1, "b": 1, "z": 1}}, "base_weights: unknown model 'z'"),
        ("sample", {"base_weights": {"a": 1, "b": 1}, "weighting": "equal"}, "cannot be combined"),
        ("sample", {"transform": "sqrt"}, "transform is not supported"),
        ("sample", {"n_splits": 2}, "n_splits is not supported"),
        ("quantile", {"base_weights": {"a": 1, "b": 1}}, "base_weights is not supported"),
        ("quantile", {"holdout_from": ROUNDS[1], "n_splits": 2}, "cannot be combined"),
        ("quantile", {"ensemble_fun": "linear_pool", "agg_fun": "median"}, "agg_fun: median"),
        ("median", {"ensemble_fun": "linear_pool"}, "linear_pool"),
        ("sample", {"seeds": {"z": 1}}, "seeds: unknown model 'z'"),
        ("sample", {"central_method": {"z": "mean"}}, "central_method: unknown target 'z'"),
        ("sample", {"observation_targets": {"z": "seen"}}, "observation_targets: unknown target 'z'"),
        ("sample", {"observation_targets": {"cases": "z"}}, "observation_targets: unknown target 'z'"),
        ("sample", {"observation_targets": {"cases": "cases"}}, "'cases' cannot be a channel"),
        (
            "sample",
            {"observation_targets": {"cases": "seen"}, "central_method": {"seen": "mean"}},
            "not scored",
        ),
        ("sample", {"agg_fun": "mean"}, "agg_fun is not supported"),
        ("sample", {"search": "greedy"}, "search is not supported"),
        ("sample", {"holdout_from": ROUNDS[1]}, "holdout_from is not supported"),
        ("sample", {"min_coverage": 0}, "min_coverage is not supported"),
        ("sample", {"available_in": "latest"}, "available_in is not supported"),
        ("quantile", {"likelihoods": LIKELIHOODS}, "likelihoods is not supported"),
        ("quantile", {"seeds": {"a": 1}}, "seeds is not supported"),
        ("quantile", {"envelope_quantiles": []}, "envelope_quantiles is not supported"),
        ("quantile", {"observation_targets": {"cases": "seen"}}, "observation_targets is not supported"),
        ("quantile", {"weighting": "tempered"}, "weighting: tempered needs likelihoods"),
        ("quantile", {"central_method": "mean"}, "central_method: mean is not supported"),
        ("mean", {"central_method": {"cases": "median"}}, "central_method: median is not supported"),
        ("median", {"objective": "wis"}, "objective: wis is not supported"),
        ("quantile", {"holdout_from": "soon"}, "holdout_from: 'soon' is not a date"),
        ("quantile", {"holdout_from": ROUNDS[2]}, "holdout_from: unknown round 2025-01-18"),
        ("quantile", {"holdout_from": ROUNDS[0]}, "is the first round"),
        ("quantile", {"available_in": ROUNDS[2]}, "available_in: unknown round"),
        ("quantile", {"available_in": "latest", "round_column": None}, "no round column"),
    ],
)
def test_invalid_options_raise_descriptive_errors(output_type, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        resolve_options(output_type, **options)
