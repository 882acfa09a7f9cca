"""Display names and descriptions of metrics, terms and job options."""

import json
from collections.abc import Mapping
from typing import Any

# Lazy because `push` uses this module and must not load numpy.
lazy from hubscore.engine.scoring.metrics import parse_nominal_coverage

# metric -> (display name, definition)
_METRICS = {
    "wis": ("WIS", "The weighted interval score: a quantile forecast's error, in the target's units."),
    "crps": ("CRPS", "The continuous ranked probability score: a sample forecast's error, in the target's units."),
    "rps": ("RPS", "The ranked probability score: the squared error of the chances summed over ordered categories."),
    "log_score": ("log score", "Minus the logarithm of the chance, or density, given to what happened."),
    "mae": ("MAE", "The mean absolute error."),
    "ae_median": ("error of median", "How far the forecast's median was from the observation."),
    "ae_point": ("absolute error", "How far the point forecast was from the observation."),
    "se_point": ("squared error", "The square of the point forecast's error."),
    "se_mean": ("squared error of mean", "The square of the error of the forecast's mean."),
    "energy_score": ("energy score", "The error of a sample forecast's whole trajectories, in the target's units."),
    "variogram_score": ("variogram score", "The error in how a sample forecast's tasks move together."),
    "dss": ("DSS", "The Dawid-Sebastiani score, which judges a forecast by its mean and variance."),
    "mad": ("MAD", "The median absolute deviation of a forecast's samples: its width."),
}
TERMS = {
    **{name: f"{text} Lower is better." for name, text in _METRICS.values()},
    "relative skill": "A model's score over each other model's, on the tasks that both forecast, averaged "
    "geometrically. It is fair to models that skipped hard weeks. Lower is better.",
    "LOMO": "Leave one model out: the whole ensemble is compared with the same without the model.",
    "LASOMO": "Leave all subsets of models out: every possible ensemble is compared with and without the model.",
    "interaction": "How much more the ensemble loses without both of two members than without each in turn, as a "
    "share of its score. Above zero they cover for each other, so the importance of each understates the pair.",
    "error correlation": "The correlation of the errors of two models' medians, on the square-root scale. Near 1, "
    "they miss in the same direction by similar amounts.",
    "agreement": "The share of the published ensemble's values that hubscore reproduces from the members' forecasts.",
    "log scale": "Forecasts and observations are transformed before scoring, so errors count in proportion, and small "
    "locations and quiet weeks weigh as much as large ones.",
    "coverage": "The share of observations that fell inside a forecast's central interval. It should match the "
    "interval's level: less is overconfident.",
    "bias": "From -1, always too low, to 1, always too high. Nearer 0 is better.",
    "task": "One thing to forecast: a target at one location and horizon, in one round.",
    "horizon": "How many steps, usually weeks, after the round the forecast is for.",
    "backtest": "Each recipe is built for every past round from what was known then, and scored on what followed.",
}
IMPORTANCE_DEFINITIONS = {
    "lomo": "How much worse the whole ensemble scores without a model, as a share of the ensemble's score (LOMO).",
    "lasomo": "How much a model improves the score of an ensemble of some of the other members, averaged over all such "
    "ensembles, as a share of the whole ensemble's score (LASOMO). It is not the effect of dropping the model.",
}
EXCLUSION_DESCRIPTIONS = {
    "unobserved": "have no observation yet",
    "incomplete": "lack a level, category or threshold of their task",
    "outside_transform": "have a value or observation that the transform cannot take",
    "too_few_models": "are of tasks with too few models to compare",
    "ignored": "are ignored by the hub's settings",
    "out_of_bounds": "are of a target whose observations lie outside its bounds",
}


def format_metric(metric: str) -> str:
    if level := parse_nominal_coverage(metric):
        return f"{level:g}% coverage"
    return _METRICS[metric][0] if metric in _METRICS else metric.replace("_", " ")


def capitalize(text: str) -> str:
    """Uppercase the first letter only; unlike `str.capitalize`, this preserves abbreviations."""
    return text[:1].upper() + text[1:]


def format_sentence(text: str) -> str:
    """Punctuate a warning or error message. The first word may be a name, so only a plain word is capitalized."""
    return f"{capitalize(text) if text.partition(' ')[0].isalpha() else text}".rstrip(".") + "."


def format_scale(scale: str | None) -> str:
    return f"{(scale or 'natural').replace('sqrt', 'square-root')} scale"


def format_season(season: str | None) -> str:
    return f"season {season}" if season else "all seasons"


def format_method(ensemble_fun: str | None, agg_fun: str | None) -> str:
    return "linear pool" if ensemble_fun == "linear_pool" else (agg_fun or "mean").replace("_", " ")


def describe_importance_method(request: Mapping[str, Any], output_type: str) -> str:
    """Return text such as "leave one model out (LOMO) of the median ensemble"."""
    method = format_method("linear_pool" if output_type == "sample" else request["ensemble_fun"], request["agg_fun"])
    if request["importance_algorithm"] == "lomo":
        return f"leave one model out (LOMO) of the {method} ensemble"
    return f"leave all subsets of models out (LASOMO) of the {method} ensemble"


def describe_job_filters(request: Mapping[str, Any]) -> list[str]:
    """Describe the options with which a job filtered or transformed the forecasts."""
    texts = [f"only {_format_conditions(request['filter'])}"] if request.get("filter") else []
    if exclude := request.get("exclude"):
        parts = map(_format_conditions, exclude) if isinstance(exclude, list) else [_format_conditions(exclude, " or ")]
        texts.append(f"without {'; '.join(parts)}")
    if request.get("n_last"):
        texts.append(f"the last {request['n_last']} rounds")
    if request.get("as_of"):
        texts.append(f"as things stood on {request['as_of']}")
    if transform := request.get("transform"):
        offset = f" with offset {transform['offset']:g}" if transform.get("offset") else ""
        texts.append(f"scored after the transform {transform['fun']}{offset}")
    return [text if len(text) <= 400 else f"{text[:400]}…" for text in texts]


def _format_conditions(conditions: Mapping[str, Any], separator: str = " and ") -> str:
    def format_values(values: Any) -> str:
        if isinstance(values, list):
            return ", ".join(value if isinstance(value, str) else json.dumps(value) for value in values)
        bounds = (("from", values.get("min")), ("up to", values.get("max")))
        return " ".join(f"{word} {bound}" for word, bound in bounds if bound is not None)

    return separator.join(f"{name} {format_values(values)}" for name, values in conditions.items())
