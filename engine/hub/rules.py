"""The rounds, targets, task columns and output types declared in a hub's tasks.json."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from hubscore.engine.arrays import Ints
from hubscore.engine.hub.columns import (
    ROUND_COLUMNS,
    ROUND_ID,
    TARGET_DATE_COLUMNS,
    ColumnType,
    format_value,
    infer_type_from_name,
    infer_type_from_values,
    is_iso_date,
)
from hubscore.engine.hub.model_tasks import RoundRules, format_task_column
from hubscore.engine.hub.output_spec import OutputSpec
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.tasks import ListedValue, ModelTask, OutputRules, RoundDefinition, TargetMetadata, TasksFile

_LATEST_SCHEMA_VERSION = 6
_COMPOSITION_NAME_PATTERN = re.compile("clade|variant|lineage|strain|type|pathogen|categor", re.IGNORECASE)


@dataclass(frozen=True)
class TargetEntry:
    """One target of one model task."""

    round_index: int
    name: str | None  # value of the target column; None matches any target
    task: ModelTask
    metadata: TargetMetadata


class HubRules:
    """A parsed tasks.json; empty for a hub without one."""

    def __init__(self, tasks: Mapping[str, Any] | None) -> None:
        try:
            self.file = None if tasks is None else TasksFile.model_validate(tasks)
        except ValidationError as error:
            raise InvalidInputError.from_pydantic(error, "tasks") from None
        self.rounds: list[RoundDefinition] = self.file.rounds if self.file else []
        self.model_tasks = [task for round_ in self.rounds for task in round_.model_tasks]
        self._specs: dict[tuple[str | None, int | None, str, int], OutputSpec | None] = {}
        self._round_rules: dict[int, RoundRules] = {}

    @cached_property
    def listed_values(self) -> dict[str, list[ListedValue]]:
        values: dict[str, list[ListedValue]] = {}
        for task in self.model_tasks:
            for name, declared in task.task_ids.items():
                values.setdefault(name, []).extend(declared.all_values)
        return values

    @cached_property
    def allowed_values(self) -> dict[str, set[str]]:
        """The values that tasks.json lists for each task column, as text."""
        return {name: set(map(format_value, values)) for name, values in self.listed_values.items()}

    @cached_property
    def categories(self) -> set[str]:
        """The categories of all pmf outputs."""
        pmfs = (task.output_type["pmf"] for task in self.model_tasks if "pmf" in task.output_type)
        return {id_ for pmf in pmfs for id_ in OutputSpec.from_rules("pmf", [(pmf, TargetMetadata())]).allowed}

    @cached_property
    def listed_labels(self) -> set[str]:
        """Every printable text that tasks.json lists as a task value or an output type id."""
        ids = (output.output_type_id.all_values for task in self.model_tasks for output in task.output_type.values())
        values = (value for listed in (*self.listed_values.values(), *ids) for value in listed)
        return {value for value in values if isinstance(value, str) and value.isprintable()}

    def is_nullable(self, name: str) -> bool:
        """Return whether some model task lists no value for column `name`."""
        return any(name not in task.task_ids or not task.task_ids[name].all_values for task in self.model_tasks)

    def get_declared_type(self, name: str) -> ColumnType | None:
        """Return the type that tasks.json or the column name requires, if any."""
        values = self.listed_values.get(name)
        if name in self.derived_columns:
            return "text"
        if not values or infer_type_from_name(name) == "text":
            return infer_type_from_name(name)
        if all(isinstance(value, bool) for value in values):
            return "logical"
        inferred = infer_type_from_values(self.allowed_values[name])
        if not any(isinstance(value, str | bool) for value in values):
            return "integer" if inferred == "integer" else "decimal"
        return "text" if inferred == "integer" and name != "horizon" else inferred

    @cached_property
    def round_variables(self) -> list[str]:
        """The task columns that supply round ids."""
        return list(dict.fromkeys(round_.round_id for round_ in self.rounds if round_.round_id_from_variable))

    @cached_property
    def round_column(self) -> str | None:
        """The column that contains every round's id, or the derived `round_id` if no single column does."""
        if len(self.round_variables) == 1 and all(round_.round_id_from_variable for round_ in self.rounds):
            return self.round_variables[0]
        return ROUND_ID if self.rounds else None

    @cached_property
    def target_keys(self) -> list[str]:
        """The task columns that identify a row's target."""
        keys = (key for task in self.model_tasks for meta in task.target_metadata for key in meta.target_keys or ())
        return [key for key in dict.fromkeys(keys) if key in self.allowed_values] or ["target"]

    @cached_property
    def target_column(self) -> str:
        """The single target key or, if there are several, a derived column with each row's `target_id`."""
        if len(self.target_keys) == 1:
            return self.target_keys[0]
        return "target_id" if "target" in self.allowed_values else "target"

    @cached_property
    def derived_columns(self) -> list[str]:
        """The task columns that hubscore adds to those in tasks.json."""
        added = [ROUND_ID] * (self.round_column == ROUND_ID) + [self.target_column] * (len(self.target_keys) > 1)
        return [name for name in added if name not in self.allowed_values]

    @cached_property
    def round_indices(self) -> dict[str, int]:
        """For each round id, the index of its entry in `rounds`."""
        return {round_id: index for index in range(len(self.rounds)) for round_id in self.list_round_ids(index)}

    def list_round_ids(self, index: int) -> set[str]:
        round_ = self.rounds[index]
        return _get_round_values(round_, round_.round_id) if round_.round_id_from_variable else {round_.round_id}

    def get_named_round_date(self, round_id: str) -> date | None:
        """Return the round's only origin date, or else its submission deadline."""
        if round_id not in self.round_indices:
            return None
        round_ = self.rounds[self.round_indices[round_id]]
        origins = (_get_round_values(round_, name) for name in ROUND_COLUMNS)
        dates = [*(min(dates) for dates in origins if len(dates) == 1), str(round_.submissions_due.end)]
        return next((date.fromisoformat(day) for day in dates if is_iso_date(day)), None)

    def build_round_expr(self, columns: Iterable[str]) -> pl.Expr:
        """Build an expression for the only round that lists a row's text values; if none does, its round variable."""
        present = set(columns)
        ids = []
        for round_ in self.rounds:
            if round_.round_id in present or not round_.round_id_from_variable:
                matches = pl.any_horizontal(_build_task_predicate(task, present) for task in round_.model_tasks)
                round_id = pl.col(round_.round_id) if round_.round_id_from_variable else pl.lit(round_.round_id)
                ids.append(pl.when(matches).then(round_id))
        round_ids = pl.concat_list(pl.lit(None, pl.String), *ids).list.drop_nulls().list.unique()
        fallback = pl.coalesce(*(name for name in self.round_variables if name in present), pl.lit(None, pl.String))
        match_count = round_ids.list.len()
        return pl.when(match_count == 1).then(round_ids.list.first()).when(match_count == 0).then(fallback)

    def build_target_expr(self, columns: Iterable[str]) -> pl.Expr:
        """Build an expression for the `target_id` of a row's text target keys. Unlisted keys are concatenated."""
        present, ids = set(columns), []
        for entry in self.targets:
            if (keys := entry.metadata.target_keys) and present.issuperset(keys):
                matches = pl.all_horizontal(pl.col(name) == format_value(value) for name, value in keys.items())
                ids.append(pl.when(matches).then(pl.lit(entry.name, pl.String)))
        key_values = [pl.col(name) for name in self.target_keys if name in present] or [pl.lit("unknown")]
        return pl.coalesce(*ids, pl.concat_str(key_values, separator=" ", ignore_nulls=True))

    @cached_property
    def targets(self) -> list[TargetEntry]:
        entries = []
        for index, round_ in enumerate(self.rounds):
            for task in round_.model_tasks:
                by_name = {self._get_target_name(meta): meta for meta in task.target_metadata}
                listed = task.task_ids[self.target_column].all_values if self.target_column in task.task_ids else []
                names: list[str | None] = list(dict.fromkeys([*filter(None, by_name), *map(format_value, listed)]))
                for name in names or [None]:
                    metadata = by_name.get(name) or by_name.get(None) or TargetMetadata()
                    entries.append(TargetEntry(index, name, task, metadata))
        return entries

    def _get_target_name(self, metadata: TargetMetadata) -> str | None:
        keys = metadata.target_keys or {}
        if len(self.target_keys) > 1:
            return metadata.target_id if keys else None
        return format_value(keys[self.target_column]) if self.target_column in keys else None

    def get_target_metadata(self, target: str | None) -> TargetMetadata:
        """Return the target's metadata from the latest round that has the target."""
        matches = (entry.metadata for entry in reversed(self.targets) if entry.name in (target, None))
        return next(matches, TargetMetadata())

    def get_round_rules(self, round_id: str) -> RoundRules | None:
        """Return the rules of a submission file for `round_id`, or None if tasks.json does not list that round."""
        index = self.round_indices.get(round_id)
        return None if index is None else self._get_round_rules_at(index)

    def _get_round_rules_at(self, index: int) -> RoundRules:
        if index not in self._round_rules:
            assert self.file
            version = re.search(r"/v([0-9]+)\.", self.file.schema_version or "")
            major_version = int(version[1]) if version else _LATEST_SCHEMA_VERSION
            derived = self.file.derived_task_ids or ()
            self._round_rules[index] = RoundRules.from_definition(self.rounds[index], derived, major_version)
        return self._round_rules[index]

    def _find_entries(self, target: str | None, round_id: str | None, output_type: str | None) -> list[TargetEntry]:
        """Return the target's entries in round `round_id` if that lists the target, else in the latest that does."""
        entries = [entry for entry in self.targets if entry.name in (target, None)]
        entries = [entry for entry in entries if output_type is None or output_type in entry.task.output_type]
        indices, index = [entry.round_index for entry in entries], self.round_indices.get(round_id or "")
        index = index if index in indices else max(indices, default=None)
        return [entry for entry in entries if entry.round_index == index]

    def get_output_spec(
        self, target: str | None, round_id: str | None, output_type: str, model_task: int = 0
    ) -> OutputSpec | None:
        """Return the spec of a target in a round. `model_task` is from `find_model_tasks`; 0 gives their union."""
        key = target, self.round_indices.get(round_id or ""), output_type, model_task
        if key not in self._specs:
            entries = self._find_entries(target, round_id, output_type)
            entries = entries[model_task - 1 : model_task] if model_task else entries
            declared = [(entry.task.output_type[output_type], entry.metadata) for entry in entries]
            self._specs[key] = OutputSpec.from_rules(output_type, declared) if declared else None
        return self._specs[key]

    @cached_property
    def split_output_types(self) -> set[str]:
        """The output types whose rules differ between the model tasks of one target in one round."""
        first_rules: dict[tuple[int, str | None, str], OutputRules] = {}
        split = set()
        for entry in self.targets:
            for output_type, rules in entry.task.output_type.items():
                if first_rules.setdefault((entry.round_index, entry.name, output_type), rules) != rules:
                    split.add(output_type)
        return split

    def find_model_tasks(self, tasks: pl.DataFrame, output_type: str) -> Ints:
        """Return each task's model task, numbered from 1 among those of its target, round and `output_type`.

        It is 0 if those model tasks have equal rules, or if none lists the task. Only the columns in which they differ
        are compared, so the tasks of seasons that tasks.json no longer lists are still found.
        """
        numbers = np.zeros(len(tasks), np.int64)
        if output_type not in self.split_output_types:
            return numbers
        names = self.target_column, self.round_column or ""
        target_label, round_label = (pl.col(name) if name in tasks else pl.lit(None) for name in names)
        texts = pl.DataFrame(list(map(format_task_column, tasks))).with_row_index("_row")
        for (target, round_id), rows in texts.group_by(_target=target_label, _round=round_label):
            entries = self._find_entries(target, round_id, output_type)
            if all(
                entry.task.output_type[output_type] == entries[0].task.output_type[output_type] for entry in entries
            ):
                continue
            rules = self._get_round_rules_at(entries[0].round_index)
            by_definition = dict(zip(map(id, rules.definition.model_tasks), rules.model_tasks, strict=True))
            candidates = [by_definition[id(entry.task)] for entry in entries]
            columns = [name for name in rules.key_columns if name in rows and name not in TARGET_DATE_COLUMNS]
            columns = [name for name in columns if len({task.allowed[name] for task in candidates}) > 1]
            for number, task in reversed(list(enumerate(candidates, 1))):
                numbers[rows.filter(task.build_predicate(columns))["_row"].to_numpy()] = number
        return numbers

    def find_composition_columns(self, target: str | None, round_id: str | None) -> tuple[str, ...]:
        """Return the task columns over which a compositional target's values may sum to 1, the most likely first.

        tasks.json does not name the column. The result is empty for other targets, and for one that has only pmfs.
        """
        for entry in self._find_entries(target, round_id, None):
            if entry.metadata.target_type == "compositional" and entry.task.output_type.keys() - {"pmf"}:
                sample = entry.task.output_type.get("sample")
                compound = (sample and sample.output_type_id_params.compound_taskid_set) or ()
                excluded = {*self.round_variables, *self.target_keys, *compound, "horizon"}
                names = [name for name, ids in entry.task.task_ids.items() if len(ids.all_values) > 1]
                names = [name for name in names if name not in excluded and self.get_declared_type(name) != "date"]
                return tuple(sorted(names, key=lambda n: (not _COMPOSITION_NAME_PATTERN.search(n), n == "location")))
        return ()

    def validate(self) -> None:
        """Raise `InvalidInputError` for invalid output type ids, such as a quantile level of 50."""
        for entry in self.targets:
            for output_type, rules in entry.task.output_type.items():
                OutputSpec.from_rules(output_type, [(rules, entry.metadata)])


def _get_round_values(round_: RoundDefinition, column: str) -> set[str]:
    declared = (task.task_ids[column] for task in round_.model_tasks if column in task.task_ids)
    return {format_value(value) for values in declared for value in values.all_values}


def _build_task_predicate(task: ModelTask, columns: set[str]) -> pl.Expr:
    """Build a predicate for whether a model task lists all of a row's values."""
    listed = {name: list(map(format_value, ids.all_values)) for name, ids in task.task_ids.items() if ids.all_values}
    checks = (pl.col(name).is_in(values) if name in columns else pl.lit(False) for name, values in listed.items())
    return pl.all_horizontal(True, *checks).fill_null(False)
