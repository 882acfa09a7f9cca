"""Cost estimation, and partitioning of a job into parts that workers run independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError, select_forecasts
from hubscore.schemas.options import JobOptions

# Upper bounds for loading and aligning forecasts and storing rows, measured on quantile seasons and large ensembles.
_SECONDS_PER_CELL, _SECONDS_PER_FORECAST, _SECONDS_PER_ROW, _SECONDS_PER_PART = 6e-8, 2e-6, 5e-7, 0.1
_BYTES_PER_VALUE, _BYTES_PER_FORECAST, _BYTES_PER_ROW = 40, 500, 200

MAX_PARTS = 1000
_TARGET_PART_COUNT = 16  # enough to balance the load across a few workers


@dataclass(frozen=True)
class CostEstimate:
    """Upper bounds on the resources that a job or part uses."""

    seconds: float  # on one core
    bytes: float  # peak memory
    rows: float  # in the largest table
    max_seconds: float  # exceeds `seconds` only if the duration of sampling depends on the forecast values

    @classmethod
    def from_parts(cls, parts: Sequence[JobPart]) -> CostEstimate:
        """Combine the costs of sequential parts: times and rows are summed, and memory is the maximum."""
        costs = [part.cost for part in parts]
        return cls(
            sum(cost.seconds for cost in costs),
            max(cost.bytes for cost in costs),
            sum(cost.rows for cost in costs),
            sum(cost.max_seconds for cost in costs),
        )


@dataclass(frozen=True)
class Tasks:
    """The tasks of one part: a range of consecutive rounds, or one share of a single round."""

    rounds: tuple[str, ...] | None = None  # None means the whole selection
    share: tuple[int, int] = (0, 1)  # (k, n): the k-th of n ranges of consecutive tasks


@dataclass(frozen=True)
class JobPart:
    tasks: Tasks
    cost: CostEstimate


@dataclass(frozen=True)
class PartSize:
    """Soft limits on one part. Results do not depend on them."""

    seconds: float  # bounds the queueing delay of other hubs, and the work lost when a worker crashes
    bytes: float


@dataclass(frozen=True)
class JobWorkload:
    """Kind-specific work, excluding loading forecasts and storing rows. Arrays are upper bounds of shape `(round,)`."""

    seconds: Floats
    rows: Floats
    expected_rows: Floats | None = None  # used to size parts if `rows` is a loose bound
    working_bytes: float = 0  # per part, in addition to its forecasts and rows
    round_bytes: Floats | float = 0  # memory for each round of a part, in addition to those
    setup_seconds: float = 0  # fixed overhead per part
    max_seconds: Floats | None = None  # set if unusual forecast values can make the work exceed `seconds`


def estimate_read_seconds(counts: TaskCounts) -> Floats:
    """Estimate the time to load and align the forecasts of each round."""
    return counts.sum_by_round(_SECONDS_PER_CELL * counts.cell_count + _SECONDS_PER_FORECAST * counts.forecast_count)


def estimate_forecast_bytes[T: (int, Floats)](value_count: T, forecast_count: T) -> T:
    """Estimate the peak memory to load and align forecasts."""
    return _BYTES_PER_VALUE * value_count + _BYTES_PER_FORECAST * forecast_count


def estimate_read_bytes(counts: TaskCounts) -> Floats:
    """Estimate the memory for the packed and aligned forecasts of each round."""
    return counts.sum_by_round(estimate_forecast_bytes(counts.cell_count, counts.forecast_count))


def plan_single_part(counts: TaskCounts, workload: JobWorkload) -> list[JobPart]:
    """Return one part, for work that needs all its tasks at once."""
    return [JobPart(Tasks(), _RoundCosts(counts, workload).estimate_range(0, len(counts.rounds)))]


def partition_by_rounds(
    counts: TaskCounts, workload: JobWorkload, size: PartSize, split_rounds: bool = False
) -> list[JobPart]:
    """Partition into round ranges of similar cost. With `split_rounds`, an oversized round is split into shares."""
    costs = _RoundCosts(counts, workload)
    compute_seconds = workload.seconds + _SECONDS_PER_ROW * costs.expected_rows
    seconds, memory = costs.read_seconds + compute_seconds, costs.read_bytes + _BYTES_PER_ROW * costs.expected_rows
    total_seconds = float(seconds.sum())
    part_seconds = float(np.clip(total_seconds / _TARGET_PART_COUNT, size.seconds / 2, size.seconds))
    part_seconds = max(part_seconds, 2 * total_seconds / MAX_PARTS, 4 * workload.setup_seconds)
    utilization = np.maximum(seconds / part_seconds, memory / size.bytes)
    task_counts = counts.sum_by_round(counts.min_tasks)
    parts = []
    for start, end in _split_into_ranges(utilization):
        shares = 1
        if split_rounds and end - start == 1:
            # Each share loads the whole round, so its compute time must exceed that load time.
            required_shares = max(
                compute_seconds[start] / max(part_seconds, costs.read_seconds[start]),
                _BYTES_PER_ROW * costs.expected_rows[start] / size.bytes,
            )
            shares = max(1, min(ceil(required_shares), int(task_counts[start])))
        labels = None if end - start == len(counts.rounds) else tuple(counts.rounds[start:end])
        parts += [JobPart(Tasks(labels, (k, shares)), costs.estimate_range(start, end, shares)) for k in range(shares)]
    return parts


def batch_rounds(inventory: Inventory, max_bytes: float) -> list[list[str]]:
    """Group consecutive rounds into batches of similar memory. A batch exceeds `max_bytes` by at most one round."""
    counts = TaskCounts.from_inventory(inventory)
    return [counts.rounds[start:end] for start, end in _split_into_ranges(estimate_read_bytes(counts) / max_bytes)]


def load_batches(
    options: JobOptions, hub: Hub, batches: list[list[str]], runner: Runner
) -> Iterator[ForecastSelection]:
    """Yield the selection of each non-empty batch of rounds. Raises `NothingToScoreError` if all are empty."""
    errors = []
    for rounds in batches:
        try:
            with runner.time_stage("load"):
                holder = [select_forecasts(hub, options, rounds)]
        except NothingToScoreError as error:
            errors.append(error)
        else:
            yield holder.pop()  # so that the caller has the only reference
    if len(errors) == len(batches):
        raise errors[0]


def _split_into_ranges(utilization: Floats) -> list[tuple[int, int]]:
    """Return balanced `(start, end)` round ranges. `utilization` is the fraction of a part that each round fills."""
    total = float(utilization.sum())
    count = 2 * ceil(total / 2) if total > 1 else 1  # even, so that neither of two workers idles at the end
    per_range = total / count or 1
    midpoints = np.cumsum(utilization) - utilization / 2
    is_start = np.diff(midpoints // per_range, prepend=-1) > 0
    is_oversized = utilization > 1
    is_start[1:] |= is_oversized[1:] | is_oversized[:-1]
    return list(pairwise([*np.flatnonzero(is_start).tolist(), len(utilization)]))


class _RoundCosts:
    def __init__(self, counts: TaskCounts, workload: JobWorkload) -> None:
        self.read_seconds, self.read_bytes = (
            estimate_read_seconds(counts),
            estimate_read_bytes(counts) + workload.round_bytes,
        )
        self._workload = workload
        self.expected_rows = workload.rows if workload.expected_rows is None else workload.expected_rows

    def estimate_range(self, start: int, end: int, share_count: int = 1) -> CostEstimate:
        workload, span = self._workload, slice(start, end)
        rows = workload.rows[span].sum() / share_count
        seconds = self.read_seconds[span].sum() + workload.seconds[span].sum() / share_count + _SECONDS_PER_ROW * rows
        memory = self.read_bytes[span].sum() + _BYTES_PER_ROW * rows + workload.working_bytes
        seconds += workload.setup_seconds + _SECONDS_PER_PART
        max_seconds = workload.seconds if workload.max_seconds is None else workload.max_seconds
        extra_seconds = (max_seconds[span] - workload.seconds[span]).sum() / share_count
        return CostEstimate(float(seconds), float(memory), float(rows), float(seconds + max(extra_seconds, 0)))
