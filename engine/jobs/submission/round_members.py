"""The members' forecasts in one round: how many each task has, and their unweighted ensemble."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.ensemble.round_forecasts import align_without_observations, group_by_target_round
from hubscore.engine.jobs.submission.draft import MEMBER_COUNT, format_tasks
from hubscore.engine.selection.alignment import AlignedForecasts
from hubscore.engine.selection.selection import NothingToScoreError, select_forecasts
from hubscore.schemas.options import EnsembleOptions


@dataclass(frozen=True)
class RoundMembers:
    aligned: AlignedForecasts

    def count_members(self, models: Container[str] | None = None) -> pl.DataFrame:
        """Return each task with its `MEMBER_COUNT`, counting only `models` if given."""
        aligned, (task, model) = self.aligned, self.aligned.get_forecast_indices()
        is_counted = np.array([models is None or name in models for name in aligned.models])
        counts = pl.Series(MEMBER_COUNT, np.bincount(task[is_counted[model]], minlength=len(aligned.tasks)))
        return format_tasks(aligned.tasks.with_columns(counts, output_type=pl.lit(aligned.output_type)), aligned.config)

    def build_unweighted_ensemble(self) -> pl.DataFrame:
        """Return the unrounded ensemble by the hub's method, as model output. It is not defined for samples."""
        config, output_type, chunks = self.aligned.config, self.aligned.output_type, []
        for forecasts in group_by_target_round(self.aligned).values():
            method = config.get_published_method(output_type, forecasts.target, forecasts.round) or "mean"
            values = combine_forecasts(forecasts.values, method, output_type, levels=forecasts.levels)
            task, column = np.indices(values.shape).reshape(2, -1)
            ids = pl.Series("output_type_id", forecasts.ids or [None], pl.String).gather(column)
            chunks.append(forecasts.tasks[task].with_columns(ids, value=values.ravel()))
        return format_tasks(pl.concat(chunks).with_columns(output_type=pl.lit(output_type)), config)


def read_round_members(hub: Hub, options: EnsembleOptions, round_id: str) -> RoundMembers | None:
    """Return the forecasts that `options` select in a round, or None if there are none."""
    try:
        return RoundMembers(align_without_observations(select_forecasts(hub, options, [round_id])))
    except NothingToScoreError:
        return None
