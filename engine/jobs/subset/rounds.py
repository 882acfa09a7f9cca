"""Parsing of a subset job's round options, and the tasks that were known by each round."""

from datetime import date

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Ints
from hubscore.engine.hub.columns import parse_typed_value
from hubscore.engine.hub.hub import Inventory
from hubscore.schemas.errors import InvalidInputError

type Round = str | float | date


class TaskTimeline:
    """The round and the target date of each task."""

    def __init__(self, tasks: pl.DataFrame, inventory: Inventory) -> None:
        self.rounds: list[Round] = inventory.rounds.to_list()
        self.round_index: Ints = np.full(len(tasks), -1)  # (task,) index into `rounds`; -1 without a round
        if self.rounds:
            task_rounds, indices = tasks[inventory.rounds.name], pl.int_range(len(self.rounds), eager=True)
            self.round_index = task_rounds.replace_strict(inventory.rounds, indices, default=-1).to_numpy()
        self._deadlines = [inventory.config.get_round_deadline(round_) for round_ in self.rounds]
        self._target_dates = inventory.config.get_target_dates(tasks)
        self._has_dates = all(self._deadlines) and self._target_dates.is_not_null().any()

    def get_known_tasks(self, round_index: int) -> Bools:
        """Return the mask of tasks from earlier rounds whose target date precedes the deadline of `round_index`."""
        known = (self.round_index >= 0) & (self.round_index < round_index)
        if self._has_dates:
            # A task without a target date, such as a season's peak, may not have ended.
            known &= (self._target_dates < self._deadlines[round_index]).fill_null(False).to_numpy()
        return known

    def get_date_warnings(self) -> list[str]:
        if self._has_dates:
            return []
        return ["the holdout could not compare target dates with rounds, so its data may have leaked into selection"]


def parse_holdout_round(text: str, inventory: Inventory) -> Round:
    round_ = _parse_round("holdout_from", text, inventory)
    if round_ == inventory.rounds[0]:
        raise InvalidInputError(f"holdout_from: {text} is the first round, which leaves nothing to select on")
    return round_


def parse_available_round(text: str | None, inventory: Inventory) -> Round | None:
    if text == "latest" and len(inventory.rounds):
        text = str(inventory.rounds[-1])
    return None if text is None else _parse_round("available_in", text, inventory)


def _parse_round(option: str, text: str, inventory: Inventory) -> Round:
    rounds = inventory.rounds
    if rounds.is_empty():
        raise InvalidInputError(f"{option} names a round, but the hub has no round column")
    round_ = parse_typed_value(text, rounds.dtype, option)
    if round_ not in rounds.to_list():
        raise InvalidInputError(f"{option}: unknown round {text}; the selection has {rounds[0]} to {rounds[-1]}")
    return round_
