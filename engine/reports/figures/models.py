"""Figures that compare models."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats
from hubscore.engine.reports.content import Figure
from hubscore.engine.reports.figures.layout import (
    BAD,
    GOOD,
    MAX_NAME_LENGTH,
    ROW_HEIGHT,
    TONE_COLORS,
    Attributes,
    AxisScale,
    assign_colors,
    build_axis,
    build_figure,
    build_line_shape,
    build_model_axis,
    encode_values,
    escape_text,
)

MAX_MODELS = 80
_PLOT_WIDTH, _PLOT_HEIGHT, _CHARACTER_WIDTH = 1000, 360, 6.4  # assumed pixel sizes for label placement
_COLOR_BAR: Attributes = {"orientation": "h", "thickness": 8, "len": 150, "lenmode": "pixels", "outlinewidth": 0}
_COLOR_BAR |= {"x": 1, "xanchor": "right", "xpad": 16, "y": 0, "yanchor": "top", "tickangle": 0}


def format_estimate(value: float | None, ratio: bool) -> str:
    return "none" if value is None else f"{value:.2f}" if ratio else f"{value:+.2%}" if value else "0"


def plot_estimates(
    rows: pl.DataFrame, title: str, ratio: bool, label: str = "model_id", divider_index: int | None = None
) -> Figure:
    """Plot each row's `value` with its interval from `lower` to `upper`, coloured by `tone`.

    A dotted line follows the first `divider_index` rows.
    """
    scale = AxisScale.from_values(rows["value"], rows["lower"], rows["upper"], ratio=ratio)
    rows = rows.with_row_index("_row")
    traces = []
    for (tone,), group in rows.drop_nulls("lower").group_by("tone", maintain_order=True):
        lower, upper = scale.clip_values(group["lower"]), scale.clip_values(group["upper"])
        xs = np.column_stack([lower, upper, np.full(len(group), np.nan)])
        line = {"mode": "lines", "line": {"color": TONE_COLORS[tone], "width": 2}, "opacity": 0.55, "hoverinfo": "skip"}
        traces.append({"x": encode_values(xs.ravel()), "y": group["_row"].to_numpy().repeat(3).tolist(), **line})
    hover = [
        f"{escape_text(name)}<br>{format_estimate(value, ratio)}"
        + (f" ({format_estimate(lower, ratio)} to {format_estimate(upper, ratio)})" if lower is not None else "")
        for name, value, lower, upper in rows.select(label, "value", "lower", "upper").iter_rows()
    ]
    signs = scale.get_overflow_signs(rows["value"])
    symbols = [("circle", "triangle-right", "triangle-left")[int(sign)] for sign in signs]
    markers = {
        "x": encode_values(scale.clip_values(rows["value"])),
        "y": rows["_row"].to_list(),
        "mode": "markers",
        "marker": {"color": [TONE_COLORS[tone] for tone in rows["tone"]], "size": 9, "symbol": symbols},
        "hovertext": hover,
        "hoverinfo": "text",
    }
    x, y = scale.to_axis(title, side="top", tickangle=0), build_model_axis(rows[label].to_list())
    height = max(ROW_HEIGHT, min(34, 240 // max(len(rows), 1))) * len(rows) + 90
    margin = {"l": 8, "r": 16, "t": 52, "b": 8}
    shapes = [build_line_shape("x", scale.neutral)]
    shapes += [build_line_shape("y", divider_index - 0.5, "dot")] if divider_index else []
    return build_figure([*traces, markers], height, x, y, shapes=shapes, margin=margin)


def plot_skill_vs_importance(rows: pl.DataFrame, measure: str) -> Figure:
    """Plot each model at (`skill`, `importance`), with a label where there is space."""
    xs, ys, names = rows["skill"], rows["importance"], rows["model_id"].to_list()
    x_scale, y_scale = AxisScale.from_values(xs, ratio=True), AxisScale.from_values(ys, ratio=False)
    sides = _compute_label_positions(x_scale.normalize_values(xs), y_scale.normalize_values(ys), names)
    is_clipped = (x_scale.get_overflow_signs(xs) != 0) | (y_scale.get_overflow_signs(ys) != 0)
    symbols = np.where(is_clipped, "circle-open", "circle").tolist()
    markers = {
        "x": encode_values(x_scale.clip_values(xs)),
        "y": encode_values(y_scale.clip_values(ys)),
        "mode": "markers+text",
        "marker": {"color": [TONE_COLORS[tone] for tone in rows["tone"]], "size": 9, "symbol": symbols},
        "text": [escape_text(name, MAX_NAME_LENGTH) if side else "" for name, side in zip(names, sides, strict=True)],
        "textposition": [side or "top center" for side in sides],
        "textfont": {"size": 11},
        "cliponaxis": False,
        "hovertext": [
            f"{escape_text(name)}<br>{measure} {format_estimate(x, True)}<br>importance {format_estimate(y, False)}"
            for name, x, y in zip(names, xs, ys, strict=True)
        ],
        "hoverinfo": "text",
    }
    x, y = x_scale.to_axis(f"{measure} (left is better)", 0.08), y_scale.to_axis("importance (up is better)", 0.08)
    return build_figure([markers], _PLOT_HEIGHT + 70, x, y, shapes=[build_line_shape("x", 1), build_line_shape("y", 0)])


def _compute_label_positions(x: Floats, y: Floats, names: Sequence[str]) -> list[str | None]:
    """Return for each point a label position that overlaps no marker or label, or None. Outer points have priority."""
    x, y = x * _PLOT_WIDTH / 1.16, y * _PLOT_HEIGHT / 1.16
    occupied = [(a - 5, a + 5, b - 5, b + 5) for a, b in zip(x, y, strict=True)]
    sides: list[str | None] = [None] * len(names)
    for i in np.argsort(-np.hypot((x - np.median(x)) / _PLOT_WIDTH, (y - np.median(y)) / _PLOT_HEIGHT)):
        width = _CHARACTER_WIDTH * min(len(names[i]), MAX_NAME_LENGTH)
        offsets = {"middle right": (7, -7), "middle left": (-7 - width, -7), "top center": (-width / 2, 6)}
        offsets["bottom center"] = (-width / 2, -20)
        for side in sorted(offsets, key=lambda side: side != ("middle left" if x[i] > 500 else "middle right")):
            left, bottom = x[i] + offsets[side][0], y[i] + offsets[side][1]
            if not any(a < left + width and left < b and c < bottom + 14 and bottom < d for a, b, c, d in occupied):
                sides[i] = side
                occupied.append((left, left + width, bottom, bottom + 14))
                break
    return sides


def plot_heatmap(models: Sequence[str], labels: Sequence[str], matrix: Floats, ratio: bool) -> Figure:
    """Plot a `(model, label)` matrix of ratios or signed fractions. Blue means better in both cases."""
    with np.errstate(all="ignore"):
        color_values = -np.log2(matrix) if ratio else matrix
    finite = np.abs(color_values[np.isfinite(color_values)])
    limit = float(np.quantile(finite, 0.95)) if finite.any() else 1.0
    limit = limit or float(finite.max())
    tick_labels = [format_estimate(2**-tick if ratio else tick, ratio) for tick in (-limit, 0, limit)]
    bar = _COLOR_BAR | {"tickvals": [-limit, 0, limit], "ticktext": tick_labels}
    cells = {
        "type": "heatmap",
        "x": [escape_text(label, 60) for label in labels],
        "z": [encode_values(row) for row in np.clip(color_values, -limit, limit)],
        "text": [
            ["" if np.isnan(value) else f"{escape_text(model)}: {format_estimate(value, ratio)}" for value in row]
            for model, row in zip(models, matrix, strict=True)
        ],
        "hovertemplate": "%{x}<br>%{text}<extra></extra>",
        "hoverongaps": False,
        "colorscale": [[0, BAD], [0.5, "#f1f1ef"], [1, GOOD]],
        "zmin": -limit,
        "zmax": limit,
        "xgap": int(len(labels) < 60),
        "ygap": 1,
        "colorbar": bar,
    }
    longest = min(max(map(len, labels)), 60)
    is_rotated = longest > 3 or len(labels) > 12
    x = build_axis(type="category", side="top", showgrid=False, tickangle=-90 * is_rotated, tickfont={"size": 11})
    margin = {"l": 8, "r": 12, "t": 50, "b": 50}
    height = ROW_HEIGHT * len(models) + 100 + 6 * longest * is_rotated
    return build_figure([cells], height, x, build_model_axis(models), margin=margin)


def plot_pair_matrix(models: Sequence[str], correlations: Floats, interactions: Floats) -> Figure:
    """Plot `(model, model)` error correlations. Columns are numbered, since names would not fit on both axes."""
    finite = correlations[np.isfinite(correlations)]
    # All models' errors correlate, through the observations. Colour starts at the typical pair.
    low = min(float(np.median(finite)), 0.99) if len(finite) else 0.0
    names = [escape_text(model) for model in models]

    def describe_pair(row: int, column: int) -> str:
        if np.isnan(correlations[row, column]):
            return ""
        text = f"{names[row]}<br>{names[column]}<br>error correlation {correlations[row, column]:.2f}"
        interaction = interactions[row, column]
        return f"{text}<br>interaction {interaction:+.2%}" if np.isfinite(interaction) else text

    indices = range(len(models))
    cells = {
        "type": "heatmap",
        "z": [encode_values(row) for row in correlations],
        "text": [[describe_pair(row, column) for column in indices] for row in indices],
        "hovertemplate": "%{text}<extra></extra>",
        "hoverongaps": False,
        "colorscale": [[0, "#f1f1ef"], [0.6, "#a9c4df"], [1, "#123f6d"]],
        "zmin": low,
        "zmax": 1,
        "xgap": 1,
        "ygap": 1,
        "colorbar": _COLOR_BAR | {"tickvals": [low, 1], "ticktext": [f"{low:.2f} or less", "1"]},
    }
    numbers: Attributes = {"tickvals": list(indices), "ticktext": [str(i + 1) for i in indices]}
    x = build_axis(side="top", showgrid=False, tickangle=0, **numbers)
    y = build_model_axis([f"{model} ({i + 1})" for i, model in enumerate(models)])
    return build_figure([cells], ROW_HEIGHT * len(models) + 90, x, y, margin={"l": 8, "r": 12, "t": 30, "b": 50})


def plot_weights(
    models: Sequence[str], series: dict[str, list[float | None]], colors: Mapping[str, str] | None = None
) -> Figure:
    """Plot model weights: bars for one ensemble, markers for several."""
    traces, colors = [], colors or assign_colors(series)
    for index, (name, weights) in enumerate(series.items()):
        color, symbol = colors[name], ("circle", "diamond", "square")[index % 3]
        hover = [f"{escape_text(m)}<br>{escape_text(name)}: {w or 0:.1%}" for m, w in zip(models, weights, strict=True)]
        trace = {"x": encode_values(weights), "y": list(range(len(models))), "hovertext": hover, "hoverinfo": "text"}
        if len(series) > 1:
            marker = {"color": color, "symbol": symbol, "size": 9, "opacity": 0.85}
            style = {"mode": "markers", "marker": marker, "name": escape_text(name, 40), "showlegend": True}
        else:
            style = {"type": "bar", "orientation": "h", "marker": {"color": color}}
        traces.append({**trace, **style})
    max_weight = max((w or 0 for weights in series.values() for w in weights), default=0) or 1
    x = build_axis("weight", tickformat=".3~%", range=[-0.03 * max_weight, 1.05 * max_weight], nticks=6)
    return build_figure(traces, max(ROW_HEIGHT * len(models), 120) + 90, x, build_model_axis(models))
