"""Search for the members and method whose combination gives one round's published values.

The search is local. It adds or drops one model at a time while the loss on a sample of values falls, and then tries
pairs of such steps. With `excess` the error beyond the tolerance of a published value y, the loss is
`mean(sqrt(min(1, excess / (|y| + tolerance)))) + 0.1 mean(excess > 0)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints
from hubscore.engine.combination.combine import combine_forecasts
from hubscore.engine.combination.distributions import fit_distributions
from hubscore.schemas.options import PROBABILITY_TYPES, EnsembleMethod, OutputType

MIN_AGREEMENT = 0.5  # a fit explains a round if it reproduces this fraction of the values
_SAMPLE_VALUES, _SAMPLE_TASKS = 200, 12
_PAIR_FIRST_STEPS = 4  # the number of best single steps that are extended to pairs
_REMOVAL_PENALTY, _ADDITION_PENALTY = 1e-9, 1.5e-9  # tie-breaks: a late file is likelier than an undesignated member
_MAX_POOL_LOSS = 0.25  # point masses keep the loss of a true pool above 0
_POOL_LEVEL_TOLERANCE, _POOL_RANGE_TOLERANCE = 0.004, 0.01  # R samples the linear pool


@dataclass(frozen=True)
class PublishedRound:
    """A published ensemble and its candidate members, for one round, target and output type."""

    output_type: OutputType
    models: list[str]
    values: Floats  # (task, model, id), NaN where absent
    published: Floats  # (task, id), NaN where absent
    levels: Floats | None

    @cached_property
    def value_count(self) -> int:
        return int((~np.isnan(self.published)).sum())

    @cached_property
    @np.errstate(over="ignore")
    def tolerance(self) -> Floats:
        """Just under one unit of the published rounding, since hubs round down, up or to the nearest."""
        finite = self.published[~np.isnan(self.published)]
        least = 2 if self.output_type in PROBABILITY_TYPES else 0  # probabilities of 0 and 1 are not rounded
        decimals = next((n for n in range(least, 7) if np.abs(finite - finite.round(n)).max() <= 1e-12), 12)
        return np.maximum(0.999 * 10.0**-decimals, 1e-6 * np.abs(self.published))

    @np.errstate(all="ignore")
    def find_matches(self, members: Bools, method: EnsembleMethod, tasks: slice = slice(None)) -> Bools:
        """Return whether combining `members` reproduces each published value, `(task, id)`."""
        published, tolerance = self.published[tasks], self.tolerance[tasks]
        if not members.any():
            return np.zeros(published.shape, bool)
        values = self.values[tasks].compress(members, 1)
        if method == "linear_pool":
            values = np.where(np.isnan(values).any(2, keepdims=True), np.nan, values)
            tolerance = np.fmax(tolerance, _POOL_RANGE_TOLERANCE * np.ptp(published, axis=1, keepdims=True))
        rebuilt = combine_forecasts(values, method, self.output_type, levels=self.levels)
        return np.abs(rebuilt - published) <= tolerance

    @property
    def sample_tasks(self) -> slice:
        return slice(None, None, len(self.published) // _SAMPLE_TASKS + 1)

    def count_sample_matches(self, members: Bools, method: EnsembleMethod) -> int:
        return int(self.find_matches(members, method, self.sample_tasks).sum())


@dataclass(frozen=True)
class MemberFit:
    members: Bools  # (model,)
    methods: list[EnsembleMethod]  # those that fit equally well, as the mean and median of two members do
    match_count: int


@dataclass(frozen=True)
class _SearchProblem:
    """A sample of values, from which the members' mean or median should give `published`."""

    values: Floats  # (model, value), NaN where absent
    published: Floats  # (value,)
    tolerance: Floats  # (value,)
    designated: Bools  # (model,)
    method: EnsembleMethod
    _losses: dict[bytes, Floats] = field(default_factory=dict)  # searches from different starts often meet

    @cached_property
    def _padded_values(self) -> Floats:
        """Toggling the last row, which is an absent model, changes nothing."""
        return np.vstack([self.values, np.full(len(self.published), np.nan)])

    def get_step_losses(self, members: Bools) -> Floats:
        """Return `(model + 1,)`: the loss after adding or dropping each model, and then that of `members` itself."""
        if (key := members.tobytes()) not in self._losses:
            self._losses[key] = self._compute_step_losses(members)
        return self._losses[key]

    @np.errstate(all="ignore")
    def _compute_step_losses(self, members: Bools) -> Floats:
        values, is_member = self._padded_values, np.append(members, False)
        if self.method == "median":
            rebuilt = compute_toggled_medians(values, is_member)
        elif self.method == "geometric_mean":
            rebuilt = np.exp(compute_toggled_means(np.log(np.maximum(values, 1e-300)), is_member))
        else:
            rebuilt = compute_toggled_means(values, is_member)
        excess = np.abs(rebuilt - self.published) - self.tolerance
        relative = (excess / (np.abs(self.published) + self.tolerance)).astype(np.float32)
        relative = np.fmin(relative.clip(0), 1)  # NaN becomes 1
        losses: Floats = np.sqrt(relative).mean(1, np.float64) + 0.1 * (relative > 0).mean(1)
        penalties = np.where(self.designated, _REMOVAL_PENALTY, _ADDITION_PENALTY)
        differs = members != self.designated
        losses += penalties[differs].sum() + np.append(np.where(differs, -penalties, penalties), 0)
        losses[members.sum() + np.append(np.where(members, -1, 1), 0) < 2] = np.inf  # one member is no evidence
        return losses

    def descend(self, start: Bools) -> tuple[float, Bools]:
        """Return the local minimum that is reached from `start`, and its loss."""
        members, losses = start, self.get_step_losses(start)
        visited = set()  # rounding errors could otherwise make two sets each seem better than the other
        while members.tobytes() not in visited:
            visited.add(members.tobytes())
            if losses[step := losses[:-1].argmin()] < losses[-1] - _REMOVAL_PENALTY / 4:
                best = _toggle_model(members, int(step))
            elif _is_exact(losses[-1]):
                break
            else:
                firsts = [_toggle_model(members, int(i)) for i in losses[:-1].argsort()[:_PAIR_FIRST_STEPS]]
                pair_losses = np.array([self.get_step_losses(first)[:-1] for first in firsts])
                if not pair_losses.min() < losses[-1] - _REMOVAL_PENALTY / 4:
                    break
                first, second = divmod(int(pair_losses.argmin()), len(members))
                best = _toggle_model(firsts[first], second)
            members, losses = best, self.get_step_losses(best)
        return losses[-1], members

    def search(self, starts: Sequence[Bools]) -> Bools:
        """Return the best of the local minima from `starts`, stopping at one that reproduces the sample."""
        results = []
        for start in {start.tobytes(): start for start in starts}.values():
            results.append(self.descend(start))
            if _is_exact(results[-1][0]):
                break
        return min(results, key=lambda result: result[0])[1]


def _is_exact(loss: float) -> bool:
    return loss < 1e-5  # only penalties remain


def _toggle_model(members: Bools, index: int) -> Bools:
    toggled: Bools = members ^ (np.arange(len(members)) == index)
    return toggled


def compute_toggled_means(values: Floats, members: Bools) -> Floats:
    """Return `(model, value)`: the members' mean after dropping each member or adding each other model."""
    present = ~np.isnan(values)
    filled, sign = np.where(present, values, 0), np.where(members, -1, 1)[:, None]
    # Subtracting a huge member from the total would cancel the others, so each side of it is summed separately.
    padded = np.pad(filled[members], [(1, 1), (0, 0)])
    before, after = padded.cumsum(0), padded[::-1].cumsum(0)[::-1]
    sums = before[-1] + filled
    sums[members] = before[:-2] + after[2:]
    means: Floats = sums / (present[members].sum(0) + sign * present)
    return means


def compute_toggled_medians(values: Floats, members: Bools) -> Floats:
    """Like `compute_toggled_means`. One model moves a median by at most one rank, so the members are sorted once."""
    present, padding = ~np.isnan(values), np.full((2, values.shape[1]), np.inf)
    count = present[members].sum(0)
    ordered = np.vstack([-padding, np.sort(np.where(present, values, np.inf)[members], 0), padding])
    columns = np.arange(values.shape[1])

    def get_ranked(rank: Ints) -> Floats:
        return ordered[rank + 2, columns]

    def get_middle_ranks(size: Ints) -> tuple[Ints, Ints]:
        return (size - 1) // 2, size // 2

    dropped, added = values[members], values[~members]
    sums = np.empty(values.shape)
    sums[members] = sum(
        np.where(dropped <= get_ranked(rank), get_ranked(rank + 1), get_ranked(rank))
        for rank in get_middle_ranks(count - 1)
    )
    sums[~members] = sum(np.clip(added, get_ranked(rank - 1), get_ranked(rank)) for rank in get_middle_ranks(count + 1))
    sums = np.where(present, sums, sum(map(get_ranked, get_middle_ranks(count))))
    return np.where(np.isfinite(sums), sums / 2, np.nan)


@np.errstate(all="ignore")
def fit_members(
    case: PublishedRound, methods: Sequence[EnsembleMethod], designated: Bools, previous: Bools | None
) -> MemberFit | None:
    """Return the fit that reproduces the most values, or None if none explains them.

    `methods` are in order of preference. The search starts from `previous` and from `designated`. If `previous` is
    None, the members are fixed as `designated`.
    """
    best: MemberFit | None = None
    for method in methods:
        if not best or _is_promising(case, method, best, designated):
            fit = _fit_method(case, method, designated, previous)
            best = fit if fit.match_count > (best.match_count if best else 0) and fit.members.sum() > 1 else best
    if not best or best.match_count < MIN_AGREEMENT * case.value_count:
        return None
    if best.match_count < case.value_count:  # a median often equals one member, so a copy of that model would fit
        is_copied = np.abs(case.values - case.published[:, None]) <= case.tolerance[:, None]
        if is_copied.sum((0, 2)).max() > best.match_count:
            return None
    expected = max(1, case.count_sample_matches(best.members, best.methods[0]))
    others = (method for method in methods if method != "linear_pool" and method not in best.methods)
    ties = [method for method in others if case.count_sample_matches(best.members, method) >= expected]
    return replace(best, methods=[*best.methods, *ties])


def _is_promising(case: PublishedRound, method: EnsembleMethod, best: MemberFit, designated: Bools) -> bool:
    """Return whether to search with `method` too. The pool's loose tolerance would also match a mean."""
    if best.match_count < MIN_AGREEMENT * case.value_count:
        return True
    if method == "linear_pool" or best.match_count == case.value_count:
        return False
    counts = (case.count_sample_matches(members, method) for members in (best.members, designated))
    return max(counts) > case.count_sample_matches(best.members, best.methods[0]) / 2


def _fit_method(case: PublishedRound, method: EnsembleMethod, designated: Bools, previous: Bools | None) -> MemberFit:
    def evaluate(members: Bools) -> tuple[Bools, Bools]:
        return members, case.find_matches(members, method)

    if method == "linear_pool":
        problem = _build_pool_problem(case, designated)
        candidates = [designated] if previous is None else [designated, problem.search([previous, designated])]
        # The pool is slow, so the cdfs and then a sample of tasks screen the candidates.
        candidates = [members for members in candidates if problem.get_step_losses(members)[-1] < _MAX_POOL_LOSS]
        shares = [case.find_matches(members, method, case.sample_tasks).mean() for members in candidates]
        if max(shares, default=0) < MIN_AGREEMENT / 2:
            return MemberFit(designated, [method], 0)
        fits = [evaluate(candidates[int(np.argmax(shares))])]
    elif previous is None:
        fits = [evaluate(designated)]
    else:
        is_published = ~np.isnan(case.published)
        sample = _sample_indices(is_published, _SAMPLE_VALUES)
        fits = [evaluate(_build_problem(case, sample, designated, method).search([previous, designated]))]
        members, matches = fits[0]
        if MIN_AGREEMENT / 2 * case.value_count < matches.sum() < case.value_count:
            # The sample may have missed a model with few tasks.
            sample = np.append(sample, _sample_indices(is_published & ~matches, _SAMPLE_VALUES // 4))
            refined = _build_problem(case, sample, designated, method).search([members])
            fits += [evaluate(refined)] if (refined != members).any() else []
        if case.output_type == "pmf":  # the search does not rescale a median to sum to 1
            fits.insert(0, evaluate(designated))
    members, matches = max(fits, key=lambda fit: fit[1].sum())
    return MemberFit(members, [method], int(matches.sum()))


def _sample_indices(mask: Bools, count: int) -> Ints:
    indices = np.flatnonzero(mask)
    return np.random.default_rng(0).choice(indices, count, replace=False) if len(indices) > count else indices


def _build_problem(case: PublishedRound, sample: Ints, designated: Bools, method: EnsembleMethod) -> _SearchProblem:
    task, id_ = np.divmod(sample, case.published.shape[1])
    values = np.ascontiguousarray(case.values[task, :, id_].T)
    return _SearchProblem(values, case.published.take(sample), case.tolerance.take(sample), designated, method)


@np.errstate(all="ignore")
def _build_pool_problem(case: PublishedRound, designated: Bools) -> _SearchProblem:
    """At a pool's quantile, the mean of the members' cdfs equals the level. So the search is that of a mean."""
    assert case.levels is not None
    values, published = case.values[case.sample_tasks], case.published[case.sample_tasks]
    task, model = np.nonzero(~np.isnan(values + published[:, None]).any(2))
    cdfs = np.full(values.shape, np.nan)
    if len(task):
        distributions = fit_distributions(values[task, model], case.levels)
        segments = distributions.find_segment(np.arange(len(task))[:, None], published[task])
        cdfs[task, model] = sum(distributions.evaluate_cdf(published[task], segments)[:2])
    levels = np.tile(case.levels, len(published))
    by_model = cdfs.swapaxes(0, 1).reshape(len(designated), -1)
    return _SearchProblem(by_model, levels, np.full(len(levels), _POOL_LEVEL_TOLERANCE), designated, "mean")
