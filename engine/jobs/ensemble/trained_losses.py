"""Detection of the targets in which a hub's own backtest shows that `trained` has clearly lost to `equal`."""

import polars as pl

from hubscore.engine.jobs.ensemble.options import EQUAL_RECIPE, TRAINED_RECIPE
from hubscore.engine.scoring.intervals import compute_ratio_interval

_MIN_RATIO = 1.02  # a smaller loss is immaterial, however consistent
_SCALE_LABELS = {"score": "", "log_scale_score": " on the log scale"}


def describe_trained_losses(sums: pl.DataFrame, target_column: str | None, metric: str | None) -> dict[str, str]:
    """Return a sentence for each target whose 95% interval of `trained` over `equal` is above 1 on either scale.

    `sums` has each recipe's summed scores by round and target, sorted by round.
    """
    sentences = {}
    for rows in sums.partition_by(target_column) if target_column else [sums]:
        target = (rows[target_column].cast(pl.String)[0] if target_column else None) or ""
        trained, equal = (rows.filter(recipe=name) for name in (TRAINED_RECIPE, EQUAL_RECIPE))
        if trained.is_empty():
            continue
        is_comparable = (trained["n_tasks"] > 0) & (trained["n_tasks"] == equal["n_tasks"])
        for column, scale in _SCALE_LABELS.items():
            scores = (recipe[column].filter(is_comparable).to_numpy() for recipe in (trained, equal))
            ratio, lower, upper = compute_ratio_interval(next(scores), next(scores), losses=True)
            if lower > 1 and ratio >= _MIN_RATIO:
                sentences[target] = (
                    f"recipe {TRAINED_RECIPE} has clearly lost to {EQUAL_RECIPE}{target and f' for {target}'}: its "
                    f"{metric}{scale} is {ratio:.2f} times {EQUAL_RECIPE}'s over {is_comparable.sum()} rounds (95% "
                    f"interval {lower:.2f} to {upper:.2f}). Consider publishing {EQUAL_RECIPE}"
                )
                break
    return dict(sorted(sentences.items()))
