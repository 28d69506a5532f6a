"""What the derivative keeps of a sparse solve: each sample's KKT matrix at its answer, and its active set.

They cross into the framework as arrays with a row for each sample. The pattern goes with them, because the one that is
known for the problem may have grown by the time of the backward pass.
"""

from collections.abc import Sequence

import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem, Pattern
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits, solve_active_sets
from karush.plugins.nodes.kkt.sparse.matrix import analyze
from karush.plugins.nodes.kkt.verified import Verified

FACTOR_OUTPUTS: list[tuple[Sequence[int | None], str]] = [
    ((None,), "int64"),
    ((None,), "float64"),
    ((None,), "float64"),
]
"""For a `Plan`: the places of the entries in the Hessian with the Jacobian below it, the entries, and the units."""


def pack_factors(problem: NodeProblem, found: Verified[ActiveSetUnits]) -> list[Array]:
    """The arrays that `FACTOR_OUTPUTS` describes."""
    size = problem.start.shape[1]
    local = problem.expand_sparse(found.point[:, :size], found.point[:, size:])
    rows = np.concatenate([local.hessian_pattern.rows, size + local.jacobian_pattern.rows])
    columns = np.concatenate([local.hessian_pattern.columns, local.jacobian_pattern.columns])
    places = np.tile(rows * size + columns, (len(found.code), 1))
    return [places, np.concatenate([local.hessian, local.jacobian], axis=1), found.factorization.units]


def solve_by_factors(variables: int, right: Array, places: Array, entries: Array, units: Array) -> Array:
    """K⁻¹ `right` for each sample's active set."""
    rows, columns = np.divmod(places[0], variables)
    first = np.count_nonzero(rows < variables)
    hessian = Pattern(rows[:first], columns[:first], (variables, variables))
    jacobian = Pattern(rows[first:] - variables, columns[first:], (units.shape[1] - variables, variables))
    pattern = analyze(hessian, jacobian)
    return solve_active_sets(pattern, pattern.assemble(entries[:, :first], entries[:, first:]), units, right)
