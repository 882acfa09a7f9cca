"""Plot data for one series of a job: its forecasts, ensembles and observations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import polars as pl

from hubscore.engine.hub.columns import ROUND_COLUMNS, TARGET_DATE_COLUMNS, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.hub.packed import create_empty_forecasts, unpack_forecasts
from hubscore.engine.jobs.kind import WEIGHTS_SCHEMA, FinishedJob, PlotEnsembles, PlotTasks
from hubscore.engine.jobs.registry import KINDS
from hubscore.engine.selection.matching import match_observations
from hubscore.engine.selection.predicates import filter_rows
from hubscore.engine.selection.selection import (
    ForecastSelection,
    NothingToScoreError,
    is_inventory_exact,
    select_forecasts,
    select_inventory,
)
from hubscore.schemas.errors import InvalidInputError, NotFoundError
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, PROBABILITY_TYPES, JobOptions, OutputType

MAX_PLOT_VALUES = 500_000
_ROUNDS_PER_BATCH = 8
_SERIES_SCHEMA = pl.Schema({"date": pl.Date, "value": pl.Float64})


def get_observed_series(
    hub: Hub, task: Mapping[str, Any], output_type: OutputType = "quantile", as_of: date | None = None
) -> pl.DataFrame:
    """Return the `date` and `value` of every observation of one series, such as a target in a location.

    These are the observations that jobs score against. Earlier dates come from the time series, because the oracle
    output often starts with the season.
    """
    observed = _match_series_observations(hub, task, output_type, as_of)
    if hub.observations.oracle.is_empty() or hub.observations.series.is_empty():
        return observed
    series_hub = replace(hub, read_observations=lambda: Observations(series=hub.observations.series))
    earlier = _match_series_observations(series_hub, task, output_type, as_of)
    return pl.concat([earlier.filter(pl.col("date") < observed["date"].min()), observed]) if len(observed) else earlier


def _match_series_observations(
    hub: Hub, task: Mapping[str, Any], output_type: OutputType, as_of: date | None
) -> pl.DataFrame:
    config, sources = hub.config, (hub.observations.oracle, hub.observations.series)
    date_strings = [rows[name].unique() for rows in sources if (name := config.find_date_column(rows.columns))]
    if not date_strings:
        return _SERIES_SCHEMA.to_frame()
    dates = pl.concat(date_strings).str.to_date("%F", strict=False).unique().drop_nulls().sort()
    types = create_empty_forecasts(config.columns).schema
    column = config.find_date_column(name for name in config.columns if name != config.round_column) or "date"
    tasks = dates.to_frame(column).with_columns(pl.lit(value, types[name]).alias(name) for name, value in task.items())
    # Observations that vary by horizon, such as changes since the round, do not form a single series.
    with suppress(InvalidInputError):
        matches = match_observations(tasks, hub, output_type, as_of).get_snapshot().unique("_task").sort("_task")
        return pl.DataFrame([dates.gather(matches["_task"]), matches["oracle_value"]], _SERIES_SCHEMA)
    return _SERIES_SCHEMA.to_frame()


def get_series_columns(config: HubConfig) -> list[str]:
    """Return the task columns that are constant within a time series: all except rounds, horizons and dates."""
    date_column = config.find_date_column(config.columns)
    temporal = {config.round_column, date_column, "horizon", *ROUND_COLUMNS, *TARGET_DATE_COLUMNS}
    return [name for name in get_task_columns(config.columns) if name not in temporal]


@dataclass(frozen=True)
class PlotSeries:
    """The series that a plot shows."""

    hub: Hub
    options: JobOptions
    predicates: Sequence[pl.Expr]  # from the request, on model and task columns
    task: dict[str, Any]  # value of each series column
    rounds: list[str] | None  # the rounds to plot; None if the hub has no round column
    choices: dict[str, list[Any]]

    @classmethod
    def from_predicates(cls, hub: Hub, options: JobOptions, predicates: Sequence[pl.Expr]) -> PlotSeries:
        """Select the first series that matches `predicates`, in the latest round with a matching forecast."""
        config, round_column = hub.config, hub.config.round_column
        needs_forecasts = options.n_last and not is_inventory_exact(hub, options)
        inventory = select_forecasts(hub, options).inventory if needs_forecasts else select_inventory(hub, options)
        candidates = inventory.filter_entries(*_select_predicates(predicates, config.entry_columns))
        rounds: list[str] = candidates.rounds.cast(pl.String).to_list()
        for batch in _split_rounds(rounds[::-1] if round_column else None, 1):
            forecasts = _load_rounds(hub, options, batch).forecasts
            if len(matches := filter_rows(forecasts, predicates)):
                break
        else:
            raise NotFoundError("the job has no forecast that matches these filters")
        task, choices = {}, {}
        for column in get_series_columns(config):
            values = matches[column].unique().sort(nulls_last=True)
            if len(values) > 1 and _select_predicates(predicates, [column]):
                raise InvalidInputError(f"{column}: a plot shows a single series; specify one value")
            task[column], choices[column] = values[0], forecasts[column].unique().sort(nulls_last=True).to_list()
            matches, forecasts = (rows.filter(pl.col(column).eq_missing(values[:1])) for rows in (matches, forecasts))
        for column in filter(None, [config.target_column]):
            choices[column] = inventory.entries[column].unique().sort(nulls_last=True).to_list()
        if round_column:
            choices[round_column] = inventory.rounds.to_list()
        if round_column and (round_predicates := _select_predicates(predicates, [round_column])):
            batch = inventory.filter_entries(*round_predicates).rounds.cast(pl.String).to_list()
        return cls(hub, options, predicates, task, batch, choices)

    def iter_task_batches(self) -> Iterator[PlotTasks]:
        """Yield the tasks to plot, in batches of rounds."""
        in_series = [pl.col(column).eq_missing(pl.lit(value)) for column, value in self.task.items()]
        config, task_columns = self.hub.config, get_task_columns(self.hub.config.columns)
        predicates = [*in_series, *_select_predicates(self.predicates, task_columns)]
        for batch in _split_rounds(self.rounds, _ROUNDS_PER_BATCH):
            selection = _load_rounds(self.hub, self.options, batch)
            forecasts = filter_rows(selection.forecasts, _select_predicates(in_series, [config.target_column or ""]))
            if len(tasks := filter_rows(forecasts, predicates).select(task_columns).unique()):
                yield PlotTasks(replace(selection, forecasts=forecasts, ignored=pl.DataFrame()), tasks)


def _split_rounds(rounds: list[str] | None, size: int) -> Sequence[list[str] | None]:
    return [None] if rounds is None else [rounds[start : start + size] for start in range(0, len(rounds), size)]


def _select_predicates(predicates: Sequence[pl.Expr], columns: Sequence[str]) -> list[pl.Expr]:
    return [predicate for predicate in predicates if set(predicate.meta.root_names()) <= set(columns)]


def _load_rounds(hub: Hub, options: JobOptions, rounds: list[str] | None) -> ForecastSelection:
    """Load the job's forecasts for `rounds`. The selection is empty if the job's filter matches none."""
    try:
        return select_forecasts(hub, options, rounds)
    except NothingToScoreError:
        return ForecastSelection(hub, create_empty_forecasts(hub.config.columns), options.output_type or "quantile")


@dataclass(frozen=True)
class JobPlot:
    """Plot data for one series, such as a target in a location. `date` is the target date."""

    output_type: OutputType
    task: dict[str, Any]
    choices: dict[str, list[Any]]  # available values of each series column and of the round column
    methods: dict[str, str]  # by ensemble
    forecasts: pl.DataFrame  # model_id, task columns, date, output_type, output_type_id, value, member
    ensemble: pl.DataFrame  # the same without `member`, and with the ensemble's name as model_id
    weights: pl.DataFrame  # ensemble, the task columns by which they vary, model_id, weight
    observed: pl.DataFrame  # date, output_type_id, value


def build_plot(hub: Hub, job: FinishedJob, predicates: Sequence[pl.Expr]) -> JobPlot:
    """Build a plot from `hub` at the job's revision. `predicates` select the series, rounds and models."""
    options: JobOptions = JOB_REQUEST_ADAPTER.validate_python(job.request)
    config, output_type = hub.config, job.summary["output_type"]
    build_ensembles = KINDS[options.kind].build_plot_ensembles
    series, forecasts, ensembles, tasks, count = PlotSeries.from_predicates(hub, options, predicates), [], [], [], 0
    for batch in series.iter_task_batches():
        packed = batch.filter_rows(filter_rows(batch.selection.forecasts, _select_predicates(predicates, ["model_id"])))
        if (count := count + int(packed["value"].list.len().sum())) > MAX_PLOT_VALUES:
            raise InvalidInputError(
                f"the plot exceeds {MAX_PLOT_VALUES:,} values; request fewer rounds or filter by model_id"
            )
        ensembles.append(build_ensembles(options, job, batch) if build_ensembles else PlotEnsembles())
        forecasts.append(unpack_forecasts(packed))
        tasks.append(batch.tasks)
    rows = _add_target_dates(pl.concat(forecasts), config)
    values = [_add_target_dates(part.values, config) for part in ensembles if part.values is not None]
    weights = pl.concat([part.weights for part in ensembles], how="diagonal").unique(maintain_order=True)
    labels = [name for name in get_task_columns(config.columns) if name in weights and name not in WEIGHTS_SCHEMA]
    members = weights.filter(pl.col("weight") > 0).select("model_id", *labels, _member=True).unique()
    rows = rows.join(members, ["model_id", *labels], "left", nulls_equal=True, maintain_order="left")
    return JobPlot(
        output_type,
        series.task,
        series.choices,
        {name: method for part in ensembles for name, method in part.methods.items()},
        rows.with_columns(member=pl.col("_member").fill_null(False)).drop("_member"),
        pl.concat(values) if values else rows.drop("_member").clear(),
        weights.select("ensemble", *labels, "model_id", "weight"),
        _get_plot_observations(hub, options, output_type, series.task, pl.concat(tasks)),
    )


def _add_target_dates(rows: pl.DataFrame, config: HubConfig) -> pl.DataFrame:
    """Add target dates to model output, and sort it in drawing order."""
    tasks = [name for name in get_task_columns(config.columns) if name != "date"]
    rows = rows.with_columns(date=config.get_target_dates(rows))
    rows = rows.select("model_id", *tasks, "date", "output_type", "output_type_id", "value")
    order = filter(None, ("model_id", config.round_column, "date", "horizon" if "horizon" in tasks else None))
    return rows.sort(list(dict.fromkeys(order)), maintain_order=True)


def _get_plot_observations(
    hub: Hub, options: JobOptions, output_type: OutputType, task: dict[str, Any], tasks: pl.DataFrame
) -> pl.DataFrame:
    """Return the observations of the plotted tasks and, for numeric output types, the rest of their series."""
    tasks = tasks.sort(tasks.columns)
    snapshot = match_observations(tasks, hub, output_type, options.as_of).get_snapshot()
    matches = snapshot.sort("_task", maintain_order=True)
    dates = hub.config.get_target_dates(tasks).gather(matches["_task"])
    observed = matches.select(date=dates, output_type_id="output_type_id", value="oracle_value")
    observed = observed.unique(maintain_order=True)
    if output_type not in PROBABILITY_TYPES:
        other_dates = get_observed_series(hub, task, output_type, options.as_of).join(observed, "date", "anti")
        observed = pl.concat([observed, other_dates], how="diagonal")
    return observed.sort("date", maintain_order=True)
