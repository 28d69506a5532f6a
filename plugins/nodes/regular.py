"""The inverse of the KKT matrix at a regular minimum, where one Cholesky factorisation also proves the curvature.

With H + Jᵀ diag(p) J = L Lᵀ and J L⁻ᵀ = C B for a triangular C and orthonormal rows B, the inverse of
[[H, Jᵀ], [J, 0]] is [W 0]ᵀ[W 0] - [B W, -C⁻¹]ᵀ[B W, -C⁻¹] + diag(0, p), where W = L⁻¹.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.node_solvers.compiled import (
    add_multiple,
    clear,
    dot,
    factor,
    inner,
    invert_triangle,
    kernel,
    largest,
    largest_diagonal,
    orthogonalize,
    scale,
    set_multiple,
)
from karush.plugins.node_solvers.residual import TOLERANCE, measure, pull, weigh

LOOSE, WEAK, FIRM = range(3)
"""A constraint has slack, or is tight with a zero multiplier, or is held by its multiplier."""


@kernel
def classify_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in each sample's residual, the size of the terms in its gradient, and the role of each constraint."""
    u, multipliers, g, c, jacobians, hessians, equalities, residuals, forces, roles = batch
    scales, scratch = np.empty(c.shape[1]), np.empty((2, u.shape[1]))
    for b in range(first, last):
        jacobian, hessian = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        residuals[b] = measure(
            u[b], multipliers[b], g[b], c[b], jacobian, hessian, equalities, forces[b], scales, scratch
        )
        for j in range(len(scales) if residuals[b] <= TOLERANCE else 0):
            if j < equalities or -c[b, j] <= TOLERANCE * scales[j]:
                firm = j < equalities or pull(multipliers[b, j], jacobian[j], forces[b]) > TOLERANCE
                roles[b, j] = FIRM if firm else WEAK


@kernel
def invert_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in the inverse for each sample marked `regular`, and unmark those that turn out not to be."""
    jacobians, hessians, roles, regular, inverses = batch
    size, width = hessians.shape[1], inverses.shape[1]
    square, wide, vectors = np.empty((4, size, size)), np.empty((2, width, width)), np.empty((4, width))
    for b in range(first, last):
        hessian, inverse = hessians[b % len(hessians)], inverses[b]
        count = _gather(jacobians[b % len(jacobians)], roles[b], square[0]) if regular[b] else -1
        jacobian, penalties, regular[b] = square[0, :count], vectors[0, :count], False
        for weight in (0.0, 1.0, 1e3):
            if count >= 0 and _factor(hessian, jacobian, weight, penalties, square, wide):
                np.dot(wide[0, : size + count].T, wide[1, : size + count], inverse)
                if _complete(hessian, jacobian, penalties, inverse, vectors):
                    regular[b] = True
                    break


@inner
def _gather(jacobian: Array, roles: Array, firm: Array) -> int:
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
def _factor(hessian: Array, jacobian: Array, weight: float, penalties: Array, square: Array, wide: Array) -> bool:
    """Write [[W, 0], [B W, -C⁻¹]] into wide[0], and the same with its last rows negated into wide[1]."""
    (count, size), lower, basis, triangle, both = jacobian.shape, square[1], square[2], square[3], wide[0]
    for j in range(count):
        penalties[j] = (
            weight * (largest_diagonal(hessian) or 1.0) / dot(jacobian[j], jacobian[j], size) if weight else 0.0
        )
    if not factor(hessian, jacobian, penalties, 0.0, 0.0, lower):
        return False
    for i in range(size + count):
        clear(both[i])
    invert_triangle(lower, size, both)
    for j in range(count):
        for i in range(size):
            basis[j, i] = dot(both[i], jacobian[j], i + 1)
        length = np.sqrt(dot(basis[j], basis[j], size))
        triangle[j, j] = orthogonalize(basis[j], basis, j, triangle[j])
        if not triangle[j, j] > 1e-7 * length:
            return False
        scale(basis[j], 1 / triangle[j, j], size)
        row = both[size + j]
        for i in range(size):
            add_multiple(row, basis[j, i], both[i], i + 1)
        for i in range(j):
            add_multiple(row[size:], -triangle[j, i], both[size + i, size:], i + 1)
        row[size + j] = -1.0
        scale(row[size:], 1 / triangle[j, j], j + 1)
    for i in range(size + count):
        set_multiple(wide[1, i], 1.0 if i < size else -1.0, both[i], len(both))
    return True


@inner
def _complete(hessian: Array, jacobian: Array, penalties: Array, inverse: Array, vectors: Array) -> bool:
    """Add the penalties, and solve for one arbitrary right side to see whether the subtraction lost digits."""
    (count, size), stiffest = jacobian.shape, largest_diagonal(hessian) or 1.0
    wanted, x, terms = vectors[1], vectors[2], vectors[3]
    for i in range(size + count):
        if i < size:
            unit = np.sqrt(abs(hessian[i, i]) + 1e-12 * stiffest)
        else:
            unit = largest(jacobian[i - size]) / np.sqrt(stiffest)
            inverse[i, i] += penalties[i - size]
        wanted[i], terms[i] = (0.5 + 0.618034 * i - int(0.618034 * i)) * unit, 0.0
    for i in range(size + count):
        x[i] = dot(inverse[i], wanted, size + count)
    for i in range(size + count):
        row = hessian[i] if i < size else jacobian[i - size]
        wanted[i] -= dot(row, x, size)
        terms[i] += weigh(row, x[:size])[0]
        for k in range(size if i >= size else 0):
            wanted[k] -= row[k] * x[i]
            terms[k] += abs(row[k] * x[i])
    error = 0.0
    for i in range(size + count):
        error += abs(wanted[i]) / terms[i]
    return bool(error <= 1e-10 * (size + count))
