"""Pairwise relative skill (Cramer et al. 2022).

For each pair of models, take the ratio of their summed scores over the tasks that both forecast. A model's skill is
the geometric mean of its ratios, including the 1 against itself. Scores are `(..., task, model)`, non-negative, and
NaN where missing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.combination.array_ops import iter_blocks

LOG_SCORE_CAP = 10.0
_PAIRS_PER_BLOCK = 2**18


def cap_scores(metric: str, scores: Floats) -> Floats:
    """Return the scores to use in ratios: log scores are capped, since a probability of 0 makes a sum infinite."""
    return np.clip(scores, 0, LOG_SCORE_CAP) if metric == "log_score" else scores


def compute_relative_skill(scores: Floats) -> Floats:
    """Return each model's skill `(..., model)`; lower is better.

    A pair is skipped if it shares no task or either sum is 0 or infinite, so that one such score cannot dominate. A
    model with no remaining pair has skill 0 if it was perfect in every comparison, and otherwise NaN. The only scored
    model has skill 1. A model with an infinite sum against another's finite sum has infinite skill.
    """
    skill = np.empty(scores.shape[:-2] + scores.shape[-1:])
    scored = ~np.isnan(scores).all(-2)
    for pairs in _iter_pairwise_sums(scores):
        count = pairs.usable.sum(-1)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratios = pairs.model_sums / pairs.other_sums
            block_skill = np.exp(np.log(np.where(pairs.usable, ratios, 1)).sum(-1) / (count + 1))
        if not count.all():
            is_perfect = (ratios == 0).any(-1) & ~(ratios > 0).any(-1)
            block_skill = np.where(count > 0, block_skill, np.where(is_perfect, 0, np.nan))
        skill[..., pairs.models] = np.where((np.isinf(pairs.model_sums) & (ratios > 0)).any(-1), np.inf, block_skill)
    return np.where(scored & (scored.sum(-1, keepdims=True) == 1), 1, skill)


def compute_skill_residuals(scores: Floats) -> Floats:
    """Return `(..., task, model)`: each task's first-order contribution to the error of each model's log skill.

    It is the derivative of the log skill with respect to the task's weight, so a model's residuals sum to 0.
    """
    present, finite = (~np.isnan(scores)).astype(np.float64), np.where(np.isfinite(scores), scores, 0)
    residuals = np.empty(scores.shape)
    for pairs in _iter_pairwise_sums(scores):
        inverse, other = (np.where(pairs.usable, s, np.inf).mT ** -1 for s in (pairs.model_sums, pairs.other_sums))
        gradient = finite[..., pairs.models] * (present @ inverse) - present[..., pairs.models] * (finite @ other)
        residuals[..., pairs.models] = gradient / (pairs.usable.sum(-1)[..., None, :] + 1)
    return residuals


@dataclass(frozen=True)
class _PairwiseSums:
    """Score sums of a slice of models against all models, as `(..., model, other)`, with 0 on the diagonal."""

    models: slice
    model_sums: Floats  # over the tasks that both models forecast
    other_sums: Floats
    usable: Bools


def _iter_pairwise_sums(scores: Floats) -> Iterator[_PairwiseSums]:
    """Yield the sums in blocks of models, so that memory use is not quadratic in the model count."""
    present, infinite = (~np.isnan(scores)).astype(np.float64), np.isinf(scores)
    finite, any_infinite = np.where(np.isfinite(scores), scores, 0), infinite.any()
    pairs_per_model = max(1, scores.shape[-1] * math.prod(scores.shape[:-2]))
    for models in iter_blocks(scores.shape[-1], pairs_per_model, block_size=_PAIRS_PER_BLOCK):
        with np.errstate(over="ignore"):
            sums, others = finite[..., models].mT @ present, present[..., models].mT @ finite
        if any_infinite:
            sums[infinite[..., models].mT @ present > 0] = np.inf
            others[present[..., models].mT @ infinite > 0] = np.inf
        diagonal = ..., np.arange(models.stop - models.start), np.arange(models.start, models.stop)
        sums[diagonal] = others[diagonal] = 0
        yield _PairwiseSums(models, sums, others, (sums > 0) & (others > 0) & (sums < np.inf) & (others < np.inf))
