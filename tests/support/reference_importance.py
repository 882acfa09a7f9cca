"""Reference implementation of importance from its definition, one task and one subset at a time."""

from functools import cache
from itertools import combinations
from math import comb

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.special import ndtr, ndtri

TRANSFORMS = {"sqrt": np.sqrt, "log1p": np.log1p}


def compute_importance(values, observed, levels, output_type, options):
    """Return the importance and score of each row of `values`, and the score of their ensemble."""
    n = len(values)
    weights = np.array([options.weights[f"m{i:03}"] if options.weights else 1.0 for i in range(n)])

    @cache
    def compute_loss(members):
        members = sorted(members)
        return score_forecast(build_subset_ensemble(values[members], weights[members], levels, output_type, options))

    def score_forecast(forecast):
        return compute_score(forecast, observed, levels, output_type, options)

    def get_weight(k):
        if options.importance_algorithm == "lomo":
            return k == n - 1
        return 1 / (2 ** (n - 1) - 1) if options.subset_wt == "equal" else 1 / ((n - 1) * comb(n - 1, k))

    all_members = frozenset(range(n))
    gains = [
        sum(
            get_weight(k) * (compute_loss(frozenset(subset)) - compute_loss(frozenset(subset) | {i}))
            for k in range(1, n)
            if get_weight(k)
            for subset in combinations(all_members - {i}, k)
        )
        for i in range(n)
    ]
    member_scores = [score_forecast((row[None], [1.0]) if output_type == "sample" else row) for row in values]
    return np.array(gains), np.array(member_scores), compute_loss(all_members)


def build_subset_ensemble(members, weights, levels, output_type, options):
    if output_type == "sample":
        return members, weights / weights.sum()
    method = "linear_pool" if options.ensemble_fun == "linear_pool" else options.agg_fun or "mean"
    return combine_members(members, weights, method, output_type, levels)


def combine_members(members, weights, method, output_type, levels):
    shares = weights / weights.sum()
    if method == "linear_pool" and output_type == "quantile":
        return pool_quantiles(members, levels, shares)
    if method == "median":
        result = np.array([compute_weighted_median(column, shares) for column in members.T])
    else:
        result = (members ** shares[:, None]).prod(0) if method == "geometric_mean" else shares @ members
    return result / (result.sum() or 1) if output_type == "pmf" else np.sort(result)


def compute_weighted_median(values, shares):
    """Return the midpoint of the values that have at most half of the weight on either side."""
    medians = [x for x in values if max(shares[values < x].sum(), shares[values > x].sum()) <= 0.5 + 1e-10]
    return (min(medians) + max(medians)) / 2


def compute_score(forecast, observed, levels, output_type, options):
    if output_type == "pmf":
        return -np.log(max(forecast @ observed, np.exp(options.min_log_score)))
    if output_type == "sample":
        forecast, shares = forecast
    if options.transform:
        transform = TRANSFORMS.get(options.transform.fun, lambda x: np.log(x + options.transform.offset))
        forecast, observed = transform(forecast), transform(observed)
    error = forecast - observed
    if output_type == "quantile":
        return np.mean(2 * ((error >= 0) - levels) * error)
    if output_type == "sample":
        members = [row[~np.isnan(row)] for row in error]
        draws = np.concatenate(members)
        mass = np.concatenate([np.full(len(row), share / len(row)) for row, share in zip(members, shares, strict=True)])
        return mass @ np.abs(draws) - mass @ np.abs(draws[:, None] - draws) @ mass / 2
    return np.abs(error).sum() if output_type == "median" else (error**2).sum()


def pool_quantiles(members, levels, weights=None):
    """Find the mixture's quantiles at all levels by bisection of its cdf."""
    cdfs = [build_cdf(tuple(row), tuple(levels)) for row in members]
    low, high = members.min(0) - 1e-13, members.max(0)
    for _ in range(48):
        middle = (low + high) / 2
        reached = np.average([cdf(middle) for cdf in cdfs], 0, weights) >= levels - 1e-15
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return np.maximum(high, members.min(0))


@cache
def build_cdf(quantiles, levels):
    """Return the cdf of one forecast, as point masses plus a continuous part."""
    runs = np.split(np.array(levels), np.flatnonzero(np.diff(quantiles) >= 1e-6) + 1)
    x = np.array([quantiles[levels.index(run[0])] for run in runs])
    if len(x) <= 2:
        spans = np.array([runs[0][-1], 1 - runs[-1][0]][: len(x)])
        spans = spans / spans.sum() if spans.sum() else np.full(len(x), 1 / len(x))
        return lambda points: (points[:, None] >= x) @ spans

    first, last = np.array([run[0] for run in runs]), np.array([run[-1] for run in runs])
    first[0] *= len(runs[0]) == 1
    last[-1] = 1 if len(runs[-1]) > 1 else last[-1]
    mass = last - first
    continuous_mass = 1 - mass.sum()
    p = (first - (np.cumsum(mass) - mass)) / continuous_mass
    p[-1] = 1 if last[-1] == 1 else p[-1]

    secant = np.diff(p) / np.diff(x)
    slope = np.pad((secant[1:] + secant[:-1]) / 2, 1, "edge")
    tails = {0: np.zeros_like, -1: np.ones_like}
    for end, inner in ((0, 1), (-1, -2)):
        if 0 < p[end] < 1:
            z = ndtri(p[end])
            sd = (x[inner] - x[end]) / (ndtri(p[inner]) - z)
            slope[end] = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / sd
            tails[end] = lambda points, z=z, sd=sd, knot=x[end]: ndtr(z + (points - knot) / sd)
    for k, step in enumerate(secant):
        slope[k : k + 2] *= min(1, 3 * step / np.hypot(*slope[k : k + 2]))
    grid = np.unique(np.linspace(x[:-1], x[1:], 22))
    spline = CubicHermiteSpline(x, p, slope)(grid)

    def cdf(points):
        body = np.select(
            [points < x[0], points > x[-1]], [tails[0](points), tails[-1](points)], np.interp(points, grid, spline)
        )
        return continuous_mass * body + (points[:, None] >= x) @ mass

    return cdf
