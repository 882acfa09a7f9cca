"""Fit the calibration of the recipe `trained`, and print its results on series that the fit did not see.

    python scripts/fit_calibration.py DIRECTORY [--write]

DIRECTORY has a subdirectory for each series, named `<hub>-<anything>` with the year in which its season began, such
as `flusight-2024`. It holds `model-output.parquet` (quantiles of one target), `time-series.parquet` (with `as_of`
and `observation`) and `hub.json`: `{"published": model_id, "non_members": [model_id, ...]}`.

The terms are those of engine/jobs/ensemble/coefficients.py, which `--write` replaces with the fit to all series.
"""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import minimize

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.jobs.ensemble import coefficients
from hubscore.engine.jobs.ensemble.backtest import align_benchmark, read_benchmark
from hubscore.engine.jobs.ensemble.calibration import (
    CalibrationInputs,
    apply_coefficients,
    build_level_profiles,
    prepare_calibration,
)
from hubscore.engine.jobs.ensemble.history import read_history
from hubscore.engine.jobs.ensemble.training_data import build_training_data
from hubscore.engine.jobs.ensemble.weighting import apply_recipe
from hubscore.engine.jobs.registry import prepare_job
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.scoring.losses import compute_wis
from hubscore.schemas.options import EnsembleOptions

# Seven levels stand for the hubverse's usual 23, each with the weight of those nearest to it.
LEVELS = np.array([0.025, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975])
LEVEL_WEIGHTS = np.array([3, 2.5, 4, 4, 4, 2.5, 3]) / 23
# The 95% interval is fitted to cover 97.5%, since a new hub's errors may have heavier tails than any fitted series.
TARGET_LEVELS = np.array([0.0125, *LEVELS[1:-1], 0.9875])
SHIFT_RIDGE, STRETCH_RIDGE = 0.1, 0.02
SMOOTHING = 0.05  # of the pinball loss, in widths
SHIFT_COUNT = len(coefficients.SHIFT_COEFFICIENTS)


@dataclass(frozen=True)
class Round:
    inputs: CalibrationInputs | None
    uncalibrated: Floats  # (task, level)
    published: Floats  # (task, level)
    observed: Floats  # (task, 1): final values
    levels: Floats

    @property
    def is_scored(self) -> Bools:
        return ~np.isnan(self.observed[:, 0] + self.published[:, 0])


@dataclass(frozen=True)
class Series:
    name: str
    rounds: list[Round]

    def get_hub(self) -> str:
        return self.name.split("-")[0]

    def get_season(self) -> str:
        return "".join(re.findall("[0-9]{4}", self.name))


def read_series(directory: Path) -> Series:
    """Build each round's weighted ensemble and its terms with the engine, from what was known by its deadline."""
    settings = json.loads((directory / "hub.json").read_text())
    observations = pl.read_parquet(directory / "time-series.parquet").rename({"observation": "oracle_value"})
    hub = resolve_hub(pl.read_parquet(directory / "model-output.parquet"), observations, None)
    request = {"recipes": {"trained": "trained"}, "exclude": {"model_id": settings["non_members"]}}
    options, selection = prepare_job(EnsembleOptions.model_validate(request), hub)
    assert options.recipes
    recipe, published, rounds = (
        options.recipes["trained"],
        read_benchmark(options, selection, settings["published"]),
        [],
    )
    assert recipe.window
    for current in read_history(options, selection).rounds:
        forecasts, get_training_data = current.forecasts, cache(partial(build_training_data, current))
        weighted = apply_recipe(current, recipe, get_training_data)
        benchmark = align_benchmark(forecasts, published.get(forecasts.key))
        inputs = prepare_calibration(current, get_training_data(recipe.window), weighted)
        rounds.append(Round(inputs, weighted.values, benchmark, forecasts.observed_as_of[None], forecasts.levels))
    if not any(round_.inputs and round_.is_scored.any() for round_ in rounds):
        raise SystemExit(f"{directory}: no trained round has an observed task that {settings['published']} forecast")
    return Series(directory.name, rounds)


def build_design(series: Series) -> list[Floats]:
    """Return by task: the shift and stretch terms, the quantiles and the observation, and a weight.

    Quantiles and observations are in widths from the median. The weights make the uncalibrated loss 1.
    """
    chunks = []
    for round_ in series.rounds:
        if inputs := round_.inputs:
            ensemble = inputs.ensemble
            tasks = round_.is_scored & (ensemble.width > 0) & (round_.observed[:, 0] >= 0)
            centre, width = ensemble.centre[tasks, None], ensemble.width[tasks, None]
            interpolation = np.array([np.interp(LEVELS, round_.levels, unit) for unit in np.eye(len(round_.levels))])
            roots = ensemble.roots[tasks] @ interpolation, np.sqrt(round_.observed[tasks])
            distances = ((values - centre) / width for values in roots)
            chunks.append((inputs.shift_terms[tasks], inputs.stretch_terms[tasks], *distances, width[:, 0]))
    shift, stretch, quantiles, observed, widths = map(np.concatenate, zip(*chunks, strict=True))
    return [shift, stretch, quantiles, observed, 2 * widths / (widths @ compute_wis(quantiles, observed, LEVELS))]


def fit_coefficients(all_series: Sequence[Series]) -> Floats:
    """Minimize the series' mean relative pinball loss on the square-root scale, plus a ridge penalty."""
    shift, stretch, quantiles, observed, weights = map(np.concatenate, zip(*map(build_design, all_series), strict=True))
    weights, profiles = weights[:, None] * LEVEL_WEIGHTS / len(all_series), build_level_profiles(LEVELS)
    ridge = np.repeat([SHIFT_RIDGE, STRETCH_RIDGE], [SHIFT_COUNT, len(profiles)])

    def compute_loss_and_gradient(values: Floats) -> tuple[float, Floats]:
        stretched = quantiles * np.exp((stretch * values[SHIFT_COUNT:]) @ profiles)
        error = stretched + (shift @ values[:SHIFT_COUNT])[:, None] - observed
        absolute = np.sqrt(error**2 + SMOOTHING**2)
        loss = (weights * (absolute / 2 + (0.5 - TARGET_LEVELS) * error)).sum()
        slope = weights * (error / absolute / 2 + 0.5 - TARGET_LEVELS)
        gradient = np.concatenate([slope.sum(1) @ shift, ((stretch.T @ (slope * stretched)) * profiles).sum(1)])
        return loss + ridge @ values**2, gradient + 2 * ridge * values

    result = minimize(compute_loss_and_gradient, np.zeros(len(ridge)), jac=True, method="L-BFGS-B", tol=1e-11)
    return np.round(result.x, 3)


def name_coefficients(values: Floats) -> tuple[dict[str, float], dict[tuple[str, str], float]]:
    shift = dict(zip(coefficients.SHIFT_COEFFICIENTS, values[:SHIFT_COUNT].tolist(), strict=True))
    return shift, dict(zip(coefficients.STRETCH_COEFFICIENTS, values[SHIFT_COUNT:].tolist(), strict=True))


def score_series(series: Series, values: Floats) -> Floats:
    """Return WIS over the published ensemble's on the natural and the log scale, and the 95% intervals' coverage."""
    # The log scale adds 1 to counts, and one in 10,000 to proportions.
    offset = 1e-4 if np.nanmax(np.concatenate([round_.observed for round_ in series.rounds])) < 1 else 1
    sums, is_covered = np.zeros((2, 2)), []
    for round_ in series.rounds:
        tasks, inputs, levels = round_.is_scored, round_.inputs, round_.levels
        trained = apply_coefficients(inputs, *name_coefficients(values)) if inputs else round_.uncalibrated
        forecasts, observed = np.stack([trained[tasks], round_.published[tasks]]), round_.observed[tasks]
        logs = [np.log(np.maximum(array, 0) + offset) for array in (forecasts, observed)]
        sums += [compute_wis(forecasts, observed, levels).sum(1), compute_wis(logs[0], logs[1], levels).sum(1)]
        lower, upper = (forecasts[0][:, np.isclose(levels, level)] for level in (0.025, 0.975))
        is_covered.append((lower <= observed) & (observed <= upper))
    return np.array([*(sums[:, 0] / sums[:, 1]), np.concatenate(is_covered).mean()])


def cross_validate(all_series: Sequence[Series], get_group: Callable[[Series], str]) -> Floats:
    """Score each series with coefficients fitted to the other groups; NaN if there is only one group."""
    groups = {get_group(series) for series in all_series}
    if len(groups) < 2:
        return np.full((len(all_series), 3), np.nan)
    fits = {group: fit_coefficients([s for s in all_series if get_group(s) != group]) for group in groups}
    return np.array([score_series(series, fits[get_group(series)]) for series in all_series])


def format_results(names: Sequence[str], columns: dict[str, Floats]) -> str:
    """Return a Markdown table of `(series, figure)` arrays, headed by geometric means and the least coverage."""
    rows = [["series", *columns], ["---"] * (len(columns) + 1), ["**all**"], *([name] for name in names)]
    for figures in columns.values():
        overall = [*np.exp(np.log(figures[:, :2]).mean(0)), figures[:, 2].min()]
        for row, (natural, log, coverage) in zip(rows[2:], [overall, *figures], strict=True):
            row.append(f"{natural:.3f} / {log:.3f}, {coverage:.0%}")
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_module(values: Floats) -> str:
    lines = ['"""Coefficients of `calibration`. scripts/fit_calibration.py writes this file, and keeps its keys."""']
    shift, stretch = name_coefficients(values)
    for name, items in (("SHIFT_COEFFICIENTS", shift.items()), ("STRETCH_COEFFICIENTS", stretch.items())):
        lines += ["", f"{name} = {{", *(f"    {key!r}: {value}," for key, value in items), "}"]
    return "\n".join(lines).replace("'", '"') + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the engine's coefficients")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.directory.glob("*/hub.json"))):
        parser.error(f"no subdirectory of {arguments.directory} has a hub.json")
    all_series = [read_series(path.parent) for path in paths]
    values = fit_coefficients(all_series)
    columns = {
        "its hub left out": cross_validate(all_series, Series.get_hub),
        "its season left out": cross_validate(all_series, Series.get_season),
        "fitted to all": np.array([score_series(series, values) for series in all_series]),
    }
    print(format_results([series.name for series in all_series], columns))
    if arguments.write:
        Path(coefficients.__file__).write_text(format_module(values))


if __name__ == "__main__":
    main()
