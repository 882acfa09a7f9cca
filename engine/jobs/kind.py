"""The interface of a job kind. Code outside a kind's package neither names the kind nor infers column roles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.engine.jobs.partitioning import JobPart, PartSize
from hubscore.engine.jobs.result import CompletedParts, Result
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import AlignedForecasts
from hubscore.engine.selection.selection import ForecastSelection
from hubscore.schemas.base import StrictModel
from hubscore.schemas.options import SubmissionOptions

WEIGHTS_SCHEMA = pl.Schema({"ensemble": pl.String, "model_id": pl.String, "weight": pl.Float64})


@dataclass(frozen=True)
class PlotTasks:
    """The tasks of a plot within one batch of rounds."""

    selection: ForecastSelection  # whole rounds of the target, because other tasks affect which levels are used
    tasks: pl.DataFrame

    def filter_rows(self, rows: pl.DataFrame, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the rows that match one of the tasks on `columns` (default: all task columns)."""
        join_columns = list(self.tasks.columns if columns is None else columns)
        if not join_columns:
            return rows
        return rows.join(self.tasks, join_columns, "semi", nulls_equal=True, maintain_order="left")

    def is_plotted(self, aligned: AlignedForecasts) -> pl.Series:
        """Return a mask of the `aligned.tasks` that are in the plot."""
        indices = pl.int_range(len(aligned.tasks), eager=True)
        return indices.is_in(self.filter_rows(aligned.tasks.with_columns(_index=indices))["_index"].implode())


@dataclass(frozen=True)
class PlotEnsembles:
    """The ensembles that a job kind contributes to a plot, with their weights and methods."""

    values: pl.DataFrame | None = None  # in model output format; `model_id` is the ensemble's name
    # Member weights: `WEIGHTS_SCHEMA` plus the task columns by which they vary.
    weights: pl.DataFrame = field(default_factory=WEIGHTS_SCHEMA.to_frame)
    methods: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredTableSpec:
    """Definition of a table that a job stores. The keys identify a row; all other columns are values."""

    description: str
    keys: tuple[str, ...]  # in addition to the task columns; the last key varies within a task
    has_task_columns: bool = True
    # If set, each task is padded to one row per model of the whole job; a part returns rows for its models only.
    # Padding rows copy these columns from the task's other rows, and have null in all other value columns.
    padding_columns: tuple[str, ...] | None = None
    padding_models: str = "models"  # the summary's list of those models
    option: str | None = None  # if set, a job has the table only if this option is true

    def get_label_columns(self, schema: Mapping[str, pl.DataType], summary: Mapping[str, Any]) -> list[str]:
        """Return the columns that identify a row: keys and task columns."""
        tasks = summary["task_columns"] if self.has_task_columns else ()
        return [name for name in schema if name in self.keys or name in tasks]

    def pad_rows(self, rows: pl.DataFrame, summary: Mapping[str, Any]) -> pl.DataFrame:
        """Give each task of one part a row for every model of the whole job, as the store does on reading."""
        if self.padding_columns is None or rows["model_id"].n_unique() == len(summary[self.padding_models]):
            return rows
        labels, models = self.get_label_columns(rows.schema, summary), summary[self.padding_models]
        shared = [*(name for name in labels if name != "model_id"), *self.padding_columns]
        tasks = rows.filter(pl.col("model_id") == pl.first("model_id")).select(shared)
        grid = tasks.join(pl.DataFrame({"model_id": models}), how="cross", maintain_order="left_right")
        values = rows.drop(self.padding_columns)
        return grid.join(values, labels, "left", nulls_equal=True, maintain_order="left").select(rows.columns)


@dataclass(frozen=True)
class DerivedTableSpec[OptionsT: StrictModel = Any, SummaryT = Any]:
    """Definition of a table that is computed on request from a stored table."""

    description: str
    source: str
    options: type[OptionsT]
    # Arguments: source rows, options, column roles, and predicates on model and task columns.
    compute: Callable[[pl.DataFrame, OptionsT, ColumnRoles, Sequence[pl.Expr]], pl.DataFrame]
    # Set if standing analyses record this table's history. Maps a job's summary and source rows to the options.
    get_history_options: Callable[[SummaryT, pl.DataFrame], OptionsT] | None = None


@dataclass(frozen=True)
class ExcerptTableSpec[SummaryT = Any]:
    """Definition of a table that serves a subset of the job's input forecasts from the hub, without storing a copy."""

    description: str
    build_predicate: Callable[[SummaryT], pl.Expr]  # returns a filter on the selected forecasts


@dataclass(frozen=True)
class FinishedJob[SummaryT = Mapping[str, Any]]:
    """A job that succeeded, possibly under an earlier release."""

    request: Mapping[str, Any]
    summary: SummaryT
    load_table: Callable[[str], pl.DataFrame]


@dataclass(frozen=True)
class HubFile:
    """A submission file in the format that a hub accepts."""

    name: str
    content: bytes = field(repr=False)
    round: str
    recipe: str
    model_id: str
    omitted_task_count: int
    outlier_models: tuple[str, ...]
    warnings: tuple[str, ...]  # on omitted tasks, outliers and a `trained` ensemble that has lost to `equal`
    notes: tuple[str, ...]  # what was inferred from the published ensemble

    @property
    def n_bytes(self) -> int:
        return len(self.content)


@dataclass(frozen=True)
class HeadlineSection:
    """A paragraph of a headline, with an optional table."""

    text: str
    table: pl.DataFrame | None = None


@dataclass(frozen=True)
class BatchedRunner[OptionsT, SummaryT]:
    """Runs a job that cannot be partitioned on one batch of rounds at a time, to bound its memory."""

    is_applicable: Callable[[OptionsT], bool]  # takes the resolved options
    # Also returns the inventory of all batches.
    run: Callable[[OptionsT, Iterable[ForecastSelection], Runner], tuple[Result[SummaryT], Inventory]]


def _merge_single_part[SummaryT](_options: object, completed: CompletedParts[SummaryT]) -> Result[SummaryT]:
    (summary,) = completed.summaries
    return Result(summary, {})


@dataclass(frozen=True)
class JobKind[OptionsT, SummaryT]:
    """Callbacks and table definitions of one job kind.

    The call order is `resolve_options`, `plan_parts`, `run` on each part's selection, and `merge_parts`.
    A table is the concatenation of its parts' rows, so rows must not depend on the partitioning.
    """

    resolve_options: Callable[[OptionsT, Inventory], OptionsT]  # validates against the data and fills in defaults
    run: Callable[[OptionsT, ForecastSelection, Runner], Result[SummaryT]]
    tables: Mapping[str, StoredTableSpec]  # all tables that `run` or `merge_parts` returns
    build_headline: Callable[[FinishedJob[SummaryT]], list[HeadlineSection]]  # the short answer
    derived_tables: Mapping[str, DerivedTableSpec[Any, SummaryT]] = frozendict()
    excerpt_tables: Mapping[str, ExcerptTableSpec[SummaryT]] = frozendict()
    # Takes resolved options and loads no forecasts. Raises `InvalidInputError` if the job is infeasible.
    plan_parts: Callable[[OptionsT, TaskCounts, Hub, PartSize], list[JobPart]] = field(kw_only=True)
    suggest_cheaper_options: Callable[[OptionsT], str | None] = lambda _: None  # for jobs over the time limit
    # Returns the job summary and the tables that depend on all parts. Also called for single-part jobs.
    merge_parts: Callable[[OptionsT, CompletedParts[SummaryT]], Result[SummaryT]] = _merge_single_part
    scratch_tables: Mapping[str, StoredTableSpec] = frozendict()  # passed from `run` to `merge_parts` only
    batched_runner: BatchedRunner[OptionsT, SummaryT] | None = None
    # Builds the submission file for one round of the job's ensemble forecasts.
    build_submission: Callable[[FinishedJob[SummaryT], Hub, SubmissionOptions], HubFile] | None = None
    # Returns the job's ensembles for the tasks of a plot.
    build_plot_ensembles: Callable[[OptionsT, FinishedJob[SummaryT], PlotTasks], PlotEnsembles] | None = None


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]  # by relative path, which never escapes the bundle's directory
    warnings: list[str]


@dataclass(frozen=True)
class BundleKind[ConfigT: StrictModel]:
    """A job kind that reads a whole hub in one part, and produces files instead of tables.

    It runs only as a standing analysis with a reserved name. Its runs have no routes; its latest files are served.
    """

    config_type: type[ConfigT]
    build_bundle: Callable[[Hub, ConfigT, Runner], Bundle]


EXCLUSIONS_TABLE = StoredTableSpec("Each excluded forecast, with the reason.", ("output_type", "model_id"))


def get_output_specs(inventory: Inventory) -> set[OutputSpec | None]:
    """Return the distinct output specs of the selected targets and rounds; None stands for a missing spec."""
    config = inventory.config
    pairs = inventory.entries.select(config.entry_columns).drop("model_id").unique().iter_rows(named=True)
    target, round_ = config.target_column or "", config.round_column or ""
    return {config.get_output_spec(pair.get(target), pair.get(round_), pair["output_type"]) for pair in pairs}
