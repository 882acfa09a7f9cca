"""The packed format of model output: one row per forecast.

Columns are `model_id`, the task columns, `output_type`, `output_type_id` (the forecast's ids in order, joined
into one string) and `value` (a list). It has about a twentieth of the rows of the hubverse long format, so
filters, joins and sorts are cheap, and its values already have the memory layout that the kernels need.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.categorical import CategoricalColumn
from hubscore.engine.hub.columns import ColumnType, get_dtype, get_task_columns

ID_SEPARATOR = "\x1f"  # a control character, which ids cannot contain


def get_forecast_key(forecasts: pl.DataFrame) -> list[str]:
    return ["model_id", *get_task_columns(forecasts.columns), "output_type"]


def get_packed_columns(columns: Mapping[str, ColumnType]) -> list[str]:
    return [*get_key_schema(columns), "output_type_id", "value"]


def create_empty_forecasts(columns: Mapping[str, ColumnType]) -> pl.DataFrame:
    return pl.DataFrame(schema={**get_key_schema(columns), "output_type_id": pl.String, "value": pl.List(pl.Float64)})


def get_key_schema(columns: Mapping[str, ColumnType]) -> dict[str, pl.DataType]:
    """Return the names and dtypes of the columns that identify a forecast."""
    names = ["model_id", *get_task_columns(columns), "output_type"]
    return {name: get_dtype(columns.get(name, "text")) for name in names}


def pack_forecasts(
    keys: dict[str, CategoricalColumn], ids: CategoricalColumn, values: Floats, starts: Ints
) -> pl.DataFrame:
    """Pack rows into forecasts. `keys` are `(forecast,)`; `ids` and `values` are `(row,)`, split at `starts`."""
    offsets = np.append(starts, len(values))
    # Few id sets are distinct: hash each as a sum of random 64-bit tags, and join strings once per distinct set.
    tags = np.random.default_rng(0).integers(2**64, size=len(ids.labels), dtype=np.uint64)
    _, first, set_indices = np.unique(np.add.reduceat(tags[ids.codes], starts), True, True)
    id_sets = pa.LargeListArray.from_arrays(offsets, ids.codes).take(first)
    names = pa.array(ids.labels, pa.large_string()).take(id_sets.flatten())
    separator = pa.scalar(ID_SEPARATOR, pa.large_string())
    joined = pc.binary_join(pa.LargeListArray.from_arrays(id_sets.offsets, names), separator)
    return pl.DataFrame([column.to_series(name) for name, column in keys.items()]).with_columns(
        output_type_id=pl.Series(joined).gather(set_indices),
        value=pl.Series(pa.LargeListArray.from_arrays(offsets, values)),
    )


def unpack_forecasts(forecasts: pl.DataFrame) -> pl.DataFrame:
    """Convert packed forecasts to the hubverse long format."""
    rows = forecasts.select(*get_forecast_key(forecasts), pl.col("output_type_id").str.split(ID_SEPARATOR), "value")
    return rows.explode("output_type_id", "value").with_columns(pl.col("output_type_id").replace("", None))


def flatten_values(forecasts: pl.DataFrame) -> tuple[Floats, Ints]:
    """Return all values concatenated, and the `(forecast + 1,)` offsets of the forecasts."""
    lists = forecasts["value"].rechunk().to_arrow()
    return lists.values.to_numpy(zero_copy_only=False), lists.offsets.to_numpy()


def _align_columns(old: pl.DataFrame, new: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, list[str]]:
    combined = pl.concat([old, new], how="diagonal")
    return combined[: len(old)], combined[len(old) :], get_forecast_key(combined)


def merge_forecasts(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Return `new` plus the forecasts of `old` that it does not replace."""
    old, new, key = _align_columns(old, new)
    return pl.concat([old.join(new, on=key, how="anti", nulls_equal=True), new])


def count_forecast_changes(old: pl.DataFrame, new: pl.DataFrame) -> tuple[int, int, int]:
    """Return the number of forecasts added, changed and removed."""
    old, new, key = _align_columns(old, new)
    matched = old.join(new, on=key, nulls_equal=True)
    ids_differ = matched["output_type_id"] != matched["output_type_id_right"]
    changed = int((ids_differ | (matched["value"] != matched["value_right"])).sum())
    return len(new) - len(matched), changed, len(old) - len(matched)
