"""Bijectors that mix or reorder columns."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.plugins.flows.bijectors.layers import Bijector


class Permutation(Bijector):
    """z = x[:, order]. The default reverses the columns."""

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _checked(features, range(features)[::-1] if order is None else order)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        order = np.argsort(self.order) if inverse else np.array(self.order)
        return ops.take(columns, order), ops.zeros_like(columns[0])


class LULinear(Bijector):
    """z = P L D U x, from Kingma and Dhariwal, "Glow" (2018). It starts as P, the permutation given by `order`.

    L and U are triangular with a unit diagonal, and D = diag(exp(log_scale)), so log |det| = sum(log_scale).
    """

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _checked(features, range(features) if order is None else order)
        rows, below, identity = list(self.order), np.tri(features, k=-1), np.eye(features)
        # The scale keeps the size of an optimiser's step, as a map, the same for any width.
        self._free = np.stack([below[rows], below.T]) * features**-0.5
        self._fixed = np.stack([identity[rows], identity]).astype(np.float32)
        self.add_parameter("triangles", np.zeros((2, features, features)))
        self.add_parameter("log_scale", np.zeros(features))

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        (matrix,), log_det = lu_matrices([self], columns, inverse)
        return matrix @ columns, ops.broadcast_to(log_det, ops.shape(columns)[1:])


def lu_matrices(layers: Sequence[LULinear], like: Tensor, inverse: bool) -> tuple[list[Tensor], Tensor]:
    """Each layer's matrix, and the sum of their log-determinants. Several cost as few operations as one."""
    triangles, log_scale = (
        ops.stack([each.read(name, like) for each in layers]) for name in ("triangles", "log_scale")
    )
    free = ops.asarray(np.stack([each._free for each in layers]), like)
    fixed = np.stack([each._fixed for each in layers])
    left, upper = ops.unstack(triangles * free + ops.asarray(fixed, like), 1)
    left, log_det = left * ops.exp(ops.expand_dims(log_scale, 1)), ops.sum(log_scale)
    if not inverse:
        return ops.unstack(left @ upper), log_det
    unshuffle = ops.asarray(fixed[:, 0].mT, like)
    left_inverse = ops.solve_triangular(unshuffle @ left, unshuffle, upper=False)
    return ops.unstack(ops.solve_triangular(upper, left_inverse, upper=True)), -log_det


def _checked(features: int, order: Sequence[int]) -> tuple[int, ...]:
    if sorted(order) != list(range(features)):
        raise InputError(f"order must hold each of 0 to {features - 1} once, but got {order!r}.")
    return tuple(map(int, order))
