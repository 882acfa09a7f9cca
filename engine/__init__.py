"""Scoring and ensemble engine: takes data frames or a hub checkout and returns data frames, without HTTP or SQL.

The exports are lazy, since `push` needs only a few lightweight submodules.
"""

lazy from hubscore.engine.hub.hub import Hub
lazy from hubscore.engine.jobs.result import Result
lazy from hubscore.engine.jobs.subset.from_arrays import frames_from_arrays
lazy from hubscore.engine.library.calibration import ChosenMembers, optimize_arrays
lazy from hubscore.engine.library.charts import charts
lazy from hubscore.engine.library.evaluation import get_evaluation, set_evaluation
lazy from hubscore.engine.library.inputs import read_hub
lazy from hubscore.engine.library.jobs import (
    Ensembles,
    ExclusionWarning,
    aggregate,
    build_ensemble,
    importance_summary,
    importance_winners,
    model_importance,
    optimize_ensemble_subset,
    run_job,
    score,
)
lazy from hubscore.engine.library.submissions import build_submission
lazy from hubscore.engine.library.synthetic import synthetic_hub
lazy from hubscore.engine.validation.checkout_files import validate_submission

__all__ = [
    "ChosenMembers",
    "Ensembles",
    "ExclusionWarning",
    "Hub",
    "Result",
    "aggregate",
    "build_ensemble",
    "build_submission",
    "charts",
    "frames_from_arrays",
    "get_evaluation",
    "importance_summary",
    "importance_winners",
    "model_importance",
    "optimize_arrays",
    "optimize_ensemble_subset",
    "read_hub",
    "run_job",
    "score",
    "set_evaluation",
    "synthetic_hub",
    "validate_submission",
]
