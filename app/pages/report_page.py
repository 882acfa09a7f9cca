"""The report page of one job."""

import json
from dataclasses import replace
from uuid import UUID

import sqlalchemy as sa

from hubscore.app.pages import fragments
from hubscore.app.pages.analysis_status import describe_job, load_analysis_view
from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.pages.exclusions import build_exclusions_section
from hubscore.app.pages.page import Page, encode_labels, resolve_scale
from hubscore.app.pages.submission_files import load_job_files
from hubscore.app.service.job_results import build_job_links, get_table_definitions
from hubscore.app.store import analyses, hubs, jobs
from hubscore.app.store.jobs import Job
from hubscore.engine.jobs.scales import SCALABLE_KINDS, get_job_scale, list_scales
from hubscore.engine.reports.descriptions import capitalize, format_scale
from hubscore.engine.reports.ensembles import CURRENT_ENSEMBLE_TITLE
from hubscore.engine.reports.filters import ReportFilter
from hubscore.schemas.errors import InvalidInputError, NotFoundError

_MAX_OPTION_LENGTH = 300


async def build_report_page(loader: PageDataLoader, job_id: UUID, filters: ReportFilter, analysis: str | None) -> Page:
    """Build the page. `analysis` names the standing analysis through which the job was requested, if any."""

    def read_job(connection: sa.Connection) -> tuple[Job, int, str | None]:
        job = jobs.get_job(connection, job_id)
        if not (hub := hubs.find_hub(connection, job.hub)):
            raise NotFoundError("the hub has been deleted")
        view = load_analysis_view(connection, analyses.get_analysis(connection, hub, analysis)) if analysis else None
        return job, hub.revision, view.notice if view else None

    job, revision, notice = await loader.run_query(read_job)
    outline, labels = await loader.load_outline(revision)
    table = await loader.load_fragment(job, fragments.compute_table_outline, job.id, filters.target)
    # A subset's verdict is of all its rounds, so its report has no seasons.
    table = replace(table, seasons={}) if job.kind == "subset" else table
    shown, notices = table.resolve_filters(filters), [notice] if notice else []
    shown = replace(shown, scale=resolve_scale(job, filters.scale))
    try:
        report = await loader.load_fragment(job, fragments.compute_report, job.id, shown, encode_labels(labels))
    except InvalidInputError as error:
        if shown.scale == (own_scale := get_job_scale(job.request)):
            raise
        shown, notices = replace(shown, scale=own_scale), [*notices, fragments.describe_refusal(error)]
        report = await loader.load_fragment(job, fragments.compute_report, job.id, shown, encode_labels(labels))
    sections, is_current = list(report.sections), job.revision == revision
    if not (is_current or analysis):
        notices.append(
            f"This report is of revision {job.revision}. The hub has changed since, and is at revision {revision}."
        )
    if job.kind == "ensemble":
        hub_rounds = target.rounds if (target := outline.targets.get(shown.target)) else []
        if is_current and report.round in hub_rounds[-1:]:
            sections[0] = replace(sections[0], title=CURRENT_ENSEMBLE_TITLE)
        if sections[0].blocks:
            sections.insert(0, await load_job_files(loader, job, report.round, is_current))
    rounds = table.seasons.get(shown.season_name or "", table.rounds)
    options = replace(report.options, targets=table.targets, rounds=rounds, seasons=list(table.seasons))
    about = [("This run", describe_job(job))]
    if membership := job.summary.get("membership"):
        about.append(("Who is a member", membership))
    links = build_job_links(f"/v1/jobs/{job.id}", job.kind, job.request)
    return Page(
        job.hub,
        f"{capitalize(job.kind)} report",
        replace(filters, target=shown.target, first_round=shown.first_round, last_round=shown.last_round),
        shown,
        replace(options, scales=list_scales(job.request)),
        labels,
        [*sections, build_exclusions_section("What was excluded", {"this job": job})],
        subtitle=f"Analysis {analysis}" if analysis else "",
        scope=report.scope,
        scale=format_scale(shown.scale) if job.kind in SCALABLE_KINDS else "",
        algorithm=job.request.get("importance_algorithm", "lomo"),
        notices=notices,
        about=[*about, ("Options", _format_options(job))],
        links={"The job as JSON": links["self"]},
        downloads={name: links[name] for name in get_table_definitions(job.kind) if name in links},
    )


def _format_options(job: Job) -> str:
    options = {name: json.dumps(v, ensure_ascii=False) for name, v in job.request.items() if v not in (None, {})}
    return "; ".join(f"{name}: {text if len(text) <= _MAX_OPTION_LENGTH else '…'}" for name, text in options.items())
