"""Hub configuration: all hub state other than forecasts and observations."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import cached_property, lru_cache
from typing import Any, TypedDict

import polars as pl
from pydantic import ValidationError

from hubscore.engine.combination.combine import parse_method
from hubscore.engine.hub.columns import (
    ROUND_COLUMNS,
    ROUND_ID,
    TARGET_DATE_COLUMNS,
    ColumnType,
    format_value,
    get_natural_sort_key,
    get_task_columns,
    is_iso_date,
    widen_type,
)
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.engine.hub.round_fits import FitKey, RoundFit, StoredRound
from hubscore.engine.hub.rules import HubRules
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import AggFun, EnsembleFun, EnsembleMethod, OutputType
from hubscore.schemas.tasks import TargetDataFile
from hubscore.schemas.validation import ValidationSettings

Designation = bool | list[str]  # membership for all targets, or the targets for which the model is a member
# Arrays in JSON: the first revision in effect, the designation and, optionally, the round that was then the latest.
DesignationHistory = Sequence[tuple[int, Designation] | tuple[int, Designation, str]]
MemberLists = dict[str, list[list[str | None]]]  # [target, model_id] pairs by round; a null target means all
_MIN_DEADLINE_DAYS, _MAX_DEADLINE_DAYS = -60, 6  # relative to the round's date
_TIME_UNITS = {"day": "d", "week": "w", "month": "mo"}


class EnsembleSettings(TypedDict, total=False):
    """The configured fields of `PublishedEnsemble`."""

    model_id: str
    ensemble_fun: EnsembleFun
    agg_fun: AggFun


class InferredSettings(TypedDict, total=False):
    """The baseline and published ensemble that `ensemble_inference` derives from the forecasts. Keys are stored."""

    baseline: str
    model_id: str
    output_type: OutputType  # the ensemble's main output type
    methods: dict[OutputType, list[Any]]  # [ensemble_fun, agg_fun], for each output type that a method reproduces
    left_out: list[str]  # the designated baseline, if the ensemble omits it
    agreement: float  # the fraction of its values, over all rounds, that the members reproduce
    round: str | None  # its latest round
    rounds: dict[str, StoredRound]  # oldest first; the key is empty in a hub without rounds


@lru_cache(maxsize=16)
def _parse_rules(tasks_json: str) -> HubRules:
    """Cached, because every request and job constructs a new `HubConfig`."""
    return HubRules(json.loads(tasks_json))


@dataclass(frozen=True)
class HubConfig:
    """A hub's settings and column layout. Every field is JSON-serializable."""

    tasks: dict[str, Any] | None = None  # tasks.json
    non_members: Sequence[str] = field(default_factory=list)
    columns: Mapping[str, ColumnType] = field(default_factory=dict)  # empty until the hub has forecasts
    round_column: str | None = None
    named_target_column: str | None = None  # set only if the column is not named `target`
    target_data: dict[str, Any] | None = None  # target-data.json
    validation: dict[str, Any] = field(default_factory=dict)  # a `ValidationSettings`
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # metadata by model_id
    ensemble: EnsembleSettings = field(default_factory=EnsembleSettings)
    baseline: str | None = None
    ignore: Sequence[Mapping[str, Any]] = field(default_factory=list)
    designations: Mapping[str, DesignationHistory] = field(default_factory=dict)  # by model_id
    member_lists: MemberLists = field(default_factory=dict)
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # display names by column and value
    found: InferredSettings = field(default_factory=InferredSettings)
    evaluation: Mapping[str, Any] = field(default_factory=dict)  # the configured fields of `EvaluationSettings`

    @cached_property
    def rules(self) -> HubRules:
        return _parse_rules(json.dumps(self.tasks))

    @cached_property
    def target_data_rules(self) -> TargetDataFile:
        try:
            return TargetDataFile.model_validate(self.target_data or {})
        except ValidationError as error:
            raise InvalidInputError.from_pydantic(error, "target_data") from None

    @cached_property
    def validation_settings(self) -> ValidationSettings:
        return ValidationSettings.model_validate(self.validation)

    def validate(self) -> None:
        """Raise `InvalidInputError` if tasks.json or target-data.json is invalid."""
        self.rules.validate()
        _ = self.target_data_rules

    @property
    def target_column(self) -> str | None:
        name = self.named_target_column or "target"
        return name if name in self.columns else None

    @property
    def entry_columns(self) -> list[str]:
        """The key columns of an inventory entry."""
        return ["model_id", *filter(None, (self.round_column, self.target_column)), "output_type"]

    def get_declared_type(self, name: str) -> ColumnType | None:
        return "date" if name == self.target_data_rules.date_col else self.rules.get_declared_type(name)

    def get_column_type(self, name: str) -> ColumnType | None:
        return self.columns.get(name) or self.get_declared_type(name)

    def get_submission_columns(self, round_: object) -> list[str]:
        """Return the task columns of a round's submission files."""
        if not self.rules.rounds:
            return get_task_columns(self.columns)
        entry = self.rules.rounds[self.rules.round_indices.get(str(round_), -1)]
        return list(dict.fromkeys(name for task in entry.model_tasks for name in task.task_ids))

    def get_output_spec(
        self, target: object, round_: object, output_type: str, model_task: int = 0
    ) -> OutputSpec | None:
        target_name, round_id = (None if value is None else format_value(value) for value in (target, round_))
        return self.rules.get_output_spec(target_name, round_id, output_type, model_task)

    def get_round_date(self, round_: object) -> date | None:
        """Return the date by which a round's forecasts were issued, if known."""
        text = str(round_)
        return date.fromisoformat(text) if is_iso_date(text) else self.rules.get_named_round_date(text)

    def get_round_deadline(self, round_: object) -> date | None:
        """Return the end of the round's submission window, or else its date.

        A window that stays open for a week after the round's date admits retrospective forecasts. It is no deadline.
        """
        round_date, rounds = self.get_round_date(round_), self.rules.rounds
        if not (round_date and rounds):
            return round_date
        end = rounds[self.rules.round_indices.get(str(round_), -1)].submissions_due.end
        offset = (date.fromisoformat(str(end)) - round_date).days if is_iso_date(str(end)) else end
        is_deadline = isinstance(offset, int) and _MIN_DEADLINE_DAYS <= offset <= _MAX_DEADLINE_DAYS
        return round_date + timedelta(int(offset or 0) * is_deadline)

    def sort_rounds(self, rounds: pl.Series) -> pl.Series:
        """Sort distinct, typed rounds chronologically.

        Named rounds sort by date if all have one, then by position in tasks.json. Names that differ only in a
        number sort by that number.
        """
        if rounds.dtype != pl.String:
            return rounds.sort()
        index_by_stem: dict[str, int] = {}
        for name, index in self.rules.round_indices.items():
            index_by_stem.setdefault(re.sub("[0-9]+", "", name), index)
        dates = {name: self.get_round_date(name) for name in rounds}
        all_dated = all(dates.values())

        def get_sort_key(name: str) -> tuple[Any, ...]:
            index = index_by_stem.get(re.sub("[0-9]+", "", name), -1)
            return dates[name] if all_dated else None, index, get_natural_sort_key(name)

        return pl.Series(rounds.name, sorted(rounds, key=get_sort_key), pl.String)

    def find_date_column(self, names: Iterable[str]) -> str | None:
        """Return the target date column among `names`, for forecasts or observations."""
        present = set(names)
        return next((n for n in (self.target_data_rules.date_col, *TARGET_DATE_COLUMNS, "date") if n in present), None)

    def get_origin_dates(self, tasks: pl.DataFrame) -> pl.Series:
        """Return the date that each task's horizon is relative to, or null if there is none."""
        names = dict.fromkeys([self.round_column or "", *self.rules.round_variables, *ROUND_COLUMNS])
        candidates = [pl.col(name) for name in names if tasks.schema.get(name) == pl.Date]
        if self.round_column and tasks.schema.get(self.round_column) == pl.String:
            date_by_round = {name: self.get_round_date(name) for name in tasks[self.round_column].unique()}
            candidates.append(pl.col(self.round_column).replace_strict(date_by_round, return_dtype=pl.Date))
        return tasks.select(origin=pl.coalesce(*candidates, pl.repeat(None, pl.len(), dtype=pl.Date))).to_series()

    def get_target_dates(self, tasks: pl.DataFrame) -> pl.Series:
        """Return each task's target date, defaulting to its origin date plus `horizon` time units of the target."""
        column = self.find_date_column(name for name in tasks.columns if name != self.round_column)
        if column and tasks.schema[column] in (pl.Date, pl.String):
            dates = tasks[column] if tasks.schema[column] == pl.Date else tasks[column].str.to_date("%F", strict=False)
        else:
            dates = pl.Series(dtype=pl.Date).clear(len(tasks))
        if not dates.has_nulls() or tasks.schema.get("horizon") != pl.Int64:
            return dates
        targets = tasks.get_column(self.target_column or "", default=dates.clear(len(dates))).cast(pl.String)
        get_metadata = self.rules.get_target_metadata
        units = {name: _TIME_UNITS.get(get_metadata(name).time_unit or "") for name in targets.unique()}
        horizons = tasks["horizon"].clip(-50_000, 50_000).cast(pl.String)
        offsets = horizons + targets.replace_strict(units, return_dtype=pl.String)
        return dates.fill_null(self.get_origin_dates(tasks).dt.offset_by(offsets))

    @property
    def published_model(self) -> str | None:
        """The model_id of the hub's published ensemble."""
        return self.ensemble.get("model_id") or self.found.get("model_id")

    @property
    def baseline_model(self) -> str | None:
        return self.baseline or self.found.get("baseline")

    @cached_property
    def round_fits(self) -> dict[str, dict[FitKey, RoundFit]]:
        rounds = self.found.get("rounds", {}).items()
        return {round_: {fit.key: fit for fit in map(RoundFit._make, item["fits"])} for round_, item in rounds}

    @property
    def published_fits(self) -> list[tuple[str, RoundFit]]:
        """The round and fit of each ensemble that the hub published, oldest first."""
        return [(round_, fit) for round_, fits in self.round_fits.items() for fit in fits.values() if fit.value_count]

    @property
    def configured_method(self) -> EnsembleMethod | None:
        ensemble_fun, agg_fun = self.ensemble.get("ensemble_fun"), self.ensemble.get("agg_fun")
        return parse_method(ensemble_fun, agg_fun) if ensemble_fun or agg_fun else None

    def get_published_method(
        self, output_type: OutputType | None = None, target: str | None = None, round_: str | None = None
    ) -> EnsembleMethod | None:
        """Return the published ensemble's method: configured, else that of `target` in `round_`, else the current."""
        if self.configured_method:
            return self.configured_method
        methods, main_type = self.found.get("methods", {}), self.found.get("output_type", "quantile")
        stored = methods.get(output_type if output_type in methods else main_type)
        current = parse_method(*stored) if stored else None
        fit = self.round_fits.get(round_, {}).get((target, output_type or main_type)) if round_ else None
        return fit.methods[0] if fit and fit.methods and current not in fit.methods else current

    def resolve_method(
        self,
        ensemble_fun: EnsembleFun | None,
        agg_fun: AggFun | None,
        output_type: OutputType,
        default: EnsembleMethod | None = None,
    ) -> EnsembleMethod:
        """Validate a job's method options. If it sets neither, return `default`, or else the hub's current method."""
        method = parse_method(ensemble_fun, agg_fun)
        is_pool = method == "linear_pool"
        if is_pool and output_type == "median":
            raise InvalidInputError("ensemble_fun: medians do not determine a linear_pool. Use simple_ensemble")
        if agg_fun not in (None, "mean") and (is_pool or output_type == "sample"):
            reason = "linear_pool, which is a mixture" if is_pool else "samples, which are always pooled"
            raise InvalidInputError(f"agg_fun: {agg_fun} does not apply to {reason}")
        if ensemble_fun or agg_fun or output_type == "sample":
            return method
        default = default or self.get_published_method(output_type)
        return default if default and (default, output_type) != ("linear_pool", "median") else method

    def find_round_column(self, names: Sequence[str]) -> str | None:
        """Return the round column for forecasts with the task columns `names`."""
        if self.columns and self.round_column in (*names, ROUND_ID if self.rules.rounds else ""):
            return self.round_column
        return self.rules.round_column or next((name for name in (ROUND_ID, *ROUND_COLUMNS) if name in names), None)

    def merge_columns(self, columns: Mapping[str, ColumnType], file: str | None = None) -> HubConfig:
        """Return the config after adding forecasts with these task columns; raise if they are incompatible."""
        round_column, rules = self.find_round_column(list(columns)), self.rules
        if not self.columns:
            return self.with_columns(columns, round_column)
        # The columns that tasks.json lists are checked per round, when a file is read.
        listed = {*rules.allowed_values, *rules.derived_columns}
        missing = sorted(self.columns.keys() - columns.keys() - listed)
        extra = sorted(columns.keys() - self.columns.keys() - listed)
        details = [f"missing column {name}, which the hub's forecasts have" for name in missing]
        details += [f"column {name} is not in the hub's forecasts, so no task would match" for name in extra]
        if round_column != self.round_column:
            details.append(f"the hub's round column is {self.round_column or 'none'} and cannot change")
        if details:
            raise InvalidInputError.from_details(details, file)
        merged = {name: widen_type(self.columns.get(name, "empty"), type_) for name, type_ in columns.items()}
        return replace(self, columns={**self.columns, **merged})

    def with_columns(self, columns: Mapping[str, ColumnType], round_column: str | None) -> HubConfig:
        """Return the config with this column layout, and the target column that tasks.json defines."""
        target = None if self.rules.target_column == "target" else self.rules.target_column
        return replace(self, columns=dict(columns), round_column=round_column, named_target_column=target)

    def clear_columns(self) -> HubConfig:
        """Return the config after all forecasts are withdrawn, so the next upload may have different columns."""
        return replace(self, columns={}, round_column=None, named_target_column=None)
