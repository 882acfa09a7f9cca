"""Candidates for a job's ensemble: the forecasts of non-members, aligned with the tasks and output ids of members."""

from dataclasses import replace

import numpy as np
import polars as pl

from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.members import get_ineligible_models, is_likely_ensemble
from hubscore.engine.scoring.transforms import clamp_to_domain, is_outside_domain
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.engine.selection.forecast_index import ForecastIndex
from hubscore.engine.selection.output_id_sets import OutputIdSet
from hubscore.engine.selection.selection import build_ignore_predicates, build_option_predicates, select_inventory
from hubscore.schemas.options import JobOptions, MemberOptions, Transform

_PMF_TOLERANCE = 0.02  # of the total probability, which rounding changes


def select_candidate_inventory(hub: Hub, options: MemberOptions) -> Inventory:
    """Return the entries of the models that are not members in a round and target of the job.

    The hub's own ensembles are no candidates. `options` must have an `output_type`.
    """
    config, members = hub.config, select_inventory(hub, options)
    ensembles = get_ineligible_models(replace(config, non_members=[]), hub.inventory.hub_models)
    ensembles |= {model for model in config.non_members if is_likely_ensemble(config, model)}
    predicates = [p for p in _build_predicates(hub, options) if set(p.meta.root_names()) <= set(config.entry_columns)]
    entries = hub.inventory.filter_entries(~pl.col("model_id").is_in(list(ensembles)), *predicates).entries
    entries = entries.join(members.entries, config.entry_columns[1:], "semi", nulls_equal=True, maintain_order="left")
    entries = entries.join(members.entries, config.entry_columns, "anti", nulls_equal=True, maintain_order="left")
    return replace(members, entries=entries)


def read_candidate_forecasts(hub: Hub, options: MemberOptions, inventory: Inventory) -> pl.DataFrame:
    """Read the forecasts of `inventory` that the job's conditions and the hub's `ignore` retain."""
    ignored = build_ignore_predicates(hub) if hub.config.ignore else []
    return hub.read_forecasts(inventory, [*_build_predicates(hub, options), *(~predicate for predicate in ignored)])


def _build_predicates(hub: Hub, options: JobOptions) -> list[pl.Expr]:
    """Return the job's predicates, except a list of models in `filter`, which defines the members."""
    conditions = {k: v for k, v in options.filter.items() if k != "model_id" or not isinstance(v, list)}
    return build_option_predicates(hub, options.model_copy(update={"filter": conditions}))


def align_candidates(
    aligned: AlignedForecasts, index: ForecastIndex, models: list[str], transform: Transform | None
) -> list[ForecastBlock]:
    """Return, for each block of `aligned`, the usable forecasts of its tasks in `index`. `model` indexes `models`.

    Candidates thus change neither the members' tasks nor their levels. One that lacks a level is not usable.
    """
    task_by_index = np.zeros(len(index.tasks), np.int64)
    if columns := aligned.tasks.columns:
        numbered = aligned.tasks.with_columns(_task=pl.int_range(pl.len()))
        matched = index.tasks.join(numbered, columns, "left", nulls_equal=True, maintain_order="left")
        task_by_index = matched["_task"].fill_null(-1).to_numpy()
    task, model = task_by_index[index.task], np.searchsorted(models, index.models.to_list())[index.model]
    block_by_task = np.full(len(aligned.tasks) + 1, -1)  # the last entry is for tasks that no member forecast
    for number, block in enumerate(aligned.blocks):
        block_by_task[block.task] = number
    blocks, output_type = [], aligned.output_type
    for number, block in enumerate(aligned.blocks):
        rows, ids = np.flatnonzero(block_by_task[task] == number), block.ids or ("",)
        if not len(rows):
            values = block.values[:0]
        elif output_type == "sample":
            values = index.gather_draws(rows)
        else:  # an omitted category has probability 0
            values = index.gather_values(rows, OutputIdSet(ids, frozenset(() if output_type == "pmf" else ids)))
        is_usable = values.sum(1) > 1 - _PMF_TOLERANCE if output_type == "pmf" else ~np.isnan(values[:, 0])
        if transform:
            values = clamp_to_domain(values, transform, output_type)
            is_usable &= ~is_outside_domain(values, transform).any(1)
        if not is_usable.all():
            rows, values = rows[is_usable], values[is_usable]
        observed = block.observed[np.searchsorted(block.task, task[rows])]
        forecasts = replace(block, task=task[rows], model=model[rows], draw_set=index.id_set[rows])
        blocks.append(replace(forecasts, values=values, observed=observed))
    return blocks
