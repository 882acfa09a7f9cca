"""Making a draft's values follow the hub: rounding, bounds and sums. Every step keeps quantiles in order."""

import re

import numpy as np
import polars as pl

from hubscore.engine.hub.model_tasks import RoundRules
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.engine.jobs.submission.compositions import COMPOSITION
from hubscore.engine.jobs.submission.draft import MODEL_TASK, SERIES_KEY, Draft
from hubscore.engine.jobs.submission.published_layout import LEVEL, PublishedLayout
from hubscore.engine.jobs.submission.rounding import Rounding
from hubscore.engine.validation.optional_checks import build_population_limit
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import PROBABILITY_TYPES

IS_INTEGER = "_is_integer"
_NON_COUNT_PATTERN = re.compile(
    r"%|\b(prop(ortion)?s?|percent(age)?s?|pct|fractions?|rates?|shares?|per)\b", re.IGNORECASE
)
_ROUNDING_ERROR = 1e-9  # relative


def conform_values(draft: Draft, rules: RoundRules | None, layout: PublishedLayout | None, whole: bool) -> None:
    """Round and bound each target's values, and add the column `IS_INTEGER`. `whole` rounds counts to integers."""
    value, chunks = pl.col("value"), []
    checks = draft.config.validation_settings.get_checks(draft.round, "validate_model_data").values()
    limits = [build_population_limit(check, rules) for check in checks] if rules else []
    series_by_rounding: dict[Rounding, list[str]] = {}
    groups = draft.rows.with_row_index("_row").group_by(*SERIES_KEY, MODEL_TASK, maintain_order=True)
    for (target, output_type, model_task), rows in groups:
        spec = rules.model_tasks[model_task].outputs[output_type] if rules else None
        rounding = layout.roundings.get((target, output_type)) if layout else None
        if rounding:
            series_by_rounding.setdefault(rounding, []).append(f"{target} {output_type}".strip())
        is_count = whole and _is_count(draft, rows, target, output_type, spec)
        if whole and not is_count and output_type not in PROBABILITY_TYPES:
            draft.notes.append(f"whole does not round {target or 'the target'}, whose values are not counts")
        if (is_count or (spec and spec.integer)) and not (rounding and rounding.gives_integers):
            rounding = Rounding(0)
        is_integer = bool(rounding and rounding.gives_integers and output_type != "pmf")
        low, high = (pl.lit(bound, pl.Float64) for bound in ((spec.minimum, spec.maximum) if spec else (None, None)))
        high = pl.min_horizontal(high, *limits)
        if output_type in ("quantile", "cdf"):
            highest = value.cum_max().over(draft.task_key)
            rows = rows.with_columns(
                value=pl.when(highest - value <= _ROUNDING_ERROR * highest.abs()).then(highest).otherwise(value)
            )
        if output_type == "pmf":
            rows = rows.with_columns(value.clip(low, high)).with_columns(value / value.sum().over(draft.task_key))
        rows = rows.with_columns(_unrounded=value)
        if rounding:
            levels = np.broadcast_to(rows.select(LEVEL).to_series().to_numpy(), len(rows))
            rows = rows.with_columns(value=rounding.round_values(rows["value"].to_numpy(), levels))
            if output_type == "pmf" or (output_type != "quantile" and rows[COMPOSITION].count()):
                rows = _restore_sums(rows, draft.task_key if output_type == "pmf" else [COMPOSITION, "output_type_id"])
        bounded = value.clip(low.ceil(), high.floor()) if is_integer else value.clip(low, high)
        # Adding 0 turns -0 into 0.
        chunks.append(rows.with_columns(bounded + 0.0, pl.lit(is_integer).alias(IS_INTEGER)))
    draft.rows = pl.concat(chunks).sort("_row").drop("_row", "_unrounded")
    for rounding, names in series_by_rounding.items():
        assert layout
        series = join_names(list(dict.fromkeys(names)), 5)
        draft.notes.append(f"like {layout.description}, the file rounds {series} to {rounding.describe()}")


def _is_count(draft: Draft, rows: pl.DataFrame, target: str, output_type: str, spec: OutputSpec | None) -> bool:
    """Return whether the target counts things, as opposed to a probability, a proportion or a rate."""
    metadata = draft.config.rules.get_target_metadata(target or None)
    if output_type in PROBABILITY_TYPES or metadata.target_type == "compositional":
        return False
    if spec and spec.maximum is not None and spec.maximum <= 1:
        return False
    if metadata.target_type == "discrete":
        return True
    is_below_one = rows.select((pl.col("value").abs() < 1).all()).item()
    return not (is_below_one or _NON_COUNT_PATTERN.search((metadata.target_units or target).replace("_", " ")))


def _restore_sums(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Undo the rounding of each group that lost its sum, unless its largest value can absorb the difference."""
    value, unrounded = pl.col("value"), pl.col("_unrounded")
    rows = rows.with_columns(
        _shortfall=(unrounded - value).sum().over(keys),
        _is_largest=(pl.int_range(pl.len()) == value.arg_max()).over(keys),
        _largest=value.max().over(keys),
    )
    shortfall = pl.col("_shortfall")
    unchanged = pl.when(shortfall.abs() > pl.col("_largest") / 10).then(unrounded)
    restored = unchanged.when(pl.col("_is_largest"), shortfall.abs() > _ROUNDING_ERROR).then(
        (value + shortfall).round(12)
    )
    return rows.with_columns(value=restored.otherwise(value)).drop("_shortfall", "_is_largest", "_largest")
