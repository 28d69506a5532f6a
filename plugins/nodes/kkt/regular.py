"""The inverse of the KKT matrix at a regular minimum, where one Cholesky factorisation also proves the curvature.

With H + Jᵀ diag(p) J = L Lᵀ and J L⁻ᵀ = C B for a triangular C and orthonormal rows B, the inverse of
[[H, Jᵀ], [J, 0]] is [W 0]ᵀ[W 0] - [B W, -C⁻¹]ᵀ[B W, -C⁻¹] + diag(0, p), where W = L⁻¹.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import (
    add_multiple,
    add_rows,
    add_sizes,
    clear,
    dot,
    largest,
    largest_diagonal,
    multiply,
    orthogonalize,
    set_multiple,
    weigh,
    whiten,
)
from karush.plugins.nodes.kkt.residual import TOLERANCE, measure, pull
from karush.toolkit.jit.kernels import inner, kernel

LOOSE, WEAK, FIRM = range(3)
"""A constraint has slack, or is tight with a zero multiplier, or is held by its multiplier."""
_MAX_AMPLIFICATION = 1e14


@kernel
def classify_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in each sample's residual, the size of the terms in its gradient, each row's role and how many are tight."""
    u, multipliers, g, c, jacobians, hessians, equalities, residuals, forces, roles, counts, scales, scratch = batch
    for b in range(first, last):
        jacobian, hessian = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        residuals[b] = measure(
            u[b], multipliers[b], g[b], c[b], jacobian, hessian, equalities, forces[b], scales, scratch
        )
        if residuals[b] <= TOLERANCE:
            counts[b] = assign_roles(multipliers[b], c[b], jacobian, equalities, forces[b], scales, roles[b])


@inner
def assign_roles(multipliers: Array, values: Array, jacobian: Array, equalities: int, *measured: Any) -> int:
    """Fill in each constraint's role from what `measure` left, and count the tight ones."""
    (forces, scales, roles), count = measured, 0
    for j in range(len(scales)):
        roles[j] = LOOSE
        if j < equalities or -values[j] <= TOLERANCE * scales[j]:
            firm = j < equalities or pull(multipliers[j], jacobian[j], forces, TOLERANCE) > TOLERANCE
            roles[j], count = FIRM if firm else WEAK, count + 1
    return count


@kernel
def invert_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in the inverse, which begins as zeros, for each sample marked `regular`. Unmark those that are not."""
    jacobians, hessians, roles, regular, inverses, order, square, held, vectors = batch
    for b in range(first, last):
        hessian = hessians[b % len(hessians)]
        count = gather(jacobians[b % len(jacobians)], roles[b], square[0]) if regular[b] else -1
        jacobian, penalties, regular[b] = square[0, :count], vectors[0, :count], False
        for weight in (0.0, 1.0, 1e3):
            if count >= 0 and _factor(hessian, jacobian, weight, penalties, square, vectors[1]):
                factors = square[1], square[2], square[3], order[:count], penalties
                if invert(hessian, jacobian, factors, inverses[b], held, vectors):
                    regular[b] = True
                    break


@inner
def gather(jacobian: Array, roles: Array, firm: Array) -> int:
    """Copy the firm rows and count them. The result is -1 if there are too many, or weak ones."""
    count = 0
    for j in range(len(roles)):
        if roles[j] == FIRM and count < len(firm):
            set_multiple(firm[count], 1.0, jacobian[j], len(firm))
            count += 1
        elif roles[j] != LOOSE:
            return -1
    return count


@inner
def _factor(hessian: Array, jacobian: Array, weight: float, penalties: Array, square: Array, scratch: Array) -> bool:
    """Write W, B and C into the last three squares."""
    (count, size), whitening, basis, triangle = jacobian.shape, square[1], square[2], square[3]
    stiffest = weight * (largest_diagonal(hessian) or 1.0)
    for j in range(count):
        penalties[j] = stiffest / dot(jacobian[j], jacobian[j], size) if weight else 0.0
    if not whiten(hessian, jacobian, penalties, 0.0, 0.0, whitening):
        return False
    for j in range(count):
        multiply(basis[j], whitening, size, jacobian[j], size, True)
        triangle[j, j] = orthogonalize(basis[j], basis, j, triangle[j], scratch)
        set_multiple(basis[j], 1 / triangle[j, j], basis[j], size)
    return True


@inner
def invert(hessian: Array, jacobian: Array, factors: Any, inverse: Array, held: Array, vectors: Array) -> bool:
    """Write the inverse, and say whether the rows are independent and it is accurate.

    `factors` has W, B, C, the row of J that each row of C stands for, and p. `vectors` ends in three rows of scratch.
    """
    (count, size), (whitening, basis, triangle, order, penalties) = jacobian.shape, factors
    for j in range(count):
        length, row = triangle[j, j], held[j]
        if not length**2 > 1e-14 * dot(triangle[j], triangle[j], j + 1):
            return False
        clear(row, size + count)
        add_rows(row, 1.0, basis[j], whitening, size, size)
        for i in range(j):
            add_multiple(row[size:], -triangle[j, i] / length, held[i, size:], count)
        row[size + order[j]] = -1 / length
    _multiply_out(whitening, held[:count], penalties, inverse)
    if count == size:
        _clear_at_vertex(hessian, inverse)
    return _is_curved(hessian, inverse) and _is_accurate(hessian, jacobian, inverse, vectors)


@inner
def _is_curved(hessian: Array, inverse: Array) -> bool:
    """Whether the least curvature is more than rounding. Cholesky's pivots can be sound for a singular matrix."""
    amplification = 0.0
    for i in range(len(hessian)):
        amplification += abs(hessian[i, i]) * inverse[i, i]
    return bool(amplification < _MAX_AMPLIFICATION)


@inner
def _clear_at_vertex(hessian: Array, inverse: Array) -> None:
    """No force moves a vertex, and in an LP no limit moves its multipliers. The subtraction left rounding there."""
    size, linear = len(hessian), True
    for i in range(size):
        clear(inverse[i], size)
        linear &= largest(hessian[i], size) == 0
    for i in range(size if linear else 0):
        clear(inverse[size + i, size:], size)


@inner
def _multiply_out(whitening: Array, held: Array, penalties: Array, inverse: Array) -> None:
    size = len(whitening)
    for i in range(size + len(held)):
        clear(inverse[i], i + 1)
        if i < size:
            add_rows(inverse[i], 1.0, whitening[i:, i], whitening[i:], i + 1, 0)
        else:
            inverse[i, i] = penalties[i - size]
        add_rows(inverse[i], -1.0, held[:, i], held, i + 1, 0)
    for i in range(size + len(held)):
        for j in range(i):
            inverse[j, i] = inverse[i, j]


@inner
def _is_accurate(hessian: Array, jacobian: Array, inverse: Array, vectors: Array) -> bool:
    """Solve for one arbitrary right side, to see whether the subtraction lost digits."""
    (count, size), stiffest = jacobian.shape, largest_diagonal(hessian) or 1.0
    wanted, x, terms = vectors[-3], vectors[-2], vectors[-1]
    for i in range(size + count):
        if i < size:
            unit = np.sqrt(abs(hessian[i, i]) + 1e-12 * stiffest)
        else:
            unit = largest(jacobian[i - size], size) / np.sqrt(stiffest)
        wanted[i] = (0.5 + 0.618034 * i - int(0.618034 * i)) * unit
    multiply(x, inverse, size + count, wanted, size + count, False)
    for i in range(size + count):
        row = hessian[i] if i < size else jacobian[i - size]
        wanted[i], terms[i] = wanted[i] - dot(row, x, size), weigh(row, x, size)[0]
    for j in range(count):
        add_multiple(wanted, -x[size + j], jacobian[j], size)
        add_sizes(terms, x[size + j], jacobian[j], size)
    error = 0.0
    for i in range(size + count):
        error += abs(wanted[i]) / terms[i]
    return bool(error <= 1e-10 * (size + count))
