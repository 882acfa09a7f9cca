"""Subset optimisation of a calibration, whose members have likelihoods and draws, and its `ensemble` table."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.output_spec import format_level
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.subset import result_tables
from hubscore.engine.jobs.subset.cells import CellChunk
from hubscore.engine.jobs.subset.headline import format_excluded_models
from hubscore.engine.jobs.subset.members import compute_effective_size, rank_members
from hubscore.engine.jobs.subset.objective import WIS_LEVELS, EnsemblePredictions, SubsetObjective
from hubscore.engine.jobs.subset.options import get_central_method
from hubscore.engine.jobs.subset.pooling import DrawPool
from hubscore.engine.jobs.subset.quantiles import DrawWeights
from hubscore.engine.jobs.subset.result_tables import build_ensemble_rows
from hubscore.engine.jobs.subset.size_search import search_sizes
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.losses import compute_wis
from hubscore.engine.selection.alignment import AlignedForecasts, align_forecasts
from hubscore.engine.selection.selection import ForecastSelection, NothingToScoreError
from hubscore.schemas.formatting import format_count
from hubscore.schemas.options import SubsetOptions

SIZES_PER_BATCH = 512  # bounds the (size, member) weights and the (cell, size) predictions
MEDIAN_LEVEL = np.array([0.5])


def optimise_calibration(options: SubsetOptions, selection: ForecastSelection, runner: Runner) -> Result[SubsetSummary]:
    """Select the number of top-likelihood members whose pooled draws score best."""
    members = rank_members(options, selection.inventory)
    with runner.time_stage("align"):
        aligned, observation_draws = _align_draws(selection, list(members.excluded), options.observation_targets)
    with runner.time_stage("kernel"):
        pool, objective = DrawPool(aligned, members.ranked, runner), SubsetObjective.from_options(options)
        observed = [subset for cells in pool.cells if len(subset := cells.select_cells(~np.isnan(cells.observed)))]
        if not observed:
            raise NothingToScoreError("nothing to score: none of the selected cells has an observation")

        def evaluate_sizes(sizes: Ints, progress_end: float) -> tuple[pl.DataFrame, list[str]]:
            weights = members.compute_weights(sizes)
            draw_weights = pool.compute_draw_weights(sizes, weights)
            chunks = pool.partition_cells(observed, draw_weights, len(WIS_LEVELS) if objective.name == "wis" else 1)
            predictions = runner.map(partial(_predict_cells, pool, draw_weights, options), chunks, progress_end)
            return objective.evaluate_sizes(sizes, compute_effective_size(weights, options.ess_method), predictions)

        size_search = search_sizes(evaluate_sizes, len(members.ranked), options, SIZES_PER_BATCH)
        weights = members.compute_weights(np.array([size_search.optimal_n]))
        extra_pools = {channel: DrawPool(draws, members.ranked, runner) for channel, draws in observation_draws.items()}
        ensemble, gap_warnings = _build_pooled_rows(pool, extra_pools, weights, options, runner)
        unscored = result_tables.get_unscored_warnings(aligned, (cells.block.target for cells in observed))
        table = result_tables.build_members_table(members.ranked, members.excluded, weights[0], options)
        warnings = [f"left out: {format_excluded_models(members.excluded)}"] if members.excluded else []
        warnings += [*size_search.omissions, *gap_warnings, *unscored]
        return result_tables.build_subset_result(options, aligned, size_search, table, ensemble, warnings, details={})


def _align_draws(
    selection: ForecastSelection, excluded: list[str], observation_targets: dict[str, str]
) -> tuple[AlignedForecasts, dict[str, AlignedForecasts]]:
    """Align the channels' draws and, separately for each channel, its observation-level draws under its name."""
    forecasts, column = selection.forecasts, str(selection.config.target_column)
    if excluded:
        forecasts = forecasts.filter(~pl.col("model_id").is_in(excluded))
    channel_draws, observation_draws = forecasts, {}
    for channel, name in observation_targets.items():
        channel_draws = channel_draws.filter(pl.col(column).ne_missing(name))
        if len(draws := forecasts.filter(pl.col(column) == name).with_columns(pl.lit(channel).alias(column))):
            observation_draws[channel] = align_forecasts(replace(selection, forecasts=draws), keep_unobserved=True)
    return align_forecasts(replace(selection, forecasts=channel_draws), keep_unobserved=True), observation_draws


def _predict_cells(
    pool: DrawPool, weights: DrawWeights, options: SubsetOptions, cells: CellChunk
) -> EnsemblePredictions:
    """Return the predictions of each ensemble size for observed `cells`."""
    uses_wis, uses_mean = options.objective == "wis", get_central_method(options, cells.block.target) == "mean"
    levels = WIS_LEVELS if uses_wis else np.empty(0) if uses_mean else MEDIAN_LEVEL
    mean, quantiles = pool.summarise_cells(cells, weights, levels, uses_mean)
    centre = quantiles[:, :, len(levels) // 2].copy() if mean is None else mean
    loss = compute_wis(quantiles, cells.observed[:, None, None], levels) if uses_wis else None
    return EnsemblePredictions(cells.block.target, cells.observed, centre, loss)


def _build_pooled_rows(
    pool: DrawPool, observation_pools: dict[str, DrawPool], weights: Floats, options: SubsetOptions, runner: Runner
) -> tuple[list[pl.DataFrame], list[str]]:
    """Return the mean, median and quantile rows for `(1, member)` weights, and warnings about cells that lack draws.

    `observation_pools` holds observation-level draws by channel, which replace the channel's draws for quantiles only.
    """
    # Levels with the same output_type_id are deduplicated.
    level_by_id = {format_level(level): level for level in [*(options.envelope_quantiles or ()), 0.5]}
    ids = sorted(level_by_id, key=float)
    levels, tasks = np.array([level_by_id[id_] for id_ in ids]), pool.aligned.tasks
    values, warnings = _summarise_tasks(pool, weights, levels, runner, 0.95 if observation_pools else 1), []
    if count := int(np.isnan(values[:, 0]).sum()):
        warnings.append(f"the ensemble omits {format_count(count, 'cell')} in which no selected member has a draw")
    channel_quantiles, observation_rows = values[:, 1:].copy(), []
    for channel in options.observation_targets:
        if source := observation_pools.get(channel):
            quantiles = _summarise_tasks(source, weights, levels, runner, 1)[:, 1:]
            observation_rows.append(build_ensemble_rows(source.aligned.tasks, "quantile", quantiles, ids))
            replaced = tasks.with_row_index("_task").join(observation_rows[-1], tasks.columns, "semi", nulls_equal=True)
            channel_quantiles[replaced["_task"].to_numpy()] = np.nan
        channel_tasks = (cells.task for cells in pool.cells if cells.block.target == channel)
        if count := sum(int((~np.isnan(channel_quantiles[task, 0])).sum()) for task in channel_tasks):
            subject = f"{format_count(count, 'cell')} of {channel!r}"
            warnings.append(f"channel draws replace the missing observation-level draws in {subject}")
    mean_rows = build_ensemble_rows(tasks, "mean", values[:, :1])
    median_rows = build_ensemble_rows(tasks, "median", values[:, [1 + ids.index("0.5")]])
    quantile_rows = build_ensemble_rows(tasks, "quantile", channel_quantiles, ids)
    return [mean_rows, median_rows, quantile_rows, *observation_rows], warnings


def _summarise_tasks(pool: DrawPool, weights: Floats, levels: Floats, runner: Runner, progress_end: float) -> Floats:
    """Return the mean and quantiles of the ensemble with `(1, member)` weights, as `(task, 1 + level)`."""
    values = np.empty((len(pool.aligned.tasks), 1 + len(levels)))
    draw_weights = pool.compute_draw_weights(np.array([weights.shape[1]]), weights)

    def fill_chunk(cells: CellChunk) -> None:
        mean, quantiles = pool.summarise_cells(cells, draw_weights, levels, with_mean=True)
        values[cells.task, :1], values[cells.task, 1:] = mean, quantiles[:, 0]

    runner.map(fill_chunk, pool.partition_cells(pool.cells, draw_weights, len(levels)), progress_end)
    return values
