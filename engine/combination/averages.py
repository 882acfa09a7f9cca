"""Weighted averages over members, computed separately for each level or category.

Each takes values `(..., member, id)` and weights that broadcast to `(..., member)`, or None for equal weights, and
returns `(..., id)`. NaN or a weight of 0 marks an absent member. With no member, the average is NaN.
"""

from collections.abc import Callable

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import AggFun

# A fraction of the total weight between these bounds is exactly half, so that rounding cannot break a tie.
HALF_WEIGHT_BOUNDS = (0.5 - 1e-10, 0.5 + 1e-10)


@np.errstate(invalid="ignore")
def compute_mean(values: Floats, weights: Floats | None = None) -> Floats:
    """Return `sum(w x) / sum(w)`."""
    scaled = ~np.isnan(values) if weights is None else scale_weights(values, weights)
    return np.where(scaled > 0, scaled * values, 0.0).sum(-2) / scaled.sum(-2)


@np.errstate(divide="ignore", invalid="ignore")
def compute_geometric_mean(values: Floats, weights: Floats | None = None) -> Floats:
    """Return `exp(mean(log x))`. The values must satisfy `require_non_negative`."""
    return np.exp(compute_mean(np.log(values), weights))


def compute_median(values: Floats, weights: Floats | None = None) -> Floats:
    """Return the least value whose cumulative weight exceeds half of the total, as R's hubEnsembles does.

    Where a cumulative weight is exactly half, return the mean of that value and the next, so equal weights give the
    ordinary median. This is `matrixStats::weightedMedian(interpolate = FALSE)`.
    """
    if weights is None:
        ordered, count = np.sort(values, -2), (~np.isnan(values)).sum(-2, keepdims=True)  # NaN sorts last
        low, high = (np.take_along_axis(ordered, rank, -2) for rank in ((count - 1) // 2, count // 2))
        return ((low + high) / 2).squeeze(-2)

    scaled = scale_weights(values, weights)
    values = np.broadcast_to(values, scaled.shape)
    order = np.argsort(values, -2)
    return compute_sorted_median(np.take_along_axis(values, order, -2), np.take_along_axis(scaled, order, -2))


def compute_sorted_median(ordered: Floats, weights: Floats) -> Floats:
    """Return the weighted median of members in ascending order, skipping those of weight 0."""
    cumulative = weights.cumsum(-2)
    total = cumulative[..., -1:, :]
    ranks = ((cumulative >= fraction * total).argmax(-2, keepdims=True) for fraction in HALF_WEIGHT_BOUNDS)
    low, high = (np.take_along_axis(ordered, rank, -2) for rank in ranks)
    return np.where(total > 0, (low + high) / 2, np.nan).squeeze(-2)


AVERAGES: dict[AggFun, Callable[[Floats, Floats | None], Floats]] = {
    "mean": compute_mean,
    "median": compute_median,
    "geometric_mean": compute_geometric_mean,
}


def scale_weights(values: Floats, weights: Floats) -> Floats:
    """Return `(..., member, id)`: each value's weight divided by the largest one present, or 0 if it is absent."""
    present = np.where(np.isnan(values), 0.0, weights[..., None])
    max_weight = present.max(-2, keepdims=True)
    return present / np.where(max_weight > 0, max_weight, 1.0)


def require_non_negative(values: Floats) -> None:
    """Raise InvalidInputError for negative values, which have no geometric mean."""
    negative = values < 0
    if negative.any():
        raise InvalidInputError(
            f"agg_fun: geometric_mean requires non-negative values, but the minimum forecast value is "
            f"{values[negative].min():g}. Use mean or median, or exclude the models with negative values"
        )
