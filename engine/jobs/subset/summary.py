"""The types of a subset job's summary."""

from typing import TypedDict

from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.options import CentralMethod


class SplitSummary(TypedDict):
    holdout_from: str
    n: int
    n_candidates: int
    n_tasks: int
    gain: float | None


class ValidationSummary(TypedDict):
    gain: float  # of the selected members over all candidates, on the holdout rounds of all splits
    lower: float | None  # the bounds of the gain's 95% interval
    upper: float | None
    n_rounds: int | None  # None in a migrated summary, whose `splits` is empty too
    splits: list[SplitSummary]


class HubModelFields(TypedDict, total=False):
    """The fields that a calibration's summary lacks. The last three require `holdout_from`."""

    validation: ValidationSummary | None
    n_selection_tasks: int
    n_holdout_tasks: int
    optimal_holdout_score: float | None
    diagnostics_holdout_score: float | None


class SubsetSummary(JobSummary, HubModelFields):
    left_out: dict[str, str]  # the reason, by model
    objective: str
    central_method: CentralMethod | dict[str, CentralMethod]
    optimal_n: int
    optimal_score: float
    optimal_model_ids: list[str]
    optimal_weights: list[float]
    optimal_indices: list[int]  # into `models`
    optimal_seeds: list[int | None] | None
    stability_flag: bool  # whether the scores are flat across sizes
    diagnostics_n: int  # the size of the full ensemble
    diagnostics_score: float | None
    in_sample: bool
