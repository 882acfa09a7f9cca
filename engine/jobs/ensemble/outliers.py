"""Detection of forecasts whose order of magnitude differs from the other members', such as unit errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.averages import compute_median

# Members often differ by a factor of 5, rarely by 20. A unit error of 1,000 is detected in any forecast that would
# otherwise be within a factor of 50 of the others.
OUTLIER_FACTOR = 20
_UNIT_ERROR_FACTOR = 1000
MAX_MAGNITUDE = 1e15  # no count or rate is larger, in any unit


@dataclass(frozen=True)
class OutlierFlags:
    """Result of outlier detection. All arrays are `(task, member)`."""

    is_outlier: Bools
    is_undecided: Bools  # a task's only two members disagree, and no reference identifies the outlier
    ratio: Floats  # a forecast's magnitude over the task's median; with two members, over the other's

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> OutlierFlags:
        return cls(np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape))


def compute_magnitude(values: Floats) -> Floats:
    """Return each forecast's maximum absolute value, reducing `(..., id)` to `(...)`."""
    magnitude: Floats = np.abs(values).max(-1)
    return magnitude


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def find_outliers(values: Floats, get_reference_magnitude: Callable[[Ints], Floats]) -> OutlierFlags:
    """Compare the magnitude of each forecast in `(task, member, id)` with the members' median magnitude.

    Two members have no majority. For those tasks, `get_reference_magnitude` returns an external magnitude or NaN.
    A forecast above `MAX_MAGNITUDE` is an outlier even in a majority, unless all of its task's forecasts are.
    """
    magnitude, min_absolute = compute_magnitude(values), np.abs(values).min(-1)
    is_impossible = (magnitude > MAX_MAGNITUDE) & (magnitude <= MAX_MAGNITUDE).any(1, keepdims=True)
    impossible_magnitude = np.where(is_impossible, magnitude, np.nan)
    magnitude[is_impossible] = min_absolute[is_impossible] = np.nan
    count = (~np.isnan(magnitude)).sum(1, keepdims=True)
    is_pair = count == 2

    def get_peer_value(numbers: Floats) -> Floats:
        low, high = (extreme.reduce(numbers, 1, keepdims=True) for extreme in (np.fmin, np.fmax))
        other = np.where(np.isnan(numbers), np.nan, np.where(numbers == high, low, high))
        return np.where(is_pair, other, compute_median(numbers[:, :, None]))

    peer_magnitude = get_peer_value(magnitude)
    # Where the other members forecast 0, the round's smallest positive task median sets the scale.
    task_median = compute_median(magnitude[:, :, None])
    ratio = magnitude / np.where(peer_magnitude > 0, peer_magnitude, task_median[task_median > 0].min(initial=np.inf))
    is_high = ratio > OUTLIER_FACTOR
    # A small magnitude is no evidence of an error if signs are mixed, or if it is 0 and the others include 0.
    has_mixed_signs = np.reshape((values < 0).any((1, 2)) & (values > 0).any((1, 2)), (-1, 1))
    is_informative = ~has_mixed_signs & ((magnitude > 0) | (get_peer_value(min_absolute) > 0))
    is_low = is_informative & (magnitude * OUTLIER_FACTOR < peer_magnitude)
    is_outlier, is_undecided = (is_high | is_low) & (count > 2), np.zeros(magnitude.shape, bool)

    disputed = np.flatnonzero(is_pair[:, 0] & (is_low | (is_high & (peer_magnitude > 0))).any(1))
    if len(disputed):
        magnitudes, reference = magnitude[disputed], get_reference_magnitude(disputed)[:, None]
        larger = np.nanmax(magnitudes, 1, keepdims=True)
        smaller = np.maximum(np.nanmin(magnitudes, 1, keepdims=True), larger / _UNIT_ERROR_FACTOR)
        midpoint = np.sqrt(smaller) * np.sqrt(larger)
        is_too_low = (reference > midpoint) & is_low[disputed]
        is_outlier[disputed] = np.where(magnitudes == larger, reference <= midpoint, is_too_low)
        is_undecided[disputed] = np.isnan(reference) & ~np.isnan(magnitudes)
    ratio = np.where(is_impossible, impossible_magnitude / task_median, ratio)
    return OutlierFlags(is_outlier | is_impossible, is_undecided, ratio)
