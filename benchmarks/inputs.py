"""Generated hubs of three sizes, and the jobs to run on them."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from hubscore.engine import frames_from_arrays, synthetic_hub

ROUND_COUNTS = {"round": 1, "season": 28, "ten-seasons": 280}  # rounds, each of 30 models, 50 locations and 4 horizons
_CALIBRATION_SHAPES = {"round": (60, 5, 10), "season": (500, 10, 52), "ten-seasons": (2000, 10, 250)}
LOMO, LASOMO = {"kind": "importance"}, {"kind": "importance", "importance_algorithm": "lasomo"}
SCORES, SUBSET, POOL = {"kind": "scores"}, {"kind": "subset"}, {"ensemble_fun": "linear_pool"}
JOINT = {"compound_taskid_set": ["target", "location"]}

JOBS = {
    "quantile": {
        "LOMO, mean": LOMO,
        "LOMO, median": LOMO | {"agg_fun": "median"},
        "LOMO, geometric mean, log scale": LOMO | {"agg_fun": "geometric_mean", "transform": "log1p"},
        "LOMO, linear pool": LOMO | POOL,
        "LASOMO, median, exact": LASOMO | {"agg_fun": "median"},
        "LASOMO, mean, sampled": LASOMO,
        "LASOMO, linear pool, sampled": LASOMO | POOL,
        "scores": SCORES,
        "subset, top N": SUBSET,
        "LASOMO, mean, log scale, sampled": LASOMO | {"transform": "log1p"},
        "ensemble and backtest": {"kind": "ensemble"},
        "subset, greedy median": SUBSET | {"search": "greedy", "agg_fun": "median"},
    },
    "mean": {"LASOMO, exact": LASOMO, "scores": SCORES},
    "median": {"LASOMO, median, exact": LASOMO | {"agg_fun": "median"}, "scores": SCORES},
    "pmf": {"LOMO": LOMO, "LASOMO, linear pool, sampled": LASOMO | POOL, "scores": SCORES},
    "cdf": {"LASOMO, exact": LASOMO, "scores": SCORES},
    "sample": {"LASOMO, exact": LASOMO, "scores": SCORES, "joint scores": SCORES | JOINT, "joint LOMO": LOMO | JOINT},
}


@dataclass
class BenchmarkWorkload:
    """The hub size, seed and job filter of one benchmark run."""

    size: str
    seed: int
    pattern: str = ""  # regular expression that selects jobs, such as "quantile: LOMO"

    def generate_hub(self, output_type):
        rounds = ROUND_COUNTS[self.size]
        return synthetic_hub(self.seed, models=30, locations=50, rounds=rounds, output_types=[output_type])

    @cached_property
    def quantiles(self):
        return self.generate_hub("quantile")

    def iterate_suites(self):
        """Yield each hub's name, frames and job requests."""
        for output_type, jobs in JOBS.items():
            if jobs := {name: job for name, job in jobs.items() if re.search(self.pattern, f"{output_type}: {name}")}:
                yield output_type, self.quantiles if output_type == "quantile" else self.generate_hub(output_type), jobs
        if not re.search(self.pattern, "calibration"):
            return
        members, draws, weeks = _CALIBRATION_SHAPES[self.size]
        frames, likelihoods = generate_calibration(self.seed, members, draws, weeks)
        job = SUBSET | {"likelihoods": likelihoods}
        jobs = {"mae": job, "wis": job | {"objective": "wis"}, "mae, tempered": job | {"weighting": "tempered"}}
        yield f"{members} x {draws} x {8 * weeks} draws", frames, {f"subset, {k}": v for k, v in jobs.items()}


def fetch_relative_skill(api, hub):
    return api.fetch_url(api.run_job(hub, SCORES)["links"]["scores/aggregate"], relative="wis")


def generate_calibration(seed, members, draws, weeks):
    """Generate two channels in four locations, fitted by members of varying quality."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform(50, 500, (4, 1)) * (1.1 + np.sin(np.arange(weeks) / 8))
    error = rng.normal(0, 0.4, members)
    rates = {"cases": 1, "deaths": 0.05}
    fitted = np.broadcast_to((truth[..., None] * np.exp(error))[..., None], (4, weeks, members, draws))
    rows, oracle = frames_from_arrays(
        {name: rng.poisson(rate * fitted).astype(float) for name, rate in rates.items()},
        {name: rng.poisson(rate * truth).astype(float) for name, rate in rates.items()},
    )
    return (rows, oracle), dict(zip(rows["model_id"].unique().sort().cast(pl.String), -8 * error**2, strict=True))
