"""Member weights of a recipe for one round and target, and the resulting ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.combination.averages import require_non_negative, scale_weights
from hubscore.engine.combination.combine import combine_forecasts, normalize_pmfs, parse_method
from hubscore.engine.jobs.ensemble.history import TargetRound
from hubscore.engine.jobs.ensemble.options import is_calibrated
from hubscore.engine.jobs.ensemble.outliers import MAX_MAGNITUDE, compute_magnitude
from hubscore.engine.jobs.ensemble.quantile_shape import compute_signed_sqrt, compute_signed_square
from hubscore.engine.jobs.ensemble.round_forecasts import RoundForecasts
from hubscore.engine.jobs.ensemble.training_data import TrainingData
from hubscore.engine.jobs.subset.search import select_top_members
from hubscore.engine.scoring.relative_skill import compute_relative_skill
from hubscore.schemas.options import AggFun, EnsembleMethod, Recipe

_SKILL_POWER, _MIN_COVERAGE = 8, 0.5
_SKILL_LIMIT = 1e3  # a zero loss must not give an infinite weight
_MAX_DISTORTION = 1.5
# For the weights of `trained`. A typical member's loss is 1.25 times that of the members' median.
_TRAINED_POWER, _TRAINED_SKILL_BOUNDS = 5, (0.3, 10)
_PRIOR_SKILL, _PRIOR_ROUNDS = 1.25, 0.5


@dataclass(frozen=True)
class WeightedEnsemble:
    weights: Floats  # (member,); sums to 1 unless all are 0
    method: EnsembleMethod
    n_training_tasks: int
    values: Floats  # (task, id); NaN in tasks without an ensemble
    shares: Floats  # (task, member): the effective weights in each task
    # The factors by which calibration changed the sum of the medians, and of the widths on the square-root scale.
    scale: float = 1.0
    spread: float = 1.0


def apply_recipe(
    current: TargetRound, recipe: Recipe, get_training_data: Callable[[int], TrainingData | None]
) -> WeightedEnsemble:
    """Weight and combine the members. `recipe` must be resolved, and `get_training_data` takes a window length."""
    forecasts = current.forecasts
    # Samples are pooled later according to `shares`; here their quantiles represent them.
    method = "mean" if forecasts.draws else parse_method(recipe.ensemble_fun, recipe.agg_fun)
    if follows_hub := recipe.ensemble_fun is None:
        method = forecasts.published_method
    if method == "geometric_mean":
        require_non_negative(forecasts.values)
    training = get_training_data(recipe.window) if recipe.window else None
    weights = np.ones(len(forecasts.members))
    if isinstance(recipe.weights, dict):
        weights = np.array([recipe.weights.get(name, 0.0) for name in forecasts.members])
    elif training and (learned := _learn_weights(training, recipe, method)) is not None:
        weights = learned
    elif recipe.needs_training:
        method, training = "median", None
    weights = normalize_pmfs(scale_weights(weights[:, None], weights)[:, 0])  # scaled so that the sum cannot overflow

    requested = weights * forecasts.present
    is_excluded = current.outliers.is_outlier & (requested > 0)
    if follows_hub and recipe.weights == "equal":
        # This is the published ensemble, value for value, and the hub's script screens no outliers.
        is_excluded &= compute_magnitude(forecasts.values) > MAX_MAGNITUDE
    if not recipe.needs_training:
        is_excluded &= _find_distorted_tasks(forecasts, method, requested, is_excluded)[:, None]
    shares = np.where(is_excluded, 0.0, requested)
    # Explicit weights define the eligible models, so a task that none of them forecast gets no fallback.
    needs_fallback = np.asarray(~shares.any(1) & (recipe.needs_training | is_excluded.any(1)))
    shares[needs_fallback] = (forecasts.present & ~current.outliers.is_outlier)[needs_fallback]
    if current.compositions:
        shares = current.compositions.keep_complete_members(shares)
    if is_calibrated(recipe, forecasts.output_type) and method == "mean" and not current.is_signed:
        roots = replace(forecasts, values=compute_signed_sqrt(forecasts.values))
        values = compute_signed_square(_combine_members(roots, method, shares))
    else:
        values = _combine_members(forecasts, method, shares)
    if needs_fallback.any():
        values[needs_fallback] = _combine_members(forecasts, "median", shares, needs_fallback)
    if current.compositions and forecasts.output_type in ("mean", "median"):
        values = current.compositions.rescale_points(values, forecasts.values, shares)
    return WeightedEnsemble(weights, method, len(training.age) if training else 0, values, shares)


def _compute_trained_weights(training: TrainingData, window: int) -> Floats:
    """Return positive weights `(member,)`, from each member's loss over that of the median in the same tasks."""
    training = training.reduced
    median_losses = training.compute_loss(training.median)
    # Dividing by its round's mean loss keeps a peak, or one wrong observation, from outweighing the other rounds.
    totals, counts = np.bincount(training.age, median_losses)[training.age], np.bincount(training.age)[training.age]
    recency = 0.5 ** (2 * training.age / window) / training.tasks_per_round
    losses = training.compute_member_losses()
    # Where the median was exact, the members' mean loss sets the scale.
    totals = np.where(totals > 0, totals, np.bincount(training.age, np.nanmean(losses, 1))[training.age])
    task_weights = np.divide(recency * counts, totals, out=np.zeros(len(totals)), where=totals > 0)
    member_loss = task_weights @ np.nan_to_num(losses) + _PRIOR_ROUNDS * _PRIOR_SKILL
    median_loss = (task_weights * median_losses) @ training.present + _PRIOR_ROUNDS
    weights: Floats = np.clip(member_loss / median_loss, *_TRAINED_SKILL_BOUNDS) ** -_TRAINED_POWER
    return weights


def _learn_weights(training: TrainingData, recipe: Recipe, method: EnsembleMethod) -> Floats | None:
    """Return weights `(member,)`, or None if no member has enough training coverage."""
    if recipe.weights == "trained":
        assert recipe.window
        return _compute_trained_weights(training, recipe.window)
    candidates = np.flatnonzero(training.present.mean(0) >= _MIN_COVERAGE)
    if not len(candidates):
        return None
    weights = np.zeros(training.values.shape[1])
    if recipe.weights == "skill":
        losses = training.to_sqrt_scale().compute_member_losses()[:, candidates]
        skill = np.nan_to_num(compute_relative_skill(losses), nan=1)
        weights[candidates] = np.clip(skill, 1 / _SKILL_LIMIT, _SKILL_LIMIT) ** -_SKILL_POWER
        return weights

    def compute_loss(forecasts: Floats) -> Floats:
        return training.compute_loss(normalize_pmfs(forecasts) if training.output_type == "pmf" else forecasts)

    values = training.values.swapaxes(0, 1)[candidates]
    # Pooling quantiles for every subset size would be about 100 times slower, so the mean approximates the pool.
    agg_fun: AggFun = "mean" if method == "linear_pool" else method
    selected = select_top_members(values, training.levels, compute_loss, agg_fun, recipe.n)
    weights[candidates[selected]] = 1
    return weights


def _find_distorted_tasks(
    forecasts: RoundForecasts, method: EnsembleMethod, shares: Floats, is_outlier: Bools
) -> Bools:
    """Return a mask `(task,)` of where outliers would distort the ensemble. Elsewhere a fixed recipe retains them."""
    at_risk = np.asarray(is_outlier.any(1))
    if method == "median" and _has_equal_shares(shares):
        at_risk &= (shares > 0).sum(1) < 3  # the median of 3 or more is never an outlier's value
    is_distorted = at_risk.copy()
    if at_risk.any():
        included = np.abs(_combine_members(forecasts, method, shares, at_risk))
        excluded = np.abs(_combine_members(forecasts, method, shares * ~is_outlier, at_risk))
        is_similar = (included <= _MAX_DISTORTION * excluded) & (excluded <= _MAX_DISTORTION * included)
        is_distorted[at_risk] = ~is_similar.all(1)
    return is_distorted


def _combine_members(
    forecasts: RoundForecasts, method: EnsembleMethod, shares: Floats, tasks: Bools | slice = slice(None)
) -> Floats:
    shares, is_used = shares[tasks], shares[tasks].any(0)
    if not is_used.any():
        return np.full((len(shares), forecasts.values.shape[2]), np.nan)
    shares = shares[:, is_used]
    values = np.where(shares[:, :, None] > 0, forecasts.values[tasks][:, is_used], np.nan)
    weights = None if _has_equal_shares(shares) else shares
    combined = combine_forecasts(values, method, forecasts.values_type, weights=weights, levels=forecasts.levels)
    if forecasts.output_type == "pmf" and (is_all_zero := combined.sum(1) == 0).any():
        # The median of pmfs with disjoint supports is 0 in every category, which is not a valid pmf.
        combined[is_all_zero] = combine_forecasts(values[is_all_zero], "mean", "pmf", weights=shares[is_all_zero])
    return combined


def _has_equal_shares(shares: Floats) -> bool:
    return bool(((shares == 0) | (shares == shares.max(1, keepdims=True))).all())
