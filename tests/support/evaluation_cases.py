"""A small hub with two seasons, a national total and a negative horizon."""

from dataclasses import replace
from datetime import date, timedelta
from itertools import product

import numpy as np
import polars as pl

from hubscore.engine.hub.settings import apply_settings
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.registry import execute_job, prepare_job
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.runner import Runner
from hubscore.schemas.hubs import HubUpdate
from hubscore.schemas.options import JOB_REQUEST_ADAPTER

OLD_ROUNDS, NEW_ROUNDS = (
    [date(year, 11, 22) + timedelta(weeks=week) for week in range(count)] for year, count in ((2024, 20), (2025, 8))
)
SEASONS = {
    name: {"from": str(rounds[0]), "to": str(rounds[-1])}
    for name, rounds in (("2024/25", OLD_ROUNDS), ("2025/26", NEW_ROUNDS))
}
SIZES = {"01": 100, "02": 300, "04": 20, "US": 420}
IS_EVALUATED = (pl.col("horizon") >= 0) & (pl.col("location") != "US")
IS_NEW = pl.col("reference_date") >= NEW_ROUNDS[0]
# Each model's bias in the two seasons, or None if it did not submit.
BIASES = {"ash-a": (1.0, 1.4), "birch-b": (1.2, 1.2), "cedar-old": (0.7, None), "elm-new": (None, 1.02)}


def build_two_season_frames(biases=BIASES, sizes=SIZES, targets=("flu",)):
    """Return the model output and the oracle output."""
    rng, forecasts, observations = np.random.default_rng(0), [], {}
    for round_, target, horizon, location in product([*OLD_ROUNDS, *NEW_ROUNDS], targets, (-1, 0, 1), sizes):
        day = round_ + timedelta(weeks=horizon)
        observed = observations[target, location, day] = sizes[location] * (1 + day.day / 10)
        for model, by_season in biases.items():
            if bias := by_season[round_ in NEW_ROUNDS]:
                median = observed * bias * rng.lognormal(0, 0.05)
                task = model, round_, target, horizon, location, day
                forecasts += [(*task, "quantile", str(t), median * (0.8 + 0.4 * t)) for t in (0.25, 0.5, 0.75)]
    task_columns = ["reference_date", "target", "horizon", "location", "target_end_date"]
    rows = pl.DataFrame(forecasts, ["model_id", *task_columns, "output_type", "output_type_id", "value"], orient="row")
    records = [(*key, value) for key, value in observations.items()]
    return rows, pl.DataFrame(records, ["target", "location", "target_end_date", "oracle_value"], orient="row")


ROWS, ORACLE = build_two_season_frames()


def build_hub(rows=ROWS, oracle=ORACLE, **settings):
    hub = resolve_hub(rows, oracle, None)
    config = apply_settings(hub.config, HubUpdate.from_dict(settings))
    return replace(hub, inventory=replace(hub.inventory, config=config))


def finish_job(hub, **request):
    options, selection = prepare_job(JOB_REQUEST_ADAPTER.validate_python(request), hub)
    result = execute_job(options, selection, Runner())
    return FinishedJob(options.model_dump(mode="json"), result.summary, result.tables.__getitem__)
