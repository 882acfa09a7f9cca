"""Collection of one file's failures, warnings and skipped checks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

lazy import polars as pl

from hubscore.schemas.formatting import escape_unprintable
from hubscore.schemas.validation import CheckMessage, Verdict

LINE = "_line"  # the column with each row's line number
MAX_MESSAGES_PER_CHECK = 10
type Row = Mapping[str, Any]


class ChecksStopped(Exception):
    """Raised after a failure that makes the remaining checks meaningless."""


class Report:
    def __init__(self, file: str) -> None:
        self.file = file
        self.position_unit = "line"  # `row` for binary formats
        self._failures: list[CheckMessage] = []
        self._warnings: list[CheckMessage] = []
        self._skipped: list[CheckMessage] = []
        self._failure_counts = Counter[str]()

    def _build_message(self, check: str, detail: str, line: int | None, column: str | None) -> CheckMessage:
        location = ", ".join(
            filter(None, (f"{self.position_unit} {line}" if line else None, column and f"column {column}"))
        )
        text = escape_unprintable(f"{location}: {detail}" if location else detail)[:1000]
        return CheckMessage(check=check, detail=text, line=line, column=column and escape_unprintable(column)[:200])

    def add_failure(self, check: str, detail: str, line: int | None = None, column: str | None = None) -> None:
        self._failure_counts[check] += 1
        if self._failure_counts[check] <= MAX_MESSAGES_PER_CHECK:
            self._failures.append(self._build_message(check, detail, line, column))

    def add_row_failures(
        self, check: str, rows: pl.DataFrame, column: str | None, describe: Callable[[Row], str]
    ) -> None:
        """Add a failure for each of `rows`. Only the first few are described."""
        for row in rows.head(MAX_MESSAGES_PER_CHECK).iter_rows(named=True):
            self.add_failure(check, describe(row), row[LINE], column)
        self.count_more_failures(check, len(rows) - MAX_MESSAGES_PER_CHECK)

    def count_more_failures(self, check: str, failure_count: int) -> None:
        if failure_count > 0:
            self._failure_counts[check] += failure_count

    def add_warning(self, check: str, detail: str, line: int | None = None, column: str | None = None) -> None:
        self._warnings.append(self._build_message(check, detail, line, column))

    def add_skipped(self, check: str, reason: str) -> None:
        self._skipped.append(self._build_message(check, reason, None, None))

    def stop(self, check: str, detail: str, line: int | None = None, column: str | None = None) -> NoReturn:
        """Add a failure, and skip the remaining checks."""
        self.add_failure(check, detail, line, column)
        raise ChecksStopped

    def stop_if_failed(self, check: str) -> None:
        if self._failure_counts[check]:
            raise ChecksStopped

    def build_verdict(self) -> Verdict:
        failures = []
        for check, failure_count in self._failure_counts.items():
            described = [failure for failure in self._failures if failure.check == check]
            failures += described
            if failure_count > len(described):
                failures.append(CheckMessage(check=check, detail=f"and {failure_count - len(described):,} more"))
        return Verdict(
            file=escape_unprintable(self.file),
            is_valid=not failures,
            failures=failures,
            warnings=self._warnings,
            skipped=self._skipped,
        )


def quote_value(value: object) -> str:
    return "NA" if value is None else repr(str(value)[:80])


def describe_values(values: Iterable[object], limit: int = 8) -> str:
    texts = list(map(quote_value, values))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def describe_task(row: Row, columns: Iterable[str]) -> str:
    return ", ".join(f"{name} {quote_value(row[name])}" for name in columns if row[name] is not None) or "the task"
