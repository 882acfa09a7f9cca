"""Detection of the values in `filter`, `exclude` or a hub's settings that match no forecast, such as misspellings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import polars as pl

from hubscore.engine.hub.columns import format_value
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.packed import get_key_schema
from hubscore.engine.selection.predicates import build_predicates
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import Conditions, FilterValue

_MAX_BATCH_ROUNDS = 8
_MAX_REPORTED_VALUES = 10
_MAX_COMPARED_LABELS = 2000  # for a suggestion


@dataclass
class _ListedValues:
    """The values that one option lists for one column."""

    column: str
    unmatched: list[FilterValue | None]
    seen: pl.Series  # the column's distinct values so far

    def remove_matches(self, column: pl.Series) -> None:
        self.seen = pl.concat([self.seen, column.unique()]).unique()
        frame = self.seen.to_frame()
        predicates = (build_predicates({self.column: [value]}, frame.schema, "")[0] for value in self.unmatched)
        found = frame.select(predicate.any().alias(str(i)) for i, predicate in enumerate(predicates))
        self.unmatched = [value for value, is_found in zip(self.unmatched, found.row(0), strict=True) if not is_found]


def describe_unmatched_values(
    hub: Hub, combinations: Sequence[Conditions], option: str, scope: Inventory | None = None
) -> list[str]:
    """Return a message for each column of which `option` lists a value that no forecast has.

    The hub's inventory decides models, rounds and targets. For other columns, the forecasts of `scope`, by default the
    whole hub, are read from the last round backwards until every value is found.
    """
    config, schema = hub.config, get_key_schema(hub.config.columns)
    listed: dict[str, _ListedValues] = {}
    for conditions in combinations:
        for name, condition in conditions.items():
            if isinstance(condition, list) and condition:
                item = listed.setdefault(name, _ListedValues(name, [], pl.Series(name, dtype=schema[name])))
                item.unmatched = list(dict.fromkeys([*item.unmatched, *condition]))
    for name in listed.keys() & config.entry_columns:
        listed[name].remove_matches(hub.inventory.entries[name])
    pending = [item for name, item in listed.items() if name not in config.entry_columns]
    for batch in _iter_batches(scope or hub.inventory) if pending else ():
        if not (pending := [item for item in pending if item.unmatched]):
            break
        forecasts = hub.read_forecasts(batch, [])
        for item in pending:
            item.remove_matches(forecasts[item.column])
    return [_describe_values(hub, item, option) for item in listed.values() if item.unmatched]


def _iter_batches(inventory: Inventory) -> Iterator[Inventory]:
    rounds, size = inventory.rounds, 1
    if not len(rounds):
        yield inventory
    while len(rounds):
        yield inventory.filter_entries(pl.col(rounds.name).is_in(rounds.tail(size).implode()))
        rounds, size = rounds.head(-size), min(2 * size, _MAX_BATCH_ROUNDS)


def _describe_values(hub: Hub, item: _ListedValues, option: str) -> str:
    texts = ["null" if value is None else format_value(value) for value in item.unmatched]
    known = item.seen.drop_nulls().sort().cast(pl.String).head(_MAX_COMPARED_LABELS).to_list()
    display_names = hub.config.labels.get(item.column, {})
    spellings = {display_names[value].casefold(): value for value in known if value in display_names}
    spellings |= {key: value for value in known for key in (value.lstrip("0"), value.casefold())}
    message = f"{option}: no forecast has the {item.column} {join_names(list(map(repr, texts)), _MAX_REPORTED_VALUES)}"
    if item.seen.dtype == pl.String and (close := get_close_matches(texts[0].casefold(), spellings, 1, 0.8)):
        return f"{message}. Did you mean {spellings[close[0]]!r}?"
    return message
