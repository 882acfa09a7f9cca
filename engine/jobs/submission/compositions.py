"""Keeping the compositions of a compositional target whole while a file is drafted."""

import polars as pl

from hubscore.engine.jobs.submission.draft import SERIES_KEY, TARGET, Draft

COMPOSITION = "_composition"  # an id shared by the tasks of one composition; null for other targets
_PART_COUNT = "_part_count"


def label_compositions(draft: Draft) -> None:
    """Add the column `COMPOSITION`. Call it before any task is omitted, since it records each one's size."""
    rows = draft.rows.with_columns(pl.lit(None, pl.UInt32).alias(COMPOSITION)).with_row_index("_row")
    for (target, output_type), series in rows.group_by(SERIES_KEY):
        candidates = draft.config.rules.find_composition_columns(target or None, draft.round)
        keys = [[name for name in draft.task_key if name != column] for column in candidates if column in rows]
        if keys and output_type not in ("pmf", "cdf"):
            means = series.group_by(draft.task_key).agg(pl.mean("value"))
            deviations = [
                means.group_by(key).agg(pl.sum("value")).select((pl.col("value") - 1).abs().median()) for key in keys
            ]
            key = min(zip(deviations, keys, strict=True), key=lambda pair: round(pair[0].item(), 1))[1]
            is_in_series = (pl.col(TARGET) == target) & (pl.col("output_type") == output_type)
            rows = rows.with_columns(
                pl.when(is_in_series).then(pl.min("_row").over(key)).otherwise(COMPOSITION).alias(COMPOSITION)
            )
    draft.rows = rows.drop("_row").with_columns(_count_parts(draft).alias(_PART_COUNT))


def _count_parts(draft: Draft) -> pl.Expr:
    return pl.struct(draft.task_key).n_unique().over(COMPOSITION)


def omit_partial_compositions(draft: Draft) -> None:
    if draft.rows[COMPOSITION].count():
        is_partial = pl.col(COMPOSITION).is_not_null() & (_count_parts(draft) < pl.col(_PART_COUNT))
        draft.omit_tasks(is_partial, "whose composition would not sum to 1 without other omitted tasks")
