"""Linear bijectors, which mix or reorder the columns so that the next coupling splits them differently."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.core.module import check_layer
from karush.plugins.flows.bijectors.base import Bijector
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind


class Permutation(Bijector):
    """z = x[:, order].

    Args:
        features: The number of columns.
        order: Each column's position once. The default reverses the columns.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> flows.Permutation(3).to_latent(np.array([[1.0, 2.0, 3.0]]))[0]
        array([[3., 2., 1.]])
    """

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _check_order(features, range(features)[::-1] if order is None else order)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        order = np.argsort(self.order) if inverse else np.array(self.order)
        return ops.take(columns, order), ops.zeros_like(columns[0])


class LULinear(Bijector):
    """An invertible matrix in LU form: z = P L D U x, from Kingma and Dhariwal, "Glow" (2018).

    L and U are triangular with a unit diagonal, and D = diag(exp(log_scale)), so log |det| = sum(log_scale). It starts
    as the fixed permutation P.

    Args:
        features: The number of columns.
        order: The permutation, as for `Permutation`. The default keeps the order.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> layer = flows.LULinear(2).on_host({"log_scale": np.log([2.0, 3.0])})
        >>> z, log_det = layer.to_latent(np.ones((1, 2)))
        >>> z.round(6), np.exp(log_det).round(6)
        (array([[2., 3.]]), array([6.]))
    """

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _check_order(features, range(features) if order is None else order)
        check_layer(features, features)
        rows = list(self.order)
        below_diagonal = np.tri(features, k=-1)
        identity = np.eye(features)
        # P L and U are `triangles * _free + _fixed`. The factor makes an optimiser's step as large for any width.
        self._free = np.stack([below_diagonal[rows], below_diagonal.T]) * features**-0.5
        self._fixed = np.stack([identity[rows], identity]).astype(np.float32)
        self.add_parameter("triangles", np.zeros((2, features, features)))
        self.add_parameter("log_scale", np.zeros(features))

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        (matrix,), log_det = lu_matrices([self], columns, inverse)
        return matrix @ columns, ops.broadcast_to(log_det, ops.shape(columns)[1:])

    def fused_layer(self) -> FusedLayer | None:
        return FusedLayer(LayerKind.LINEAR, kept=0, weight_count=1)


def lu_matrices(layers: Sequence[LULinear], like: Tensor, inverse: bool) -> tuple[list[Tensor], Tensor]:
    """Each layer's matrix or its inverse, and the sum of their log-determinants, in as few operations as one takes."""
    if not layers:
        return [], 0.0
    triangles = ops.stack([layer.read("triangles", like) for layer in layers])
    log_scale = ops.stack([layer.read("log_scale", like) for layer in layers])
    free = np.stack([layer._free for layer in layers])
    fixed = np.stack([layer._fixed for layer in layers])
    permuted_lower, upper = ops.unstack(triangles * ops.asarray(free, like) + ops.asarray(fixed, like), 1)
    left = permuted_lower * ops.exp(ops.expand_dims(log_scale, 1))
    log_det = ops.sum(log_scale)
    if not inverse:
        return ops.unstack(left @ upper), log_det
    inverse_permutation = ops.asarray(fixed[:, 0].mT, like)
    left_inverse = ops.solve_triangular(inverse_permutation @ left, inverse_permutation, upper=False)
    return ops.unstack(ops.solve_triangular(upper, left_inverse, upper=True)), -log_det


def _check_order(features: int, order: Sequence[int]) -> tuple[int, ...]:
    if sorted(order) != list(range(features)):
        raise InputError(f"order must hold each of 0 to {features - 1} once, but got {order!r}.")
    return tuple(map(int, order))
