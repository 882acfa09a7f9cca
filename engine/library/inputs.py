"""Conversion of the library's inputs: data frames of any library to tables, and tables or a checkout to a `Hub`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import narwhals as nw
import polars as pl
import pyarrow as pa
from narwhals.dependencies import is_pandas_dataframe
from narwhals.typing import IntoFrame

from hubscore.engine.hub.columns import cast_task_columns, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.observation_snapshots import apply_history, apply_snapshot, drop_conflicts, get_current_as_of
from hubscore.engine.hub.observation_versions import Observations, merge_observations
from hubscore.engine.hub.packed import create_empty_forecasts
from hubscore.engine.hub.settings import add_location_names, apply_settings
from hubscore.engine.ingestion.checkout import Checkout, batch_files
from hubscore.engine.ingestion.conventions import HubConventions
from hubscore.engine.ingestion.file_formats import RawTable, read_table
from hubscore.engine.ingestion.model_output import read_model_output
from hubscore.engine.ingestion.observation_files import ObservationFiles, find_observation_files
from hubscore.engine.ingestion.observation_history import ObservationHistory, read_observation_history
from hubscore.engine.ingestion.observation_tables import combine_tables
from hubscore.engine.ingestion.observations import ObservationUpload, read_location_names, read_observations
from hubscore.engine.ingestion.submission_files import SubmissionBatch, merge_file_columns, read_submission_files
from hubscore.engine.ingestion.warning_collector import WarningCollector, group_refusals
from hubscore.engine.runner import get_core_count
from hubscore.engine.selection.ensemble_inference import infer_published_models
from hubscore.schemas.errors import HubscoreError, InvalidInputError, ValidationIssue
from hubscore.schemas.hubs import HubUpdate, ObservationSource, describe_refusal

_BATCH_BYTES = 2**24
IMPORTANCE_COLUMNS = ("model_id", "importance", "std_error", "score", "ensemble_score")  # besides the task columns


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class ArrowDataset(Protocol):
    def to_table(self) -> Any: ...


PathArgument = str | os.PathLike[str]
Frame = IntoFrame | ArrowStream | ArrowDataset


def to_raw_table(frame: Frame, name: str) -> RawTable:
    """Convert `frame` as if it had been uploaded in a file called `name`."""
    return RawTable(_to_arrow(frame, name), file=name)


def to_result_table(frame: Frame) -> pl.DataFrame:
    """Restore a job's table to the engine's dtypes after a round trip through another data frame library."""
    rows = frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(_to_arrow(frame, "rows"))
    categoricals = pl.selectors.categorical() | pl.selectors.enum()
    return rows.with_columns(categoricals.cast(pl.String), pl.selectors.float().fill_nan(None))


def _to_arrow(frame: Any, name: str) -> Any:
    if is_pandas_dataframe(frame):
        return _convert_pandas_frame(frame)
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect().to_arrow(compat_level=pl.CompatLevel.newest())
    wrapped = nw.from_native(frame, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.LazyFrame):
        return (wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped).to_arrow()
    if hasattr(frame, "to_table"):
        return frame.to_table()
    if hasattr(frame, "__arrow_c_stream__"):
        with suppress(pa.ArrowInvalid):  # a single column is a stream too
            return pa.table(frame)
    raise InvalidInputError(f"{name} must be a polars, pandas or Arrow frame, not {type(frame).__name__}")


def _convert_pandas_frame(frame: Any) -> Any:
    """Convert named index levels to columns. An unnamed index is dropped, as it would be read as a task column."""
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    return pa.table([_convert_pandas_series(column) for _, column in frame.items()], list(map(str, frame.columns)))


def _convert_pandas_series(column: Any) -> Any:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # mixed types, such as levels and categories in one column
        return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def read_hub(
    folder: PathArgument,
    *,
    observations: PathArgument | Sequence[PathArgument] | None = None,
    columns: Mapping[str, str] | None = None,
    non_members: Sequence[str] = (),
    ensemble: Mapping[str, str] | None = None,
    baseline: str | None = None,
    ignore: Sequence[Mapping[str, Any]] = (),
) -> Hub:
    """Read a hub checkout into memory, as the service would store it after a first `push`.

    Args:
        folder: The checkout directory.
        observations: One or more files of observations, in place of those in `target-data`.
        columns: Mapping from those files' column names to the hubverse names.
        non_members: Models that are never ensemble members.
        ensemble: The published ensemble's `model_id`, `ensemble_fun` and `agg_fun`; see docs/hub.md.
        baseline: The model id of the hub's baseline.
        ignore: Combinations of column values whose forecasts every job excludes.

    Returns:
        The hub. Its `notes` list skipped and rejected files, and every job repeats them as warnings.

    Example:
        >>> import tempfile
        >>> from hubscore.engine import synthetic_hub
        >>> model_output, _ = synthetic_hub(models=1, rounds=1)
        >>> with tempfile.TemporaryDirectory() as checkout:
        ...     (directory := Path(checkout, "model-output", "aspen-arima")).mkdir(parents=True)
        ...     model_output.write_csv(directory / "2025-10-18-aspen-arima.csv")
        ...     read_hub(checkout).notes
        []
    """
    settings = {"non_members": non_members, "ensemble": ensemble, "baseline": baseline, "ignore": ignore}
    paths = [observations] if isinstance(observations, str | os.PathLike) else observations or ()
    checkout = Checkout(Path(folder))
    sources = find_observation_files(checkout, list(map(Path, paths)), columns or {})
    return _read_checkout(checkout, HubUpdate.from_dict(settings), sources)


def _read_checkout(checkout: Checkout, settings: HubUpdate, sources: list[ObservationFiles]) -> Hub:
    config, collector = apply_settings(apply_settings(HubConfig(), checkout.settings), settings), WarningCollector()
    listing, observed = checkout.list_submissions(), Observations()
    for files in sources:
        try:
            table = combine_tables(files, {path: path.read_bytes() for path in files.paths}, config)
            checkout.warnings += table.notes
            if table.content is not None:
                raw = read_table(table.content, table.name)
                history = read_observation_history(checkout.root, files, table, config)
                observed, upload = _add_observations(observed, raw, files.source, config, pushed=True, history=history)
                collector.add_warnings(upload.warnings)
                config = add_location_names(config, upload.location_names)
        except HubscoreError as error:
            listing.rejected[files.base_path] = describe_refusal(error)[0]
    conventions = _build_conventions(config, (), observed)
    names, warnings = read_location_names(
        checkout.read_location_tables(), _build_conventions(config, (), Observations())
    )
    config = add_location_names(config, names, overwrite=True)

    def read_batch(paths: list[Path]) -> SubmissionBatch:
        return read_submission_files([(path.name, path.read_bytes()) for path in paths], config, conventions)

    with ThreadPoolExecutor(get_core_count()) as pool:
        batches = list(pool.map(read_batch, batch_files(listing.submissions, _BATCH_BYTES)))
    outcomes = [outcome for batch in batches for outcome in batch.outcomes]
    config = merge_file_columns(config, outcomes)
    for path, outcome in zip(listing.submissions, outcomes, strict=True):
        collector.add_outcome(checkout.format_path(path), outcome)
        if outcome.causes and not outcome.columns:
            listing.rejected[path] = outcome.causes[0]
    collector.add_skipped_files({checkout.format_path(path): reason for path, reason in listing.skipped.items()})
    refusals = group_refusals({checkout.format_path(path): [why] for path, why in sorted(listing.rejected.items())})
    rejections = [f"{paths} was refused: {causes[0]}" for paths, causes in refusals]
    parts = [frame for batch in batches for frame in batch.get_accepted_frames()]
    notes = [*dict.fromkeys(checkout.warnings), *warnings, *rejections, *collector.format_lines()]
    return _assemble_hub(config, parts, observed, notes)


def build_hub_from_tables(
    model_output: RawTable, observed: RawTable | None, tasks: dict[str, Any] | None = None
) -> Hub:
    """Build a hub from two tables, validated like uploads. `observed` is oracle output or a time series."""
    config = apply_settings(HubConfig(), HubUpdate.from_dict({"tasks": tasks}))

    def load_observations(config: HubConfig, *parts: pl.DataFrame) -> tuple[Observations, list[ValidationIssue]]:
        if observed is None:
            return Observations(), []
        is_series = "observation" in observed.table.column_names and "oracle_value" not in observed.table.column_names
        source: ObservationSource = "time-series" if is_series else "oracle-output"
        observations, upload = _add_observations(Observations(), observed, source, config, *parts)
        return observations, upload.warnings

    # Whichever table retains its leading zeros determines the spelling for the other.
    observations, warnings = load_observations(config)
    upload = read_model_output([model_output], config, _build_conventions(config, (), observations))
    if upload.warnings or len(observations.series):
        observations, warnings = load_observations(upload.config, upload.forecasts)
    return _assemble_hub(upload.config, [upload.forecasts], observations, list(map(str, upload.warnings + warnings)))


def _build_conventions(config: HubConfig, parts: Sequence[pl.DataFrame], observed: Observations) -> HubConventions:
    return HubConventions.from_data(config, _concat_forecasts(config, parts) if parts else pl.DataFrame(), observed)


def _add_observations(
    existing: Observations,
    raw: RawTable,
    source: ObservationSource,
    config: HubConfig,
    *parts: pl.DataFrame,
    pushed: bool = False,
    history: ObservationHistory | None = None,
) -> tuple[Observations, ObservationUpload]:
    upload = read_observations(raw, config, _build_conventions(config, parts, existing), source, pushed=pushed)
    versions = drop_conflicts(upload.versions) if pushed else upload.versions
    if history:
        earlier = apply_history(pl.DataFrame(), history.versions, ())
        versions = apply_snapshot(earlier, upload.versions, config, (), get_current_as_of()).drop("_until")
    # Without as_of values or nulls, every row is already a distinct change.
    elif versions["as_of"].null_count() < len(versions) or versions["oracle_value"].has_nulls():
        versions = merge_observations(pl.DataFrame(), versions, "overrule").drop("_until")
    return replace(existing, **{"oracle" if source == "oracle-output" else "series": versions}), upload


def _concat_forecasts(config: HubConfig, parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    empty = create_empty_forecasts(dict.fromkeys(get_task_columns(config.columns), "text"))
    forecasts = pl.concat([empty, *parts], how="diagonal", rechunk=True).select(empty.columns)
    return cast_task_columns(forecasts, config.columns)


def _assemble_hub(config: HubConfig, parts: list[pl.DataFrame], observations: Observations, notes: list[str]) -> Hub:
    hub = Hub.from_frames(config, _concat_forecasts(config, parts), observations, notes)
    if not (config.models or config.ensemble):
        return hub
    return replace(hub, inventory=replace(hub.inventory, config=replace(config, found=infer_published_models(hub))))
