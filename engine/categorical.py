"""Categorical encoding of columns, so that each distinct string is processed once and rows sort as integers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Ints


@dataclass(frozen=True)
class CategoricalColumn:
    """A text column stored as integer codes into its distinct labels."""

    codes: Ints  # (row,)
    labels: list[str | None]

    @classmethod
    def from_codes(
        cls, codes: Ints, labels: Sequence[str | None], key: Callable[[str | None], Any] | None = None
    ) -> CategoricalColumn:
        """Deduplicate and sort `labels`, so that codes compare as their labels do."""
        distinct = sorted(set(labels), key=key or (lambda label: (label is None, label)))
        code_by_label = {label: code for code, label in enumerate(distinct)}
        recode = np.array([code_by_label[label] for label in labels], np.min_scalar_type(-len(distinct) - 1))
        return cls(recode.take(codes), distinct)

    @classmethod
    def from_constant(cls, label: str | None, row_count: int) -> CategoricalColumn:
        return cls(np.zeros(row_count, np.int8), [label])

    @property
    def codes_and_cardinality(self) -> tuple[Ints, int]:
        return self.codes, len(self.labels)

    def __getitem__(self, row: int) -> str | None:
        return self.labels[int(self.codes[row])]

    def build_mask(self, predicate: Callable[[str | None], bool]) -> Bools:
        label_mask: Bools = np.array([predicate(label) for label in self.labels], bool)
        return label_mask[self.codes]

    def take_rows(self, rows: Ints | Bools | slice) -> CategoricalColumn:
        """Return the selected rows, dropping unused labels."""
        codes = self.codes[rows]
        used = np.bincount(codes, minlength=len(self.labels)) > 0
        if used.all():
            return CategoricalColumn(codes, self.labels)
        labels = [label for label, keep in zip(self.labels, used, strict=True) if keep]
        return CategoricalColumn((np.cumsum(used) - 1).astype(codes.dtype)[codes], labels)

    def to_series(self, name: str) -> pl.Series:
        return pl.Series(name, self.labels, pl.String).gather(self.codes.astype(np.uint32))


def factorize_column(column: pl.Series) -> tuple[Ints, pl.Series]:
    """Return each row's index into the column's sorted distinct values (null last), and those values."""
    distinct = column.unique()
    if len(distinct) <= 1:
        return np.zeros(len(column), np.int64), distinct
    distinct = distinct.sort(nulls_last=True)
    if column.dtype == pl.String:
        codes = column.cast(pl.Enum(distinct.drop_nulls())).to_physical().cast(pl.Int64)
    elif (column.dtype.is_integer() or column.dtype == pl.Date) and not column.has_nulls():
        return np.searchsorted(distinct.to_physical().to_numpy(), column.to_physical().to_numpy()), distinct
    else:
        codes = column.replace_strict(distinct, pl.int_range(len(distinct), eager=True))
    return (codes.fill_null(len(distinct) - 1) if codes.has_nulls() else codes).to_numpy(), distinct


def build_row_keys(columns: Iterable[tuple[Ints, int]], row_count: int) -> Ints:
    """Return one integer sort key per row for `columns`, which are `(codes, cardinality)` pairs."""
    key, key_range = np.zeros(row_count, np.int64), 1
    for codes, cardinality in columns:
        if key_range * cardinality >= 2**62:
            distinct, key = np.unique(key, return_inverse=True)
            key_range = len(distinct)
        if cardinality > 1:
            key *= cardinality
            key += codes
            key_range *= cardinality
    return key


def build_frame_keys(frame: pl.DataFrame, column_names: Iterable[str]) -> Ints:
    """Return `build_row_keys` of the named columns of `frame`."""
    columns = (factorize_column(frame[name]) for name in column_names)
    return build_row_keys(((codes, len(distinct)) for codes, distinct in columns), len(frame))


def find_run_starts(keys: Ints) -> Ints:
    """Return the index at which each run of equal keys starts."""
    return np.flatnonzero(np.concatenate([[len(keys) > 0], keys[1:] != keys[:-1]]))
