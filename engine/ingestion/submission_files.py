"""Reading of a checkout's submission files, each accepted or refused on its own. Shared by `push` and `read_hub`.

Validation has a fixed cost per table, and a hub has thousands of small files. So files with equal columns are
validated as one table, and a file is validated alone only if it has errors or that could change its result.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel

from hubscore.engine.categorical import CategoricalColumn
from hubscore.engine.hub.columns import ROUND_ID, ColumnType, is_iso_date
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.conventions import HubConventions, check_forecasts, check_unlisted_values
from hubscore.engine.ingestion.file_formats import EmptyFileError, FileContent, RawTable, read_table
from hubscore.engine.ingestion.model_output import FILE_INDEX, ForecastUpload, UploadOrigin, read_forecast_table
from hubscore.engine.ingestion.submission_names import SubmissionName
from hubscore.engine.ingestion.table_validator import TableValidator
from hubscore.schemas.errors import HubscoreError, ValidationIssue
from hubscore.schemas.hubs import describe_refusal

_MAX_GROUP_ROWS = 2**18


class FileOutcome(BaseModel):
    """The result of reading one file of a checkout, without its data."""

    columns: dict[str, ColumnType] = {}  # the task columns; empty unless the file has valid forecasts
    round_column: str | None = None
    warnings: list[ValidationIssue] = []
    causes: list[str] = []  # why the file was refused or, if it has `columns`, some of its forecasts


@dataclass
class SubmissionBatch:
    outcomes: list[FileOutcome]  # one per file
    frames: list[pl.DataFrame] = field(default_factory=list)  # packed; `FILE_INDEX` is the index into `outcomes`

    def iter_layouts(self) -> Iterator[tuple[FileOutcome, pl.DataFrame]]:
        """Yield the forecasts of the files that have equal columns, with the outcome of the first."""
        by_layout = defaultdict(list)
        for frame in filter(len, self.frames):
            outcome = self.outcomes[frame[FILE_INDEX][0]]
            by_layout[outcome.round_column, frozenset(outcome.columns.items())].append(frame)
        for frames in by_layout.values():
            yield self.outcomes[frames[0][FILE_INDEX][0]], pl.concat(frames, how="diagonal")

    def get_accepted_frames(self) -> list[pl.DataFrame]:
        """Return `frames` without the files that `merge_file_columns` refused."""
        accepted = [index for index, outcome in enumerate(self.outcomes) if outcome.columns]
        return [frame.filter(pl.col(FILE_INDEX).is_in(accepted)) for frame in self.frames]


def read_submission_files(
    files: Sequence[tuple[str, FileContent]], config: HubConfig, conventions: HubConventions, max_rows: int = 2**31 - 1
) -> SubmissionBatch:
    """Validate and pack `files`, which are pairs of a file name and its content. `max_rows` limits each file."""
    reader = _BatchReader(SubmissionBatch([FileOutcome() for _ in files]), config, conventions)
    groups: dict[pa.Schema, dict[int, RawTable]] = defaultdict(dict)
    row_count = 0
    for index, (name, content) in enumerate(files):
        try:
            raw = read_table(content, name, max_rows)
        except HubscoreError as error:
            reader.record_error(index, error)
            continue
        groups[raw.table.schema][index] = raw
        if (row_count := row_count + len(raw.table)) > _MAX_GROUP_ROWS:
            reader.read_groups(groups.values())
            groups, row_count = defaultdict(dict), 0
    reader.read_groups(groups.values())
    for outcome, forecasts in reader.batch.iter_layouts():  # these warnings compare files, and go with the first
        layout = config.with_columns(outcome.columns, outcome.round_column)
        outcome.warnings += check_forecasts(forecasts, conventions, layout)
    return reader.batch


def merge_file_columns(config: HubConfig, outcomes: Iterable[FileOutcome]) -> HubConfig:
    """Return `config` with the files' columns, and refuse the files that do not fit.

    tasks.json has already decided the columns. In a new hub without it, those of the most files win.
    """
    by_layout = defaultdict(list)
    for outcome in outcomes:
        if outcome.columns:
            by_layout[outcome.round_column, tuple(outcome.columns.items())].append(outcome)
    file_counts = Counter(frozenset(outcome.columns) for group in by_layout.values() for outcome in group)
    for group in sorted(by_layout.values(), key=lambda group: -file_counts[frozenset(group[0].columns)]):
        try:
            config = config.merge_columns(group[0].columns)
        except HubscoreError as error:
            for outcome in group:
                outcome.columns, outcome.warnings, outcome.causes = {}, [], describe_refusal(error)
    return config


@dataclass(frozen=True)
class _BatchReader:
    batch: SubmissionBatch
    config: HubConfig
    conventions: HubConventions

    def record_error(self, index: int, error: HubscoreError) -> None:
        self.batch.outcomes[index].causes = [] if isinstance(error, EmptyFileError) else describe_refusal(error)

    def read_groups(self, groups: Iterable[Mapping[int, RawTable]]) -> None:
        for tables in groups:
            with suppress(HubscoreError):
                self._read_together(tables)
            for index, raw in tables.items():
                try:
                    if not self.batch.outcomes[index].columns:
                        self._read_alone(index, raw)
                except HubscoreError as error:
                    self.record_error(index, error)

    def _read_alone(self, index: int, raw: RawTable) -> None:
        table, upload = TableValidator(raw, "value", self.config, self.conventions), ForecastUpload(self.config)
        forecasts, out_of_bounds = read_forecast_table(table, UploadOrigin(pushed=True), upload)
        if forecasts.is_empty() or out_of_bounds < table.error_count:
            if table.error_count:
                raise table.build_error()
            return
        outcome = self._accept(index, upload.config, forecasts.columns, upload.warnings)
        if out_of_bounds:  # the hub accepted the file, possibly under earlier bounds, so the rest remains valid
            first = table.get_errors()[0]
            detail = f"{first.detail}; such forecasts are left out ({upload.skipped_count} in all)"
            outcome.causes = describe_refusal(HubscoreError(detail, [first.model_copy(update={"detail": detail})]))
        self.batch.frames.append(forecasts.with_columns(pl.lit(index, pl.Int32).alias(FILE_INDEX)))

    def _read_together(self, tables: Mapping[int, RawTable]) -> None:
        """Accept the files that are valid as one table, if each is read exactly as it would be alone."""
        names = {index: SubmissionName.from_path(raw.file or "") for index, raw in tables.items()}
        keys = [(index, name.model, name.round) for index, name in names.items() if name and name.has_date]
        if len(keys) < 2 or not (validated := self._concat_tables([tables[index] for index, _, _ in keys], keys)):
            return
        upload = ForecastUpload(self.config)
        forecasts, _ = read_forecast_table(validated, UploadOrigin(pushed=True), upload)
        round_column = upload.config.round_column
        if validated.warnings or forecasts.is_empty() or round_column in (None, ROUND_ID):
            return
        invalid_files = [int(i) for i in validated.text[FILE_INDEX].take_rows(validated.is_invalid).labels if i]
        forecasts = forecasts.with_columns(pl.col(FILE_INDEX).cast(pl.Int32))
        actual_keys = forecasts.select(FILE_INDEX, "model_id", round_column).unique().rows()
        invalid_files += [index for index, _, _ in set(actual_keys) - set(keys)]
        forecasts = forecasts.filter(~pl.col(FILE_INDEX).is_in(invalid_files))
        # Only the columns with unlisted values are examined per file.
        unlisted = [pl.col(issue.column).unique() for issue in upload.warnings if issue.column]
        for labels in forecasts.group_by(FILE_INDEX).agg(unlisted).iter_rows(named=True):
            index = labels.pop(FILE_INDEX)
            warnings = check_unlisted_values(labels, self.config, tables[index].file)
            self._accept(index, upload.config, forecasts.columns, warnings)
        self.batch.frames.append(forecasts)

    def _concat_tables(self, tables: list[RawTable], keys: list[tuple[int, str, str]]) -> TableValidator | None:
        """Return None if one file's dates or decimal commas could decide how another's are read."""
        combined = pa.concat_tables([raw.table for raw in tables])
        raw = RawTable(combined, np.arange(len(combined), dtype=np.int32))
        table = TableValidator(raw, "value", self.config, self.conventions)
        dates = (column.labels for name, column in table.text.items() if self.config.get_declared_type(name) == "date")
        if table.has_decimal_commas or not all(is_iso_date(label) for labels in dates for label in labels if label):
            return None
        file_by_row = np.repeat(np.arange(len(tables), dtype=np.int32), [len(raw.table) for raw in tables])
        codes = file_by_row[table.line_numbers]  # empty rows have been dropped
        table.text[FILE_INDEX] = CategoricalColumn(codes, [str(index) for index, _, _ in keys])
        table.text.setdefault("model_id", CategoricalColumn.from_codes(codes, [model for _, model, _ in keys]))
        return table

    def _accept(self, index: int, config: HubConfig, names: list[str], warnings: list[ValidationIssue]) -> FileOutcome:
        outcome = self.batch.outcomes[index]
        outcome.columns = {name: type_ for name, type_ in config.columns.items() if name in names}
        outcome.round_column, outcome.warnings = config.round_column, warnings
        return outcome
