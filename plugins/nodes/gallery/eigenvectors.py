"""The leading eigenvectors of a symmetric matrix, and their derivative.

From A v = λ v and |v| = 1 follows dv = (λ I - A)⁺ dA v. That needs a gap only around the eigenvalues that were asked
for, whereas a framework's `eigh` gives NaN if any two are equal, as the zeros of a matrix of low rank are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_count
from karush.core.node import Status
from karush.plugins.nodes.gallery.lanczos import find_top_eigenvectors
from karush.toolkit.jit.kernels import as_kernel_array
from karush.toolkit.nodes import FLOAT32_ROUNDING, ClosedFormNode, Equation, ForwardResult, Shape

_SAME_EIGENVALUE = 1e-10
"""Across a smaller gap, relative to the largest eigenvalue, rounding leaves an eigenvector under six digits."""
_SAME_ENTRY = 1e-9
"""Entries of an eigenvector that differ by less in size tie for fixing its sign."""


class Eigenvectors(ClosedFormNode):
    """The unit eigenvectors of a symmetric matrix (n, n) for its k largest eigenvalues, as columns (n, k).

    They maximise trace(Uᵀ A U) with UᵀU = I. Only the symmetric part of A counts. The columns come in the order of
    falling eigenvalues, which are the multipliers, and each has its entry of largest size positive. For the smallest
    eigenvalues, pass -A. A sample is degenerate if a chosen eigenvalue is repeated, and the derivative then leaves out
    rotations within its eigenspace. It is also degenerate where two entries tie for the sign.

    Args:
        k: The number of eigenvectors, or None for all.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.Eigenvectors(1)([[9.0, 12.0], [12.0, 16.0]]).round(6)
        array([[0.6],
               [0.8]])
    """

    input_ranks = (2,)

    def __init__(self, k: int | None = None, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        if k is not None:
            check_count("k", k)
        self.k = k

    def value_shape(self, A: Shape) -> Shape:
        size = A[0]
        if A[1] != size or size < (self.k or 1):
            raise InputError(f"A must be square, with at least {self.k or 1} rows, but a sample has the shape {A}.")
        return size, self.k or size

    def saved_shapes(self, A: Shape) -> Sequence[Shape]:
        return [A, self.value_shape(A), (1, 1)]

    def forward(self, A: Array) -> ForwardResult:
        _, k = self.value_shape(A.shape[1:])
        same_eigenvalue = FLOAT32_ROUNDING if self.low_precision else _SAME_EIGENVALUE
        found = _find_top(A, same_eigenvalue) if k == 1 else _decompose(A, k, same_eigenvalue)
        vectors, sign_is_tied = _with_fixed_signs(found.vectors)
        code = np.where(sign_is_tied & (found.code == Status.OPTIMAL), Status.DEGENERATE, found.code)
        return ForwardResult(vectors, code, found.residual, saved=[found.basis, found.inverse_gaps, found.scale])

    def vjp(
        self, A: Tensor, vectors: Tensor, basis: Tensor, inverse_gaps: Tensor, scale: Tensor, cotangent: Tensor
    ) -> Tensor:
        """For each column v and its cotangent g, the gradient is the symmetric part of w vᵀ, with w = (λ I - A)⁺ g."""
        right = _across(vectors, cotangent)
        factors = [basis, inverse_gaps]
        equation = Equation(get_backend(vectors), _shifted_residual, _solve_shifted)
        w = equation.root(_solve_shifted(factors, right, False), factors, [A, vectors, scale, right])
        return _symmetric_product(w, vectors)

    def vjp_on_host(
        self, A: Array, vectors: Array, basis: Array, inverse_gaps: Array, scale: Array, cotangent: Array
    ) -> Array:
        w = _solve_shifted([basis, inverse_gaps], _across(vectors, cotangent), False)
        gradient: Array = _symmetric_product(w, vectors)
        return gradient

    def multipliers(self, A: Tensor, vectors: Tensor, *_: Tensor) -> Tensor:
        return _column_products(vectors, ops.matmul(A, vectors))[:, 0]


class _Spectrum(NamedTuple):
    """For each column v, `basis` and `inverse_gaps` give (λ I - A + scale v vᵀ)⁺ = basisᵀ diag(inverse_gaps) basis."""

    vectors: Array
    code: Array
    residual: Array
    basis: Array
    inverse_gaps: Array
    scale: Array


def _find_top(A: Array, same_eigenvalue: float) -> _Spectrum:
    """By Lanczos's method. Only the samples for which that proves no gap are decomposed."""
    top = find_top_eigenvectors(as_kernel_array(A))
    scale = top.norms[:, None, None]
    inverse_gaps = np.ones((*A.shape[:2], 1)) / scale
    code = np.full(len(A), Status.OPTIMAL.value)
    found = _Spectrum(top.vectors[..., None], code, top.residuals, top.whitening, inverse_gaps, scale)
    (unproven,) = (top.least_gap <= same_eigenvalue).nonzero()
    if len(unproven):
        for whole, part in zip(found, _decompose(A[unproven], 1, same_eigenvalue), strict=True):
            whole[unproven] = part
    return found


def _decompose(A: Array, k: int, same_eigenvalue: float) -> _Spectrum:
    matrices = (A + A.mT) / 2
    finite = np.isfinite(matrices).all(axis=(1, 2))
    matrices[~finite] = 0
    rising_values, rising_basis = np.linalg.eigh(matrices)
    values = rising_values[:, ::-1]
    basis = rising_basis[:, :, ::-1]
    vectors = basis[:, :, :k]

    scale = np.abs(values).max(axis=1)[:, None, None]
    scale[scale == 0] = 1
    gaps = values[:, None, :k] - values[:, :, None]
    gaps = np.where(np.eye(A.shape[1], k, dtype=bool), scale, gaps)
    is_repeated = np.abs(gaps) <= scale * same_eigenvalue
    residual = np.abs((matrices @ vectors - vectors * values[:, None, :k]) / scale).max(axis=(1, 2))
    code = np.select([~finite, is_repeated.any(axis=(1, 2))], [Status.NOT_FINITE, Status.DEGENERATE], Status.OPTIMAL)
    return _Spectrum(vectors, code, residual, basis.mT, np.where(is_repeated, 0, 1 / gaps), scale)


def _with_fixed_signs(vectors: Array) -> tuple[Array, Array]:
    """The columns with the first of their largest entries positive, and whether a sample has a negative one too."""
    sizes = np.abs(vectors)
    is_largest = sizes >= sizes.max(axis=1, keepdims=True) - _SAME_ENTRY
    signed = vectors * np.sign(np.take_along_axis(vectors, is_largest.argmax(axis=1, keepdims=True), axis=1))
    return signed, (is_largest & (signed < 0)).any(axis=(1, 2))


def _shifted_residual(w: Tensor, A: Tensor, vectors: Tensor, scale: Tensor, right: Tensor) -> Tensor:
    """(λ I - A + scale v vᵀ) w - right, for each column. The last term makes the matrix regular, and keeps w ⊥ v."""
    matrices = _symmetric_part(A)
    values = _column_products(vectors, ops.matmul(matrices, vectors))
    return values * w - ops.matmul(matrices, w) + scale * vectors * _column_products(vectors, w) - right


def _solve_shifted(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """Those matrices are symmetric, and `_Spectrum` has their inverses."""
    basis, inverse_gaps = factors
    return ops.matmul(ops.matrix_transpose(basis), inverse_gaps * ops.matmul(basis, right))


def _across(vectors: Tensor, cotangent: Tensor) -> Tensor:
    """Each column of the cotangent, without its part along that of `vectors`."""
    return cotangent - vectors * _column_products(vectors, cotangent)


def _symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """The symmetric part of a bᵀ, as one product."""
    return ops.matmul(ops.concat([a, b], -1) / 2, ops.matrix_transpose(ops.concat([b, a], -1)))


def _column_products(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, 1, keepdims=True)


def _symmetric_part(matrices: Tensor) -> Tensor:
    return (matrices + ops.matrix_transpose(matrices)) / 2
