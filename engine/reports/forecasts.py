"""Charts of forecasts against observations, and calibration curves."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.plot import get_observed_series
from hubscore.engine.reports.content import Chart, LocationSelector
from hubscore.engine.reports.figures import series as figures
from hubscore.engine.reports.filters import Labels, ReportFilter, get_display_names, get_distinct_strings
from hubscore.engine.selection.matching import match_observations
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import PROBABILITY_TYPES, OutputType

_BAND_LEVELS = (0.025, 0.25)  # lower quantile levels of the bands; the hub's nearest levels are used
_N_PRIOR_OBSERVATIONS = 8  # plotted before the first forecast
_MAX_FANS = 60


def join_observations(tasks: pl.DataFrame, hub: Hub | None, output_type: OutputType) -> pl.DataFrame:
    """Inner-join distinct `tasks` with their observations (`_id`, `oracle_value`); empty if the oracle is ambiguous."""
    matches = pl.DataFrame(schema={"_task": pl.UInt32, "output_type_id": pl.String, "oracle_value": pl.Float64})
    if hub and len(tasks):
        with suppress(InvalidInputError):
            matches = match_observations(tasks, hub, output_type).get_snapshot()
    return tasks.with_row_index("_task").join(matches.rename({"output_type_id": "_id"}), "_task").drop("_task")


def build_location_selector(rows: pl.DataFrame, filters: ReportFilter, labels: Labels) -> LocationSelector | None:
    """Select `filters.plot_location`, or by default the location with the largest mean `value`."""
    if "location" not in rows.columns or not (values := get_distinct_strings(rows["location"])):
        return None
    means = rows.drop_nulls("location").group_by("location").agg(pl.mean("value").round_sig_figs(9))
    largest = str(means.sort("value", "location", descending=True)["location"].cast(pl.String)[0])
    options = sorted(get_display_names(labels, "location", values).items(), key=lambda option: option[1])
    requested = filters.plot_location
    return LocationSelector(options, requested if requested and requested in values else largest)


def build_forecast_chart(
    rows: pl.DataFrame,
    hub: Hub | None,
    selector: LocationSelector | None,
    round_column: str | None,
    colors: Mapping[str, str] | None = None,
) -> Chart:
    """Plot one target's model output at the selected location: bands for the first model, lines for the others."""
    if selector:
        rows = rows.filter(pl.col("location").cast(pl.String) == selector.selected)
    rows = rows.filter(output_type=rows["output_type"].min() if "quantile" not in rows["output_type"] else "quantile")
    output_type: OutputType = rows["output_type"][0]
    columns = get_task_columns(rows.columns)
    rows, time_columns = _add_time_column(rows, hub, round_column)
    fixed = {name: rows[name][0] for name in columns if name not in time_columns}
    qualifiers = [f"{name} {value}" for name, value in fixed.items() if rows[name].n_unique() > 1]
    rows = rows.filter(True, *(pl.col(name).eq_missing(value) for name, value in fixed.items()))
    oracle = join_observations(rows.select(columns).unique(), hub, output_type)
    target = fixed.get(hub.config.target_column or "") if hub else None
    title = ", ".join([dict(selector.options)[selector.selected] if selector else "Forecasts", *qualifiers])
    if output_type in PROBABILITY_TYPES:
        spec = hub and hub.config.get_output_spec(target, rows.row(-1, named=True).get(round_column or ""), output_type)
        return _build_probability_chart(rows, oracle, columns, title, spec.order or () if spec else ())

    points, bands = _summarize_forecasts(rows, columns, output_type)
    by_model = points.group_by("model_id", maintain_order=True)
    fans = {str(model): _split_into_fans(group, round_column) for (model,), group in by_model}
    observed = points.join(oracle, columns, nulls_equal=True).select("x", y="oracle_value")
    if hub and observed["x"].dtype == pl.Date:
        series = get_observed_series(hub, fixed, output_type).select(x="date", y="value")
        prior = series.filter(pl.col("x") < points["x"].min()).tail(_N_PRIOR_OBSERVATIONS)
        observed = pl.concat([observed, prior, series.filter(pl.col("x").is_between(*points["x"].sort()[[0, -1]]))])
    observed = observed.unique("x", keep="first").sort("x")
    caption = "Black is what was observed" if len(observed) else "Nothing has been observed here yet"
    caption += f"; the bands are the {' and '.join(bands)} intervals of {next(iter(fans))}." if bands else "."
    if round_column in points.columns and sum(map(len, next(iter(fans.values())))) < len(points) / len(fans):
        caption += " Rounds that would overlap are left out: choose one horizon to see every round."
    units = hub and hub.config.rules.get_target_metadata(target).target_units
    return Chart(title, caption, figures.plot_fan_chart(fans, bands, observed, units or "", colors), wide=True)


def _add_time_column(
    rows: pl.DataFrame, hub: Hub | None, round_column: str | None
) -> tuple[pl.DataFrame, set[str | None]]:
    """Add `x`, the target date or else the most time-like column. Also return the columns that vary with `x`."""
    columns = get_task_columns(rows.columns)
    date_columns = [name for name in columns if rows[name].dtype == pl.Date]
    time_columns = {round_column, "horizon", *date_columns}
    if hub and not (dates := hub.config.get_target_dates(rows.select(columns))).has_nulls():
        return rows.with_columns(x=dates), time_columns
    ordered = [name for name in (*date_columns, *columns) if rows[name].dtype != pl.String and name != round_column]
    name = next((n for n in (*ordered, round_column) if n and n in columns and not rows[n].has_nulls()), None)
    return rows.with_columns(x=pl.col(name) if name else pl.lit("forecast")), {*time_columns, name}


def _summarize_forecasts(
    rows: pl.DataFrame, columns: list[str], output_type: OutputType
) -> tuple[pl.DataFrame, list[str]]:
    """Return one row per forecast with its median `y` and band bounds, and the band names."""
    value, level = pl.col("value"), pl.col("output_type_id").cast(pl.Float64, strict=False).round(6)
    lows: list[float] = list(_BAND_LEVELS) if output_type == "sample" else []
    if output_type == "quantile":
        levels = set(rows.select(level).to_series())
        paired = [low for low in levels if low < 0.5 and round(1 - low, 6) in levels]
        lows = sorted({min(paired, key=lambda low: abs(low - band_level)) for band_level in _BAND_LEVELS if paired})

    def build_quantile(prob: float) -> pl.Expr:
        return value.filter(level == round(prob, 6)).first() if output_type == "quantile" else value.quantile(prob)

    bands = {f"{100 - 200 * low:g}%": low for low in lows}
    bounds = {f"{name} lower": build_quantile(low) for name, low in bands.items()}
    bounds |= {f"{name} upper": build_quantile(1 - low) for name, low in bands.items()}
    forecasts = rows.group_by("model_id", *columns, "x", maintain_order=True)
    return forecasts.agg(y=build_quantile(0.5), **bounds), list(bands)


def _split_into_fans(points: pl.DataFrame, round_column: str | None) -> list[pl.DataFrame]:
    """Return one fan if each round has one point; otherwise one per non-overlapping round, latest first."""
    points = points.sort("x")
    rounds = points.partition_by(round_column) if round_column and round_column in points.columns else []
    if len(rounds) in (0, len(points)):
        return [points.unique("x", keep="last", maintain_order=True)]
    fans: list[pl.DataFrame] = []
    for group in sorted(rounds, key=lambda group: group["x"][-1], reverse=True):
        if not fans or group["x"][-1] < fans[-1]["x"][0]:
            fans.append(group)
    return fans[:_MAX_FANS]


def _join_outcomes(rows: pl.DataFrame, oracle: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    oracle = oracle.rename({"_id": "output_type_id"})
    return rows.join(oracle, [*columns, "output_type_id"], "left", nulls_equal=True, maintain_order="left")


def _build_probability_chart(
    rows: pl.DataFrame, oracle: pl.DataFrame, columns: list[str], title: str, order: Sequence[str]
) -> Chart:
    """Plot the first model's latest forecast for each time, with categories sorted by `order`."""
    rows = rows.filter(model_id=rows["model_id"][0])
    last = rows.select(*columns, "x").unique().sort(columns).unique("x", keep="last")
    rows = rows.join(last.drop("x"), columns, "semi", nulls_equal=True, maintain_order="left")
    rows = _join_outcomes(rows, oracle, columns)
    categories = rows["output_type_id"].unique(maintain_order=True).head(100).to_list()
    categories.sort(key=lambda name: order.index(name) if name in order else len(order))
    caption = f"The latest chances that {rows['model_id'][0]} gave for each date; darker is likelier."
    return Chart(title, caption, figures.plot_probabilities(rows.sort("x", maintain_order=True), categories), wide=True)


def compute_calibration_curve(rows: pl.DataFrame, hub: Hub) -> pl.DataFrame:
    """Return one model's nominal probabilities `x`, observed frequencies `y` and case counts `n`.

    For quantiles and samples, the event is that the observation is below the quantile; a tie counts as 0.5.
    """
    columns, output_type = get_task_columns(rows.columns), rows["output_type"][0]
    oracle = join_observations(rows.select(columns).unique(), hub, output_type)
    value, observed = pl.col("value"), pl.col("oracle_value")
    if output_type in PROBABILITY_TYPES:
        rows = rows.join(oracle.select(columns).unique(), columns, nulls_equal=True)
        bins = _join_outcomes(rows, oracle, columns).group_by((value * 10).floor().clip(0, 9))
        return bins.agg(x=value.mean(), y=observed.fill_null(0).mean(), n=pl.len()).select("x", "y", "n").sort("x")
    if output_type == "sample":
        levels = [step / 20 for step in range(1, 20)]
        rows = rows.group_by(columns).agg(value=pl.concat_list(value.quantile(p) for p in levels))
        rows = rows.with_columns(output_type_id=pl.lit(levels)).explode("value", "output_type_id")
    rows = rows.with_columns(x=pl.col("output_type_id").cast(pl.Float64)).drop_nulls("x")
    below = ((value - observed).sign() + 1) / 2
    return rows.join(oracle, columns, nulls_equal=True).group_by("x").agg(y=below.mean(), n=pl.len()).sort("x")
