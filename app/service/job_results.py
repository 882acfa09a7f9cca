"""Tables, headline, plot and submission file of a succeeded job. Results are immutable, so all can be cached."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

import polars as pl
from pydantic import Field
from pydantic_core import to_json

from hubscore.app.service import table_rows
from hubscore.app.service.cached_calls import CachedCall, TableView
from hubscore.app.service.context import Service
from hubscore.app.service.job_tables import JobTables
from hubscore.app.service.query import TableQuery
from hubscore.app.service.table_rows import FrameRows, StreamedRows, TableRows, sort_frame
from hubscore.app.store import jobs, results
from hubscore.app.store.jobs import JobBrief
from hubscore.engine.hub.packed import create_empty_forecasts
from hubscore.engine.hub.seasons import resolve_season
from hubscore.engine.jobs.evaluation import drop_excluded_rows
from hubscore.engine.jobs.kind import DerivedTableSpec, ExcerptTableSpec, HubFile, StoredTableSpec
from hubscore.engine.jobs.plot import build_plot
from hubscore.engine.jobs.registry import KINDS, build_headline
from hubscore.engine.jobs.rescaling import apply_default_scale, require_scale
from hubscore.engine.jobs.scales import SCALABLE_KINDS, get_job_scale
from hubscore.engine.selection.predicates import filter_rows
from hubscore.engine.selection.selection import select_forecasts
from hubscore.schemas.aggregates import EvaluationOptions
from hubscore.schemas.base import StrictModel
from hubscore.schemas.errors import ConflictError, InvalidInputError, NotFoundError
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, LATEST_SEASON, NameOrNumber, SubmissionOptions

_BYTES_PER_ROW = 1000  # peak memory of an aggregate per source row, with a margin
_CHUNK_BYTES = 16 * 2**20  # memory for one chunk read from the store
type TableSpec = StoredTableSpec | DerivedTableSpec | ExcerptTableSpec


@dataclass(frozen=True)
class ResultSource:
    """A succeeded job, and the metadata that its result responses include."""

    job: JobBrief
    metadata: dict[str, Any]

    @classmethod
    def from_job(cls, job: JobBrief) -> ResultSource:
        if job.status != "succeeded":
            reason = f" ({job.error})" if job.error else ""
            raise ConflictError(f"the job has no results: its status is {job.status}{reason}")
        return cls(job, {"job_id": job.id, "revision": job.revision})


def get_table_definitions(kind: str) -> dict[str, TableSpec]:
    """Return every table definition of a job kind, by name."""
    tables: dict[str, TableSpec] = {**KINDS[kind].tables, **KINDS[kind].derived_tables, **KINDS[kind].excerpt_tables}
    return dict(sorted(tables.items()))


def _get_source_name(name: str, table: TableSpec) -> str | None:
    """Return the stored table that a table is read from, or None for an excerpt of the hub's forecasts."""
    if isinstance(table, ExcerptTableSpec):
        return None
    return table.source if isinstance(table, DerivedTableSpec) else name


def _find_unset_option(kind: str, source: str | None, request: Mapping[str, Any]) -> str | None:
    """Return the option that the stored table `source` needs, if `request` does not set it."""
    option = source and KINDS[kind].tables[source].option
    return option if option and not request.get(option) else None


def build_job_links(base_url: str, kind: str, request: Mapping[str, Any] = frozendict()) -> dict[str, str]:
    definitions = get_table_definitions(kind).items()
    tables = [
        name for name, table in definitions if not _find_unset_option(kind, _get_source_name(name, table), request)
    ]
    submission = ["submission"] if KINDS[kind].build_submission else []
    names = [*tables, *submission, "plot", "headline", "report"]
    return {"self": base_url, **{name: f"{base_url}/{name}" for name in names}}


class TableScope(StrictModel):
    """The query parameters that every table of a job takes. A task column of the same name takes precedence."""

    season: NameOrNumber | None = Field(None, description="A season's name, or latest. Defaults to all seasons.")
    scale: str | None = Field(None, description="natural or log, for scores and importance. Defaults to the job's.")


def split_scope(job: jobs.Job, query: TableQuery) -> tuple[TableScope, TableQuery]:
    """Separate and validate the parameters of `TableScope`."""
    names = TableScope.model_fields.keys() - set(job.summary["task_columns"])
    scope_query, remaining = query.split_parameters(names.__contains__)
    scope = scope_query.parse_options(TableScope)
    if scope.scale:
        require_scale(job.request, scope.scale)
    return scope, remaining


def get_source_table(job: jobs.Job, name: str) -> str | None:
    """Return `_get_source_name` of the table `name`. Raises `NotFoundError` if the job lacks that table."""
    definitions = get_table_definitions(job.kind)
    if not (table := definitions.get(name)):
        raise NotFoundError(f"a {job.kind} job has no table {name}; it has {', '.join(definitions)}")
    source = _get_source_name(name, table)
    if option := _find_unset_option(job.kind, source, job.request):
        raise NotFoundError(f"the job has no table {name}: submit it with the option {option} set to true")
    return source


def resolve_table_season(service: Service, job_id: UUID, name: str, season: str, query: TableQuery) -> list[str | None]:
    """Return the name of the season that a request for the table `name` selects, in a list so that it is cacheable."""
    tables = JobTables(service, job_id)
    source = get_source_table(tables.job, name)
    # The latest season is that of the job's results, even if its candidates or exclusions end earlier.
    is_independent = source != "exclusions" and tables.job.kind not in SCALABLE_KINDS
    labels = tables.load_labels(source if is_independent and source else tables.main_table)
    roles = tables.get_column_roles(labels)
    if not roles.get_season_values(labels)[0]:
        seasons = list(tables.summary["evaluation"]["seasons"])
        if len(seasons) > 1:
            raise InvalidInputError(f"season: {name} summarises all of the job's seasons. Submit a job with season")
        return [resolve_season(season, seasons, seasons, "the job")]
    is_evaluation = {"evaluation"}.difference(labels.columns).__contains__
    if query.split_parameters(is_evaluation)[0].parse_options(EvaluationOptions).evaluation:
        labels = drop_excluded_rows(labels, roles)
    return [roles.resolve_season(labels, season)]


def build_job_view(
    service: Service, job: JobBrief, name: str, query: TableQuery, sort: tuple[str, ...], scope: TableScope
) -> TableView:
    """Build a lazy view of the job's table `name`, without reading any data. `scope.season` is resolved.

    Another scale computes all of the job's tables, so their memory is reserved.
    """
    match get_table_definitions(job.kind)[name]:
        case StoredTableSpec():
            stream = None if sort or scope.scale else partial(_stream_stored_rows, service, job.id, name, query, scope)
            call = build_result_call(
                service, job, _load_stored_rows, name, sort, scope, table=None if scope.scale else name
            )
            return TableView(call, query, stream)
        case DerivedTableSpec(source=source):
            call = build_result_call(
                service, job, _compute_derived_rows, name, query, sort, scope, table=None if scope.scale else source
            )
            return TableView(call)
        case ExcerptTableSpec():
            arguments = job.id, name, query, sort, scope
            return TableView(CachedCall(_load_excerpt_rows, arguments, job.hub_id, job.finished_at))


def build_file_stem(job: jobs.Job, name: str, query: TableQuery, scope: TableScope) -> str:
    """Return the name of a downloaded table without its extension: the table, target, season and scale."""
    summary = job.summary
    targets = query.get_values(summary.get("target_column") or "") or summary.get("targets", [])
    seasons = [scope.season] if scope.season else list(summary.get("evaluation", {}).get("seasons", ()))
    parts = [name]
    for noun, values in (("targets", targets), ("seasons", seasons)):
        parts += [f"{len(values)} {noun}"] if len(values) > 1 else values
    parts += [scope.scale or get_job_scale(job.request)] if "transform" in job.request else []
    return "_".join(filter(None, (re.sub(r"[^A-Za-z0-9.]+", "-", part).strip("-")[:60] for part in parts)))


def build_result_call[T](
    service: Service, job: JobBrief | jobs.Job, function: Callable[..., T], *args: Hashable, table: str | None = None
) -> CachedCall[T]:
    """Describe the call `function(service, job.id, *args)`, which reads the stored `table`, or by default all."""
    estimate_bytes = partial(estimate_result_bytes, service, job, table)
    return CachedCall(function, (job.id, *args), job.hub_id, job.finished_at, estimate_bytes)


def estimate_result_bytes(service: Service, job: JobBrief | jobs.Job, table: str | None = None) -> int:
    """Estimate the memory needed to process the job's stored `table`, or by default all of its stored tables."""
    names = [table] if table else list(KINDS[job.kind].tables)
    with service.db.connect() as connection:
        return _BYTES_PER_ROW * sum(results.count_rows(connection, job.id, name) for name in names)


def build_headline_json(service: Service, job_id: UUID) -> str:
    tables = JobTables(service, job_id)
    if tables.job.kind in SCALABLE_KINDS:
        tables = JobTables(service, job_id, season=LATEST_SEASON)
    return build_headline(apply_default_scale(tables.finished_job, tables.load_hub)).model_dump_json()


def _load_stored_rows(service: Service, job_id: UUID, name: str, sort: Sequence[str], scope: TableScope) -> TableRows:
    tables = JobTables(service, job_id, scope.scale, scope.season)
    frame = tables.load_table(name)
    return FrameRows(sort_frame(frame, sort, tables.get_column_roles(frame)) if sort else frame)


def _stream_stored_rows(
    service: Service, job_id: UUID, name: str, query: TableQuery, scope: TableScope
) -> StreamedRows:
    table = results.describe_table(service.db, job_id, name)
    where = JobTables(service, job_id, season=scope.season).row_filter
    frames = results.iter_chunks(service.db, job_id, name, where=where)
    predicates = query.build_predicates(table.schema)
    chunks = (chunk for frame in frames for chunk in FrameRows(frame, predicates).iter_chunks())
    return StreamedRows(chunks, table.n_rows, _CHUNK_BYTES)


def _compute_derived_rows(
    service: Service, job_id: UUID, name: str, query: TableQuery, sort: Sequence[str], scope: TableScope
) -> TableRows:
    """Compute a derived table. Filters on models and tasks apply to its input, and the others to its output."""
    tables = JobTables(service, job_id, scope.scale, scope.season)
    kind = KINDS[tables.job.kind]
    table = kind.derived_tables[name]
    source = tables.load_table(table.source)
    label_columns = kind.tables[table.source].get_label_columns(source.schema, tables.job.summary)
    option_names = table.options.model_fields.keys() - (EvaluationOptions.model_fields.keys() & set(label_columns))
    option_query, filters = query.split_parameters(option_names.__contains__)
    options = option_query.parse_options(table.options)
    if scope.season and "season" in option_names:
        options = options.model_copy(update={"season": scope.season})
    before, after = filters.split_parameters(label_columns.__contains__)
    roles = tables.get_column_roles(source)
    frame = table.compute(source, options, roles, before.build_predicates(source.schema))
    return FrameRows(sort_frame(filter_rows(frame, after.build_predicates(frame.schema)), sort, roles))


def _load_excerpt_rows(
    service: Service, job_id: UUID, name: str, query: TableQuery, sort: Sequence[str], scope: TableScope
) -> TableRows:
    tables = JobTables(service, job_id)
    job = tables.job

    def load_forecasts() -> pl.DataFrame:
        selection = select_forecasts(tables.load_hub(), JOB_REQUEST_ADAPTER.validate_python(job.request))
        return selection.forecasts.filter(KINDS[job.kind].excerpt_tables[name].build_predicate(job.summary))

    forecasts = service.cache.get_or_compute((job_id, job.finished_at, name), load_forecasts)
    forecast_filters, row_filters = table_rows.split_predicates(forecasts, query)
    roles = tables.get_column_roles(forecasts)
    forecasts = roles.filter_season(forecasts, scope.season)
    return table_rows.build_forecast_rows(filter_rows(forecasts, forecast_filters), row_filters, sort, roles)


def build_plot_json(service: Service, job_id: UUID, query: TableQuery) -> bytes:
    """Return the plot that `query` selects by `model_id` and task columns, as JSON with each table a list of rows."""
    tables = JobTables(service, job_id)
    hub = tables.load_hub()
    label_schema = create_empty_forecasts(hub.config.columns).drop("output_type", "output_type_id", "value").schema
    fields = vars(build_plot(hub, tables.finished_job, query.build_predicates(label_schema)))
    rows = {name: value.to_dicts() for name, value in fields.items() if isinstance(value, pl.DataFrame)}
    return to_json(fields | rows, inf_nan_mode="strings")


def build_submission_file(service: Service, job_id: UUID, options: SubmissionOptions) -> HubFile:
    """Build a job's submission file from the hub at the job's revision, so that it is reproducible."""
    tables = JobTables(service, job_id)
    job = tables.job
    if not (write_file := KINDS[job.kind].build_submission):
        supported_kinds = " or ".join(name for name, kind in KINDS.items() if kind.build_submission)
        raise NotFoundError(f"this {job.kind} job has no submission: the job kind must be {supported_kinds}")
    return write_file(tables.finished_job, tables.load_hub(), options)
