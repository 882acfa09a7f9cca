"""The part of a push that changes the hub's observations."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl
import sqlalchemy as sa

from hubscore.app.store import observations
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_snapshots import (
    apply_history,
    apply_snapshot,
    get_current_as_of,
    get_target_columns,
    withdraw_targets,
)
from hubscore.engine.hub.observation_versions import count_observation_changes, select_latest_versions
from hubscore.engine.selection.matching import match_observations
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.hubs import ObservationSource
from hubscore.schemas.pushes import ChangeCounts


@dataclass
class SourceUpdate:
    """One source's versions before and after a push."""

    before: pl.DataFrame
    after: pl.DataFrame
    dates: set[str]  # every as_of that was uploaded
    listed: pl.DataFrame | None = None  # the checkout's rows, if its file was read

    @property
    def counts(self) -> ChangeCounts:
        added, changed, removed = count_observation_changes(self.before, self.after)
        return ChangeCounts(added=added, changed=changed, removed=removed)


class ObservationPush:
    """Applies a checkout's observation files in the transaction on `connection`, which holds the hub's lock."""

    def __init__(self, connection: sa.Connection, hub: StoredHub, config: HubConfig) -> None:
        self._connection, self._hub, self._config = connection, hub, config
        self._now = get_current_as_of()
        self.updates: dict[ObservationSource, SourceUpdate] = {}

    def _load_update(self, source: ObservationSource) -> SourceUpdate:
        if update := self.updates.get(source):
            return update
        stored = observations.load_observations(self._connection, self._hub.id, self._hub.revision, source)
        stored, dates = observations.attach_confirmations(self._connection, self._hub.id, source, stored)
        return SourceUpdate(stored, stored, dates)

    def apply_file(self, source: ObservationSource, snapshot: pl.DataFrame, history: pl.DataFrame) -> None:
        """Raises `InvalidInputError`, and changes nothing, if the file's columns differ from the stored ones."""
        update = self._load_update(source)
        versions = apply_history(update.before, history, update.dates) if len(history) else update.before
        update.dates.update(history["as_of"].unique())
        update.after = apply_snapshot(versions, snapshot, self._config, update.dates, self._now)
        update.dates.update(snapshot["as_of"].drop_nulls().unique())
        update.listed, self.updates[source] = snapshot, update

    def withdraw_absent_targets(self, source: ObservationSource, present: Collection[str], prune: bool) -> None:
        """Withdraw the targets that the checkout's `source` lacks, if its other source has them or `prune` is set."""
        update = self._load_update(source)
        if (current := select_latest_versions(update.after)).is_empty():
            return
        targets = self._get_targets(current)
        if update.listed is not None:
            targets = targets.join(self._get_targets(update.listed), targets.columns, "anti", nulls_equal=True)
        other: ObservationSource = "time-series" if source == "oracle-output" else "oracle-output"
        if len(targets) and not prune:
            covered = select_latest_versions(self._load_update(other).after) if other in present else pl.DataFrame()
            shared = [name for name in targets.columns if name in self._get_targets(covered).columns]
            is_ambiguous = len(shared) < targets.width and len(targets) > 1
            if covered.is_empty() or is_ambiguous:
                return
            targets = targets.join(self._get_targets(covered), shared, "semi", nulls_equal=True)
        if len(targets):
            update.after = withdraw_targets(update.after, targets.drop("_any"), self._now)
            self.updates[source] = update

    def _get_targets(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The constant column makes a file without a target column one target."""
        return rows.with_columns(_any=0).select(*get_target_columns(rows, self._config), "_any").unique()

    def save_changes(self) -> bool:
        """Store the changes in the hub's next revision, and return whether there are any."""
        location = self._connection, self._hub.id, self._hub.revision + 1
        updates = self.updates.items()
        saved = [observations.save_observations(*location, name, u.before, u.after, u.dates) for name, u in updates]
        return any(saved)

    def can_unobserve_tasks(self, counts: Mapping[ObservationSource, ChangeCounts]) -> bool:
        """Only a withdrawal can, or an oracle that takes over a target from the time series."""
        oracle = self.updates.get("oracle-output")
        if oracle and counts["oracle-output"].added:
            before, after = (self._get_targets(select_latest_versions(rows)) for rows in (oracle.before, oracle.after))
            if oracle.before.is_empty() or not set(after.rows()) <= set(before.rows()):
                return True
        return any(change.removed for change in counts.values())


def count_unobserved_tasks(before: Hub, after: Hub) -> tuple[int, int]:
    """Return how many of `after`'s tasks only `before`'s observations match, and how many those match in all."""
    config, entries = after.config, after.inventory.entries
    if entries.is_empty() or before.observations.is_empty():
        return 0, 0
    # Submissions with equal task sets add no tasks.
    distinct = entries.unique([*config.entry_columns[1:], "_task_set"])
    forecasts = after.read_forecasts(replace(after.inventory, entries=distinct), [])
    tasks = forecasts.select(*get_task_columns(config.columns), "output_type").unique()
    lost_count = observed_count = 0
    for group in tasks.partition_by(*filter(None, [config.target_column]), "output_type"):
        matched = []
        for hub in (replace(after, read_observations=before.read_observations), after):
            matched.append(set[int]())
            with suppress(InvalidInputError):  # observations that cannot be matched observe nothing
                matches = match_observations(group.drop("output_type"), hub, group["output_type"][0])
                matched[-1].update(matches.get_snapshot()["_task"].to_list())
        lost_count, observed_count = lost_count + len(matched[0] - matched[1]), observed_count + len(matched[0])
    return lost_count, observed_count
