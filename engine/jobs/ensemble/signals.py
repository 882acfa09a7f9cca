"""The signals from which a trained quantile ensemble is calibrated. docs/ensemble.md lists them.

Everything is on the square-root scale, and "pooled" means summed over the round's series. A shift signal is a
distance in units of the task's width, and a stretch signal is a pure number, so none depends on the target's units.
A signal that cannot be computed is 0.
"""

from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.averages import compute_mean, compute_median
from hubscore.engine.jobs.ensemble.history import TargetRound
from hubscore.engine.jobs.ensemble.observed_series import ObservedSeries
from hubscore.engine.jobs.ensemble.quantile_shape import QuantileShape, compute_signed_sqrt, spans_median
from hubscore.engine.jobs.ensemble.training_data import TrainingData
from hubscore.engine.jobs.ensemble.weighting import WeightedEnsemble

SIGNAL_LIMIT = 1.5
_HISTORY_WEEKS, _MAX_DELAY_WEEKS, _MAX_WEEKS_AHEAD = 12, 2, 5
_ERROR_WEEKS, _ERROR_HALF_LIFE_WEEKS = 8, 3
_MAX_GROWTH, _MAX_REVISION = 0.5, 0.3
_MAX_OBSERVED_RATIO = 10  # 100 on the natural scale
_NORMAL_ERROR = 0.32  # about the mean absolute error of a normal forecast, over the width of its 80% interval
_TAIL_PRIOR_TASKS = 30


@dataclass(frozen=True)
class Signals:
    """Arrays `(task,)` by name, within `SIGNAL_LIMIT` of 0."""

    shift: dict[str, Floats]
    stretch: dict[str, Floats]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_signals(
    current: TargetRound, training: TrainingData, weighted: WeightedEnsemble, ensemble: QuantileShape
) -> Signals:
    """Compute the signals of `ensemble`, which has the values of `weighted`."""
    assert current.series
    forecasts, centre, width = current.forecasts, ensemble.centre, ensemble.width
    # Tasks are pooled with those of the same target date.
    date_index = np.unique(np.nan_to_num(forecasts.days_ahead, nan=np.inf), return_inverse=True)[1]
    trend = _summarize_series(current.series, ensemble)
    errors, shares = _summarize_errors(training, weighted.weights), weighted.shares
    weeks_ahead = np.clip((forecasts.days_ahead - trend.latest_day) / 7, 0, _MAX_WEEKS_AHEAD)

    def pool_ratio(numerators: Floats, denominators: Floats) -> Floats:
        return _compute_pooled_ratios(numerators, denominators, date_index)[date_index]

    first_centre = centre[current.series.first_task][current.series.series_index]
    slope = pool_ratio(centre, first_centre)
    forecast_growth = np.log(pool_ratio(centre, trend.short_level))
    # The last horizon may be any distance ahead, so its growth is converted to that of three weeks.
    later_weeks = np.where(forecasts.is_past, np.nan, forecasts.days_ahead - current.series.first_day) / 7
    last = np.argmin(np.nan_to_num(np.abs(later_weeks - 3), nan=np.inf))
    forecast_trend = np.log(slope[last]) * 3 / later_weeks[last]
    error_scale = np.minimum(errors.relative_error, 1) * width
    distances = {
        "offset": error_scale,
        "offset_by_horizon": error_scale * (weeks_ahead - 2.5) / 2,
        "last_observation": trend.last - centre,
        "local_trend": (trend.short_level - trend.long_level) * weeks_ahead / 2,
        "revision": trend.revision * centre,
        "growth": trend.growth * centre * weeks_ahead,
        "acceleration": trend.acceleration * centre * weeks_ahead,
        "forecast_growth": forecast_growth * centre,
        "pooled_slope": first_centre * slope - centre,
        "recent_level": np.log(pool_ratio(trend.mean_level, centre)) * centre,
        "last_miss": errors.last_miss * centre * np.sqrt(weeks_ahead),
        "recent_bias": errors.bias * centre,
    }
    members = QuantileShape(compute_signed_sqrt(current.valid_values), forecasts.levels).centre
    disagreement = compute_mean(np.abs(members - centre[:, None])[:, :, None])[:, 0]
    # The constants centre and scale each signal, so that one ridge penalty suits all.
    stretch = {
        "constant": 1.0,
        "disagreement": np.log(disagreement / width + 0.05) + 1.2,
        "concentration": 2 * (shares**2).sum(1) / shares.sum(1) ** 2 - 0.4,
        # A national total is far wider than its parts, which is no reason to narrow it.
        "narrowness": np.maximum(np.log(pool_ratio(width, np.ones_like(width)) / width), -0.3),
        "relative_width": np.log(width / centre) + 1.2,
        "growth": 10 * trend.growth,
        "forecast_trend": 4 * forecast_trend,
        "recent_error": np.log(errors.relative_error),
        "tail_error": errors.tail_error,
        "revision_size": np.log1p(3 * trend.revision_size / width),
        "missing_observation": np.isnan(trend.last) + np.minimum(trend.delay, 1),
    }
    is_calibrated = ~forecasts.is_past & (width > 0) & (centre >= 0)
    # Members may have seen newer data than a delayed series has, so only a current one moves their medians.
    is_shifted = is_calibrated & ~np.isnan(forecasts.days_ahead) & (trend.delay == 0)
    reliability = 1 - 1 / (len(current.series.first_task) + 1)  # few series pool little, so their signals are noisy
    return Signals(
        {name: reliability * _limit_signal(distance / width, is_shifted) for name, distance in distances.items()},
        {name: _limit_signal(signal, is_calibrated) for name, signal in stretch.items()},
    )


def _limit_signal(signal: Floats | float, is_applicable: Bools) -> Floats:
    return np.where(is_applicable & ~np.isnan(signal), np.clip(signal, -SIGNAL_LIMIT, SIGNAL_LIMIT), 0.0)


def _compute_pooled_ratios(numerators: Floats, denominators: Floats, group: Ints) -> Floats:
    """Return each group's ratio of sums, over the elements that both arrays have."""
    has_both = ~np.isnan(numerators + denominators)
    sums = [np.bincount(group.ravel(), np.where(has_both, array, 0).ravel()) for array in (numerators, denominators)]
    return np.asarray(sums[0] / sums[1], np.float64)


def _to_plausible_roots(observed: Floats, highest_root: Floats) -> Floats:
    """Return the square roots of `observed`, with NaN for likely outages and errors: 0 or less, or far too high."""
    roots = np.sqrt(observed)
    return np.where((roots > 0) & (roots <= _MAX_OBSERVED_RATIO * highest_root), roots, np.nan)


def _average_weeks(values: Floats, half_life: float = np.inf) -> Floats:
    """Average `(series, week)` over the weeks that have a value, with weights that decay from the first."""
    return compute_mean(values[:, :, None], 0.5 ** (np.arange(values.shape[1]) / half_life))[:, 0]


@dataclass(frozen=True)
class _SeriesSummary:
    """What the observed series show. Arrays are `(task,)`."""

    latest_day: float  # of the latest observed week, in days after the round's date
    delay: float  # weeks missing between that and the round's first target date; NaN if no recent week is observed
    growth: float  # pooled, in that week
    acceleration: float  # its change from the week before
    last: Floats
    short_level: Floats  # recent observations, carried to the latest week by the pooled growth
    long_level: Floats
    mean_level: Floats
    revision: Floats  # the median log ratio of observations to their first reports
    revision_size: Floats


def _summarize_series(series: ObservedSeries, ensemble: QuantileShape) -> _SeriesSummary:
    highest_root = np.zeros(len(series.first_task))
    np.fmax.at(highest_root, series.series_index, ensemble.roots[:, -1])
    latest, first = (_to_plausible_roots(v, highest_root[:, None]) for v in (series.latest, series.first_reported))
    # The latest week is the first that most series have reported. Without one, older observations say nothing.
    counts = (~np.isnan(latest[:, : _MAX_DELAY_WEEKS + 2])).sum(0)
    week = int(np.argmax(2 * counts > counts.max()))
    delay = max(week - 1, 0) if counts.any() else np.nan
    observed = latest[:, week : week + _HISTORY_WEEKS] if counts.any() else np.full((len(latest), 3), np.nan)

    week_index = np.broadcast_to(np.arange(observed.shape[1] - 1), observed[:, 1:].shape)
    growth = np.log(_compute_pooled_ratios(observed[:, :-1], observed[:, 1:], week_index))
    growth = np.clip(growth, -_MAX_GROWTH, _MAX_GROWTH)
    carried = observed * np.exp(np.concatenate([[0], np.nancumsum(growth)]))
    revision = compute_median(np.log(latest / first)[:, :, None])[:, 0]
    by_series = (
        observed[:, 0],
        _average_weeks(carried, 1),
        _average_weeks(carried, 4),
        _average_weeks(observed),
        np.clip(revision, -_MAX_REVISION, _MAX_REVISION),
        _average_weeks(np.abs(latest - first)),
    )
    by_task = (values[series.series_index] for values in by_series)
    return _SeriesSummary(series.first_day - 7 * week, delay, growth[0], growth[0] - growth[1], *by_task)


@dataclass(frozen=True)
class _ErrorSummary:
    """The pooled errors that the current weights would have given in recent rounds."""

    last_miss: float = np.nan  # log of the observations over the medians of the week before
    bias: float = np.nan  # the errors over the medians
    relative_error: float = np.nan  # 1 if absolute errors were as large as the forecasts' widths implied
    tail_error: float = np.nan  # log of the stretch with which 95% intervals would have covered 95%


def _summarize_errors(training: TrainingData, member_weights: Floats) -> _ErrorSummary:
    """Use only the last `_ERROR_WEEKS`, so that errors from before a break between seasons have no effect."""
    reduced, ages = training.reduced, np.maximum(np.round(training.age_in_days / 7), 1)
    if not spans_median(reduced.levels):
        return _ErrorSummary()
    roots = compute_mean(reduced.values, member_weights)
    observed = _to_plausible_roots(training.observed[:, 0], roots[:, -1])
    if not (is_usable := (ages <= _ERROR_WEEKS) & ~np.isnan(observed)).any():
        return _ErrorSummary()
    past, ages = QuantileShape(roots[is_usable], reduced.levels), ages[is_usable]
    error, centre, width = observed[is_usable] - past.centre, past.centre, past.width
    distance = np.where(error > 0, past.get_distance(0.975), past.get_distance(0.025))
    weights, is_last = 0.5 ** (ages / _ERROR_HALF_LIFE_WEEKS), ages == 1
    stretch = np.quantile(np.clip(np.nan_to_num(np.abs(error) / distance), 1e-3, 1e3), 0.95)
    return _ErrorSummary(
        last_miss=np.log1p(error[is_last].sum() / centre[is_last].sum()),
        bias=(weights * error).sum() / (weights * centre).sum(),
        relative_error=(weights * np.abs(error)).sum() / (weights * width).sum() / _NORMAL_ERROR,
        tail_error=np.log(stretch) * len(error) / (len(error) + _TAIL_PRIOR_TASKS),
    )
