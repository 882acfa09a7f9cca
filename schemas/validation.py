"""A hub's validation settings, and the verdict on one file."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, JsonValue

from hubscore.schemas.base import StrictModel, Text

FileFormat = Literal["csv", "parquet", "arrow"]
CheckStage = Literal["validate_model_file", "validate_model_data", "validate_model_metadata"]
DEFAULT_CHECKS_KEY = "default"


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError(f"{name!r} is not an IANA time zone, such as America/New_York") from None
    return name


class OptionalCheck(StrictModel):
    """An entry of validations.yml."""

    fn: Text
    args: dict[Text, JsonValue] = Field({}, description='A period is written as {"days": 7} or {"months": 1}.')
    populations: dict[Text, FiniteFloat] | None = Field(None, description="By location, from `popn_file_path`.")
    skip_reason: Text | None = Field(None, description="Why the check cannot run without R.")


class ValidationSettings(StrictModel):
    """What validation needs of a hub besides tasks.json."""

    file_format: list[Text] | None = Field(None, description="As in admin.json. By default every format.")
    timezone: Annotated[Text, AfterValidator(_validate_timezone)] = Field("UTC", description="As in admin.json.")
    metadata_schema: dict[str, JsonValue] | None = Field(None, description="The hub's model-metadata-schema.json.")
    checks: dict[Text, dict[CheckStage, dict[Text, OptionalCheck]]] = Field(
        {}, description="By round id or `default`, then by stage and name. A round's entry replaces the default."
    )

    def get_checks(self, round_id: str | None, stage: CheckStage) -> dict[str, OptionalCheck]:
        return self.checks.get(round_id or "", self.checks.get(DEFAULT_CHECKS_KEY, {})).get(stage, {})


class CheckMessage(BaseModel):
    check: str = Field(description="The check's name in hubValidations, or its key in validations.yml.")
    detail: str = Field(examples=["line 7, column value: -3 is below the minimum, 0"])
    line: int | None = Field(None, description="The line of a text file, else the row, counted from 1.")
    column: str | None = None


class Verdict(BaseModel):
    """The result of validating one submission or metadata file."""

    file: str
    is_valid: bool
    failures: list[CheckMessage]
    warnings: list[CheckMessage] = Field(description="Among them, each reason for which R would refuse a valid file.")
    skipped: list[CheckMessage] = Field(description="Checks that could not run, such as R scripts.")
