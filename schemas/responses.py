"""Response bodies for job results (table pages, headlines and plot data), and the resource name pattern."""

from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"


class TablePageResponse(BaseModel):
    rows: list[dict[str, Any]] = Field(examples=[[{"model_id": "team-model", "importance": 0.42}]])
    total: int
    next: str | None


class HeadlineSectionResponse(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    text: str
    rows: list[dict[str, Any]] = Field([], description="The first rows of the table that the text introduces.")
    total: int = 0


class HeadlineResponse(BaseModel):
    """A human-readable summary of a job's result. Its wording and columns may change between releases."""

    passages: list[HeadlineSectionResponse]
    warnings: list[str]


JsonRows = list[dict[str, Any]]


class PlotData(BaseModel):
    job_id: UUID
    revision: int
    stale: bool = Field(False, description="Set only when requested through an analysis.")
    output_type: str
    task: dict[str, Any] = Field(description="The series that is shown.")
    choices: dict[str, list[Any]] = Field(description="The values that its columns and the round can take.")
    methods: dict[str, str] = Field(description="How each ensemble combines its members.")
    forecasts: JsonRows = Field(description="Model output, with the target `date` and whether the model is a `member`.")
    ensemble: JsonRows = Field(description="Model output, with `date`, and the ensemble's name as `model_id`.")
    weights: JsonRows = Field(description="Each member's `weight` in each `ensemble`.")
    observed: JsonRows = Field(description="`date`, `output_type_id` and `value`.")
