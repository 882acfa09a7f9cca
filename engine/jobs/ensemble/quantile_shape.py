"""The square-root scale on which ensembles are trained, and the centre and width of quantile forecasts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from hubscore.engine.arrays import Floats


def compute_signed_sqrt(values: Floats) -> Floats:
    return np.copysign(np.sqrt(np.abs(values)), values)


def compute_signed_square(roots: Floats) -> Floats:
    return roots * np.abs(roots)


def spans_median(levels: Floats) -> bool:
    """Return whether there are levels on both sides of 0.5, as `QuantileShape` requires."""
    return bool((levels < 0.5).any() and (levels > 0.5).any())


@dataclass(frozen=True)
class QuantileShape:
    """Quantiles `(..., level)` on the square-root scale. The properties are `(...)`."""

    roots: Floats
    levels: Floats

    @cached_property
    def centre(self) -> Floats:
        """The median, interpolated if 0.5 is not among the levels."""
        index, fraction = divmod(np.interp(0.5, self.levels, np.arange(len(self.levels))), 1)
        low, high = self.roots[..., int(index)], self.roots[..., int(index) + 1]
        centre: Floats = low + fraction * (high - low)
        return centre

    @cached_property
    def width(self) -> Floats:
        """The width of the central 80% interval."""
        width: Floats = self.get_distance(0.1) + self.get_distance(0.9)
        return width

    def get_distance(self, level: float) -> Floats:
        """Return the distance from the median to a quantile, scaled as for a normal from the nearest level."""
        is_same_side = np.sign(self.levels - 0.5) == np.sign(level - 0.5)
        index = int(np.where(is_same_side, np.abs(self.levels - level), np.inf).argmin())
        factor = ndtri(level) / ndtri(np.clip(self.levels[index], 1e-3, 1 - 1e-3))
        distance: Floats = np.abs(self.roots[..., index] - self.centre) * factor
        return distance
