"""Ranking of a calibration's members by likelihood, their weights, and the effective ensemble size."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.jobs.subset.headline import format_excluded_models
from hubscore.engine.selection.selection import NothingToScoreError
from hubscore.schemas.options import SubsetOptions

SATURATION = 4.0
MIN_TEMPERED_WEIGHT = 1e-15
MIN_LIKELIHOOD_SPREAD = 1e-6
MIN_BASE_WEIGHT = 1e-280  # relative to the maximum; smaller weights would underflow in sums over draws


def compute_member_weights(likelihoods: Floats, sizes: Ints, weighting: str) -> Floats:
    """Return `(size, member)` weights: 1 for the best member and 0 past the top N. `likelihoods` is in rank order.

    With `d = -2 (l - max l)`, saturated is `exp(-min(d, 4) / 2)` and tempered is `1e-15 ** (d / max d)`, where
    `max d` is over the top N. `sizes` is ascending.
    """
    # d / 4, which is finite for any finite likelihoods.
    gap = likelihoods[0] / 2 - likelihoods[: sizes[-1]] / 2
    weights: Floats = np.ones(len(gap))
    if weighting == "saturated":
        weights = np.exp(-2 * np.minimum(gap, SATURATION / 4))
    elif weighting == "tempered":
        max_gap = gap[sizes - 1, None]
        fraction = np.minimum(gap, max_gap) / np.where(max_gap < MIN_LIKELIHOOD_SPREAD / 4, np.inf, max_gap)
        weights = np.exp(np.log(MIN_TEMPERED_WEIGHT) * fraction)
    return _mask_past_top_n(weights, sizes)


def _mask_past_top_n(weights: Floats, sizes: Ints) -> Floats:
    return np.where(np.arange(sizes[-1]) < sizes[:, None], weights, 0.0)


def compute_effective_size(weights: Floats, method: str) -> Floats:
    """Return Kish's `1 / sum w^2` or the perplexity `exp(-sum w log w)` of normalised `(size, member)` weights."""
    w = weights / weights.sum(-1, keepdims=True)
    if method == "kish":
        kish: Floats = 1 / (w * w).sum(-1)
        return kish
    perplexity: Floats = np.exp(-(w * np.log(np.where(w > 0, w, 1.0))).sum(-1))
    return perplexity


@dataclass(frozen=True)
class RankedMembers:
    """A calibration's usable members in rank order, and the excluded ones."""

    ranked: list[str]  # highest likelihood first, ties by name
    excluded: dict[str, str]  # the reason, by model
    options: SubsetOptions

    def compute_weights(self, sizes: Ints) -> Floats:
        """Return the `(size, member)` weights of the top N for each of the ascending `sizes`, and 0 for the rest."""
        by_model = self.options.base_weights or self.options.likelihoods or {}
        values = np.array([by_model[model] for model in self.ranked], np.float64)
        if not self.options.base_weights:
            return compute_member_weights(values, sizes, str(self.options.weighting))
        return _mask_past_top_n(np.maximum(values / values.max(), MIN_BASE_WEIGHT)[: sizes[-1]], sizes)


def rank_members(options: SubsetOptions, inventory: Inventory) -> RankedMembers:
    """Rank the selected models, plus any in `likelihoods` that the hub lacks, and exclude failed runs."""
    likelihoods, channels = options.likelihoods or {}, inventory
    if targets := list(options.observation_targets.values()):
        is_observation_level = pl.col(str(inventory.config.target_column)).is_in(targets).fill_null(False)
        channels = inventory.filter_entries(~is_observation_level)
    with_draws, usable, excluded = set(channels.models), {}, {}
    for model in sorted({*inventory.models, *(likelihoods.keys() - inventory.hub_models)}):
        if (likelihood := likelihoods[model]) is None:
            excluded[model] = "no_likelihood"
        elif model not in with_draws:
            excluded[model] = "no_draws"
        elif options.base_weights is not None and not options.base_weights[model]:
            excluded[model] = "no_weight"
        else:
            usable[model] = likelihood
    if not usable:
        raise NothingToScoreError(f"nothing to score: every member is left out: {format_excluded_models(excluded)}")
    return RankedMembers(sorted(usable, key=lambda model: -usable[model]), excluded, options)
