"""Library functions that read and change a hub's evaluation settings."""

from dataclasses import replace
from typing import Unpack

from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.seasons import Evaluation
from hubscore.engine.hub.settings import apply_settings
from hubscore.engine.library.keywords import EvaluationKeywords
from hubscore.engine.selection.evaluation import resolve_evaluation
from hubscore.engine.selection.selection import build_setting_predicates
from hubscore.schemas.hubs import HubUpdate


def get_evaluation(hub: Hub) -> Evaluation:
    """Get a hub's seasons, the tasks that its rankings omit, and its scale.

    Args:
        hub: The return value of `read_hub` or `set_evaluation`.

    Returns:
        The `evaluation` that the service gives for the hub, with the inferred fields filled in.

    Example:
        >>> from hubscore.engine import read_hub
        >>> list(get_evaluation(read_hub("FluSight-forecast-hub"))["seasons"])  # doctest: +SKIP
        ['2023/24', '2024/25', '2025/26']
    """
    return resolve_evaluation(hub)


def set_evaluation(hub: Hub, **settings: Unpack[EvaluationKeywords]) -> Hub:
    """Override a hub's evaluation settings, as `PUT /v1/hubs/{hub}` does.

    Args:
        hub: The return value of `read_hub`. It is not modified.
        **settings: `seasons`, `exclude` and `scale`; see docs/rankings.md. An omitted one is inferred.

    Returns:
        A hub with the same data and these settings.

    Example:
        >>> from hubscore.engine import read_hub
        >>> hub = set_evaluation(read_hub("FluSight-forecast-hub"), exclude={"horizon": [-1]})  # doctest: +SKIP
    """
    config = apply_settings(hub.config, HubUpdate.from_dict({"evaluation": settings}))
    changed = replace(hub, inventory=replace(hub.inventory, config=config))
    build_setting_predicates(changed, config.evaluation.get("exclude", []), "exclude")
    return changed
