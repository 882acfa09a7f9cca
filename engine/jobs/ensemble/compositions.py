"""Compositional targets, such as shares of variants, whose tasks are combined and judged as whole compositions."""

from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import build_frame_keys
from hubscore.engine.combination.averages import compute_mean, compute_median
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.jobs.ensemble.round_forecasts import RoundForecasts

_ROUNDING_TOLERANCE = 0.01  # of a total that is meant to be 1


@dataclass(frozen=True)
class Compositions:
    """A partition of one round's tasks into compositions."""

    index: Ints  # (task,)

    def sum_tasks(self, values: Floats | Bools) -> Floats:
        """Sum `(task, ...)` to `(composition, ...)`, counting NaN as 0."""
        totals = np.zeros((self.index.max() + 1, *values.shape[1:]))
        np.add.at(totals, self.index, np.nan_to_num(values))
        return totals

    def sum_forecasts(self, values: Floats) -> Floats:
        """Return `(task, member, id)`: the total of each forecast's composition; NaN where it is absent."""
        return np.where(np.isnan(values), np.nan, self.sum_tasks(values)[self.index])

    def keep_complete_members(self, shares: Floats) -> Floats:
        """Zero the `(task, member)` shares of members that lack part of a composition that another has in full."""
        is_complete = self.sum_tasks((shares == 0) & shares.any(1, keepdims=True)) == 0
        return np.where((is_complete | ~is_complete.any(1, keepdims=True))[self.index], shares, 0.0)

    @np.errstate(divide="ignore", invalid="ignore")
    def rescale_points(self, combined: Floats, values: Floats, shares: Floats) -> Floats:
        """Rescale point forecasts `(task, 1)` to their members' total, which is 1 unless a filter omits some tasks."""
        expected = self.sum_tasks(compute_mean(self.sum_forecasts(values), shares))
        expected /= self.sum_tasks(~np.isnan(combined))
        expected[np.abs(expected - 1) <= _ROUNDING_TOLERANCE] = 1
        # The median of disjoint compositions is 0 in every task, so the mean replaces it.
        combined = np.where(self.sum_tasks(combined)[self.index] > 0, combined, compute_mean(values, shares))
        totals = self.sum_tasks(combined)
        return combined * np.where(totals > 0, expected / totals, 1.0)[self.index]


def find_compositions(forecasts: RoundForecasts, config: HubConfig) -> Compositions | None:
    """Return the compositions of a numeric, compositional target, along the column whose totals are nearest to 1."""
    tasks, candidates = forecasts.tasks, []
    for column in config.rules.find_composition_columns(forecasts.target, forecasts.round):
        if column in tasks.columns:
            keys = build_frame_keys(tasks, [name for name in tasks.columns if name != column])
            candidates.append(Compositions(np.unique(keys, return_inverse=True)[1]))

    def measure_deviation(compositions: Compositions) -> float:
        totals = compute_median(compositions.sum_forecasts(forecasts.values.mean(2, keepdims=True)))
        return round(float(np.median(np.abs(totals - 1))), 1)  # rounded, so that the likelier column wins a near tie

    return min(candidates, key=measure_deviation, default=None)
