"""TypedDicts of the library functions' keyword arguments, for editors and type checkers.

They mirror the options models of `hubscore.schemas`, which validate the values, including the shorthand forms that
those accept: a bare name for a transform, a date for a round. A test checks that the two agree.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal, NotRequired, TypedDict

from hubscore.schemas.aggregates import NaAction, Statistic
from hubscore.schemas.options import (
    AggFun,
    CentralMethod,
    EnsembleFun,
    EssMethod,
    ObjectiveName,
    OutputType,
    Scale,
    SearchMethod,
    Transform,
    TransformName,
    ValueRange,
    Weighting,
    WeightsRule,
)
from hubscore.schemas.validation import FileFormat

RoundLabel = str | date
ColumnValue = str | int | float | date


class RangeKeywords(TypedDict, total=False):
    min: ColumnValue | None
    max: ColumnValue | None


class TransformKeywords(TypedDict):
    fun: TransformName
    offset: NotRequired[float]


AnyConditions = Mapping[str, Sequence[ColumnValue | None] | RangeKeywords | ValueRange]
AnyTransform = TransformName | TransformKeywords | Transform


class SelectionKeywords(TypedDict, total=False):
    """Options that select a job's forecasts."""

    output_type: OutputType | None
    filter: AnyConditions
    exclude: AnyConditions | Sequence[AnyConditions]
    season: str | None
    n_last: int | None
    as_of: str | date | None


class MemberKeywords(SelectionKeywords, total=False):
    """Options of the jobs that build ensembles."""

    members: Literal["hub", "all"]


class ImportanceKeywords(MemberKeywords, total=False):
    importance_algorithm: Literal["lomo", "lasomo"]
    subset_wt: Literal["equal", "perm_based"]
    ensemble_fun: EnsembleFun | None
    agg_fun: AggFun | None
    weights: Mapping[str, float] | None
    min_log_score: float
    method: Literal["auto", "exact", "sampled"]
    n_subsets: int | None
    seed: int
    transform: AnyTransform | None
    compound_taskid_set: list[str] | Literal["hub"] | None
    additions: bool
    pairs: bool


class ScoresKeywords(SelectionKeywords, total=False):
    metrics: Sequence[str] | None
    transform: AnyTransform | None
    output_type_id_order: Sequence[str | float] | None
    compound_taskid_set: list[str] | Literal["hub"] | None


class CalibrationKeywords(TypedDict, total=False):
    """The subset options that `optimize_arrays` accepts, apart from its per-member vectors."""

    min_n: int | None
    objective: ObjectiveName | None
    central_method: CentralMethod | Mapping[str, CentralMethod]
    stride: int
    weighting: Weighting | None
    ess_method: EssMethod
    envelope_quantiles: Sequence[float] | None
    observation_targets: Mapping[str, str]


class SubsetKeywords(MemberKeywords, CalibrationKeywords, total=False):
    likelihoods: Mapping[str, float | None] | None
    base_weights: Mapping[str, float | None] | None
    seeds: Mapping[str, int] | None
    ensemble_fun: EnsembleFun | None
    agg_fun: AggFun | None
    transform: AnyTransform | None
    search: SearchMethod
    holdout_from: RoundLabel | None
    n_splits: int | None
    min_coverage: float | None
    available_in: RoundLabel | None


class RecipeKeywords(TypedDict, total=False):
    weights: WeightsRule | Mapping[str, float]
    ensemble_fun: EnsembleFun | None
    agg_fun: AggFun | None
    window: int | None
    n: int | None


class EnsembleKeywords(MemberKeywords, total=False):
    recipes: Mapping[str, WeightsRule | RecipeKeywords] | None
    benchmark: str | None
    seed: int


class SubmissionKeywords(TypedDict, total=False):
    recipe: str | None
    round: RoundLabel | None
    model_id: str | None
    format: FileFormat | None
    whole: bool
    min_members: int | None
    layout: Literal["published", "all"]


class EvaluationKeywords(TypedDict, total=False):
    seasons: Mapping[str, Mapping[str, RoundLabel | None]] | None
    exclude: AnyConditions | Sequence[AnyConditions] | None
    scale: Scale | None


class AggregateKeywords(TypedDict, total=False):
    """`na_action`, `fun` and `prob` are for importance; `relative` and `baseline` for scores."""

    season: str | None
    evaluation: bool
    min_coverage: float
    interval: float | None
    na_action: NaAction
    fun: Statistic
    prob: float | None
    relative: str | Sequence[str]
    baseline: str | None
