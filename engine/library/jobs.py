"""Library functions that run jobs on data frames or a `Hub`. Their options are those of the HTTP API."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

import polars as pl
from pydantic import ValidationError

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.importance.aggregate import find_most_important_models, summarize_importance
from hubscore.engine.jobs.kind import FinishedJob, HubFile
from hubscore.engine.jobs.registry import DERIVED_TABLES, execute_job, prepare_job
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.submission.writer import build_job_submission
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.engine.library.inputs import (
    IMPORTANCE_COLUMNS,
    Frame,
    build_hub_from_tables,
    to_raw_table,
    to_result_table,
)
from hubscore.engine.library.keywords import (
    AggregateKeywords,
    EnsembleKeywords,
    ImportanceKeywords,
    ScoresKeywords,
    SubmissionKeywords,
    SubsetKeywords,
)
from hubscore.engine.runner import Runner
from hubscore.engine.scoring.metrics import is_metric
from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import (
    JOB_REQUEST_ADAPTER,
    EnsembleOptions,
    ImportanceOptions,
    JobOptions,
    ScoresOptions,
    SubmissionOptions,
    SubsetOptions,
)

# A table returned without its `Result` stores the summary in this attribute, so `aggregate` knows the column roles.
_SUMMARY_ATTRIBUTE = "_hubscore_summary"


class ExclusionWarning(UserWarning):
    """A job excluded forecasts. `exclusions` has a row for each, with the reason."""

    exclusions: pl.DataFrame


def resolve_hub(
    model_output: Hub | Frame, oracle_output: Frame | None, tasks: dict[str, Any] | None, needs_oracle: bool = True
) -> Hub:
    """Return `model_output` if it is a `Hub`, or else build one from the frames, validated like uploads."""
    if isinstance(model_output, Hub):
        if oracle_output is not None or tasks is not None:
            reason = "model_output is a Hub, which includes both"
            raise InvalidInputError(f"oracle_output and tasks must be omitted when {reason}")
        return model_output
    if oracle_output is None and needs_oracle:
        raise InvalidInputError("oracle_output is required unless model_output is a Hub")
    observed = None if oracle_output is None else to_raw_table(oracle_output, "oracle_output")
    return build_hub_from_tables(to_raw_table(model_output, "model_output"), observed, tasks)


def run_job(
    options: JobOptions | Mapping[str, Any],
    model_output: Hub | Frame,
    oracle_output: Frame | None = None,
    runner: Runner | None = None,
    tasks: dict[str, Any] | None = None,
) -> Result[Any]:
    """Run a job of any kind in this process, as the service would.

    Args:
        options: The job's request body; see docs/api.md.
        model_output: Forecasts, or a `Hub`.
        oracle_output: Observations; omit with a `Hub`.
        runner: Sets the thread count and progress callback. Defaults to all cores.
        tasks: The parsed tasks.json; omit with a `Hub`.

    Returns:
        The job's summary and all its tables.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> list(run_job({"kind": "scores", "transform": "log1p"}, *synthetic_hub()).tables)
        ['scores', 'exclusions']
    """
    try:
        request = options if isinstance(options, JobOptions) else JOB_REQUEST_ADAPTER.validate_python(options)
    except ValidationError as error:
        raise InvalidInputError.from_pydantic(error) from None
    if request.revision is not None:
        raise InvalidInputError("revision applies to a hub in the service, not to frames or a checkout")
    return execute_job(*prepare_job(request, resolve_hub(model_output, oracle_output, tasks)), runner or Runner())


def extract_table(name: str, result: Result[JobSummary]) -> pl.DataFrame:
    """Return table `name`, and emit the summary's warnings and exclusion counts at the library function's call site."""
    for message in result.summary["warnings"]:
        warnings.warn(message, stacklevel=3)
    if counts := [f"{count} {reason}" for reason, count in result.summary["exclusions"].items() if count]:
        warning = ExclusionWarning(f"Forecasts left out: {', '.join(counts)}. run_job lists them in its exclusions")
        warning.exclusions = result.tables["exclusions"]
        warnings.warn(warning, stacklevel=3)
    table = result.tables[name]
    vars(table)[_SUMMARY_ATTRIBUTE] = result.summary
    return table


def model_importance(
    model_output: Hub | Frame,
    oracle_output: Frame | None = None,
    *,
    tasks: dict[str, Any] | None = None,
    **options: Unpack[ImportanceKeywords],
) -> pl.DataFrame:
    """Compute each model's importance in each task (Kim, Ray and Reich 2026).

    Args:
        model_output: Forecasts, or a `Hub`.
        oracle_output: Observations; omit with a `Hub`.
        tasks: The parsed tasks.json; omit with a `Hub`.
        **options: Fields of `ImportanceOptions`, named as in R; see docs/importance.md.

    Returns:
        A row per model and task. Excluded forecasts are reported in an `ExclusionWarning`.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> model_importance(*synthetic_hub(), importance_algorithm="lomo").columns[-4:]
        ['importance', 'std_error', 'score', 'ensemble_score']
    """
    request = ImportanceOptions.from_dict(dict(options))
    return extract_table("importance", run_job(request, model_output, oracle_output, tasks=tasks))


def score(
    model_output: Hub | Frame,
    oracle_output: Frame | None = None,
    *,
    tasks: dict[str, Any] | None = None,
    **options: Unpack[ScoresKeywords],
) -> pl.DataFrame:
    """Score each forecast, with the metric names of R's hubEvals.

    Args:
        model_output: Forecasts, or a `Hub`.
        oracle_output: Observations; omit with a `Hub`.
        tasks: The parsed tasks.json; omit with a `Hub`.
        **options: Fields of `ScoresOptions`; see docs/scores.md.

    Returns:
        A row per forecast and a column per metric. Excluded forecasts are reported in an `ExclusionWarning`.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> score(*synthetic_hub(), metrics=["wis", "bias"]).columns[-2:]
        ['wis', 'bias']
    """
    request = ScoresOptions.from_dict(dict(options))
    return extract_table("scores", run_job(request, model_output, oracle_output, tasks=tasks))


def optimize_ensemble_subset(
    model_output: Hub | Frame,
    oracle_output: Frame | None = None,
    *,
    tasks: dict[str, Any] | None = None,
    **options: Unpack[SubsetKeywords],
) -> Result[SubsetSummary]:
    """Select the number and subset of members whose ensemble scores best.

    Args:
        model_output: Forecasts, or a `Hub`.
        oracle_output: Observations; omit with a `Hub`.
        tasks: The parsed tasks.json; omit with a `Hub`.
        **options: Fields of `SubsetOptions`; see docs/subset.md.

    Returns:
        The job's summary, which lists the selected members, and its tables.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> optimize_ensemble_subset(*synthetic_hub(models=3)).summary["optimal_model_ids"]
        ['beech-seir', 'cypress-gbm', 'aspen-arima']
    """
    return run_job(SubsetOptions.from_dict(dict(options)), model_output, oracle_output, tasks=tasks)


def aggregate(
    rows: Result[Any] | Frame,
    by: str | Sequence[str] = (),
    *,
    table: Literal["additions", "pairs"] | None = None,
    round_column: str | None = None,
    target_column: str | None = None,
    **options: Unpack[AggregateKeywords],
) -> pl.DataFrame:
    """Rank the models in an importance or scores table, or aggregate it by other columns.

    Args:
        rows: The return value of `model_importance`, `score` or `run_job`, or a frame derived from it.
        by: The columns to group by. Defaults to the model, and the target if there are several.
        table: Aggregate this table of a `Result` in place of its importance.
        round_column: The hub's round column. Needed only for a derived frame with a non-standard name.
        target_column: The hub's target column, likewise.
        **options: Fields of `ImportanceAggregate` or `ScoresAggregate`; see docs/rankings.md.

    Returns:
        A row per group.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> aggregate(score(*synthetic_hub(models=3)), by="model_id", relative="wis")["rank"].to_list()
        [1, 2, 3]
    """
    derived = DERIVED_TABLES["pairs" if table == "pairs" else "additions/aggregate"] if table else None
    if derived and not isinstance(rows, Result):
        raise InvalidInputError(f"table: {table} needs the Result of run_job, not a frame")
    frame, summary = _resolve_table(rows, *([derived.source] if derived else ["importance", "scores"]))
    roles = {role: name for role, name in (("round_column", round_column), ("target_column", target_column)) if name}
    for role, name in roles.items():
        if name not in frame.columns:
            raise InvalidInputError(f"{role}: unknown column {name!r}")
    derived = derived or DERIVED_TABLES["importance/aggregate" if "importance" in frame.columns else "scores/aggregate"]
    request = derived.options.from_dict({**({"by": by} if by else {}), **options})
    return derived.compute(frame, request, ColumnRoles.from_summary({**summary, **roles}, frame.columns), ())


def importance_summary(rows: Result[Any] | Frame) -> pl.DataFrame:
    """Summarise each model's importance over tasks.

    Args:
        rows: An importance table, or a `Result` that has one.

    Returns:
        A row per model, with its task counts and its minimum and maximum importance.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> importance_summary(model_importance(*synthetic_hub())).columns
        ['model_id', 'n_tasks', 'n_missing', 'min_importance', 'max_importance']
    """
    return summarize_importance(_resolve_table(rows, "importance")[0])


def importance_winners(rows: Result[Any] | Frame) -> pl.DataFrame:
    """Find the most important model of each task, the first on a tie.

    Args:
        rows: An importance table, or a `Result` that has one.

    Returns:
        A row per task, with that model and its importance.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> importance_winners(model_importance(*synthetic_hub())).columns[-2:]
        ['model_id', 'importance']
    """
    return find_most_important_models(_resolve_table(rows, "importance")[0])


def _resolve_table(rows: Result[Any] | Frame, *names: str) -> tuple[pl.DataFrame, Mapping[str, Any]]:
    """Return the first table of `names` in `rows`, and its job's summary if available."""
    if isinstance(rows, Result):
        if tables := [rows.tables[name] for name in names if name in rows.tables]:
            return tables[0], rows.summary
        raise InvalidInputError(f"the result has no table {' or '.join(names)}; it has {', '.join(rows.tables)}")
    table = to_result_table(rows)
    is_scores = "scores" in names and any(map(is_metric, table.columns))
    required = ["model_id"] if is_scores else IMPORTANCE_COLUMNS
    if missing := [name for name in required if name not in table.columns]:
        raise InvalidInputError(f"rows must be a job's {' or '.join(names)} table, but lack the column {missing[0]}")
    return table, getattr(rows, _SUMMARY_ATTRIBUTE, {}) if isinstance(rows, pl.DataFrame) else {}


@dataclass(frozen=True)
class Ensembles(Result[EnsembleSummary]):
    """The result of `build_ensemble`: the job's summary and tables, and any round's submission file."""

    hub: Hub = field(repr=False)
    options: EnsembleOptions = field(repr=False)

    @property
    def config(self) -> HubConfig:
        return self.hub.config

    def submission(self, **options: Unpack[SubmissionKeywords]) -> HubFile:
        """Return the `name` and `content` of a round's file in the hub's format, by default the latest of `trained`."""
        job = FinishedJob(self.options.model_dump(mode="json"), self.summary, self.tables.__getitem__)
        return build_job_submission(job, self.hub, SubmissionOptions.from_dict(dict(options)))


def build_ensemble(
    model_output: Hub | Frame,
    oracle_output: Frame | None = None,
    *,
    tasks: dict[str, Any] | None = None,
    **options: Unpack[EnsembleKeywords],
) -> Ensembles:
    """Build each recipe's ensemble for every round from the data available then, and score it against a benchmark.

    Args:
        model_output: Forecasts, or a `Hub`.
        oracle_output: Observations, if there are any; omit with a `Hub`.
        tasks: The parsed tasks.json; omit with a `Hub`.
        **options: Fields of `EnsembleOptions`; see docs/ensemble.md.

    Returns:
        The job's summary and tables, such as `weights` and `backtest`, with a `submission` method.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> build_ensemble(*synthetic_hub(rounds=8)).submission(recipe="trained").name
        '2025-12-06-hubscore-trained.csv'
    """
    request = EnsembleOptions.from_dict(dict(options))
    hub = resolve_hub(model_output, oracle_output, tasks, needs_oracle=False)
    result = run_job(request, hub)
    return Ensembles(result.summary, result.tables, hub, request)
