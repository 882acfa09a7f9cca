"""Creating, updating, describing and deleting hubs, including their member lists and rejected files."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from uuid import UUID

import polars as pl
import sqlalchemy as sa
from cachetools import LRUCache, cached

from hubscore.app.service.access import Principal
from hubscore.app.service.context import Service
from hubscore.app.service.hub_loader import load_uncommitted_hub
from hubscore.app.service.revisions import commit_revision, migrate_submissions
from hubscore.app.service.uploads import UploadedFile
from hubscore.app.store import analyses, hubs, jobs, observations, rejected_files
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.combination.combine import split_method
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import build_agreement_table, build_member_table, describe_membership, filter_members
from hubscore.engine.hub.seasons import Evaluation
from hubscore.engine.hub.settings import apply_settings
from hubscore.engine.ingestion.column_migration import apply_column_rules
from hubscore.engine.ingestion.member_lists import read_member_lists
from hubscore.engine.ingestion.observations import VALUE_COLUMNS
from hubscore.engine.selection.evaluation import resolve_evaluation
from hubscore.engine.selection.selection import build_ignore_predicates, build_setting_predicates
from hubscore.schemas.errors import ForbiddenError, InvalidInputError, NotFoundError
from hubscore.schemas.hubs import ChangeResponse, EnsembleInfo, HubInfo, HubUpdate, ObservationsInfo, RejectedFileList

_RECENT_JOBS = 5


def find_hub(service: Service, name: str) -> StoredHub | None:
    return service.run_query(hubs.find_hub, name)


def get_hub_info(service: Service, hub: StoredHub) -> HubInfo:
    return service.run_query(describe_hub, hub)


def delete_hub(service: Service, hub: StoredHub) -> None:
    service.run_query(hubs.delete_hub, hub.id)


def list_hubs(service: Service, principal: Principal) -> list[StoredHub]:
    """List the public hubs and those of the principal's token."""
    return service.run_query(hubs.list_visible_hubs, principal.is_admin, principal.hub_id)


def list_hub_results(
    service: Service, principal: Principal
) -> list[tuple[StoredHub, list[analyses.Analysis], list[jobs.JobBrief]]]:
    """List each hub that `principal` may read, with its analyses and its recent succeeded jobs."""
    with service.db.connect() as connection:
        return [
            (hub, analyses.list_analyses(connection, hub), jobs.list_recent_successes(connection, hub.id, _RECENT_JOBS))
            for hub in hubs.list_visible_hubs(connection, True, None)
            if hub.public or principal.can_read(hub.id)
        ]


def put_hub(service: Service, name: str, change: HubUpdate, is_admin: bool) -> tuple[HubInfo, bool]:
    """Create or update a hub. Return its description and whether it was created."""
    with service.db.transaction() as connection:
        created = is_admin and hubs.create_hub(connection, name)
        if not (existing := hubs.find_hub(connection, name)):
            raise NotFoundError("the hub has been deleted")
        hub = hubs.lock_hub(connection, existing.id)
        if "public" in change.model_fields_set and change.public != hub.public:
            if not is_admin:
                raise ForbiddenError("only the admin can change public")
            hubs.update_hub(connection, hub.id, public=change.public)
        old_config = hubs.get_config(connection, hub.id, hub.revision)
        new_config = apply_settings(old_config, change, hub.revision + 1)
        if change.tasks:
            new_config = migrate_submissions(connection, hub, new_config, apply_column_rules(new_config))
        if new_config.columns and new_config.ignore != old_config.ignore:
            build_ignore_predicates(load_uncommitted_hub(connection, hub.id, hub.revision + 1, new_config))
        if new_config.columns and change.evaluation and change.evaluation.exclude:
            uncommitted = load_uncommitted_hub(connection, hub.id, hub.revision + 1, new_config)
            build_setting_predicates(uncommitted, new_config.evaluation["exclude"], "evaluation.exclude")
        if created:
            hubs.save_config(connection, hub.id, 0, replace(new_config, found={}))
        elif new_config != old_config:
            commit_revision(service, connection, hub, old_config, new_config)  # settings affect results: version them
        return describe_hub(connection, hubs.lock_hub(connection, hub.id)), created


def describe_hub(connection: sa.Connection, hub: StoredHub) -> HubInfo:
    config = hubs.get_config(connection, hub.id, hub.revision)
    hub_data = load_uncommitted_hub(connection, hub.id, hub.revision, config)
    inventory = hub_data.inventory
    members = filter_members(inventory)
    if len(members.rounds):
        members = members.filter_entries(pl.col(members.rounds.name) == members.rounds[-1])
    counts = observations.count_observations(connection, hub.id, hub.revision)
    configured = {"ensemble": config.ensemble, "baseline": config.baseline}
    effective = {"ensemble": describe_ensemble(config), "baseline": config.baseline_model}
    return HubInfo(
        **asdict(hub),
        models=inventory.models,
        rounds=inventory.rounds.cast(str).to_list(),
        output_types=inventory.output_types,
        targets=inventory.targets,
        members=members.models,
        membership=describe_membership(config),
        non_members=list(config.non_members),
        **effective,
        worked_out=[name for name, value in effective.items() if value and not configured[name]],
        ignore=config.ignore,
        evaluation=_resolve_cached_evaluation(hubs.get_revision_uuid(connection, hub.id, hub.revision), hub_data),
        labels=config.labels,
        round_column=config.round_column,
        target_column=config.target_column,
        task_columns={name: config.columns[name].replace("empty", "text") for name in get_task_columns(config.columns)},
        n_observations=sum(counts.values()),
        observations={
            source: ObservationsInfo(n_observations=counts.get(source, 0), pushed=hub.pushed_digests.get(source))
            for source in VALUE_COLUMNS
        },
        model_metadata=config.models,
        target_data=config.target_data,
        validation=config.validation,
        tasks=config.tasks,
    )


@cached(LRUCache(256), lambda revision_uuid, _hub: revision_uuid, threading.Lock())
def _resolve_cached_evaluation(_revision_uuid: UUID, hub: Hub) -> Evaluation:
    """Cached by revision, because it reads the observations."""
    return resolve_evaluation(hub)


def describe_ensemble(config: HubConfig) -> EnsembleInfo | None:
    if not (config.published_model or config.ensemble):
        return None
    ensemble_fun, agg_fun = split_method(method) if (method := config.get_published_method()) else (None, None)
    fits = config.published_fits
    added = Counter(model for _, fit in fits if fit.methods for model in fit.added)
    removed = Counter(model for _, fit in fits if fit.methods for model in fit.removed)
    evidence = {
        **{name: config.found.get(name) for name in ("agreement", "round")},
        "n_rounds": len({round_ for round_, _ in fits}),
        "unexplained_rounds": list(dict.fromkeys(round_ for round_, fit in fits if not fit.methods)),
        "added": [model for model, _ in added.most_common()],
        "removed": [model for model, _ in removed.most_common()],
    }
    return EnsembleInfo(model_id=config.published_model, ensemble_fun=ensemble_fun, agg_fun=agg_fun, **evidence)


def load_member_table(service: Service, hub_id: int, revision: int) -> pl.DataFrame:
    return build_member_table(service.load_hub(hub_id, revision).inventory)


def load_agreement_table(service: Service, hub_id: int, revision: int) -> pl.DataFrame:
    return build_agreement_table(service.load_hub(hub_id, revision).inventory)


def set_member_lists(service: Service, hub: StoredHub, files: Sequence[UploadedFile] | None) -> ChangeResponse:
    """Set the members of the rounds that the file lists, or delete all member lists if `files` is None."""
    if files is not None and len(files) != 1:
        raise InvalidInputError(f"send the members as one file, not {len(files)}")
    raw_table = files and files[0].parse_table(service.settings.max_upload_rows)
    with service.db.transaction() as connection:
        hub = hubs.lock_hub(connection, hub.id)
        old = hubs.get_config(connection, hub.id, hub.revision)
        inventory = load_uncommitted_hub(connection, hub.id, hub.revision, old).inventory
        lists, warnings = read_member_lists(raw_table, inventory) if raw_table else ({}, [])
        new = replace(old, member_lists={**old.member_lists, **lists} if raw_table else {})
        revision = hub.revision if new == old else commit_revision(service, connection, hub, old, new)
        new = hubs.get_config(connection, hub.id, revision)
    tables = (build_member_table(replace(inventory, config=config)).drop("source") for config in (old, new))
    before, after = (set(table.iter_rows()) for table in tables)
    return ChangeResponse(revision=revision, added=len(after - before), removed=len(before - after), warnings=warnings)


def list_rejected_files(service: Service, hub: StoredHub) -> RejectedFileList:
    return RejectedFileList(refusals=service.run_query(rejected_files.list_rejections, hub.id))
