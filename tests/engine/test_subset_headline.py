"""Validation of a hub model selection on holdout rounds, and its description in the headline."""

import datetime as dt
import json

import numpy as np
import polars as pl
import pytest

from hubscore.engine import optimize_ensemble_subset
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.subset.job import build_subset_headline
from tests.support import reference_subset as reference

ROUND = pl.col("reference_date")
WEEKS = [dt.date(2025, 1, 4) + dt.timedelta(weeks=week) for week in range(16)]


def build_median_hub(errors, weeks=WEEKS):
    """Build a hub whose observations are 100. `errors(week)` returns each model's error, or None for no forecast."""
    rows = [
        (f"m{model}", day, day, "median", None, 100.0 + error)
        for week, day in enumerate(weeks)
        for model, error in enumerate(errors(week))
        if error is not None
    ]
    names = ["model_id", "reference_date", "target_end_date", *reference.NON_TASK_COLUMNS[1:]]
    return pl.DataFrame(rows, names, orient="row"), pl.DataFrame({"target_end_date": weeks, "oracle_value": 100.0})


def get_headline_text(result, **request):
    text = " ".join(
        section.text
        for section in build_subset_headline(FinishedJob(request, result.summary, result.tables.__getitem__))
    )
    assert "best" not in text
    return text


def run_subset(data, **options):
    options = {"min_n": 1, **options}
    result = optimize_ensemble_subset(*data, **options)
    return json.loads(json.dumps(result.summary, allow_nan=False)), get_headline_text(result, **options)


@pytest.mark.parametrize("options", [{}, {"search": "greedy", "agg_fun": "median", "objective": "r2_bias"}])
def test_each_split_matches_a_job_with_holdout_from(options):
    rows, oracle = reference.generate_hub(1)
    summary, _ = run_subset((rows, oracle), **options)
    splits = summary["validation"]["splits"]
    assert [split["holdout_from"] for split in splits] == [str(reference.ROUNDS[i]) for i in (2, 4, 6)]
    for split, last in zip(splits, reference.ROUNDS[3::2], strict=True):
        holdout, _ = run_subset((rows.filter(last >= ROUND), oracle), holdout_from=split["holdout_from"], **options)
        selected, full = holdout["optimal_holdout_score"], holdout["diagnostics_holdout_score"]
        assert split["gain"] == pytest.approx(selected - full if options else 1 - selected / full, abs=1e-12)
        assert (split["n"], split["n_tasks"]) == (holdout["optimal_n"], holdout["n_holdout_tasks"])
    unvalidated, _ = run_subset((rows, oracle), n_splits=0, **options)
    assert unvalidated == summary | {"validation": None}


def test_consistently_better_model_has_a_significant_gain():
    summary, text = run_subset(build_median_hub(lambda week: [2 + week % 2 / 10, 6 + week % 2 / 5]))
    validation = summary["validation"]
    assert validation["gain"] == pytest.approx(1 - 2.05 / 4.075) and validation["n_rounds"] == 12
    assert 0.45 < validation["lower"] < validation["gain"] < validation["upper"] < 0.55
    assert (
        "It held up: it won at 3 of 3 splits, and over 12 rounds its MAE was 49.7% lower" in text
        and "chance" not in text
    )


def test_alternating_best_model_has_a_negative_gain():
    summary, text = run_subset(build_median_hub(lambda week: [[1, 2], [9, 1], [1, 30], [70, 1]][week // 4]))
    assert summary["in_sample"] and summary["optimal_model_ids"] == ["m1"]
    assert summary["validation"]["gain"] == pytest.approx(1 - (9 + 30 + 70) / (5 + 15.5 + 35.5))
    assert "did not hold up: it won at 0 of 3 splits, and over 12 rounds its MAE was 94.6% higher" in text
    assert "keep all candidates" in text


def test_gain_whose_interval_includes_zero_is_reported_as_uncertain():
    summary, text = run_subset(build_median_hub(lambda week: [[1, 9], [1, 9], [11, 1], [3, 9]][week // 4]))
    assert summary["validation"]["lower"] < 0 < summary["validation"]["gain"] and "could be chance" in text


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([1, 3], "The choice held up: on the holdout, from 2025-03-29, its MAE was 50.0% lower"),
        ([3, 1], "The choice did not hold up: on the holdout, from 2025-03-29, its MAE was 50.0% higher"),
    ],
)
def test_holdout_is_described_without_an_undefined_interval(later, expected):
    data = build_median_hub(lambda week: [1, 9] if week < 12 else later)
    _, text = run_subset(data, holdout_from=str(WEEKS[12]))
    assert expected in text and "interval:" not in text


def test_ineligible_models_are_listed_with_reasons():
    data = build_median_hub(lambda week: [1, 9, 0 if week > 12 else None, 0 if week < 15 else None])
    summary, text = run_subset(data, available_in="latest")
    assert summary["left_out"] == {"m2": "min_coverage", "m3": "available_in"}
    assert "Barred: 'm2' (forecast too few of the tasks for min_coverage); 'm3' (no submission in" in text
    # m3 is a candidate in the earlier splits, because it misses only the last round.
    assert [split["n_candidates"] for split in summary["validation"]["splits"]] == [3, 3, 3]


def test_single_round_is_reported_as_in_sample():
    summary, text = run_subset(build_median_hub(lambda _: [1, 9], WEEKS[:1]))
    assert summary["validation"] is None and "in sample and has not been tested" in text


@pytest.mark.parametrize(
    ("errors", "min_n", "reason"),
    [([5, 5], 1, "almost no difference"), ([5, -4], 1, "no smaller ensemble scored better"), ([1, 9], 4, "min_n")],
)
def test_selecting_all_candidates_is_explained(errors, min_n, reason):
    _, text = run_subset(build_median_hub(lambda _: errors), min_n=min_n)
    assert text.startswith("The ensemble keeps all 2 candidates") and reason in text


def test_calibration_is_in_sample_and_lists_failed_members():
    rows, oracle, likelihoods = reference.generate_calibration(8)
    summary, text = run_subset((rows, oracle), likelihoods=likelihoods | {"m09": 0.0, "m10": np.nan})
    assert f"chose {summary['optimal_n']} of 9 members" in text and "in sample and has not been tested" in text
    assert "Left out: 'm09' (no draws); 'm10' (no finite likelihood)." in text


def test_single_candidate_is_reported():
    assert run_subset(build_median_hub(lambda _: [1]))[1].startswith("There is only one candidate")


def test_validation_is_skipped_without_rounds_and_warns_without_target_dates():
    rows, oracle = build_median_hub(lambda _: [1, 9])
    assert run_subset((rows.drop("reference_date"), oracle))[0]["validation"] is None
    summary, _ = run_subset([frame.rename({"target_end_date": "week"}) for frame in (rows, oracle)])
    assert summary["validation"]["gain"] == pytest.approx(0.8) and "could not compare" in summary["warnings"][0]
