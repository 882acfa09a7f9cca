"""Additions and pairs, against an enumeration from their definitions."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, run_job
from hubscore.engine.jobs.execution import run_in_batches
from hubscore.engine.jobs.registry import build_headline, prepare_job
from hubscore.engine.runner import Runner
from hubscore.schemas.options import ImportanceOptions
from tests.support.evaluation_cases import BIASES, IS_NEW, build_hub, build_two_season_frames, finish_job
from tests.support.importance_cases import LEVELS, generate_task
from tests.support.reference_importance import build_subset_ensemble, compute_score

BOTH = {"kind": "importance", "additions": True, "pairs": True}
MEMBERS, CANDIDATES = [f"m{i}" for i in range(7)], ["a-first", "z-last"]
WEIGHTS = {model: 1.0 + i % 3 for i, model in enumerate(MEMBERS)} | {"z-last": 5.0}
AVERAGES = [{"agg_fun": name} for name in ("mean", "median", "geometric_mean")]
POOL = {"ensemble_fun": "linear_pool"}
METHODS = {"quantile": [*AVERAGES, POOL], "median": AVERAGES, "sample": [{}]} | dict.fromkeys(
    ("mean", "pmf", "cdf"), (*AVERAGES, POOL)
)
CASES = [
    (output_type, method | variant)
    for output_type, methods in METHODS.items()
    for method in methods
    for variant in ({}, {"weights": WEIGHTS}, *[{"transform": "log1p"}] * (output_type not in ("pmf", "cdf")))
]


@cache
def generate_hub(output_type):
    """Return a hub, and each task's values by model with its observation. Tasks have 2 to 7 members."""
    rng, tasks, rows, oracle = np.random.default_rng(3), {}, [], []
    ids = {"quantile": LEVELS, "pmf": "abcd", "cdf": "1234", "sample": range(7)}.get(output_type, [None])
    ids = [None if id_ is None else str(id_) for id_ in ids]
    for number in range(12):
        candidates = CANDIDATES[number % 3 :] if number % 4 else CANDIDATES[:1]
        models = [*map(str, rng.permutation(MEMBERS)[: 2 + number // 2]), *candidates]
        values, observed = generate_task(rng, output_type, len(models), ("smooth", "tied")[number % 2])
        tasks[location := f"place{number}"] = dict(zip(models, values, strict=True)), observed
        for model, forecast in zip(models, values, strict=True):
            rows += [(model, location, output_type, *item) for item in zip(ids, forecast, strict=True) if item[1] >= 0]
        oracle_ids = ids if output_type in ("pmf", "cdf") else [None]
        oracle += [(location, output_type, *item) for item in zip(oracle_ids, observed, strict=True)]
    schema = dict.fromkeys(("location", "output_type", "output_type_id"), str)
    frames = (
        pl.DataFrame(rows, {"model_id": str, **schema, "value": float}, orient="row"),
        pl.DataFrame(oracle, {**schema, "oracle_value": float}, orient="row"),
    )
    return build_hub(*frames, non_members=CANDIDATES), tasks


def compute_median_error(values, observed, output_type):
    median = np.interp(0.5, LEVELS, values) if output_type == "quantile" else np.nanmedian(values)
    return np.sqrt(median) - np.sqrt(observed[0])


@pytest.mark.parametrize(("output_type", "request_options"), CASES, ids=str)
def test_additions_and_pairs_match_an_enumeration(output_type, request_options):
    (hub, tasks), options = generate_hub(output_type), ImportanceOptions(**request_options)
    tables = run_job(BOTH | request_options, hub).tables
    additions, pairs = {}, {}
    for location, (forecasts, observed) in tasks.items():
        members = sorted(forecasts.keys() - CANDIDATES)
        weights = options.weights or dict.fromkeys(forecasts, 1.0)
        weights = {"a-first": np.mean([weights[model] for model in members])} | weights

        @cache
        def compute_loss(*changed, forecasts=forecasts, members=members, weights=weights, observed=observed):
            models = sorted(set(members) ^ set(changed))
            arrays = (np.array([source[model] for model in models]) for source in (forecasts, weights))
            ensemble = build_subset_ensemble(*arrays, LEVELS, output_type, options)
            return compute_score(ensemble, observed, LEVELS, output_type, options)

        for model in CANDIDATES:
            additions[location, model] = compute_loss() - compute_loss(model) if model in forecasts else None
        for pair in combinations(members if len(members) > 2 else (), 2):
            interaction = compute_loss(*pair) - compute_loss(pair[0]) - compute_loss(pair[1]) + compute_loss()
            errors = (compute_median_error(forecasts[model], observed, output_type) for model in pair)
            pairs.setdefault(pair, []).append((interaction, compute_loss(), *errors))

    actual = {(row["location"], row["model_id"]): row["importance"] for row in tables["additions"].to_dicts()}
    assert actual == pytest.approx(additions, abs=1e-7)
    assert tables["pairs"].select("model_id", "other_model_id").rows() == sorted(pairs)
    for row in tables["pairs"].to_dicts():
        interaction, loss, *errors = np.array(pairs[row["model_id"], row["other_model_id"]]).T
        assert row["n_tasks"] == len(loss)
        assert row["relative_interaction"] == pytest.approx(interaction.sum() / loss.sum(), abs=1e-7)
        is_defined = output_type not in ("pmf", "cdf") and np.ptp(errors, axis=1).all()
        assert row["error_correlation"] == (pytest.approx(np.corrcoef(errors)[0, 1]) if is_defined else None)
    assert_frame_equal(
        tables["importance"], run_job({"kind": "importance"} | request_options, hub).tables["importance"]
    )


ROWS, ORACLE = build_two_season_frames(BIASES | {"fir-f": (0.9, 0.8), "gum-g": (None, 0.6)}, targets=("flu", "rsv"))
NON_MEMBERS = ["elm-new", "gum-g"]
HUB = build_hub(ROWS, ORACLE, non_members=NON_MEMBERS)


def compute_importance_as_member(hub, model, members, **options):
    table = run_job({"kind": "importance", "filter": {"model_id": [model, *members]}, **options}, hub).tables[
        "importance"
    ]
    return table.filter(model_id=model).drop_nulls("importance").drop("ensemble_score")


def test_joint_additions_and_pairs_follow_the_energy_score():
    rows = ROWS.filter(IS_NEW, target="flu").with_columns(output_type=pl.lit("sample"))
    is_gap = (pl.col("model_id") == "gum-g") & (pl.col("location") == "01") & (pl.col("horizon") == 1)
    hub = build_hub(rows.filter(~is_gap), ORACLE, non_members=NON_MEMBERS)
    options, members = {"compound_taskid_set": ["location"], "transform": "sqrt"}, ["ash-a", "birch-b", "fir-f"]
    tables = run_job(BOTH | options, hub).tables
    for model in NON_MEMBERS:
        actual = tables["additions"].filter(model_id=model).drop_nulls("importance").drop("ensemble_score")
        assert_frame_equal(actual, compute_importance_as_member(hub, model, members, **options))
    rows = tables["importance"]
    last_alone, whole = (rows.filter(model_id="fir-f")[name].sum() for name in ("score", "ensemble_score"))
    expected = (last_alone - whole - rows.filter(pl.col("model_id") != "fir-f")["importance"].sum()) / whole
    assert tables["pairs"]["relative_interaction"][0] == pytest.approx(expected)


def test_results_do_not_depend_on_parts_or_threads():
    options, selection = prepare_job(ImportanceOptions(**BOTH), HUB)
    rounds = selection.inventory.rounds.cast(str).to_list()
    expected = run_job(options, HUB, runner=Runner(1))
    actual = run_in_batches(options, HUB, [rounds[:7], rounds[7:21], rounds[21:]], Runner(2))
    assert actual.summary == expected.summary and actual.summary["candidates"] == NON_MEMBERS
    for name, table in expected.tables.items():
        assert_frame_equal(actual.tables[name], table, check_exact=True)


def test_candidates_exclude_hub_ensembles_and_ignored_or_excluded_forecasts():
    copies = (
        ROWS.filter(model_id="ash-a").with_columns(model_id=pl.lit(name)) for name in ("hub-ensemble", "hubscore-top")
    )
    ignore = [{"model_id": ["gum-g"], "location": ["US"]}]
    hub = build_hub(pl.concat([ROWS, *copies]), ORACLE, non_members=[*NON_MEMBERS, "hub-ensemble"], ignore=ignore)
    result = run_job(BOTH | {"exclude": [{"model_id": ["elm-new"], "horizon": [0, 1]}]}, hub)
    counts = aggregate(result, by="model_id", table="additions").select("model_id", "n")
    assert dict(counts.rows()) == {"elm-new": 8 * 2 * 4, "gum-g": 8 * 2 * 3 * 3}
    listed = run_job(BOTH | {"filter": {"model_id": ["ash-a", "gum-g"]}}, hub)
    assert listed.summary["candidates"] == ["birch-b", "cedar-old", "elm-new", "fir-f"]


@pytest.mark.parametrize("fault", ["missing level", "negative", "overflow"])
def test_unusable_candidate_does_not_affect_the_job(fault):
    is_faulty, value = pl.col("model_id") == "gum-g", pl.col("value")
    rows = {
        "missing level": ROWS.filter(~is_faulty | (pl.col("output_type_id") != "0.25")),
        "negative": ROWS.with_columns(value - 1e6 * is_faulty),
        "overflow": ROWS.filter(output_type_id="0.5").with_columns(
            value + 1e300 * is_faulty, output_type=pl.lit("mean"), output_type_id=None
        ),
    }[fault]
    request = BOTH | {"agg_fun": "geometric_mean"}
    result = run_job(request, build_hub(rows, ORACLE, non_members=NON_MEMBERS))
    assert set(aggregate(result, table="additions")["model_id"]) == {"elm-new"}
    assert_frame_equal(
        result.tables["importance"],
        run_job(request, build_hub(rows.filter(~is_faulty), ORACLE, non_members=NON_MEMBERS)).tables["importance"],
    )


def test_job_without_candidates_or_a_third_member_has_empty_tables():
    job = finish_job(build_hub(ROWS.filter(pl.col("model_id") < "c"), ORACLE), **BOTH)
    assert job.load_table("additions").is_empty() and job.load_table("pairs").is_empty()
    assert any("No other model" in section.text for section in build_headline(job).passages)


def test_pairs_of_a_season_under_the_exclusions_equal_those_of_a_narrower_job():
    hub = build_hub(ROWS, ORACLE)
    exclude = [{"horizon": [-1]}, {"location": ["US"]}, {"model_id": ["fir-f"]}]
    hub = replace(hub, inventory=replace(hub.inventory, config=replace(hub.config, evaluation={"exclude": exclude})))
    actual = aggregate(run_job(BOTH, hub), table="pairs", season="latest", evaluation=True, interval=0.95)
    expected = run_job(BOTH | {"season": "latest", "exclude": exclude[:2]}, hub).tables["pairs"]
    expected = expected.filter(pl.col("model_id") != "fir-f", pl.col("other_model_id") != "fir-f")
    assert_frame_equal(actual.drop("lower", "upper"), expected)
    assert actual.select(pl.col("relative_interaction").is_between("lower", "upper").all()).item()


def test_headline_says_whom_to_add():
    sections = build_headline(finish_job(HUB, **BOTH, filter={"target": ["flu"]})).passages
    additions, pairs = (next(item for item in sections if word in item.text) for word in ("Non-members", "Pairs"))
    assert [(row["model_id"], row["verdict"]) for row in additions.rows] == [
        ("gum-g", "would help"),
        ("elm-new", "would help"),
    ]
    assert len(pairs.rows) == 3
