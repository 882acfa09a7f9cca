"""A hub snapshot and its inventory: a job's only input, whether from Postgres, a checkout or frames."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import polars as pl

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import Observations
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import AggFun, EnsembleFun, EnsembleMethod, OutputType


@dataclass(frozen=True)
class Inventory:
    """Forecast counts without values: enough to validate, estimate and partition a job.

    `entries` has one row per `model_id`, round, target (if the hub has those columns) and `output_type`, with the
    counts `_forecasts`, `_values` and `_widest` (maximum values per forecast). The database store adds `_arrived`
    (the revision of the first upload), `_task_set` (a hash of the forecast tasks) and columns that locate the data.
    """

    entries: pl.DataFrame
    config: HubConfig
    hub_models: frozenset[str]  # all models of the hub, even if `entries` is filtered

    @classmethod
    def from_forecasts(
        cls, forecasts: pl.DataFrame, config: HubConfig, hub_models: frozenset[str] | None = None
    ) -> Inventory:
        """Build the inventory of packed forecasts."""
        size = pl.col("value").list.len().cast(pl.Int64)
        counts = {"_forecasts": pl.len().cast(pl.Int64), "_values": size.sum(), "_widest": size.max()}
        entries = forecasts.group_by(config.entry_columns, maintain_order=True).agg(**counts)
        return cls(entries, config, hub_models or frozenset(entries["model_id"].to_list()))

    def filter_entries(self, *predicates: pl.Expr) -> Inventory:
        return replace(self, entries=self.entries.filter(predicates)) if predicates else self

    def select_matching_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows (forecasts, or entries of another inventory) that match these entries."""
        return rows.join(self.entries, self.config.entry_columns, "semi", nulls_equal=True, maintain_order="left")

    @cached_property
    def models(self) -> list[str]:
        return self._get_distinct_values("model_id").to_list()

    @cached_property
    def targets(self) -> list[str]:
        """Sorted; empty if the hub has no target column."""
        return self._get_distinct_values(self.config.target_column).cast(pl.String).to_list()

    @cached_property
    def rounds(self) -> pl.Series:
        """Earliest first, typed, and named after the round column; empty if the hub has none."""
        return self.config.sort_rounds(self._get_distinct_values(self.config.round_column))

    @cached_property
    def output_types(self) -> list[OutputType]:
        return self._get_distinct_values("output_type").to_list()

    @property
    def output_type(self) -> OutputType:
        """The single output type of a job's forecasts."""
        if len(self.output_types) > 1:
            raise InvalidInputError(f"output_type is needed: the selection has {', '.join(self.output_types)}")
        return self.output_types[0]

    @cached_property
    def max_models_per_task(self) -> int:
        """An upper bound on the number of models in one task."""
        group_columns = [name for name in self.config.entry_columns if name != "model_id"]
        return int(self.entries.group_by(group_columns).len("_models").select(pl.max("_models")).item())

    def count_published_methods(self) -> Counter[EnsembleMethod]:
        """Count the pairs of round and target that the hub combined by each method, latest round first."""
        config, output_type = self.config, self.output_type
        names = config.round_column, config.target_column
        keys = self.entries.select(
            (pl.col(name) if name else pl.lit(None)).cast(pl.String).alias(str(index))
            for index, name in enumerate(names)
        )
        pairs = keys.unique().sort(pl.all(), descending=True).iter_rows()
        return Counter(
            filter(None, (config.get_published_method(output_type, target, round_) for round_, target in pairs))
        )

    def resolve_method(self, ensemble_fun: EnsembleFun | None, agg_fun: AggFun | None) -> EnsembleMethod:
        """Validate a job's method options. The default is the method of most of these rounds."""
        default = next((method for method, _ in self.count_published_methods().most_common()), None)
        return self.config.resolve_method(ensemble_fun, agg_fun, self.output_type, default)

    def _get_distinct_values(self, name: str | None) -> pl.Series:
        if name not in self.entries.columns:
            return pl.Series(name, [])
        return self.entries[name].unique().drop_nulls().sort()


# Takes a subset of the inventory and predicates on model and task; returns the matching typed, packed forecasts.
ForecastReader = Callable[[Inventory, Sequence[pl.Expr]], pl.DataFrame]


@dataclass(frozen=True)
class Hub:
    """A snapshot of a hub. Forecasts and observations load lazily, so a job can be validated without them."""

    inventory: Inventory
    read_forecasts: ForecastReader
    read_observations: Callable[[], Observations]
    notes: Sequence[str] = ()  # warnings and rejections from loading; included in every job's warnings

    @classmethod
    def from_frames(
        cls, config: HubConfig, forecasts: pl.DataFrame, observations: Observations, notes: Sequence[str] = ()
    ) -> Hub:
        def read_forecasts(requested: Inventory, predicates: Sequence[pl.Expr]) -> pl.DataFrame:
            rows = forecasts.filter(predicates) if predicates else forecasts
            return rows if len(requested.entries) == len(inventory.entries) else requested.select_matching_rows(rows)

        inventory = Inventory.from_forecasts(forecasts, config)
        return cls(inventory, read_forecasts, lambda: observations, notes)

    @property
    def config(self) -> HubConfig:
        return self.inventory.config

    @cached_property
    def observations(self) -> Observations:
        return self.read_observations()

    def compute_once[T](self, function: Callable[[Hub], T]) -> T:
        """Return `function(self)`, cached: each part of a job reads the same snapshot. Do not modify the result."""
        if function not in self._computed:
            self._computed[function] = function(self)
        return cast(T, self._computed[function])

    @cached_property
    def _computed(self) -> dict[object, object]:
        return {}
