"""Bijectors that mix or reorder columns."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.plugins.flows.layers import Bijector


class Permutation(Bijector):
    """z = x[:, order]. The default reverses the columns."""

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _checked(features, range(features)[::-1] if order is None else order)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        order = np.argsort(self.order) if inverse else np.array(self.order)
        return ops.take(columns, order), ops.zeros_like(columns[0])


class LULinear(Bijector):
    """z = P L U x, from Kingma and Dhariwal, "Glow" (2018). It starts as the fixed permutation P, given by `order`.

    One matrix holds both triangles. L and U share its diagonal d as exp(d), so log |det| = 2 sum(d).
    """

    def __init__(self, features: int, order: Sequence[int] | None = None) -> None:
        super().__init__(features)
        self.order = _checked(features, range(features) if order is None else order)
        self._permutation = np.eye(features)[list(self.order)]
        self.add_parameter("triangles", np.zeros((features, features)))

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        # The scale keeps the size of an optimiser's step, as a map, the same for any width.
        triangles = self.read("triangles", columns) * self.features**-0.5
        log_diagonal = ops.diagonal(triangles)
        both = triangles + ops.diag_embed(ops.exp(log_diagonal) - log_diagonal)
        permutation = ops.asarray(self._permutation, columns)
        if inverse:
            lower_undone = ops.solve_triangular(ops.tril(both), ops.matrix_transpose(permutation), upper=False)
            matrix = ops.solve_triangular(ops.triu(both), lower_undone, upper=True)
        else:
            matrix = permutation @ ops.tril(both) @ ops.triu(both)
        log_det = ops.sum(log_diagonal) * (-2 if inverse else 2)
        return matrix @ columns, log_det + ops.zeros((ops.shape(columns)[1],), columns)


def _checked(features: int, order: Sequence[int]) -> tuple[int, ...]:
    if sorted(order) != list(range(features)):
        raise InputError(f"order must hold each of 0 to {features - 1} once, but got {order!r}.")
    return tuple(map(int, order))
