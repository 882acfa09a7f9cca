"""Subset optimisation of a calibration whose draws are NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Unpack

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.jobs.result import Result
from hubscore.engine.jobs.subset.from_arrays import label_arrays
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.engine.library.jobs import run_job
from hubscore.engine.library.keywords import CalibrationKeywords
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import SubsetOptions


@dataclass(frozen=True)
class ChosenMembers(Result[SubsetSummary]):
    """The result of `optimize_arrays`: a subset job's summary and tables, and its members by descending likelihood."""

    optimal_indices: Ints  # (member,) indices into the member axis of the input arrays
    draws: dict[str, Floats]  # by channel, (location, time, member, draw)
    weights: Floats  # (member,), summing to 1
    seeds: list[int | None] | None  # None if no seeds were passed
    left_out: dict[int, str]  # exclusion reason by index into the member axis

    @property
    def optimal_n(self) -> int:
        return len(self.optimal_indices)


def optimize_arrays(
    draws: Mapping[str, ArrayLike],
    observed: Mapping[str, ArrayLike],
    likelihoods: ArrayLike,
    *,
    seeds: ArrayLike | None = None,
    base_weights: ArrayLike | None = None,
    members: Sequence[str] | None = None,
    locations: Sequence[str] | None = None,
    dates: Sequence[date | str] | None = None,
    **options: Unpack[CalibrationKeywords],
) -> ChosenMembers:
    """Select how many of a calibration's highest-likelihood members form its ensemble, and weight them.

    Args:
        draws: `(location, time, member, draw)` by channel, with NaN for absent values.
        observed: `(location, time)` by channel, with NaN for absent values. A channel may be omitted.
        likelihoods: Log-likelihoods `(member,)`. A member without draws or a finite likelihood is excluded.
        seeds: Simulation seeds `(member,)`, which are returned for the selected members.
        base_weights: Weights `(member,)` to use instead of the `weighting` option.
        members: Labels of the member axis in the tables.
        locations: Labels of the location axis.
        dates: Labels of the time axis.
        **options: The `SubsetOptions` fields in `CalibrationKeywords`; see docs/subset.md.

    Returns:
        The selected members' indices, draws and weights, with the job's summary and tables.

    Example:
        >>> cases = np.full((2, 5, 3, 4), [[10.0], [12.0], [50.0]])
        >>> result = optimize_arrays({"cases": cases}, {"cases": np.full((2, 5), 11.0)}, [-1, -1, -2], min_n=1)
        >>> result.optimal_indices.tolist()
        [0, 1]
    """
    labelled = label_arrays(draws, observed, locations, dates, members)
    names = labelled.members
    vectors = {"likelihoods": likelihoods, "seeds": seeds, "base_weights": base_weights}
    by_member = {key: _key_by_member(key, vector, names) for key, vector in vectors.items() if vector is not None}
    parsed = SubsetOptions.from_dict({**options, **by_member})
    # The draws of a failed simulation may contain arbitrary values.
    failed = [name for name, likelihood in (parsed.likelihoods or {}).items() if likelihood is None]
    rows = labelled.model_output.filter(~pl.col("model_id").is_in(failed)) if failed else labelled.model_output
    if rows.is_empty():
        raise InvalidInputError("nothing to score: no member has both draws and a finite likelihood")
    if len(infinite := rows.filter(pl.col("value").is_infinite())["model_id"]):
        advice = "set that draw or the likelihood to NaN to exclude it"
        raise InvalidInputError(f"{infinite[0]!r} has an infinite draw: {advice}")
    result: Result[SubsetSummary] = run_job(parsed, rows, labelled.oracle_output)

    summary, index_by_name = result.summary, {name: i for i, name in enumerate(names)}
    indices = np.array([index_by_name[name] for name in summary["optimal_model_ids"]])
    summary |= {"models": names, "optimal_indices": indices.tolist()}
    selected_draws = {channel: array[:, :, indices] for channel, array in labelled.draws.items()}
    weights, seed_list = np.array(summary["optimal_weights"]), summary["optimal_seeds"]
    excluded = dict(sorted((index_by_name[name], reason) for name, reason in summary["left_out"].items()))
    return ChosenMembers(summary, result.tables, indices, selected_draws, weights, seed_list, excluded)


def _key_by_member(option: str, values: ArrayLike, names: list[str]) -> dict[str, Any]:
    """Return `values` keyed by member name. Masked and NaN entries become None, and are omitted for `seeds`."""
    vector: np.ndarray[Any, Any] = np.ma.asarray(values, object)
    if vector.shape != (len(names),):
        expected = f"a vector of {len(names)}, one for each member"
        raise InvalidInputError(f"{option} must be {expected}, but has shape {vector.shape}")
    entries = [None if isinstance(entry, float) and np.isnan(entry) else entry for entry in vector.tolist()]
    return {name: entry for name, entry in zip(names, entries, strict=True) if entry is not None or option != "seeds"}
