"""The derivative of a linear program's vertex, by its basis.

With the basis held fixed, z = (u, multipliers) solves a square linear system. A basic variable has a reduced cost of
zero, and any other stays at its bound. A tight row holds as an equality, and any other has a multiplier of zero. So u
moves with the constraints and not with the cost, and the multipliers move with the cost.
"""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.plugins.nodes.linear.program import Vertex
from karush.toolkit.nodes import vecmat

PAIRS = (("A", "b"), ("G", "h"))
"""The names of each matrix and its right side, in the order of the rows."""

# The equation that each entry of z has. A constant one is an integer variable or the multiplier of a slack row.
_CONSTANT = 0.0
_BALANCED = 1.0
"""A basic variable's reduced cost is zero, or a tight row's slack is."""
_AT_LOWER = 2.0
_AT_UPPER = 3.0


def assign_roles(vertex: Vertex, reduced_costs: Array, lower: Array, upper: Array, integer: Array) -> Array:
    """The role of each entry of z, for a batch."""
    u = vertex.value
    size = u.shape[1]
    # Where the two bounds meet, the reduced cost says which of them holds the variable.
    at_upper = (u == upper) & ((u != lower) | (reduced_costs < 0))
    of_variables = np.select(
        [vertex.in_basis[:, :size], integer, at_upper, u == lower],
        [_BALANCED, _CONSTANT, _AT_UPPER, _AT_LOWER],
        _CONSTANT,
    )
    return np.concatenate([of_variables, np.where(vertex.in_basis[:, size:], _CONSTANT, _BALANCED)], axis=1)


def stack_matrices(matrices: Mapping[str, Array | sparse.csr_array], size: int) -> sparse.csr_array:
    """A above G, for one sample."""
    blocks = [sparse.csr_array(matrices[name]) for name, _ in PAIRS if name in matrices]
    stacked = sparse.csr_array(sparse.vstack(blocks, format="csr") if blocks else (0, size), dtype=float)
    stacked.eliminate_zeros()
    return stacked


@attrs.frozen(eq=False)
class BasisEquations:
    """The `residual` and the `solve` of an `Equation`, whose inputs are the roles and then those in `names`."""

    backend: Backend
    names: Sequence[str]
    sparse_matrices: Mapping[str, sparse.csr_array]
    size: int

    @property
    def dense_names(self) -> list[str]:
        """The matrices that are inputs. They follow the roles as the factors of `solve`."""
        return [name for name, _ in PAIRS if name in self.names]

    def residual(self, z: Tensor, roles: Tensor, *inputs: Tensor) -> Tensor:
        data = dict(zip(self.names, inputs, strict=True))
        u = z[:, : self.size]
        reduced_costs = data["c"] + ops.zeros_like(u)
        excesses = []
        first = self.size
        for matrix, right in PAIRS:
            if right not in data:
                continue
            multipliers = z[:, first : first + data[right].shape[1]]
            first += data[right].shape[1]
            if matrix in data:
                reduced_costs = reduced_costs + vecmat(multipliers, data[matrix])
                excesses.append(vecmat(u, ops.matrix_transpose(data[matrix])) - data[right])
            else:
                reduced_costs = reduced_costs + _sparse_vecmat(multipliers, self.sparse_matrices[matrix])
                excesses.append(_sparse_vecmat(u, self.sparse_matrices[matrix].T) - data[right])

        held_at = ops.stop_gradient(u)
        for name, role in (("lower", _AT_LOWER), ("upper", _AT_UPPER)):
            if name in data:
                bound = ops.reshape(data[name], (ops.shape(data[name])[0], -1))
                held_at = ops.where(ops.equal(roles[:, : self.size], role), bound, held_at)
        held = ops.concat([u - held_at, z[:, self.size :]], -1)
        return ops.where(ops.equal(roles, _BALANCED), ops.concat([reduced_costs, *excesses], -1), held)

    def solve(self, factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
        def on_host(right: Array, roles: Array, *dense: Array) -> list[Array]:
            solutions = np.empty(right.shape)
            for sample in range(len(right)):
                matrices = {name: x[sample % len(x)] for name, x in zip(self.dense_names, dense, strict=True)}
                jacobian = self._jacobian(roles[sample % len(roles)], {**self.sparse_matrices, **matrices})
                solutions[sample] = spsolve(jacobian.T if transpose else jacobian, right[sample])
            return [solutions]

        return self.backend.host_call(on_host, [right, *factors], [(tuple(right.shape), "float64")])[0]

    def _jacobian(self, roles: Array, matrices: Mapping[str, Array | sparse.csr_array]) -> sparse.csr_array:
        """The Jacobian of `residual` in z."""
        matrix = stack_matrices(matrices, self.size).tocoo()
        rows = np.concatenate([matrix.col, self.size + matrix.row])
        columns = np.concatenate([self.size + matrix.row, matrix.col])
        kept = roles[rows] == _BALANCED
        couplings = sparse.coo_array((np.tile(matrix.data, 2)[kept], (rows[kept], columns[kept])), (len(roles),) * 2)
        return sparse.csr_array(couplings + sparse.diags_array(np.where(roles == _BALANCED, 0.0, 1.0)))


def _sparse_vecmat(rows: Tensor, matrix: sparse.sparray) -> Tensor:
    entries = matrix.tocoo()
    terms = ops.multiply(ops.take(ops.matrix_transpose(rows), entries.row.astype(np.int64)), entries.data[:, None])
    return ops.matrix_transpose(ops.segment_sum(terms, entries.col.astype(np.int64), matrix.shape[1]))
