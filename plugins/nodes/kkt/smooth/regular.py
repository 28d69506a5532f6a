"""The inverse of the KKT matrix at a regular minimum, where one Cholesky factorisation also proves the curvature.

A minimum is regular if its active constraints are independent (LICQ), none is weakly active, and the Hessian is
positive definite on their null space. By Debreu's lemma, the last holds if H + Jᵀ diag(p) J = L Lᵀ for some p >= 0.

With W = L⁻¹ and J Wᵀ = C B, for a triangular C and orthonormal rows B, the inverse of [[H, Jᵀ], [J, 0]] is

    [W 0]ᵀ [W 0] - [B W, -C⁻¹]ᵀ [B W, -C⁻¹] + diag(0, p).
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.dense import (
    abs_dot,
    add_abs,
    add_multiple,
    add_rows,
    clear,
    dot,
    inverse_cholesky,
    max_abs,
    max_abs_diagonal,
    multiply,
    orthogonalize,
    set_multiple,
)
from karush.plugins.nodes.kkt.residual import bounded_variable
from karush.plugins.nodes.kkt.smooth.point import INACTIVE, STRONGLY_ACTIVE
from karush.toolkit.jit.kernels import allocate, inner, kernel, run_on_all_cores

_PENALTY_WEIGHTS = (0.0, 1.0, 1e3)
"""The p to try, relative to the largest curvature. The least that works loses the fewest digits."""
_GOLDEN_RATIO = 0.618034
"""The fractional parts of its multiples follow no pattern that a matrix is likely to share."""


class Factors(NamedTuple):
    """One sample's W, B, C and p. `order` has the row of J that each row of C stands for."""

    inverse_cholesky: Array
    basis: Array
    triangle: Array
    order: Array
    penalties: Array


class InverseWorkspace(NamedTuple):
    active_rows: Array
    correction: Array
    """[B W, -C⁻¹]"""
    right_side: Array
    solution: Array
    terms: Array


def make_inverse_workspace(size: int) -> InverseWorkspace:
    return InverseWorkspace(np.empty((size, size)), np.empty((size, 2 * size)), *np.empty((3, 2 * size)))


def invert_regular(hessians: Array, jacobians: Array, roles: Array, wanted: Array) -> tuple[Array, Array]:
    """Which of the `wanted` samples are regular minima, and their inverses, laid out as in `ActiveSetInverse`."""
    samples = len(roles)
    size = hessians.shape[1]
    width = size + int(np.count_nonzero(roles, axis=1).max())
    regular = wanted.copy()
    inverses = allocate((samples, width, width), make=np.zeros)

    def invert_range(first: int, last: int) -> None:
        inverse_factor, basis, triangle = np.empty((3, size, size))
        factors = Factors(inverse_factor, basis, triangle, np.arange(size), np.empty(size))
        _invert_range(first, last, hessians, jacobians, roles, regular, inverses, factors, make_inverse_workspace(size))

    run_on_all_cores(invert_range, samples, width**3)
    return regular, inverses


@kernel
def _invert_range(
    first: int,
    last: int,
    hessians: Array,
    jacobians: Array,
    roles: Array,
    regular: Array,
    inverses: Array,
    factors: Factors,
    work: InverseWorkspace,
) -> None:
    for b in range(first, last):
        if not regular[b]:
            continue
        regular[b] = False
        count = gather_active_rows(jacobians[b % len(jacobians)], roles[b], work.active_rows)
        if count < 0:
            continue
        hessian = hessians[b % len(hessians)]
        jacobian = work.active_rows[:count]
        for weight in _PENALTY_WEIGHTS:
            is_definite = _factor(hessian, jacobian, weight, factors, work.solution)
            if is_definite and invert_from_factors(hessian, jacobian, factors, inverses[b], work):
                regular[b] = True
                break


@inner
def gather_active_rows(jacobian: Array, roles: Array, rows: Array) -> int:
    """Copy the active rows and count them. The result is -1 if they outnumber the variables, or one is weak."""
    size = len(rows)
    count = 0
    for j in range(len(roles)):
        if roles[j] == STRONGLY_ACTIVE and count < size:
            set_multiple(rows[count], 1.0, jacobian[j], size)
            count += 1
        elif roles[j] != INACTIVE:
            return -1
    return count


@inner
def _factor(hessian: Array, jacobian: Array, weight: float, factors: Factors, scratch: Array) -> bool:
    """Fill in the factors, and say whether H with this weight of penalties is positive definite."""
    count, size = jacobian.shape
    basis = factors.basis
    penalties = factors.penalties[:count]
    penalty = weight * (max_abs_diagonal(hessian) or 1.0)
    for j in range(count):
        penalties[j] = penalty / dot(jacobian[j], jacobian[j], size) if weight else 0.0
    if not inverse_cholesky(hessian, jacobian, penalties, 0.0, 0.0, factors.inverse_cholesky):
        return False
    for j in range(count):
        multiply(basis[j], factors.inverse_cholesky, size, jacobian[j], size, True)
        length = orthogonalize(basis[j], basis, j, factors.triangle[j], scratch)
        factors.triangle[j, j] = length
        set_multiple(basis[j], 1 / length, basis[j], size)
    return True


@inner
def invert_from_factors(
    hessian: Array, jacobian: Array, factors: Factors, inverse: Array, work: InverseWorkspace
) -> bool:
    """Write one sample's inverse, and say whether the active rows in `jacobian` are independent and it is accurate."""
    count, size = jacobian.shape
    triangle = factors.triangle
    for j in range(count):
        length = triangle[j, j]
        if not length**2 > tol.MIN_REGULAR_SQUARE * dot(triangle[j], triangle[j], j + 1):
            return False
        row = work.correction[j]
        clear(row, size + count)
        add_rows(row, 1.0, factors.basis[j], factors.inverse_cholesky, size, size)
        for i in range(j):
            add_multiple(row[size:], -triangle[j, i] / length, work.correction[i, size:], count)
        row[size + factors.order[j]] = -1 / length
    _multiply_out(factors.inverse_cholesky, work.correction[:count], factors.penalties, inverse)
    if count == size:
        _clear_at_vertex(hessian, inverse)
    _clear_at_bounds(jacobian, inverse)
    return _has_curvature(hessian, inverse) and _is_accurate(hessian, jacobian, inverse, work)


@inner
def _multiply_out(inverse_factor: Array, correction: Array, penalties: Array, inverse: Array) -> None:
    """The formula above, on the lower triangle, and then its mirror image."""
    size = len(inverse_factor)
    width = size + len(correction)
    for i in range(width):
        clear(inverse[i], i + 1)
        if i < size:
            add_rows(inverse[i], 1.0, inverse_factor[i:, i], inverse_factor[i:], i + 1, 0)
        else:
            inverse[i, i] = penalties[i - size]
        add_rows(inverse[i], -1.0, correction[:, i], correction, i + 1, 0)
    for i in range(width):
        for j in range(i):
            inverse[j, i] = inverse[i, j]


@inner
def _clear_at_vertex(hessian: Array, inverse: Array) -> None:
    """No cost moves a vertex, and in an LP no limit moves its multipliers. The subtraction left rounding there."""
    size = len(hessian)
    is_linear = True
    for i in range(size):
        clear(inverse[i], size)
        is_linear &= max_abs(hessian[i], size) == 0
    if is_linear:
        for i in range(size):
            clear(inverse[size + i, size:], size)


@inner
def _clear_at_bounds(jacobian: Array, inverse: Array) -> None:
    """Nor does a cost move a variable that is on its bound."""
    count, size = jacobian.shape
    for j in range(count):
        bounded = bounded_variable(jacobian[j])
        if bounded >= 0:
            for i in range(size):
                inverse[bounded, i] = 0.0
                inverse[i, bounded] = 0.0


@inner
def _has_curvature(hessian: Array, inverse: Array) -> bool:
    """Whether the least curvature is more than rounding. Cholesky's pivots can be sound for a singular matrix."""
    amplification = 0.0
    for i in range(len(hessian)):
        amplification += abs(hessian[i, i]) * inverse[i, i]
    return bool(amplification < tol.MAX_AMPLIFICATION)


@inner
def _is_accurate(hessian: Array, jacobian: Array, inverse: Array, work: InverseWorkspace) -> bool:
    """Solve for one arbitrary right side, to see whether the subtraction lost digits."""
    count, size = jacobian.shape
    width = size + count
    curvature = max_abs_diagonal(hessian) or 1.0
    for i in range(width):
        if i < size:
            unit = np.sqrt(abs(hessian[i, i]) + tol.MIN_RELATIVE_PIVOT * curvature)
        else:
            unit = max_abs(jacobian[i - size], size) / np.sqrt(curvature)
        work.right_side[i] = (0.5 + _GOLDEN_RATIO * i - int(_GOLDEN_RATIO * i)) * unit
    x = work.solution
    multiply(x, inverse, width, work.right_side, width, False)

    errors = work.right_side
    for i in range(width):
        row = hessian[i] if i < size else jacobian[i - size]
        errors[i] -= dot(row, x, size)
        work.terms[i], _ = abs_dot(row, x, size)
    for j in range(count):
        add_multiple(errors, -x[size + j], jacobian[j], size)
        add_abs(work.terms, x[size + j], jacobian[j], size)
    backward_error = 0.0
    for i in range(width):
        backward_error += abs(errors[i]) / work.terms[i]
    return bool(backward_error <= tol.INVERSE_BACKWARD_ERROR * width)
