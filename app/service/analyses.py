"""Reading and deleting standing analyses. `base_path` is the URL path of the hub's analyses, for their links."""

from uuid import UUID

import sqlalchemy as sa

from hubscore.app.service.context import Service
from hubscore.app.service.job_results import ResultSource, build_job_links
from hubscore.app.store import analyses, hubs, jobs
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.jobs.history import get_history_table
from hubscore.schemas.errors import ConflictError
from hubscore.schemas.jobs import AnalysisInfo, AnalysisList, AnalysisRunInfo


def _describe_analysis(connection: sa.Connection, analysis: analyses.Analysis, base_path: str) -> AnalysisInfo:
    kind, path = analysis.request["kind"], f"{base_path}/{analysis.name}"
    return AnalysisInfo(
        **{name: getattr(analysis, name) for name in ("name", "request", "keep", "job_id", "revision", "stale")},
        runs=[AnalysisRunInfo(**vars(run)) for run in analyses.list_runs(connection, analysis.id)],
        links=build_job_links(path, kind, analysis.request)
        | ({"history": f"{path}/history"} if get_history_table(kind) else {}),
    )


def list_analyses(service: Service, hub: StoredHub, base_path: str) -> AnalysisList:
    with service.db.snapshot() as connection:
        stored = analyses.list_analyses(connection, hub)
        return AnalysisList(analyses=[_describe_analysis(connection, analysis, base_path) for analysis in stored])


def get_status(service: Service, hub: StoredHub, name: str, base_path: str) -> tuple[AnalysisInfo, UUID | None]:
    """Return the analysis's description, and the job ID of its pending run, if any."""
    with service.db.snapshot() as connection:
        info = _describe_analysis(connection, analyses.get_analysis(connection, hub, name), base_path)
    return info, analyses.find_pending_run(info.runs)


def get_result_source(service: Service, hub: StoredHub, name: str) -> ResultSource:
    """Return the run whose results the analysis serves."""
    with service.db.connect() as connection:
        analysis = analyses.get_analysis(connection, hub, name)
        if not (job := analysis.job_id and jobs.find_brief(connection, analysis.job_id)):
            errors = [f" ({run.error})" for run in analyses.list_runs(connection, analysis.id) if run.error]
            raise ConflictError("no run of the analysis has succeeded yet" + "".join(errors[:1]))
    return ResultSource(job, {"job_id": job.id, "revision": job.revision, "stale": analysis.stale})


def delete_analysis(service: Service, hub: StoredHub, name: str) -> None:
    with service.db.transaction() as connection:
        analysis = analyses.get_analysis(connection, hubs.lock_hub(connection, hub.id), name)
        analyses.delete_analysis(connection, analysis.id)
