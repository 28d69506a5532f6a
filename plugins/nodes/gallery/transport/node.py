"""Entropic optimal transport, and its derivative: Cuturi, "Sinkhorn distances" (2013).

With the masses a and b scaled to a total of 1, the plan is a bᵀ * E, where E = exp(f + g - cost / regularization) and
the dual potentials f and g make E b = 1 and Eᵀa = 1. The unknown that is differentiated is this density E, because in
that form a mass of zero needs no special case.
"""

import math
from collections.abc import Sequence

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_positive
from karush.plugins.nodes.gallery.transport.sinkhorn import RIDGE, find_density
from karush.toolkit.nodes import ClosedFormNode, Equation, ForwardResult, Shape, vecmat

_BLOCK_ENTRIES = 2**18
"""The backward pass makes many arrays as large as the plan. In blocks of this size they stay in the cache."""


class OptimalTransport(ClosedFormNode):
    """The plan P with row sums a and column sums b that minimises sum(P * cost + regularization * P * log(P)).

    Call it as `OptimalTransport(0.1)(cost, a, b)`, with the shapes (n, m), (n,) and (m,) after any batch axes. a and b
    must have the same total, and default to uniform with a total of 1. A cost of +inf forbids its pair. Cuturi (2013).

    Args:
        regularization: The weight of the entropy. The lower it is, the closer the plan is to a matching.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.OptimalTransport(0.5)([[0.0, 1.0], [1.0, 0.0]]).round(2)
        array([[0.44, 0.06],
               [0.06, 0.44]])
    """

    input_ranks = (2, 1, 1)

    def __init__(self, regularization: float = 0.1, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("regularization", regularization)
        self.regularization = regularization

    def value_shape(self, cost: Shape, a: Shape | None, b: Shape | None) -> Shape:
        check_positive("regularization", self.regularization)
        if 0 in cost or a not in (None, cost[:1]) or b not in (None, cost[1:]):
            shapes = [shape for shape in (cost, a, b) if shape is not None]
            raise InputError(f"a and b must match the rows and columns of cost, but the shapes are {shapes}.")
        return cost

    def forward(self, cost: Array, a: Array | None = None, b: Array | None = None) -> ForwardResult:
        return find_density(1 / float(self.regularization), cost, *_masses(cost, a, b))

    def output(self, cost: Tensor, a: Tensor | None, b: Tensor | None, density: Tensor) -> Tensor:
        a, b = _masses(density, a, b)
        return density * (ops.expand_dims(a) * ops.expand_dims(b / _total(b), 1))

    def vjp(
        self, cost: Tensor, a: Tensor | None, b: Tensor | None, density: Tensor, cotangent: Tensor
    ) -> Sequence[Tensor | None]:
        step = max(_BLOCK_ENTRIES // math.prod(density.shape[1:]), 2)
        if not get_backend(density).on_host(density) or density.shape[0] <= 2 * step:
            return self._vjp_of_block(a, b, density, cotangent)
        blocks = [
            self._vjp_of_block(*(x if x is None else x[start : start + step] for x in (a, b, density, cotangent)))
            for start in range(0, density.shape[0], step)
        ]
        return [None if parts[0] is None else ops.concat(parts) for parts in zip(*blocks, strict=True)]

    def _vjp_of_block(
        self, given_a: Tensor | None, given_b: Tensor | None, density: Tensor, cotangent: Tensor
    ) -> list[Tensor | None]:
        sharpness = 1 / float(self.regularization)
        a, b = (masses / _total(masses) for masses in _masses(density, given_a, given_b))
        weighted = cotangent * density
        right = ops.concat([ops.sum(weighted, 2), ops.sum(weighted, 1)], -1)
        factors = [ops.stop_gradient(x) for x in (density, a, b)]
        adjoint = Equation(get_backend(density), _adjoint_residual, _solve_adjoint)
        w = adjoint.root(_solve_adjoint(factors, -right, False), factors, [right, density, a, b])
        of_rows, of_columns = ops.split(w, density.shape[1:], -1)

        # of_rows bᵀ + a of_columnsᵀ as one product of rank two, which writes to memory once.
        left = ops.stack([of_rows, a + ops.zeros_like(of_rows)], 2) * -sharpness
        through_potentials = ops.matmul(left, ops.stack([b + ops.zeros_like(of_columns), of_columns], 1))
        return [
            through_potentials * density - sharpness * weighted,
            None if given_a is None else _through_scaling(vecmat(of_columns, ops.matrix_transpose(density)), given_a),
            None if given_b is None else _through_scaling(vecmat(of_rows, density), given_b),
        ]


def _masses(matrix: Tensor, a: Tensor | None, b: Tensor | None) -> tuple[Tensor, Tensor]:
    """a and b. One that was left out is uniform, in one row that all samples share."""
    _, rows, columns = matrix.shape
    return (
        ops.full((1, rows), 1 / rows, matrix) if a is None else a,
        ops.full((1, columns), 1 / columns, matrix) if b is None else b,
    )


def _total(masses: Tensor) -> Tensor:
    return ops.sum(masses, -1, keepdims=True)


def _through_scaling(gradient: Tensor, masses: Tensor) -> Tensor:
    """From the gradient in masses / sum(masses) to the gradient in the masses."""
    total = _total(masses)
    return (gradient - _total(gradient * masses) / total) / total


def _adjoint_residual(w: Tensor, right: Tensor, density: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """M w + right, where M = [[I, diag(a) E], [diag(b) Eᵀ, I]] is the transposed Jacobian of the marginals."""
    of_rows, of_columns = ops.split(w, density.shape[1:], -1)
    coupling = [a * vecmat(of_columns, ops.matrix_transpose(density)), b * vecmat(of_rows, density)]
    return w + ops.concat(coupling, -1) + right


def _solve_adjoint(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """Solve with that M or its transpose, by eliminating the longer side."""
    density, a, b = factors
    of_rows, of_columns = ops.split(right, density.shape[1:], -1)
    if density.shape[1] >= density.shape[2]:
        f, g = _eliminate_rows(density, a, b, of_rows, of_columns, transpose)
    else:
        g, f = _eliminate_rows(ops.matrix_transpose(density), b, a, of_columns, of_rows, transpose)
    return ops.concat([f, g], -1)


def _eliminate_rows(
    density: Tensor, a: Tensor, b: Tensor, of_rows: Tensor, of_columns: Tensor, transpose: bool
) -> tuple[Tensor, Tensor]:
    transposed = ops.matrix_transpose(density)
    # Adding a constant to f and taking it from g changes nothing. The 1 picks one constant.
    coupling = 1 - ops.matmul(transposed, density * ops.expand_dims(a))
    schur = (1 + RIDGE) * ops.eye(density.shape[2], density) + coupling * ops.expand_dims(b, 1 if transpose else 2)
    if transpose:
        g = ops.squeeze(ops.solve(schur, ops.expand_dims(of_columns - vecmat(a * of_rows, density))))
        return of_rows - vecmat(b * g, transposed), g
    g = ops.squeeze(ops.solve(schur, ops.expand_dims(of_columns - b * vecmat(of_rows, density))))
    return of_rows - a * vecmat(g, transposed), g
