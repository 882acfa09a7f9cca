"""Options for aggregating result tables."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hubscore.schemas.base import StrictModel, Text
from hubscore.schemas.options import NameOrNumber

NameList = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
NaAction = Literal["drop", "worst", "average", "zero"]
Statistic = Literal["mean", "median", "min", "max", "sum", "quantile"]
_QUANTILE_LEVELS = {"min": 0.0, "median": 0.5, "max": 1.0}


class EvaluationOptions(StrictModel):
    """Options that select the tasks of an aggregate by the hub's evaluation settings."""

    season: NameOrNumber | None = Field(None, description="A season's name, or latest. Defaults to all seasons.")
    evaluation: bool = Field(False, description="Omit the tasks that the hub's evaluation.exclude matches.")


class AggregateOptions(EvaluationOptions):
    """Options common to all rankings."""

    by: NameList = Field([], description="Defaults to model_id, plus the target if the job has several.")
    min_coverage: float = Field(0.5, ge=0, le=1, description="Minimum share of the group's tasks for a rank.")
    interval: float | None = Field(None, gt=0, lt=1, description="The level of confidence intervals, such as 0.95.")


class ImportanceAggregate(AggregateOptions):
    na_action: NaAction = Field("drop", description="How to treat a task that a model did not forecast.")
    fun: Statistic = "mean"
    prob: float | None = Field(None, ge=0, le=1, description="The level, for fun=quantile.")

    @property
    def quantile_level(self) -> float | None:
        """The quantile level equivalent to `fun`; None for mean and sum."""
        return _QUANTILE_LEVELS.get(self.fun, self.prob)

    @model_validator(mode="after")
    def _validate_statistic(self) -> Self:
        if (self.fun == "quantile") != (self.prob is not None):
            raise ValueError("prob is required with fun=quantile, and not allowed otherwise")
        if self.interval and self.quantile_level in (0, 1):
            raise ValueError("interval: a minimum or maximum has none, since more rounds can always exceed it")
        return self


class ScoresAggregate(AggregateOptions):
    relative: NameList = Field([], description="Metrics for which to add pairwise relative skill; rank uses the first.")
    baseline: Text | None = Field(None, description="The model whose relative skill is scaled to 1.")


class PairsAggregate(EvaluationOptions):
    interval: float | None = Field(None, gt=0, lt=1, description="The level of an interval for relative_interaction.")
