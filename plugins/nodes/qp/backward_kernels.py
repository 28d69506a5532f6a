"""The two products in a QP's backward pass, compiled."""

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import multiply
from karush.toolkit.jit.kernels import kernel
from karush.toolkit.jit.vector_rows import WIDTH, load, multiply_add, store, zeros


@kernel
def solve_adjoint(inverses: Array, rows: Array, cotangents: Array, w: Array, *scratch: Array) -> None:
    """Add -K⁻¹ cotangent to w. `rows` says where each row of the inverse stands in them."""
    (right, solution), width = scratch, inverses.shape[1]
    for b in range(len(w)):
        for i in range(width):
            right[i] = cotangents[b, rows[b, i]]
        multiply(solution, inverses[b], width, right, width, False)
        for i in range(width):
            w[b, rows[b, i]] -= solution[i]


@kernel
def outer_products(z: Array, w: Array, first: int, weight: float, gradients: Array) -> None:
    """Set each row i to weight * (z[first + i] w + w[first + i] z). A single matrix gets the sum over the samples."""
    rows, size = gradients.shape[1:]
    for b in range(len(z)):
        gradient, fresh = gradients[min(b, len(gradients) - 1)], b < len(gradients)
        for i in range(rows):
            of_w, of_z = weight * z[b, first + i], weight * w[b, first + i]
            for j in range(0, size if fresh or of_w != 0 or of_z != 0 else 0, WIDTH):
                sums = multiply_add(of_w, load(w[b], j, size), zeros() if fresh else load(gradient[i], j, size))
                store(gradient[i], j, size, multiply_add(of_z, load(z[b], j, size), sums))
