"""Rank eligibility, ordering, intervals and verdicts of aggregates."""

from itertools import product
from math import inf, nan

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, model_importance, score, synthetic_hub
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.registry import DERIVED_TABLES, KINDS
from hubscore.engine.scoring.relative_skill import compute_relative_skill
from hubscore.schemas.errors import InvalidInputError

MODEL = pl.col("model_id")
HUB = synthetic_hub(models=5, locations=3, rounds=12)
TABLES = {"importance": model_importance(*HUB), "scores": score(*HUB)}
RANK_OPTIONS = {"importance": {}, "scores": {"relative": "wis"}}
parametrize_kinds = pytest.mark.parametrize("kind", TABLES)


def compute_aggregate(kind, rows, roles, *predicates, **options):
    table = DERIVED_TABLES[f"{kind}/aggregate"]
    return table.compute(rows, table.options.from_dict(RANK_OPTIONS[kind] | options), roles, predicates)


def make_importance_rows(ensemble_scores, **importance):
    rows = [(model, i, v, ensemble_scores[i]) for model, values in importance.items() for i, v in enumerate(values)]
    schema = {"model_id": str, "location": int, "importance": float, "ensemble_score": float}
    return pl.DataFrame(rows, schema, orient="row").with_columns(score=1.0, std_error=0.0)


def test_model_below_min_coverage_has_no_rank():
    rows = make_importance_rows(
        [1000, 10, 10, 10], us=[50, None, None, None], half=[20, 0.2, None, None], every=[30, 1, 1, 1]
    )
    actual = aggregate(rows).select("model_id", "rank", "coverage")
    assert actual.rows() == [("every", 1, 1), ("half", 2, 0.5), ("us", None, 0.25)]
    assert aggregate(rows, min_coverage=0)["model_id"].to_list() == ["us", "every", "half"]
    assert aggregate(rows, min_coverage=1)["rank"].to_list() == [1, None, None]


def test_ties_share_a_rank_and_zero_ensemble_score_gives_no_rank():
    assert aggregate(make_importance_rows([1], b=[0.1 + 0.2], a=[0.3], c=[0]))["model_id", "rank"].rows() == [
        ("a", 1),
        ("b", 1),
        ("c", 3),
    ]
    assert (
        aggregate(make_importance_rows([0], a=[1], b=[0]))["relative_importance", "rank"].rows() == [(None, None)] * 2
    )


@parametrize_kinds
def test_filtering_out_a_model_changes_no_other_row(kind):
    roles, omitted = ColumnRoles("reference_date"), aggregate(TABLES[kind], **RANK_OPTIONS[kind])["model_id"][0]
    options = {"by": ["horizon", "model_id"], "interval": 0.9}
    unfiltered = compute_aggregate(kind, TABLES[kind], roles, **options)
    assert_frame_equal(
        compute_aggregate(kind, TABLES[kind], roles, omitted != MODEL, **options), unfiltered.filter(omitted != MODEL)
    )
    assert compute_aggregate(kind, TABLES[kind], roles, pl.col("horizon") > 99, **options).schema == unfiltered.schema


@parametrize_kinds
def test_groups_are_aggregated_independently(kind):
    rows = TABLES[kind].filter(
        (pl.col("horizon") == 1) | (MODEL.min() < MODEL) & (pl.col("reference_date").rank("dense") > 3)
    )
    options = (
        RANK_OPTIONS[kind] | {"interval": 0.95} | ({"baseline": rows["model_id"].max()} if kind == "scores" else {})
    )
    combined = aggregate(rows.sample(fraction=1, shuffle=True, seed=0), by=["model_id", "horizon"], **options)
    for (horizon,), group_rows in rows.group_by("horizon"):
        assert_frame_equal(combined.filter(horizon=horizon).drop("horizon"), aggregate(group_rows, **options))


def test_relative_skill_for_many_groups_of_unequal_size():
    rows = TABLES["scores"].sample(fraction=0.4, seed=0)
    actual = aggregate(rows, by=["model_id", "reference_date", "location"], relative="wis")
    for (day, location), group_rows in rows.group_by("reference_date", "location"):
        wide = group_rows.pivot("model_id", index="horizon", values="wis", sort_columns=True).drop("horizon")
        group = actual.filter(reference_date=day, location=location).sort("model_id")
        np.testing.assert_allclose(group["wis_relative_skill"], compute_relative_skill(wide.to_numpy()))
        np.testing.assert_allclose(group["coverage"], wide.count().to_numpy()[0] / len(wide))


@parametrize_kinds
def test_round_and_target_columns_come_from_column_roles(kind):
    names = [f"week {letter}" for letter in "kcafhbeljdig"]
    dates = TABLES[kind]["reference_date"].unique().sort()
    rows = TABLES[kind].with_columns(pl.col("reference_date").replace_strict(dates, names)).drop("target")
    rows, roles = (
        rows.rename({"reference_date": "week", "location": "outcome"}),
        ColumnRoles("week", "outcome", tuple(names)),
    )
    expected = aggregate(TABLES[kind], by=["model_id", "location"], interval=0.95, **RANK_OPTIONS[kind])
    assert_frame_equal(compute_aggregate(kind, rows, roles, interval=0.95), expected.rename({"location": "outcome"}))
    assert (
        compute_aggregate(kind, rows, roles, by=["model_id", "week"])["week"].unique(maintain_order=True).to_list()
        == names
    )
    with pytest.raises(InvalidInputError, match="no round column"):
        aggregate(rows, interval=0.9)


def test_task_column_named_coverage_does_not_collide():
    actual = aggregate(TABLES["importance"].rename({"location": "coverage"}), by=["model_id", "coverage"])
    assert actual["coverage"].dtype == pl.String and actual["model_coverage"].max() == 1


def test_groups_without_a_model_have_no_rank():
    rows, first = TABLES["importance"], MODEL.min() == MODEL
    actual = compute_aggregate("importance", rows, ColumnRoles(), rows["model_id"].min() == MODEL, by=["horizon"])
    assert_frame_equal(actual, aggregate(rows.filter(first), by="horizon"))
    assert not {"rank", "coverage"} & set(actual.columns)


def test_infinite_log_score_is_capped_only_for_relative_skill():
    rows = pl.DataFrame({"model_id": ["a", "b", "c"], "location": "01", "log_score": [inf, 2.5, 0.1]})
    actual = aggregate(rows, relative="log_score", baseline="b")
    assert actual["model_id", "log_score"].rows() == [("c", 0.1), ("b", 2.5), ("a", inf)]
    np.testing.assert_allclose(actual["log_score_scaled_relative_skill"], [0.04, 1, 4])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("importance", {"fun": "min"}, "minimum or maximum"),
        ("importance", {"fun": "max"}, "minimum or maximum"),
        ("importance", {"fun": "quantile", "prob": 1}, "minimum or maximum"),
        ("scores", {}, "dss or log_score has none"),
        ("scores", {"relative": "log_score"}, "not a loss"),
    ],
)
def test_unsupported_interval_or_ratio_is_rejected(kind, options, message):
    densities = TABLES["scores"].select("model_id", "reference_date", dss="wis", log_score="wis")
    with pytest.raises(InvalidInputError, match=message):
        aggregate(TABLES[kind] if kind == "importance" else densities, interval=0.95, **options)


def test_extreme_quantile_with_few_tail_rounds_has_no_interval():
    assert aggregate(TABLES["importance"], fun="quantile", prob=0.99, interval=0.95)["lower"].null_count() == 5


def test_perfect_coverage_has_lower_bound_below_one():
    actual = aggregate(TABLES["scores"].with_columns(interval_coverage_95=1.0), interval=0.95)
    assert (actual["interval_coverage_95_lower"] < 0.9).all() and (actual["interval_coverage_95_upper"] == 1).all()


@parametrize_kinds
@pytest.mark.parametrize("rounds", [2, 5, 12])
def test_headline_has_no_verdict_without_an_interval(kind, rounds):
    rows = TABLES[kind].filter(pl.col("reference_date").rank("dense") <= rounds)
    summary = {"metric": "wis", "main_metric": "wis", "metrics": ["wis"]}
    section = KINDS[kind].build_headline(FinishedJob({}, summary, lambda _: rows))[0]
    assert section.table["model_id"].equals(aggregate(rows, **RANK_OPTIONS[kind])["model_id"])
    assert section.table["verdict"].is_null().all() == (rounds < 6) == ("needs 6 rounds" in section.text)


def test_scaled_skill_has_no_interval_without_six_rounds_of_the_baseline():
    rows, baseline = TABLES["scores"], TABLES["scores"]["model_id"].min()
    for shared_rounds in (0, 3):
        dropped = (
            (baseline == MODEL) & (pl.col("horizon") == 1) & (pl.col("reference_date").rank("dense") > shared_rounds)
        )
        actual = compute_aggregate(
            "scores",
            rows.filter(~dropped),
            ColumnRoles("reference_date"),
            pl.col("horizon") == 1,
            baseline=baseline,
            interval=0.9,
        )
        assert (
            actual["wis_scaled_relative_skill_lower"].is_null().all()
            and actual["wis_relative_skill_lower"].count() >= 4
        )
    baseline_only = aggregate(rows.filter(baseline == MODEL), relative="wis", baseline=baseline, interval=0.9)
    assert baseline_only["wis_relative_skill", "wis_relative_skill_lower", "rank"].rows() == [(1, None, 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_extreme_and_missing_values_give_nulls_without_errors(seed):
    rng = np.random.default_rng(seed)
    rounds, locations = [*range(rng.choice([1, 9])), None], ["01", None]
    rows = pl.DataFrame(list(product("abc", rounds, locations)), ["model_id", "round_id", "location"], orient="row")
    rows = rows.sample(fraction=rng.choice([0.2, 1]), seed=seed)

    def sample_column(*values):
        return pl.Series(rng.choice(rng.choice(values, rng.integers(1, 4)), len(rows)), nan_to_null=True)

    scores = rows.with_columns(wis=sample_column(0, 1, 3, 1e200, inf, nan), bias=sample_column(-1, 1, 0.2, nan))
    values = {
        "importance": sample_column(0, -1, 1e200, nan),
        "ensemble_score": sample_column(0, 2.0),
        "std_error": sample_column(0, 0.5),
    }
    options = {"by": [["model_id"], ["model_id", "location"], ["round_id", "model_id"]][seed % 3], "interval": 0.9}
    for actual in (
        aggregate(scores, relative="wis", baseline=rows["model_id"][0], **options),
        aggregate(rows.with_columns(**values, score=1.0), na_action="worst", **options),
        aggregate(rows.with_columns(**values, score=1.0), fun="median", **options),
    ):
        assert not actual.select(pl.selectors.float().is_nan().any()).to_numpy().any()
        for lower in (name for name in actual.columns if name.endswith("lower")):
            value, upper = lower.removesuffix("lower").rstrip("_") or "importance", lower.replace("lower", "upper")
            bounded = actual.drop_nulls(lower)
            assert bounded[value].is_between(bounded[lower] - 1e-9, bounded[upper] + 1e-9).all(), lower
