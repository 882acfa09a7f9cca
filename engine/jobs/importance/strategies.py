"""Selection of the game for a job's options, and of the strategy that computes a task of n models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from hubscore.engine.arrays import Floats
from hubscore.engine.combination import subset_ensembles
from hubscore.engine.combination.array_ops import BLOCK_SIZE
from hubscore.engine.combination.linear_pool import SMALL_POOL_SIZE
from hubscore.engine.combination.subset_ensembles import SubsetGeometricMean, SubsetMean, SubsetWeightedMedian
from hubscore.engine.jobs.importance import enumeration, linear_pool, mean_wis, median_ranks, quadratic
from hubscore.engine.jobs.importance.games import CombinerGame, LossGame, MeanPmfGame, MedianGame, TaskBatch
from hubscore.engine.jobs.importance.linear_pool import LinearPoolGame, PoolIntegralGame
from hubscore.engine.jobs.importance.sampling import SampledGameFactory
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import AggFun, ImportanceOptions, OutputType

POOL_AUTO_LIMITS = {"equal": 12, "perm_based": 10}  # above these model counts, sampling is faster
MAX_SUBTRACTABLE_RATIO = 1e5  # above this weight ratio, subtracting a weight from a sum loses precision
FAST_ENSEMBLES: dict[AggFun, type[subset_ensembles.SubsetEnsemble]] = {
    "mean": SubsetMean,
    "median": SubsetWeightedMedian,
    "geometric_mean": SubsetGeometricMean,
}


@dataclass(frozen=True)
class ImportanceStrategy:
    """A kernel and the model counts to which it applies. The job summary reports strategies as `routes`."""

    name: str
    kernel: Callable[[LossGame], Floats] | None  # None selects sampling
    get_chunk_size: Callable[[int, int], int]  # tasks per chunk, from the model count and the id count
    auto_limit: float = inf  # maximum model count for `method: auto`
    exact_limit: float = inf


def _fit_tasks(n: int, id_count: int) -> int:
    """Return the number of tasks that fit in one block."""
    return BLOCK_SIZE // (n * id_count)


def _fit_pool_tasks(n: int, id_count: int) -> int:
    return (_fit_tasks(n, id_count) if n <= SMALL_POOL_SIZE else 8 * BLOCK_SIZE // id_count) >> n


SAMPLED = ImportanceStrategy("sampled", None, lambda n, ids: min(4 * _fit_tasks(n, ids), 256))
LOMO = ImportanceStrategy("leave_one_out", enumeration.compute_lomo, lambda n, ids: 2 * _fit_tasks(n, ids))
ENUMERATION = ImportanceStrategy(
    "enumeration", enumeration.compute_lasomo_by_enumeration, lambda n, ids: (BLOCK_SIZE // ids) >> n, 14, 24
)
CLOSED_FORM = ImportanceStrategy("closed_form", quadratic.compute_closed_form, _fit_tasks)
RANKS = ImportanceStrategy("ranks", median_ranks.compute_lasomo_by_ranks, _fit_tasks)
POOL_ENUMERATION = ImportanceStrategy("enumeration", linear_pool.compute_lasomo_by_table, _fit_pool_tasks, 14, 20)
TOTALS = ImportanceStrategy("enumeration", mean_wis.compute_lasomo_by_totals, LOMO.get_chunk_size, 13, 13)
HALVES = ImportanceStrategy(
    "meet_in_the_middle", mean_wis.compute_lasomo_by_halves, lambda n, ids: _fit_tasks(n, ids) >> (n // 2 - 3), 20, 32
)


@dataclass(frozen=True)
class ImportancePlan:
    """The game and the exact strategies of one job."""

    create_game: Callable[[TaskBatch], LossGame]
    strategies: tuple[ImportanceStrategy, ...]  # in order of preference
    method: str

    def get_sampled_factory(self) -> SampledGameFactory:
        if self.create_game is LinearPoolGame:
            return SampledGameFactory(PoolIntegralGame, PoolIntegralGame.get_point_count)
        return SampledGameFactory(lambda batch, _generators, _count: self.create_game(batch))

    def get_pair_chunk_size(self, n: int, id_count: int) -> int:
        """Return the number of tasks whose interactions are computed together."""
        has_shortcut = self.create_game in (mean_wis.MeanWisGame, MedianGame, LinearPoolGame)
        return max(1, _fit_tasks(n, id_count) if has_shortcut else 4 * _fit_tasks(n * n, id_count))

    def select_strategy(self, n: int) -> ImportanceStrategy:
        """Return the preferred strategy for `n` models. Raise if `n` exceeds the limit of `method: exact`."""
        for strategy in self.strategies:
            if n <= (strategy.exact_limit if self.method == "exact" else strategy.auto_limit):
                return strategy
        if self.method == "exact":
            raise InvalidInputError(
                f"method: exact reaches {self.strategies[-1].exact_limit:g} models for this output type and ensemble, "
                f"but a task has up to {n}. Use method auto or sampled, or select fewer models"
            )
        return SAMPLED


def build_plan(options: ImportanceOptions, output_type: OutputType) -> ImportancePlan:
    game, lomo, lasomo = _select_game_and_strategies(options, output_type)
    lasomo = () if options.method == "sampled" else lasomo
    return ImportancePlan(game, (lomo,) if options.importance_algorithm == "lomo" else lasomo, options.method)


def _select_game_and_strategies(
    options: ImportanceOptions, output_type: OutputType
) -> tuple[Callable[[TaskBatch], LossGame], ImportanceStrategy, tuple[ImportanceStrategy, ...]]:
    """Return the game, its LOMO strategy and its exact LASOMO strategies."""
    is_unweighted = not is_weighted(options)
    subset_lomo = replace(LOMO, get_chunk_size=lambda n, ids: 4 * BLOCK_SIZE // (n * (n + ids)))
    if output_type == "sample":
        game = quadratic.PrecomputedGramGame if options.compound_taskid_set else quadratic.PooledDrawsGame
        return (game, CLOSED_FORM, (CLOSED_FORM,)) if is_unweighted else (game, subset_lomo, (ENUMERATION,))
    # The linear pool of means, pmfs or cdfs is their mean.
    if options.ensemble_fun == "linear_pool" and output_type == "quantile":
        lasomo = replace(POOL_ENUMERATION, auto_limit=POOL_AUTO_LIMITS[options.subset_wt])
        return LinearPoolGame, replace(LOMO, get_chunk_size=_fit_tasks), (lasomo,)

    agg_fun = options.agg_fun or "mean"
    ensemble = FAST_ENSEMBLES.get(agg_fun) or subset_ensembles.create_generic_ensemble(agg_fun)
    if ensemble is SubsetMean and output_type == "pmf":
        return MeanPmfGame, subset_lomo, (ENUMERATION,)
    if ensemble is SubsetMean and is_unweighted and not options.transform:
        if output_type in ("quantile", "median"):
            return mean_wis.MeanWisGame, LOMO, (TOTALS, HALVES)
        return quadratic.MeanSquareGame, subset_lomo, (CLOSED_FORM,)
    if ensemble is SubsetWeightedMedian and is_unweighted:
        return MedianGame, LOMO, (ENUMERATION if output_type == "pmf" else RANKS,)
    if ensemble is SubsetWeightedMedian and get_weight_ratio(options) <= MAX_SUBTRACTABLE_RATIO:
        return MedianGame, replace(LOMO, get_chunk_size=lambda n, ids: _fit_tasks(n, ids) // 2), (ENUMERATION,)
    if not issubclass(ensemble, SubsetMean):
        subset_lomo = replace(LOMO, get_chunk_size=lambda n, ids: _fit_tasks(n, ids) // n)
    return partial(CombinerGame, ensemble=ensemble), subset_lomo, (ENUMERATION,)


def get_weight_ratio(options: ImportanceOptions) -> float:
    """Return the maximum weight divided by the minimum positive weight; 1 if the weights are equal."""
    weights = [weight for weight in (options.weights or {}).values() if weight] or [1.0]
    return max(weights) / min(weights)


def is_weighted(options: ImportanceOptions) -> bool:
    return get_weight_ratio(options) > 1
