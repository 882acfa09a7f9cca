"""The predevals-config.yml schema (hubPredEvalsData v1.0.1 and v1.1.0), and the status of a hub's bundle."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    StringConstraints,
    field_serializer,
    model_validator,
)

from hubscore.schemas.aggregates import NameList
from hubscore.schemas.base import StrictModel, Text
from hubscore.schemas.jobs import JobStatus
from hubscore.schemas.options import TransformName

EXAMPLE_CONFIG = """schema_version: https://raw.githubusercontent.com/hubverse-org/hubPredEvalsData/main/inst/schema/v1.1.0/config_schema.json
rounds_idx: 0
targets:
- target_id: wk inc hosp
  metrics: [wis, ae_median, interval_coverage_50, interval_coverage_95]
  disaggregate_by: [location, horizon]
eval_sets:
- eval_set_name: Full season
- eval_set_name: Last 4 weeks
  round_filters: {n_last: 4}
"""
_SCHEMA_VERSIONS = ("v1.0.1", "v1.1.0")
_TRANSFORM_ARGUMENTS = {"log_shift": ("offset", "base"), "log": ("base",)}

NonEmptyText = Annotated[Text, Field(min_length=1)]


def _validate_schema_version(url: str) -> str:
    match = re.search(r"v[0-9]+\.[0-9]+\.[0-9]+", url)
    if not match or match[0] not in _SCHEMA_VERSIONS:
        raise ValueError(f"must be the URL of hubPredEvalsData's config schema {' or '.join(_SCHEMA_VERSIONS)}")
    return url


class TransformConfig(StrictModel):
    """A transform in the predevals config format."""

    fun: TransformName
    args: dict[Text, float] = Field({})
    append: bool = True
    # The label becomes part of column names, which the page splits at `__` and writes into its HTML.
    label: Annotated[str, StringConstraints(pattern=r"^[\w(][\w ()+.,-]{0,59}$")] | None = None

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        allowed = _TRANSFORM_ARGUMENTS.get(self.fun, ())
        if unknown := [name for name in self.args if name not in allowed]:
            raise ValueError(f"args: {self.fun} takes {' and '.join(allowed) or 'none'}, not {unknown[0]}")
        if self.args.get("base", 2) <= 1:
            raise ValueError("args: base must be above 1")
        if "__" in self.suffix or self.suffix.startswith("_"):
            raise ValueError("label: cannot start with _ or contain two underscores (__), the page's label separator")
        return self

    @property
    def suffix(self) -> str:
        return self.label or self.fun


def _parse_false_as_null(value: Any) -> Any:
    return None if str(value).lower() in ("false", "no", "off") else value


class TargetConfig(StrictModel):
    target_id: NonEmptyText
    metrics: NameList = Field(min_length=1, max_length=50)
    relative_metrics: NameList = Field([], max_length=50)
    baseline: NonEmptyText | None = None
    disaggregate_by: NameList = Field([], max_length=20)
    # Null (`false` in the config) disables the transform; if omitted, `transform_defaults` applies.
    transform: Annotated[TransformConfig | None, BeforeValidator(_parse_false_as_null)] = None

    @field_serializer("transform", mode="wrap")
    def _serialize_null_as_false(
        self, transform: TransformConfig | None, handler: SerializerFunctionWrapHandler
    ) -> Any:
        return handler(transform) if transform else False


class RoundFilters(StrictModel):
    min: NonEmptyText | None = None
    n_last: int | None = Field(None, ge=1, le=1_000_000)


class EvalSetConfig(StrictModel):
    eval_set_name: NonEmptyText
    task_filters: dict[Text, Annotated[NameList, Field(min_length=1)]] = Field({})
    round_filters: RoundFilters = RoundFilters()


class PredevalsConfig(StrictModel):
    """A predevals-config.yml. Task column values are text, regardless of their type in the hub."""

    schema_version: Annotated[Text, AfterValidator(_validate_schema_version)]
    rounds_idx: int = Field(ge=0)
    targets: list[TargetConfig] = Field(min_length=1, max_length=100)
    eval_sets: list[EvalSetConfig] = Field(min_length=1, max_length=100)
    transform_defaults: TransformConfig | None = None
    task_id_text: dict[Text, dict[Text, Text]] = Field({})


class PredevalsInfo(BaseModel):
    config: dict[str, Any] = Field(description="The config of the last PUT.")
    status: JobStatus = Field(description="The status of the latest run.")
    error: str | None = Field(description="Why the latest run failed.")
    revision: int | None = Field(description="The hub revision of the served files.")
    stale: bool
    warnings: list[str]
    files: list[str] = Field(description="File paths relative to `links.root`.")
    links: dict[str, str]
