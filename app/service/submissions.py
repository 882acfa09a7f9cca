"""A hub's complete submission file, from its standing ensemble analyses."""

from functools import cache, partial
from typing import cast, get_args
from uuid import UUID

import polars as pl
import sqlalchemy as sa

from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.context import Service
from hubscore.app.store import analyses, hubs, jobs, results
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.kind import HubFile
from hubscore.engine.jobs.submission.hub_file import StandingEnsemble, build_hub_submission
from hubscore.engine.runner import Runner
from hubscore.schemas.options import EnsembleOptions, OutputType, SubmissionOptions


def _list_ensemble_analyses(connection: sa.Connection, hub: StoredHub) -> list[analyses.Analysis]:
    """Return the analyses that define the hub's file: `ensemble` first, then each `ensemble-<output type>`."""
    names = {"ensemble", *(f"ensemble-{output_type}" for output_type in get_args(OutputType))}
    stored = analyses.list_analyses(connection, hub)
    return [analysis for analysis in stored if analysis.name in names and analysis.request["kind"] == "ensemble"]


def list_pending_runs(service: Service, hub: StoredHub) -> list[UUID]:
    with service.db.snapshot() as connection:
        runs = (analyses.list_runs(connection, item.id) for item in _list_ensemble_analyses(connection, hub))
        return [job_id for job_id in map(analyses.find_pending_run, runs) if job_id]


def build_hub_file_call(
    service: Service, hub: StoredHub, options: SubmissionOptions
) -> tuple[int, CachedCall[HubFile]]:
    """Return the hub's current revision, and the call that builds its file."""
    with service.db.snapshot() as connection:
        hub = hubs.get_hub(connection, hub.id)
        states = tuple((item.id, item.version, item.job_id) for item in _list_ensemble_analyses(connection, hub))
        version = hubs.get_revision_uuid(connection, hub.id, hub.revision), states
    return hub.revision, CachedCall(build_hub_file, (hub.id, hub.revision, options), hub.id, version)


def build_hub_file(service: Service, hub_id: int, revision: int, options: SubmissionOptions) -> HubFile:
    """Build the hub's file at `revision`. Where an analysis has no run of that revision, the round is built here."""
    hub, standing = service.load_hub(hub_id, revision), []

    @cache
    def load_round_table(job_id: UUID, round_id: str, name: str) -> pl.DataFrame:
        return results.load_table(service.db, job_id, name, {hub.config.round_column or "": [round_id]})

    with service.db.snapshot() as connection:
        for analysis in _list_ensemble_analyses(connection, hubs.get_hub(connection, hub_id)):
            summary = (
                cast(EnsembleSummary, jobs.get_job(connection, analysis.job_id).summary) if analysis.job_id else None
            )
            is_current = analysis.revision == revision and not analysis.stale
            load = partial(load_round_table, analysis.job_id) if is_current else None
            standing.append(StandingEnsemble(EnsembleOptions.model_validate(analysis.request), summary, load))
    return build_hub_submission(hub, options, standing, Runner(service.settings.threads))
