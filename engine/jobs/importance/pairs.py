"""The `pairs` table: how far two members cover for each other, and how alike their errors are.

A row for each task and pair would be too large, so a job stores `pair_sums`: additive statistics by round and target.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import build_frame_keys, find_run_starts
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.seasons import SEASON_COLUMN
from hubscore.engine.jobs.confidence_bounds import RoundSums, compute_mean_bounds
from hubscore.engine.jobs.evaluation import build_exclude_predicates
from hubscore.engine.jobs.importance.compute import build_task_batch, get_member_weights
from hubscore.engine.jobs.importance.strategies import build_plan
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.engine.selection.predicates import filter_rows
from hubscore.schemas.aggregates import PairsAggregate
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import PROBABILITY_TYPES, ImportanceOptions

PAIR_COLUMNS = ("model_id", "other_model_id")
MIN_MEMBERS = 3
_ERROR_SUMS = ("error", "other_error", "squared_error", "other_squared_error", "error_product")
_SUMS = ("n_tasks", "interaction", "ensemble_score", *_ERROR_SUMS)
_MIN_RELATIVE_VARIANCE = 1e-12  # a smaller variance is rounding error


def compute_pair_sums(
    options: ImportanceOptions, aligned: AlignedForecasts, ensemble_score: Floats, roles: ColumnRoles, runner: Runner
) -> pl.DataFrame:
    """Return `pair_sums`: a row for each pair of members, round, target and value of `is_evaluated`.

    `is_evaluated` is false for the tasks that the hub's `exclude` matches. `ensemble_score` is `L(A)` of each task.
    """
    is_excluded = [predicate for _, predicate in build_exclude_predicates(aligned.tasks.schema, roles)]
    names = [name for name in aligned.tasks.columns if name in (roles.round_column, roles.target_column, SEASON_COLUMN)]
    tasks = aligned.tasks.with_columns(_task=np.arange(len(ensemble_score)))
    labels = tasks.with_columns(is_evaluated=~pl.any_horizontal(False, *is_excluded)).select(*names, "is_evaluated")
    _, first_tasks, group = np.unique(build_frame_keys(labels, labels.columns), True, True)

    errors = np.full((len(group), len(aligned.models)), np.nan)  # not null where a model is a member
    for block in aligned.blocks:
        has_medians = aligned.output_type not in PROBABILITY_TYPES and not options.compound_taskid_set
        errors[block.task, block.model] = _compute_median_errors(block, aligned.output_type) if has_medians else 0
    member_counts = (~np.isnan(errors)).sum(1)
    errors[member_counts < MIN_MEMBERS] = np.nan
    pair_counts = np.where(member_counts < MIN_MEMBERS, 0, member_counts * (member_counts - 1) // 2)
    # Each group's tasks are contiguous and in order, so that its sums do not depend on chunks, threads or parts.
    order = np.argsort(group, kind="stable")
    offsets = np.empty_like(pair_counts)
    offsets[order] = np.cumsum(pair_counts[order]) - pair_counts[order]
    pair_ids, interactions = _compute_interactions(options, aligned, offsets, int(pair_counts.sum()), runner)

    def sum_group(group_tasks: Ints) -> tuple[Ints, Ints, Floats]:
        span = slice(offsets[group_tasks[0]], offsets[group_tasks[-1]] + pair_counts[group_tasks[-1]])
        totals = np.bincount(pair_ids[span], interactions[span], len(aligned.models) ** 2)
        return _sum_pair_statistics(errors[group_tasks], ensemble_score[group_tasks], totals)

    outputs = runner.map(sum_group, np.split(order, find_run_starts(group[order])[1:]))
    first, second, sums = (np.concatenate(arrays, -1) for arrays in zip(*outputs, strict=True))
    models = pl.Series(aligned.models, dtype=pl.String)
    return pl.DataFrame({"model_id": models.gather(first), "other_model_id": models.gather(second)}).with_columns(
        *labels[first_tasks.repeat([len(output[0]) for output in outputs])], *map(pl.Series, _SUMS, sums, strict=True)
    )


def _compute_median_errors(block: ForecastBlock, output_type: str) -> Floats:
    """Return each forecast's median minus its observation, on the square-root scale. A point forecast is its median."""
    if output_type == "quantile":
        shares = [np.interp(0.5, block.levels, unit) for unit in np.eye(len(block.levels))]
        median = sum(share * block.values[:, column] for column, share in enumerate(shares) if share)
    else:
        median = np.nanmedian(block.values, 1) if output_type == "sample" else block.values[:, 0]
    forecast, observed = (np.copysign(np.sqrt(np.abs(values)), values) for values in (median, block.observed[:, 0]))
    return np.asarray(forecast - observed)


def _compute_interactions(
    options: ImportanceOptions, aligned: AlignedForecasts, offsets: Ints, count: int, runner: Runner
) -> tuple[Ints, Floats]:
    """Return the ID `i * model count + j` and the interaction of each task's pairs, from the task's `offsets`."""
    plan, weights = build_plan(options, aligned.output_type), get_member_weights(options, aligned.models)
    pair_ids, interactions = np.empty(count, np.int64), np.empty(count)
    chunks = []
    for block in aligned.blocks:
        starts = find_run_starts(block.task)
        sizes = np.diff(starts, append=len(block.task))
        for n in np.unique(sizes[sizes >= MIN_MEMBERS]).tolist():
            rows, step = starts[sizes == n, None] + np.arange(n), plan.get_pair_chunk_size(n, block.values.shape[1])
            chunks += [(block, rows[first : first + step]) for first in range(0, len(rows), step)]

    @np.errstate(over="ignore", invalid="ignore")
    def process_chunk(chunk: tuple[ForecastBlock, Ints]) -> None:
        block, rows = chunk
        model, (first, second) = block.model[rows], np.triu_indices(rows.shape[1], 1)
        values, task_weights = block.values.take(rows, 0), None if weights is None else weights[model]
        game = plan.create_game(build_task_batch(options, aligned, block, rows[:, 0], values, task_weights, runner))
        cells = offsets[block.task[rows[:, :1]]] + np.arange(len(first))
        interactions[cells] = game.compute_interactions()
        pair_ids[cells] = (model * len(aligned.models)).take(first, 1) + model.take(second, 1)

    runner.map(process_chunk, chunks)
    return pair_ids, interactions


def _sum_pair_statistics(errors: Floats, ensemble_score: Floats, interactions: Floats) -> tuple[Ints, Ints, Floats]:
    """Return the models of each pair that shares a task, and its `_SUMS` as `(statistic, pair)`.

    `errors` is `(task, model)`, NaN where absent. `interactions` has the sums by pair ID.
    """
    models = np.flatnonzero(~np.isnan(errors).all(0))
    present = np.ascontiguousarray(~np.isnan(errors[:, models]), np.float64)
    error = np.ascontiguousarray(np.nan_to_num(errors[:, models]))
    counts, scores, sums, squares = np.stack([present, present * ensemble_score[:, None], error, error**2]).mT @ present
    cells = np.nonzero(np.triu(counts, 1))
    first, second = models[cells[0]], models[cells[1]]
    others = [matrix[cells] for matrix in (scores, sums, sums.T, squares, squares.T, error.T @ error)]
    return first, second, np.stack([counts[cells], interactions[first * errors.shape[1] + second], *others])


def merge_pair_sums(chunks: Iterable[pl.DataFrame], roles: ColumnRoles) -> pl.DataFrame:
    """Return the `pairs` table of a whole job."""
    return aggregate_pairs(pl.concat(chunks, rechunk=True), PairsAggregate(), roles)


def aggregate_pairs(
    sums: pl.DataFrame, options: PairsAggregate, roles: ColumnRoles, predicates: Sequence[pl.Expr] = ()
) -> pl.DataFrame:
    """Aggregate `pair_sums` to a row for each target and pair, in order of name."""
    if options.evaluation:
        # Conditions on tasks are in `is_evaluated`. One on a model removes its pairs.
        sums = sums.filter("is_evaluated")
        for _, predicate in build_exclude_predicates(sums.schema, roles):
            is_other_excluded = sums.with_columns(model_id="other_model_id").select(predicate).to_series()
            sums = sums.filter(~predicate, ~is_other_excluded)
    sums = filter_rows(roles.filter_season(sums, options.season), predicates)
    targets = [name for name in [roles.target_column] if name and name in sums.columns]
    keys = [*targets, *PAIR_COLUMNS]
    # numpy adds in row order, so that the sums do not depend on the number of threads.
    _, first_rows, group = np.unique(build_frame_keys(sums, keys), True, True)
    totals = {name: np.bincount(group, sums[name].to_numpy(), len(first_rows)) for name in _SUMS}
    table = sums.select(*PAIR_COLUMNS, *targets)[first_rows].with_columns(
        *(pl.Series(name, values, pl.Float64) for name, values in totals.items()), _group=np.arange(len(first_rows))
    )
    relative = pl.when(pl.col("ensemble_score") > 0).then(pl.col("interaction") / pl.col("ensemble_score"))
    table = table.with_columns(
        pl.col("n_tasks").cast(pl.Int64), relative_interaction=relative, error_correlation=_build_correlation()
    )
    if options.interval:
        if not roles.round_column or roles.round_column not in sums.columns:
            raise InvalidInputError("interval requires a round column, but the hub has no round column")
        round_index = roles.get_round_indices(sums[roles.round_column]).fill_null(0)
        rows = sums.select("interaction", "ensemble_score").with_columns(_group=group, _round=round_index)
        rounds = RoundSums.from_rows(rows, options.interval)
        bounds = rounds.build_bounds_table("", compute_mean_bounds(rounds, "interaction", per="ensemble_score"))
        table = table.join(bounds.fill_nan(None), "_group", "left", maintain_order="left")
    return table.drop("_group", *_SUMS[1:]).fill_nan(None)


def aggregate_evaluated_pairs(
    sums: pl.DataFrame, roles: ColumnRoles, season: str | None, interval: float | None = None
) -> pl.DataFrame:
    """Aggregate as `select_evaluated_rows` selects: a target whose tasks are all excluded keeps them."""
    is_kept = pl.col("is_evaluated").any()
    is_kept = is_kept.over(roles.target_column or "") if roles.target_column in sums.columns else is_kept
    sums = sums.with_columns(pl.col("is_evaluated") | ~is_kept)
    return aggregate_pairs(sums, PairsAggregate(season=season, evaluation=True, interval=interval), roles)


def _build_correlation() -> pl.Expr:
    """Return Pearson's correlation from `_ERROR_SUMS`; null if either model's error is constant."""
    count, (x, y, xx, yy, xy) = pl.col("n_tasks"), map(pl.col, _ERROR_SUMS)
    x_variance, y_variance = xx - x * x / count, yy - y * y / count
    correlation = (xy - x * y / count) / (x_variance.sqrt() * y_variance.sqrt())
    is_defined = (x_variance > _MIN_RELATIVE_VARIANCE * xx) & (y_variance > _MIN_RELATIVE_VARIANCE * yy)
    return pl.when(is_defined).then(correlation.clip(-1, 1))
