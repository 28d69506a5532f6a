"""The KKT equations of a QP, from which its implicit derivative follows.

With z = (u, multipliers) and the adjoint w = -K⁻¹ cotangent, the gradient of each matrix is a product of rank two:
Amos and Kolter, "OptNet" (2017), equation 8. It is written twice: with `ops`, which can be differentiated again, and as
kernels for a plain backward pass on the CPU, which saves a fifth of a whole call.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.kkt.dense import multiply
from karush.plugins.nodes.qp.layout import BOUND_SIGNS, MATRICES, QPLayout
from karush.toolkit.jit.kernels import as_kernel_array, kernel
from karush.toolkit.jit.vector_rows import WIDTH, load, multiply_add, store, zeros
from karush.toolkit.nodes import sum_if_shared, vecmat

CONSTRAINT_PAIRS = (("A", "b"), ("G", "h"))
"""The names of each matrix and its limits, in the order of the multipliers."""


@attrs.frozen
class QuadraticKKT:
    """Stationarity and then each constraint, as functions of z and of the inputs."""

    layout: QPLayout

    def residual(self, z: Tensor, *inputs: Tensor) -> Tensor:
        data = dict(zip(self.layout.names, inputs, strict=True))
        u = z[:, : self.layout.variables]
        stationarity = data["q"] + ops.zeros_like(u)
        if "Q" in data:
            products = self.multiply("Q", data["Q"], u) + self.multiply("Q", data["Q"], u, transpose=True)
            stationarity = stationarity + products / 2
        constraints = []
        for matrix, limits in CONSTRAINT_PAIRS:
            if matrix in data:
                multipliers = self._part(z, limits, data[limits].shape[1])
                stationarity = stationarity + self.multiply(matrix, data[matrix], multipliers, transpose=True)
                constraints.append(self.multiply(matrix, data[matrix], u) - data[limits])
        for name, sign in BOUND_SIGNS.items():
            if name in data:
                stationarity = stationarity + sign * self._part(z, name, self.layout.variables)
                constraints.append(sign * (u - data[name]))
        return ops.concat([stationarity, *constraints], -1)

    def objective(self, inputs: Sequence[Tensor], u: Tensor) -> Tensor:
        """Any inputs after the layout's are ignored."""
        data = dict(zip(self.layout.names, inputs, strict=False))
        slopes = ops.astype(data["q"], "float64")
        if "Q" in data:
            slopes = slopes + self.multiply("Q", ops.astype(data["Q"], "float64"), u) / 2
        return ops.sum(slopes * u, 1)

    def multiply(self, name: str, matrices: Tensor, vectors: Tensor, transpose: bool = False) -> Tensor:
        """Each sample's matrix of this name, or its transpose, times its vector."""
        if name not in self.layout.patterns:
            return vecmat(vectors, matrices if transpose else ops.matrix_transpose(matrices))
        pattern = self.layout.patterns[name]
        sources, targets = (pattern.rows, pattern.columns) if transpose else (pattern.columns, pattern.rows)
        products = ops.matrix_transpose(matrices * ops.take(vectors, sources, 1))
        return ops.matrix_transpose(ops.segment_sum(products, targets, pattern.shape[1 if transpose else 0]))

    def sensitivities(self, z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        """The gradients of the `wanted` inputs."""
        return [self._sensitivity(self.layout.names[index], inputs[index], z, w) for index in wanted]

    def sensitivities_on_host(self, z: Array, w: Array, inputs: Sequence[Array], wanted: Sequence[int]) -> list[Array]:
        """The same in NumPy, with a kernel for each dense matrix."""

        def sensitivity(name: str, x: Array) -> Array:
            if name not in MATRICES or name in self.layout.patterns:
                of_entries: Array = self._sensitivity(name, x, z, w)
                return of_entries
            gradient = np.zeros(x.shape) if len(x) == 1 else np.empty(x.shape)
            first = self.layout.first_unknown(name)
            _outer_products(as_kernel_array(z), w, first, 0.5 if name == "Q" else 1.0, gradient)
            return gradient

        return [sensitivity(self.layout.names[index], inputs[index]) for index in wanted]

    def _sensitivity(self, name: str, x: Tensor, z: Tensor, w: Tensor) -> Tensor:
        if name not in MATRICES:
            part = self._part(w, name, x.shape[1])
            return sum_if_shared(part if name in ("q", "lower") else -part, x)
        weight = 0.5 if name == "Q" else 1.0
        if name in self.layout.patterns:
            rows = self.layout.first_unknown(name) + self.layout.patterns[name].rows
            columns = self.layout.patterns[name].columns
            products = ops.take(z, rows, 1) * ops.take(w, columns, 1) + ops.take(w, rows, 1) * ops.take(z, columns, 1)
            return weight * sum_if_shared(products, x)
        # One product, so that the gradient is written to memory once.
        height, size = x.shape[1:]
        left = weight * ops.stack([self._part(z, name, height), self._part(w, name, height)], 1)
        right = ops.stack([w[:, :size], z[:, :size]], 1)
        if x.shape[0] == 1:
            return ops.matmul(ops.matrix_transpose(_merge_samples(left)), _merge_samples(right))
        return ops.matmul(ops.matrix_transpose(left), right)

    def _part(self, z: Tensor, name: str, length: int) -> Tensor:
        first = self.layout.first_unknown(name)
        return z[:, first : first + length]


def solve_by_inverses(inverses: Array, rows: Array, cotangents: Array) -> Array:
    """-K⁻¹ cotangent, from the first two arrays of an `ActiveSetInverse`."""
    w = np.zeros(cotangents.shape)
    scratch = np.empty((2, cotangents.shape[-1]))
    _solve_adjoint(as_kernel_array(inverses), np.array(rows), as_kernel_array(cotangents), w, scratch)
    return w


def _merge_samples(pairs: Tensor) -> Tensor:
    """(samples, 2, n) as (1, 2 * samples, n), so that a product of two such sums over the samples."""
    return ops.reshape(pairs, (1, 2 * ops.shape(pairs)[0], pairs.shape[-1]))


@kernel
def _solve_adjoint(inverses: Array, rows: Array, cotangents: Array, w: Array, scratch: Array) -> None:
    """Add -K⁻¹ cotangent to w. `rows` says where each row of the inverse stands in them."""
    width = inverses.shape[1]
    right_side = scratch[0]
    solution = scratch[1]
    for b in range(len(w)):
        for i in range(width):
            right_side[i] = cotangents[b, rows[b, i]]
        multiply(solution, inverses[b], width, right_side, width, False)
        for i in range(width):
            w[b, rows[b, i]] -= solution[i]


@kernel
def _outer_products(z: Array, w: Array, first: int, weight: float, gradients: Array) -> None:
    """Set each row i to weight * (z[first + i] w + w[first + i] z). A single matrix gets the sum over the samples."""
    rows, size = gradients.shape[1:]
    for b in range(len(z)):
        gradient = gradients[min(b, len(gradients) - 1)]
        overwrite = b < len(gradients)
        for i in range(rows):
            of_w = weight * z[b, first + i]
            of_z = weight * w[b, first + i]
            if overwrite or of_w != 0 or of_z != 0:
                for j in range(0, size, WIDTH):
                    sums = zeros() if overwrite else load(gradient[i], j, size)
                    sums = multiply_add(of_w, load(w[b], j, size), sums)
                    store(gradient[i], j, size, multiply_add(of_z, load(z[b], j, size), sums))
