"""Parsing of a table's query string into column filters and aggregate options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_origin

import polars as pl

from hubscore.engine.selection.predicates import build_predicates
from hubscore.schemas.base import StrictModel
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import Conditions, ValueRange


@dataclass(frozen=True)
class TableQuery:
    """Query parameters in canonical order, so that equivalent requests compare and hash equal."""

    items: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_items(cls, items: Iterable[tuple[str, str]]) -> TableQuery:
        return cls(tuple(sorted(items, key=lambda item: item[0])))

    def drop_parameters(self, *names: str) -> TableQuery:
        return TableQuery(tuple(item for item in self.items if item[0] not in names))

    def get_values(self, name: str) -> list[str]:
        return self._group_values().get(name, [])

    def split_parameters(self, is_selected: Callable[[str], bool]) -> tuple[TableQuery, TableQuery]:
        """Return the parameters whose column or option name satisfies `is_selected`, and the remaining ones."""
        selected = tuple(item for item in self.items if is_selected(_get_column_name(item[0])))
        return TableQuery(selected), self.drop_parameters(*dict(selected))

    def _group_values(self) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {}
        for name, value in self.items:
            grouped.setdefault(name, []).append(value)
        return grouped

    def parse_options[T: StrictModel](self, model: type[T]) -> T:
        list_fields = {name for name, field in model.model_fields.items() if get_origin(field.annotation) is list}
        grouped = self._group_values()
        return model.from_dict({k: v if k in list_fields else _get_single_value(k, v) for k, v in grouped.items()})

    def build_predicates(self, schema: pl.Schema) -> list[pl.Expr]:
        """Build one predicate per parameter. An empty value or `NA` matches null, and `.not` negates."""
        expressions = []
        for name, values in self._group_values().items():
            column = _get_column_name(name)
            operator = name.removeprefix(column)
            condition: Conditions = {column: [None if value in ("", "NA") else value for value in values]}
            if operator in (".min", ".max"):
                condition = {column: ValueRange.from_dict({operator[1:]: _get_single_value(name, values)})}
            (predicate,) = build_predicates(condition, schema, "parameter")
            expressions.append(~predicate if operator == ".not" else predicate)
        return expressions


def _get_column_name(name: str) -> str:
    return name[:-4] if name.endswith((".min", ".max", ".not")) else name


def _get_single_value(name: str, values: list[str]) -> str:
    if len(values) > 1:
        raise InvalidInputError(f"{name} appears {len(values)} times, but takes one value")
    return values[0]
