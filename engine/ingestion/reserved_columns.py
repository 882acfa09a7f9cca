"""Names of result columns and query parameters, which task columns must not use."""

from collections.abc import Iterable

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.scoring.metrics import is_metric

_RESERVED_NAMES = {
    *("importance", "std_error", "score", "ensemble_score", "reason", "oracle_value", "n", "n_missing"),
    *("lower", "upper", "by", "format", "limit", "offset", "revision", "sort"),
}


def is_reserved(name: str) -> bool:
    return name in _RESERVED_NAMES or is_metric(name)


def get_result_task_columns(names: Iterable[str]) -> list[str]:
    return [name for name in get_task_columns(names) if not is_reserved(name)]
