"""Weighted least squares."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.kkt.rounding import ROUNDING
from karush.toolkit.nodes.batching import Batch, Inputs
from karush.toolkit.nodes.host_node import Attached, HostNode, Plan
from karush.toolkit.nodes.implicit import Equation, solve_by_inverse, times

_RANK_TOLERANCE = 1e-12


class LeastSquares(HostNode):
    """argmin of sum(weights * (A u - b)²) + ridge |u|², for A (rows, n), and b and weights (rows,).

    Call it as `LeastSquares()(A, b, weights)`, where `weights` is optional. If the minimiser is not unique, the one
    of least norm is returned, and flagged as degenerate.
    """

    def __init__(self, ridge: float = 0.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("ridge", ridge, or_zero=True)
        self.ridge = ridge

    def arguments(self, A: Any, b: Any, weights: Any = None) -> tuple[Inputs, dict[str, Any]]:
        return {"A": (A, 2), "b": (b, 1)} | ({} if weights is None else {"weights": (weights, 1)}), {}

    def plan(self, batch: Batch) -> Plan:
        (rows, size), *vectors = batch.sample_shapes
        if not rows * size or set(vectors) != {(rows,)}:
            raise InputError(
                f"b and weights need an entry for each row of A, but the shapes are {batch.sample_shapes}."
            )
        equation = Equation(batch.backend, partial(_gradient, float(self.ridge)), solve_by_inverse)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            return equation.root(found[0], found[1:], [ops.astype(x, "float64") for x in inputs]), None

        findings = [((size,), "float64"), ((size, size), "float64")]
        tolerance = ROUNDING if "A" in batch.rounded and not self.ridge else _RANK_TOLERANCE
        return Plan(batch.inputs, partial(_find, float(self.ridge), tolerance), findings, attach)


def _gradient(ridge: float, u: Tensor, matrix: Tensor, target: Tensor, weights: Tensor = 1.0) -> Tensor:
    return times(weights * (times(u, ops.matrix_transpose(matrix)) - target), matrix) + ridge * u


def _find(ridge: float, tolerance: float, matrix: Array, target: Array, weights: Array | None = None) -> list[Array]:
    weights = np.ones_like(target[:1]) if weights is None else weights
    if (weights < 0).any():
        raise InputError(f"weights must not be negative, but sample {np.argwhere(weights < 0)[0, 0]} has one that is.")
    samples, (rows, size) = max(len(matrix), len(target), len(weights)), matrix.shape[1:]
    # The triangle of a QR factorisation of [A b] holds all that matters, and does not square the condition number.
    table = np.zeros((samples, rows + size, size + 1))
    table[:, :rows, :size], table[:, :rows, size] = matrix, target
    table[:, :rows] *= np.sqrt(weights)[..., None]
    table[:, rows:, :size] = np.sqrt(ridge) * np.eye(size)
    finite = np.isfinite(table).all(axis=(1, 2))
    table[~finite] = 0
    triangle = np.asarray(np.linalg.qr(table, mode="r"))[:, :size]
    root, unique = _pseudo_inverse(triangle[..., :size], tolerance)
    u = times(triangle[..., size], root.mT)
    terms = times(weights * (times(np.abs(u), np.abs(matrix).mT) + np.abs(target)), np.abs(matrix)) + ridge * np.abs(u)
    residual = (np.abs(_gradient(ridge, u, matrix, target, weights)) / (terms + 1e-300)).max(axis=1)
    return [np.where(finite, ~unique, Status.NOT_FINITE), residual, u, root @ root.mT]


def _pseudo_inverse(triangles: Array, tolerance: float) -> tuple[Array, Array]:
    """The rank is judged on columns of unit length, so that their units do not matter."""
    lengths = np.linalg.norm(triangles, axis=1, keepdims=True)
    lengths[lengths == 0] = 1
    scaled = triangles / lengths
    unique = (np.abs(np.einsum("bii->bi", scaled)) > tolerance).all(axis=1)
    inverse = np.linalg.inv(np.where(unique[:, None, None], scaled, np.eye(scaled.shape[1])))
    # This bounds the least singular value from below, which spares most samples the decomposition.
    unique &= np.linalg.norm(inverse, axis=(1, 2)) * tolerance < 1
    inverse /= lengths.mT
    for sample in np.flatnonzero(~unique):
        left, singular, right = np.linalg.svd(scaled[sample])
        kept, directions = singular > tolerance, (right / lengths[sample]).T
        flat, root = np.linalg.qr(directions[:, ~kept])[0], directions[:, kept] / singular[kept] @ left[:, kept].T
        inverse[sample], unique[sample] = root - flat @ (flat.T @ root), kept.all()
    return inverse, unique
