"""The fields of `tasks.json` (schemas v2 to v6) and `target-data.json` that hubscore reads.

Other fields are stored but ignored.
"""

from itertools import islice, product
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, field_validator, model_validator


def _require_scalar(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError("it must be a string, a number or a boolean")
    return value


def _wrap_scalar(value: object) -> object:
    return value if isinstance(value, list) else [value]


ListedValue = Annotated[StrictBool | str | int | float, BeforeValidator(_require_scalar)]
type Vector[T] = Annotated[list[T], BeforeValidator(_wrap_scalar)]  # R reads a scalar as a vector of length 1


class _ConfigModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        """R does not distinguish a null field from an absent one."""
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


def _drop_missing(values: list[ListedValue | None] | None) -> list[ListedValue]:
    return [value for value in values or () if value is not None and value != "NA"]


class ValueLists(_ConfigModel):
    required: Vector[ListedValue | None] | None = None
    optional: Vector[ListedValue | None] | None = None

    @property
    def required_values(self) -> list[ListedValue]:
        return _drop_missing(self.required)

    @property
    def all_values(self) -> list[ListedValue]:
        return self.required_values + _drop_missing(self.optional)


class ValueRules(_ConfigModel):
    type: str | None = None
    minimum: float | None = None
    maximum: float | None = None


class SampleRules(_ConfigModel):
    type: str | None = None
    is_required: bool | None = None  # schema v3
    max_length: int | None = None
    min_samples_per_task: int | None = None
    max_samples_per_task: int | None = None
    compound_taskid_set: Vector[str] | None = None


class OutputRules(_ConfigModel):
    output_type_id: ValueLists = ValueLists()
    output_type_id_params: SampleRules = SampleRules()
    value: ValueRules = ValueRules()
    is_required: bool | None = None  # from schema v4; before, an output type is required if any of its ids is


class TargetMetadata(_ConfigModel):
    target_id: str | None = None
    target_name: str | None = None
    target_units: str | None = None
    target_keys: dict[str, ListedValue] | None = None
    target_type: str | None = None
    time_unit: str | None = None


class ModelTask(_ConfigModel):
    task_ids: dict[str, ValueLists]
    output_type: dict[str, OutputRules]
    target_metadata: Vector[TargetMetadata] = []

    @field_validator("target_metadata", mode="before")
    @classmethod
    def _expand_target_keys(cls, entries: Any) -> list[Any]:
        """Repeat an entry for each combination of the values that its `target_keys` give as lists."""
        expanded = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if isinstance(entry, dict) and isinstance(keys := entry.get("target_keys"), dict):
                combinations = islice(product(*(v if isinstance(v, list) else [v] for v in keys.values())), 1000)
                expanded += [entry | {"target_keys": dict(zip(keys, row, strict=True))} for row in combinations]
            else:
                expanded.append(entry)
        return expanded


class SubmissionWindow(_ConfigModel):
    relative_to: str | None = None  # if set, `start` and `end` are days after the date in this task column
    start: str | int | None = None
    end: str | int | None = None


class RoundDefinition(_ConfigModel):
    round_id_from_variable: bool
    round_id: str
    model_tasks: list[ModelTask] = Field(min_length=1)
    submissions_due: SubmissionWindow = SubmissionWindow()
    file_format: Vector[str] | None = None
    derived_task_ids: Vector[str] | None = None


class TasksFile(_ConfigModel):
    rounds: list[RoundDefinition] = Field(min_length=1)
    schema_version: str | None = None
    output_type_id_datatype: str | None = None
    derived_task_ids: Vector[str] | None = None


class SeriesRules(_ConfigModel):
    observable_unit: Vector[str] | None = None


class TargetDataFile(_ConfigModel):
    date_col: str | None = None
    observable_unit: Vector[str] | None = None
    time_series: SeriesRules = Field(SeriesRules(), alias="time-series")
