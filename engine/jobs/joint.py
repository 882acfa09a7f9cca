"""Joint scoring of samples over compound tasks: the sets of tasks that one draw spans."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import override

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import build_frame_keys, find_run_starts
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.kind import get_output_specs
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.joint import JOINT_FORMULAS, compute_energy_gram
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock, align_forecasts
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import CompoundTaskidSet, ScoresOptions, Transform

_TASKS_PER_BATCH = 16
_JOINT_FORECAST_KEY = ("compound", "model")


def resolve_compound_columns(requested: CompoundTaskidSet | None, inventory: Inventory) -> list[str] | None:
    """Validate `compound_taskid_set` and return the task columns that are constant within a draw.

    The round column is always included, because a draw's ID is valid only within its submission file.
    """
    if requested is None:
        return None
    config = inventory.config
    if inventory.output_type != "sample":
        raise InvalidInputError(f"compound_taskid_set applies to samples, not to output type {inventory.output_type}")
    names = _get_hub_compound_columns(inventory) if requested == "hub" else list(requested)
    if unknown := [name for name in names if name not in config.columns]:
        known = ", ".join(get_task_columns(config.columns))
        raise InvalidInputError(f"compound_taskid_set: unknown column {unknown[0]!r}; the task columns are {known}")
    return get_task_columns([*names, *filter(None, [config.round_column])])


def _get_hub_compound_columns(inventory: Inventory) -> list[str]:
    column_sets = {frozenset((spec and spec.compound_taskid_set) or ()) for spec in get_output_specs(inventory)}
    if not all(column_sets):
        raise InvalidInputError(
            "compound_taskid_set: tasks.json defines none for these samples; list the columns explicitly"
        )
    round_columns = set(filter(None, [inventory.config.round_column]))
    if len({names - round_columns for names in column_sets}) > 1:
        listing = "; ".join(sorted(", ".join(get_task_columns(names)) for names in column_sets))
        raise InvalidInputError(
            f"compound_taskid_set: tasks.json defines several ({listing}); filter by target or round"
        )
    return sorted(column_sets.pop())


@dataclass(frozen=True, kw_only=True)
class _JointAligned(AlignedForecasts):
    """Aligned compound tasks. They lack horizons and dates, so the summary is based on that of the single tasks."""

    single_summary: JobSummary

    @override
    def build_summary(self) -> JobSummary:
        return self.single_summary | {"models": self.models, "n_tasks": len(self.tasks)}


@dataclass(frozen=True)
class CompoundTasks:
    """The scorable joint forecasts, sorted by compound task, then model."""

    aligned: AlignedForecasts  # its tasks are the compound tasks; it has no blocks
    task: Ints  # (joint forecast,) index into aligned.tasks
    model: Ints  # (joint forecast,) index into aligned.models
    single: AlignedForecasts  # the single tasks
    forecast_indices: list[Ints]  # per compound task, (model, task, 2): block and row index of each single forecast
    transform: Transform | None

    @property
    def blocks(self) -> list[ForecastBlock]:
        return self.single.blocks

    def map_tasks[T](
        self, function: Callable[[list[Floats], Floats], T], runner: Runner, until: float = 1.0
    ) -> list[T]:
        """Call `function` for each compound task, with a `(draw, task)` array per model and `(task,)` observations."""

        @np.errstate(over="ignore", invalid="ignore")  # extreme values give non-finite scores
        def run_batch(batch: tuple[Ints, ...]) -> list[T]:
            return [function(*self.gather_arrays(indices)) for indices in batch]

        outputs = runner.map(run_batch, list(batched(self.forecast_indices, _TASKS_PER_BATCH, strict=False)), until)
        return [output for batch in outputs for output in batch]

    def gather_arrays(self, indices: Ints) -> tuple[list[Floats], Floats]:
        """Return the arguments of `map_tasks` for one entry of `forecast_indices`."""

        def gather_draws(model_indices: list[list[int]]) -> Floats:
            padded = [self.blocks[block].values[row] for block, row in model_indices]
            count = np.count_nonzero(~np.isnan(padded[0]))
            return np.array([values[:count] for values in padded]).T

        members = [apply_transform(gather_draws(model_indices), self.transform) for model_indices in indices.tolist()]
        observed = np.array([self.blocks[block].observed[row, 0] for block, row in indices[0].tolist()])
        return members, apply_transform(observed, self.transform)


def build_compound_tasks(
    selection: ForecastSelection, columns: list[str], transform: Transform | None, min_models: int
) -> CompoundTasks:
    """Align a selection of samples and group its tasks by `columns`, excluding draws that do not span their group."""
    single = align_forecasts(selection, transform=transform)
    rows = _add_exclusion_reasons(_index_forecasts(single, columns).sort(*_JOINT_FORECAST_KEY, "task"), min_models)
    excluded = rows.drop_nulls("reason")
    exclusions = single.build_key_columns(excluded["task"].to_numpy(), excluded["model"].to_numpy())
    exclusions = exclusions.with_columns(output_type=pl.lit("sample"), reason=excluded["reason"])
    exclusions = pl.concat([single.exclusions, exclusions]).sort(*single.tasks.columns, "model_id", nulls_last=True)
    summary, rows = replace(single, exclusions=exclusions).build_summary(), rows.filter(pl.col("reason").is_null())
    if rows.is_empty():
        counts = ", ".join(f"{count} {reason}" for reason, count in summary["exclusions"].items() if count)
        detail = f"nothing to score jointly over tasks of the same {', '.join(columns)}: {counts}"
        raise NothingToScoreError(detail, exclusions)

    forecasts = rows.select(_JOINT_FORECAST_KEY).unique(maintain_order=True)
    task = forecasts["compound"].rle_id().to_numpy()
    model_indices, model = np.unique(forecasts["model"], return_inverse=True)
    starts = find_run_starts(rows["compound"].to_numpy())
    aligned = _JointAligned(
        output_type="sample",
        tasks=single.tasks.select(columns)[rows["task"].gather(starts)],
        models=[single.models[i] for i in model_indices],
        blocks=[],
        draw_sets=single.draw_sets,
        exclusions=exclusions,
        warnings=single.warnings,
        config=single.config,
        single_summary=summary,
    )
    by_compound = np.split(rows.select("block", "row").to_numpy(), starts[1:])
    indices = [flat.reshape(n, -1, 2) for flat, n in zip(by_compound, np.bincount(task), strict=True)]
    return CompoundTasks(aligned, task.astype(np.int64), model, single, indices, transform)


def _index_forecasts(single: AlignedForecasts, columns: list[str]) -> pl.DataFrame:
    """Return one row per single forecast."""
    task, model = single.get_forecast_indices()
    sizes = [len(block.task) for block in single.blocks]
    return pl.DataFrame({"task": task, "model": model}).with_columns(
        compound=build_frame_keys(single.tasks, columns)[task],
        draw_set=np.concatenate([block.draw_set for block in single.blocks]),
        block=np.arange(len(sizes)).repeat(sizes),
        row=np.concatenate([np.arange(size) for size in sizes]),
    )


def _add_exclusion_reasons(rows: pl.DataFrame, min_models: int) -> pl.DataFrame:
    """Add a `reason` column: why each single forecast is excluded, or null.

    Scores are comparable only over equal task sets, so a compound task spans the set that the most models forecast
    (the larger set on a tie). One model's extra horizon therefore does not exclude the other models.
    """
    task_sets = rows.group_by(_JOINT_FORECAST_KEY, maintain_order=True).agg("task")
    votes = task_sets.group_by("compound", "task", maintain_order=True).len("votes")
    votes = votes.with_columns(span=pl.col("task").list.len())
    spans = votes.sort("votes", "span", descending=True, maintain_order=True).unique("compound", keep="first")
    rows = rows.join(spans.select("task", "span").explode("task"), on="task", how="left", maintain_order="left")
    is_in_span = pl.col("span").is_not_null()
    draw_set = pl.when(is_in_span).then("draw_set")
    rows = rows.with_columns(
        reason=pl.when(~is_in_span)
        .then(pl.lit("extra_task"))
        .when(is_in_span.sum().over(_JOINT_FORECAST_KEY) < pl.col("span"))
        .then(pl.lit("incomplete"))
        .when(draw_set.min().over(_JOINT_FORECAST_KEY) != draw_set.max().over(_JOINT_FORECAST_KEY))
        .then(pl.lit("not_joint"))
    )
    has_too_few_models = pl.col("reason").is_null().sum().over("task") < min_models
    return rows.with_columns(pl.col("reason").fill_null(pl.when(has_too_few_models).then(pl.lit("too_few_models"))))


def build_gram_blocks(joint: CompoundTasks, runner: Runner) -> AlignedForecasts:
    """Express the energy score of any mixture of the models as a quadratic form, for importance jobs.

    The result has one block per model count. A model's values are its row of the energy Gram matrix, with the
    transform already applied.
    """
    grams = joint.map_tasks(partial(compute_energy_gram, checkpoint=runner.report_progress), runner, until=0.9)
    model_counts = np.bincount(joint.task)
    blocks = []
    for n in np.unique(model_counts):
        rows = np.flatnonzero(model_counts[joint.task] == n)
        values = np.concatenate([grams[task] for task in np.flatnonzero(model_counts == n)])
        observed, draw_set = np.ones((len(rows), 1)), np.zeros(len(rows), np.int64)
        blocks.append(ForecastBlock(None, (), joint.task[rows], joint.model[rows], values, observed, draw_set))
    return replace(joint.aligned, blocks=blocks)


def compute_joint_scores(
    options: ScoresOptions, selection: ForecastSelection, runner: Runner
) -> tuple[AlignedForecasts, pl.DataFrame]:
    """Return the aligned compound tasks and one row of scores per model and compound task. `options` is resolved."""
    metrics, compound_columns = options.metrics or [], list(options.compound_taskid_set or ())
    with runner.time_stage("align"):
        joint = build_compound_tasks(selection, compound_columns, options.transform, min_models=1)
    formulas = [JOINT_FORMULAS[name] for name in metrics]

    def score_task(members: list[Floats], observed: Floats) -> list[list[float]]:
        return [[formula(draws, observed, runner.report_progress) for formula in formulas] for draws in members]

    with runner.time_stage("kernel"):
        scores = np.concatenate(joint.map_tasks(score_task, runner))
    columns = (pl.Series(name, values, nan_to_null=True) for name, values in zip(metrics, scores.T, strict=True))
    return joint.aligned, joint.aligned.build_key_columns(joint.task, joint.model).with_columns(columns)
