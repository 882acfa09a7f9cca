"""Integer index of a selection's forecasts, sorted by task and then model, and extraction of their values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.categorical import build_row_keys, factorize_column, find_run_starts
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.packed import ID_SEPARATOR, flatten_values
from hubscore.engine.selection.output_id_sets import OutputIds, OutputIdSet
from hubscore.engine.selection.selection import ForecastSelection


@dataclass(frozen=True)
class ForecastIndex:
    tasks: pl.DataFrame
    models: pl.Series
    id_sets: pl.Series
    task: Ints  # (forecast,), as are the next five
    model: Ints
    id_set: Ints
    start: Ints  # offset into `value_buffer`
    count: Ints
    ignored: Bools
    value_buffer: Floats

    @classmethod
    def from_selection(cls, selection: ForecastSelection) -> ForecastIndex:
        forecasts, config = selection.forecasts, selection.config
        if len(selection.ignored):
            forecasts = pl.concat([forecasts, selection.ignored])
        names = get_task_columns(forecasts.columns)
        sort_order = sorted(names, key=lambda name: name != config.round_column)
        columns = {name: factorize_column(forecasts[name]) for name in sort_order}
        if config.round_column and forecasts.schema[config.round_column] == pl.String:
            codes, rounds = columns[config.round_column]
            columns[config.round_column] = config.sort_rounds(rounds).arg_sort().to_numpy()[codes], rounds
        key = build_row_keys(((codes, len(distinct)) for codes, distinct in columns.values()), len(forecasts))
        model, models = factorize_column(forecasts["model_id"])
        id_set, id_sets = factorize_column(forecasts["output_type_id"])
        order = np.argsort(build_row_keys([(key, int(key.max()) + 1), (model, len(models))], len(key)))
        starts = find_run_starts(key[order])
        flat, offsets = flatten_values(forecasts)
        return cls(
            tasks=forecasts.select(names)[order[starts]],
            models=models,
            id_sets=id_sets,
            task=np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order))),
            model=model[order],
            id_set=id_set[order],
            start=offsets[order],
            count=np.diff(offsets)[order],
            ignored=order >= len(selection.forecasts),
            value_buffer=flat,
        )

    @cached_property
    def ids(self) -> list[OutputIds]:
        """The output ids of each entry of `id_sets`."""
        return [tuple(joined.split(ID_SEPARATOR)) for joined in self.id_sets]

    def gather_draws(self, rows: Ints) -> Floats:
        """Return `(forecast, draw)`, right-padded with NaN."""
        start, count = self.start[rows], self.count[rows]
        if count.min() == count.max():
            return self._copy_rows(start, count[0])
        values = np.full((len(rows), count.max()), np.nan)
        for size in np.unique(count).tolist():
            values[count == size, :size] = self._copy_rows(start[count == size], size)
        return values

    def gather_values(self, rows: Ints, output_ids: OutputIdSet) -> Floats:
        """Return `(forecast, id)`. The row of a forecast that lacks a required id is NaN."""
        start, id_set = self.start[rows], self.id_set[rows]
        if (id_set == id_set[0]).all() and self.ids[id_set[0]] == output_ids.ids:
            return self._copy_rows(start, len(output_ids.ids))
        values, order = np.full((len(rows), len(output_ids.ids)), np.nan), np.argsort(id_set, kind="stable")
        for group in np.split(order, find_run_starts(id_set[order])[1:]):
            group_ids = self.ids[id_set[group[0]]]
            if group_ids == output_ids.ids:
                values[group] = self._copy_rows(start[group], len(group_ids))
            elif output_ids.required.issubset(group_ids):
                column_by_id = {id_: i for i, id_ in enumerate(group_ids)}
                columns = np.array([column_by_id.get(id_, -1) for id_ in output_ids.ids])
                values[group] = np.where(columns < 0, 0.0, self._copy_rows(start[group], len(group_ids))[:, columns])
        return values

    def _copy_rows(self, start: Ints, width: int) -> Floats:
        """Copy `width` values from each `start`, without allocating an index per value."""
        return sliding_window_view(self.value_buffer, width)[start]
