"""Sentences that state what a model's importance or addition shows, and no more."""

from collections.abc import Mapping
from typing import Any

from hubscore.engine.reports.figures.models import format_estimate
from hubscore.engine.reports.rankings import Ranking
from hubscore.engine.scoring.intervals import MIN_ROUNDS


def describe_interval(row: Mapping[str, Any], ratio: bool = False) -> str:
    """Return a sentence with the interval of a ranking's `row`, or an empty string if it has none."""
    if row["lower"] is None:
        return ""
    return f"95% interval {format_estimate(row['lower'], ratio)} to {format_estimate(row['upper'], ratio)}."


def get_evidence_label(ranking: Ranking, row: Mapping[str, Any], is_addition: bool = False) -> str:
    """Return a few words on what the row shows, for a table cell."""
    if row["model_id"] in ranking.dominant_tasks:
        return "rests on one task"
    if row["lower"] is None:
        return "too few rounds"
    labels = ("would help", "would hurt") if is_addition else ("helps", "hurts")
    return labels[row["tone"] == "bad"] if row["tone"] else "unclear"


def describe_verdict(ranking: Ranking, row: Mapping[str, Any], is_addition: bool = False) -> str:
    """Return the verdict on one model, or the reason that there is none."""
    if task := ranking.dominant_tasks.get(row["model_id"]):
        return f"No verdict. {task}"
    if row["lower"] is None:
        return f"No verdict: an interval needs {MIN_ROUNDS} scored rounds."
    if not row["tone"]:
        return f"It is unclear whether it {'would help or hurt' if is_addition else 'helps or hurts'} the ensemble."
    return f"It {get_evidence_label(ranking, row, is_addition)} the ensemble."
