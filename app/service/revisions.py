"""Committing, listing and erasing a hub's revisions. All writes require the hub lock."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import polars as pl
import sqlalchemy as sa

from hubscore.app.service.context import Service
from hubscore.app.service.history import format_timestamp
from hubscore.app.service.hub_loader import load_uncommitted_hub
from hubscore.app.store import erasure, hubs, submissions
from hubscore.app.store.hubs import RevisionRecord, StoredHub
from hubscore.app.store.submissions import StoredSubmission
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.members import correct_latest_round
from hubscore.engine.hub.packed import get_forecast_key
from hubscore.engine.ingestion.column_migration import migrate_forecasts
from hubscore.engine.selection.ensemble_inference import infer_published_models

_CHANGE_TYPES = ("added", "changed", "removed")
_REVISION_SCHEMA = {
    "revision": int,
    "made_at": str,
    "description": str,
    **{f"submissions_{change}": int for change in _CHANGE_TYPES},
    **dict.fromkeys(("models", "rounds", "sources"), str),
    **{f"observations_{change}": int for change in _CHANGE_TYPES},
    "n_observations": int,
    "settings": str,
}


def commit_revision(
    service: Service,
    connection: sa.Connection,
    hub: StoredHub,
    old: HubConfig,
    new: HubConfig,
    has_new_forecasts: bool = False,
) -> int:
    """Increment the revision, and store `new` with what is inferred from it if that differs from `old`."""
    if has_new_forecasts or new != old or lacks_round_fits(new):
        new = _infer_hub_models(connection, hub.id, hub.revision + 1, new)
    if new != old:
        hubs.save_config(connection, hub.id, hub.revision + 1, new)
    return service.increment_revision(connection, hub)  # last: the analyses' debounce delay starts here


def lacks_round_fits(config: HubConfig) -> bool:
    """Return whether a release before 0.3 inferred the ensemble, from its latest round alone."""
    return "agreement" in config.found and "rounds" not in config.found


def _infer_hub_models(connection: sa.Connection, hub_id: int, revision: int, config: HubConfig) -> HubConfig:
    """Return `config` with the hub's published ensemble, baseline and rounds inferred from its forecasts.

    This runs when forecasts change, so that jobs can resolve their members and defaults without reading them.
    """
    if not (config.models or config.ensemble):
        return replace(config, found={})
    hub = load_uncommitted_hub(connection, hub_id, revision, config)
    config = correct_latest_round(config, revision, "".join(hub.inventory.rounds.tail(1).cast(pl.String)))
    return replace(config, found=infer_published_models(replace(hub, inventory=replace(hub.inventory, config=config))))


def drop_redundant_columns(
    connection: sa.Connection, stored: Sequence[StoredSubmission], config: HubConfig
) -> HubConfig:
    """Return `config` without the columns that tasks.json omits and that distinguish no submission's forecasts."""
    rules = config.rules
    redundant = config.columns.keys() - {
        *rules.allowed_values,
        *rules.derived_columns,
        config.round_column,
        config.target_column,
    }
    for batch in batched(stored, 100, strict=False) if rules.rounds else ():
        if redundant:
            forecasts = submissions.load_forecasts(connection, [row.id for row in batch])
            if (
                forecasts.select(name for name in get_forecast_key(forecasts) if name not in redundant)
                .is_duplicated()
                .any()
            ):
                return config
    columns = {name: type_ for name, type_ in config.columns.items() if name not in redundant}
    return replace(config, columns=columns) if rules.rounds else config


def migrate_submissions(connection: sa.Connection, hub: StoredHub, config: HubConfig, new: HubConfig) -> HubConfig:
    """Rewrite all submissions in the next revision if `new` has other columns than `config`. Return `new`."""
    if new == config:
        return config
    stored = submissions.list_submissions(connection, hub.id, hub.revision)
    for model in sorted({row.model_id for row in stored}):
        rows = [row for row in stored if row.model_id == model]
        frames = (submissions.load_forecasts(connection, [row.id]) for row in rows)
        forecasts = pl.concat((frame.with_columns(_file=pl.lit(i)) for i, frame in enumerate(frames)), how="diagonal")
        migrated = submissions.split_forecasts(migrate_forecasts(forecasts, config, new), new)
        submissions.mark_removed(connection, [row.id for row in rows], hub.revision + 1)
        provenance = [submissions.Provenance(row.file_sha256, row.pushed, row.arrived_in) for row in rows]
        to_store = [(item, provenance[item.file_index or 0]) for item in migrated]
        submissions.insert_submissions(connection, hub.id, hub.revision + 1, to_store)
    return new


def erase_revisions(service: Service, hub: StoredHub, before: int) -> None:
    """Erase, in one transaction, everything that only the revisions earlier than `before` contain."""
    with service.db.transaction() as connection:
        erasure.erase_revisions(connection, hub.id, before)


def load_revision_table(service: Service, hub_id: int, revision: int) -> pl.DataFrame:
    """Load one row per revision up to `revision`, oldest first."""
    with service.db.snapshot() as connection:
        config = hubs.get_config(connection, hub_id, revision)
        first, *records = hubs.list_revisions(connection, hub_id, revision)
    all_rounds = {round_ for record in records for _, round_ in record.stored if round_}
    order = config.sort_rounds(pl.Series(list(all_rounds), dtype=pl.String)).to_list()
    rows, total = [], sum(first.source_deltas.values())
    if first.number:  # its changes to submissions and settings were relative to an erased revision
        row = [first.number, format_timestamp(first.made_at), "earlier revisions were erased", *[None] * 6]
        rows.append([*row, *first.observations, total, None])
    for record in records:
        keys, total = record.stored | record.removed, total + sum(record.source_deltas.values())
        rounds = {round_ for _, round_ in keys}
        lists = sorted({model for model, _ in keys}), [r for r in order if r in rounds], sorted(record.source_deltas)
        description = "; ".join(_describe_changes(record)) or "no recorded changes"
        row = [record.number, format_timestamp(record.made_at), description, *_count_submission_changes(record)]
        row += [", ".join(names) or None for names in lists]
        rows.append([*row, *record.observations, total, ", ".join(record.settings) or None])
    return pl.DataFrame(rows, _REVISION_SCHEMA, orient="row")


def _count_submission_changes(revision: RevisionRecord) -> tuple[int, int, int]:
    stored, removed = revision.stored, revision.removed
    return len(stored - removed), len(stored & removed), len(removed - stored)


def _describe_changes(revision: RevisionRecord) -> Iterator[str]:
    def format_counts(counts: tuple[int, int, int]) -> str:
        return ", ".join(f"{count} {change}" for count, change in zip(counts, _CHANGE_TYPES, strict=True) if count)

    if summary := format_counts(_count_submission_changes(revision)):
        yield f"submissions: {summary}"
    for source in sorted(revision.source_deltas):
        yield f"{source}: {format_counts(revision.observations) or 'only earlier versions changed'}"
    if revision.settings:
        yield f"settings: {', '.join(revision.settings)}"
