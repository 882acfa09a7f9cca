"""Checks of a model metadata file's content."""

from collections.abc import Iterable
from typing import Any

import jsonschema_rs
import yaml

from hubscore.engine.ingestion.validation_settings import YamlError, parse_yaml
from hubscore.engine.validation.report import Report, quote_value

_SCHEMA_CHECK = "metadata_matches_schema"


def check_metadata_content(report: Report, content: bytes, stem: str, schema: dict[str, Any]) -> None:
    """Run `metadata_matches_schema` and `metadata_file_name`. `stem` is the file name without its extension."""
    try:
        fields, root = parse_yaml(content)
    except YamlError as error:
        report.stop(_SCHEMA_CHECK, error.detail, error.line)
    if not isinstance(fields, dict):
        report.stop(_SCHEMA_CHECK, "the file must be a mapping of field names to values")
    # `$schema` only selects the draft. Remote references are never fetched.
    is_old_draft = "draft-0" in str(schema.get("$schema"))
    try:
        validator = (jsonschema_rs.Draft7Validator if is_old_draft else jsonschema_rs.Draft202012Validator)(
            {key: value for key, value in schema.items() if key != "$schema"},
            validate_formats=True,
            email_options=jsonschema_rs.EmailOptions(require_tld=True),
            offline=True,
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        report.stop(_SCHEMA_CHECK, f"the hub's metadata schema is invalid: {str(error).partition('\n')[0]}")
    try:
        errors = list(validator.iter_errors(fields))
        unboxed_errors = [] if errors else list(validator.iter_errors(_unbox_single_values(fields)))
    except (ValueError, RecursionError) as error:
        report.stop(_SCHEMA_CHECK, f"the file has a value that JSON cannot represent: {error}")
    for failure in errors:
        path = ".".join(map(str, failure.instance_path))
        report.add_failure(
            _SCHEMA_CHECK, f"{path}: " * bool(path) + failure.message, _find_line(root, failure.instance_path)
        )
    report.stop_if_failed(_SCHEMA_CHECK)
    for failure in unboxed_errors[:10]:
        detail = "is a list of one value. R's hubValidations reads that as the value itself, and refuses this file"
        path = ".".join(map(str, failure.instance_path)) or "a field"
        report.add_warning(_SCHEMA_CHECK, f"{path} {detail}", _find_line(root, failure.instance_path))
    _check_model_id(report, fields, stem, root)


def _check_model_id(report: Report, fields: dict[str, Any], stem: str, root: yaml.Node | None) -> None:
    names = ["model_id"] if "model_id" in fields else ["team_abbr", "model_abbr"]
    if not all(name in fields for name in names):
        report.stop("metadata_file_name", "the file needs model_id, or team_abbr and model_abbr")
    if (model_id := "-".join(str(fields[name]) for name in names)) != stem:
        detail = f"the file is named {quote_value(stem)}, but its {'-'.join(names)} is {quote_value(model_id)}"
        report.stop("metadata_file_name", detail, _find_line(root, names[-1:]))


def _unbox_single_values(value: Any) -> Any:
    """Replace each list of one scalar by that scalar, as R's conversion to JSON does."""
    if isinstance(value, dict):
        return {key: _unbox_single_values(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    is_single_scalar = len(value) == 1 and isinstance(value[0], str | int | float)
    return value[0] if is_single_scalar else list(map(_unbox_single_values, value))


def _find_line(node: yaml.Node | None, path: Iterable[str | int]) -> int | None:
    """Return the line of the value at `path`; None for the document itself."""
    line = None
    for step in path:
        if isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == str(step)), None)
        elif isinstance(node, yaml.SequenceNode):
            node = node.value[int(step)]
        line = node.start_mark.line + 1 if node else line
    return line
