"""Who submitted in a round, who is missing, and whose file was refused."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from hubscore.app.pages.hub_state import build_model_roles, filter_inventory, get_last_rounds
from hubscore.app.pages.page import MAX_NAMES
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import filter_members
from hubscore.engine.ingestion.submission_names import SubmissionName
from hubscore.engine.reports.content import UNSCALED, Column, KeyStat, ReportTable, Section
from hubscore.schemas.formatting import format_count, join_names
from hubscore.schemas.hubs import RejectedFile

type RefusedRounds = frozenset[tuple[str, str]]  # (model, round)

_RECENT_ROUNDS = 4  # a member in any of these rounds is expected to submit in the next
_TITLE = "Who has submitted"


@dataclass(frozen=True)
class SubmissionStatus:
    stat: KeyStat
    section: Section


def get_refused_rounds(files: Iterable[RejectedFile]) -> RefusedRounds:
    """Return the model and round of each refused submission file. Its directory names the model most reliably."""
    pairs = set()
    for file in files:
        if name := SubmissionName.from_path(file.path):
            directories = file.path.split("/")[:-1]
            pairs.add((directories[-1] if len(directories) > 1 else name.model, name.round))
    return frozenset(pairs)


def build_submission_status(
    hub: Hub, target: str | None, rounds: Sequence[str], refused: RefusedRounds
) -> SubmissionStatus:
    """Describe the submissions for `target` in the last of `rounds`, which are those of one season or of all."""
    inventory = filter_inventory(hub.inventory, target, rounds)
    if not rounds:
        models = format_count(len(inventory.models), "model")
        section = Section(_TITLE, [f"{models}: {join_names(inventory.models, MAX_NAMES)}."], context=UNSCALED)
        return SubmissionStatus(KeyStat("Submissions", models, tab="data"), section)
    last, newest = rounds[-1], filter_inventory(inventory, target, rounds[-1:])
    refused_models = {model for model, round_ in refused if round_ == last}
    submitted = filter_members(newest).models
    absent = set(filter_members(filter_inventory(inventory, target, rounds[-1 - _RECENT_ROUNDS :])).models) - set(
        newest.models
    )
    missing, unstored = sorted(absent - refused_models), sorted(refused_models - set(newest.models))
    note = (
        f"{format_count(len(newest.models), 'model')} submitted for the round {last}, {len(submitted)} of them as "
        "members."
    )
    details = [f"Refused: {join_names(unstored, 2)}."] * bool(unstored) + [
        f"Missing: {join_names(missing, 2)}."
    ] * bool(missing)
    if unstored:
        note += f" Submitted, but with a file that was refused: {join_names(unstored, MAX_NAMES)}."
    if missing:
        note += (
            f" Members of the last {_RECENT_ROUNDS} rounds that have not submitted: {join_names(missing, MAX_NAMES)}."
        )

    forecast_counts = dict(newest.entries.group_by("model_id").agg(pl.sum("_forecasts")).iter_rows())
    round_counts = dict(inventory.entries.group_by("model_id").agg(pl.n_unique(inventory.rounds.name)).iter_rows())
    last_rounds, roles = get_last_rounds(inventory), build_model_roles(hub, target, rounds).labels

    def build_row(model: str) -> tuple[object, ...]:
        status = "yes" if model in forecast_counts else "no"
        if model in refused_models:
            status = "yes, with a refusal" if model in forecast_counts else "file refused"
        tone = "bad" if model in missing or model in refused_models else None
        counts = forecast_counts.get(model, 0), last_rounds.get(model), round_counts.get(model, 0)
        return model, status, *counts, roles.get(model), tone

    models_in_order = sorted(
        {*inventory.models, *unstored},
        key=lambda m: (m not in refused_models, m not in missing, m not in forecast_counts, m.casefold()),
    )
    columns = [
        Column("model_id", "Model", "model"),
        Column("status", f"In the round {last}", "text", tone_column="tone"),
        Column("forecasts", "Forecasts in it"),
        Column("last", "Last round", "text"),
        Column("rounds", f"Rounds, of {len(rounds)}"),
        Column("role", "Role", "text"),
    ]
    names = [*(column.source for column in columns), "tone"]
    rows = pl.DataFrame(list(map(build_row, models_in_order)), names, orient="row", infer_schema_length=None)
    value, detail = (
        f"{len(submitted)} of {len(submitted) + len(absent)} members",
        " ".join(details) or "No recent member is missing.",
    )
    section = Section(_TITLE, [note], [ReportTable.from_frame("Submissions", "", rows, columns)], context=UNSCALED)
    return SubmissionStatus(KeyStat(f"Round {last}", value, detail, tab="data"), section)
