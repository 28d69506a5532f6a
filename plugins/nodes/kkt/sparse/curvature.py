"""Second-order tests for a sparse QP, from the signs of the pivots of LDLᵀ factorisations.

The KKT matrix has as many positive eigenvalues as there are variables exactly if Q has no negative curvature along the
directions that keep its constraints active: Gould (1985).
"""

import numpy as np
import qdldl
from scipy import sparse

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem
from karush.plugins.nodes.kkt.tolerances import NO_NULL_COMPONENT

_PROJECTION_STEPS = 4


def is_convex(system: ActiveSetSystem, equalities: int, noise: float) -> bool:
    """Whether Q curves down by no more than `noise` in any direction that the equalities allow."""
    pattern = system.pattern
    size = pattern.variables
    row_sums = _sum_hessian_rows(system)
    diagonal = system.matrix.data[pattern.diagonal[:size]]
    if (2 * diagonal >= row_sums * (1 - noise)).all():  # Gershgorin's theorem settles most sparse matrices.
        return True
    entries = system.matrix.data[pattern.hessian_entries]
    is_diagonal = pattern.hessian.rows == pattern.hessian.columns
    entries[is_diagonal] += noise * row_sums.max()
    if _is_positive_definite(sparse.csc_matrix((entries, (pattern.hessian.rows, pattern.hessian.columns)))):
        return True
    return equalities > 0 and has_minimum_on(system, np.arange(pattern.unknowns) < size + equalities)


def has_minimum_on(system: ActiveSetSystem, kept: Array) -> bool:
    """Whether Q has no negative curvature along the directions that keep the constraints in `kept` active."""
    system.factor(kept)
    return system.count_positive_pivots() == system.pattern.variables


def rests_on_rounding(system: ActiveSetSystem, kept: Array, noise: float) -> bool:
    """Whether an error of the share `noise` in each entry of Q could take away its curvature along `kept`."""
    pattern = system.pattern
    entries = system.matrix.data
    diagonal = pattern.diagonal[: pattern.variables]
    row_sums = _sum_hessian_rows(system)
    if (2 * entries[diagonal] >= row_sums * (1 + noise)).all():
        return False
    lowered = entries.copy()
    lowered[diagonal] -= noise * row_sums
    system.load(lowered)
    has_minimum = has_minimum_on(system, kept)
    system.load(entries)
    return not has_minimum


def find_flat_directions(system: ActiveSetSystem, kept: Array, guesses: list[Array]) -> list[Array]:
    """Of each guess at z that has one, the part in u that keeps the constraints in `kept` active, with no curvature."""
    system.factor_pivoted(kept)
    directions = []
    for guess in guesses:
        v = np.where(kept, guess, 0)
        for _ in range(_PROJECTION_STEPS):
            v -= system.solve_regularized(np.where(kept, system.matrix @ v, 0))
        direction = v[: system.pattern.variables]
        if np.linalg.norm(direction) > NO_NULL_COMPONENT * np.abs(guess).max():
            directions.append(direction)
    return directions


def _sum_hessian_rows(system: ActiveSetSystem) -> Array:
    """The sizes of the entries in each row of Q."""
    size = system.pattern.variables
    is_variable = np.arange(system.pattern.unknowns) < size
    row_sums: Array = (system.magnitudes @ is_variable.astype(float))[:size]
    return row_sums


def _is_positive_definite(matrix: sparse.csc_matrix) -> bool:
    try:
        _, pivots, _ = qdldl.Solver(matrix).factors()
    except RuntimeError:  # A pivot is zero.
        return False
    return bool((pivots > 0).all())
