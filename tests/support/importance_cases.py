"""Random tasks as aligned arrays, for testing importance without a hub."""

import numpy as np
import polars as pl

from hubscore.engine.jobs.importance.compute import compute_importance
from hubscore.engine.runner import Runner
from hubscore.engine.selection.alignment import AlignedForecasts, ForecastBlock
from hubscore.schemas.options import ImportanceOptions

LEVELS = np.array([0, 0.1, 0.25, 0.5, 0.8, 1])
COLUMNS = ("importance", "std_error", "score", "ensemble_score")


def generate_task(rng, output_type, n, kind="smooth", levels=LEVELS):
    """Return values `(member, id)` and the observation. `kind` is smooth, tied or identical."""
    id_count = {"quantile": len(levels), "pmf": 4, "cdf": 4, "sample": 7}.get(output_type, 1)
    if kind == "tied":
        values, observed = rng.integers(0, 5, (n, id_count)) * 1.0, rng.integers(0, 5, 1) * 1.0
    else:
        values, observed = rng.gamma(3, 2, (n, id_count)) + rng.gamma(2, 1, (n, 1)), rng.gamma(4, 2, 1)
    if output_type in ("pmf", "cdf"):
        values[values.sum(1) == 0] = 1
        values, observed = values / values.sum(1, keepdims=True), np.eye(id_count)[rng.integers(id_count)]
    if output_type == "cdf":
        values, observed = values.cumsum(1), observed.cumsum()
    if output_type == "quantile":
        values.sort()
    if output_type == "sample":
        values[np.arange(id_count) >= rng.integers(1, id_count + 1, (n, 1))] = np.nan
    return values[[0] * n] if kind == "identical" else values, observed


def generate_pool_edge_cases(rng, n, levels):
    """Return quantiles `(task, member, level)` that are numerically difficult to pool."""
    values = np.stack(
        [generate_task(rng, "quantile", n, kind, levels)[0] for kind in ("smooth", "tied", "identical") * 5]
    )
    values[3:6] += 100 * rng.integers(0, 3, (3, n, 1))  # far apart
    values[6:9] *= 10.0 ** rng.integers(-6, 6, (3, n, 1))  # steep and flat cdfs together
    values[9:12] = np.maximum(values[9:12] - 6, 0)  # a point mass at 0
    values[12:15] -= 1e9
    return values


def align_tasks(tasks, output_type, levels=LEVELS, names=None):
    """Build `AlignedForecasts` in which a task with n rows is forecast by the first n models."""
    model_counts = [len(values) for values, _ in tasks]
    block = ForecastBlock(
        target=None,
        ids=tuple(map(str, levels)) if output_type == "quantile" else (),
        task=np.repeat(np.arange(len(tasks)), model_counts),
        model=np.concatenate([np.arange(n) for n in model_counts]),
        values=np.concatenate([values for values, _ in tasks]),
        observed=np.repeat([observed for _, observed in tasks], model_counts, 0),
        draw_set=np.zeros(sum(model_counts), int),
    )
    frame = pl.DataFrame({"location": [str(name) for name in names or range(len(tasks))]})
    models = [f"m{i:03}" for i in range(max(model_counts))]
    return AlignedForecasts(output_type, frame, models, [block], pl.Series(), pl.DataFrame(schema={"reason": str}))


def run_importance(forecasts, runner=None, **options):
    """Return each numeric column as `(task, model)`, and the summary's `routes`."""
    result = compute_importance(ImportanceOptions(**options), forecasts, runner or Runner(1))
    table = result.tables["importance"]
    columns = {name: table[name].to_numpy().reshape(len(forecasts.tasks), -1) for name in COLUMNS}
    return {**columns, "routes": result.summary["routes"]}


def build_weights_option(weights):
    """Map the first models' names to `weights`."""
    return {f"m{i:03}": float(weight) for i, weight in enumerate(weights)}
