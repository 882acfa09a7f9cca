"""Combination of a source's observation files into one table, with the hubverse's names for the hub's own columns."""

import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.observations import find_date_like_columns
from hubscore.engine.ingestion.table_validator import extract_columns
from hubscore.engine.ingestion.value_parsing import parse_value_column
from hubscore.schemas.errors import HubscoreError, InvalidInputError
lazy from hubscore.engine.ingestion.observation_files import ObservationFiles

_HEADER_BYTES = 2**16


@dataclass
class CombinedTable:
    name: str  # for messages
    content: bytes | None = None  # None if no inferred file has observations
    paths: list[Path] = field(default_factory=list)  # the files that it comprises
    notes: list[str] = field(default_factory=list)  # what was inferred, and why a table was not used


def read_column_names(content: bytes, name: str, known: Iterable[str] = ()) -> list[str]:
    """Return a table's canonical column names. Of a CSV file, only the start is parsed."""
    is_csv = name.lower().endswith(".csv") and not content.startswith(b"PAR1")  # a combined table is Parquet
    if is_csv and (end := content.find(b"\n", _HEADER_BYTES)) > 0:
        content = content[:end]
    return list(extract_columns(read_table(content, name), ("observation", *known)))


def combine_tables(files: ObservationFiles, contents: Mapping[Path, bytes], config: HubConfig) -> CombinedTable:
    """Return `contents`, which are versions of `files`, as one file. A standard file is returned unchanged."""
    paths = list(contents)
    if paths == [files.base_path] and not files.renames and _is_standard(files, contents[paths[0]], config):
        return CombinedTable(files.base_path.name, contents[paths[0]], paths)
    top_level = [path for path in paths if path.with_suffix("") == files.base_path != path]
    if top_level and len(paths) > 1:
        raise InvalidInputError(
            f"target-data has {files.source} more than once: remove {top_level[0].name}, or the others"
        )
    combined, frames, unused_renames = CombinedTable(files.base_path.name), [], set(files.renames)
    for path, content in contents.items():
        try:
            frame = _read_as_text(path, content, files, config)
            unused_renames -= set(frame.columns)
            frame = _rename_columns(frame, files.renames)
            if files.is_inferred and not _is_time_series(frame, config):
                continue
            frames.append(
                _standardize_series(frame, path, files, config, combined.notes)
                if files.source == "time-series"
                else frame
            )
            combined.paths.append(path)
        except HubscoreError as error:
            if not files.is_inferred:
                raise
            combined.notes.append(f"a table in target-data was not used: {error}")
    if unused_renames:
        raise InvalidInputError(f"{paths[0].name} has no column {min(unused_renames)}")
    if frames:
        date_column = config.find_date_column(frames[0].columns) or ""
        frames = [
            frame.rename({config.find_date_column(frame.columns) or "": date_column or "date"}, strict=False)
            for frame in frames
        ]
        pl.concat(frames, how="diagonal").write_parquet(buffer := io.BytesIO())
        combined.content = buffer.getvalue()
        combined.name = combined.paths[0].name if files.is_inferred else combined.name
    return combined


def _is_standard(files: ObservationFiles, content: bytes, config: HubConfig) -> bool:
    if files.source == "oracle-output":
        return True
    try:
        names = read_column_names(content, files.base_path.name, config.rules.target_keys)
    except HubscoreError:
        return not files.is_inferred  # reading it reports the cause
    has_target = not files.is_inferred or set(config.rules.target_keys) <= set(names)
    return "observation" in names and has_target and bool(config.find_date_column(names))


def _read_as_text(path: Path, content: bytes, files: ObservationFiles, config: HubConfig) -> pl.DataFrame:
    """Read one file. A directory named `column=value` adds that column to the files below it."""
    known = ("observation", *config.rules.allowed_values, *files.renames)
    columns = extract_columns(read_table(content, path.name), known)
    try:
        texts = {name: parse_value_column(column.cast("large_string")) for name, column in columns.items()}
    except (ValueError, NotImplementedError) as error:
        raise InvalidInputError(f"{path.name} has a column that cannot be read: {error}") from None
    frame = pl.DataFrame({name: column.cast(pl.String) for name, column in texts.items()})
    for segment in files.get_partitions(path):
        name, equals, value = segment.partition("=")
        if equals and name not in frame.columns:
            text = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            frame = frame.with_columns(pl.lit(text, pl.String).alias(name))
    return frame


def _rename_columns(frame: pl.DataFrame, renames: Mapping[str, str]) -> pl.DataFrame:
    """A renamed column replaces an existing column of the new name."""
    renames = {old: new for old, new in renames.items() if old in frame.columns}
    return frame.drop(set(renames.values()) - renames.keys(), strict=False).rename(renames)


def _is_time_series(frame: pl.DataFrame, config: HubConfig) -> bool:
    has_dates = config.find_date_column(frame.columns) or find_date_like_columns(frame)
    return bool(has_dates) and {"model_id", "oracle_value", "output_type"}.isdisjoint(frame.columns)


def _standardize_series(
    frame: pl.DataFrame, path: Path, files: ObservationFiles, config: HubConfig, notes: list[str]
) -> pl.DataFrame:
    """Infer the date, value and target columns that a table lacks, and raise if there are several candidates."""
    rules, renames = config.rules, {}
    date_column = config.find_date_column(rules.allowed_values) or "date"
    others = frame.drop("as_of", *rules.allowed_values, strict=False)
    if not config.find_date_column(frame.columns) and (dates := find_date_like_columns(others)):
        renames[_get_only_column(dates, date_column, path)] = date_column
    if "observation" not in frame.columns:
        texts = (column.drop_nulls() for column in others.drop("location", "date", strict=False))
        numeric = [text.name for text in texts if len(text) and not text.cast(pl.Float64, strict=False).has_nulls()]
        candidates = ["value"] if "value" in frame.columns else numeric
        renames[_get_only_column(candidates, "observation", path, frame.columns)] = "observation"
    inferred = [f"{old} as {new}" for old, new in renames.items()]
    frame, targets = frame.rename(renames), sorted(rules.allowed_values.get(rules.target_column, ()))
    if rules.target_column not in frame.columns and len(targets) > 1 and (files.is_inferred or len(files.paths) > 1):
        if len(named := _find_named_targets(path, targets)) == 1:
            frame = frame.with_columns(pl.lit(named[0]).alias(rules.target_column))
            inferred.append(f"its name as the target {named[0]}")
        elif files.is_inferred:
            raise InvalidInputError(f"{path.name} has no column {rules.target_column}, and its name shows no target")
    if inferred:
        notes.append(f"{path.name} is read with {' and '.join(inferred)}")
    return frame


def _get_only_column(candidates: list[str], role: str, path: Path, all_columns: Iterable[str] = ()) -> str:
    if len(candidates) != 1:
        names = ", ".join(candidates or all_columns)
        raise InvalidInputError(
            f"{path.name} needs a column {role}: pass --column NAME={role}, with NAME one of {names}"
        )
    return candidates[0]


def _find_named_targets(path: Path, targets: list[str]) -> list[str]:
    """Return the targets whose distinguishing words are all in the file's name."""
    name_words, *target_words = (set(re.findall(r"[^\W_]+", text.casefold())) for text in (path.stem, *targets))
    shared = set.intersection(*target_words)
    return [target for target, words in zip(targets, target_words, strict=True) if set() < words - shared <= name_words]
