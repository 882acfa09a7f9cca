"""What a hub's published ensemble shows of the file that the hub wants: its tasks, rounding and `min_members`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.packed import unpack_forecasts
from hubscore.engine.jobs.submission.draft import MEMBER_COUNT, SERIES_KEY, format_tasks
from hubscore.engine.jobs.submission.round_members import RoundMembers, read_round_members
from hubscore.engine.jobs.submission.rounding import Rounding, infer_rounding
from hubscore.schemas.options import EnsembleOptions, OutputType

type SeriesKey = tuple[str, str]  # values of `SERIES_KEY`
LEVEL = pl.when(output_type="quantile").then(pl.col("output_type_id").cast(pl.Float64, strict=False)).otherwise(0.5)


@dataclass(frozen=True)
class PublishedLayout:
    """The published ensemble of one round."""

    hub: Hub
    round: str
    rows: pl.DataFrame  # as `format_tasks` returns them

    @property
    def description(self) -> str:
        return f"{self.hub.config.published_model} of {self.round}"

    @cached_property
    def output_types(self) -> list[OutputType]:
        return self.rows["output_type"].unique().to_list()

    @cached_property
    def _members(self) -> dict[OutputType, RoundMembers]:
        by_type = {
            t: read_round_members(self.hub, EnsembleOptions(output_type=t), self.round) for t in self.output_types
        }
        return {output_type: members for output_type, members in by_type.items() if members}

    @cached_property
    def _task_key(self) -> list[str]:
        return [*get_task_columns(self.hub.config.columns), "output_type"]

    @cached_property
    def roundings(self) -> Mapping[SeriesKey, Rounding]:
        ensembles = [m.build_unweighted_ensemble() for type_, m in self._members.items() if type_ != "sample"]
        keys = [*self._task_key, "output_type_id"]
        unrounded = pl.concat(frame.select(*keys, _unrounded="value") for frame in (self.rows.clear(), *ensembles))
        rows = self.rows.join(unrounded, keys, "left", nulls_equal=True).with_columns(_level=LEVEL)
        roundings = {}
        for (target, output_type), series in rows.group_by(SERIES_KEY):
            published, values, levels = (series[name].to_numpy() for name in ("value", "_unrounded", "_level"))
            if rounding := infer_rounding(published, values, levels, output_type):
                roundings[target, output_type] = rounding
        return roundings

    @cached_property
    def single_member_series(self) -> set[SeriesKey]:
        """The series in which one member suffices: if any published task has one, all but those that omit such."""
        if not self._members:
            return set()
        counts = pl.concat(members.count_members() for members in self._members.values())
        single = counts.filter(pl.col(MEMBER_COUNT) == 1)
        included, omitted = (
            set(single.join(self.rows, self._task_key, how, nulls_equal=True).select(SERIES_KEY).iter_rows())
            for how in ("semi", "anti")
        )
        return included and set(self.rows.select(SERIES_KEY).unique().iter_rows()) - (omitted - included)


def read_published_layout(hub: Hub, round_id: str) -> PublishedLayout | None:
    """Return the published ensemble of `round_id`, else of the last round before it, else of the first after it."""
    config = hub.config
    inventory = hub.inventory.filter_entries(pl.col("model_id") == (config.published_model or ""))
    if not (config.round_column and (published_rounds := inventory.rounds.cast(pl.String).to_list())):
        return None
    rounds = hub.inventory.rounds.cast(pl.String).to_list()
    elapsed = set(rounds[: rounds.index(round_id) + 1])
    reference = next((name for name in reversed(published_rounds) if name in elapsed), published_rounds[0])
    inventory = inventory.filter_entries(pl.col(config.round_column).cast(pl.String) == reference)
    return PublishedLayout(hub, reference, format_tasks(unpack_forecasts(hub.read_forecasts(inventory, [])), config))
