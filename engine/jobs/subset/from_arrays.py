"""Conversion of a calibration's arrays to model output and oracle output."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from hubscore.engine.arrays import Floats
from hubscore.engine.jobs.subset.headline import format_names
from hubscore.schemas.errors import InvalidInputError

_AXES = ("location", "time", "member", "draw")


@dataclass(frozen=True)
class LabelledArrays:
    """A calibration's validated arrays, and the equivalent frames."""

    draws: dict[str, Floats]
    members: list[str]  # in array order, including members without draws
    model_output: pl.DataFrame
    oracle_output: pl.DataFrame


def frames_from_arrays(
    draws: Mapping[str, ArrayLike],
    observations: Mapping[str, ArrayLike],
    *,
    locations: Sequence[str] | None = None,
    dates: Sequence[date | str] | None = None,
    members: Sequence[str] | None = None,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Convert each channel's draws and observations to hubverse frames.

    To select members directly from arrays, use `optimize_arrays`.

    Args:
        draws: `(location, time, member, draw)` arrays by channel. Each channel becomes a `target`. NaN is missing.
        observations: `(location, time)` arrays by channel. A channel without an entry is unobserved.
        locations: Location labels. The default is the indices, zero-padded to sort in array order.
        dates: Values of `target_end_date`. Without them, time is the zero-based integer column `time`.
        members: Model ids. The default is padded likewise (`member-00` to `member-11`).

    Returns:
        The model output, with one `sample` row per draw, and the oracle output, with one row per observation.

    Example:
        >>> import numpy as np
        >>> rows, oracle = frames_from_arrays({"cases": np.ones((2, 3, 4, 5))}, {"cases": np.ones((2, 3))})
        >>> len(rows), len(oracle)
        (120, 6)
    """
    labelled = label_arrays(draws, observations, locations, dates, members)
    if empty := set(labelled.members) - set(labelled.model_output["model_id"].unique()):
        warnings.warn(
            f"{format_names(empty)} had no draws, so no rows: do not match likelihoods to the rows' model_ids by "
            "index. optimize_arrays accepts them as a vector",
            stacklevel=2,
        )
    return labelled.model_output, labelled.oracle_output


def label_arrays(
    draws: Mapping[str, ArrayLike],
    observations: Mapping[str, ArrayLike],
    locations: Sequence[str] | None,
    dates: Sequence[date | str] | None,
    members: Sequence[str] | None,
) -> LabelledArrays:
    """Validate the arrays' shapes and labels, and build one row for each non-NaN value."""
    forecast = {name: _to_float_array(values, f"draws of {name!r}", 4) for name, values in draws.items()}
    observed = {name: _to_float_array(values, f"observations of {name!r}", 2) for name, values in observations.items()}
    if not forecast or not observed:
        raise InvalidInputError("draws and observations each need at least one channel")
    if unknown := observed.keys() - forecast.keys():
        raise InvalidInputError(f"observations: channel {min(unknown)!r} has no draws")
    shape = next(iter(forecast.values())).shape[:3]
    for name, array in (*forecast.items(), *observed.items()):
        for axis, actual, expected in zip(_AXES, array.shape, shape, strict=False):
            if actual != expected:
                raise InvalidInputError(f"channel {name!r} has length {actual} on the {axis} axis, expected {expected}")

    location = _build_axis_labels("location", locations, shape[0], "")
    member = _build_axis_labels("member", members, shape[2], "member-").alias("model_id")
    time = pl.Series("time", np.arange(shape[1])) if dates is None else _parse_dates(dates, shape[1])
    model_output, oracle_output = [], []
    for name, array in forecast.items():
        i, t, m, d = present = np.nonzero(~np.isnan(array))
        frame = pl.DataFrame([member.gather(m), location.gather(i), time.gather(t)])
        frame = frame.insert_column(1, pl.lit(name).alias("target")).with_columns(output_type=pl.lit("sample"))
        model_output.append(frame.with_columns(output_type_id=pl.Series(d + 1), value=pl.Series(array[present])))
    for name, array in observed.items():
        i, t = np.nonzero(~np.isnan(array))
        frame = pl.DataFrame([location.gather(i), time.gather(t), pl.Series("oracle_value", array[i, t])])
        oracle_output.append(frame.insert_column(0, pl.lit(name).alias("target")))
    return LabelledArrays(forecast, member.to_list(), pl.concat(model_output), pl.concat(oracle_output))


def _to_float_array(values: ArrayLike, description: str, n_axes: int) -> Floats:
    try:
        array: Floats = np.ma.filled(np.ma.asarray(values, np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{description} are not an array of numbers: {error}") from None
    if array.ndim != n_axes:
        axes = ", ".join(_AXES[:n_axes])
        raise InvalidInputError(f"{description} need the axes ({axes}), but have shape {array.shape}")
    return array


def _build_axis_labels(axis: str, labels: Sequence[str] | None, count: int, prefix: str) -> pl.Series:
    digits = len(str(count - 1))
    names = [f"{prefix}{i:0{digits}d}" for i in range(count)] if labels is None else [str(name) for name in labels]
    return _require_distinct_labels(pl.Series(axis, names, pl.String), f"{axis}s", count)


def _parse_dates(dates: Sequence[date | str], count: int) -> pl.Series:
    try:
        # Parsing the text also accepts numpy and pandas timestamps.
        days = [date.fromisoformat(str(day)[:10]) for day in dates]
    except ValueError as error:
        raise InvalidInputError(f"dates: {error}") from None
    return _require_distinct_labels(pl.Series("target_end_date", days, pl.Date), "dates", count)


def _require_distinct_labels(labels: pl.Series, option: str, count: int) -> pl.Series:
    if (distinct := labels.n_unique()) != count or len(labels) != count:
        raise InvalidInputError(f"{option}: expected {count} distinct labels, got {len(labels)} ({distinct} distinct)")
    return labels
