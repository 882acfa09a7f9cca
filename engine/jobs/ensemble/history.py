"""The rounds that a job builds, each linked to its earlier rounds and to the observations known by its deadline.

Observations reach an ensemble only here and in `observed_series`, as of a round's deadline, which prevents look-ahead.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache, cached_property

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.combination.averages import compute_median
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.compositions import Compositions, find_compositions
from hubscore.engine.jobs.ensemble.observed_series import ObservedSeries, read_observed_series
from hubscore.engine.jobs.ensemble.options import (
    get_lookback_depth,
    get_round_labels,
    is_calibrated,
    list_training_rounds,
    remove_round_filters,
)
from hubscore.engine.jobs.ensemble.outliers import (
    MAX_MAGNITUDE,
    OUTLIER_FACTOR,
    OutlierFlags,
    compute_magnitude,
    find_outliers,
)
from hubscore.engine.jobs.ensemble.round_forecasts import (
    RoundForecasts,
    align_without_observations,
    group_by_target_round,
)
from hubscore.engine.selection.matching import build_observed_array, detect_unit_mismatch, match_observations
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError, select_forecasts
from hubscore.schemas.options import PROBABILITY_TYPES, EnsembleOptions

_MAX_LOOKBACK_WEEKS = 12  # maximum age of an observation that still indicates a task's order of magnitude


@dataclass(eq=False)
class TargetRound:
    """One round of one target, linked to that target's earlier rounds."""

    forecasts: RoundForecasts
    outliers: OutlierFlags
    previous: list[TargetRound | None]  # latest first; None for a round without forecasts
    compositions: Compositions | None = None
    series: ObservedSeries | None = None  # only for a round that is built and calibrated

    def get_window_rounds(self, window: int) -> list[tuple[int, TargetRound]]:
        """Return `(age, round)` for the previous `window` rounds, latest first. The latest has age 0."""
        return [(age, past) for age, past in enumerate(self.previous[:window]) if past]

    @cached_property
    def valid_values(self) -> Floats:
        """The forecast values, with outliers replaced by NaN."""
        is_outlier, values = self.outliers.is_outlier, self.forecasts.values
        return np.where(is_outlier[:, :, None], np.nan, values) if is_outlier.any() else values

    @cached_property
    def median_values(self) -> Floats:
        """The median of `valid_values`, `(task, id)`. Members are judged against it."""
        return combine_forecasts(self.valid_values, "median", self.forecasts.values_type)

    @cached_property
    def is_signed(self) -> bool:
        """Whether the middle value of `median_values` is negative in some task, so that ratios mean nothing."""
        return bool((self.median_values[:, self.median_values.shape[1] // 2] < 0).any())


@dataclass(frozen=True)
class EnsembleHistory:
    rounds: list[TargetRound]  # the rounds to build, sorted by round and then by target
    exclusions: pl.DataFrame  # of those rounds
    warnings: list[str]
    is_flattered: bool  # whether training used observations without versions, which include later revisions


def read_history(options: EnsembleOptions, selection: ForecastSelection) -> EnsembleHistory:
    """Read the earlier rounds that the selected rounds depend on, and link all rounds by target."""
    hub, selected = selection.hub, get_round_labels(selection.inventory)
    _, rounds_by_target = list_training_rounds(options, hub)
    if lookback := find_lookback_rounds(selected, rounds_by_target, get_lookback_depth(options)):
        with suppress(NothingToScoreError):
            earlier = select_forecasts(hub, remove_round_filters(options, hub.config), lookback)
            selection = replace(selection, forecasts=pl.concat([selection.forecasts, earlier.forecasts]))
    aligned = align_without_observations(selection)
    by_target_round = group_by_target_round(aligned)

    window = max(recipe.window or 0 for recipe in (options.recipes or {}).values())
    linked: list[TargetRound] = []
    for target, model_task in dict.fromkeys((target, model_task) for target, _, model_task in by_target_round):
        timeline: list[TargetRound | None] = []
        for round_ in rounds_by_target[target]:
            forecasts = by_target_round.get((target, round_, model_task))
            timeline.append(_link_round(forecasts, timeline[: -max(window, 1) - 1 : -1], hub) if forecasts else None)
        linked += filter(None, timeline)
        if forecasts := by_target_round.get((target, None, model_task)):  # forecasts without a round have no history
            linked.append(_link_round(forecasts, [], hub))

    round_index = {round_: i for i, round_ in enumerate([*selected, None])}
    to_build = [current for current in linked if current.forecasts.round in round_index]
    to_build.sort(key=lambda current: (round_index[current.forecasts.round], current.forecasts.target or ""))
    if not to_build:
        raise NothingToScoreError("nothing to build: every forecast of the selected rounds is ignored or incomplete")
    warnings, is_flattered = _attach_observations(linked, window, aligned.tasks, selection)
    if any(is_calibrated(recipe, selection.output_type) for recipe in (options.recipes or {}).values()):
        observed_series, has_final_values = read_observed_series([r.forecasts for r in to_build], selection)
        is_flattered |= has_final_values
        for current, series in zip(to_build, observed_series, strict=True):
            current.series = series

    # Unobserved tasks get an ensemble but no score, so they are not exclusions.
    exclusions = aligned.exclusions.filter(pl.col("reason") != "unobserved")
    if lookback and (column := hub.config.round_column):
        exclusions = exclusions.filter(~pl.col(column).cast(pl.String).is_in(lookback).fill_null(False))
    return EnsembleHistory(to_build, exclusions, warnings, is_flattered)


def find_lookback_rounds(selected: list[str], rounds_by_target: dict[str | None, list[str]], depth: int) -> list[str]:
    """Return the unselected rounds that precede a selected round by at most `depth` rounds in some target."""
    selected_set, lookback = set(selected), set()
    for rounds in rounds_by_target.values():
        remaining = 0
        for round_ in reversed(rounds):
            if round_ not in selected_set and remaining > 0:
                lookback.add(round_)
            remaining = depth if round_ in selected_set else remaining - 1
    return sorted(lookback)


def _link_round(forecasts: RoundForecasts, previous: list[TargetRound | None], hub: Hub) -> TargetRound:
    if forecasts.output_type in PROBABILITY_TYPES:  # probabilities are bounded, so they have no unit errors
        return TargetRound(forecasts, OutlierFlags.create_empty(forecasts.present.shape), previous)

    if compositions := find_compositions(forecasts, hub.config):
        # A rare category may differ by any factor, so only the totals can show a unit error.
        totals = compositions.sum_forecasts(forecasts.values)
        return TargetRound(forecasts, find_outliers(totals, lambda rows: np.ones(len(rows))), previous, compositions)

    def get_reference_magnitude(rows: Ints) -> Floats:
        magnitude = _get_observed_magnitude(forecasts, rows, hub)
        if previous and previous[0]:
            fallback = _get_previous_magnitude(forecasts, rows, previous[0].forecasts, hub)
            magnitude = np.where(np.isnan(magnitude), fallback, magnitude)
        return magnitude

    return TargetRound(forecasts, find_outliers(forecasts.values, get_reference_magnitude), previous)


def _get_previous_magnitude(forecasts: RoundForecasts, rows: Ints, previous: RoundForecasts, hub: Hub) -> Floats:
    """Return the previous round's median magnitude in the corresponding tasks, except where two members disagreed."""
    magnitudes = compute_magnitude(previous.values)
    is_similar = np.nanmax(magnitudes, 1) <= OUTLIER_FACTOR * np.nanmin(magnitudes, 1)
    is_undisputed = is_similar | (previous.present.sum(1) != 2)
    # `_all` is a constant key, since there may be no other.
    previous_tasks = previous.tasks.with_columns(_magnitude=compute_median(magnitudes[:, :, None])[:, 0], _all=0)
    tasks = forecasts.tasks[rows].with_columns(_all=0)
    keys = [name for name, dtype in tasks.schema.items() if dtype != pl.Date and name != hub.config.round_column]
    medians = previous_tasks.filter(is_undisputed).group_by(keys).agg(pl.median("_magnitude"))
    return tasks.join(medians, keys, "left", nulls_equal=True, maintain_order="left")["_magnitude"].to_numpy()


def _attach_observations(
    rounds: list[TargetRound], window: int, tasks: pl.DataFrame, selection: ForecastSelection
) -> tuple[list[str], bool]:
    """Fill in `observed_as_of` with the latest observations, and with those of each round's deadline for its window.

    Return a warning for each target that cannot be scored, and `EnsembleHistory.is_flattered`.
    """
    by_date: dict[date | None, list[RoundForecasts]] = defaultdict(list)
    by_date[None] = [current.forecasts for current in rounds]
    for current in rounds:
        if window and (day := current.forecasts.deadline):
            by_date[day] += [current.forecasts, *(past.forecasts for _, past in current.get_window_rounds(window))]
    hub, output_type = selection.hub, selection.output_type
    matches, warnings = match_observations(tasks, hub, output_type, selection.as_of), set()
    check_units = cache(lambda target, spec: detect_unit_mismatch(hub, target, spec, output_type))
    is_flattered = False
    for day, round_forecasts in by_date.items():
        known = day and matches.get_known(day, round_forecasts[0].round_date or day)
        is_flattered |= bool(known and known.has_final_values)
        matched = known.rows if known else matches.get_snapshot()
        id_sets = {forecasts.ids for forecasts in round_forecasts}
        arrays = {ids: build_observed_array(matched, len(tasks), output_type, ids) for ids in id_sets}
        for forecasts in round_forecasts:
            observed = forecasts.observed_as_of[day] = arrays[forecasts.ids][forecasts.task_indices]
            if day:
                observed[~(np.abs(observed) <= MAX_MAGNITUDE)] = np.nan
            spec = hub.config.get_output_spec(forecasts.target, forecasts.round, output_type)
            # Do not train on observations in other units. `check_units` cannot decide this, as it sees later ones too.
            if day and spec and 2 * spec.is_out_of_bounds(observed).sum() > (np.abs(observed) > 0).sum():
                observed[:] = np.nan
            if not day and (warning := check_units(forecasts.target, spec)):
                observed[:] = np.nan
                warnings.add(warning)
    return sorted(warnings), is_flattered


def _get_observed_magnitude(forecasts: RoundForecasts, rows: Ints, hub: Hub) -> Floats:
    """Return the median magnitude of these tasks' last three weekly observations, or NaN if there is none.

    An observation of 0 is skipped, since an outage is often recorded so.
    """
    if not (forecasts.round_date and forecasts.deadline):
        return np.full(len(rows), np.nan)
    lags = (timedelta(weeks=weeks) for weeks in range(_MAX_LOOKBACK_WEEKS + 1))
    shifted = pl.concat(forecasts.tasks[rows].with_columns(pl.col(pl.Date) - lag) for lag in lags)
    matches = match_observations(shifted, hub, forecasts.output_type)
    matched = matches.get_known(forecasts.deadline, forecasts.round_date).rows
    observed = np.abs(build_observed_array(matched, len(shifted), forecasts.output_type, ())).reshape(-1, len(rows))
    is_usable = (observed > 0) & (observed <= MAX_MAGNITUDE)
    return compute_median(np.where(is_usable & (is_usable.cumsum(0) <= 3), observed, np.nan))
