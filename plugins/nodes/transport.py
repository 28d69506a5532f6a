"""Entropic optimal transport."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError, check_positive
from karush.plugins.nodes.batching import Batch, Inputs
from karush.plugins.nodes.host import Attached, HostNode, Plan
from karush.plugins.nodes.implicit import Equation, times
from karush.plugins.nodes.sinkhorn import RIDGE, find_potentials


class OptimalTransport(HostNode):
    """The plan P with row sums a and column sums b that minimises sum(P * cost + regularization * P * log(P)).

    Call it as `OptimalTransport(0.1)(cost, a, b)`, with the shapes (n, m), (n,) and (m,). a and b must have the same
    total, and default to uniform with a total of 1. A cost of +inf forbids its pair. Cuturi (2013).
    """

    def __init__(self, regularization: float = 0.1, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("regularization", regularization)
        self.regularization = regularization

    def arguments(self, cost: Any, a: Any = None, b: Any = None) -> tuple[Inputs, dict[str, Any]]:
        return {"cost": (cost, 2)} | {name: (x, 1) for name, x in (("a", a), ("b", b)) if x is not None}, {}

    def plan(self, batch: Batch) -> Plan:
        check_positive("regularization", self.regularization)
        shape, sharpness = batch.sample_shapes[0], 1 / float(self.regularization)
        given = dict(zip(batch.names, batch.inputs, strict=True))
        uniform = (ops.asarray(np.full((1, count), 1 / max(count, 1)), batch.like, "float64") for count in shape)
        masses = [given.get(name, default) for name, default in zip("ab", uniform, strict=True)]
        if 0 in shape or tuple(x.shape[1] for x in masses) != shape:
            raise InputError(
                f"a and b must match the rows and columns of cost, but the shapes are {batch.sample_shapes}."
            )
        equation = Equation(batch.backend, partial(_marginal_errors, sharpness), _solve)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            cost, a, b = (ops.astype(x, "float64") for x in inputs)
            total = ops.sum(a, -1, keepdims=True)
            a, b = a / total, b / ops.sum(b, -1, keepdims=True)
            factors = [found[1], ops.stop_gradient(a), ops.stop_gradient(b)]
            density = _density(sharpness, equation.root(found[0], factors, [cost, a, b]), cost)
            return density * (ops.expand_dims(a * total) * ops.expand_dims(b, 1)), None

        findings = [((sum(shape),), "float64"), (shape, "float64")]
        return Plan([given["cost"], *masses], partial(find_potentials, sharpness), findings, attach)


def _density(sharpness: float, potentials: Tensor, cost: Tensor) -> Tensor:
    """The plan divided by a bᵀ. In this form a mass of zero needs no special case."""
    f, g = ops.split(potentials, cost.shape[1:], -1)
    return ops.exp(ops.expand_dims(f) + ops.expand_dims(g, 1) - sharpness * cost)


def _marginal_errors(sharpness: float, potentials: Tensor, cost: Tensor, a: Tensor, b: Tensor) -> Tensor:
    density = _density(sharpness, potentials, cost)
    return ops.concat([times(b, ops.matrix_transpose(density)), times(a, density)], -1) - 1


def _solve(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """With the density E, the matrix is [[I, E diag(b)], [Eᵀ diag(a), I]]. The longer side is eliminated."""
    density, a, b = factors
    first, second = ops.split(right, density.shape[1:], -1)
    if density.shape[1] >= density.shape[2]:
        return ops.concat(_eliminate(density, a, b, first, second, transpose), -1)
    return ops.concat(_eliminate(ops.matrix_transpose(density), b, a, second, first, transpose)[::-1], -1)


def _eliminate(density: Tensor, a: Tensor, b: Tensor, first: Tensor, second: Tensor, transpose: bool) -> list[Tensor]:
    upper, lower = density * ops.expand_dims(b, 1), ops.matrix_transpose(density * ops.expand_dims(a))
    # Adding a constant to f and taking it from g changes nothing. The term in b picks one constant.
    schur = (1 + RIDGE) * ops.eye(density.shape[2], density) + ops.expand_dims(b, 1) - ops.matmul(lower, upper)
    if transpose:
        schur, upper, lower = map(ops.matrix_transpose, (schur, lower, upper))
    g = ops.squeeze(ops.solve(schur, ops.expand_dims(second - times(first, ops.matrix_transpose(lower)))))
    return [first - times(g, ops.matrix_transpose(upper)), g]
