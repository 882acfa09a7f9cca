"""Scale transforms applied to forecasts and observations before scoring."""

from collections.abc import Callable

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import PROBABILITY_TYPES, OutputType, Transform, TransformName

# (function, inverse)
_FUNCTIONS: dict[TransformName, tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]] = {
    "log_shift": (np.log, np.exp),
    "log": (np.log, np.exp),
    "log2": (np.log2, np.exp2),
    "log10": (np.log10, lambda values: 10.0**values),
    "log1p": (np.log1p, np.expm1),
    "sqrt": (np.sqrt, np.square),
}


def apply_transform(values: Floats, transform: Transform | None) -> Floats:
    if transform is None:
        return values
    return _FUNCTIONS[transform.fun][0](values + transform.offset if transform.offset else values)


def invert_transform(values: Floats, transform: Transform | None) -> Floats:
    return values if transform is None else _FUNCTIONS[transform.fun][1](values) - transform.offset


def is_outside_domain(values: Floats, transform: Transform) -> Bools:
    """Return where the transform has no finite value. NaN marks an absent value and is not outside."""
    if transform.fun == "sqrt":
        return values < 0
    return values <= (-1 if transform.fun == "log1p" else -transform.offset)


def clamp_to_domain(values: Floats, transform: Transform, output_type: OutputType) -> Floats:
    """Clamp to 0 the negative `values` `(forecast, id)` outside the transform's domain; return `values` itself if none.

    A model is thus scored on its worst forecasts too. Members are clamped before they are combined: an ensemble lies
    between its members, so it is in the domain as well.
    """
    clamped = is_outside_domain(values, transform) & (values < 0)
    if not clamped.any():
        return values
    if output_type == "quantile":
        # Also clamp higher quantiles that are negative, which would otherwise cross the clamped ones.
        clamped = clamped.any(-1, keepdims=True) & (values < 0)
    return np.where(clamped, 0.0, values)


def check_transform(transform: Transform | None, output_type: OutputType) -> None:
    """Raise InvalidInputError if a transform is requested for probabilities."""
    if transform and output_type in PROBABILITY_TYPES:
        raise InvalidInputError(
            f"transform does not apply to output_type {output_type}, whose values are probabilities"
        )
