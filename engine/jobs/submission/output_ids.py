"""Making a draft's output type ids follow tasks.json: levels, categories, thresholds and the layout of samples."""

import polars as pl

from hubscore.engine.hub.model_tasks import RoundRules
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.engine.jobs.submission.compositions import COMPOSITION
from hubscore.engine.jobs.submission.draft import MODEL_TASK, Draft
from hubscore.engine.validation.rows import get_increasing_ids

_ID, _DRAW = "output_type_id", "_draw"
_MAX_UNLISTED_PROBABILITY = 0.01


def conform_ids(draft: Draft, rules: RoundRules) -> None:
    """Keep only listed ids, spelled and ordered as in tasks.json. A pmf gets each required category."""
    allowed, is_pmf = [], pl.col("output_type") == "pmf"
    for task in rules.model_tasks:
        for output_type in task.outputs.keys() & {"quantile", "pmf", "cdf"}:
            spec = task.outputs[output_type]
            ids = _list_writable_ids(output_type, spec)
            allowed += [(task.index, output_type, id_, spec.listed_ids[id_], id_ in spec.required) for id_ in ids]
    texts = dict.fromkeys(("output_type", _ID, "_text"), pl.String())
    schema = pl.Schema({MODEL_TASK: draft.rows[MODEL_TASK].dtype, **texts, "_is_required": pl.Boolean()})
    listed = pl.DataFrame(allowed, schema, orient="row").with_row_index("_rank")
    keys = [MODEL_TASK, "output_type"]
    has_ids = pl.col("output_type").is_in(["quantile", "pmf", "cdf"])
    draft.rows = draft.rows.join(listed, [*keys, _ID], "left", maintain_order="left")
    unlisted_probability = pl.col("value").filter(pl.col("_text").is_null()).sum().over(draft.task_key)
    is_unlisted = is_pmf & (unlisted_probability > _MAX_UNLISTED_PROBABILITY)
    is_unlisted |= has_ids & pl.col("_text").is_null().all().over(draft.task_key)
    draft.omit_tasks(is_unlisted, "whose output type ids tasks.json does not list")

    rows = draft.rows.with_row_index("_task").with_columns(pl.min("_task").over(draft.task_key))
    rows = rows.filter(~has_ids | pl.col("_text").is_not_null())
    pmfs = rows.filter(is_pmf).unique("_task").drop(_ID, "_text", "_is_required", "_rank").with_columns(value=0.0)
    zeros = pmfs.join(listed.filter("_is_required"), keys).join(rows, ["_task", _ID], "anti")
    rows = pl.concat([rows, zeros.select(rows.columns)]).sort("_task", "_rank", maintain_order=True)
    draft.rows = rows.with_columns(pl.coalesce("_text", _ID).alias(_ID)).drop("_task", "_rank", "_text", "_is_required")


def _list_writable_ids(output_type: str, spec: OutputSpec) -> list[str]:
    """Return canonical ids in increasing order, without the optional ones for which R would refuse the file.

    R expects values to increase in the order of tasks.json, where required ids precede optional ones.
    """
    if output_type == "pmf":
        return list(spec.listed_ids)
    ranks = {text: rank for rank, text in enumerate(get_increasing_ids(output_type, spec))}
    ids, highest_rank = [], -1
    for id_, text in spec.listed_ids.items():
        if id_ in spec.required or ranks[text] > highest_rank:
            ids.append(id_)
            highest_rank = max(highest_rank, ranks[text])
    return sorted(ids, key=lambda id_: ranks[spec.listed_ids[id_]])


def _list_sample_specs(rules: RoundRules) -> dict[int, OutputSpec]:
    return {task.index: task.outputs["sample"] for task in rules.model_tasks if "sample" in task.outputs}


def _build_sample_predicate(model_task: int) -> pl.Expr:
    return (pl.col("output_type") == "sample") & (pl.col(MODEL_TASK) == model_task)


def omit_uneven_samples(draft: Draft, rules: RoundRules) -> None:
    """Omit the fewest tasks that leave every compound task of a model task with the same other task values."""
    for model_task, spec in _list_sample_specs(rules).items():
        if spec.compound_taskid_set is None:
            continue  # `renumber_samples` makes uneven samples independent instead
        compound = [name for name in rules.key_columns if name in spec.compound_taskid_set]
        spanned = [name for name in rules.key_columns if name not in compound]
        is_sample = _build_sample_predicate(model_task)
        if not spanned or (tasks := draft.rows.filter(is_sample).unique(rules.key_columns)).is_empty():
            continue
        groups = tasks.group_by(*compound, "output_type")
        coverages = {key[:-1]: frozenset(group.select(spanned).iter_rows()) for key, group in groups}
        candidates = sorted(set(coverages.values()), key=lambda coverage: sorted(map(str, coverage)))
        if len(candidates) > 1:
            candidates.append(frozenset.intersection(*candidates))
            best = max(candidates, key=lambda c: len(c) * sum(c <= coverage for coverage in coverages.values()))
            kept = [(*key, *values) for key, coverage in coverages.items() if best <= coverage for values in best]
            table = pl.DataFrame(kept, dict.fromkeys([*compound, *spanned], pl.String), orient="row")
            marked = draft.rows.join(
                table.with_columns(_kept=True), table.columns, "left", nulls_equal=True, maintain_order="left"
            )
            reason = "so that all samples span the same tasks (spl_non_compound_tid)"
            draft.omit_tasks(marked.select(is_sample & pl.col("_kept").is_null()).to_series(), reason)


def renumber_samples(draft: Draft, rules: RoundRules) -> None:
    """Give the file one sample count, and number its samples so that each spans one compound task of one model task."""
    is_sample, specs = pl.col("output_type") == "sample", _list_sample_specs(rules)
    if not draft.rows.select(is_sample.any()).item():
        return
    # A task's draws have consecutive ids, and equal offsets within a compound task belong to one trajectory.
    number = pl.col(_ID).cast(pl.Int64, strict=False)
    samples = draft.rows.filter(is_sample).with_columns((number - number.min().over(draft.task_key)).alias(_DRAW))
    draw_count = samples.group_by(draft.task_key).len().select(pl.min("len")).item()
    chunks, next_id = [draft.rows.filter(~is_sample)], 1
    for (model_task,), rows in samples.group_by(MODEL_TASK, maintain_order=True):
        spec = specs[model_task]
        own_count = max(draw_count, spec.min_samples or 1)
        rows = rows.filter(pl.col(_DRAW) < own_count)
        if spec.listed_ids:  # before schema v3
            ids = pl.col(_DRAW).replace_strict(dict(enumerate(spec.listed_ids.values())), default=None)
        else:
            compound = pl.struct("output_type", *_select_compound_columns(rows, spec, rules)).rank("dense") - 1
            ids = next_id + compound.cast(pl.Int64) * own_count + pl.col(_DRAW)
            next_id = rows.select(ids.max()).item() + 1
        chunks.append(rows.with_columns(ids.cast(pl.String).alias(_ID)).drop_nulls(_ID).drop(_DRAW))
    draft.rows = pl.concat(chunks)


def _select_compound_columns(rows: pl.DataFrame, spec: OutputSpec, rules: RoundRules) -> list[str]:
    """Return the configured compound task ids. Without any, keep the pooled trajectories if all span the same tasks."""
    if spec.compound_taskid_set is not None:
        return [name for name in rules.key_columns if name in spec.compound_taskid_set]

    def is_constant(name: str, group: str) -> bool:
        return bool(rows.select((pl.col(name).n_unique().over(group) == 1).all()).item())

    tasks = rows.filter(pl.col(_DRAW) == 0)
    groups = [_ID, COMPOSITION] if rows[COMPOSITION].count() == len(rows) else [_ID]
    for group in groups:
        compound = [name for name in rules.key_columns if is_constant(name, group)]
        spanned = [name for name in rules.key_columns if name not in compound]
        if tasks.n_unique([*compound, "output_type"]) * tasks.n_unique([*spanned, "output_type"]) == len(tasks):
            return compound
    return rules.key_columns
