"""The objective that scores candidate ensembles against the observations. Higher is better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.scoring.transforms import apply_transform
from hubscore.schemas.options import SubsetOptions, Transform

WIS_LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
BIAS_PENALTY = 10.0  # replaces |log bias| where bias is not positive
ROUNDING_TOLERANCE = 1e-13  # relative differences below this are treated as 0


@dataclass(frozen=True)
class EnsemblePredictions:
    """The predictions of several ensembles for some observed cells of one target."""

    target: str | None
    observed: Floats  # (cell,)
    centre: Floats  # (cell, ensemble), NaN where there is no prediction
    wis: Floats | None  # (cell, ensemble), if the objective needs it; on the transform's scale


@dataclass(frozen=True)
class SubsetObjective:
    """A target's term is `-mae / m`, `-wis / m` or `r2 - |log bias| / 2`, where m is the scale of its observations."""

    name: str
    transform: Transform | None = None
    weight_by_tasks: bool = False  # average the terms weighted by cell count, instead of summing them

    @classmethod
    def from_options(cls, options: SubsetOptions) -> SubsetObjective:
        return cls(str(options.objective), options.transform, options.output_type != "sample")

    def evaluate_sizes(
        self, sizes: Ints, ess: Floats, predictions: Sequence[EnsemblePredictions]
    ) -> tuple[pl.DataFrame, list[str]]:
        """Return the `evaluation` rows of `sizes`, and a warning for each undefined term that the score omits."""
        metrics = self.compute_metrics(predictions)
        table = pl.DataFrame({"n": sizes, "score": metrics["score"], "ess": ess} | metrics, nan_to_null=True)
        return table, list(self._describe_omissions(_group_observations(predictions), metrics))

    @np.errstate(all="ignore")
    def compute_metrics(self, predictions: Sequence[EnsemblePredictions]) -> dict[str, Floats]:
        """Return `score` and each target's `r2`, `bias` and `mae` as `(ensemble,)` arrays, NaN where undefined."""
        columns: dict[str, Floats] = {}
        observations, terms, counts = _group_observations(predictions), [], []
        scales = self._compute_scales(observations)
        for target, observed in observations.items():
            chunks = [chunk for chunk in predictions if chunk.target == target]
            centre = np.concatenate([chunk.centre for chunk in chunks])
            r2, bias, mae = self._compute_agreement(centre, observed[:, None])
            suffix = "" if target is None else f"_{target}"
            columns |= {f"r2{suffix}": r2, f"bias{suffix}": bias, f"mae{suffix}": mae}
            if self.name == "r2_bias" and observed.any():
                penalty = np.where(bias > 0, np.abs(np.log(bias)), BIAS_PENALTY) if observed.mean() else 0
                # An ensemble without predictions has a NaN mae, and its score must be NaN too.
                terms.append(np.where(np.isnan(mae), np.nan, np.nan_to_num(r2) - penalty / 2))
            elif self.name != "r2_bias" and target in scales:
                losses = np.concatenate([self._compute_losses(chunk) for chunk in chunks])
                terms.append(-_compute_masked_mean(losses, ~np.isnan(losses)) / scales[target])
            else:
                continue
            counts.append(len(observed))
        weights = np.array(counts) / sum(counts) if self.weight_by_tasks else np.ones(len(counts))
        score = (weights[:, None] * terms).sum(0) + 0.0 if terms else np.full(len(mae), np.nan)
        return {name: _mask_non_finite(column) for name, column in {"score": score, **columns}.items()}

    def compute_relative_losses(self, predictions: Sequence[EnsemblePredictions]) -> Floats:
        """Return each cell's `mae` or `wis` divided by its target's m, as `(cell, ensemble)`; 0 for omitted targets."""
        scales = self._compute_scales(_group_observations(predictions))
        return np.concatenate([self._compute_losses(chunk) / scales.get(chunk.target, np.inf) for chunk in predictions])

    def _describe_omissions(self, observations: dict[str | None, Floats], metrics: dict[str, Floats]) -> Iterator[str]:
        scales = self._compute_scales(observations)
        for target, observed in observations.items():
            subject = "" if target is None else f" of target {target!r}"
            cause = f"the observations{subject} {'average' if observed.any() else 'are all'} 0, so"
            if self.name == "r2_bias":
                if not observed.mean():
                    yield f"{cause} bias is undefined and is left out of the score"
                if np.isnan(metrics["r2" if target is None else f"r2_{target}"]).any():
                    cause = f"the observations or predictions{subject} do not vary, so"
                    yield f"{cause} r2 is left out of the score where it is null"
            elif target not in scales:
                yield f"{cause} its relative {self.name} is undefined and is left out of the score"
            elif not observed.mean():
                yield f"{cause} the score is the plain {self.name}, not a relative one"

    def _compute_scales(self, observations: dict[str | None, Floats]) -> dict[str | None, float]:
        """Return m by target: `f(2 |mean y|) - f(|mean y|)` for the transform f, or `|mean y|` without a transform.

        A target whose mean is 0 has no m. If no target has one, none can dominate another, and m is 1 for all.
        """
        scales = {}
        for target, observed in observations.items():
            at_mean, at_double = apply_transform(abs(observed.mean()) * np.array([1.0, 2.0]), self.transform).tolist()
            if observed.mean():
                scales[target] = at_double - at_mean if at_double > at_mean else 1.0
        return scales or dict.fromkeys(observations, 1.0)

    def _compute_losses(self, chunk: EnsemblePredictions) -> Floats:
        if chunk.wis is not None:
            return chunk.wis
        observed = apply_transform(chunk.observed[:, None], self.transform)
        return np.abs(apply_transform(chunk.centre, self.transform) - observed)

    def _compute_agreement(self, centre: Floats, observed: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the squared Pearson correlation, `mean c / mean y` and `mean |c - y|` over cells with a prediction."""
        average = partial(_compute_masked_mean, mask=~np.isnan(centre))
        observed = np.broadcast_to(observed, centre.shape)
        mean_c, mean_y = average(centre), average(observed)
        bias = mean_c / mean_y  # before any transform: a ratio of logarithms would depend on the units
        if self.transform:
            centre, observed = apply_transform(centre, self.transform), apply_transform(observed, self.transform)
            mean_c, mean_y = average(centre), average(observed)
        c, y = centre - mean_c, observed - mean_y
        sd_c, sd_y = np.sqrt(average(c * c)), np.sqrt(average(y * y))
        tolerance = ROUNDING_TOLERANCE * np.sqrt(len(centre))
        varies = (sd_c > tolerance * np.abs(mean_c)) & (sd_y > tolerance * np.abs(mean_y))
        r2 = np.where(varies, np.minimum((average(c * y) / sd_c / sd_y) ** 2, 1), np.nan)
        return r2, _mask_non_finite(bias), average(np.abs(centre - observed))


def compute_gain(selected: float | None, full: float | None, objective: str) -> float | None:
    """Return the gain of score `selected` over `full`: the relative loss reduction, or the `r2_bias` difference."""
    if selected is None or full is None or not np.isfinite([selected, full]).all():
        return None
    if np.isclose(selected, full, ROUNDING_TOLERANCE, 0):
        return 0.0
    return selected - full if objective == "r2_bias" else 1 - selected / full if full else None


def _group_observations(chunks: Sequence[EnsemblePredictions]) -> dict[str | None, Floats]:
    targets = sorted({c.target for c in chunks}, key=str)
    return {target: np.concatenate([c.observed for c in chunks if c.target == target]) for target in targets}


def _compute_masked_mean(values: Floats, mask: Bools) -> Floats:
    mean: Floats = values.mean(0) if mask.all() else np.where(mask, values, 0).sum(0) / mask.sum(0)
    return mean


def _mask_non_finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, np.nan)
