"""The summary and tables of a subset job, shared by calibrations and hub models."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.subset.size_search import SizeSearchResult
from hubscore.engine.jobs.subset.summary import HubModelFields, SubsetSummary
from hubscore.engine.selection.alignment import AlignedForecasts
from hubscore.schemas.options import SubsetOptions

ENSEMBLE_ID = "hubscore-ensemble"


def build_ensemble_rows(tasks: pl.DataFrame, output_type: str, values: Floats, ids: Sequence[str] = ()) -> pl.DataFrame:
    """Convert `(task, id)` values to model output, omitting tasks with a non-finite value."""
    finite_tasks = np.flatnonzero(np.isfinite(values).all(1))
    width = values.shape[1]
    task: Ints = np.repeat(finite_tasks, width)
    return pl.DataFrame(
        [
            pl.repeat(ENSEMBLE_ID, len(task), eager=True).alias("model_id"),
            *(column.gather(task) for column in tasks),
            pl.repeat(output_type, len(task), eager=True).alias("output_type"),
            pl.Series("output_type_id", ids or [None], pl.String).gather(np.tile(np.arange(width), len(finite_tasks))),
            # Keep quantiles monotonic despite rounding error.
            pl.Series("value", np.maximum.accumulate(values[finite_tasks], axis=1).ravel()),
        ]
    )


def build_members_table(
    ranked: list[str], excluded: dict[str, str], weights: Floats, options: SubsetOptions
) -> pl.DataFrame:
    """Return one row per model. `weights` belong to the selected members, which come first in `ranked`."""
    models = [*ranked, *excluded]
    return pl.DataFrame(
        [
            pl.Series("rank", [*range(1, len(ranked) + 1), *[None] * len(excluded)], pl.Int64),
            pl.Series("model_id", models, pl.String),
            pl.Series("likelihood", [(options.likelihoods or {}).get(model) for model in models], pl.Float64),
            pl.Series("seed", [(options.seeds or {}).get(model) for model in models], pl.Int64),
            pl.Series("weight", np.pad(weights / weights.sum(), (0, len(models) - len(weights)))),
            pl.Series("selected", np.arange(len(models)) < len(weights)),
            pl.Series("left_out", [excluded.get(model) for model in models], pl.String),
        ]
    )


def get_unscored_warnings(aligned: AlignedForecasts, scored: Iterable[str | None]) -> list[str]:
    """Return a warning for each target that does not contribute to the score."""
    unscored = sorted({block.target for block in aligned.blocks} - set(scored), key=str)
    return [f"target {target!r} has no observed task to select on, and is not in the score" for target in unscored]


def build_subset_result(
    options: SubsetOptions,
    aligned: AlignedForecasts,
    size_search: SizeSearchResult,
    members: pl.DataFrame,
    ensemble: list[pl.DataFrame],
    warnings: list[str],
    details: HubModelFields,
) -> Result[SubsetSummary]:
    """Return the job's summary and tables."""
    selected = members.filter("selected")
    # Excluded models are counted, so that the indices match the caller's list of members.
    models = members["model_id"].sort().to_list()
    model_index = {model: i for i, model in enumerate(models)}
    summary: SubsetSummary = {
        **aligned.build_summary(),
        "models": models,
        "left_out": dict(members.drop_nulls("left_out").select("model_id", "left_out").iter_rows()),
        "objective": str(options.objective),
        "central_method": options.central_method,
        "optimal_n": size_search.optimal_n,
        "optimal_score": size_search.optimal_score,
        "optimal_model_ids": selected["model_id"].to_list(),
        "optimal_weights": selected["weight"].to_list(),
        "optimal_indices": [model_index[model] for model in selected["model_id"]],
        "optimal_seeds": selected["seed"].to_list() if options.seeds else None,
        "stability_flag": size_search.is_flat,
        "diagnostics_n": size_search.evaluation["n"][-1],
        "diagnostics_score": size_search.evaluation["score"][-1],
        "in_sample": options.holdout_from is None,
        **details,
        "warnings": aligned.warnings + size_search.warnings + warnings,
    }
    ensemble_table = build_ensemble_table(ensemble, aligned)
    tables = {"evaluation": size_search.evaluation, "members": members, "ensemble": ensemble_table}
    return Result(summary, tables | {"exclusions": aligned.exclusions})


def build_ensemble_table(rows: list[pl.DataFrame], aligned: AlignedForecasts) -> pl.DataFrame:
    # A stable sort keeps each forecast's levels in order.
    return pl.concat(rows).sort([*aligned.tasks.columns, "output_type"], maintain_order=True)
