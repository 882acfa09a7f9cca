"""Report content: sections of charts, tables and notes. All strings are plain text, never markup."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from hubscore.schemas.formatting import format_value

MAX_ROWS = 500
UNSCALED = frozendict(scale="")  # the context of a section that shows no scores

Figure = dict[str, Any]
Format = Literal["text", "model", "number", "signed", "ratio", "change", "percent", "fine_percent", "signed_percent"]
Tone = Literal["good", "bad"] | None


def _make_formatter(digits: int, sign: str = "", factor: int = 1) -> Callable[[float], str]:
    def format_number(value: float) -> str:
        value = round(value * factor, digits)
        return f"{value:{sign}.{digits}{'f' if abs(value) < 1e9 else 'e'}}" if value else f"{0:.{digits}f}"

    return format_number


FORMATTERS: dict[Format, Callable[[Any], str]] = {
    "text": format_value,
    "model": str,
    "number": format_value,
    "signed": _make_formatter(0, "+"),
    "ratio": _make_formatter(2),
    "change": _make_formatter(2, "+"),
    "percent": _make_formatter(0, factor=100),
    "fine_percent": _make_formatter(1, factor=100),
    "signed_percent": _make_formatter(2, "+", 100),
}


@dataclass(frozen=True)
class Column:
    source: str  # column name in the data frame
    title: str
    format: Format = "number"
    group: str = ""  # heading that spans several columns
    tone_column: str | None = None  # data frame column with each cell's Tone

    @property
    def is_numeric(self) -> bool:
        return self.format not in ("text", "model")


@dataclass(frozen=True)
class ReportTable:
    """A table of formatted cells, so that a page and its CSV download are identical."""

    title: str
    caption: str
    columns: list[Column]
    rows: list[list[tuple[str, Tone]]]
    total_rows: int
    wide: bool | None = None  # whether it spans the full page width; by default its shape decides

    @classmethod
    def from_frame(cls, title: str, caption: str, frame: pl.DataFrame, columns: Sequence[Column]) -> ReportTable:
        """Format the first `MAX_ROWS` rows, omitting columns that are missing from `frame` or all null."""
        shown = frame.head(MAX_ROWS)
        present = [c for c in columns if c.source in shown.columns and shown[c.source].null_count() < len(shown)]

        def format_cell(row: dict[str, Any], column: Column) -> tuple[str, Tone]:
            value = row[column.source]
            text = "" if value is None or value != value else FORMATTERS[column.format](value)
            return text, row.get(column.tone_column or "")

        rows = [[format_cell(row, column) for column in present] for row in shown.iter_rows(named=True)]
        return cls(title, caption, present, rows, len(frame))

    @classmethod
    def from_all_columns(cls, title: str, caption: str, frame: pl.DataFrame) -> ReportTable:
        """Format every column of `frame`, with its name as the heading."""
        columns = [
            Column(c.name, c.name.replace("_", " "), "number" if c.dtype.is_numeric() else "text") for c in frame
        ]
        return cls.from_frame(title, caption, frame, columns)


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str  # what is plotted, and which direction is better
    figure: Figure
    wide: bool = False  # spans the full page width


@dataclass(frozen=True)
class KeyStat:
    """A key statistic at the top of a page."""

    name: str
    value: str
    detail: str = ""
    tone: Tone = None
    tab: str | None = None  # the tab of the hub's pages that has the evidence


@dataclass(frozen=True)
class LocationSelector:
    """The locations that a section can plot, as (value, display name), and the selected value."""

    options: list[tuple[str, str]]
    selected: str


@dataclass(frozen=True)
class FileLink:
    """A file to download, with what a reader must know before using it."""

    text: str
    path: str | None  # from the service root; None if there can be no file
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    blocks: Sequence[Chart | ReportTable] = ()
    location_selector: LocationSelector | None = None
    links: Mapping[str, str] = frozendict()  # link text -> path from the service root
    # Overrides the page's "target", "season" and "scale" in the heading and in file names. An empty text omits one.
    context: Mapping[str, str] = frozendict()
    scope: str = ""  # the tasks that the section covers, if they are not those of the page
    warnings: Sequence[str] = ()
    files: Sequence[FileLink] = ()
