"""Recomputation of a finished job on another scale, so that a reader can switch scale without submitting a job."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.evaluation import get_latest_season_filter
from hubscore.engine.jobs.execution import run_in_batches
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.partitioning import CostEstimate, PartSize, batch_rounds
from hubscore.engine.jobs.registry import KINDS
from hubscore.engine.jobs.scales import SCALABLE_KINDS, SCALE_TRANSFORMS, get_default_scale, get_job_scale, list_scales
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import Runner
from hubscore.engine.selection.selection import select_inventory
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, PROBABILITY_TYPES, JobOptions, Scale

_MAX_SECONDS = 120  # of estimated work on one core; a job that needs more must be queued
_BATCH_SIZE = PartSize(_MAX_SECONDS, 200 * 2**20)


@dataclass(frozen=True)
class RescaledJob:
    request: Mapping[str, Any]
    summary: Mapping[str, Any]
    tables: Mapping[str, pl.DataFrame]

    @property
    def n_bytes(self) -> int:
        return sum(16 * len(table) * table.width for table in self.tables.values())

    @property
    def finished_job(self) -> FinishedJob:
        return FinishedJob(self.request, self.summary, self.tables.__getitem__)


def require_scale(request: Mapping[str, Any], scale: str) -> None:
    """Raise `InvalidInputError` unless the job with this `request` can be read on `scale`."""
    if scale not in (scales := list_scales(request)):
        subject = f"{request['kind']} job of {request['output_type']} forecasts"
        raise InvalidInputError(f"scale: this {subject} has no scale {scale[:50]!r}; it has {' and '.join(scales)}")


def rescale_job(job: FinishedJob, hub: Hub, scale: str, where: Mapping[str, Sequence[str]]) -> RescaledJob:
    """Run `job` again on `scale`, for the tasks whose columns have the values in `where`, given as text."""
    require_scale(job.request, scale)
    options = JOB_REQUEST_ADAPTER.validate_python(job.request)
    narrowed = {**options.filter, **{name: list(values) for name, values in where.items()}}
    options = options.model_copy(update={"transform": SCALE_TRANSFORMS[cast(Scale, scale)], "filter": narrowed})
    if hub.config.round_column in where:
        options = options.model_copy(update={"n_last": None, "season": None})
    inventory = select_inventory(hub, options)
    parts = KINDS[options.kind].plan_parts(options, TaskCounts.from_inventory(inventory), hub, _BATCH_SIZE)
    if (seconds := CostEstimate.from_parts(parts).seconds) > _MAX_SECONDS:
        raise InvalidInputError(
            f"scale: the {scale} scale needs about {seconds:,.0f} seconds of work, over the limit of {_MAX_SECONDS} "
            "for a request. Select one season, or submit a job with that transform"
        )
    result = run_in_batches(options, hub, batch_rounds(inventory, _BATCH_SIZE.bytes), Runner())
    request = {**job.request, "transform": options.model_dump(mode="json")["transform"]}
    inherited = {name: job.summary[name] for name in ("evaluation", "round_order") if name in job.summary}
    return RescaledJob(request, result.summary | inherited, result.tables)


def apply_default_scale(job: FinishedJob, load_hub: Callable[[], Hub]) -> FinishedJob:
    """Return `job` on the hub's scale, for its latest season at least. If that is infeasible, return it unchanged."""
    scale = get_default_scale(job.request, job.summary)
    if scale != get_job_scale(job.request):
        rows = job.load_table(job.request["kind"])
        where = get_latest_season_filter(rows, ColumnRoles.from_summary(job.summary, rows.columns))
        with suppress(InvalidInputError):  # whatever shows the job states its scale
            return rescale_job(job, load_hub(), scale, where).finished_job
    return job


def apply_hub_scale(hub: Hub, options: JobOptions) -> JobOptions:
    """Give an unattended job the transform of the hub's scale, so that readers need no recomputation by default."""
    transform = SCALE_TRANSFORMS[hub.config.evaluation.get("scale", "natural")]
    if not transform or options.kind not in SCALABLE_KINDS or getattr(options, "transform", None):
        return options
    if set(select_inventory(hub, options).output_types) & set(PROBABILITY_TYPES):
        return options
    return options.model_copy(update={"transform": transform})
