"""Weighted least squares, solved by a QR factorisation and differentiated through the normal equations."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.kkt.tolerances import TINY
from karush.toolkit.nodes import (
    FLOAT32_ROUNDING,
    ClosedFormNode,
    Equation,
    ForwardResult,
    Shape,
    solve_by_inverse,
    vecmat,
)

_RANK_TOLERANCE = 1e-12
"""A smaller singular value of a float64 matrix with columns of unit length is rounding."""


class LeastSquares(ClosedFormNode):
    """argmin over u of sum(weights * (A u - b)²) + ridge |u|².

    Call it as `LeastSquares()(A, b, weights)`, with the shapes (rows, n), (rows,) and (rows,) after any batch axes.
    `weights` is optional. If the minimiser is not unique, the one of least norm is returned, and flagged as degenerate.

    Args:
        ridge: The weight of the L2 penalty.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.LeastSquares()([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0]).round(6)
        array([1., 2.])
    """

    input_ranks = (2, 1, 1)

    def __init__(self, ridge: float = 0.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("ridge", ridge, or_zero=True)
        self.ridge = ridge

    def value_shape(self, A: Shape, b: Shape, weights: Shape | None) -> Shape:
        rows, size = A
        if not rows * size or b != (rows,) or weights not in (None, b):
            shapes = [A, b] if weights is None else [A, b, weights]
            raise InputError(f"b and weights need an entry for each row of A, but the shapes are {shapes}.")
        return (size,)

    def saved_shapes(self, A: Shape, b: Shape, weights: Shape | None) -> Sequence[Shape]:
        return [(A[1], A[1])]

    def forward(self, A: Array, b: Array, weights: Array | None = None) -> ForwardResult:
        weights = np.ones_like(b) if weights is None else weights
        if (weights < 0).any():
            sample = np.argwhere(weights < 0)[0, 0]
            raise InputError(f"weights must not be negative, but sample {sample} has one that is.")
        samples, rows, size = A.shape
        # The triangle of a QR factorisation of [A b] holds all that matters, and does not square the condition number.
        augmented = np.zeros((samples, rows + size, size + 1))
        augmented[:, :rows, :size] = A
        augmented[:, :rows, size] = b
        augmented[:, :rows] *= np.sqrt(weights)[..., None]
        augmented[:, rows:, :size] = np.sqrt(self.ridge) * np.eye(size)
        finite = np.isfinite(augmented).all(axis=(1, 2))
        augmented[~finite] = 0
        triangle = np.asarray(np.linalg.qr(augmented, mode="r"))[:, :size]

        tolerance = FLOAT32_ROUNDING if "A" in self.low_precision and not self.ridge else _RANK_TOLERANCE
        inverse, unique = _pseudo_inverse(triangle[..., :size], tolerance)
        u = vecmat(triangle[..., size], inverse.mT)
        gradient = vecmat(weights * (vecmat(u, A.mT) - b), A) + self.ridge * u
        sizes = np.abs(A)
        terms = vecmat(weights * (vecmat(np.abs(u), sizes.mT) + np.abs(b)), sizes) + self.ridge * np.abs(u)
        residual = (np.abs(gradient) / (terms + TINY)).max(axis=1)
        code = np.select([~finite, ~unique], [Status.NOT_FINITE, Status.DEGENERATE], Status.OPTIMAL)
        return ForwardResult(u, code, residual, saved=[inverse @ inverse.mT])

    def vjp(
        self, A: Tensor, b: Tensor, weights: Tensor | None, u: Tensor, normal_inverse: Tensor, cotangent: Tensor
    ) -> list[Tensor]:
        """Where w solves the normal equations for the cotangent, each gradient is that of -wᵀ Aᵀ W (A u - b)."""
        weights = ops.ones_like(b) if weights is None else weights
        equation = Equation(get_backend(u), self._normal_equations, solve_by_inverse)
        w = equation.root(vecmat(cotangent, normal_inverse), [normal_inverse], [A, weights, cotangent])
        errors = vecmat(u, ops.matrix_transpose(A)) - b
        images = vecmat(w, ops.matrix_transpose(A))
        of_matrix = ops.matmul(ops.stack([weights * errors, weights * images], 2), -ops.stack([w, u], 1))
        return [of_matrix, weights * images, -errors * images]

    def _normal_equations(self, w: Tensor, A: Tensor, weights: Tensor, right: Tensor) -> Tensor:
        return vecmat(weights * vecmat(w, ops.matrix_transpose(A)), A) + float(self.ridge) * w - right


def _pseudo_inverse(triangles: Array, tolerance: float) -> tuple[Array, Array]:
    """Each triangle's pseudo-inverse, and whether it has full rank, which is judged on columns of unit length."""
    lengths = np.linalg.norm(triangles, axis=1, keepdims=True)
    lengths[lengths == 0] = 1
    scaled = triangles / lengths
    full_rank = (np.abs(np.einsum("bii->bi", scaled)) > tolerance).all(axis=1)
    inverse = np.linalg.inv(np.where(full_rank[:, None, None], scaled, np.eye(scaled.shape[1])))
    # This bounds the least singular value from below, so most samples need no SVD.
    full_rank &= np.linalg.norm(inverse, axis=(1, 2)) * tolerance < 1
    inverse /= lengths.mT
    for sample in np.flatnonzero(~full_rank):
        left, singular, right = np.linalg.svd(scaled[sample])
        kept = singular > tolerance
        directions = (right / lengths[sample]).T
        any_inverse = directions[:, kept] / singular[kept] @ left[:, kept].T
        # The answer of least norm, in the caller's units, has no part in the null space.
        null_space = np.linalg.qr(directions[:, ~kept])[0]
        inverse[sample] = any_inverse - null_space @ (null_space.T @ any_inverse)
        full_rank[sample] = kept.all()
    return inverse, full_rank
