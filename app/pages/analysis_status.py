"""Status notices for standing analyses, and descriptions of their jobs."""

from dataclasses import dataclass

import sqlalchemy as sa

from hubscore.app.pages.page import MAX_NAMES
from hubscore.app.store import analyses, jobs
from hubscore.app.store.jobs import Job
from hubscore.engine.reports.descriptions import describe_importance_method, describe_job_filters
from hubscore.engine.selection.summary import JobSummary
from hubscore.schemas.formatting import format_count, join_names


@dataclass(frozen=True)
class AnalysisView:
    """A standing analysis, the job whose results it serves, and a notice if these are missing or stale."""

    analysis: analyses.Analysis
    job: Job | None
    notice: str | None

    @property
    def name(self) -> str:
        return self.analysis.name


def load_analysis_view(connection: sa.Connection, analysis: analyses.Analysis) -> AnalysisView:
    job = jobs.get_job(connection, analysis.job_id) if analysis.job_id else None
    runs, notice = analyses.list_runs(connection, analysis.id), None
    last = next((run for run in runs if run.status not in ("queued", "running")), None)
    suffix = f"What is shown is from revision {job.revision}." if job else "It has no results yet."
    if last and last.status != "succeeded" and (analysis.stale or not job):
        outcome = f"failed: {last.error.rstrip('.')}" if last.error else "was cancelled"
        notice = f"The latest run of the analysis {analysis.name} {outcome}. {suffix}"
    elif not job:
        notice = f"The analysis {analysis.name} is running for the first time. Reload in a moment."
    elif analysis.stale:
        notice = f"The hub or the analysis {analysis.name} has changed since this run, and a new one is due. {suffix}"
    return AnalysisView(analysis, job, notice)


def describe_job(job: Job) -> str:
    """Describe when and how a job ran, and list its models on a second line."""
    request = job.request
    summary: JobSummary = job.summary
    clauses = [f"{summary['output_type']} forecasts at revision {job.revision}", *describe_job_filters(request)]
    if "importance_algorithm" in request:
        clauses.append(describe_importance_method(request, summary["output_type"]))
    text = f"Run on {job.finished_at:%Y-%m-%d at %H:%M %Z}: {'; '.join(clauses)}."
    models = format_count(len(summary["models"]), "member" if "members" in request else "model")
    return f"{text} Of {models}:\n{join_names(summary['models'], MAX_NAMES)}."
