"""Analysed hubs for the browser tests. Each is created once per service, so tests must not modify it."""

from datetime import date
from functools import cache

import polars as pl

from hubscore.engine import synthetic_hub
from hubscore.engine.library.synthetic import build_demo_hub
from tests.support.harness import wait_until

SEASONS_HUB = build_demo_hub(date(2026, 4, 11))
OLD_SEASON, NEW_SEASON = "2025", "2025/26"
TWINS = ("CFA_Pyrenew-Pyrenew_HE_COVID_daily", "CFA_Pyrenew-Pyrenew_HW_COVID_daily")
HARMFUL, SPIKED, UNSCORED, REFUSED, OUTSIDER = "bad-high", "odd-spike", "new-late", "lost-file", "guest-good"
FAULT_ROUNDS = synthetic_hub(models=1, locations=1, rounds=12)[1]["target_end_date"].sort().cast(str).to_list()[:12]
_MODEL, _ROUND, _VALUE = pl.col("model_id"), pl.col("reference_date"), pl.col("value")


def wait_for_analyses(api, hub):
    def are_current():
        return not any(analysis["stale"] for analysis in api.request_json("GET", f"{hub}/analyses")["analyses"])

    wait_until(are_current, 300, 0.2)


def create_analysed_hub(api, rows, oracle, **settings):
    """Create a public hub with the default analyses, and return its page's path."""
    hub = api.create_hub(rows, oracle, **settings | {"public": True})
    api.request_json("POST", f"{hub}/default-analyses")
    wait_for_analyses(api, hub)
    return hub.removeprefix("/v1")


@cache
def get_seasons_hub(api):
    """Return the page path of the demo's data with four locations, of which the hub's evaluation excludes 04."""
    rows, oracle = (
        frame.filter(pl.col("location") <= "04") for frame in (SEASONS_HUB.model_output, SEASONS_HUB.oracle_output)
    )
    return create_analysed_hub(api, rows, oracle, **SEASONS_HUB.settings, evaluation={"exclude": {"location": ["04"]}})


@cache
def get_faults_hub(api):
    """Return the page path of a hub with a mean ensemble, and one model for each unusual case.

    The published ensemble has horizons 1 and 2 only. The second target has only the location 01.
    """
    rows, oracle = synthetic_hub(seed=1, models=8, locations=3, rounds=12)
    rows = rows.group_by(pl.exclude("model_id", "value"), maintain_order=True).agg(_VALUE.median())
    is_latest = _ROUND.max() == _ROUND
    is_spike = (date.fromisoformat(FAULT_ROUNDS[3]) == _ROUND) & (pl.col("horizon") == 1) & (pl.col("location") == "02")
    is_outlier = is_latest & (pl.col("location") == "03") & (pl.col("horizon") > 1)
    factors = {
        TWINS[0]: 1.1,
        TWINS[1]: 1.101,
        REFUSED: 1.0,
        "plain-low": 0.9,
        HARMFUL: pl.when(is_outlier).then(1000).otherwise(3.0),
    }
    factors |= {SPIKED: pl.when(is_spike).then(3000).otherwise(1.4), UNSCORED: 1.0, OUTSIDER: 0.7}
    rows = pl.concat(rows.with_columns(_VALUE * factor, model_id=pl.lit(model)) for model, factor in factors.items())
    rows = rows.filter((_MODEL != UNSCORED) | (is_latest & (pl.col("horizon") > 1)), (_MODEL != REFUSED) | ~is_latest)
    published = (
        rows.filter(_MODEL != OUTSIDER, pl.col("horizon") <= 2)
        .group_by(pl.exclude("model_id", "value"))
        .agg(_VALUE.mean())
    )
    rows = pl.concat([rows, published.with_columns(model_id=pl.lit("hub-ensemble"))], how="diagonal")
    rows, oracle = (
        pl.concat([f, f.filter(location="01").with_columns(target=pl.lit("wk inc death"))]) for f in (rows, oracle)
    )
    models = {model: {"designated_model": model != OUTSIDER} for model in factors}
    path = create_analysed_hub(
        api, rows, oracle, models=models, ensemble={"model_id": "hub-ensemble", "agg_fun": "mean"}
    )
    file = f"model-output/{REFUSED}/{FAULT_ROUNDS[-1]}-{REFUSED}.csv"
    api.request_json(
        "POST",
        f"/v1{path}/pushes",
        json={"refusals": [{"path": file, "sha256": "0", "causes": ["line 2: not a number"]}]},
    )
    wait_for_analyses(api, f"/v1{path}")
    return path
