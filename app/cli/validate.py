"""`hubscore validate`: verdicts as text, JSON or GitHub annotations. It needs no service."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hubscore.engine.validation.checkout_files import validate_files
from hubscore.schemas.validation import CheckMessage, Verdict

_ANNOTATION_LEVELS = {"failed": "error", "warning": "warning", "skipped": "notice"}


def print_verdicts(
    paths: Sequence[Path], checkout: Path, window: bool, derived_task_ids: Collection[str], as_json: bool
) -> bool:
    """Validate `paths`, print the verdicts, and return whether all files are valid."""
    verdicts = validate_files(paths, checkout, window, derived_task_ids)
    if as_json:
        print(json.dumps([verdict.model_dump() for verdict in verdicts], indent=2))
    # With JSON, stdout stays parsable. GitHub reads annotations from both streams.
    stream, is_github = sys.stderr if as_json else sys.stdout, os.environ.get("GITHUB_ACTIONS") == "true"
    for verdict in verdicts:
        lines = [] if as_json else [f"{'valid' if verdict.is_valid else 'INVALID'}: {verdict.file}"]
        for kind, message in _iter_messages(verdict):
            if is_github:
                lines.append(_format_annotation(kind, message, verdict.file))
            elif not as_json:
                lines.append(f"  {kind} [{message.check}] {message.detail}")
        for line in lines:
            # The runner also obeys the older command syntax `##[name]`, anywhere in a line.
            text = line.replace("##[", "## [") if is_github else line
            print(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)
    return all(verdict.is_valid for verdict in verdicts)


def _iter_messages(verdict: Verdict) -> Iterator[tuple[str, CheckMessage]]:
    for kind, messages in zip(_ANNOTATION_LEVELS, (verdict.failures, verdict.warnings, verdict.skipped), strict=True):
        yield from ((kind, message) for message in messages)


def _format_annotation(kind: str, message: CheckMessage, file: str) -> str:
    """Format a workflow command. Its file is relative to the workspace, or GitHub would not show it in the diff."""

    def escape(text: object, reserved: str) -> str:
        return "".join(f"%{ord(char):02X}" if char in reserved else char for char in str(text))

    path, workspace = Path(file).absolute(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).absolute()
    properties = {
        "file": path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else file,
        "line": None if path.suffix in (".parquet", ".arrow") else message.line,
        "title": message.check,
    }
    listed = ",".join(f"{name}={escape(value, '%\r\n:,')}" for name, value in properties.items() if value)
    return f"::{_ANNOTATION_LEVELS[kind]} {listed}::{escape(message.detail, '%\r\n')}"
