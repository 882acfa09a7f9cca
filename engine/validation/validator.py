"""The order of the checks for one file, whether it is in a checkout, uploaded, or written by hubscore."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cached_property
from pathlib import PurePosixPath
from typing import get_args
from zoneinfo import ZoneInfo

from hubscore.engine.hub.model_tasks import RoundRules
from hubscore.engine.hub.rules import HubRules
from hubscore.engine.validation import rows as row_checks
from hubscore.engine.validation.config_checks import iter_config_errors
from hubscore.engine.validation.optional_checks import CheckedFile, run_optional_checks
from hubscore.engine.validation.report import ChecksStopped, Report, describe_values, quote_value
from hubscore.engine.validation.required_values import check_required_values
from hubscore.engine.validation.samples import check_samples
from hubscore.engine.validation.tables import check_column_types, get_column_types, read_submission
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.validation import FileFormat, ValidationSettings, Verdict
lazy from hubscore.engine.validation.metadata import check_metadata_content

METADATA_DIRECTORY, METADATA_SUFFIXES = "model-metadata", (".yml", ".yaml")
_CODECS = "snappy|gzip|gz|brotli|zstd|lz4|lzo|bz2"
_FILE_NAME_PATTERN = re.compile(
    rf"(?P<stem>(?P<round>\d{{4}}-\d\d-\d\d|\w+)-(?P<model>\w+-\w+))(\.({_CODECS}))?\.(?P<format>\w+)", re.ASCII
)


@dataclass(frozen=True)
class InputFile:
    """A file to validate, and what is known of its surroundings."""

    label: str  # its name in the verdict
    name: str
    read_content: Callable[[], bytes]
    is_metadata: bool = False
    # The directories between it and model-output or model-metadata. None if it is not in a hub, so that the checks of
    # its location are skipped.
    directories: Sequence[str] | None = None
    sibling_names: Collection[str] = ()
    absence_reason: str | None = None


def get_accepted_formats(rules: RoundRules | None, settings: ValidationSettings) -> list[str]:
    return (rules and rules.definition.file_format) or settings.file_format or list(get_args(FileFormat))


def list_metadata_models(file_names: Iterable[str]) -> set[str]:
    return {PurePosixPath(name).stem for name in file_names if name.endswith(METADATA_SUFFIXES)}


@dataclass(frozen=True)
class Validator:
    """A hub's rules, and the options of one validation."""

    rules: HubRules
    settings: ValidationSettings
    model_ids: Collection[str] = ()  # the models that have a metadata file
    submitted_at: datetime | None = None  # None skips `submission_time`
    derived_task_ids: Collection[str] = ()  # in addition to those of tasks.json
    max_rows: int | None = None
    checks_config: bool = True

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.derived_task_ids) - self.rules.allowed_values.keys()):
            raise InvalidInputError(f"derived task id {unknown[0]!r} is not a task id in tasks.json")

    @cached_property
    def _config_errors(self) -> list[str]:
        return list(iter_config_errors(self.rules)) if self.checks_config else []

    def validate_file(self, file: InputFile) -> Verdict:
        report = Report(file.label)
        with suppress(ChecksStopped):
            if file.is_metadata:
                self._check_metadata(report, file)
            else:
                for error in self._config_errors:
                    report.add_failure("valid_config", error)
                report.stop_if_failed("valid_config")
                self._check_submission(report, file)
        return report.build_verdict()

    def _check_metadata(self, report: Report, file: InputFile) -> None:
        if (schema := self.settings.metadata_schema) is None:
            report.stop("metadata_schema_exists", "the hub has no hub-config/model-metadata-schema.json")
        if file.absence_reason:
            report.stop("metadata_file_exists", file.absence_reason)
        path = PurePosixPath(file.name)
        if path.suffix not in METADATA_SUFFIXES:
            report.add_failure(
                "metadata_file_ext", f"the extension is {quote_value(path.suffix)}; expected .yml or .yaml"
            )
        if file.directories is None:
            report.add_skipped(
                "metadata_file_location", f"the file is not in the hub; it belongs in {METADATA_DIRECTORY}/"
            )
        elif file.directories:
            report.add_failure("metadata_file_location", f"the file must be directly in {METADATA_DIRECTORY}/")
        report.stop_if_failed("metadata_file_ext")
        check_metadata_content(report, _read_content(report, file, "metadata_file_exists"), path.stem, schema)
        checks = self.settings.get_checks(None, "validate_model_metadata")
        run_optional_checks(report, checks, CheckedFile(path.stem, self.model_ids))

    def _check_submission(self, report: Report, file: InputFile) -> None:
        if file.absence_reason:
            report.stop("file_exists", file.absence_reason)
        if not (name := _FILE_NAME_PATTERN.fullmatch(file.name)):
            expected = "<round>-<team>-<model>.<format>, where team and model have only letters, digits and underscores"
            report.stop("file_name", f"the name is {quote_value(file.name)}; expected {expected}")
        round_id, model_id = name["round"], name["model"]
        if file.directories is None:
            report.add_skipped("file_location", f"the file is not in the hub; it belongs in model-output/{model_id}/")
        elif list(file.directories) != [model_id]:
            report.add_failure("file_location", f"the file must be directly in the model output directory {model_id}/")
        if not (rules := self.rules.get_round_rules(round_id)):
            listed = describe_values(sorted(self.rules.round_indices, reverse=True), 3)
            report.stop("round_id_valid", f"tasks.json does not list the round {round_id}; it lists {listed}")
        derived = (*rules.derived_columns, *self.derived_task_ids)
        rules = replace(rules, derived_columns=tuple(column for column in rules.task_columns if column in derived))
        if self.submitted_at:
            self._check_window(report, rules, round_id, self.submitted_at)
        if name["format"] not in (formats := get_accepted_formats(rules, self.settings)):
            report.stop(
                "file_format", f"the extension is {name['format']!r}; the round accepts {describe_values(formats)}"
            )
        if others := sorted(other for other in file.sibling_names if name["stem"] in other and other != file.name):
            report.add_failure("file_n", f"the model has another file for this round: {describe_values(others)}")
        if model_id not in self.model_ids:
            report.add_failure("metadata_exists", f"the hub has no {METADATA_DIRECTORY}/{model_id}.yml or .yaml")
        checked = CheckedFile(model_id, self.model_ids)
        run_optional_checks(report, self.settings.get_checks(round_id, "validate_model_file"), checked)
        content = _read_content(report, file, "file_read")
        self._check_rows(report, content, name["format"], round_id, replace(checked, rules=rules))

    def _check_window(self, report: Report, rules: RoundRules, round_id: str, submitted_at: datetime) -> None:
        window, timezone = rules.definition.submissions_due, self.settings.timezone
        if window.start is None or window.end is None:
            report.add_skipped("submission_time", "tasks.json gives the round no start and end in submissions_due")
            return
        if window.relative_to:
            is_round_date = window.relative_to == rules.round_column
            origin = round_id if is_round_date else str(rules.get_allowed_values(window.relative_to)[0])
            try:
                start, end = (date.fromisoformat(origin) + timedelta(int(days)) for days in (window.start, window.end))
            except ValueError, OverflowError:
                report.stop("submission_time", f"submissions_due gives no dates relative to {origin!r}")
        else:
            start, end = (date.fromisoformat(str(day)) for day in (window.start, window.end))
        if not start <= (now := submitted_at.astimezone(ZoneInfo(timezone))).date() <= end:
            detail = f"round {round_id} accepts files from {start} through {end}, and it is {now:%F %R} in {timezone}"
            report.add_failure("submission_time", detail)

    def _check_rows(self, report: Report, content: bytes, file_format: str, round_id: str, file: CheckedFile) -> None:
        rules, types = file.rules, get_column_types(self.rules)
        assert rules
        rows, schema = read_submission(report, content, file_format, types, self.max_rows)
        if rules.round_column:
            row_checks.check_round_column(report, rows, rules.round_column, round_id)
        row_checks.check_column_names(report, rows, rules)
        if schema is not None:
            check_column_types(report, schema, types)
        outputs = row_checks.match_model_tasks(report, rows, rules)
        row_checks.check_derived_values(report, rows, rules)
        row_checks.check_unique_rows(report, rows, rules)
        check_required_values(report, outputs, rules)
        for output in row_checks.iter_submitted(outputs, *rules.output_types):
            row_checks.check_values(report, output)
        for output in row_checks.iter_submitted(outputs, "quantile", "cdf"):
            row_checks.check_non_decreasing(report, output, rules)
        for output in row_checks.iter_submitted(outputs, "pmf"):
            row_checks.check_pmf_sums(report, output, rules)
        if rules.schema_major_version >= 3 and (samples := list(row_checks.iter_submitted(outputs, "sample"))):
            check_samples(report, samples, rules)
        run_optional_checks(report, self.settings.get_checks(round_id, "validate_model_data"), replace(file, rows=rows))


def _read_content(report: Report, file: InputFile, check: str) -> bytes:
    try:
        return file.read_content()
    except OSError as error:
        report.stop(check, f"the file cannot be read: {error.strerror}")
