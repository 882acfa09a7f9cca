"""Escaping of labels that a spreadsheet would run as formulas. They occur only where tasks.json lists them."""

import polars as pl

from hubscore.engine.hub.output_spec import NUMBER_PATTERN

FORMULA_PREFIXES, ESCAPE_PREFIX = ("=", "+", "-", "@"), "'"


def is_formula(text: str) -> bool:
    return text.startswith(FORMULA_PREFIXES) and not NUMBER_PATTERN.fullmatch(text)


def escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with `ESCAPE_PREFIX` before each text that a spreadsheet would evaluate."""
    escaped = []
    for column in table.select(pl.selectors.string(include_categorical=True) | pl.selectors.enum()):
        labels = column.unique().cast(pl.String)
        candidates = labels.filter(labels.str.head(1).is_in(FORMULA_PREFIXES))
        if replacements := {label: ESCAPE_PREFIX + label for label in candidates if is_formula(label)}:
            escaped.append(column.cast(pl.String).replace(replacements))
    return table.with_columns(escaped) if escaped else table
