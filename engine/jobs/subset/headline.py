"""Text for a subset job's headline and messages: the selection, its validation, and the excluded models."""

from collections.abc import Collection, Mapping

from hubscore.engine.jobs.subset.objective import compute_gain
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.schemas.formatting import join_names

_MAX_HEADLINE_NAMES = 20
_EXCLUSION_REASONS = {
    "no_draws": "no draws",
    "no_likelihood": "no finite likelihood",
    "no_weight": "no base weight",
    "min_coverage": "forecast too few of the tasks for min_coverage",
    "available_in": "no submission in the available_in round",
}


def format_names(names: Collection[str], max_names: int = 10) -> str:
    return join_names([repr(name) for name in sorted(names)], max_names)


def format_excluded_models(excluded: Mapping[str, str], max_names: int = 10) -> str:
    """Format the excluded models, grouped by reason."""
    groups = {
        text: [model for model, model_reason in excluded.items() if model_reason == reason]
        for reason, text in _EXCLUSION_REASONS.items()
    }
    return "; ".join(f"{format_names(models, max_names)} ({text})" for text, models in groups.items() if models)


def describe_selection(request: Mapping[str, object], summary: SubsetSummary) -> str:
    """Describe the selection and its validation."""
    n, total, is_calibration = summary["optimal_n"], summary["diagnostics_n"], summary["output_type"] == "sample"
    noun = "member" if is_calibration else "candidate"
    if total == 1:
        return f"There is only one {noun}, so there was nothing to choose."
    if n == total:
        reason = "no smaller ensemble scored better"
        if isinstance(min_n := request.get("min_n"), int) and min_n >= total:
            reason = "min_n allows no smaller ensemble"
        elif summary["stability_flag"]:
            reason = "size makes almost no difference to the score"
        holdout = "" if summary["in_sample"] else " So on the holdout it neither gains nor loses against them."
        return f"The ensemble keeps all {total} {noun}s: {reason}.{holdout}"
    data = "observations" if is_calibration else "rounds"
    gain = compute_gain(summary["optimal_score"], summary["diagnostics_score"], summary["objective"])
    text = f"The search chose {n} of {total} {noun}s."
    if gain is not None:
        text += f" On the {data} that chose them, their {_describe_gain(gain, summary)} than that of all {total}."
    return f"{text} {_describe_validation(request, summary)}"


def describe_exclusions(summary: SubsetSummary) -> str | None:
    """Describe the excluded models and their reasons, or return None if there are none."""
    if not (models := summary["left_out"]):
        return None
    label = "Left out" if summary["output_type"] == "sample" else "Barred"
    return f"{label}: {format_excluded_models(models, _MAX_HEADLINE_NAMES)}."


def _describe_validation(request: Mapping[str, object], summary: SubsetSummary) -> str:
    if not (validation := summary.get("validation")):  # a calibration's summary has no such field
        return "That is in sample and has not been tested on other data, where a smaller ensemble may do worse."

    gain, lower, upper = validation["gain"], validation["lower"], validation["upper"]
    outcome = "held up" if gain > 0 else "did not hold up"
    result = f"{_describe_gain(gain, summary)} than that of all candidates"
    if lower is not None and upper is not None:
        result += f" (95% interval: {_format_gain(upper)} to {_format_gain(lower)})"
    if not summary["in_sample"]:
        text = f"The choice {outcome}: on the holdout, from {request['holdout_from']}, its {result}."
    else:
        splits = validation["splits"]
        win_count = sum((split["gain"] or 0) > 0 for split in splits)
        rounds = "one round" if validation["n_rounds"] == 1 else f"{validation['n_rounds']} rounds"
        text = (
            f"That is in sample, so the search was also run as of earlier rounds, and tested on those that followed. "
            f"It {outcome}: it won at {win_count} of {len(splits)} splits, and over {rounds} its {result}."
        )
    if gain <= 0:
        return f"{text} On this evidence, keep all candidates."
    if lower is None:
        return f"{text} There is no interval to tell that gain from chance."
    return text if lower > 0 else f"{text} A gain of that size could be chance."


def _describe_gain(gain: float, summary: SubsetSummary) -> str:
    if summary["objective"] == "r2_bias":
        return f"r2_bias score was {abs(gain):.3g} {'higher' if gain > 0 else 'lower'}"
    return f"{summary['objective'].upper()} was {_format_gain(gain) if gain else 'no lower'}"


def _format_gain(gain: float) -> str:
    return f"{abs(gain):.1%} {'lower' if gain > 0 else 'higher'}"
