"""What costs of +inf mean for a transport problem."""

import numpy as np
from scipy import optimize, sparse

from karush.core.arrays import Array


def open_padding(cost: Array, a: Array, b: Array) -> Array:
    """A row or column without mass carries none whatever it costs, but its potential needs a partner that has some."""
    allowed = cost != np.inf
    rows = (a == 0) & ~(allowed & (b > 0)[:, None]).any(axis=2)
    columns = (b == 0) & ~(allowed & (a > 0)[..., None]).any(axis=1)
    return np.where((rows[..., None] | columns[:, None]) & ~allowed, 0.0, cost)


def is_blocked(cost: Array, a: Array, b: Array) -> bool:
    """Whether the largest flow through one sample's allowed pairs falls short of its masses, which sum to 1."""
    rows, columns = np.nonzero(cost < np.inf)
    if len(rows) == cost.size:
        return False
    places = np.concatenate([rows, len(a) + columns]), np.tile(np.arange(len(rows)), 2)
    sums = sparse.coo_array((np.ones(2 * len(rows)), places), (len(a) + len(b), len(rows)))
    best = optimize.linprog(-np.ones(len(rows)), sums, np.concatenate([a, b]))
    return bool(best.status == 0 and -best.fun < 1 - 1e-9)
