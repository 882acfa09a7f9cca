"""Request and response bodies for jobs and standing analyses."""

from datetime import datetime
from typing import Any, Literal, get_args
from uuid import UUID

from pydantic import BaseModel, Field

from hubscore.schemas.base import StrictModel

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
JOB_STATUSES = get_args(JobStatus)
UNFINISHED_STATUSES = ("queued", "running")


class JobInfo(BaseModel):
    id: UUID
    hub: str
    status: JobStatus
    progress: float = Field(description="From 0 to 1.")
    estimated_seconds: float | None = Field(description="An upper bound on the work, in CPU seconds.")
    most_seconds: float | None = Field(description="The same bound if sampling reaches its limit in every task.")
    n_parts: int | None = Field(description="The number of parts; null until the job is partitioned.")
    request: dict[str, Any] = Field(examples=[{"kind": "importance", "importance_algorithm": "lomo"}])
    revision: int
    summary: dict[str, Any] | None
    error: str | None
    attempts: int = Field(description="The maximum number of attempts of any part.")
    timings: dict[str, float] | None = Field(description="Seconds in each stage, summed over the parts.")
    created_at: datetime
    finished_at: datetime | None
    links: dict[str, str]


class JobList(BaseModel):
    jobs: list[JobInfo]
    total: int
    next: str | None


class RetentionOptions(StrictModel):
    keep: int = Field(5, ge=1, le=100, description="Finished runs to keep, preferring each earlier round's last run.")


class AnalysisRunInfo(BaseModel):
    id: UUID
    status: JobStatus
    revision: int
    error: str | None


class AnalysisInfo(RetentionOptions):
    name: str
    request: dict[str, Any]
    job_id: UUID | None = Field(description="The succeeded job whose results the analysis serves.")
    revision: int | None
    stale: bool
    runs: list[AnalysisRunInfo] = Field(description="Newest first.")
    links: dict[str, str]


class AnalysisList(BaseModel):
    analyses: list[AnalysisInfo]


class DefaultAnalyses(BaseModel):
    created: list[str] = Field(description="The names of the analyses that this request created.")
