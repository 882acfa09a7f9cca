"""Cost model and partitioning of a scores job."""

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.partitioning import JobPart, JobWorkload, PartSize, partition_by_rounds
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import get_core_count
from hubscore.schemas.options import ScoresOptions

# Per metric: compute time per value, and storage time per forecast.
_SECONDS_PER_CELL, _SECONDS_PER_FORECAST = 1e-8, 2e-7
_WORKING_BYTES = 2**25


def plan_scores_parts(options: ScoresOptions, counts: TaskCounts, _hub: Hub, size: PartSize) -> list[JobPart]:
    metric_seconds = _SECONDS_PER_CELL * counts.cell_count + _SECONDS_PER_FORECAST * counts.forecast_count
    seconds, working_bytes = len(options.metrics or ()) * counts.sum_by_round(metric_seconds), float(_WORKING_BYTES)
    if options.compound_taskid_set:
        # A compound task lies within a round. The energy score is quadratic in draws, the variogram score in tasks.
        draws, tasks = counts.max_width.astype(float), counts.sum_by_round(counts.min_tasks)[counts.round_index]
        seconds += counts.sum_by_round(counts.forecast_count * (8e-9 * draws * (draws + tasks) + 3e-4))
        working_bytes += 24 * float((tasks * draws).max())
    rows = counts.sum_by_round(counts.forecast_count)
    return partition_by_rounds(counts, JobWorkload(seconds, rows, working_bytes=working_bytes * get_core_count()), size)
