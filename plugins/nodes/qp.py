"""Dense quadratic and linear programs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.node_solvers.base import Expansion, NodeProblem
from karush.plugins.node_solvers.compiled import kernel
from karush.plugins.nodes.batching import Batch, Inputs
from karush.plugins.nodes.host import Attached, Plan
from karush.plugins.nodes.implicit import Equation, solve_tight_rows, times
from karush.plugins.nodes.search import search
from karush.plugins.nodes.smooth import SolverNode, kkt_findings, report

_PAIRS = (("A", "b"), ("G", "h"))


class QP(SolverNode):
    """argmin of uᵀQ u / 2 + qᵀu with G u <= h and A u = b. Amos and Kolter, "OptNet" (2017).

    Call it as `QP()(Q, q, G=G, h=h, A=A, b=b)`, with the shapes (n, n), (n,), (m, n), (m,), (p, n) and (p,) after any
    batch axes. Either pair may be left out. Q may be singular, or None for an LP, and only its symmetric part counts.
    An infinite entry of h turns its row off. The multipliers are those of A, and then those of G.
    """

    def arguments(  # type: ignore[override]
        self, Q: Any, q: Any, G: Any = None, h: Any = None, A: Any = None, b: Any = None
    ) -> tuple[Inputs, dict[str, Any]]:
        inputs = {"Q": (Q, 2), "q": (q, 1), "G": (G, 2), "h": (h, 1), "A": (A, 2), "b": (b, 1)}
        given = {name: pair for name, pair in inputs.items() if pair[0] is not None or name == "q"}
        for matrix, vector in _PAIRS:
            if (matrix in given) != (vector in given):
                raise InputError(f"{matrix} and {vector} go together, but only one of them was given.")
        return given, {}

    def plan(self, batch: Batch) -> Plan:
        names = batch.names
        size, equalities, inequalities = _sizes(dict(zip(names, batch.sample_shapes, strict=True)))
        conditions = _Conditions(names, (size, equalities, inequalities))
        equation = Equation(batch.backend, conditions.residual, solve_tight_rows, conditions.sensitivities)

        def find(*arrays: Array) -> list[Array]:
            return report(search(QuadraticProblem.of(dict(zip(names, arrays, strict=True))), self.solver))

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z = equation.root(found[0], found[1:], [ops.astype(x, "float64") for x in inputs])
            return z[:, :size], lambda: z[:, size:]

        return Plan(batch.inputs, find, kkt_findings(size, equalities + inequalities), attach)


def _sizes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int, int]:
    size, equalities, inequalities = (shapes.get(name, (0,))[0] for name in "qbh")
    if not size:
        raise InputError("q must have at least one entry.")
    for name, rows, source in (("Q", size, "q"), ("A", equalities, "b and q"), ("G", inequalities, "h and q")):
        if shapes.get(name, (rows, size)) != (rows, size):
            raise InputError(f"To match {source}, {name} must end in the shape {(rows, size)}, but has {shapes[name]}.")
    return size, equalities, inequalities


@attrs.frozen
class _Conditions:
    """Stationarity, A u - b and G u - h, as functions of z = (u, multipliers) and of the inputs in `names`."""

    names: Sequence[str]
    sizes: tuple[int, int, int]

    def residual(self, z: Tensor, *inputs: Tensor) -> Tensor:
        data = dict(zip(self.names, inputs, strict=True))
        u, *multipliers = ops.split(z, self.sizes, -1)
        stationarity, rows = data["q"] + ops.zeros_like(u), []
        if "Q" in data:
            stationarity = stationarity + (times(u, data["Q"]) + times(u, ops.matrix_transpose(data["Q"]))) / 2
        for (matrix, vector), weights in zip(_PAIRS, multipliers, strict=True):
            if matrix in data:
                stationarity = stationarity + times(weights, data[matrix])
                rows.append(times(u, ops.matrix_transpose(data[matrix])) - data[vector])
        return ops.concat([stationarity, *rows], -1)

    def sensitivities(self, z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        """Each matrix gets a product of rank two, so its gradient is written to memory once."""
        (u, of_a, of_g), (du, db, dh) = ops.split(z, self.sizes, -1), ops.split(w, self.sizes, -1)
        vectors, matrices = {"q": du, "b": -db, "h": -dh}, {"Q": (u / 2, du / 2), "A": (of_a, db), "G": (of_g, dh)}
        right = ops.stack([du, u], 1)

        def sensitivity(name: str, shared: bool) -> Tensor:
            if name in vectors:
                return ops.sum(vectors[name], 0, keepdims=True) if shared else vectors[name]
            left = ops.stack(matrices[name], 1)
            merge = partial(_merge_samples, shared)
            return ops.matmul(ops.matrix_transpose(merge(left)), merge(right))

        return [sensitivity(self.names[index], inputs[index].shape[0] == 1) for index in wanted]


def _merge_samples(shared: bool, pairs: Tensor) -> Tensor:
    return ops.reshape(pairs, (1, 2 * ops.shape(pairs)[0], pairs.shape[-1])) if shared else pairs


@attrs.frozen(eq=False)
class QuadraticProblem(NodeProblem):
    at_zero: Expansion

    @classmethod
    def of(cls, data: Mapping[str, Array]) -> Self:
        samples, size = max(map(len, data.values())), data["q"].shape[1]
        hessian = data.get("Q", np.zeros((1, size, size)))
        hessian = hessian if _symmetric(_writable(hessian)) else (hessian + hessian.mT) / 2
        jacobian = _stack_rows([data[name] for name in "AG" if name in data] or [np.zeros((1, 0, size))])
        limits = _stack_rows([np.zeros((samples, 0)), *(data[name] for name in "bh" if name in data)])
        equalities = data["b"].shape[1] if "b" in data else 0
        if (off := np.isposinf(limits) & (np.arange(limits.shape[1]) >= equalities)).any():
            jacobian, limits = np.where(off[..., None], 0, jacobian), np.where(off, 1, limits)
        linear = data["q"] + np.zeros((samples, 1))
        at_zero = Expansion(np.zeros(samples), linear, -limits, _writable(jacobian), _writable(hessian))
        free = np.full((1, 1), np.inf)
        return cls(np.zeros((samples, size)), -free, free, limits.shape[1], equalities, at_zero)

    @property
    def quadratic(self) -> bool:
        return True

    def take(self, samples: Array) -> Self:
        return self._narrowed(samples, at_zero=self.at_zero.take(samples))

    def _expand(self, u: Array, multipliers: Array) -> Expansion:
        _, linear, constant, jacobian, hessian = self.at_zero.arrays
        if len(u) == len(linear) and not u.any():
            return self.at_zero
        gradient = linear + times(u, hessian)
        objective = np.vecdot(u, gradient + linear) / 2
        return Expansion(objective, gradient, constant + times(u, jacobian.mT), jacobian, hessian)


def _stack_rows(blocks: Sequence[Array]) -> Array:
    samples = max(map(len, blocks))
    full = [np.broadcast_to(x, (samples, *x.shape[1:])) for x in blocks]
    return blocks[0] if len(blocks) == 1 else np.concatenate(full, axis=1)


def _writable(array: Array) -> Array:
    """Numba compiles anew for arrays that are read-only."""
    return np.require(array, requirements="CW")


@kernel
def _symmetric(matrices: Array) -> bool:
    for matrix in matrices:
        for i in range(len(matrix)):
            for j in range(i):
                if not abs(matrix[i, j] - matrix[j, i]) <= 1e-15 * np.sqrt(abs(matrix[i, i] * matrix[j, j])):
                    return False
    return True
