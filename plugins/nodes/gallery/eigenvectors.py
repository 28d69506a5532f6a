"""The leading eigenvectors of a symmetric matrix, and their derivative.

From A v = λ v and |v| = 1 follows dv = (λ I - A)⁺ dA v. That needs a gap only around the eigenvalues that were asked
for, whereas a framework's `eigh` gives NaN if any two are equal, as the zeros of a matrix of low rank are.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_count
from karush.core.node import Status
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
        size, k = self.value_shape(A.shape[1:])
        matrices = (A + A.mT) / 2
        finite = np.isfinite(matrices).all(axis=(1, 2))
        matrices[~finite] = 0
        rising_values, rising_basis = np.linalg.eigh(matrices)
        values = rising_values[:, ::-1]
        basis = rising_basis[:, :, ::-1]
        vectors, sign_is_tied = _with_fixed_signs(basis[:, :, :k])

        scale = np.abs(values).max(axis=1)[:, None, None]
        scale[scale == 0] = 1
        gaps = values[:, None, :k] - values[:, :, None]
        gaps = np.where(np.eye(size, k, dtype=bool), scale, gaps)
        is_repeated = np.abs(gaps) <= scale * (FLOAT32_ROUNDING if self.low_precision else _SAME_EIGENVALUE)
        residual = np.abs((matrices @ vectors - vectors * values[:, None, :k]) / scale).max(axis=(1, 2))
        is_degenerate = is_repeated.any(axis=(1, 2)) | sign_is_tied
        code = np.select([~finite, is_degenerate], [Status.NOT_FINITE, Status.DEGENERATE], Status.OPTIMAL)
        return ForwardResult(vectors, code, residual, saved=[basis, np.where(is_repeated, 0, 1 / gaps), scale])

    def vjp(
        self, A: Tensor, vectors: Tensor, basis: Tensor, inverse_gaps: Tensor, scale: Tensor, cotangent: Tensor
    ) -> Tensor:
        """For each column v and its cotangent g, the gradient is the symmetric part of w vᵀ, with w = (λ I - A)⁺ g."""
        right = cotangent - vectors * _column_products(vectors, cotangent)
        factors = [basis, inverse_gaps]
        equation = Equation(get_backend(vectors), _shifted_residual, _solve_shifted)
        w = equation.root(_solve_shifted(factors, right, False), factors, [A, vectors, scale, right])
        return _symmetric_part(ops.matmul(w, ops.matrix_transpose(vectors)))

    def multipliers(self, A: Tensor, vectors: Tensor, *_: Tensor) -> Tensor:
        return _column_products(vectors, ops.matmul(A, vectors))[:, 0]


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
    """Those matrices are symmetric, and diagonal in the basis of all eigenvectors."""
    basis, inverse_gaps = factors
    return ops.matmul(basis, inverse_gaps * ops.matmul(ops.matrix_transpose(basis), right))


def _column_products(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, 1, keepdims=True)


def _symmetric_part(matrices: Tensor) -> Tensor:
    return (matrices + ops.matrix_transpose(matrices)) / 2
