"""Routes for a job's tables, headline, plot data and submission file, by job ID or through a standing analysis."""

from collections.abc import Callable
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic_core import to_json

from hubscore.app.api.authorization import AnalysisName, CurrentService, ReadableHub, ReadableJob
from hubscore.app.api.child_calls import fetch_cached
from hubscore.app.api.file_responses import FILE_RESPONSES, build_file_response
from hubscore.app.api.openapi import describe_filters, describe_result_route
from hubscore.app.api.table_responses import TableParameters, build_table_response, evaluate_preconditions
from hubscore.app.service import analyses, job_results, jobs
from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.job_results import ResultSource, build_result_call
from hubscore.app.service.query import TableQuery
from hubscore.engine.jobs.registry import KINDS
from hubscore.schemas.options import SubmissionOptions
from hubscore.schemas.responses import HeadlineResponse, PlotData

router = APIRouter(tags=["results"])


async def _resolve_job(job: ReadableJob) -> ResultSource:
    return ResultSource.from_job(job)


def _resolve_analysis(service: CurrentService, hub: ReadableHub, name: AnalysisName) -> ResultSource:
    return analyses.get_result_source(service, hub, name)


def _add_result_routes(prefix: str, resolve_source: Callable[..., Any]) -> None:
    type Source = Annotated[ResultSource, Depends(resolve_source)]

    @router.get(f"{prefix}/headline", response_model=HeadlineResponse)
    async def get_headline(request: Request, service: CurrentService, source: Source) -> Response:
        """Get a short summary of the result, as `hubscore run` prints it."""
        headers = evaluate_preconditions(request, ("headline", source.job.finished_at), source.metadata)
        call = build_result_call(service, source.job, job_results.build_headline_json)
        return Response(await fetch_cached(request, call), 200, headers, "application/json")

    def add_table_route(name: str) -> None:
        @router.get(f"{prefix}/{name}", name=name.replace("/", "_"), openapi_extra=describe_result_route(name))
        async def get_table(service: CurrentService, source: Source, table: TableParameters) -> Response:
            brief = source.job
            job = await to_thread.run_sync(jobs.get_job, service, brief.id)
            job_results.get_source_table(job, name)
            scope, query = job_results.split_scope(job, table.query)
            if scope.season:
                arguments = name, scope.season, query.split_parameters("evaluation".__eq__)[0]
                call = build_result_call(service, brief, job_results.resolve_table_season, *arguments)
                (season,) = await fetch_cached(table.request, call)
                scope = scope.model_copy(update={"season": season})
            view = job_results.build_job_view(service, brief, name, query, table.sort, scope)
            response = await build_table_response(table, view, f"/v1/jobs/{job.id}/{name}", source.metadata)
            if table.format != "json":
                file_name = f"{job_results.build_file_stem(job, name, query, scope)}.{table.format}"
                response.headers["Content-Disposition"] = f'attachment; filename="{file_name}"'
            return response

    for name in sorted({name for kind in KINDS for name in job_results.get_table_definitions(kind)}):
        add_table_route(name)

    @router.get(f"{prefix}/submission", response_class=Response, responses=FILE_RESPONSES)
    async def get_submission(
        request: Request, source: Source, options: Annotated[SubmissionOptions, Query()]
    ) -> Response:
        """Get one round of one recipe as a submission file, which has only the job's output type."""
        job = source.job
        headers = evaluate_preconditions(request, ("submission", job.finished_at, options), source.metadata)
        call = CachedCall(job_results.build_submission_file, (job.id, options), job.hub_id, job.finished_at)
        return build_file_response(await fetch_cached(request, call), headers)

    @router.get(f"{prefix}/plot", response_model=PlotData, openapi_extra=describe_filters({}))
    async def get_plot(request: Request, source: Source) -> Response:
        """Get the forecasts of one series, the job's ensembles of them, and the observations.

        Filters select the series, the rounds (the latest by default) and the models.
        """
        job, query = source.job, TableQuery.from_items(request.query_params.multi_items())
        headers = evaluate_preconditions(request, ("plot", job.finished_at, query), source.metadata)
        call = CachedCall(job_results.build_plot_json, (job.id, query), job.hub_id, job.finished_at)
        plot = await fetch_cached(request, call)
        return Response(to_json(source.metadata)[:-1] + b"," + plot[1:], 200, headers, "application/json")


RESULT_SOURCES = (("/v1/jobs/{id}", _resolve_job), ("/v1/hubs/{hub}/analyses/{name}", _resolve_analysis))
for _prefix, _resolve_source in RESULT_SOURCES:
    _add_result_routes(_prefix, _resolve_source)
