"""Joint scores of samples and energy score importance, compared with their definitions."""

from copy import deepcopy
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, model_importance, run_job, score
from hubscore.engine.scoring import joint
from hubscore.schemas.errors import InvalidInputError
from tests.support.datasets import build_tasks_json, replace_values

DATES, LOCATIONS, DRAW_COUNTS = ["2025-01-04", "2025-01-11"], ["01", "02"], {"a": 5, "b": 9, "c": 2, "d": 5}
KEYS = ["reference_date", "location", "horizon"]
RNG = np.random.default_rng(0)
X = {key: RNG.gamma(4, size=(DRAW_COUNTS[key[0]], 3)) for key in product(DRAW_COUNTS, DATES, LOCATIONS)}
Y = {key: RNG.gamma(4, size=3) for key in product(DATES, LOCATIONS)}
ROWS = pl.DataFrame(
    [(*key, h, "sample", f"{key[2]}_{i}", x[i, h]) for key, x in X.items() for i, h in np.ndindex(x.shape)],
    ["model_id", *KEYS, "output_type", "output_type_id", "value"],
    orient="row",
).sample(fraction=1, shuffle=True, seed=0)
ORACLE = pl.DataFrame(
    [(*key, h, y[h]) for key, y in Y.items() for h in range(3)], [*KEYS, "oracle_value"], orient="row"
)
JOINT = {"compound_taskid_set": ["reference_date", "location"]}
MODEL, HORIZON = pl.col("model_id"), pl.col("horizon")


def compute_energy_score(members, y, weights=None):
    weights = weights or [1] * len(members)
    draws = [(w / sum(weights) / len(x), draw) for w, x in zip(weights, members, strict=True) for draw in x]
    spread = sum(p * q * np.linalg.norm(a - b) for p, a in draws for q, b in draws)
    return sum(p * np.linalg.norm(a - y) for p, a in draws) - spread / 2


def compute_variogram_score(x, y):
    pairs = product(range(len(y)), repeat=2)
    return sum((abs(y[i] - y[j]) ** 0.5 - np.mean(np.abs(x[:, i] - x[:, j]) ** 0.5)) ** 2 for i, j in pairs)


@pytest.mark.parametrize(("transform", "scale"), [(None, np.asarray), ("sqrt", np.sqrt)])
@pytest.mark.parametrize("block", [7, 2**18])
def test_scores_match_their_definitions(monkeypatch, transform, scale, block):
    monkeypatch.setattr(joint, "_BLOCK_SIZE", block)
    actual = score(ROWS, ORACLE, transform=transform, **JOINT)
    assert actual.columns == ["model_id", "reference_date", "location", "energy_score", "variogram_score"]
    assert len(actual) == len(X)
    for model, date, location, *scores in actual.rows():
        x, y = scale(X[model, str(date), location]), scale(Y[str(date), location])
        assert scores == pytest.approx([compute_energy_score([x], y), compute_variogram_score(x, y)])
    assert aggregate(actual, relative="energy_score")["rank"].to_list() == [1, 2, 3, 4]


@pytest.mark.parametrize("weights", [None, {"a": 3, "b": 1, "c": 0.5, "d": 2}])
@pytest.mark.parametrize(("algorithm", "transform"), [("lomo", None), ("lasomo", None), ("lasomo", "sqrt")])
def test_importance_under_the_energy_score(algorithm, transform, weights):
    rows, scale = ROWS.filter((MODEL != "b") | (pl.col("location") == "01")), np.sqrt if transform else np.asarray
    options = {"importance_algorithm": algorithm, "transform": transform, "weights": weights}
    result = run_job({"kind": "importance", **options, **JOINT}, rows, ORACLE)
    table = result.tables["importance"]
    assert result.summary["metric"] == "energy_score" and len(table) == 16 and table["importance"].null_count() == 2
    for row in table.drop_nulls().iter_rows(named=True):
        model, task = row["model_id"], (str(row["reference_date"]), row["location"])

        def compute_loss(*names, task=task):
            members = [scale(X[name, *task]) for name in names]
            return compute_energy_score(members, scale(Y[task]), weights and [weights[name] for name in names])

        others = [name for name in DRAW_COUNTS if name != model and (name != "b" or task[1] == "01")]
        sizes = [len(others)] if algorithm == "lomo" else range(1, len(others) + 1)
        gains = [
            compute_loss(*subset) - compute_loss(model, *subset)
            for size in sizes
            for subset in combinations(others, size)
        ]
        expected = np.mean(gains), compute_loss(model), compute_loss(model, *others)
        assert (row["importance"], row["score"], row["ensemble_score"]) == pytest.approx(expected)


def test_only_remaining_model_has_no_importance():
    rows = ROWS.filter((MODEL == "a") | (pl.col("location") == "01") | (MODEL == "b") & (HORIZON > 0))
    result = run_job({"kind": "importance", **JOINT}, rows, ORACLE)
    assert set(result.tables["exclusions"]["model_id", "reason"].rows()) == {
        ("a", "too_few_models"),
        ("b", "incomplete"),
    }
    assert_frame_equal(result.tables["importance"], model_importance(ROWS.filter(location="01"), ORACLE, **JOINT))


def test_the_energy_score_of_one_task_is_its_crps():
    actual = score(ROWS, ORACLE, compound_taskid_set=KEYS)
    np.testing.assert_allclose(actual["energy_score"], score(ROWS, ORACLE)["crps"])


def test_a_draw_never_spans_rounds():
    assert_frame_equal(score(ROWS, ORACLE, compound_taskid_set=["location"]), score(ROWS, ORACLE, **JOINT))


def test_compound_taskid_set_from_tasks_json():
    tasks = build_tasks_json("sample", None, reference_date=DATES, location=LOCATIONS, horizon=[0, 1, 2])
    rules = {"output_type_id_params": {"compound_taskid_set": ["location"]}}
    tasks["rounds"][0]["model_tasks"][0]["output_type"]["sample"] = rules
    assert_frame_equal(score(ROWS, ORACLE, tasks=tasks, compound_taskid_set="hub"), score(ROWS, ORACLE, **JOINT))
    later = deepcopy(tasks["rounds"][0])
    later["model_tasks"][0]["output_type"]["sample"]["output_type_id_params"]["compound_taskid_set"] = ["horizon"]
    tasks["rounds"].append(later)
    for entry, date in zip(tasks["rounds"], DATES, strict=True):
        entry["model_tasks"][0]["task_ids"]["reference_date"]["optional"] = [date]
    with pytest.raises(InvalidInputError, match=r"defines several \(horizon; location\)"):
        score(ROWS, ORACLE, tasks=tasks, compound_taskid_set="hub")


def test_compound_task_is_scored_on_observed_tasks_only():
    actual = score(ROWS, ORACLE.filter(HORIZON < 2), **JOINT)
    assert actual["energy_score"][0] == pytest.approx(
        compute_energy_score([X["a", DATES[0], "01"][:, :2]], Y[DATES[0], "01"][:2])
    )


@pytest.mark.parametrize(
    ("rows", "reason", "horizons"),
    [
        (ROWS.filter((MODEL != "a") | (HORIZON != 1)), "incomplete", [0, 2]),
        (ROWS.filter((MODEL != "a") | (HORIZON != 1) | (pl.col("output_type_id") != "01_3")), "not_joint", [0, 1, 2]),
        (
            replace_values(
                ROWS, (MODEL == "a") & (HORIZON == 1) & (pl.col("output_type_id") == "01_3"), output_type_id="x"
            ),
            "not_joint",
            [0, 1, 2],
        ),
    ],
)
def test_draws_that_do_not_span_their_compound_task_are_excluded(rows, reason, horizons):
    result = run_job({"kind": "scores", "filter": {"location": ["01"]}, **JOINT}, rows, ORACLE)
    assert (
        result.tables["exclusions"]["model_id", "horizon", "reason"].rows() == [("a", h, reason) for h in horizons] * 2
    )
    assert result.summary["exclusions"][reason] == 2 * len(horizons) and result.summary["n_tasks"] == 2
    assert result.summary["models"] == ["b", "c", "d"] and result.summary["warnings"] == []
    assert_frame_equal(result.tables["scores"], score(ROWS, ORACLE, **JOINT).filter(MODEL != "a", location="01"))


def test_extra_horizon_of_one_model_does_not_exclude_other_models():
    result = run_job({"kind": "scores", **JOINT}, ROWS.filter((MODEL == "a") | (HORIZON > 0)), ORACLE)
    assert_frame_equal(result.tables["scores"], score(ROWS.filter(HORIZON > 0), ORACLE, **JOINT))
    assert result.tables["exclusions"]["model_id", "horizon", "reason"].rows() == [("a", 0, "extra_task")] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compound_taskid_set": ["horizon"]}, "nothing to score jointly .* 48 not_joint"),
        ({"compound_taskid_set": ["county"]}, "unknown column 'county'"),
        ({"compound_taskid_set": "hub"}, "tasks.json defines none"),
        ({"metrics": ["crps"], **JOINT}, "not crps"),
        ({"metrics": ["energy_score"]}, "needs samples and a compound_taskid_set"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        score(ROWS, ORACLE, **options)


def test_joint_scoring_requires_samples():
    means = ROWS.unique(["model_id", *KEYS]).with_columns(output_type=pl.lit("mean"), output_type_id=None)
    with pytest.raises(InvalidInputError, match="applies to samples"):
        score(means, ORACLE, **JOINT)
