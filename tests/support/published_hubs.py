"""Checkouts whose published ensemble has known members and methods."""

import numpy as np
import polars as pl

from tests.support.checkouts import WEEKS, build_forecasts, build_hub_files, build_submission_files, build_task_grid

DESIGNATED, UNDESIGNATED = {"designated_model": True}, {"designated_model": False}
TEAM_MODELS = ["ant-a", "bee-b", "cat-c", "dog-d", "eel-e"]
_LOCATIONS = tuple("abcdefgh")


def build_published_hub(rounds, metadata=None, published="org-ensemble", baseline="org-baseline"):
    """Return the files of a hub. Each of `rounds` is a method and its members, or None if nothing was published."""
    tasks = build_task_grid(len(rounds), locations=_LOCATIONS)
    flags = dict.fromkeys(TEAM_MODELS, DESIGNATED) | dict.fromkeys(filter(None, [published, baseline]), UNDESIGNATED)
    files, frames = build_hub_files({}, tasks, flags | (metadata or {})), []
    for seed, model in enumerate(filter(None, [*TEAM_MODELS, baseline])):
        scales = np.random.default_rng(seed).uniform(50, 200, len(tasks)).repeat(3)
        rows = build_forecasts(tasks, 1).with_columns(pl.col("value") * scales)
        files |= build_submission_files(model, rows)
        frames.append(rows.with_columns(model_id=pl.lit(model)))
    for round_, (method, members) in ((week, item) for week, item in zip(WEEKS, rounds, strict=False) if item):
        rows = pl.concat(frames).filter(pl.col("model_id").is_in(members), reference_date=round_).drop("model_id")
        combined = rows.group_by(pl.exclude("value"), maintain_order=True).agg(getattr(pl.col("value"), method)())
        files |= build_submission_files(published, combined)
    return files
