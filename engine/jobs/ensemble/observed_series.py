"""The recent weekly observations of each series that a round forecasts, as they were known by its deadline.

A series is the tasks of a round and target that differ only in their horizon and dates, such as one location's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import build_frame_keys
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.jobs.ensemble.round_forecasts import RoundForecasts
from hubscore.engine.selection.matching import build_observed_array, match_observations
from hubscore.engine.selection.selection import ForecastSelection

WEEK_COUNT = 14
_REVISION_WEEKS = 8


@dataclass(frozen=True)
class ObservedSeries:
    """Arrays `(series, week)` go back from the round's first target date, and are NaN where nothing was known."""

    series_index: Ints  # (task,)
    first_task: Ints  # (series,): its earliest task that is not in the past, or else its latest
    first_day: float  # the round's first target date, in days after the round's date; NaN if it has none
    latest: Floats
    first_reported: Floats  # of the weeks that were first reported 1 to `_REVISION_WEEKS` weeks before the deadline


def read_observed_series(
    rounds: Sequence[RoundForecasts], selection: ForecastSelection
) -> tuple[list[ObservedSeries], bool]:
    """Return each round's series, and whether any of their observations has no versions."""
    config, layouts = selection.config, [_find_series(forecasts, selection.config) for forecasts in rounds]
    first_tasks = pl.concat(
        forecasts.tasks[first_task].with_columns(_offset=pl.Series(forecasts.days_ahead[first_task] - first_day))
        for forecasts, (_, first_task, first_day) in zip(rounds, layouts, strict=True)
    )
    tasks, task_index = _build_weekly_tasks(first_tasks, config)
    matches = match_observations(tasks, selection.hub, selection.output_type, selection.as_of)
    has_final_values = False

    @cache
    def get_known_values(deadline: date, round_date: date) -> Floats:
        nonlocal has_final_values
        known = matches.get_known(deadline, round_date)
        has_final_values |= known.has_final_values
        # The extra last row stays NaN, for the index -1.
        return build_observed_array(known.rows, len(tasks) + 1, selection.output_type, ())[:, 0]

    results, ends = [], np.cumsum([len(first_task) for _, first_task, _ in layouts])
    for forecasts, layout, index in zip(rounds, layouts, np.split(task_index, ends[:-1]), strict=True):
        latest = first = np.full(index.shape, np.nan)
        if (deadline := forecasts.deadline) and (round_date := forecasts.round_date):
            latest = get_known_values(deadline, round_date)[index]
            for lag in (timedelta(weeks=weeks) for weeks in range(1, _REVISION_WEEKS + 2)):
                earlier = get_known_values(deadline - lag, round_date - lag)[index]
                first = np.where(np.isnan(earlier), first, earlier)
            first[~np.isnan(earlier)] = np.nan  # reported even earlier, perhaps with another value
        results.append(ObservedSeries(*layout, latest, first))
    return results, has_final_values


def _find_series(forecasts: RoundForecasts, config: HubConfig) -> tuple[Ints, Ints, float]:
    """Return `series_index`, `first_task` and `first_day` of `ObservedSeries`."""
    tasks, days = forecasts.tasks, forecasts.days_ahead
    time_columns = (config.round_column, config.find_date_column(tasks.columns), "horizon")
    columns = [name for name, dtype in tasks.schema.items() if dtype != pl.Date and name not in time_columns]
    series_index = np.unique(build_frame_keys(tasks, columns), return_inverse=True)[1]
    order = np.lexsort((np.where(forecasts.is_past, -days, days), forecasts.is_past, series_index))
    first_task = order[np.unique(series_index[order], return_index=True)[1]]
    return series_index, first_task, float(np.fmin.reduce(days[~forecasts.is_past], initial=np.nan))


def _build_weekly_tasks(first_tasks: pl.DataFrame, config: HubConfig) -> tuple[pl.DataFrame, Ints]:
    """Shift each task's dates back by its `_offset` in days and then by each number of weeks.

    Return the distinct shifted tasks, and their indices `(series, week)`: -1 where a task has no date that can shift.
    """
    weeks = pl.DataFrame({"_week": np.arange(WEEK_COUNT)})
    dated = first_tasks.with_columns(_expected=config.get_target_dates(first_tasks))
    days = pl.col("_offset").fill_nan(0).cast(pl.Int64) + 7 * pl.col("_week")
    shifted = dated.join(weeks, how="cross", maintain_order="left_right").with_columns(
        pl.col(pl.Date) - pl.duration(days=days)
    )
    is_shifted = (config.get_target_dates(shifted) == shifted["_expected"]).fill_null(False).to_numpy()
    tasks = shifted.drop("_offset", "_expected", "_week")
    _, rows, index = np.unique(build_frame_keys(tasks, tasks.columns), return_index=True, return_inverse=True)
    return tasks[rows], np.where(is_shifted, index, -1).reshape(-1, WEEK_COUNT)
