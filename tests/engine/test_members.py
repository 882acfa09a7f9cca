"""Ensemble membership, and inference of a hub's published ensemble and baseline."""

import numpy as np
import polars as pl
import pytest

from hubscore.engine import model_importance, read_hub, run_job, score
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.hub.members import build_member_table
from hubscore.schemas.errors import InvalidInputError
from tests.support.checkouts import (
    QUARTILE_FACTORS,
    WEEKS,
    build_forecasts,
    build_hub_files,
    build_submission_files,
    build_task_grid,
    build_tasks_config,
    write_files,
)
from tests.support.datasets import require_real_hub

DESIGNATED, UNDESIGNATED, HUB_ENSEMBLE = (
    {"designated_model": True},
    {"designated_model": False},
    {"ensemble_of_hub_models": True},
)
MODEL_CENTRES = {"ant-a": 61.3, "bee-b": 97.9, "cat-c": 203.7}


def build_hub(tmp_path, metadata, centres=None, tasks=None, files=None, **options):
    centres = centres or {model: 50.5 + 31.7 * i * i for i, model in enumerate(metadata)}
    return read_hub(write_files(tmp_path, build_hub_files(centres, tasks, metadata) | (files or {})), **options)


def get_members(hub, **options):
    return run_job({"kind": "importance", **options}, hub).summary["models"]


@pytest.mark.parametrize(
    "metadata",
    [
        {
            "ant-a": DESIGNATED,
            "bee-b": DESIGNATED | HUB_ENSEMBLE,
            "cat-c": UNDESIGNATED,
            "dog-d": {"team_name": "Dogs"},
        },
        {
            "ant-a": {"designated_model": "TRUE"},
            "bee-b": {"designated_model": "yes"},
            "cat-c": {"designated_model": "no"},
        },
        {
            f"{team}-{team[0]}": {"team_model_designation": role}
            for team, role in (("ant", "primary"), ("bee", "Secondary"), ("cat", "other"))
        },
        {"ant-a": {"team_name": "Ants"}, "bee-b": {"ensemble_of_hub_models": False}, "cat-c": HUB_ENSEMBLE},
    ],
)
def test_each_metadata_flag_determines_membership(tmp_path, metadata):
    hub = build_hub(tmp_path, metadata)
    assert get_members(hub) == ["ant-a", "bee-b"]
    assert get_members(hub, members="all") == sorted(metadata) == run_job({"kind": "scores"}, hub).summary["models"]
    assert get_members(hub, filter={"model_id": ["ant-a", "cat-c"]}) == ["ant-a", "cat-c"]


def test_model_without_metadata_is_a_member_only_if_none_is_designated(tmp_path):
    assert get_members(build_hub(tmp_path / "a", {"ant-a": DESIGNATED, "bee-b": DESIGNATED}, MODEL_CENTRES)) == [
        "ant-a",
        "bee-b",
    ]
    assert get_members(build_hub(tmp_path / "b", {"ant-a": {"team_name": "Ants"}}, MODEL_CENTRES)) == list(
        MODEL_CENTRES
    )


def test_hub_without_metadata_includes_all_models_and_warns(tmp_path):
    summary = run_job({"kind": "importance"}, build_hub(tmp_path, {}, MODEL_CENTRES)).summary
    assert (
        summary["models"] == list(MODEL_CENTRES) and "no model metadata" in summary["membership"] in summary["warnings"]
    )


def test_designated_targets_match_by_target_id(tmp_path):
    tasks = build_task_grid(targets=("flu", "rsv"))
    config = build_tasks_config(tasks)
    config["rounds"][0]["model_tasks"][0]["target_metadata"][1]["target_id"] = "RSV admissions"
    metadata = {
        "ant-a": DESIGNATED,
        "bee-b": DESIGNATED,
        "cat-c": DESIGNATED | {"designated_targets": ["RSV admissions"]},
    }
    hub = build_hub(tmp_path, metadata, tasks=tasks, files={"hub-config/tasks.json": config})
    assert set(model_importance(hub).drop_nulls("importance").filter(model_id="cat-c")["target"]) == {"rsv"}
    assert build_member_table(hub.inventory).filter(model_id="cat-c").rows() == [
        (day, "rsv", "cat-c", "metadata") for day in pl.Series(WEEKS[:2]).str.to_date()
    ]


def test_hub_ensembles_hubscore_models_and_non_members_are_ineligible(tmp_path):
    metadata = dict.fromkeys([*MODEL_CENTRES, "org-baseline", "hubscore-trained", "org-ensemble_new"], DESIGNATED)
    hub = build_hub(
        tmp_path,
        metadata | {"org-pool": DESIGNATED | HUB_ENSEMBLE, "bee-stack": DESIGNATED | HUB_ENSEMBLE},
        non_members=["cat-c"],
    )
    assert get_members(hub) == get_members(hub, members="all") == ["ant-a", "bee-b", "bee-stack", "org-baseline"]
    assert (hub.config.baseline_model, hub.config.published_model) == ("org-baseline", None)


def test_team_baseline_does_not_imply_the_hub_team(tmp_path):
    hub = build_hub(
        tmp_path, {"ant-climate_baseline": DESIGNATED, "ant-stack": DESIGNATED | HUB_ENSEMBLE, "bee-b": DESIGNATED}
    )
    assert "ant-stack" in get_members(hub) and hub.config.baseline_model is None


def test_selection_without_members_raises(tmp_path):
    with pytest.raises(InvalidInputError, match=r"no selected model is a member.*members: all"):
        get_members(build_hub(tmp_path, dict.fromkeys(MODEL_CENTRES, UNDESIGNATED)))


def build_published_files(method, centres=MODEL_CENTRES, decimals=None):
    values = np.outer(list(centres.values()), list(QUARTILE_FACTORS.values()))
    rebuilt = combine_forecasts(values, method, "quantile", levels=np.array([0.25, 0.5, 0.75]))
    values = rebuilt if decimals is None else rebuilt.round(decimals)
    return build_submission_files(
        "org-ensemble", build_forecasts(build_task_grid(), dict(zip(QUARTILE_FACTORS, values, strict=True)))
    )


@pytest.mark.parametrize("decimals", [None, 0, 1])
@pytest.mark.parametrize("method", ["mean", "median", "geometric_mean", "linear_pool"])
@pytest.mark.slow
def test_method_is_inferred_by_reconstruction_and_becomes_the_default(tmp_path, method, decimals):
    metadata = dict.fromkeys(MODEL_CENTRES, DESIGNATED) | {
        "org-baseline": UNDESIGNATED,
        "org-ensemble": UNDESIGNATED | HUB_ENSEMBLE,
    }
    centres = {"ant-a": 613.3, "bee-b": 979.9, "cat-c": 2037.7}
    hub = build_hub(
        tmp_path, metadata, centres | {"org-baseline": 500}, files=build_published_files(method, centres, decimals)
    )
    assert (hub.config.published_model, hub.config.found["agreement"]) == ("org-ensemble", 1)
    actual, expected = model_importance(hub)["ensemble_score"], score(hub, filter={"model_id": ["org-ensemble"]})["wis"]
    assert actual[0] == pytest.approx(expected[0], abs=1e-9 if decimals is None else 1)
    assert hub.config.resolve_method(None, "mean", "quantile") == "mean"
    assert hub.config.resolve_method(None, None, "sample") == "mean"


def test_earlier_round_distinguishes_median_from_mean_if_the_latest_has_two_members(tmp_path):
    latest_prefix = f"{WEEKS[1]}-"
    two_member_files = {
        name: rows
        for name, rows in build_published_files("mean", {"ant-a": 61.3, "bee-b": 97.9}).items()
        if latest_prefix in name
    }
    files = build_published_files("median") | two_member_files | {f"model-output/cat-c/{latest_prefix}cat-c.csv": None}
    hub = build_hub(
        tmp_path, dict.fromkeys(MODEL_CENTRES, DESIGNATED) | {"org-ensemble": HUB_ENSEMBLE}, MODEL_CENTRES, files=files
    )
    assert hub.config.get_published_method() == "median"


def test_late_submission_does_not_prevent_method_inference(tmp_path):
    files = build_published_files("mean") | build_submission_files("dog-d", build_forecasts(build_task_grid()[1:], 400))
    hub = build_hub(
        tmp_path,
        dict.fromkeys([*MODEL_CENTRES, "dog-d"], DESIGNATED) | {"org-ensemble": HUB_ENSEMBLE},
        MODEL_CENTRES,
        files=files,
    )
    assert (hub.config.published_model, hub.config.get_published_method(), hub.config.found["agreement"]) == (
        "org-ensemble",
        "mean",
        1,
    )


def test_designated_baseline_absent_from_the_ensemble_is_not_a_member(tmp_path):
    metadata = dict.fromkeys([*MODEL_CENTRES, "org-baseline"], DESIGNATED) | {"org-ensemble": HUB_ENSEMBLE}
    hub = build_hub(tmp_path, metadata, MODEL_CENTRES | {"org-baseline": 500}, files=build_published_files("mean"))
    assert get_members(hub) == list(MODEL_CENTRES) and "org-baseline" in get_members(hub, members="all")


def test_unreproducible_ensemble_is_unknown_unless_configured(tmp_path):
    metadata = dict.fromkeys(MODEL_CENTRES, DESIGNATED) | {
        "org-baseline": UNDESIGNATED,
        "org-ensemble": UNDESIGNATED | HUB_ENSEMBLE,
    }
    centres = MODEL_CENTRES | {"org-ensemble": 150.3}
    assert build_hub(tmp_path, metadata, centres).config.published_model is None
    config = build_hub(tmp_path, metadata, centres, ensemble={"model_id": "org-ensemble", "agg_fun": "median"}).config
    assert (config.get_published_method(), config.found["agreement"]) == ("median", 0)


@pytest.mark.parametrize(
    ("name", "ensemble", "agg_fun"),
    [
        ("covid", "CovidHub-ensemble", "median"),
        ("flusight", "FluSight-ensemble", "median"),
        ("metrocast", "epiENGAGE-ensemble_mean", "mean"),
    ],
)
@pytest.mark.slow
def test_inference_on_real_hubs(name, ensemble, agg_fun):
    config = read_hub(require_real_hub(name)).config
    assert (config.published_model, config.get_published_method()) == (ensemble, agg_fun)
    assert config.baseline_model == ensemble.split("-")[0] + "-baseline"
