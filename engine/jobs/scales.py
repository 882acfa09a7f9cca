"""The scales on which a job's scores can be read, and their relation to the `transform` option."""

from collections.abc import Mapping
from typing import Any, get_args

from hubscore.schemas.options import PROBABILITY_TYPES, Scale, Transform

SCALE_TRANSFORMS: dict[Scale, Transform | None] = {"natural": None, "log": Transform(fun="log1p")}
SCALABLE_KINDS = ("scores", "importance")  # each has a main table of its own name


def list_scales(request: Mapping[str, Any]) -> list[str]:
    """Return the scales on which the job with this resolved `request` can be read."""
    is_scalable = request.get("kind") in SCALABLE_KINDS and request.get("output_type") not in PROBABILITY_TYPES
    return list(dict.fromkeys([*(get_args(Scale) if is_scalable else ()), get_job_scale(request)]))


def get_job_scale(request: Mapping[str, Any]) -> str:
    """Return the scale of a job's stored tables: `natural`, `log` for any logarithm, or `sqrt`."""
    if not (transform := request.get("transform")):
        return "natural"
    return "sqrt" if transform["fun"] == "sqrt" else "log"


def get_default_scale(request: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    """Return the scale that headlines, history and pages show: that of the job's `transform`, else the hub's."""
    hub_scale: str = summary.get("evaluation", {}).get("scale", "natural")
    return hub_scale if not request.get("transform") and hub_scale in list_scales(request) else get_job_scale(request)


def describe_scale(request: Mapping[str, Any]) -> str:
    """Describe a job's scale as a noun phrase, with the formula of its transform."""
    if not (transform := request.get("transform")):
        return "the natural scale"
    offset = 1 if transform["fun"] == "log1p" else transform.get("offset", 0)
    name = "log" if transform["fun"] in ("log1p", "log_shift") else transform["fun"]
    argument = f"x {'-' if offset < 0 else '+'} {abs(offset):g}" if offset else "x"
    return f"the scale {name}({argument})"
