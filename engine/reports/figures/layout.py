"""Layout, colours, axis scales and text escaping shared by all figures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.reports.content import Figure

type Attributes = dict[str, Any]  # of a plotly trace, axis or shape

GOOD, BAD, NEUTRAL, TEXT_COLOR, GRID_COLOR = "#1c66ad", "#c4501a", "#7c8794", "#1c2530", "#e6e9ed"
TONE_COLORS: dict[str | None, str] = {"good": GOOD, "bad": BAD, None: NEUTRAL}
PALETTE = (GOOD, "#c98a12", "#2a8a6b", "#8250a8", BAD, "#5d6b7a")
SIGNED_PERCENT_TICKS: Attributes = {"tickformat": "+.3~%", "labelalias": {"+0%": "0"}, "nticks": 6}
ROW_HEIGHT = 20  # pixels per model
MAX_NAME_LENGTH = 64  # characters of a label; pages.js wraps those that a narrow chart cannot fit
_FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif"
# Plotly parses some HTML in all text, `$` as LaTeX and `%{` as a template. It decodes these entities.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "{": "&#123;"})
_DAYS_PER_MONTH = 31
_RATIO_TICKS = (
    (0.8, 0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.2, 1.25),
    (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.4, 1.6, 2),
    (0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5),
    (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 10, 20),
)


def escape_text(text: object, limit: int = 200) -> str:
    """Escape `text` for plotly. Truncate in the middle, since a team's model names differ at the end."""
    full = str(text)
    return (full if len(full) <= limit else f"{full[: limit // 2]}…{full[1 - (limit + 1) // 2 :]}").translate(_ENTITIES)


def encode_values(values: Iterable[Any]) -> list[Any]:
    """Convert to JSON-serializable values; non-finite floats become None."""

    def encode_value(value: Any) -> Any:
        if isinstance(value, float):
            return float(f"{value:.6g}") if math.isfinite(value) else None
        return value.isoformat() if isinstance(value, date) else escape_text(value) if isinstance(value, str) else value

    return [encode_value(value) for value in values]


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Map each distinct name to a colour. Charts that share the mapping draw a name in the same colour."""
    return dict(zip(dict.fromkeys(names), cycle(PALETTE), strict=False))


def build_axis(title: str = "", **extra: Any) -> Attributes:
    heading = {"text": escape_text(title), "font": {"size": 12, "color": "#55616e"}, "standoff": 8}
    style = {"gridcolor": GRID_COLOR, "zeroline": False, "automargin": True, "ticklabelstandoff": 4}
    return {"title": heading, **style, **extra}


def build_model_axis(models: Sequence[str]) -> Attributes:
    """Return an axis with model i at position i, the first at the top."""
    count, labels = len(models), [escape_text(model, MAX_NAME_LENGTH) for model in models]
    ticks: Attributes = {"tickvals": list(range(count)), "ticktext": labels}
    return build_axis(**ticks, range=[count - 0.5, -0.5], fixedrange=True, showgrid=False)


def build_line_shape(axis_name: str, value: float, dash: str = "solid") -> Attributes:
    """Return a reference line across the plot at `value` on the axis "x" or "y"."""
    other = "y" if axis_name == "x" else "x"
    ends = {f"{axis_name}0": value, f"{axis_name}1": value, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return {"type": "line", **ends, "line": {"color": TEXT_COLOR, "width": 1, "dash": dash}, "layer": "below"}


def build_figure(traces: list[Attributes], height: int, x: Attributes, y: Attributes, **options: Any) -> Figure:
    layout = {
        "height": height,
        "font": {"family": _FONT, "size": 12, "color": TEXT_COLOR},
        "margin": {"l": 8, "r": 12, "t": 10, "b": 8},
        "paper_bgcolor": "#fff",
        "plot_bgcolor": "#fff",
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#fff", "bordercolor": NEUTRAL, "font": {"family": _FONT, "color": TEXT_COLOR}},
        "showlegend": any(trace.get("showlegend") for trace in traces),
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": x,
        "yaxis": y,
    }
    return {"data": [{"showlegend": False, **trace} for trace in traces], "layout": layout | options}


def split_at_gaps(times: Sequence[Any]) -> list[slice]:
    """Return slices of consecutive ascending `times`, so that no line is drawn across a gap."""
    numbers = [time.toordinal() if isinstance(time, date) else time for time in times if not isinstance(time, str)]
    gaps = np.diff(numbers)
    if not len(gaps):
        return [slice(0, len(times))]
    step = min(np.quantile(gaps, 0.5, method="lower"), _DAYS_PER_MONTH if isinstance(times[0], date) else math.inf)
    edges = [0, *(np.flatnonzero(gaps > 1.6 * step) + 1).tolist(), len(times)]
    return [slice(start, end) for start, end in pairwise(edges)]


def insert_gaps(values: Sequence[Any], segments: Sequence[slice]) -> list[Any]:
    """Concatenate the `segments` of `values`, separated by None."""
    return encode_values(value for segment in segments for value in (*values[segment], None))[:-1]


@dataclass(frozen=True)
class AxisScale:
    """An outlier-resistant axis range: logarithmic around 1 for ratios, linear around 0 otherwise."""

    is_ratio: bool
    low: float  # axis limits; log10 for ratios
    high: float

    @classmethod
    @np.errstate(all="ignore")
    def from_values(cls, values: pl.Series, *bounds: pl.Series, ratio: bool) -> AxisScale:
        """Return a scale that covers `values` and `bounds`, except for outliers."""
        points = np.concatenate([series.cast(pl.Float64).to_numpy() for series in (values, *bounds)])
        points = np.log10(points) if ratio else points
        points = np.append(points[np.isfinite(points)], 0)
        q20, q80 = np.quantile(points, [0.2, 0.8])
        max_distance = 3 * (q80 - q20) if len(values) > 5 and q80 > q20 else math.inf
        low, high = min(max(points.min(), q20 - max_distance), 0), max(min(points.max(), q80 + max_distance), 0)
        padding = (0.03 if ratio else 0.001) * (high - low < (0.06 if ratio else 1e-9))
        return cls(ratio, float(low - padding), float(high + padding))

    @property
    def neutral(self) -> float:
        return float(self.is_ratio)

    def clip_values(self, values: pl.Series) -> Floats:
        limits = np.array([self.low, self.high])
        return np.asarray(np.clip(values.cast(pl.Float64).to_numpy(), *(10**limits if self.is_ratio else limits)))

    def get_overflow_signs(self, values: pl.Series) -> Floats:
        """Return -1 for each value below the axis range, 1 for each above it, and 0 otherwise."""
        original, clipped = values.cast(pl.Float64).to_numpy(), self.clip_values(values)
        signs: Floats = np.where(np.isclose(original, clipped, equal_nan=True), 0, np.sign(original - clipped))
        return signs

    @np.errstate(all="ignore")
    def normalize_values(self, values: pl.Series) -> Floats:
        """Return positions along the axis, from 0 to 1."""
        clipped = self.clip_values(values)
        return ((np.log10(clipped) if self.is_ratio else clipped) - self.low) / (self.high - self.low)

    def to_axis(self, title: str, margin: float = 0.05, **options: Any) -> Attributes:
        pad = margin * (self.high - self.low)
        limits = [self.low - pad, self.high + pad]
        if not self.is_ratio:
            return build_axis(title, range=limits, **SIGNED_PERCENT_TICKS, **options)
        candidates = (t for t in _RATIO_TICKS if math.log10(t[0]) <= self.low and self.high <= math.log10(t[-1]))
        ticks = {"tickvals": list(tick_values)} if (tick_values := next(candidates, None)) else {"nticks": 6}
        return build_axis(title, type="log", range=limits, tickformat="~g", **ticks, **options)
