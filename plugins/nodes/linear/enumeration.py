"""Lists every feasible point of a small pure integer program.

Training solves one set of constraints for thousands of costs, and branch and bound spends milliseconds on each however
small the problem is. With the points listed once, a solve is a product with a matrix and an argmin.
"""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.linear.program import SOLVER_MARGIN, Constraints, Limits

_MAX_ENTRIES = 2**22
"""The size of the list, and of the objectives of one block of costs. A solve is then no slower than a search."""
_MAX_ENTRIES_IN_A_STEP = 2 * _MAX_ENTRIES
_MAX_ENTRIES_IN_ALL_STEPS = 20 * _MAX_ENTRIES
"""These bound the memory and the time that a failed attempt takes."""


def list_feasible_points(constraints: Constraints, limits: Limits) -> Array | None:
    """The points as rows, or None if there are too many.

    It extends partial assignments one variable at a time, and drops each that no values of the others could complete.
    """
    rows, size = constraints.matrix.shape
    lower = np.ceil(limits.lower)
    upper = np.floor(limits.upper)
    if not (np.isfinite(lower).all() and np.isfinite(upper).all()) or rows * size > _MAX_ENTRIES:
        return None
    matrix = constraints.matrix.toarray()
    least_terms = np.minimum(matrix * lower, matrix * upper)
    greatest_terms = np.maximum(matrix * lower, matrix * upper)
    allowance = SOLVER_MARGIN * constraints.tolerance * (np.abs(limits.right) + constraints.row_sizes)
    highest = limits.right + allowance
    lowest = np.where(constraints.is_equality, limits.right - allowance, -np.inf)

    points = np.zeros((1, 0))
    sums = np.zeros((1, rows))
    work = 0.0
    for variable in range(size):
        entries = len(points) * max(upper[variable] - lower[variable] + 1, 0) * (variable + 1 + rows)
        work += entries
        if entries > _MAX_ENTRIES_IN_A_STEP or work > _MAX_ENTRIES_IN_ALL_STEPS:
            return None
        values = np.arange(lower[variable], upper[variable] + 1)
        extended = sums[:, None] + values[:, None] * matrix[:, variable]
        can_be_low_enough = extended + least_terms[:, variable + 1 :].sum(axis=1) <= highest
        can_be_high_enough = extended + greatest_terms[:, variable + 1 :].sum(axis=1) >= lowest
        parents, choices = np.nonzero((can_be_low_enough & can_be_high_enough).all(axis=2))
        if not len(parents):
            return np.zeros((0, size))
        points = np.column_stack([points[parents], values[choices]])
        sums = extended[parents, choices]
    return points


def cheapest_points(points: Array, costs: Array) -> Array:
    """The best of the points for each row of costs."""
    block = max(_MAX_ENTRIES // len(points), 1)
    best = [(costs[start : start + block] @ points.T).argmin(axis=1) for start in range(0, len(costs), block)]
    return points.take(np.concatenate(best), axis=0)
