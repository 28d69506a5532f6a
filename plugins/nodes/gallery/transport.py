"""Entropic optimal transport."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError, check_positive
from karush.plugins.nodes.gallery.sinkhorn import RIDGE, find_density
from karush.toolkit.nodes.batching import Batch, Inputs
from karush.toolkit.nodes.host_node import Attached, HostNode, Plan
from karush.toolkit.nodes.implicit import Equation, summed_like, times

_BLOCK_ENTRIES = 2**18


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
        backend = batch.backend

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            cost, a, b = (ops.astype(x, "float64") for x in inputs)
            total = ops.sum(a, -1, keepdims=True)
            a, b = a / total, b / ops.sum(b, -1, keepdims=True)
            density = backend.with_pullback(found[0], [cost, a, b], partial(_in_blocks, backend, sharpness), [])
            return density * (ops.expand_dims(a * total) * ops.expand_dims(b, 1)), None

        return Plan([given["cost"], *masses], partial(find_density, sharpness), [(shape, "float64")], attach)


def _in_blocks(
    backend: Backend, sharpness: float, density: Tensor, cotangent: Tensor, inputs: Sequence[Tensor], wanted: Any
) -> list[Tensor]:
    """`_pullback`, whose many arrays as large as the plan would otherwise leave the cache, and multiply the memory."""
    step = max(_BLOCK_ENTRIES // math.prod(density.shape[1:]), 2)
    if not backend.on_host(density) or density.shape[0] <= 2 * step:
        return _pullback(backend, sharpness, density, cotangent, inputs, wanted)
    parts = []
    for start in range(0, density.shape[0], step):
        block = [x if x.shape[0] == 1 else x[start : start + step] for x in (density, cotangent, *inputs)]
        parts.append(_pullback(backend, sharpness, block[0], block[1], block[2:], wanted))
    return [summed_like(ops.concat(each), inputs[index]) for index, *each in zip(wanted, *parts, strict=True)]


def _pullback(
    backend: Backend, sharpness: float, density: Tensor, cotangent: Tensor, inputs: Sequence[Tensor], wanted: Any
) -> list[Tensor]:
    """Of the density E = exp(f + g - sharpness * cost), where the potentials f and g make E b = 1 and Eᵀa = 1.

    E is the plan divided by a bᵀ. In this form a mass of zero needs no special case.
    """
    (_, a, b), weighted = inputs, cotangent * density
    right = ops.concat([ops.sum(weighted, 2), ops.sum(weighted, 1)], -1)
    factors = [ops.stop_gradient(x) for x in (density, a, b)]
    adjoint = Equation(backend, _adjoint_errors, lambda factors, right, flip: _solve(factors, right, not flip))
    w = adjoint.root(_solve(factors, -right, True), factors, [right, density, a, b])
    of_rows, of_columns = ops.split(w, density.shape[1:], -1)

    def of_cost() -> Tensor:
        left = ops.stack([of_rows, a + ops.zeros_like(of_rows)], 2) * -sharpness
        spread = ops.matmul(left, ops.stack([b + ops.zeros_like(of_columns), of_columns], 1))
        return spread * density - sharpness * weighted

    each = of_cost, lambda: times(of_columns, ops.matrix_transpose(density)), lambda: times(of_rows, density)
    return [summed_like(each[index](), inputs[index]) for index in wanted]


def _adjoint_errors(w: Tensor, right: Tensor, density: Tensor, a: Tensor, b: Tensor) -> Tensor:
    of_rows, of_columns = ops.split(w, density.shape[1:], -1)
    coupling = [a * times(of_columns, ops.matrix_transpose(density)), b * times(of_rows, density)]
    return w + ops.concat(coupling, -1) + right


def _solve(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """With the density E, the matrix is [[I, E diag(b)], [Eᵀ diag(a), I]]. The longer side is eliminated."""
    density, a, b = factors
    first, second = ops.split(right, density.shape[1:], -1)
    if density.shape[1] >= density.shape[2]:
        return ops.concat(_eliminate(density, a, b, first, second, transpose), -1)
    return ops.concat(_eliminate(ops.matrix_transpose(density), b, a, second, first, transpose)[::-1], -1)


def _eliminate(density: Tensor, a: Tensor, b: Tensor, first: Tensor, second: Tensor, transpose: bool) -> list[Tensor]:
    flipped, weights = ops.matrix_transpose(density), ops.expand_dims(b, 2 if transpose else 1)
    # Adding a constant to f and taking it from g changes nothing. The 1 picks one constant.
    coupling = 1 - ops.matmul(flipped, density * ops.expand_dims(a))
    schur = (1 + RIDGE) * ops.eye(density.shape[2], density) + coupling * weights
    reduced = second - (b * times(first, density) if transpose else times(a * first, density))
    g = ops.squeeze(ops.solve(schur, ops.expand_dims(reduced)))
    return [first - (a * times(g, flipped) if transpose else times(b * g, flipped)), g]
