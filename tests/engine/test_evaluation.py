"""Seasons, the default exclusions and scales, in the engine and the library."""

from dataclasses import replace
from datetime import date, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, run_job
from hubscore.engine.hub.seasons import infer_seasons
from hubscore.engine.jobs import rescaling
from hubscore.engine.jobs.partitioning import PartSize
from hubscore.engine.jobs.registry import build_headline
from hubscore.engine.library.evaluation import get_evaluation, set_evaluation
from hubscore.engine.selection.evaluation import resolve_evaluation
from hubscore.schemas.errors import InvalidInputError
from tests.support.evaluation_cases import (
    IS_EVALUATED,
    IS_NEW,
    NEW_ROUNDS,
    ORACLE,
    ROWS,
    SEASONS,
    build_hub,
    build_two_season_frames,
    finish_job,
)

KINDS = ("scores", "importance")
NEGATIVE_HORIZONS = {"horizon": {"max": -1}}


def list_weeks(first, count):
    return [date.fromisoformat(first) + timedelta(weeks=week) for week in range(count)]


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ([*list_weeks("2025-01-04", 2), date(2025, 3, 7)], {"2025": 3}),  # a gap of 55 days
        ([*list_weeks("2025-01-04", 2), date(2025, 3, 8)], {"2025": 2, "2025.2": 1}),
        ([*list_weeks("2024-10-05", 30), *list_weeks("2025-11-01", 3)], {"2024/25": 30, "2025": 3}),
        (list_weeks("2024-06-01", 62), {"2024/25": 62}),  # 14 months
        (list_weeks("2024-06-01", 90), {"2024": 9, "2024/25": 52, "2025/26": 29}),
        (list_weeks("1999-12-25", 2), {"1999/00": 2}),
        ([], {}),
    ],
)
def test_seasons_follow_gaps_and_long_runs_are_cut_in_august(days, expected):
    seasons = infer_seasons({str(day): day for day in reversed(days)})
    counts = {name: sum(item["from"] <= str(day) <= item["to"] for day in days) for name, item in seasons.items()}
    assert list(counts.items()) == list(expected.items())


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"north": 100, "south": 300, "DE": 400}, ["DE"]),
        ({"north": 100, "south": 300, "DE": 410}, ["DE"]),  # some counts are suppressed
        ({"06": 100, "48": 80, "US": 900}, ["US"]),  # only some states
        ({"06": 100, "48": 80, "HHS 9": 100, "HHS 6": 80, "US": 180}, ["US"]),
        ({"north": 100, "south": 300, "Total": 900}, ["Total"]),
        ({"06": 900, "25": 100, "50": 10}, None),
        ({"CA": 100, "MX": 200, "US": 900}, None),
        ({"06": 2, "48": 4, "US": 3}, None),  # rates
        ({"north": 100, "south": 100}, None),
        ({"US": 100}, None),
    ],
)
def test_only_a_total_location_is_excluded_by_default(sizes, expected):
    exclude = resolve_evaluation(build_hub(*build_two_season_frames({"ash-a": (1, 1)}, sizes)))["exclude"]
    assert exclude == NEGATIVE_HORIZONS | ({"location": expected} if expected else {})


def test_total_is_kept_for_a_target_that_has_no_other_location():
    frames = build_two_season_frames(targets=("flu", "deaths"))
    rows, oracle = (frame.filter((pl.col("target") == "flu") | (pl.col("location") == "US")) for frame in frames)
    counts = aggregate(run_job({"kind": "scores"}, rows, oracle), by="target", evaluation=True)
    assert dict(counts.select("target", "n").rows()) == {"deaths": 28 * 2 * 3, "flu": 28 * 2 * 3 * 3}


@pytest.mark.parametrize("kind", KINDS)
def test_season_of_a_job_and_of_an_aggregate_agree_with_a_filter(kind):
    options = {"interval": 0.95, **({"relative": "wis"} if kind == "scores" else {})}
    whole = run_job({"kind": kind}, ROWS, ORACLE)
    assert whole.summary["evaluation"]["seasons"] == SEASONS
    by_season = aggregate(whole, by=["season", "model_id"], **options)
    for name, season, rows in (
        ("2025/26", "latest", ROWS.filter(IS_NEW)),
        ("2024/25", "2024/25", ROWS.filter(~IS_NEW)),
    ):
        expected = run_job({"kind": kind}, rows, ORACLE)
        assert_frame_equal(run_job({"kind": kind, "season": season}, ROWS, ORACLE).tables[kind], expected.tables[kind])
        for actual in (aggregate(whole, season=season, **options), by_season.filter(season=name).drop("season")):
            assert_frame_equal(actual.drop("^n_missing$"), aggregate(expected, **options).drop("^n_missing$"))


def test_job_on_one_season_reads_no_other():
    hub, requested = build_hub(), []

    def read_forecasts(inventory, predicates):
        requested.extend(inventory.rounds)
        return hub.read_forecasts(inventory, predicates)

    run_job({"kind": "scores", "season": "latest"}, replace(hub, read_forecasts=read_forecasts))
    assert requested == NEW_ROUNDS


def test_n_last_counts_within_the_season():
    table = run_job({"kind": "scores", "season": "2024/25", "n_last": 1}, ROWS, ORACLE).tables["scores"]
    assert table["reference_date"].unique().cast(str).to_list() == [SEASONS["2024/25"]["to"]]


@pytest.mark.parametrize("kind", KINDS)
def test_coverage_counts_only_the_seasons_of_a_model(kind):
    is_skipped = (pl.col("model_id") == "elm-new") & (pl.col("reference_date") > NEW_ROUNDS[5])
    ranking = aggregate(run_job({"kind": kind}, ROWS.filter(~is_skipped), ORACLE))
    expected = {"ash-a": 1, "birch-b": 1, "cedar-old": 1, "elm-new": 0.75}
    assert dict(ranking.select("model_id", "coverage").rows()) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_applies_the_exclusions_only_on_request(kind):
    result = run_job({"kind": kind}, ROWS, ORACLE)
    assert_frame_equal(aggregate(result, evaluation=True), aggregate(result.tables[kind].filter(IS_EVALUATED)))
    assert aggregate(result)["n"].max() == 28 * 3 * 4
    with pytest.raises(InvalidInputError, match="evaluation needs the hub's settings"):
        aggregate(result.tables[kind].head(99), evaluation=True)


def test_unknown_season_lists_the_known_ones():
    with pytest.raises(InvalidInputError, match="no season '2023'; its seasons are 2024/25, 2025/26"):
        run_job({"kind": "scores", "season": 2023}, ROWS, ORACLE)
    with pytest.raises(InvalidInputError, match="no season 'winter'; its seasons are 2024/25, 2025/26"):
        aggregate(run_job({"kind": "scores"}, ROWS, ORACLE), season="winter")


def test_task_column_named_season_takes_precedence():
    season = pl.when(pl.col("location") == "01").then(pl.lit("wet")).otherwise(pl.lit("dry"))
    rows = ROWS.with_columns(season=season)
    result = run_job({"kind": "scores"}, rows, ORACLE)
    assert aggregate(result, by="season")["season"].to_list() == ["dry", "wet"]
    assert aggregate(result, by="location", season="wet")["location"].to_list() == ["01"]
    assert set(run_job({"kind": "scores", "season": "wet"}, rows, ORACLE).tables["scores"]["location"]) == {"01"}


def test_configured_seasons_order_named_rounds():
    round_id = pl.format("round_{}", pl.col("reference_date").rank("dense"))
    rows = ROWS.with_columns(round_id=round_id).drop("reference_date")
    assert aggregate(run_job({"kind": "scores"}, rows, ORACLE), season="latest")["n"].max() == 28 * 12
    seasons = {"late": {"from": "round_10"}, "early": {"from": "round_2", "to": "round_9"}}
    result = run_job({"kind": "scores"}, build_hub(rows, evaluation={"seasons": seasons}))
    assert aggregate(result, by="season").select("season", "n").rows() == [("early", 288), ("late", 684), (None, 36)]


@pytest.mark.parametrize(
    ("seasons", "message"),
    [
        ({"a": {"from": "2025-02-01", "to": "2025-01-01"}}, "from 2025-02-01 is after to 2025-01-01"),
        ({"a": {"from": "2025-01-01"}, "b": {"from": "2025-06-01"}}, "a and b overlap"),
        ({"a": {"from": "1/2/2025"}}, "is not a date such as"),
        ({"latest": {"from": "2025-01-01"}}, "cannot be a season's name"),
    ],
)
def test_invalid_seasons_are_refused(seasons, message):
    with pytest.raises(InvalidInputError, match=message):
        build_hub(evaluation={"seasons": seasons})


def test_round_after_the_configured_seasons_is_reported():
    hub = build_hub(evaluation={"seasons": {"2024/25": SEASONS["2024/25"]}})
    assert "round 2026-01-10 is in none of" in run_job({"kind": "scores"}, hub).summary["warnings"][-1]


def test_headline_ranks_the_latest_season_against_the_baseline():
    section = build_headline(finish_job(build_hub(baseline="birch-b"), kind="scores")).passages[0]
    assert (
        "Season 2025/26, target flu, on the natural scale, without negative horizons and location US." in section.text
    )
    scores = run_job({"kind": "scores"}, ROWS.filter(IS_NEW, IS_EVALUATED), ORACLE)
    expected = aggregate(scores, relative="wis", baseline="birch-b", interval=0.95)
    actual = pl.DataFrame(section.rows)
    assert actual.select("model_id", "verdict").rows() == [
        ("elm-new", "better"),
        ("birch-b", "baseline"),
        ("ash-a", "worse"),
    ]
    for name, expected_name in (("wis_scaled_relative_skill",) * 2, ("upper", "wis_scaled_relative_skill_upper")):
        assert actual[name].to_list() == pytest.approx(expected[expected_name].to_list())


def test_headline_keeps_excluded_tasks_if_the_job_has_no_others():
    section = build_headline(finish_job(build_hub(), kind="scores", filter={"location": ["US"]})).passages[0]
    assert "without" not in section.text.partition("The bounds")[0] and len(section.rows) == 3


def test_headline_stays_on_the_last_season_while_only_backcasts_are_observed():
    oracle = ORACLE.filter(pl.col("target_end_date") < NEW_ROUNDS[0])
    assert "Season 2024/25" in build_headline(finish_job(build_hub(oracle=oracle), kind="scores")).passages[0].text


def test_dominant_task_is_measured_and_named():
    task = {"reference_date": NEW_ROUNDS[2], "horizon": 1, "location": "04"}
    is_spike = pl.all_horizontal(pl.col(name) == value for name, value in {**task, "model_id": "birch-b"}.items())
    job = finish_job(build_hub(ROWS.with_columns(pl.col("value") * (1 + 1e4 * is_spike))), kind="importance")
    rows = job.load_table("importance")
    magnitudes = rows.filter(model_id="birch-b")["importance"].abs()
    share = aggregate(rows, na_action="worst").filter(model_id="birch-b")["max_task_share"].item()
    assert share == pytest.approx(magnitudes.max() / magnitudes.sum()) and share > 0.9
    texts = [section.text for section in build_headline(job).passages if "importance of birch-b" in section.text]
    assert len(texts) == 1 and "reference_date 2025-12-06, target flu, horizon 1, location 04" in texts[0]


@pytest.mark.parametrize("kind", KINDS)
def test_rescaled_job_equals_a_job_with_the_transform_at_any_batch_size(kind, monkeypatch):
    hub = build_hub()
    natural, log = finish_job(hub, kind=kind), finish_job(hub, kind=kind, transform="log1p")
    monkeypatch.setattr(rescaling, "_BATCH_SIZE", PartSize(100, 100_000))
    for source, scale, expected in ((natural, "log", log), (log, "natural", natural)):
        actual = rescaling.rescale_job(source, hub, scale, {})
        assert_frame_equal(actual.tables[kind], expected.load_table(kind))
        assert (actual.request, actual.summary) == (expected.request, expected.summary)


def test_costly_job_is_not_rescaled(monkeypatch):
    hub = build_hub(evaluation={"scale": "log"})
    job = finish_job(hub, kind="importance")
    assert "log(x + 1)" in build_headline(rescaling.apply_default_scale(job, lambda: hub)).passages[0].text
    monkeypatch.setattr(rescaling, "_MAX_SECONDS", 0)
    assert rescaling.apply_default_scale(job, lambda: hub) is job
    with pytest.raises(InvalidInputError, match="submit a job with that transform"):
        rescaling.rescale_job(job, hub, "log", {})


def test_library_overrides_and_restores_the_settings():
    inferred = get_evaluation(hub := build_hub())
    changed = set_evaluation(hub, seasons={"new": {"from": NEW_ROUNDS[0]}}, exclude={"location": ["01"]})
    assert aggregate(run_job({"kind": "scores"}, changed), season="new", evaluation=True)["n"].max() == 8 * 3 * 3
    assert get_evaluation(set_evaluation(changed)) == inferred
    with pytest.raises(InvalidInputError, match="exclude: unknown column 'state'"):
        set_evaluation(hub, exclude={"state": ["01"]})
