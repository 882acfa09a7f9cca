"""Calibration of a trained quantile ensemble, by coefficients that were fitted once across hubs.

On the square-root scale, with m the median and w the width of the 80% interval, a quantile q becomes
`m + w (a . x) + (q - m) exp(b . z)`. The terms x are the shift signals and their absolute values. The terms z are the
stretch signals, each times a profile over the levels. scripts/fit_calibration.py fits a and b.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.jobs.ensemble.coefficients import SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS
from hubscore.engine.jobs.ensemble.history import TargetRound
from hubscore.engine.jobs.ensemble.quantile_shape import (
    QuantileShape,
    compute_signed_sqrt,
    compute_signed_square,
    spans_median,
)
from hubscore.engine.jobs.ensemble.signals import compute_signals
from hubscore.engine.jobs.ensemble.training_data import TrainingData
from hubscore.engine.jobs.ensemble.weighting import WeightedEnsemble

MAX_SHIFT, MAX_LOG_STRETCH = 1.0, 1.25


@dataclass(frozen=True)
class CalibrationInputs:
    """One round's uncalibrated ensemble, with its terms in the order of the coefficients."""

    ensemble: QuantileShape
    shift_terms: Floats  # (task, term)
    stretch_terms: Floats  # (task, term)
    bounds: tuple[float, float]  # the least and greatest value of any member in any task


def calibrate_ensemble(
    current: TargetRound, training: TrainingData | None, weighted: WeightedEnsemble
) -> WeightedEnsemble:
    """Return `weighted` with calibrated quantiles, or unchanged where `prepare_calibration` does not apply."""
    if not (inputs := prepare_calibration(current, training, weighted)):
        return weighted
    before, values = inputs.ensemble, apply_coefficients(inputs, SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS)
    after = QuantileShape(compute_signed_sqrt(values), before.levels)
    scale, spread = _divide_sums(after.centre**2, before.centre**2), _divide_sums(after.width, before.width)
    return replace(weighted, values=values, scale=scale, spread=spread)


def _divide_sums(numerators: Floats, denominators: Floats) -> float:
    return float(numerators.sum() / denominators.sum()) if denominators.any() else 1.0


def prepare_calibration(
    current: TargetRound, training: TrainingData | None, weighted: WeightedEnsemble
) -> CalibrationInputs | None:
    """Return None for an untrained round, a compositional or signed target, or levels on one side of 0.5."""
    levels = current.forecasts.levels
    if not training or current.compositions or current.is_signed or not spans_median(levels):
        return None
    ensemble = QuantileShape(compute_signed_sqrt(weighted.values), levels)
    signals = compute_signals(current, training, weighted, ensemble)
    shift = signals.shift | {f"|{name}|": np.abs(signal) for name, signal in signals.shift.items()}
    return CalibrationInputs(
        ensemble,
        np.stack([shift[name] for name in SHIFT_COEFFICIENTS], 1),
        np.stack([signals.stretch[name] for name, _ in STRETCH_COEFFICIENTS], 1),
        (float(np.nanmin(current.valid_values)), float(np.nanmax(current.valid_values))),
    )


def build_level_profiles(levels: Floats) -> Floats:
    """Return the profile of each stretch term, `(term, level)`."""
    profiles = {"all": np.ones(len(levels)), "skew": np.sign(levels - 0.5), "tails": 2 * (2 * levels - 1) ** 6}
    return np.stack([profiles[profile] for _, profile in STRETCH_COEFFICIENTS])


def apply_coefficients(
    inputs: CalibrationInputs, shift: Mapping[str, float], stretch: Mapping[tuple[str, str], float]
) -> Floats:
    """Return the calibrated quantiles `(task, level)` on the natural scale."""
    ensemble, centre = inputs.ensemble, inputs.ensemble.centre[:, None]
    offset = ensemble.width * np.clip(inputs.shift_terms @ [*shift.values()], -MAX_SHIFT, MAX_SHIFT)
    log_stretch = (inputs.stretch_terms * [*stretch.values()]) @ build_level_profiles(ensemble.levels)
    factors = np.exp(np.clip(log_stretch, -MAX_LOG_STRETCH, MAX_LOG_STRETCH))
    roots = np.sort(centre + offset[:, None] + (ensemble.roots - centre) * factors)
    # No quantile turns negative, and the result respects any bounds that all members respect.
    return np.clip(compute_signed_square(np.maximum(roots, np.minimum(ensemble.roots, 0))), *inputs.bounds)
