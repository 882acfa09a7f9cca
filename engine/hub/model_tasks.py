"""The rules of each round and model task of tasks.json, shared by ingestion, validation and the submission writer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import polars as pl

from hubscore.engine.hub.output_spec import OutputSpec, format_listed_value
from hubscore.schemas.tasks import ModelTask, RoundDefinition, TargetMetadata

OUTPUT_COLUMNS = ("output_type", "output_type_id", "value")


@dataclass(frozen=True, eq=False)
class ModelTaskRules:
    """One model task. Values are text, as a submission file spells them; None is a missing value."""

    index: int  # within its round
    allowed: Mapping[str, tuple[str | None, ...]]  # for every task column of the round
    required: Mapping[str, tuple[str | None, ...]]  # empty for a column whose values are all optional
    outputs: Mapping[str, OutputSpec]  # by output type

    @classmethod
    def from_definition(cls, index: int, task: ModelTask, columns: Iterable[str]) -> Self:
        allowed: dict[str, tuple[str | None, ...]] = dict.fromkeys(columns, (None,))
        required = dict(allowed)
        for name, lists in task.task_ids.items():
            if lists.required or lists.optional:
                required[name] = _format_values(lists.required or ())
                allowed[name] = _format_values([*(lists.required or ()), *(lists.optional or ())])
        metadata = task.target_metadata[0] if task.target_metadata else TargetMetadata()
        outputs = {name: OutputSpec.from_rules(name, [(rules, metadata)]) for name, rules in task.output_type.items()}
        return cls(index, allowed, required, outputs)

    def build_predicate(self, columns: Iterable[str]) -> pl.Expr:
        """Build a predicate for whether this model task lists a row's text values in `columns`."""
        return pl.all_horizontal(True, *(is_listed(name, self.allowed[name]) for name in columns))


@dataclass(frozen=True, eq=False)
class RoundRules:
    """One entry of `rounds`, which may cover many round ids."""

    definition: RoundDefinition
    model_tasks: tuple[ModelTaskRules, ...]
    task_columns: tuple[str, ...]
    derived_columns: tuple[str, ...]  # `derived_task_ids`: their values follow from the other columns
    schema_major_version: int

    @classmethod
    def from_definition(cls, definition: RoundDefinition, hub_derived: Collection[str], major_version: int) -> Self:
        columns = tuple(dict.fromkeys(name for task in definition.model_tasks for name in task.task_ids))
        tasks = tuple(ModelTaskRules.from_definition(i, task, columns) for i, task in enumerate(definition.model_tasks))
        derived = hub_derived if definition.derived_task_ids is None else definition.derived_task_ids
        return cls(definition, tasks, columns, tuple(name for name in columns if name in derived), major_version)

    @property
    def round_column(self) -> str | None:
        """The task column that contains the round id; None for a named round."""
        return self.definition.round_id if self.definition.round_id_from_variable else None

    @property
    def key_columns(self) -> list[str]:
        """The task columns that identify a task within one submission file."""
        return [name for name in self.task_columns if name not in (self.round_column, *self.derived_columns)]

    @property
    def output_types(self) -> list[str]:
        return list(dict.fromkeys(name for task in self.model_tasks for name in task.outputs))

    def get_allowed_values(self, column: str) -> list[str | None]:
        """Return the values of `column` that any model task lists."""
        return list(dict.fromkeys(value for task in self.model_tasks for value in task.allowed[column]))


def is_listed(column: str, values: Collection[str | None]) -> pl.Expr:
    """Build a predicate for whether text `column` has one of `values`, where None matches null."""
    return pl.col(column).is_in(pl.Series(list(values), dtype=pl.String).implode(), nulls_equal=True)


def format_task_column(column: pl.Series) -> pl.Series:
    """Return a typed task column as the text of a submission file: a decimal 1.0 is `1`."""
    if not column.dtype.is_float():
        return column.cast(pl.String)
    texts = {value: format_listed_value(value) for value in column.unique().drop_nulls()}
    return column.replace_strict(texts, default=None, return_dtype=pl.String)


def _format_values(values: Iterable[object]) -> tuple[str | None, ...]:
    return tuple(dict.fromkeys(None if value in (None, "NA") else format_listed_value(value) for value in values))
