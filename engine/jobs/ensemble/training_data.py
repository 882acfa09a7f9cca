"""Training data of a round: its members' earlier forecasts, with the observations available on its date."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.jobs.ensemble.history import TargetRound
from hubscore.engine.jobs.ensemble.quantile_shape import compute_signed_sqrt
from hubscore.engine.jobs.ensemble.round_forecasts import RoundForecasts
from hubscore.engine.scoring.metrics import MAIN_METRICS
from hubscore.engine.scoring.relative_skill import cap_scores
from hubscore.schemas.options import PROBABILITY_TYPES, OutputType

# Five levels train as well as 23, in a fifth of the time.
_TRAINING_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


@dataclass(frozen=True)
class TrainingData:
    """Past tasks for the members of the round being built. Every task is observed and has at least one member."""

    output_type: OutputType
    values: Floats  # (task, member, id), NaN where absent or an outlier
    median: Floats  # (task, id): of all the members of that round
    observed: Floats  # (task, 1), or (task, id) for pmf and cdf
    levels: Floats
    age: Ints  # (task,); 0 for the previous round
    age_in_days: Floats  # (task,): from its round's deadline to the current one; NaN for an `is_past` task
    tasks_per_round: float  # including unobserved tasks

    @property
    def present(self) -> Bools:
        """Whether each member has a usable forecast of each task, `(task, member)`."""
        return ~np.isnan(self.values[:, :, 0])

    def compute_loss(self, forecasts: Floats) -> Floats:
        """Score forecasts `(..., task, id)` with the output type's main metric, and return `(..., task)`."""
        metric = MAIN_METRICS[self.output_type]
        return cap_scores(metric.name, metric.loss(forecasts, self.observed, self.levels))

    def compute_member_losses(self) -> Floats:
        """Return the members' losses `(task, member)`; NaN where a member is absent."""
        return np.where(self.present, self.compute_loss(self.values.swapaxes(0, 1)).T, np.nan)

    def to_sqrt_scale(self) -> TrainingData:
        """Take square roots, so that large locations do not dominate. Logarithms would need a unit-specific offset."""
        if self.output_type in PROBABILITY_TYPES:
            return self
        values, median, observed = map(compute_signed_sqrt, (self.values, self.median, self.observed))
        return replace(self, values=values, median=median, observed=observed)

    @cached_property
    def reduced(self) -> TrainingData:
        """A copy on the square-root scale, with only the quantile levels nearest to `_TRAINING_LEVELS`."""
        if not len(self.levels):
            return self.to_sqrt_scale()
        columns = np.unique(np.abs(self.levels - _TRAINING_LEVELS[:, None]).argmin(1))
        values, median = self.values[:, :, columns], self.median[:, columns]
        return replace(self, values=values, median=median, levels=self.levels[columns]).to_sqrt_scale()


def build_training_data(current: TargetRound, window: int) -> TrainingData | None:
    """Collect the observed tasks of the previous `window` rounds. Return None if there are none."""
    forecasts, deadline = current.forecasts, current.forecasts.deadline
    earlier = current.get_window_rounds(window)
    ids = _find_shared_ids(forecasts, [past.forecasts for _, past in earlier])
    member_index = {name: i for i, name in enumerate(forecasts.members)}
    chunks, task_counts = [], []
    for age, past in earlier:
        previous = past.forecasts
        if deadline is None or not _has_ids(previous, ids):
            continue
        task_counts.append(len(previous.tasks))
        members = [i for i, name in enumerate(previous.members) if name in member_index]
        columns = [previous.ids.index(id_) for id_ in ids] if previous.ids != ids else slice(None)
        past_observed = previous.observed_as_of[deadline]
        is_usable = (previous.present & ~past.outliers.is_outlier)[:, members] & ~np.isnan(past_observed[:, :1])
        tasks = np.flatnonzero(is_usable.any(1))
        past_values = np.full((len(tasks), len(member_index), len(ids) or 1), np.nan)
        current_members = [member_index[previous.members[i]] for i in members]
        past_values[:, current_members] = past.valid_values[tasks[:, None], members][:, :, columns]
        past_observed = past_observed[tasks][:, columns if previous.output_type in PROBABILITY_TYPES else slice(None)]
        days = (deadline - previous.deadline).days if previous.deadline else np.nan
        ages = np.full(len(tasks), age), np.where(previous.is_past[tasks], np.nan, days)
        chunks.append((past_values, past.median_values[tasks][:, columns], past_observed, *ages))
    if not any(len(chunk[0]) for chunk in chunks):
        return None
    levels = np.array(ids if len(forecasts.levels) else (), np.float64)
    values, median, observed, age_by_task, age_in_days = map(np.concatenate, zip(*chunks, strict=True))
    tasks_per_round = float(np.mean(task_counts))
    return TrainingData(
        forecasts.values_type, values, median, observed, levels, age_by_task, age_in_days, tasks_per_round
    )


def _find_shared_ids(forecasts: RoundForecasts, earlier: Sequence[RoundForecasts]) -> tuple[str, ...]:
    """Return the ids that remain if a hub changed its levels or thresholds. A pmf needs all of its categories."""
    ids = forecasts.ids
    for previous in earlier if forecasts.output_type != "pmf" else ():
        ids = tuple(id_ for id_ in ids if id_ in previous.ids) or ids
    return ids


def _has_ids(forecasts: RoundForecasts, ids: tuple[str, ...]) -> bool:
    return set(forecasts.ids) == set(ids) if forecasts.output_type == "pmf" else set(forecasts.ids) >= set(ids)
