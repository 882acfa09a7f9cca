"""The options of each job kind. `None` means that the default depends on the data."""

from collections.abc import Iterable, Mapping
from datetime import date
from math import isfinite
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StrictBool,
    StrictInt,
    StringConstraints,
    Tag,
    TypeAdapter,
    field_validator,
    model_validator,
)

from hubscore.schemas.base import StrictModel, Text
from hubscore.schemas.validation import FileFormat

OutputType = Literal["quantile", "mean", "median", "pmf", "cdf", "sample"]
AggFun = Literal["mean", "median", "geometric_mean"]
EnsembleFun = Literal["simple_ensemble", "linear_pool"]
EnsembleMethod = AggFun | Literal["linear_pool"]  # requests and stored settings spell it as the two options above
Scale = Literal["natural", "log"]
LATEST_SEASON = "latest"
NUMERIC_TYPES = ("quantile", "median", "mean", "sample")
PROBABILITY_TYPES = ("pmf", "cdf")


def _format_date(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else value


Label = Annotated[Text, BeforeValidator(_format_date)]
FilterValue = Label | StrictBool | StrictInt | float
PositiveCount = Annotated[int, Field(ge=1, le=1_000_000)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class ValueRange(StrictModel):
    """Inclusive bounds."""

    min: FilterValue | None = None
    max: FilterValue | None = None


def _get_condition_tag(value: Any) -> str | None:
    if isinstance(value, Mapping | ValueRange):
        return "[object]"
    return "[list]" if isinstance(value, Iterable) and not isinstance(value, str | bytes) else None


# Unions are discriminated by type, so that validation errors refer only to the intended variant. Error messages omit
# a tag in brackets.
Condition = Annotated[
    Annotated[list[FilterValue | None], Tag("[list]")] | Annotated[ValueRange, Tag("[object]")],
    Discriminator(
        _get_condition_tag,
        custom_error_type="condition_type",
        custom_error_message='must be a list of values, such as ["01"], or a range, such as {"min": 0, "max": 3}',
    ),
]
Conditions = dict[Text, Condition]
# A forecast matches if it meets all conditions of any one object.
ConditionsList = Annotated[list[Annotated[Conditions, Field(min_length=1)]], Field(max_length=1000)]
ExcludeFilter = Annotated[
    Annotated[Conditions, Tag("[object]")] | Annotated[ConditionsList, Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list | tuple) else "[object]"),
]


def list_combinations(exclude: Conditions | ConditionsList) -> ConditionsList:
    """Return an `exclude` in its list form."""
    return exclude if isinstance(exclude, list) else [{name: condition} for name, condition in exclude.items()]


def _format_integer(value: Any) -> Any:
    return str(value) if type(value) is int else value


# A season or round may be named by a number, such as 2025.
NameOrNumber = Annotated[Label, BeforeValidator(_format_integer)]


class JobOptions(StrictModel):
    """Options common to all job kinds, which select the forecasts to read."""

    kind: str
    output_type: OutputType | None = Field(None, description="Required if the selection has several.")
    filter: Conditions = Field({}, description="Keep the forecasts that meet every condition.")
    exclude: ExcludeFilter = Field(
        {}, description="Drop the forecasts that meet any condition, or all conditions of any object in a list."
    )
    season: NameOrNumber | None = Field(None, description="Keep the rounds of one season: a name, or latest.")
    n_last: PositiveCount | None = Field(None, description="Keep the last rounds of the selection.")
    as_of: date | None = Field(None, description="Keep the rounds up to this date, and observations as known then.")
    revision: int | None = Field(None, ge=0, lt=2**31, description="Defaults to the current revision.")


class MemberOptions(JobOptions):
    """Options of the job kinds that build ensembles, which read only the hub's members."""

    members: Literal["hub", "all"] = Field("hub", description="all adds the models that are not designated.")


TransformName = Literal["log_shift", "sqrt", "log1p", "log", "log2", "log10"]


class Transform(StrictModel):
    """A function applied to forecasts and observations before scoring. A string is short for `{"fun": name}`."""

    fun: TransformName
    offset: float = Field(0, description="Added before the logarithm; log_shift only.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {"fun": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _validate_offset(self) -> Self:
        if self.offset and self.fun != "log_shift":
            raise ValueError(f"offset applies only to log_shift, not {self.fun}")
        return self


# The task columns that are constant within one sample draw, or "hub" for the set in tasks.json.
CompoundTaskidSet = Annotated[list[Text], Field(min_length=1, max_length=50)] | Literal["hub"]


class ScoresOptions(JobOptions):
    kind: Literal["scores"] = "scores"
    metrics: list[Text] | None = Field(None, min_length=1, max_length=50)
    transform: Transform | None = None
    output_type_id_order: list[Label | float] | None = Field(None, min_length=1)
    compound_taskid_set: CompoundTaskidSet | None = Field(None, description="Score samples jointly.")


class ImportanceOptions(MemberOptions):
    kind: Literal["importance"] = "importance"
    importance_algorithm: Literal["lomo", "lasomo"] = "lomo"
    subset_wt: Literal["equal", "perm_based"] = "equal"
    ensemble_fun: EnsembleFun | None = Field(None, description="Defaults to the hub's method if agg_fun is unset too.")
    agg_fun: AggFun | None = None
    weights: dict[Text, Annotated[float, Field(ge=0)]] | None = Field(
        None, description="By model_id, rescaled over the members of each ensemble. Unlisted models are excluded."
    )
    min_log_score: float = Field(-10, le=0)
    method: Literal["auto", "exact", "sampled"] = "auto"
    n_subsets: int | None = Field(None, ge=2, le=100_000, description="By default, as many as each task needs.")
    seed: Seed = 0
    transform: Transform | None = None
    compound_taskid_set: CompoundTaskidSet | None = None
    additions: bool = Field(False, description="Also measure each non-member's effect if it were added.")
    pairs: bool = Field(False, description="Also measure how far each two members cover for each other.")

    @field_validator("weights")
    @classmethod
    def _validate_weights(cls, weights: dict[str, float] | None) -> dict[str, float] | None:
        if weights is not None and sum(weight > 0 for weight in weights.values()) < 2:
            raise ValueError("at least two must be above 0")
        return weights


CentralMethod = Literal["median", "mean"]
ObjectiveName = Literal["mae", "r2_bias", "wis"]
Weighting = Literal["saturated", "tempered", "equal"]
EssMethod = Literal["kish", "perplexity"]
SearchMethod = Literal["top_n", "greedy"]


def _replace_non_finite(number: float | None) -> float | None:
    return number if number is not None and isfinite(number) else None


# NaN and -inf, as from a failed run, are equivalent to null.
Likelihood = Annotated[Annotated[float, Field(allow_inf_nan=True)] | None, AfterValidator(_replace_non_finite)]
BaseWeight = Annotated[float, Field(ge=0)] | None


class SubsetOptions(MemberOptions):
    kind: Literal["subset"] = "subset"
    likelihoods: dict[Text, Likelihood] | None = Field(None, description="Log-likelihood by model_id, or null.")
    base_weights: dict[Text, BaseWeight] | None = Field(None, description="By model_id; overrides `weighting`.")
    seeds: dict[Text, Seed] | None = None
    min_n: PositiveCount | None = None
    objective: ObjectiveName | None = None
    central_method: CentralMethod | dict[Text, CentralMethod] = "median"
    stride: PositiveCount = 1
    weighting: Weighting | None = None
    ess_method: EssMethod = "kish"
    envelope_quantiles: list[Annotated[float, Field(ge=0, le=1)]] | None = Field(None, max_length=200)
    observation_targets: dict[Text, Text] = Field({}, description="Observation-level target by channel.")
    ensemble_fun: EnsembleFun | None = None
    agg_fun: AggFun | None = None
    transform: Transform | None = None
    search: SearchMethod = "top_n"
    holdout_from: Label | None = None
    n_splits: int | None = Field(None, ge=0, le=10, description="Without holdout_from, how often to test the search.")
    min_coverage: float | None = Field(None, ge=0, le=1)
    available_in: Label | None = None


WeightsRule = Literal["equal", "top", "skill", "trained"]
RecipeWeights = Annotated[
    Annotated[WeightsRule, Tag("[name]")] | Annotated[dict[Text, Annotated[float, Field(ge=0)]], Tag("[object]")],
    Discriminator(lambda value: "[object]" if isinstance(value, Mapping) else "[name]"),
]
# Both are used in a file name and an HTTP header.
RecipeName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_+.-]*$", max_length=60)]
ModelId = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_+.-]*$", max_length=200)]


class Recipe(StrictModel):
    """How members are weighted and combined. A string is short for `{"weights": name}`."""

    weights: RecipeWeights = "equal"
    ensemble_fun: EnsembleFun | None = None
    agg_fun: AggFun | None = None
    window: Annotated[int, Field(ge=1, le=520)] | None = Field(None, description="Earlier rounds to learn from.")
    n: PositiveCount | None = Field(
        None, description="The number of members for top; by default selected in each round."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {"weights": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.n and self.weights != "top":
            raise ValueError("n applies only to weights=top")
        if self.window and not self.needs_training:
            raise ValueError("window applies only to the weights top, skill and trained")
        if isinstance(self.weights, dict) and not any(self.weights.values()):
            raise ValueError("at least one weight must be above 0")
        return self

    @property
    def needs_training(self) -> bool:
        """Whether the weights are estimated from earlier rounds."""
        return self.weights in ("top", "skill", "trained")


class EnsembleOptions(MemberOptions):
    kind: Literal["ensemble"] = "ensemble"
    recipes: dict[RecipeName, Recipe] | None = Field(
        None, min_length=1, max_length=20, description="By default equal, top and trained."
    )
    benchmark: Text | None = Field(
        None, description="The model or recipe to compare with: by default the hub's ensemble, else the recipe equal."
    )
    seed: Seed = Field(0, description="For the resampling of samples.")


class SubmissionOptions(StrictModel):
    """Selects the ensemble to write as a submission file, and how to write it."""

    recipe: Text | None = Field(None, description="By default the job's only recipe, or trained.")
    round: Label | None = Field(None, description="By default the latest in which a task has enough members.")
    model_id: ModelId | None = Field(None, description="By default hubscore-<recipe>.")
    format: FileFormat | None = Field(None, description="By default the first of these that the round accepts.")
    whole: bool = Field(False, description="Round counts to integers, even if tasks.json does not require it.")
    min_members: PositiveCount | None = Field(
        None, description="Of a task: by default 2, or 1 where the published ensemble has such tasks."
    )
    layout: Literal["published", "all"] = Field(
        "published", description="Follow the published ensemble's tasks and rounding, or write all that is allowed."
    )


JOB_OPTION_MODELS = (ImportanceOptions, SubsetOptions, ScoresOptions, EnsembleOptions)
JobRequest = Annotated[ImportanceOptions | SubsetOptions | ScoresOptions | EnsembleOptions, Field(discriminator="kind")]
JOB_REQUEST_ADAPTER: TypeAdapter[JobRequest] = TypeAdapter(JobRequest)
