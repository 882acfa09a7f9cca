"""Search over the ensemble size N: which sizes to evaluate, and which one is optimal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
import polars as pl

from hubscore.engine.arrays import Floats, Ints
from hubscore.engine.selection.selection import NothingToScoreError
from hubscore.schemas.options import SubsetOptions

FLATNESS_THRESHOLD = 0.02

# Maps ascending sizes and the final progress to rows of `n`, `score` and other metrics, and omission warnings.
type SizeEvaluator = Callable[[Ints, float], tuple[pl.DataFrame, list[str]]]


@dataclass(frozen=True)
class SizeSearchResult:
    """The score of each evaluated size, and the optimum."""

    evaluation: pl.DataFrame  # by ascending size, so the last row is the full ensemble
    optimal_n: int
    optimal_score: float
    is_flat: bool
    warnings: list[str]
    omissions: list[str]  # warnings about terms omitted from the score


def search_sizes(evaluate: SizeEvaluator, n_members: int, options: SubsetOptions, batch_size: int) -> SizeSearchResult:
    """Evaluate every `stride`-th size and the full size, then all sizes within `stride` of the best."""
    omissions: dict[str, None] = {}

    def evaluate_batches(sizes: Ints, start: float, end: float) -> Iterator[pl.DataFrame]:
        for batch in np.array_split(sizes, ceil(len(sizes) / batch_size)):
            # The cost of evaluating a size is proportional to the size.
            progress = start + (end - start) * float(sizes[sizes <= batch[-1]].sum() / sizes.sum())
            table, batch_omissions = evaluate(batch, progress)
            omissions.update(dict.fromkeys(batch_omissions))
            yield table

    min_n, stride, warnings = options.min_n or 1, options.stride, []
    if min_n > n_members:
        warnings.append(f"min_n was lowered from {min_n} to the number of members, {n_members}")
        min_n = n_members
    sizes = np.arange(min_n, n_members + 1)
    coarse = ((sizes - min_n) % stride == 0) | (sizes == n_members)
    evaluation = pl.concat(evaluate_batches(sizes[coarse], 0.0, 0.9 if coarse.all() else 0.6))
    best = evaluation["score"].arg_max()
    # If no coarse size has a defined score, evaluate all the others.
    near_best = True if best is None else np.abs(sizes - evaluation["n"][best]) <= stride
    if len(finer := sizes[near_best & ~coarse]):
        evaluation = pl.concat([evaluation, *evaluate_batches(finer, 0.6, 0.9)]).sort("n")

    scored = evaluation.drop_nulls("score")
    if scored.is_empty():
        raise NothingToScoreError(
            f"nothing to score: objective {options.objective} is undefined at every size. Every objective "
            "needs finite numbers, and r2_bias some observation that is not 0"
        )
    if undefined := len(evaluation) - len(scored):
        warnings.append(f"the score is undefined at {undefined} of {len(evaluation)} sizes")
    best_index, is_flat = select_optimal_size(scored["score"].to_numpy(), relative=options.output_type != "sample")
    optimal_n, optimal_score = scored["n", "score"].row(best_index)
    return SizeSearchResult(evaluation, optimal_n, optimal_score, is_flat, warnings, list(omissions))


def select_optimal_size(scores: Floats, *, relative: bool) -> tuple[int, bool]:
    """Return the index of the optimal size in `scores`, which is by ascending size, and whether the scores are flat.

    Scores are flat if their range is at most `FLATNESS_THRESHOLD`, times the best score's magnitude if `relative`.
    The optimum is then the largest size, and otherwise the first maximum.
    """
    is_flat = bool(np.ptp(scores) <= FLATNESS_THRESHOLD * (abs(scores.max()) if relative else 1))
    return len(scores) - 1 if is_flat else int(scores.argmax()), is_flat
