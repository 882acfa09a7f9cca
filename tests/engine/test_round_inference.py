"""Inference of each round's members and method from the published ensemble."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from hubscore.engine import read_hub, run_job
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.hub.members import build_agreement_table, build_member_table
from hubscore.engine.selection.ensemble_inference import infer_published_models
from hubscore.engine.selection.member_search import (
    PublishedRound,
    compute_toggled_means,
    compute_toggled_medians,
    fit_members,
)
from tests.support.checkouts import WEEKS, build_task_grid, build_tasks_config, write_files
from tests.support.published_hubs import DESIGNATED, TEAM_MODELS, UNDESIGNATED, build_published_hub

LEVELS = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
METHODS = ["median", "mean", "geometric_mean", "linear_pool"]
ANT, BEE, CAT, DOG, EEL = TEAM_MODELS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kernel", "average"), [(compute_toggled_means, np.nanmean), (compute_toggled_medians, np.nanmedian)]
)
@pytest.mark.parametrize("seed", range(20))
def test_toggled_averages_match_enumeration(kernel, average, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 6, (model_count := rng.integers(1, 9), 40)).astype(float)
    values[rng.random(values.shape) < 0.3] = np.nan
    members = rng.random(model_count) < 0.6
    toggled = (members ^ (np.arange(model_count) == index) for index in range(model_count))
    expected = [average(np.where(mask[:, None], values, np.nan), 0) for mask in toggled]
    np.testing.assert_allclose(kernel(values, members), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_search_recovers_members_and_method_from_rounded_values(method, seed):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(7, 0.4, (30, 14, 1)) * np.exp(rng.uniform(0.1, 0.5, (30, 14, 1)) * np.linspace(-2, 2, 7))
    values[rng.random((30, 14)) < 0.15] = np.nan
    members = np.arange(14) < 9
    designated = members ^ np.isin(np.arange(14), rng.choice(14, 3, replace=False))
    published = np.floor(combine_forecasts(values[:, members], method, "quantile", levels=LEVELS))
    case = PublishedRound("quantile", list("abcdefghijklmn"), values, published, LEVELS)
    fit = fit_members(case, METHODS, designated, designated)
    assert (fit.methods, fit.members.tolist()) == ([method], members.tolist())
    assert fit.match_count >= 0.99 * case.value_count


def test_search_drops_a_designated_model_with_huge_values():
    values = np.random.default_rng(0).uniform(1, 100, (20, 4, 1)) * np.array([1, 1, 1, 1e88])[:, None]
    case = PublishedRound("mean", list("abcd"), values, values[:, :3].mean(1), None)
    assert fit_members(case, ["mean"], np.ones(4, bool), np.ones(4, bool)).members.tolist() == [True] * 3 + [False]


def test_published_certainty_is_not_explained_by_uncertain_members():
    values = np.tile([[0.3, 0.7], [0.4, 0.6]], (5, 1, 1))
    case = PublishedRound("pmf", ["a", "b"], values, np.tile([0.0, 1.0], (5, 1)), None)
    assert fit_members(case, METHODS[:2], np.ones(2, bool), np.ones(2, bool)) is None


def read_published_hub(directory, rounds, metadata=None, files=None, **options):
    return read_hub(write_files(directory, build_published_hub(rounds, metadata) | (files or {})), **options)


def get_members_by_round(hub):
    table = build_member_table(hub.inventory).group_by("round", "source", maintain_order=True).agg("model_id")
    return table.drop("round").rows()


def test_each_round_has_its_own_members_and_method(tmp_path):
    rounds = [("mean", [ANT, BEE, CAT, EEL]), ("median", [ANT, BEE, CAT]), ("median", [ANT, BEE, CAT, DOG])]
    hub = read_published_hub(tmp_path, rounds, {EEL: UNDESIGNATED})
    assert get_members_by_round(hub) == [("published", members) for _, members in rounds]
    assert build_agreement_table(hub.inventory).select("agg_fun", "agreement", "added", "removed").rows() == [
        ("mean", 1, EEL, DOG),
        ("median", 1, None, DOG),
        ("median", 1, None, None),
    ]
    first = run_job({"kind": "importance", "filter": {"reference_date": WEEKS[:1]}}, hub)
    published = run_job({"kind": "scores", "filter": {"reference_date": WEEKS[:1], "model_id": ["org-ensemble"]}}, hub)
    expected = published.tables["scores"]["wis"].to_list()
    assert first.tables["importance"].filter(model_id=ANT)["ensemble_score"].to_list() == pytest.approx(expected)
    assert "the hub used the median and the mean" in str(run_job({"kind": "importance"}, hub).summary["warnings"])


def test_round_that_equals_one_model_is_unexplained(tmp_path):
    hub = read_published_hub(tmp_path, [("mean", TEAM_MODELS), ("mean", [BEE])])
    assert get_members_by_round(hub) == [("published", TEAM_MODELS), ("metadata", TEAM_MODELS)]
    assert build_agreement_table(hub.inventory).select("agg_fun", "agreement").rows() == [("mean", 1), (None, 0)]
    assert hub.config.found["agreement"] == 0.5


@pytest.mark.parametrize(("omission_count", "expected"), [(2, TEAM_MODELS), (3, TEAM_MODELS[:-1])])
def test_open_round_omits_a_model_that_three_published_rounds_omitted(tmp_path, omission_count, expected):
    rounds = [("mean", TEAM_MODELS)] * (4 - omission_count) + [("mean", TEAM_MODELS[:-1])] * omission_count
    assert get_members_by_round(read_published_hub(tmp_path, [*rounds, None]))[-1] == ("metadata", expected)


def test_open_round_keeps_a_member_without_a_flag_but_not_an_undesignated_one(tmp_path):
    hub = read_published_hub(
        tmp_path, [("mean", TEAM_MODELS)] * 3 + [None], {DOG: {"team_name": "Dogs"}, EEL: UNDESIGNATED}
    )
    assert get_members_by_round(hub)[-1] == ("metadata", [ANT, BEE, CAT, DOG])


def test_member_list_overrides_the_published_ensemble(tmp_path):
    hub = read_published_hub(tmp_path, [("mean", TEAM_MODELS)] * 2)
    config = replace(hub.config, member_lists={WEEKS[1]: [[None, ANT], [None, BEE]]})
    hub = replace(hub, inventory=replace(hub.inventory, config=config))
    inventory = replace(hub.inventory, config=replace(config, found=infer_published_models(hub)))
    assert get_members_by_round(replace(hub, inventory=inventory))[-1] == ("list", [ANT, BEE])
    assert build_agreement_table(inventory)["agreement"].to_list() == [1, 0]


def test_unchanged_rounds_are_not_read_again(tmp_path):
    hub = read_published_hub(tmp_path, [("median", TEAM_MODELS), ("median", TEAM_MODELS[1:])])
    assert infer_published_models(replace(hub, read_forecasts=None)) == hub.config.found


def test_hub_ensemble_is_found_by_its_designation(tmp_path):
    files = build_published_hub(
        [("median", TEAM_MODELS)] * 2, published="cast-hubEnsemble", baseline="cast-flatBaseline"
    )
    roles = dict.fromkeys(TEAM_MODELS, "primary") | {"cast-hubEnsemble": "ensemble", "cast-flatBaseline": "hub_other"}
    files |= {f"model-metadata/{model}.yml": {"team_model_designation": role} for model, role in roles.items()}
    config = read_hub(write_files(tmp_path, files)).config
    expected = "cast-hubEnsemble", "cast-flatBaseline", "median"
    assert (config.published_model, config.baseline_model, config.get_published_method()) == expected


@pytest.mark.parametrize(("flags", "members"), [(DESIGNATED, TEAM_MODELS), (UNDESIGNATED, [ANT, BEE])])
def test_team_ensemble_is_not_taken_for_the_hubs(tmp_path, flags, members):
    files = build_published_hub(
        [("mean", members)] * 2, {"ant-ensemble": flags}, published="ant-ensemble", baseline=None
    )
    assert read_hub(write_files(tmp_path, files)).config.published_model is None


def test_member_with_other_levels_counts_at_the_shared_ones(tmp_path):
    files = build_published_hub([("mean", TEAM_MODELS)])
    path = f"model-output/{ANT}/{WEEKS[0]}-{ANT}.csv"
    extra = files[path].filter(output_type_id="0.25").with_columns(output_type_id=pl.lit("0.1"), value=pl.lit(0.0))
    config = build_tasks_config(
        build_task_grid(), {"quantile": {"output_type_id": {"optional": [0.1, 0.25, 0.5, 0.75]}}}
    )
    hub = read_hub(
        write_files(tmp_path, files | {path: pl.concat([extra, files[path]]), "hub-config/tasks.json": config})
    )
    assert hub.config.found["agreement"] == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(60))
def test_search_tolerates_degenerate_forecasts(seed):
    rng = np.random.default_rng(seed)
    task_count, model_count, level_count = rng.integers(1, 5, 3)
    values = np.sort(rng.choice([-1e300, -3, 0, 0, 1, 2.5, 1e88, 1e308], (task_count, model_count + 1, level_count)))
    values[rng.random(values.shape[:2]) < rng.random()] = np.nan
    values[:, :-1][rng.random(values[:, :-1].shape) < 0.2] = np.nan
    values[0, -1] = np.arange(level_count) * rng.choice([1, 1e307])
    levels = np.sort(rng.choice([0, 0.1, 0.5, 0.9, 1], level_count, replace=False))
    case = PublishedRound("quantile", list("abcd")[:model_count], values[:, :-1], values[:, -1], levels)
    designated = rng.random(model_count) < 0.6
    fit = fit_members(case, METHODS, designated, designated if seed % 3 else None)
    assert not fit or (fit.members.sum() > 1 and case.value_count / 2 <= fit.match_count <= case.value_count)
