"""Assembly of the dashboard's files: task selection per evaluation set, and serialization."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools
from hubscore.engine.hub.columns import get_task_columns, parse_typed_value
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.rules import HubRules
from hubscore.engine.jobs.kind import Bundle, BundleKind
from hubscore.engine.jobs.predevals.aggregate import EvalSetScores, TargetScoreMatrix
from hubscore.engine.jobs.predevals.config import (
    OPTIONS_FILE,
    TAG_START_PATTERN,
    TargetPlan,
    escape_tags,
    get_scores_path,
    plan_targets,
    validate_labels,
)
from hubscore.engine.jobs.predevals.scoring import score_target
from hubscore.engine.runner import Runner
from hubscore.engine.selection.predicates import build_predicates
from hubscore.schemas.predevals import EvalSetConfig, PredevalsConfig, TransformConfig


def _build_task_mask(eval_set: EvalSetConfig, tasks: pl.DataFrame, config: HubConfig) -> Bools:
    """Return the `(task,)` mask of an evaluation set. `tasks` has all the target's forecast tasks, observed or not."""
    if not eval_set.task_filters.keys() <= set(tasks.columns):
        return np.zeros(len(tasks), bool)
    mask = _match_task_filters(eval_set, tasks)
    rounds, filters = tasks[config.round_column or ""].cast(pl.String), eval_set.round_filters
    order = _list_rounds_from(filters.min, rounds, config)
    index = rounds.replace_strict(order, range(len(order)), default=-1, return_dtype=pl.Int64).fill_null(-1).to_numpy()
    if filters.min or filters.n_last:
        mask = mask & (index >= 0)
    # `n_last` counts rounds listed in tasks.json even without submissions, up to the last round with a forecast.
    return mask & (index > index[mask].max() - filters.n_last) if filters.n_last and mask.any() else mask


def _get_required_rounds(eval_sets: list[EvalSetConfig], rounds: pl.Series, config: HubConfig) -> list[str]:
    """Return the hub's rounds that any evaluation set may include, as strings. The others need not be loaded."""
    required, table = set[str](), rounds.to_frame()
    for eval_set in eval_sets:
        matching = rounds.filter(_match_task_filters(eval_set, table)).cast(pl.String)
        required |= set(matching) & set(_list_rounds_from(eval_set.round_filters.min, matching, config))
    return [round_ for round_ in rounds.cast(pl.String) if round_ in required]


def _match_task_filters(eval_set: EvalSetConfig, rows: pl.DataFrame) -> Bools:
    """Return a mask of the rows that match the set's task filters, ignoring filters on absent columns."""
    predicates = build_predicates(
        {name: [*values] for name, values in eval_set.task_filters.items() if name in rows}, rows.schema, "task_filters"
    )
    return rows.select(pl.all_horizontal(predicates)).to_series().to_numpy() if predicates else np.ones(len(rows), bool)


def _list_rounds_from(min_round: str | None, existing: pl.Series, config: HubConfig) -> list[str]:
    """Return the rounds in tasks.json or `existing`, in order, starting at `min_round`."""
    all_rounds = pl.Series(list({*config.rules.round_indices, *existing.unique().drop_nulls()}), dtype=pl.String)
    order: list[str] = config.sort_rounds(all_rounds).to_list()
    return order[order.index(min_round) :] if min_round else order


_SCALE_DESCRIPTIONS = {
    "log_shift": "the logarithm of each value plus an offset",
    "log": "the logarithm of each value",
    "log1p": "the natural logarithm of each value plus 1",
    "log2": "the logarithm to base 2 of each value",
    "log10": "the logarithm to base 10 of each value",
    "sqrt": "the square root of each value",
}


def _serialize_scores(table: pl.DataFrame) -> bytes:
    """Write CSV as R does: names and text are quoted; numbers, dates, `NA` and `Inf` are not.

    Only labels that the hub's tasks.json lists can look like a formula, and the dashboard needs them unescaped.
    """

    def format_column(column: pl.Series) -> pl.Expr:
        value = pl.col(column.name)
        if column.dtype == pl.String:
            text = value.str.replace_all(TAG_START_PATTERN, "< ${1}").str.replace_all('"', '""', literal=True)
            return pl.concat_str(pl.lit('"'), text, pl.lit('"')).alias(column.name)
        if not column.dtype.is_float():
            return value
        value = value.round_sig_figs(15)
        return value.cast(pl.String).str.replace("inf", "Inf") if column.is_infinite().any() else value

    buffer = io.BytesIO()
    buffer.write(",".join('"' + name.replace('"', '""') + '"' for name in table.columns).encode() + b"\n")
    table.select(map(format_column, table)).write_csv(
        buffer, include_header=False, quote_style="never", null_value="NA"
    )
    return buffer.getvalue()


def _serialize_options(
    config: PredevalsConfig, plans: Sequence[TargetPlan], labels: dict[str, dict[str, str]], rules: HubRules
) -> bytes:
    """Write the JSON that defines the dashboard's menus. `labels` becomes its `task_id_text`."""
    options = {
        "schema_version": config.schema_version,
        "rounds_idx": config.rounds_idx,
        "targets": list(map(_serialize_target, plans)),
        "eval_sets": [_serialize_eval_set(eval_set, rules) for eval_set in config.eval_sets],
    }
    escaped = {name: {escape_tags(k): escape_tags(v) for k, v in texts.items()} for name, texts in labels.items()}
    return json.dumps(options | ({"task_id_text": escaped} if escaped else {}), indent=1, ensure_ascii=False).encode()


def _serialize_target(plan: TargetPlan) -> dict[str, Any]:
    """Omit importance from `metrics`: the dashboard's heatmap has a log scale and fails on negative values."""
    config, metadata = plan.config, plan.entry.metadata
    fields = {
        "target_id": plan.directory,
        "target_name": escape_tags(metadata.target_name or config.target_id),
        "target_units": escape_tags(metadata.target_units or ""),
        "metrics": [column.name for column in plan.columns],
        "relative_metrics": config.relative_metrics,
        "baseline": config.baseline,
        "disaggregate_by": plan.by,
        "transform": plan.transform and _serialize_transform(plan.transform),
    }
    return {name: value for name, value in fields.items() if value}


def _serialize_transform(scale: TransformConfig) -> dict[str, Any]:
    arguments = ({"offset": 0.0} if scale.fun == "log_shift" else {}) | scale.args
    listed = ", ".join(f"{name} = {value:.15g}" for name, value in arguments.items())
    description = f"Scored on {scale.fun}, {_SCALE_DESCRIPTIONS[scale.fun]}" + f" ({listed})" * bool(listed) + "."
    return {"fun": scale.fun, "label": scale.suffix, "append": scale.append, "description": description}


def _serialize_eval_set(eval_set: EvalSetConfig, rules: HubRules) -> dict[str, Any]:
    fields = eval_set.model_dump(exclude_unset=True)
    for name, values in eval_set.task_filters.items():
        if rules.get_declared_type(name) == "integer":
            fields["task_filters"][name] = [parse_typed_value(value, pl.Int64(), name) for value in values]
    return fields


def validate_config(hub: Hub, config: PredevalsConfig) -> None:
    """Validate a new config against the hub without loading forecasts. The error names the invalid keys."""
    plan_targets(config, hub.inventory)
    validate_labels(config, hub.config.rules)


def build_bundle(hub: Hub, config: PredevalsConfig, runner: Runner) -> Bundle:
    """Score every target once, and aggregate its scores for each evaluation set and breakdown.

    A value missing from `task_id_text` is labelled with itself, so that a new location does not break the dashboard.
    """
    plans, rules = plan_targets(config, hub.inventory), hub.config.rules
    rounds = _get_required_rounds(config.eval_sets, hub.inventory.rounds, hub.config) if hub.config.round_column else []
    bundle = Bundle({}, [*hub.notes])
    labels = {
        name: texts | {value: value for value in sorted(rules.allowed_values[name] - texts.keys())}
        for name, texts in config.task_id_text.items()
    }
    for number, plan in enumerate(plans, 1):
        # Discard the kernels' progress fractions, which do not measure the bundle's progress.
        target_runner = Runner(runner.threads, lambda _done: runner.report_progress())
        scores = score_target(hub, plan, rounds, target_runner)
        warnings = [*scores.warnings, *_iter_plan_warnings(plan, config)]
        if counts := [
            f"{count} {reason}" for reason, count in scores.exclusion_counts.items() if reason != "unobserved"
        ]:
            warnings.append(f"excluded forecasts: {', '.join(counts)}")
        if scores.tables:
            matrix = TargetScoreMatrix.from_scores(scores, get_task_columns(hub.config.columns))
            del scores
            warnings += _add_target_files(bundle, hub, config, plan, matrix, target_runner)
            for name in labels.keys() & set(matrix.tasks.columns):
                for value in matrix.tasks[name].unique().drop_nulls().sort().cast(pl.String):
                    labels[name].setdefault(value, value)
        else:
            warnings.append("no forecast of any set has been observed, so it has no files")
        bundle.warnings.extend(f"{plan.config.target_id}: {warning}" for warning in dict.fromkeys(warnings))
        runner.report_progress(number / len(plans))
    return Bundle({OPTIONS_FILE: _serialize_options(config, plans, labels, rules), **bundle.files}, bundle.warnings)


def _iter_plan_warnings(plan: TargetPlan, config: PredevalsConfig) -> Iterator[str]:
    if plan.directory != plan.config.target_id:
        yield f"this target_id is not safe in a dashboard URL, so the bundle renames it to {plan.directory}"
    inherited = config.transform_defaults and "transform" not in plan.config.model_fields_set
    if (plan.config.transform or inherited) and not plan.transform:
        yield "the transform applies to none of its metrics"


def _add_target_files(
    bundle: Bundle,
    hub: Hub,
    config: PredevalsConfig,
    plan: TargetPlan,
    matrix: TargetScoreMatrix,
    runner: Runner,
) -> list[str]:
    """Add one target's files to `bundle`, and return warnings."""
    warnings = []
    for eval_set in config.eval_sets:
        name = eval_set.eval_set_name
        scores = EvalSetScores(matrix, plan, _build_task_mask(eval_set, matrix.tasks, hub.config))
        if scores.is_empty():
            warnings.append(f"no forecast of the set {name!r} has been observed, so it has no files")
            continue
        if plan.config.relative_metrics and not scores.has_baseline():
            warnings.append(f"the baseline has no scores in the set {name!r}, so relative skill is empty there")
        breakdowns = [None, *plan.by]
        for by, table in zip(breakdowns, runner.map(scores.build_table, breakdowns), strict=True):
            bundle.files[get_scores_path(plan.directory, name, by)] = _serialize_scores(table)
    return warnings


PREDEVALS_KIND = BundleKind(PredevalsConfig, build_bundle)
