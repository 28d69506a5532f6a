"""Carries a basis that HiGHS found to the optimum of other costs, by the primal simplex method on a dense tableau.

Only the costs change in training, so the basis stays feasible and a few pivots remain. On a small program these take
less time than a call of HiGHS spends on setting up. An answer that fails its verification goes back to HiGHS.

With a slack for each row, M u + s = r. The tableau T gives the basic variables in terms of the others: raising the
j-th of those by t lowers the i-th basic one by t T[i, j]. Dantzig's rule picks the variable that enters.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.plugins.nodes.linear.program import SOLVER_MARGIN, Constraints, Limits, Vertex
from karush.toolkit.jit.kernels import inner, kernel

MAX_TABLEAU_ENTRIES = 2**17
"""Each sample starts from a copy. Above 1 MB, HiGHS's sparse factors are the faster."""
_NO_DESCENT = SOLVER_MARGIN * KKT_TOLERANCE
"""For costs of about unit size."""
_SMALLEST_PIVOT = 1e-9
_PIVOTS_PER_UNKNOWN = 5
"""A solve that takes more is cycling."""


class Tableau(NamedTuple):
    """`basic` and `nonbasic` index the other three, which hold the variables and then the slacks."""

    matrix: Array
    basic: Array
    nonbasic: Array
    values: Array
    lower: Array
    upper: Array


def tableau_at(constraints: Constraints, limits: Limits, vertex: Vertex) -> Tableau:
    """That of one sample's vertex, with rows of unit size."""
    rows = constraints.matrix.toarray() / constraints.row_sizes[:, None]
    columns = np.hstack([rows, np.eye(len(rows))])
    basic = np.flatnonzero(vertex.in_basis)
    nonbasic = np.flatnonzero(~vertex.in_basis)
    # A row that is turned off has a slack with no limit.
    is_off = np.isinf(limits.right)
    slacks = np.where(is_off, 0, limits.right / constraints.row_sizes) - rows @ vertex.value
    return Tableau(
        np.ascontiguousarray(np.linalg.solve(columns[:, basic], columns[:, nonbasic])),
        basic,
        nonbasic,
        values=np.concatenate([vertex.value, np.where(vertex.in_basis[len(vertex.value) :], slacks, 0)]),
        lower=np.concatenate([limits.lower, np.where(is_off, -np.inf, 0)]),
        upper=np.concatenate([limits.upper, np.where(constraints.is_equality, 0, np.inf)]),
    )


def pivot_to_optima(constraints: Constraints, start: Tableau, costs: Array) -> Vertex:
    """Where the pivots end for each row of costs. That is short of an optimum if there is none, or if they cycle."""
    samples, size = costs.shape
    rows = len(start.basic)
    values, reduced_costs = np.zeros((2, samples, size + rows))
    in_basis = np.zeros((samples, size + rows), bool)
    reduced_costs[:, :size] = costs
    work = Tableau(*map(np.copy, start))
    _solve_each(start, work, np.empty(size), values, reduced_costs, in_basis)
    # The reduced cost of a slack is the multiplier of its row.
    return Vertex(values[:, :size], reduced_costs[:, size:] / constraints.row_sizes, in_basis)


@kernel
def _solve_each(start: Tableau, work: Tableau, reduced: Array, values: Array, costs: Array, in_basis: Array) -> None:
    """`costs` comes out as the reduced costs. `reduced` is room for those of the nonbasic variables."""
    rows, size = start.matrix.shape
    for s in range(len(costs)):
        for k in range(size + rows):
            work.values[k] = start.values[k]
        for j in range(size):
            work.nonbasic[j] = start.nonbasic[j]
            reduced[j] = costs[s, start.nonbasic[j]]
        for i in range(rows):
            work.basic[i] = start.basic[i]
            cost = costs[s, start.basic[i]]
            for j in range(size):
                work.matrix[i, j] = start.matrix[i, j]
                reduced[j] -= cost * start.matrix[i, j]
        for _ in range(_PIVOTS_PER_UNKNOWN * (size + rows)):
            if not _step(work, reduced):
                break
        for k in range(size + rows):
            values[s, k] = work.values[k]
            costs[s, k] = 0.0
        for j in range(size):
            costs[s, work.nonbasic[j]] = reduced[j]
        for i in range(rows):
            in_basis[s, work.basic[i]] = True


@inner
def _step(tableau: Tableau, reduced_costs: Array) -> bool:
    """Move along one edge. False if none leads down, or if the one that does has no end."""
    matrix, basic, nonbasic, values, lower, upper = tableau
    column = -1
    steepest = _NO_DESCENT
    for j in range(len(nonbasic)):
        if abs(reduced_costs[j]) > steepest:
            k = nonbasic[j]
            if values[k] != (upper[k] if reduced_costs[j] < 0 else lower[k]):
                column = j
                steepest = abs(reduced_costs[j])
    if column < 0:
        return False
    entering = nonbasic[column]
    direction = 1.0 if reduced_costs[column] < 0 else -1.0

    # The ratio test. Of rows that tie, the one with the largest pivot is the most stable.
    row = -1
    bound = upper[entering] if direction > 0 else lower[entering]
    length = abs(bound - values[entering])
    largest_pivot = 0.0
    for i in range(len(basic)):
        rate = -direction * matrix[i, column]
        if abs(rate) > _SMALLEST_PIVOT:
            limit = upper[basic[i]] if rate > 0 else lower[basic[i]]
            ratio = max((limit - values[basic[i]]) / rate, 0.0)
            if ratio < length or (ratio == length and abs(rate) > largest_pivot):
                row = i
                bound = limit
                length = ratio
                largest_pivot = abs(rate)
    if not length < np.inf:
        return False

    if length > 0:
        for i in range(len(basic)):
            values[basic[i]] -= direction * length * matrix[i, column]
        values[entering] += direction * length
    if row < 0:
        values[entering] = bound
        return True
    values[basic[row]] = bound
    nonbasic[column] = basic[row]
    basic[row] = entering
    _exchange(matrix, reduced_costs, row, column)
    return True


@inner
def _exchange(matrix: Array, reduced_costs: Array, row: int, column: int) -> None:
    """The Jordan exchange of a basic and a nonbasic variable."""
    pivot_row = matrix[row]
    pivot = pivot_row[column]
    pivot_row[column] = 1.0
    for j in range(len(pivot_row)):
        pivot_row[j] /= pivot
    for i in range(len(matrix) + 1):
        other = matrix[i] if i < len(matrix) else reduced_costs
        factor = other[column]
        if i != row and factor != 0:
            other[column] = 0.0
            for j in range(len(other)):
                other[j] -= factor * pivot_row[j]
