"""The check `valid_config`: contradictions within a tasks.json that parses."""

from collections.abc import Iterator
from typing import get_args

from hubscore.engine.hub.columns import is_iso_date
from hubscore.engine.hub.rules import HubRules
from hubscore.schemas.options import OutputType
from hubscore.schemas.tasks import ModelTask, RoundDefinition


def iter_config_errors(rules: HubRules) -> Iterator[str]:
    """Yield each contradiction, with its path in tasks.json."""
    if not rules.file:
        yield "the hub has no tasks.json"
        return
    for name in rules.file.derived_task_ids or ():
        if name not in rules.allowed_values:
            yield f"tasks.json: derived_task_ids has {name!r}, which is not a task id"
    first_indices: dict[str, int] = {}
    for index, round_ in enumerate(rules.rounds):
        errors = list(_iter_round_errors(round_))
        round_ids = sorted(rules.list_round_ids(index))
        if repeated := [id_ for id_ in round_ids if first_indices.setdefault(id_, index) != index]:
            errors.append(f"round id {repeated[0]!r} is also in rounds[{first_indices[repeated[0]]}]")
        yield from (f"tasks.json, rounds[{index}]: {error}" for error in errors)


def _iter_round_errors(round_: RoundDefinition) -> Iterator[str]:
    columns, window = {name for task in round_.model_tasks for name in task.task_ids}, round_.submissions_due
    if round_.round_id_from_variable and not all(round_.round_id in task.task_ids for task in round_.model_tasks):
        yield f"round_id is {round_.round_id!r}, which is not a task id of every model task"
    for name in {*(round_.derived_task_ids or ()), *filter(None, [window.relative_to])} - columns:
        yield f"{name!r} is not a task id"
    for bound in (window.start, window.end):
        if bound is not None and not (isinstance(bound, int) if window.relative_to else is_iso_date(str(bound))):
            yield f"submissions_due has {bound!r}; expected {'a number of days' if window.relative_to else 'a date'}"
    for index, task in enumerate(round_.model_tasks):
        yield from (f"model_tasks[{index}]: {error}" for error in _iter_model_task_errors(task))


def _iter_model_task_errors(task: ModelTask) -> Iterator[str]:
    for metadata in task.target_metadata:
        for name, value in (metadata.target_keys or {}).items():
            if name not in task.task_ids or value not in task.task_ids[name].all_values:
                yield f"target_keys has {name} {value!r}, which task_ids does not list"
    for output_type, output in task.output_type.items():
        samples, value_rules = output.output_type_id_params, output.value
        if output_type not in get_args(OutputType):
            yield f"{output_type!r} is not an output type"
        if value_rules.type not in (None, "double", "integer", "numeric"):
            yield f"the {output_type} value type is {value_rules.type!r}; expected double or integer"
        for name in set(samples.compound_taskid_set or ()) - task.task_ids.keys():
            yield f"compound_taskid_set has {name!r}, which is not a task id"
        ranges = (
            (value_rules.minimum, value_rules.maximum),
            (samples.min_samples_per_task, samples.max_samples_per_task),
        )
        for low, high in ranges:
            if low is not None and high is not None and low > high:
                yield f"{output_type} has a minimum, {low:g}, above its maximum, {high:g}"
