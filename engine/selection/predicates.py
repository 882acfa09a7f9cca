"""Column filters as polars predicates, shared by job options and table queries."""

from collections.abc import Callable, Mapping, Sequence

import polars as pl

from hubscore.engine.hub.columns import ROUND_ID, format_value, parse_typed_value
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import Conditions, ValueRange

# For text columns with a custom order: maps extra values to the sorted union of them and the column's values.
ColumnOrders = Mapping[str, Callable[[list[str]], list[str]]]


def build_predicates(
    conditions: Conditions, schema: Mapping[str, pl.DataType], option: str, orders: ColumnOrders | None = None
) -> list[pl.Expr]:
    """Return one non-null predicate per column condition. `option` names the source in error messages."""
    predicates = []
    for name, condition in conditions.items():
        if name not in schema:
            raise InvalidInputError(f"{option}: unknown column {name!r}; the columns are {', '.join(schema)}")
        column, dtype = pl.col(name), schema[name]
        if isinstance(condition, ValueRange) and orders and name in orders:
            low, high = (None if bound is None else format_value(bound) for bound in (condition.min, condition.max))
            ordered = orders[name]([bound for bound in (low, high) if bound is not None])
            condition = [*ordered[ordered.index(low) if low else 0 : ordered.index(high) + 1 if high else None]]
        if isinstance(condition, ValueRange):
            expr = column.is_not_null()
            sort_key = _build_natural_sort_key if name == ROUND_ID and dtype == pl.String else lambda value: value
            bounds = [bound for bound in (condition.min, condition.max) if bound is not None]
            if dtype == pl.String and bounds and all(map(_is_number, bounds)):
                column, dtype, sort_key = column.cast(pl.Float64, strict=False), pl.Float64(), lambda value: value
                expr = column.is_not_nan().fill_null(False)
            if condition.min is not None:
                expr &= sort_key(column) >= sort_key(pl.lit(parse_typed_value(condition.min, dtype, name)))
            if condition.max is not None:
                expr &= sort_key(column) <= sort_key(pl.lit(parse_typed_value(condition.max, dtype, name)))
        else:
            values = [None if value is None else parse_typed_value(value, dtype, name) for value in condition]
            allowed = pl.Series(values, dtype=dtype, strict=False)
            expr = column.eq_missing(allowed) if len(values) == 1 else column.is_in(allowed.implode(), nulls_equal=True)
            # A number cannot have the leading zeros of a code: 2 means "02" as well as "2".
            if dtype == pl.String and (numbers := [format_value(value) for value in condition if _is_number(value)]):
                expr |= column.str.replace("^0+([0-9])", "${1}").is_in(numbers).fill_null(False)
        predicates.append(expr)
    return predicates


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _build_natural_sort_key(text: pl.Expr) -> pl.Expr:
    """Zero-pad numbers to a fixed width, so that `round_9` sorts before `round_10`."""
    return text.str.replace_all("([0-9]+)", "0" * 12 + "${1}").str.replace_all("0*([0-9]{12})", "${1}")


def build_combination_predicates(
    combinations: Sequence[Conditions],
    schema: Mapping[str, pl.DataType],
    option: str,
    orders: ColumnOrders | None = None,
) -> list[pl.Expr]:
    """Return one predicate per combination: the conjunction of its conditions."""
    return [pl.all_horizontal(build_predicates(conditions, schema, option, orders)) for conditions in combinations]


def filter_rows(frame: pl.DataFrame, predicates: Sequence[pl.Expr]) -> pl.DataFrame:
    """Return the rows that satisfy all `predicates`. An empty list keeps all rows, where polars would keep none."""
    return frame.filter(predicates) if predicates else frame
