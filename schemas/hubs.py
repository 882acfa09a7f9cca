"""Request and response bodies for hubs and their data."""

import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, field_validator, model_validator

from hubscore.schemas.base import StrictModel, Text
from hubscore.schemas.errors import HubscoreError, ValidationIssue
from hubscore.schemas.formatting import escape_unprintable
from hubscore.schemas.options import (
    LATEST_SEASON,
    AggFun,
    ConditionsList,
    EnsembleFun,
    ExcludeFilter,
    NameOrNumber,
    Scale,
)
from hubscore.schemas.validation import ValidationSettings

ObservationSource = Literal["oracle-output", "time-series"]
MAX_DISPLAY_NAMES = 20_000
DisplayName = Annotated[Text, BeforeValidator(lambda value: " ".join(str(value).split())[:500])]


class ModelMetadata(BaseModel):
    """The names and flags of a model-metadata file. Other fields, including contributors, are dropped."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    team_name: DisplayName | None = None
    team_abbr: DisplayName | None = None
    model_name: DisplayName | None = None
    model_abbr: DisplayName | None = None
    designated_model: bool | None = None
    designated_targets: list[Text] | None = Field(None, max_length=1000)
    team_model_designation: DisplayName | None = None
    ensemble_of_models: bool | None = None
    ensemble_of_hub_models: bool | None = None

    @field_validator("designated_targets", mode="before")
    @classmethod
    def _wrap_single_target(cls, targets: Any) -> Any:
        return [targets] if isinstance(targets, str) else targets


class PublishedEnsemble(StrictModel):
    """The hub's published ensemble. Omitted fields are inferred from the hub's forecasts."""

    model_id: Text | None = None
    ensemble_fun: EnsembleFun | None = None
    agg_fun: AggFun | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_read_only_fields(cls, data: Any) -> Any:
        """Accept the body of a GET response, which has inferred fields in addition to the settings."""
        read_only = EnsembleInfo.model_fields.keys() - cls.model_fields.keys()
        return {k: v for k, v in data.items() if k not in read_only} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _validate_method(self) -> Self:
        if self.ensemble_fun == "linear_pool" and self.agg_fun not in (None, "mean"):
            raise ValueError(f"agg_fun {self.agg_fun} does not apply to linear_pool, which is a mixture")
        return self


class EnsembleInfo(BaseModel):
    model_id: str | None
    ensemble_fun: EnsembleFun | None
    agg_fun: AggFun | None
    agreement: float | None = Field(
        description="The fraction of its values, in all rounds, that the members reproduce."
    )
    round: str | None = Field(description="Its latest round.")
    n_rounds: int = Field(0, description="The rounds in which it was published.")
    unexplained_rounds: list[str] = Field([], description="Those in which no members reproduce some target.")
    added: list[str] = Field([], description="Models that it included in some round without a designation.")
    removed: list[str] = Field([], description="Designated models that it omitted in some round.")


class Season(StrictModel):
    """An inclusive range of rounds."""

    model_config = ConfigDict(serialize_by_alias=True)

    first: NameOrNumber = Field(alias="from", min_length=1)
    to: NameOrNumber | None = Field(None, min_length=1, description="If omitted, the season has every later round.")


class EvaluationSettings(StrictModel):
    """What pages, headlines and history show. Omitted fields are inferred."""

    seasons: dict[Text, Season] | None = Field(None, max_length=1000, description="By name.")
    exclude: ExcludeFilter | None = Field(None, description="Tasks to omit from rankings, as in a job.")
    scale: Scale | None = None

    @field_validator("seasons")
    @classmethod
    def _validate_names(cls, seasons: dict[str, Season] | None) -> dict[str, Season] | None:
        for name in seasons or ():
            if name == LATEST_SEASON:
                raise ValueError(f"{LATEST_SEASON} cannot be a season's name, since it selects the last season")
            if not re.fullmatch(r"\S(.{0,58}\S)?", name):
                raise ValueError(f"the name {name!r} must have 1 to 60 characters, and no leading or trailing space")
        return seasons


class HubUpdate(StrictModel):
    """A partial update of a hub's settings: an omitted field is unchanged, and null clears a field."""

    public: StrictBool = False
    tasks: dict[str, Any] | None = Field(None, description="The hub's tasks.json.")
    target_data: dict[str, Any] | None = Field(None, description="The hub's target-data.json.")
    validation: ValidationSettings | None = Field(None, description="The hub's other rules for submissions.")
    models: dict[Text, ModelMetadata] | None = Field(None, description="Metadata by model_id.", max_length=10_000)
    non_members: list[Text] = Field([], description="Models that are never members.", max_length=10_000)
    ensemble: PublishedEnsemble | None = None
    baseline: Text | None = Field(None, description="A model_id.")
    ignore: ConditionsList | None = Field(None, description="Jobs ignore forecasts that fully match any one object.")
    evaluation: EvaluationSettings | None = None
    labels: dict[Text, Annotated[dict[Text, DisplayName], Field(max_length=MAX_DISPLAY_NAMES)]] | None = Field(
        None, description="By task column, the name that pages show for each value.", max_length=64
    )

    @field_validator("tasks", "target_data")
    @classmethod
    def _reject_non_finite(cls, file: dict[str, Any] | None) -> dict[str, Any] | None:
        json.dumps(file, allow_nan=False)
        return file


class HubListItem(BaseModel):
    name: str = Field(examples=["flusight"])
    public: bool
    revision: int


class HubList(BaseModel):
    hubs: list[HubListItem]


class ObservationsInfo(BaseModel):
    n_observations: int
    pushed: str | None = Field(description="The digest sent by `push`; null after any other upload.")


class HubInfo(HubListItem):
    first_revision: int = Field(description="Earlier revisions were erased.")
    models: list[str] = Field(description="The models that have forecasts.")
    rounds: list[str] = Field(description="Earliest first.")
    output_types: list[str]
    targets: list[str]
    members: list[str] = Field(description="Of the latest round, for any target.")
    membership: str = Field(description="The rule by which a model is a member.")
    non_members: list[str]
    ensemble: EnsembleInfo | None
    baseline: str | None
    worked_out: list[str] = Field(description="Which of ensemble and baseline were inferred.")
    ignore: list[dict[str, Any]]
    evaluation: dict[str, Any] = Field(description="`seasons`, `exclude` and `scale`, with the defaults filled in.")
    labels: dict[str, dict[str, str]]
    round_column: str | None
    target_column: str | None
    task_columns: dict[str, str]
    n_observations: int = Field(description="In the oracle and the time series together.")
    observations: dict[ObservationSource, ObservationsInfo]
    model_metadata: dict[str, dict[str, Any]] = Field(description="The `models` setting.")
    target_data: dict[str, Any] | None
    validation: dict[str, Any]
    tasks: dict[str, Any] | None


class ChangeResponse(BaseModel):
    """The result of a write. Counts are of forecasts (per model, task and output type), observations or members."""

    revision: int = Field(examples=[7])
    added: int = 0
    changed: int = 0
    removed: int = 0
    warnings: list[ValidationIssue] = []


class ForecastChangeResponse(ChangeResponse):
    submissions: int = Field(0, description="The number of submissions added, changed or withdrawn.")
    n_skipped: int = 0
    skipped: list[ValidationIssue] = Field(
        [], description="Why forecasts were skipped, with invalid=skip or in a push."
    )


class ObservationViewOptions(StrictModel):
    versions: Literal["latest", "all"] = "latest"


class RejectedFile(StrictModel):
    """A checkout file that was fully or partly rejected during `push`."""

    path: Text
    sha256: Text
    causes: list[Text] = Field(min_length=1, max_length=10)
    whole: StrictBool = Field(True, description="False if only some of its forecasts were rejected.")
    reported_at: datetime | None = Field(None, description="When it was first reported; the service sets it.")


def describe_refusal(error: HubscoreError) -> list[str]:
    """Return the `causes` of a file that was refused with `error`."""
    issues = [str(issue.model_copy(update={"file": None})) for issue in error.errors[:10]]
    return [escape_unprintable(cause)[:500] for cause in issues or [error.detail]]


class RejectedFileList(StrictModel):
    refusals: list[RejectedFile]
