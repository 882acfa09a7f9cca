"""Deduplication of the warnings from reading a checkout's files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hubscore.schemas.errors import ValidationIssue
from hubscore.schemas.formatting import join_names
lazy from hubscore.engine.ingestion.submission_files import FileOutcome

_MAX_LISTED_NAMES = 3
# Warnings that differ only in numbers or in lists of quoted values have one cause.
_VARIABLE_PART = re.compile(r"'[^']*'(, '[^']*')*( and [\d,]+ more)?|-?\d[\d,.]*")


def group_refusals(causes_by_path: Mapping[str, Sequence[str]]) -> list[tuple[str, tuple[str, ...]]]:
    """Return each distinct list of causes, with the files that were refused for it."""
    paths = defaultdict(list)
    for path, causes in causes_by_path.items():
        paths[tuple(causes)].append(path)
    return [(join_names(group, _MAX_LISTED_NAMES), causes) for causes, group in paths.items()]


class WarningCollector:
    def __init__(self) -> None:
        self._files: dict[tuple[str | None, str], dict[str, None]] = defaultdict(dict)
        self._skipped: dict[str, list[str]] = defaultdict(list)

    def add_warnings(self, issues: Iterable[ValidationIssue]) -> None:
        for issue in issues:
            self._files[issue.column, issue.detail].update(dict.fromkeys(filter(None, [issue.file])))

    def add_outcome(self, path: str, outcome: FileOutcome) -> None:
        """Record a submission file's warnings, and whether it was partly refused or had no rows."""
        self.add_warnings(outcome.warnings)
        if outcome.columns:
            self.add_warnings(ValidationIssue(detail=cause, file=path) for cause in outcome.causes)
        elif not outcome.causes:
            self.add_skipped_files({path: "it has no rows"})

    def add_skipped_files(self, reasons: Mapping[str, str]) -> None:
        """Record files that are not submissions; `reasons` is keyed by path."""
        for path, reason in reasons.items():
            self._skipped[reason].append(path)

    def format_lines(self) -> list[str]:
        lines = [f"skipped {join_names(paths, _MAX_LISTED_NAMES)}: {reason}" for reason, paths in self._skipped.items()]
        similar = defaultdict(list)
        for column, detail in self._files:
            similar[column, _VARIABLE_PART.sub("", detail)].append(detail)
        for (column, _), details in similar.items():
            files = dict.fromkeys(file for detail in details for file in self._files[column, detail])
            file = join_names(list(files), _MAX_LISTED_NAMES)
            detail = details[0] + f" (and {len(details) - 1:,} like it)" * (len(details) > 1)
            lines.append(str(ValidationIssue(detail=detail, column=column, file=file)))
        return lines
