"""Number and size of a job's tasks, from which its cost is estimated."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Inventory


@dataclass(frozen=True)
class TaskCounts:
    """Counts per group of tasks, where a group lies within one round and target. Every array has shape `(group,)`.

    An inventory does not record how the models' task sets overlap, so `from_inventory` gives only a range for the
    number of models per task. `from_forecasts` is exact.
    """

    inventory: Inventory
    rounds: list[str]  # ascending; a single empty string if the hub has no round column
    round_index: Ints  # index into `rounds`
    forecast_count: Floats
    value_count: Floats
    max_width: Ints  # number of values in the longest forecast
    min_models: Ints  # per task
    max_models: Ints
    min_tasks: Floats  # reached when all models forecast the same tasks
    max_distinct_tasks: Floats

    @classmethod
    def from_inventory(cls, inventory: Inventory) -> TaskCounts:
        """Compute bounds that are valid for any overlap between the models' tasks."""
        entries, group_columns = inventory.entries, _get_group_columns(inventory.config)
        # Entries known to cover the same tasks share a task set ID; every other entry gets a unique one.
        unique_id = -1 - pl.row_index().cast(pl.Int64)
        task_set = pl.col("_task_set") if "_task_set" in entries.columns else unique_id
        groups = entries.group_by(group_columns).agg(
            pl.sum("_values", "_forecasts"),
            pl.max("_widest"),
            _min_models=task_set.unique_counts().min(),
            _max_models=pl.len(),
            _tasks=pl.max("_forecasts"),
            _max_tasks=pl.col("_forecasts").filter(task_set.is_first_distinct()).sum(),
        )
        return cls._from_groups(inventory, groups)

    @classmethod
    def from_forecasts(cls, batches: Iterable[pl.DataFrame], hub_inventory: Inventory) -> TaskCounts:
        """Compute exact counts from packed forecasts in batches of whole rounds, with one batch in memory at a time."""
        group_columns, entries, groups = _get_group_columns(hub_inventory.config), [], []
        for forecasts in batches:
            entries.append(Inventory.from_forecasts(forecasts, hub_inventory.config).entries)
            width = pl.col("value").list.len().cast(pl.Int64)
            tasks = forecasts.group_by("output_type", *get_task_columns(forecasts.columns)).agg(
                _max_models=pl.len(), _values=width.sum(), _widest=width.max()
            )
            counts = {"_forecasts": pl.len().cast(pl.Int64) * pl.first("_max_models"), "_tasks": pl.len()}
            by_model_count = tasks.group_by(*group_columns, "_max_models")
            groups.append(by_model_count.agg(pl.sum("_values"), pl.max("_widest"), **counts))
        inventory = Inventory(pl.concat(entries), hub_inventory.config, hub_inventory.hub_models)
        exact_groups = pl.concat(groups).with_columns(_min_models="_max_models", _max_tasks="_tasks")
        return cls._from_groups(inventory, exact_groups)

    @classmethod
    def _from_groups(cls, inventory: Inventory, groups: pl.DataFrame) -> TaskCounts:
        round_column = inventory.config.round_column
        labels = groups[round_column].cast(pl.String).to_list() if round_column else [""] * len(groups)
        rounds = inventory.rounds.cast(pl.String).to_list() if round_column else [""]
        index_by_round = {label: i for i, label in enumerate(rounds)}
        count_columns = ("_forecasts", "_values", "_tasks", "_max_tasks")
        forecasts, values, tasks, max_tasks = (groups[n].to_numpy().astype(float) for n in count_columns)
        size_columns = ("_widest", "_min_models", "_max_models")
        width, min_models, max_models = (groups[n].to_numpy().astype(np.int64) for n in size_columns)
        round_index = np.array([index_by_round[label] for label in labels], np.int64)
        return cls(inventory, rounds, round_index, forecasts, values, width, min_models, max_models, tasks, max_tasks)

    def get_max_tasks(self, min_models: int = 1) -> Floats:
        """Return an upper bound on the number of tasks with at least `min_models` models."""
        upper_bound = self.forecast_count // np.maximum(self.min_models, min_models)
        return np.where(self.max_models < min_models, 0, np.minimum(self.max_distinct_tasks, upper_bound))

    @cached_property
    def cell_count(self) -> Floats:
        """Upper bound on the size of the aligned arrays, in which forecasts are padded to `max_width`."""
        return self.forecast_count * self.max_width

    def sum_by_round(self, group_values: Floats) -> Floats:
        """Sum an array of shape `(group,)` to shape `(round,)`."""
        return np.bincount(self.round_index, group_values, len(self.rounds)).astype(np.float64)


def _get_group_columns(config: HubConfig) -> list[str]:
    return [name for name in config.entry_columns if name != "model_id"]
