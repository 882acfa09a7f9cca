"""The rules by which tasks.json decides a model output file's columns and rounds."""

import numpy as np
import polars as pl

from hubscore.engine.hub.columns import ROUND_COLUMNS, ROUND_ID, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.table_validator import TableValidator


def drop_unlisted_columns(table: TableValidator, pushed: bool) -> None:
    """Drop the columns that neither tasks.json nor the hub has; reject the file if they distinguish rows."""
    config, rules = table.config, table.config.rules
    known = {*rules.allowed_values, *rules.derived_columns, *config.columns}
    unlisted = [name for name in get_task_columns(table.text) if name not in known]
    if not rules.rounds:
        # The hubverse's cloud copy repeats the round as `round_id`.
        repeats = (table.text[name].labels for name in ROUND_COLUMNS if name != ROUND_ID and name in table.text)
        unlisted = [ROUND_ID] if pushed and ROUND_ID in unlisted and table.text[ROUND_ID].labels in repeats else []
    if not unlisted:
        return
    others = [name for name in table.text if name not in unlisted]
    varying = [name for name in unlisted if len(table.text[name].labels) > 1]
    if varying and (row_count := _count_distinct_rows(table, others)) < table.row_count:
        names = next(([n] for n in varying if _count_distinct_rows(table, [*others, n]) > row_count), [])
        if names:
            table.reject_file(f"column {names[0]} distinguishes rows, but tasks.json does not list it")
    for name in unlisted:
        del table.text[name]
        if name != ROUND_ID:
            table.add_warning("tasks.json does not list this column, so it was dropped", name)


def _count_distinct_rows(table: TableValidator, names: list[str]) -> int:
    return len(np.unique(table.build_row_keys(names)))


def is_unlisted_round(config: HubConfig, round_: str) -> bool:
    """Return whether tasks.json omits `round_`, though it is later than the first listed: not an old season."""
    listed = config.rules.round_indices
    return bool(listed) and round_ not in listed and config.sort_rounds(pl.Series([*listed, round_]))[0] != round_


def check_listed_rounds(table: TableValidator, round_column: str | None) -> None:
    """Flag the rows of unlisted rounds, and reject the file if it lacks a task column of one of its rounds."""
    config, rules = table.config, table.config.rules
    if not (rules.rounds and round_column):
        return
    rounds = table.text[round_column]
    is_unlisted = rounds.build_mask(lambda round_: is_unlisted_round(config, round_) if round_ else False)
    if is_unlisted.all() and len(rounds.labels) == 1:
        table.reject_file(f"tasks.json does not list the round {rounds[0]}")
    table.flag_rows(is_unlisted, round_column, lambda row: f"tasks.json does not list the round {rounds[row]}")
    for index in {rules.round_indices.get(round_ or "") for round_ in rounds.labels}:
        tasks = rules.model_tasks if index is None else rules.rounds[index].model_tasks
        in_all_tasks = (name for name in rules.allowed_values if all(name in task.task_ids for task in tasks))
        required = (name for name in in_all_tasks if any(task.task_ids[name].all_values for task in tasks))
        table.require_columns(*(name for name in required if name not in table.text))
