"""The top eigenvector of each symmetric matrix by Lanczos's method, with the proof that it is the top one.

If λ I - A + v vᵀ has a Cholesky factor, no eigenvalue lies above λ, and the inverse of that factor is all that the
derivative needs. Together they cost a fraction of a full decomposition. Parlett, "The symmetric eigenvalue problem",
chapter 13. Each matrix is divided by its Frobenius norm, so its eigenvalues lie between -1 and 1.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import (
    add_rows,
    dot,
    inverse_cholesky,
    max_abs,
    multiply,
    orthogonalize,
    set_multiple,
)
from karush.toolkit.jit.kernels import inlined, inner, kernel, run_on_all_cores, with_formula

_MAX_STEPS = 160
_STEPS_BETWEEN_TESTS = 4
_GOAL = 1e-13
"""Lanczos stops at this residual. One step of Newton's method takes it to rounding."""
_MAX_FACTOR_ERROR = 1e-9
"""The factor is found before that step, and is off by the residual over the gap."""
_MAX_ROOT_STEPS = 50
_ABOVE_ALL_EIGENVALUES = 1.01
_ROOT_ROUNDING = 1e-16


class TopEigenvectors(NamedTuple):
    """With a row for each sample. The rest is meaningful only where `least_gap` is positive.

    Attributes:
        vectors: v, of unit length.
        whitening: W, with WᵀW = (λ I - A + v vᵀ)⁻¹ for the divided matrix.
        norms: What each matrix was divided by.
        residuals: The largest entry of A v - λ v.
        least_gap: A bound under the distance to the next eigenvalue.
    """

    vectors: Array
    whitening: Array
    norms: Array
    residuals: Array
    least_gap: Array


class _Tridiagonal(NamedTuple):
    """A in the Lanczos basis, with its top eigenvector."""

    diagonal: Array
    beside: Array
    vector: Array


class _LanczosWorkspace(NamedTuple):
    matrix: Array
    basis: Array
    product: Array
    coordinates: Array
    scratch: Array
    unit_weight: Array


def find_top_eigenvectors(matrices: Array) -> TopEigenvectors:
    """For the symmetric part of each matrix."""
    samples, size, _ = matrices.shape
    found = TopEigenvectors(np.zeros((samples, size)), np.empty(matrices.shape), *np.zeros((3, samples)))
    start = np.sin(np.arange(1, size + 1) ** 2)  # It follows no pattern that a matrix is likely to share.
    steps = min(size, _MAX_STEPS)

    def solve_range(first: int, last: int) -> None:
        basis = np.empty((steps, size))
        basis[0] = start / np.linalg.norm(start)
        product, coordinates, scratch = np.empty((3, size))
        work = _LanczosWorkspace(np.empty((size, size)), basis, product, coordinates, scratch, np.ones(1))
        _solve_range(first, last, matrices, found, _Tridiagonal(*np.empty((3, steps))), work)

    run_on_all_cores(solve_range, samples, size**2 * (size + steps))
    return found


@kernel
def _solve_range(
    first: int, last: int, matrices: Array, out: TopEigenvectors, small: _Tridiagonal, work: _LanczosWorkspace
) -> None:
    size = matrices.shape[1]
    for b in range(first, last):
        out.norms[b] = _load_symmetric_part(matrices[b], work.matrix)
        if not 0 < out.norms[b] < np.inf:
            continue
        v = out.vectors[b]
        whitening = out.whitening[b]
        steps = _run_lanczos(small, work)
        add_rows(v, 1.0, small.vector[:steps], work.basis, size, 0)
        _shift_to_eigenvalue(work.matrix, v, work.product)
        if not inverse_cholesky(work.matrix, out.vectors[b : b + 1], work.unit_weight, 0.0, 0.0, whitening):
            continue
        inverse_trace = 0.0
        for i in range(size):
            inverse_trace += dot(whitening[i], whitening[i], size)
        multiply(work.product, work.matrix, size, v, size, False)
        if max_abs(work.product, size) * inverse_trace <= _MAX_FACTOR_ERROR:
            multiply(work.scratch, whitening, size, work.product, size, True)
            add_rows(v, -1.0, work.scratch, whitening, size, size)
            set_multiple(v, 1 / np.sqrt(dot(v, v, size)), v, size)
            multiply(work.product, work.matrix, size, v, size, False)
            out.residuals[b] = max_abs(work.product, size)
            out.least_gap[b] = 1 / inverse_trace


@inner
def _load_symmetric_part(given: Array, matrix: Array) -> float:
    """Write it into `matrix`, divided by its norm, and return that."""
    size = len(given)
    square = 0.0
    for i in range(size):
        set_multiple(matrix[i], 0.5, given[i], size)
        _add_half(matrix[i], given[:, i])
        square += dot(matrix[i], matrix[i], size)
    norm = float(np.sqrt(square))
    for i in range(size):
        set_multiple(matrix[i], 1 / norm, matrix[i], size)
    return norm


def _half_formula(row: Array, column: Array) -> None:
    row += column / 2


@inlined
@with_formula(_half_formula)
def _add_half(row: Array, column: Array) -> None:
    """`add_multiple` takes only contiguous vectors."""
    for j in range(len(row)):
        row[j] += column[j] / 2


@inner
def _shift_to_eigenvalue(matrix: Array, v: Array, product: Array) -> None:
    """Turn A into λ I - A, where λ is the Rayleigh quotient of v."""
    size = len(v)
    multiply(product, matrix, size, v, size, False)
    value = dot(v, product, size) / dot(v, v, size)
    for i in range(size):
        set_multiple(matrix[i], -1.0, matrix[i], size)
        matrix[i, i] += value


@inner
def _run_lanczos(small: _Tridiagonal, work: _LanczosWorkspace) -> int:
    """Extend the basis from its first row until the top eigenvector lies in it, and count its rows."""
    most, size = work.basis.shape
    for count in range(1, most + 1):
        multiply(work.product, work.matrix, size, work.basis[count - 1], size, False)
        length = orthogonalize(work.product, work.basis, count, work.coordinates, work.scratch)
        small.diagonal[count - 1] = work.coordinates[count - 1]
        small.beside[count - 1] = length
        if length == 0 or count == most or count % _STEPS_BETWEEN_TESTS == 0:
            _solve_tridiagonal(small, count)
            if count == most or not length * small.vector[count - 1] > _GOAL:
                return count
        set_multiple(work.basis[count], 1 / length, work.product, size)
    return int(most)


@inner
def _solve_tridiagonal(small: _Tridiagonal, count: int) -> None:
    """Laguerre's method falls to the top eigenvalue from above. The pivots there give its vector."""
    value = _ABOVE_ALL_EIGENVALUES
    pivots = small.vector
    for _ in range(_MAX_ROOT_STEPS):
        step = _laguerre_step(small, count, value, pivots)
        if not step > _ROOT_ROUNDING:
            break
        value -= step
    small.vector[0] = 1.0
    for i in range(1, count):
        small.vector[i] = small.beside[i - 1] * small.vector[i - 1] / pivots[i]
    set_multiple(small.vector, 1 / np.sqrt(dot(small.vector, small.vector, count)), small.vector, count)


@inner
def _laguerre_step(small: _Tridiagonal, count: int, value: float, pivots: Array) -> float:
    """The determinant of value I - T is the product of the `pivots`, which are found from the last row up."""
    log_slope = 0.0  # The first derivative of the determinant's logarithm, and minus the second.
    log_curvature = 0.0
    slope = 0.0  # The derivatives of the pivot below, as shares of it.
    curvature = 0.0
    for i in range(count - 1, -1, -1):
        coupling = small.beside[i] ** 2 / pivots[i + 1] if i + 1 < count else 0.0
        pivots[i] = value - small.diagonal[i] - coupling
        curvature = coupling * (curvature - 2 * slope**2) / pivots[i]
        slope = (1 + coupling * slope) / pivots[i]
        log_slope += slope
        log_curvature += slope**2 - curvature
    if not pivots[0] > 0:
        return 0.0
    spread = (count - 1) * (count * log_curvature - log_slope**2)
    return float(count / (log_slope + np.sqrt(max(spread, 0.0))))
