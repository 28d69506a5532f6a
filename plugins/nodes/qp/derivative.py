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
from karush.toolkit.jit.kernels import as_kernel_array, kernel
from karush.toolkit.jit.vector_rows import WIDTH, load, multiply_add, store, zeros
from karush.toolkit.nodes import sum_if_shared, vecmat

CONSTRAINT_PAIRS = (("A", "b"), ("G", "h"))
"""The names of each matrix and its limits, in the order of the multipliers."""


@attrs.frozen
class QuadraticKKT:
    """Stationarity, A u - b and G u - h, as functions of z and of the inputs in `names`."""

    names: Sequence[str]
    variables: int
    equalities: int
    inequalities: int

    def residual(self, z: Tensor, *inputs: Tensor) -> Tensor:
        data = dict(zip(self.names, inputs, strict=True))
        u, *multipliers = self._split(z)
        stationarity = data["q"] + ops.zeros_like(u)
        if "Q" in data:
            stationarity = stationarity + (vecmat(u, data["Q"]) + vecmat(u, ops.matrix_transpose(data["Q"]))) / 2
        constraints = []
        for (matrix, limits), weights in zip(CONSTRAINT_PAIRS, multipliers, strict=True):
            if matrix in data:
                stationarity = stationarity + vecmat(weights, data[matrix])
                constraints.append(vecmat(u, ops.matrix_transpose(data[matrix])) - data[limits])
        return ops.concat([stationarity, *constraints], -1)

    def sensitivities(self, z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        """The gradients of the `wanted` inputs. Each matrix's is one product, so it is written to memory once."""
        u, multipliers_a, multipliers_g = self._split(z)
        w_u, w_a, w_g = self._split(w)
        of_vectors = {"q": w_u, "b": -w_a, "h": -w_g}
        left_factors = {"Q": (u / 2, w_u / 2), "A": (multipliers_a, w_a), "G": (multipliers_g, w_g)}
        right_factor = ops.stack([w_u, u], 1)

        def sensitivity(name: str, x: Tensor) -> Tensor:
            if name in of_vectors:
                return sum_if_shared(of_vectors[name], x)
            left = ops.stack(left_factors[name], 1)
            if x.shape[0] == 1:
                return ops.matmul(ops.matrix_transpose(_merge_samples(left)), _merge_samples(right_factor))
            return ops.matmul(ops.matrix_transpose(left), right_factor)

        return [sensitivity(self.names[index], inputs[index]) for index in wanted]

    def backward_on_host(
        self, z: Array, cotangent: Array, saved: Sequence[Array], wanted: Sequence[int]
    ) -> list[Array]:
        """The whole backward pass by kernels. `saved` has the inputs, and then the arrays of `ActiveSetInverse`."""
        *inputs, inverses, rows, _ = saved
        z = as_kernel_array(z)
        w = np.zeros(z.shape)
        scratch = np.empty((2, z.shape[1]))
        _solve_adjoint(as_kernel_array(inverses), np.array(rows), as_kernel_array(cotangent), w, scratch)
        first_a = self.variables
        first_g = self.variables + self.equalities
        first_rows = {"Q": 0, "q": 0, "A": first_a, "b": first_a, "G": first_g, "h": first_g}

        def sensitivity(name: str, x: Array) -> Array:
            first = first_rows[name]
            if x.ndim == 3:
                gradient = np.zeros(x.shape) if len(x) == 1 else np.empty(x.shape)
                _outer_products(z, w, first, 0.5 if name == "Q" else 1.0, gradient)
                return gradient
            part = w[:, first : first + x.shape[1]]
            summed: Array = sum_if_shared(part if name == "q" else -part, x)
            return summed

        return [sensitivity(self.names[index], inputs[index]) for index in wanted]

    def _split(self, z: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = ops.split(z, (self.variables, self.equalities, self.inequalities), -1)
        return parts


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
