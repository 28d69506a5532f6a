"""Linear programs that share one matrix, their answers, and the verification of those answers.

Each program minimises cᵀu with M u = r in the first rows, M u <= r in the others, and lower <= u <= upper. Its answer
is a vertex with multipliers y. That is optimal if it is feasible, and if y and the reduced costs c + Mᵀy have the
signs that the active constraints allow. No solver's word is taken for either.
"""

import math
from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE

SOLVER_MARGIN = 0.1
"""A solver aims for this share of the tolerance by which its answer is judged."""
_ENTRIES_WORTH_SPARSITY = 10_000
"""With fewer, the overhead of a sparse product is more than the work of a dense one."""


@attrs.frozen(eq=False)
class Constraints:
    """What stays the same from sample to sample."""

    matrix: sparse.csr_array
    equalities: int
    integer: Array
    """Whether each variable must be a whole number."""
    tolerance: float
    """The largest violation of a row, relative to the size of its terms."""

    @cached_property
    def operator(self) -> Array | sparse.csr_array:
        """The matrix in the form whose products are the faster."""
        return self.matrix.toarray() if math.prod(self.matrix.shape) <= _ENTRIES_WORTH_SPARSITY else self.matrix

    @cached_property
    def magnitudes(self) -> Array | sparse.csr_array:
        return abs(self.operator)

    @cached_property
    def row_sizes(self) -> Array:
        """The median size of each row's coefficients, which one big-M among them does not move."""
        rows = np.split(np.abs(self.matrix.data), self.matrix.indptr[1:-1])[: self.matrix.shape[0]]
        return np.array([np.sort(row)[(len(row) - 1) // 2] if len(row) else 1.0 for row in rows])

    @cached_property
    def is_equality(self) -> Array:
        return np.arange(self.matrix.shape[0]) < self.equalities


class Limits(NamedTuple):
    """r and the bounds, either of one sample or with a row for each."""

    right: Array
    lower: Array
    upper: Array


class Vertex(NamedTuple):
    """An answer, either of one sample or with a row for each."""

    value: Array
    multipliers: Array
    in_basis: Array
    """For each variable and then each row's slack, whether it is basic. If a slack is not, its row is tight."""


class VertexStatus(NamedTuple):
    code: Array
    residual: Array
    reduced_costs: Array


def group_samples(samples: Array, *, together: bool) -> list[Array]:
    """The samples that one solve serves: all of them `together` if they share their constraints, or else each alone."""
    if together and len(samples):
        return [samples]
    return list(samples[:, None])


def cost_units(costs: Array) -> Array:
    """The median size of each sample's costs that are not zero. The largest may be a big-M that forbids a choice."""
    ordered = np.sort(np.abs(costs), axis=1)
    zeros = np.count_nonzero(ordered == 0, axis=1)
    middle = ordered[np.arange(len(costs)), (zeros + costs.shape[1] - 1) // 2]
    return np.where(middle > 0, middle, 1.0)


def variable_units(constraints: Constraints, limits: Limits) -> Array:
    """The size of u below which a difference does not count: 1, unless all the limits are smaller.

    It is a power of two, so that scaling by it keeps a bound exact.
    """
    if constraints.integer.any():
        return np.ones(limits.lower.shape[:-1])
    largest = np.zeros(())
    for values in (limits.right / constraints.row_sizes, limits.lower, limits.upper):
        largest = np.maximum(largest, np.abs(values).max(axis=-1, where=np.isfinite(values), initial=0))
    units: Array = np.exp2(np.floor(np.log2(np.where((largest > 0) & (largest < 1), largest, 1))))
    return units


def verify(constraints: Constraints, costs: Array, limits: Limits, vertex: Vertex) -> VertexStatus:
    """Judge a batch of vertices, for costs that are divided by their `cost_units`.

    Integer variables count as fixed, so their optimality is the search's to prove.
    """
    u, y, in_basis = vertex
    size = u.shape[1]
    units = variable_units(constraints, limits)[:, None]
    row_terms = np.abs(u) @ constraints.magnitudes.T + constraints.row_sizes * units
    slacks = (limits.right - u @ constraints.operator.T) / row_terms
    violations = np.where(constraints.is_equality, np.abs(slacks), -slacks)

    reduced_costs = costs + y @ constraints.operator
    reduced = reduced_costs / (np.abs(costs) + np.abs(y) @ constraints.magnitudes + 1)
    can_fall = (u > limits.lower) & ~constraints.integer
    can_rise = (u < limits.upper) & ~constraints.integer
    descent = np.maximum(np.where(can_fall, reduced, 0), np.where(can_rise, -reduced, 0))
    prices = y * constraints.row_sizes
    is_tight = slacks <= constraints.tolerance
    wrong_prices = np.where(constraints.is_equality, 0, np.where(is_tight, -prices, np.abs(prices)))

    primal_error = violations.max(axis=1, initial=0)
    dual_error = np.maximum(descent.max(axis=1), wrong_prices.max(axis=1, initial=0))
    is_optimal = (primal_error <= constraints.tolerance) & (dual_error <= KKT_TOLERANCE)

    # A basic quantity at its limit leaves the multipliers open, and one outside the basis at no cost leaves u open.
    near_bound = np.minimum(u - limits.lower, limits.upper - u) <= constraints.tolerance * (np.abs(u) + units)
    free_of_cost = (can_fall | can_rise) & (np.abs(reduced) <= KKT_TOLERANCE)
    open_variables = np.where(in_basis[:, :size], near_bound, free_of_cost)
    open_rows = np.where(in_basis[:, size:], is_tight, ~constraints.is_equality & (prices <= KKT_TOLERANCE))
    has_continuous_part = (constraints.magnitudes @ np.where(constraints.integer, 0.0, 1.0)) > 0
    is_degenerate = (open_variables & ~constraints.integer).any(axis=1) | (open_rows & has_continuous_part).any(axis=1)
    code = np.select([~is_optimal, is_degenerate], [Status.NOT_CONVERGED, Status.DEGENERATE], Status.OPTIMAL)
    return VertexStatus(code, np.maximum(primal_error, dual_error), reduced_costs)
