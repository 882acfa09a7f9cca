"""Tables of a hub at one revision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from uuid import UUID

import polars as pl

from hubscore.app.service import table_rows
from hubscore.app.service.cached_calls import CachedCall, TableView
from hubscore.app.service.context import Service
from hubscore.app.service.hub_loader import estimate_read_bytes
from hubscore.app.service.query import TableQuery
from hubscore.app.service.table_rows import FrameRows, StreamedRows, TableRows
from hubscore.app.store import hubs, submissions
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.packed import create_empty_forecasts
from hubscore.engine.hub.seasons import SEASON_COLUMN, get_season_rounds, get_seasons, resolve_season
from hubscore.schemas.aggregates import EvaluationOptions
from hubscore.schemas.base import StrictModel
from hubscore.schemas.errors import InvalidInputError

_BATCH_BYTES = 8 * 2**20  # submission data per read in a streamed download
# Multipliers on the memory to load forecasts: serving copies them, and sorting in long form copies more.
_PACKED_MEMORY_FACTOR, _LONG_MEMORY_FACTOR = 2, 4
_TABLES_BY_ROUND = ("submissions", "members", "agreement")
type Loader = Callable[..., pl.DataFrame]


@dataclass(frozen=True)
class HubQuery:
    """A request for one of a hub's tables."""

    hub_id: int
    revision: int
    data_version: tuple[UUID, int]  # the revision's UUID, and the hub's first revision, on which `revisions` depends
    query: TableQuery
    sort: tuple[str, ...]


def expand_season(service: Service, hub_id: int, revision: int, table: str, query: TableQuery) -> TableQuery:
    """Replace the parameter `season` with a filter on rounds, unless a task column has that name."""
    inventory = service.load_hub(hub_id, revision).inventory
    config = inventory.config
    column = config.round_column if table == "model-output" else "round" if table in _TABLES_BY_ROUND else None
    if not column or SEASON_COLUMN in config.columns:
        return query
    season_query, remaining = query.split_parameters(SEASON_COLUMN.__eq__)
    rounds, season = get_season_rounds(inventory), season_query.parse_options(EvaluationOptions).season
    if not (name := resolve_season(season or "", list(get_seasons(inventory)), list(rounds), "the hub")):
        return remaining
    others = set(inventory.rounds.cast(pl.String)).difference(rounds.get(name, ()))
    return TableQuery.from_items([*remaining.items, *((f"{column}.not", round_) for round_ in sorted(others))])


def build_frame_view(load: Loader, model: type[StrictModel] | None, request: HubQuery) -> TableView:
    """Build a view of `load(service, hub_id, revision)`. If `model` is set, `load` also gets the parsed options."""
    options, filters = request.query.split_parameters(lambda name: model is not None and name in model.model_fields)
    arguments = (load, model, replace(request, query=options))
    return TableView(CachedCall(_load_frame_rows, arguments, request.hub_id, request.data_version), filters)


def _load_frame_rows(service: Service, load: Loader, model: type[StrictModel] | None, request: HubQuery) -> TableRows:
    frame = load(service, request.hub_id, request.revision, *([request.query.parse_options(model)] if model else []))
    service.run_query(hubs.get_revision_uuid, request.hub_id, request.revision)  # raises if erased during the read
    if request.sort:
        config = service.run_query(hubs.get_config, request.hub_id, request.revision)
        frame = table_rows.sort_frame(frame, request.sort, _get_column_roles(config, frame))
    return FrameRows(frame)


def _get_column_roles(config: HubConfig, frame: pl.DataFrame) -> ColumnRoles:
    # Tables with a hub-independent schema name this column `round`.
    round_column = config.round_column if config.round_column in frame.columns else "round"
    if frame.schema.get(round_column or "") != pl.String:
        return ColumnRoles()
    rounds = frame[round_column or ""].unique().drop_nulls().alias(config.round_column or "round")
    return ColumnRoles(round_column, rounds=tuple(config.sort_rounds(rounds)))


def build_model_output_view(service: Service, request: HubQuery) -> TableView:
    def estimate_bytes() -> int:
        size = estimate_read_bytes(_ForecastScan(service, request).inventory.entries)
        if size > service.settings.max_job_bytes:
            raise InvalidInputError(
                "paging or sorting these forecasts exceeds the memory limit (HUBSCORE_MAX_JOB_BYTES): "
                "filter by round or model, or download them unsorted as CSV or Parquet"
            )
        return size * (_LONG_MEMORY_FACTOR if table_rows.has_per_row_key(request.sort) else _PACKED_MEMORY_FACTOR)

    call = CachedCall(_load_model_output_rows, (request,), request.hub_id, request.data_version, estimate_bytes)
    return TableView(call, stream=None if request.sort else lambda: _ForecastScan(service, request).stream_rows())


def _load_model_output_rows(service: Service, request: HubQuery) -> TableRows:
    scan = _ForecastScan(service, request)
    forecasts = scan.hub.read_forecasts(scan.inventory, scan.forecast_filters)
    roles = _get_column_roles(scan.hub.config, forecasts) if request.sort else ColumnRoles()
    return table_rows.build_forecast_rows(forecasts, scan.row_filters, request.sort, roles)


class _ForecastScan:
    """The submissions that match a query, and its predicates on forecasts and on long-form rows."""

    def __init__(self, service: Service, request: HubQuery) -> None:
        self.hub = service.load_hub(request.hub_id, request.revision)
        empty = create_empty_forecasts(self.hub.config.columns)
        self.forecast_filters, self.row_filters = table_rows.split_predicates(empty, request.query)
        entry_query, _ = request.query.split_parameters(self.hub.config.entry_columns.__contains__)
        self.inventory = self.hub.inventory.filter_entries(*entry_query.build_predicates(empty.schema))

    def stream_rows(self) -> StreamedRows:
        # A submission is read in full, even if the query selects only one of its targets.
        entries = self.hub.inventory.entries.filter(pl.col("_id").is_in(self.inventory.entries["_id"].implode()))
        sizes = entries.group_by("_id", maintain_order=True).agg(pl.col("_values", "_forecasts").sum())
        count = max(1, estimate_read_bytes(sizes) // _BATCH_BYTES)
        values = pl.col("_values")
        batches = sizes.with_columns(_batch=(values.cum_sum() - values) * count // values.sum()).partition_by("_batch")

        def read_batches() -> Iterator[pl.DataFrame]:
            for batch in batches or [sizes]:
                inventory = self.inventory.filter_entries(pl.col("_id").is_in(batch["_id"].implode()))
                yield self.hub.read_forecasts(inventory, self.forecast_filters)

        chunks = table_rows.iter_forecast_chunks(read_batches(), self.row_filters)
        return StreamedRows(chunks, int(sizes["_values"].sum()), max(map(estimate_read_bytes, batches), default=0))


def load_submission_table(service: Service, hub_id: int, revision: int) -> pl.DataFrame:
    rows = [
        (row.model_id, row.round or None, row.added_in, sum(c[3] for c in row.contents), row.file_sha256, row.pushed)
        for row in service.run_query(submissions.list_submissions, hub_id, revision)
    ]
    schema = {"model_id": str, "round": str, "added_in": int, "n_rows": int, "file_sha256": str, "pushed": bool}
    return pl.DataFrame(rows, schema, orient="row")
