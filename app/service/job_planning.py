"""Cost estimation, limit checks and partitioning of jobs, for both the API and the workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hubscore.app.settings import Settings
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.execution import count_tasks
from hubscore.engine.jobs.partitioning import CostEstimate, JobPart, PartSize
from hubscore.engine.jobs.registry import KINDS, resolve_job_options
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.selection.selection import is_inventory_exact, select_inventory
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import JobOptions

NARROWING_HINT = "narrow it by round, model or target, or with n_last"
_EXACT_COUNT_SECONDS = 30  # a longer job is partitioned by exact task counts, after filtering


@dataclass(frozen=True)
class JobPlan:
    options: JobOptions  # with defaults resolved
    parts: Sequence[JobPart] = ()  # empty if a worker will partition the job
    cost: CostEstimate | None = None


class InconclusiveEstimateError(Exception):
    """The inventory's upper bounds exceed a limit, but exact counts from the forecasts may not."""


def plan_from_inventory(hub: Hub, options: JobOptions, settings: Settings) -> JobPlan:
    """Plan a job without reading any forecasts."""
    inventory, is_exact = select_inventory(hub, options), is_inventory_exact(hub, options)
    try:
        resolved = resolve_job_options(options, inventory)
    except InvalidInputError as error:
        raise (error if is_exact else InconclusiveEstimateError) from None
    counts = TaskCounts.from_inventory(inventory)
    try:
        plan = _build_plan(hub, resolved, counts, settings)
    except InvalidInputError as error:
        is_conclusive = is_exact and _is_always_over_limit(hub, resolved, counts, settings)
        raise (error if is_conclusive else InconclusiveEstimateError) from None
    is_long = CostEstimate.from_parts(plan.parts).seconds > _EXACT_COUNT_SECONDS
    needs_counts = not is_exact and (options.n_last or is_long)
    return replace(plan, parts=()) if needs_counts and len(plan.parts) > 1 else plan


def plan_from_forecasts(hub: Hub, options: JobOptions, settings: Settings) -> JobPlan:
    """Plan a job from exact task counts, reading its forecasts in part-sized batches."""
    counts = count_tasks(options, hub, get_part_size(settings))
    plan = _build_plan(hub, resolve_job_options(options, counts.inventory), counts, settings)
    if not (options.n_last and hub.config.round_column):
        return plan
    # List the rounds explicitly, so that no part reads the entire hub to resolve `n_last`.
    rounds = tuple(counts.rounds)
    parts = [replace(part, tasks=replace(part.tasks, rounds=part.tasks.rounds or rounds)) for part in plan.parts]
    return replace(plan, parts=parts)


def plan_job(hub: Hub, options: JobOptions, settings: Settings) -> JobPlan:
    """Return a partitioned plan, reading forecasts only if the inventory is insufficient."""
    try:
        plan = plan_from_inventory(hub, options, settings)
    except InconclusiveEstimateError:
        plan = JobPlan(options)
    return plan if plan.parts else plan_from_forecasts(hub, options, settings)


def plan_default_analysis(hub: Hub, options: JobOptions, settings: Settings) -> JobPlan:
    """Plan a run of a default analysis. Over a limit, it omits `pairs` and then `additions`, but keeps its ranking."""
    for name in ("pairs", "additions"):
        if getattr(options, name, False):
            with suppress(InvalidInputError):
                return plan_job(hub, options, settings)
            options = options.model_copy(update={name: False})
    return plan_job(hub, options, settings)


def get_part_size(settings: Settings) -> PartSize:
    return PartSize(settings.part_seconds, min(settings.part_bytes, settings.max_job_bytes / 4))


def check_row_limit(settings: Settings, row_count: float, is_estimate: bool = False) -> None:
    if row_count > (limit := settings.max_result_rows):
        rows = f"{'about ' if is_estimate else ''}{row_count:,.0f} rows"
        raise InvalidInputError(f"the job produces {rows}, over the limit of {limit:,}: {NARROWING_HINT}")


def _build_plan(hub: Hub, options: JobOptions, counts: TaskCounts, settings: Settings) -> JobPlan:
    kind = KINDS[options.kind]
    parts = kind.plan_parts(options, counts, hub, get_part_size(settings))
    cost = CostEstimate.from_parts(parts)
    check_row_limit(settings, cost.rows, is_estimate=True)
    if cost.bytes > settings.max_job_bytes:
        size, limit = (f"{amount / 2**20:,.0f} MiB" for amount in (cost.bytes, settings.max_job_bytes))
        raise InvalidInputError(f"the job needs about {size} of memory, over the limit of {limit}: {NARROWING_HINT}")
    if cost.seconds > settings.max_job_seconds:
        hint = "; or ".join(filter(None, (kind.suggest_cheaper_options(options), NARROWING_HINT)))
        work = f"about {cost.seconds:,.0f} seconds of work, over the limit of {settings.max_job_seconds:,g}"
        raise InvalidInputError(f"the job needs {work}: {hint}")
    return JobPlan(options, parts, cost)


def _is_always_over_limit(hub: Hub, options: JobOptions, counts: TaskCounts, settings: Settings) -> bool:
    """Return whether the job exceeds a limit at both the maximum and the minimum model count per task."""
    for model_counts in (counts.max_models, counts.min_models):
        try:
            _build_plan(hub, options, replace(counts, min_models=model_counts, max_models=model_counts), settings)
        except InvalidInputError:
            continue
        return False
    return True
