"""Rules for rounding an ensemble's values, and their inference from a published ensemble."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.schemas.options import PROBABILITY_TYPES

# In order of preference. The `outward` modes round quantiles down below the median level, and up above it.
type Mode = Literal[
    "nearest", "outward", "outward_median_down", "outward_median_nearest", "half_even", "half_up", "down", "up"
]
_MODE_DESCRIPTIONS = {
    "outward": ", down below the median level and up from it",
    "outward_median_down": ", down through the median level and up above it",
    "outward_median_nearest": ", down below the median level and up above it",
    "down": ", downwards",
    "up": ", upwards",
}
_MAX_DIGITS = 8
_MIN_MATCH_FRACTION = 0.5
_MIN_DISTINCT_VALUES = 20  # to infer rounding from the published values alone


@dataclass(frozen=True)
class Rounding:
    digits: int
    mode: Mode = "nearest"
    is_significant: bool = False  # whether `digits` counts significant digits instead of decimal places
    # Whether a value within rounding error of a step is that step. R's ceiling() takes 7.000000000000001 to 8, which
    # reproduces a median; but the error of a mean depends on its implementation.
    is_tolerant: bool = True

    @property
    def gives_integers(self) -> bool:
        return self.digits == 0

    def describe(self) -> str:
        unit = "significant digits" if self.is_significant else "decimal places"
        return ("integers" if self.gives_integers else f"{self.digits} {unit}") + _MODE_DESCRIPTIONS.get(self.mode, "")

    @np.errstate(all="ignore")
    def round_values(self, values: Floats, levels: Floats) -> Floats:
        """Round `values`. `levels` has each one's quantile level, or 0.5 for other output types."""
        places = np.full(len(values), float(self.digits))
        if self.is_significant:
            places -= np.floor(np.log10(np.abs(np.where(values == 0, 1, values)))) + 1
        # Only non-negative powers of ten are exact.
        multiplier, divisor = 10 ** np.maximum(places, 0), 10 ** np.maximum(-places, 0)
        scaled = values * multiplier / divisor
        tolerance = 1e-12 * self.is_tolerant * np.abs(scaled)
        exact = np.where(np.abs(scaled - np.rint(scaled)) <= tolerance, np.rint(scaled), scaled)
        down, up = (function(exact) * divisor / multiplier for function in (np.floor, np.ceil))
        # R's round() compares the distances in floating point, and takes the even candidate on a tie.
        nearest_is_up = np.where(up - values == values - down, np.floor(exact) % 2 == 1, up - values < values - down)
        is_up = {
            "nearest": nearest_is_up,
            "outward": levels >= 0.5,
            "outward_median_down": levels > 0.5,
            "outward_median_nearest": np.where(levels == 0.5, nearest_is_up, levels > 0.5),
            "half_even": np.rint(exact) > exact,
            "half_up": exact % 1 >= 0.5,
            "down": False,
            "up": True,
        }[self.mode]
        rounded = np.where(is_up, up, down)
        return np.where(np.isfinite(rounded), rounded, values)


def infer_rounding(published: Floats, unrounded: Floats, levels: Floats, output_type: str) -> Rounding | None:
    """Return the rule that turns the most of `unrounded` into `published`, or None if no rounding does as well.

    `unrounded` is NaN where the members do not give the value.
    """

    if output_type in PROBABILITY_TYPES and np.isin(published, (0, 1)).all():
        return None  # certain outcomes, as at the end of a season, show no precision

    def count_matches(values: Floats, expected: Floats) -> int:
        return int(np.isclose(values, expected, rtol=1e-12, atol=1e-15).sum())

    def find_precision(is_significant: bool) -> Rounding | None:
        rules = (Rounding(digits, "nearest", is_significant) for digits in range(is_significant, _MAX_DIGITS + 1))
        return next(
            (r for r in rules if count_matches(r.round_values(published, levels), published) == len(published)), None
        )

    precisions = [rule for rule in map(find_precision, (False, True)) if rule]
    modes = [mode for mode in get_args(Mode.__value__) if output_type == "quantile" or not mode.startswith("outward")]
    candidates = [Rounding(rule.digits, mode, rule.is_significant) for rule in precisions for mode in modes]
    # Scaling to decimal places has its own rounding error, so only integers can be intolerant.
    intolerant = [replace(rule, is_tolerant=False) for rule in candidates if rule.gives_integers]
    candidates = [*intolerant, *candidates]
    counts: dict[Rounding | None, int] = {None: count_matches(unrounded, published)}
    counts |= {rule: count_matches(rule.round_values(unrounded, levels), published) for rule in candidates}
    best = max(counts, key=counts.__getitem__)
    if counts[best] >= _MIN_MATCH_FRACTION * len(published):
        return best
    return precisions[0] if precisions and len(np.unique(published)) >= _MIN_DISTINCT_VALUES else None
