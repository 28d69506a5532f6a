"""The inverse of the KKT matrix at a regular minimum, where one Cholesky factorisation also proves the curvature.

With H + Jᵀ diag(p) J = L Lᵀ and J L⁻ᵀ = C B for a triangular C and orthonormal rows B, the inverse of
[[H, Jᵀ], [J, 0]] is [W 0]ᵀ[W 0] - [B W, -C⁻¹]ᵀ[B W, -C⁻¹] + diag(0, p), where W = L⁻¹.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.node_solvers.compiled import (
    add_multiple,
    dot,
    factor,
    forward_substitute,
    invert_triangle,
    kernel,
    largest,
    orthogonalize,
    set_multiple,
)
from karush.plugins.node_solvers.residual import TOLERANCE, measure, pull

LOOSE, WEAK, FIRM = range(3)
"""A constraint has slack, or is tight with a zero multiplier, or is held by its multiplier."""


@kernel
def classify_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in each sample's residual, the size of the terms in its gradient, and the role of each constraint."""
    u, multipliers, g, c, jacobians, hessians, equalities, residuals, forces, roles = batch
    scales = np.empty(c.shape[1])
    for b in range(first, last):
        jacobian, hessian = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        residuals[b] = measure(u[b], multipliers[b], g[b], c[b], jacobian, hessian, equalities, forces[b], scales)
        for j in range(len(scales) if residuals[b] <= TOLERANCE else 0):
            if j < equalities or -c[b, j] <= TOLERANCE * scales[j]:
                firm = j < equalities or pull(multipliers[b, j], jacobian[j], forces[b]) > TOLERANCE
                roles[b, j] = FIRM if firm else WEAK


@kernel
def invert_batch(first: int, last: int, *batch: Any) -> None:
    """Fill in the inverse for each sample marked `regular`, and unmark those that turn out not to be."""
    jacobians, hessians, roles, regular, inverses = batch
    size = hessians.shape[1]
    lower, active = np.empty((size, size)), np.empty((size, size))
    for b in range(first, last):
        count = 0
        for j in range(roles.shape[1]):
            if roles[b, j] == FIRM and count < size:
                set_multiple(active[count], 1.0, jacobians[b % len(jacobians), j], size)
                count += 1
            elif roles[b, j] != LOOSE:
                regular[b] = False
        regular[b] = regular[b] and _invert(hessians[b % len(hessians)], active[:count], lower, inverses[b])


@kernel
def _invert(hessian: Array, jacobian: Array, lower: Array, inverse: Array) -> bool:
    scale, penalties = largest(hessian.reshape(-1)) or 1.0, np.empty(len(jacobian))
    for weight in (0.0, 1.0, 1e3):
        for j in range(len(jacobian)):
            penalties[j] = weight * scale / dot(jacobian[j], jacobian[j], len(hessian))
        factored = factor(hessian, jacobian, penalties, 0.0, 0.0, lower)
        if factored and _assemble(lower, jacobian, penalties, inverse) and _accurate(hessian, jacobian, inverse, scale):
            return True
    return False


@kernel
def _assemble(lower: Array, jacobian: Array, penalties: Array, inverse: Array) -> bool:
    count, size = jacobian.shape
    basis, triangle = jacobian.copy(), np.empty((count, count))
    for j in range(count):
        forward_substitute(lower, basis[j], size)
        length = np.sqrt(dot(basis[j], basis[j], size))
        triangle[j, j] = orthogonalize(basis[j], basis, j, triangle[j])
        if triangle[j, j] <= 1e-7 * length:
            return False
        set_multiple(basis[j], 1 / triangle[j, j], basis[j], size)
    whitener, coupling = invert_triangle(lower, size), invert_triangle(triangle, count)
    projected = np.dot(basis, whitener)
    left, right = np.zeros((size + count, len(inverse))), np.zeros((size + count, len(inverse)))
    for i in range(size + count):
        set_multiple(right[i], 1.0, whitener[i] if i < size else projected[i - size], size)
        if i >= size:
            set_multiple(right[i, size:], -1.0, coupling[i - size], count)
        set_multiple(left[i], 1.0 if i < size else -1.0, right[i], size + count)
    np.dot(left.T, right, inverse)
    for j in range(count):
        inverse[size + j, size + j] += penalties[j]
    return True


@kernel
def _accurate(hessian: Array, jacobian: Array, inverse: Array, scale: float) -> bool:
    """Solve for one arbitrary right side, which shows whether the subtraction in the inverse lost digits."""
    count, size = jacobian.shape
    wanted, x, terms = np.empty(size + count), np.empty(size + count), np.zeros(size + count)
    for i in range(size + count):
        unit = np.sqrt(abs(hessian[i, i]) + 1e-12 * scale) if i < size else largest(jacobian[i - size]) / np.sqrt(scale)
        wanted[i] = (0.5 + (0.618034 * i) % 1) * unit
    for i in range(size + count):
        x[i] = dot(inverse[i], wanted, size + count)
    for i in range(size + count):
        row = hessian[i] if i < size else jacobian[i - size]
        wanted[i] -= dot(row, x, size)
        for k in range(size):
            terms[i] += abs(row[k] * x[k])
            terms[k] += abs(row[k] * x[i]) if i >= size else 0.0
        if i >= size:
            add_multiple(wanted, -x[i], row, size)
    error = 0.0
    for i in range(size + count):
        error += abs(wanted[i]) / terms[i]
    return error <= 1e-10 * (size + count)
