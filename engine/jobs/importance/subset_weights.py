"""Weights of the subsets of other models in a model's importance."""

from functools import lru_cache
from math import comb

import numpy as np

from hubscore.engine.arrays import Floats
from hubscore.schemas.options import ImportanceOptions


def get_size_shares(n: int, options: ImportanceOptions) -> Floats:
    """Return `p[k]` for k from 0 to n: the total weight of all subsets of k other models. It sums to 1."""
    return _compute_size_shares(n, "lomo" if options.importance_algorithm == "lomo" else options.subset_wt)


@lru_cache(maxsize=512)
def _compute_size_shares(n: int, rule: str) -> Floats:
    shares = np.zeros(n + 1)
    if rule == "lomo":
        shares[n - 1] = 1
    elif rule == "perm_based":
        shares[1:n] = 1 / (n - 1)
    else:
        shares[1:n] = [comb(n - 1, k) / (2 ** (n - 1) - 1) for k in range(1, n)]
    shares.flags.writeable = False
    return shares


def get_subset_coefficients(n: int, options: ImportanceOptions) -> tuple[Floats, Floats]:
    """Return the factors of L(S), by size of S, for a model inside S and outside: `-w(|S| - 1)` and `w(|S|)`."""
    weight = get_size_shares(n, options) / [float(comb(n - 1, k) or 1) for k in range(n + 1)]
    return -np.roll(weight, 1), weight
