"""Encoding of a draft in a format that its round accepts, and validation of the result."""

import io
from dataclasses import replace
from typing import get_args

import polars as pl

from hubscore.engine.hub.columns import cast_task_columns, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.model_tasks import OUTPUT_COLUMNS, RoundRules
from hubscore.engine.jobs.submission.draft import Draft
from hubscore.engine.jobs.submission.values import IS_INTEGER
from hubscore.engine.validation.tables import get_column_types, parse_column
from hubscore.engine.validation.validator import InputFile, Validator, get_accepted_formats
from hubscore.schemas.errors import InvalidInputError, ValidationIssue
from hubscore.schemas.validation import FileFormat


def select_format(config: HubConfig, rules: RoundRules | None, requested: FileFormat | None) -> FileFormat:
    """Return `requested`, or else the first of CSV, Parquet and Arrow that the round accepts."""
    accepted = get_accepted_formats(rules, config.validation_settings)
    candidates: tuple[FileFormat, ...] = (requested,) if requested else get_args(FileFormat)
    if not (formats := [name for name in candidates if name in accepted]):
        raise InvalidInputError(f"the file would fail file_format: the round accepts only {', '.join(accepted)}")
    return formats[0]


def encode_draft(draft: Draft, rules: RoundRules | None, file_format: FileFormat) -> bytes:
    config, value = draft.config, pl.col("value")
    names = [*(rules.task_columns if rules else get_task_columns(config.columns)), *OUTPUT_COLUMNS]
    text = (
        pl.when(IS_INTEGER).then(value.cast(pl.Int128, strict=False).cast(pl.String)).otherwise(value.cast(pl.String))
    )
    rows = draft.rows.with_columns(value=text).select(names)
    if file_format == "csv":
        return rows.write_csv(null_value="NA").encode()
    if rules:
        types = get_column_types(config.rules)
        rows = rows.with_columns(parse_column(rows[name], types[name]) for name in names if name in types)
    else:
        rows = cast_task_columns(rows, config.columns).with_columns(value.cast(pl.Float64))
    buffer = io.BytesIO()
    if file_format == "parquet":
        rows.write_parquet(buffer, compression="snappy")  # every build of R's arrow has this codec
    else:
        rows.write_ipc(buffer, compat_level=pl.CompatLevel.oldest())  # R cannot read string views
    return buffer.getvalue()


def validate_encoded_file(draft: Draft, rules: RoundRules, name: str, model_id: str, content: bytes) -> None:
    """Raise `InvalidInputError` if the hub would refuse the file. Its location, time and metadata are not checked."""
    config, file = draft.config, InputFile(name, name, lambda: content)
    validator = Validator(config.rules, config.validation_settings, {model_id}, checks_config=False)
    verdict = validator.validate_file(file)
    declared = config.rules.get_round_rules(draft.round)
    if not verdict.is_valid and declared and rules.derived_columns != declared.derived_columns:
        check, verdict = (
            verdict.failures[0].check,
            replace(validator, derived_task_ids=rules.derived_columns).validate_file(file),
        )
        draft.warnings.append(
            f"the file passes {check} only if the hub's validation is given derived_task_ids "
            f"({', '.join(rules.derived_columns)}), which tasks.json does not declare"
        )
    if not verdict.is_valid:
        details = [f"the file would fail {failure.check}: {failure.detail}" for failure in verdict.failures]
        issues = [ValidationIssue(detail=detail) for detail in (*details, *draft.iter_omission_warnings())]
        raise InvalidInputError("; ".join([details[0], *draft.iter_omission_warnings()]), issues)
    draft.warnings += [f"{warning.check}: {warning.detail}" for warning in verdict.warnings]
    draft.notes += [
        f"{check.check} was not run: {check.detail}" for check in verdict.skipped if check.check != "file_location"
    ]
