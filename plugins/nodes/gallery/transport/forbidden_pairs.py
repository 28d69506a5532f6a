"""What costs of +inf, which forbid their pairs, mean for a transport problem."""

import numpy as np
from scipy import optimize, sparse

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE


def open_padding(cost: Array, a: Array, b: Array) -> Array:
    """A row or column without mass carries none whatever it costs, but its potential needs a partner that has some."""
    allowed = cost != np.inf
    isolated_rows = (a == 0) & ~(allowed & (b > 0)[:, None]).any(axis=2)
    isolated_columns = (b == 0) & ~(allowed & (a > 0)[..., None]).any(axis=1)
    return np.where((isolated_rows[..., None] | isolated_columns[:, None]) & ~allowed, 0.0, cost)


def is_blocked(cost: Array, a: Array, b: Array) -> bool:
    """Whether the maximum flow through one sample's allowed pairs falls short of its masses, which sum to 1."""
    rows, columns = np.nonzero(cost < np.inf)
    pairs = len(rows)
    if pairs == cost.size:
        return False
    ends = np.concatenate([rows, len(a) + columns])
    incidence = sparse.coo_array((np.ones(2 * pairs), (ends, np.tile(np.arange(pairs), 2))), (len(a) + len(b), pairs))
    best = optimize.linprog(-np.ones(pairs), incidence, np.concatenate([a, b]))
    return bool(best.success and -best.fun < 1 - KKT_TOLERANCE)
