"""The entry point through which every job kind combines member forecasts."""

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.combination.averages import AVERAGES
from hubscore.engine.combination.linear_pool import pool_quantiles
from hubscore.schemas.options import AggFun, EnsembleFun, EnsembleMethod, OutputType


def parse_method(ensemble_fun: EnsembleFun | None, agg_fun: AggFun | None) -> EnsembleMethod:
    """Return the method that the hubverse options `ensemble_fun` and `agg_fun` specify."""
    return "linear_pool" if ensemble_fun == "linear_pool" else agg_fun or "mean"


def split_method(method: EnsembleMethod) -> tuple[EnsembleFun, AggFun]:
    """Return the `ensemble_fun` and `agg_fun` that specify `method`."""
    return ("linear_pool", "mean") if method == "linear_pool" else ("simple_ensemble", method)


def combine_forecasts(
    values: Floats,
    method: EnsembleMethod,
    output_type: OutputType,
    *,
    weights: Floats | None = None,
    levels: Floats | None = None,
) -> Floats:
    """Return the ensemble `(..., id)` of forecasts `(..., member, id)` of any output type except sample.

    `weights` broadcast to `(..., member)` and are normalised over the members present. A member is absent where its
    values are NaN or its weight is 0, and a task with no member yields NaN. The linear pool of quantiles requires
    ascending `levels`. A pmf sums to 1 unless it is all 0, and quantiles never cross.
    """
    if method == "linear_pool" and output_type == "quantile":
        assert levels is not None
        combined = pool_quantiles(values, levels, weights)
    else:
        combined = AVERAGES["mean" if method == "linear_pool" else method](values, weights)
    if output_type == "quantile":
        crossed = (combined[..., 1:] < combined[..., :-1]).any(-1)
        combined[crossed] = np.sort(combined[crossed])
    return normalize_pmfs(combined) if output_type == "pmf" else combined


def normalize_pmfs(pmfs: Floats) -> Floats:
    """Rescale `(..., category)` to sum to 1. All-zero rows are unchanged."""
    total: Floats = np.einsum("...l->...", pmfs)[..., None]
    return pmfs / np.where(total > 0, total, 1.0)
