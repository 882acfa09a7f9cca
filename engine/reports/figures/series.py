"""Figures over time, ensemble size or quantile level."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import polars as pl

from hubscore.engine.reports.content import Figure
from hubscore.engine.reports.figures.layout import (
    BAD,
    GOOD,
    NEUTRAL,
    PALETTE,
    SIGNED_PERCENT_TICKS,
    TEXT_COLOR,
    Attributes,
    AxisScale,
    assign_colors,
    build_axis,
    build_figure,
    build_line_shape,
    encode_values,
    escape_text,
    insert_gaps,
    split_at_gaps,
)
from hubscore.engine.reports.figures.models import format_estimate

_HEIGHT = 320


def build_time_axis(times: pl.Series, title: str = "") -> Attributes:
    """Return a time axis. A short series gets one tick per round, since plotly would mark hours or fractions."""
    kind = "date" if times.dtype == pl.Date else "linear" if times.dtype.is_numeric() else "category"
    options: Attributes = {"nticks": 8}
    if (count := times.n_unique()) <= 4:
        options = {"tickvals": encode_values(times.unique(maintain_order=True)), "ticklabeloverflow": "allow"}
    if kind == "date":
        options |= {"hoverformat": "%Y-%m-%d", "tickangle": 0}
        if count <= 4:
            first, last = times.sort()[[0, -1]]
            pad = max((last - first) / (count + 1), timedelta(days=4))
            options |= {"tickformat": "%b %-d<br>%Y", "range": encode_values([first - pad, last + pad])}
    return build_axis(title, type=kind, showgrid=False, ticks="outside", tickcolor=NEUTRAL, **options)


def _build_line_trace(name: str, rows: pl.DataFrame, color: str, gaps: bool = True, **options: Any) -> Attributes:
    """Return a line trace through the `x` and `y` of sorted `rows`."""
    times = rows["x"].to_list()
    segments = split_at_gaps(times) if gaps else [slice(None)]
    return {
        "name": escape_text(name, 40),
        "x": insert_gaps(times, segments),
        "y": insert_gaps(rows["y"].to_list(), segments),
        "mode": "lines+markers" if gaps or len(rows) <= 80 else "lines",
        "line": {"color": color, "width": 2},
        "marker": {"size": 5},
        "hovertemplate": f"{escape_text(name)}<br>%{{x}}: %{{y:,.4~r}}<extra></extra>",
        "showlegend": True,
        **options,
    }


def plot_ratios_by_round(
    series: Mapping[str, pl.DataFrame], title: str, colors: Mapping[str, str] | None = None
) -> Figure:
    """Plot one line per frame, with columns `x` (round) and `y` (ratio). With `colors`, add a legend."""
    points, has_legend, colors = pl.concat(series.values()), bool(colors), colors or assign_colors(series)
    traces = [_build_line_trace(name, rows, colors[name], showlegend=has_legend) for name, rows in series.items()]
    y = AxisScale.from_values(points["y"].clear(), points["y"], ratio=True).to_axis(title)
    return build_figure(traces, _HEIGHT, build_time_axis(points["x"], "round"), y, shapes=[build_line_shape("y", 1)])


def plot_fractions_by_round(rows: pl.DataFrame, title: str) -> Figure:
    """Plot one bar per row, with columns `x` (round) and `y` (signed fraction)."""
    bars = {
        "type": "bar",
        "x": encode_values(rows["x"]),
        "y": encode_values(rows["y"]),
        "marker": {"color": [GOOD if (fraction or 0) >= 0 else BAD for fraction in rows["y"]]},
        "hovertext": [f"{escape_text(x)}<br>{format_estimate(y, False)}" for x, y in rows.select("x", "y").iter_rows()],
        "hoverinfo": "text",
    }
    y = build_axis(title, **SIGNED_PERCENT_TICKS)
    return build_figure([bars], _HEIGHT, build_time_axis(rows["x"], "round"), y, shapes=[build_line_shape("y", 0)])


def plot_agreement_by_round(rows: pl.DataFrame) -> Figure:
    """Plot one marker per row, with columns `x` (round), `y` (fraction reproduced) and `is_exact`."""
    line = _build_line_trace(
        "agreement", rows, NEUTRAL, showlegend=False, hovertemplate="%{x}: %{y:.1%}<extra></extra>"
    )
    misses = rows.filter(~pl.col("is_exact"))
    markers = {"mode": "markers", "marker": {"color": BAD, "size": 9}, "hoverinfo": "skip"}
    markers |= {"x": encode_values(misses["x"]), "y": encode_values(misses["y"])}
    y = build_axis("values reproduced", tickformat=".0%", range=[-0.05, 1.07], dtick=0.25)
    return build_figure([line, markers], _HEIGHT - 80, build_time_axis(rows["x"], "round"), y)


def plot_score_by_size(series: Mapping[str, pl.DataFrame], selected_size: int, title: str) -> Figure:
    """Plot one line per frame, with columns `x` (ensemble size) and `y`, and mark `selected_size`."""
    traces = [_build_line_trace(name, rows, PALETTE[i], gaps=False) for i, (name, rows) in enumerate(series.items())]
    size_line = build_line_shape("x", selected_size, "dash")
    sizes = next(iter(series.values()))["x"]
    x = build_axis("members", showgrid=False, **({"dtick": 1} if len(sizes) <= 12 else {}))
    return build_figure(traces, _HEIGHT, x, build_axis(title), shapes=[size_line])


def plot_calibration(series: Mapping[str, pl.DataFrame], x_title: str, y_title: str) -> Figure:
    """Plot one line per frame, with columns `x` (nominal probability) and `y` (observed frequency)."""
    ideal = {"x": [0, 1], "y": [0, 1], "mode": "lines", "line": {"color": TEXT_COLOR, "width": 1, "dash": "dot"}}
    traces = [ideal | {"hoverinfo": "skip"}]
    for (name, rows), color in zip(series.items(), (GOOD, NEUTRAL), strict=False):
        hover = f"{escape_text(name)}<br>stated %{{x:.1~%}}, observed %{{y:.1%}}<extra></extra>"
        traces.append(_build_line_trace(name, rows, color, gaps=False, hovertemplate=hover))
    x, y = (build_axis(title, tickformat=".0%", range=[-0.03, 1.03], dtick=0.25) for title in (x_title, y_title))
    return build_figure(traces, _HEIGHT + 40, x, y)


def plot_fan_chart(
    forecasts: Mapping[str, Sequence[pl.DataFrame]],
    bands: Sequence[str],
    observed: pl.DataFrame,
    title: str,
    colors: Mapping[str, str] | None = None,
) -> Figure:
    """Plot forecasts over the `observed` series (columns `x`, `y`).

    Each model has separately drawn frames with columns `x`, `y` (median), `<band> lower` and `<band> upper`.
    Only the first model's bands are drawn, since several would overlap.
    """
    traces: list[Attributes] = []
    colors = colors or assign_colors(forecasts)
    for index, (name, frames) in enumerate(forecasts.items()):
        segments = [frame[span] for frame in frames for span in split_at_gaps(frame["x"].to_list())]
        for depth, band in enumerate(() if index else bands):
            traces += _build_band_traces(band, segments, 0.14 + 0.12 * depth)
        line = _build_line_trace(name, segments[0], colors[name], mode="lines+markers")
        line |= {key: [value for segment in segments for value in (*encode_values(segment[key]), None)] for key in "xy"}
        traces.append(line)
    traces.append(_build_line_trace("observed", observed, TEXT_COLOR, line={"color": TEXT_COLOR, "width": 1}))
    times = pl.concat([observed["x"], *(frame["x"] for frames in forecasts.values() for frame in frames)])
    return build_figure(traces, _HEIGHT + 60, build_time_axis(times), build_axis(title, rangemode="tozero"))


def _build_band_traces(name: str, segments: Sequence[pl.DataFrame], opacity: float) -> list[Attributes]:
    """Return a filled area per segment, or a bar for a segment with one time point."""
    color = f"rgba(28,102,173,{opacity:.2f})"
    shared = {"name": f"{name} interval", "legendgroup": name, "mode": "lines", "hoverinfo": "skip"}
    areas = shared | {"fill": "toself", "fillcolor": color, "line": {"width": 0}}
    traces: list[Attributes] = []
    for style, is_single in ((areas, False), (shared | {"line": {"color": color, "width": 9}}, True)):
        matching = [s.drop_nulls([f"{name} lower", f"{name} upper"]) for s in segments if (len(s) == 1) == is_single]
        x = [value for s in matching for value in (*s["x"], *s["x"].reverse(), None)]
        y = [value for s in matching for value in (*s[f"{name} lower"], *s[f"{name} upper"].reverse(), None)]
        if matching:
            traces.append({"x": encode_values(x), "y": encode_values(y), "showlegend": not traces, **style})
    return traces


def plot_probabilities(rows: pl.DataFrame, categories: Sequence[str]) -> Figure:
    """Plot the probability `value` by `x` and `output_type_id`, with a marker where `oracle_value` is positive."""
    times = rows["x"].unique(maintain_order=True)
    lookup = {(x, category): value for x, category, value in rows.select("x", "output_type_id", "value").iter_rows()}
    cells = {
        "type": "heatmap",
        "x": encode_values(times.cast(pl.String)),
        "y": encode_values(categories),
        "z": [encode_values(lookup.get((x, category)) for x in times) for category in categories],
        "colorscale": [[0, "#f4f7fa"], [1, GOOD]],
        "zmin": 0,
        "zmax": 1,
        "xgap": 1,
        "ygap": 1,
        "colorbar": {"thickness": 8, "outlinewidth": 0, "tickformat": ".0%"},
        "hovertemplate": "%{x}<br>%{y}: %{z:.1%}<extra></extra>",
    }
    hits = rows.filter(pl.col("oracle_value") > 0).unique("x", keep="first", maintain_order=True)
    marker = {"color": TEXT_COLOR, "size": 8, "line": {"color": "#fff", "width": 1.5}}
    trace = {"mode": "markers", "marker": marker, "name": "observed", "showlegend": True, "hoverinfo": "skip"}
    trace |= {"x": encode_values(hits["x"].cast(pl.String)), "y": encode_values(hits["output_type_id"])}
    x, y = (build_axis(type="category", showgrid=False) for _ in "xy")
    return build_figure([cells, trace], _HEIGHT, x, y)
