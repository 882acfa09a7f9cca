"""Reading of model output files: identify each row's model, round and target, then validate and pack."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools
from hubscore.engine.categorical import CategoricalColumn, build_row_keys, factorize_column, find_run_starts
from hubscore.engine.hub.columns import (
    ROUND_ID,
    STANDARD_COLUMNS,
    ColumnType,
    get_task_columns,
    infer_type_from_values,
)
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.packed import get_forecast_key, pack_forecasts
from hubscore.engine.ingestion.conventions import (
    HubConventions,
    check_forecasts,
    check_unlisted_values,
)
from hubscore.engine.ingestion.file_formats import EmptyFileError, RawTable
from hubscore.engine.ingestion.forecast_validation import validate_forecasts
from hubscore.engine.ingestion.reserved_columns import is_reserved
from hubscore.engine.ingestion.submission_names import MODEL_ID_PATTERN, SubmissionName
from hubscore.engine.ingestion.table_validator import TableValidator
from hubscore.engine.ingestion.task_rules import check_listed_rounds, drop_unlisted_columns
from hubscore.engine.ingestion.value_parsing import validate_text
from hubscore.schemas.errors import MAX_ISSUES, InvalidInputError, ValidationIssue
from hubscore.schemas.options import OutputType

FILE_INDEX = "_file"  # the column of packed forecasts that identifies their file


@dataclass(frozen=True)
class UploadOrigin:
    """Metadata that the client supplies with a file."""

    model_id: str | None = None
    round_id: str | None = None
    pushed: bool = False  # from a checkout, so the file must contain only the submission in its name


def resolve_key_columns(table: TableValidator, origin: UploadOrigin) -> dict[str, ColumnType]:
    """Add the columns implied by the file name or tasks.json, and return the types of the task columns."""
    config, name = table.config, _resolve_model_ids(table, origin)
    label = (origin.round_id or "").strip() or (name.round if name else None)
    # A trusted label is checked against the rows: a mislabelled file would replace another round's submission.
    trusted = bool(origin.round_id or (name and (name.has_date or name.round in config.rules.round_indices)))
    if origin.pushed or config.columns:
        drop_unlisted_columns(table, origin.pushed)
    round_column = config.find_round_column(list(table.text))
    if label and (not round_column or config.round_column == ROUND_ID or _is_named_round(table, label, round_column)):
        round_column = ROUND_ID
    if round_column != ROUND_ID:
        table.require_columns(*filter(None, [round_column]))
    elif label and ROUND_ID not in table.text and (trusted or not config.rules.rounds):
        table.text[ROUND_ID] = CategoricalColumn.from_constant(label, table.row_count)
    types = table.normalize_task_columns(get_task_columns(table.text), required=round_column)
    if not types:
        table.reject_file("the file has no task column, such as location or target_end_date")
    types |= _add_derived_columns(table, round_column)
    if round_column and label and trusted and not table.error_count:
        _check_round_label(table, label, round_column, origin.pushed)
    elif round_column and label and origin.pushed and len(table.text[round_column].labels) > 1:
        table.reject_file(f"the file has several values of {round_column}, but a submission is for one round")
    check_listed_rounds(table, round_column)
    return types


def _resolve_model_ids(table: TableValidator, origin: UploadOrigin) -> SubmissionName | None:
    """Add or validate `model_id`. Return the parsed file name if it is a submission name."""
    name = SubmissionName.from_path(table.file or "")
    if "model_id" not in table.text:
        model = origin.model_id or (name.model if name else None)
        if not model:
            table.reject_file("missing column model_id: add it, pass ?model_id=, or name the file <round>-<model>.csv")
        table.text["model_id"] = CategoricalColumn.from_constant(model.strip(), table.row_count)
    is_standard = MODEL_ID_PATTERN.fullmatch
    table.normalize_column("model_id", lambda text: text if is_standard(text) else validate_text(text), required=True)
    models = list(filter(None, table.text["model_id"].labels))
    model_text = ", ".join(models[:5])
    if origin.model_id and models != [origin.model_id.strip()]:
        table.reject_file(f"?model_id= is {origin.model_id!r}, but the model_id column has {model_text}")
    if origin.pushed and name and models != [name.model]:
        table.reject_file(f"the file is named for model {name.model}, but its model_id column has {model_text}")
    return name if name and (name.has_date or models == [name.model]) else None


def _is_named_round(table: TableValidator, label: str, date_column: str) -> bool:
    """Return whether the first file of a hub without tasks.json has one date and a label such as `round_9`."""
    if table.config.columns or table.config.rules.rounds or len(table.text[date_column].labels) > 1:
        return False
    return label[0].isalpha() and label[-1].isdigit() and label not in table.text[date_column].labels


def _add_derived_columns(table: TableValidator, round_column: str | None) -> dict[str, ColumnType]:
    rules, names = table.config.rules, get_task_columns(table.text)
    derived = {}
    if round_column == ROUND_ID and ROUND_ID not in names:
        derived[ROUND_ID] = rules.build_round_expr(names)
    if rules.target_column in rules.derived_columns and rules.target_column not in names:
        derived[rules.target_column] = rules.build_target_expr(names)
    if not derived:
        return {}
    _, first, task = np.unique(table.build_row_keys(names), True, True)
    tasks = pl.DataFrame([table.text[name].take_rows(first).to_series(name) for name in names]).with_columns(**derived)
    for name in derived:
        codes, labels = factorize_column(tasks[name])
        table.text[name] = CategoricalColumn.from_codes(codes[task], labels.to_list())
    if ROUND_ID in derived and None in table.text[ROUND_ID].labels:
        advice = "name the file <round>-<model>.csv, pass ?round_id=, or add a round_id column"
        table.reject_file(f"cannot infer the round of the rows: {advice}")
    return {name: rules.get_declared_type(name) or infer_type_from_values(table.text[name].labels) for name in derived}


def _check_round_label(table: TableValidator, label: str, round_column: str, single_round: bool) -> None:
    rules = table.config.rules
    if round_column == ROUND_ID and label in rules.round_indices:
        entry = rules.rounds[rules.round_indices[label]]
        round_column = entry.round_id if entry.round_id_from_variable else ROUND_ID
        table.require_columns(*{round_column} - {ROUND_ID})
    rounds = list(filter(None, table.text[round_column].labels))
    detail = f"the file is labelled as round {label}, but its {round_column} is {', '.join(rounds[:5])}"
    if label not in rounds or (single_round and len(rounds) > 1):
        table.reject_file(detail)
    if len(rounds) > 1:
        table.add_warning(detail, round_column)


@dataclass
class ForecastUpload:
    config: HubConfig  # with the upload's columns merged in
    forecasts: pl.DataFrame = field(default_factory=pl.DataFrame)  # task columns as text; `_file` is the file index
    warnings: list[ValidationIssue] = field(default_factory=list)
    errors: list[ValidationIssue] = field(default_factory=list)
    error_count: int = 0
    skipped_count: int = 0  # invalid forecasts that were dropped

    @property
    def columns(self) -> dict[str, ColumnType]:
        """The task columns present in the upload."""
        return {name: column_type for name, column_type in self.config.columns.items() if name in self.forecasts}


def read_model_output(
    files: Iterable[RawTable | InvalidInputError],
    config: HubConfig,
    conventions: HubConventions | None = None,
    origin: UploadOrigin | None = None,
    skip_invalid: bool = False,
) -> ForecastUpload:
    """Validate and pack model output files. All files are read before raising, so the error lists every issue."""
    conventions, upload = conventions or HubConventions(), ForecastUpload(config)
    names: list[str | None] = []
    parts, unreadable = [], False
    for raw in files:
        try:
            if isinstance(raw, InvalidInputError):
                raise raw
            table = TableValidator(raw, "value", upload.config, conventions)
            del raw  # free the largest object in memory
            part, _ = read_forecast_table(table, origin or UploadOrigin(), upload)
        except InvalidInputError as error:
            unreadable = True
            upload.errors += error.errors
            upload.error_count += len(error.errors)
        else:
            upload.errors += table.get_errors()
            upload.error_count += table.error_count
            parts.append(part.with_columns(_file=pl.lit(len(names), pl.Int32)))
            names.append(table.file)
    if parts:
        upload.forecasts = pl.concat(parts, how="diagonal")
    if len(parts) > 1 and not upload.forecasts.is_empty():
        _drop_cross_file_duplicates(upload, names)
    if upload.errors and (unreadable or not skip_invalid or upload.forecasts.is_empty()):
        raise InvalidInputError.from_issues(upload.errors, upload.error_count)
    if upload.forecasts.is_empty():
        raise InvalidInputError("the upload holds no forecasts")
    upload.warnings += check_forecasts(upload.forecasts, conventions, upload.config)
    return upload


def read_forecast_table(
    table: TableValidator, origin: UploadOrigin, upload: ForecastUpload
) -> tuple[pl.DataFrame, int]:
    """Return the valid forecasts, packed, and the number of rows whose only error is violating the bounds."""
    config = table.config
    table.require_columns("output_type", "output_type_id")
    if not table.row_count:
        raise EmptyFileError.from_details(["the file has a header but no rows"], table.file)
    if reserved := sorted(filter(is_reserved, table.text)):
        table.reject_file(*(f"{name} cannot be a task column: results use that name" for name in reserved))
    types = resolve_key_columns(table, origin)
    table.normalize_output_types()
    table.normalize_ids(get_args(OutputType))
    upload.config = config.merge_columns(types, table.file)
    for name in sorted(types.keys() - {*STANDARD_COLUMNS, *config.columns}) if not config.rules.allowed_values else ():
        table.add_warning("this is read as a task column: forecasts that differ in it are never compared", name)

    missing_draws = table.is_missing & table.text["output_type"].build_mask(lambda type_: type_ == "sample")
    table.flag_rows(table.is_missing & ~missing_draws, "value", lambda _: "the value is missing, not a finite number")
    forecasts, skipped, out_of_bounds = _validate_and_pack(table, missing_draws, upload.config)
    labels = {name: table.text[name].labels for name in types}
    upload.warnings += table.warnings + check_unlisted_values(labels, config, table.file)
    upload.skipped_count += skipped
    return forecasts, out_of_bounds


def _validate_and_pack(table: TableValidator, missing_draws: Bools, config: HubConfig) -> tuple[pl.DataFrame, int, int]:
    """Return the valid forecasts, the number of invalid ones, and the number of rows that only violate bounds."""
    names = [*{FILE_INDEX} & table.text.keys(), "model_id", *get_task_columns(table.text), "output_type"]
    ids = table.text["output_type_id"]
    forecast = table.build_row_keys(names)
    sort_columns = (forecast, int(forecast.max()) + 1), ids.codes_and_cardinality
    order = np.argsort(build_row_keys(sort_columns, table.row_count), kind="stable")
    if missing_draws.any():
        order = order[~missing_draws[order] | table.is_invalid[order]]
    starts = find_run_starts(forecast[order])
    if not len(starts):
        return pl.DataFrame(), 0, 0
    out_of_bounds = validate_forecasts(table, order, starts, config)
    invalid = np.logical_or.reduceat(table.is_invalid[order], starts)
    if invalid.all():
        return pl.DataFrame(), len(starts), out_of_bounds
    if invalid.any():
        order = order[np.repeat(~invalid, np.diff(starts, append=len(order)))]
        starts = find_run_starts(forecast[order])
    keys = {name: table.text[name].take_rows(order[starts]) for name in names}
    # Adding zero turns -0.0 into 0.0, so equal content has equal bytes.
    values = table.values[order] + 0.0
    forecasts = pack_forecasts(keys, CategoricalColumn(ids.codes[order], ids.labels), values, starts)
    return forecasts, int(invalid.sum()), out_of_bounds


def _drop_cross_file_duplicates(upload: ForecastUpload, names: list[str | None]) -> None:
    """Drop forecasts that occur in several files, and record an error for each occurrence."""
    forecasts, key = upload.forecasts, get_forecast_key(upload.forecasts)
    is_duplicate = forecasts.select(key).is_duplicated()
    for row in forecasts.filter(is_duplicate).head(MAX_ISSUES).iter_rows(named=True):
        key_text = ", ".join(f"{name} {row[name]}" for name in key)
        detail = f"duplicate of a forecast in another file ({key_text})"
        upload.errors.append(ValidationIssue(detail=detail, file=names[row["_file"]]))
    upload.error_count += int(is_duplicate.sum())
    upload.skipped_count += int(is_duplicate.sum())
    upload.forecasts = forecasts.filter(~is_duplicate)
