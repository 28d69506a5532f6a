"""Dense quadratic and linear programs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.node import Status
from karush.core.node_solver import NodeSolver, take_rows
from karush.plugins.nodes.kkt.fallback import search
from karush.plugins.nodes.kkt.rounding import ROUNDING, exactly_dependent, exactly_singular
from karush.plugins.nodes.kkt.solver_node import SolverNode, kkt_findings, report
from karush.plugins.nodes.kkt.verification import Verified
from karush.plugins.nodes.qp.backward_kernels import outer_products, solve_adjoint
from karush.plugins.nodes.qp.problem import QuadraticProblem
from karush.plugins.nodes.qp.strictly_convex import solve_strictly_convex
from karush.toolkit.jit.kernels import for_kernels
from karush.toolkit.nodes.batching import Batch, Inputs
from karush.toolkit.nodes.host_node import Attached, Plan
from karush.toolkit.nodes.implicit import Equation, solve_tight_rows, summed_like, times

_PAIRS = (("A", "b"), ("G", "h"))


class QP(SolverNode):
    """argmin of uᵀQ u / 2 + qᵀu with G u <= h and A u = b. Amos and Kolter, "OptNet" (2017).

    Call it as `QP()(Q, q, G=G, h=h, A=A, b=b)`, with the shapes (n, n), (n,), (m, n), (m,), (p, n) and (p,) after any
    batch axes. Either pair may be left out. Q may be singular, or None for an LP, and only its symmetric part counts.
    An infinite entry of h turns its row off. The multipliers are those of A, and then those of G.
    """

    def arguments(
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
        equation = Equation(
            batch.backend, conditions.residual, solve_tight_rows, conditions.sensitivities, conditions.on_host
        )

        def find(*arrays: Array) -> list[Array]:
            return report(_find(dict(zip(names, arrays, strict=True)), self.solver, batch.rounded))

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z = equation.root(found[0], found[1:], [ops.astype(x, "float64") for x in inputs])
            return z[:, :size], lambda: z[:, size:]

        return Plan(batch.inputs, find, kkt_findings(size, equalities + inequalities), attach)


def _find(data: dict[str, Array], solver: str | NodeSolver | None, rounded: frozenset[str]) -> Verified:
    if "A" in rounded:
        data["A"] = exactly_dependent(data["A"])
    problem = QuadraticProblem.of(data)
    found = _search(problem, solver, bool(rounded - {"Q", "q"}))
    problem.restore_units(found.point, found.inverse)
    if "Q" in rounded and len(samples := np.flatnonzero(~found.ok | _rests_on_rounding(data["Q"], found.inverse))):
        singular, changed = exactly_singular({name: take_rows(x, samples) for name, x in data.items()})
        if changed.any():
            other = _find(singular, solver, rounded - {"Q", "A"})
            found.replace(samples, other, changed & (other.ok | (other.code == Status.UNBOUNDED)))
    return found


def _search(problem: QuadraticProblem, solver: str | NodeSolver | None, rounded: bool) -> Verified:
    found = solve_strictly_convex(problem) if solver is None else None
    if found is None or len(samples := found.code.nonzero()[0]) == len(found.code):
        return search(problem, solver, rounded=rounded)
    if len(samples):
        found.replace(samples, search(problem.take(samples), None, rounded=rounded), np.ones(len(samples), bool))
    return found


def _rests_on_rounding(hessian: Array, inverse: Array) -> Array:
    size = hessian.shape[1]
    amplification: Array = np.einsum("...ii,...ii->...", hessian, inverse[:, :size, :size]) * np.sqrt(size)
    return amplification * ROUNDING > 1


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

        def sensitivity(name: str, x: Tensor) -> Tensor:
            if name in vectors:
                return summed_like(vectors[name], x)
            left = ops.stack(matrices[name], 1)
            merge = partial(_merge_samples, x.shape[0] == 1)
            return ops.matmul(ops.matrix_transpose(merge(left)), merge(right))

        return [sensitivity(self.names[index], inputs[index]) for index in wanted]

    def on_host(self, z: Array, cotangent: Array, saved: Sequence[Array], wanted: Sequence[int]) -> list[Array]:
        """The backward pass by kernels: a framework's products of small matrices are all overhead."""
        size, equalities, _ = self.sizes
        z, w = for_kernels(z), np.zeros(z.shape)
        solve_adjoint(
            for_kernels(saved[-3]), np.array(saved[-2]), for_kernels(cotangent), w, *np.empty((2, z.shape[1]))
        )
        firsts = {"Q": 0, "q": 0, "A": size, "b": size, "G": size + equalities, "h": size + equalities}

        def sensitivity(name: str, x: Array) -> Array:
            if len(shape := x.shape) == 3:
                outer_products(
                    z,
                    w,
                    firsts[name],
                    0.5 if name == "Q" else 1.0,
                    gradient := (np.zeros if shape[0] == 1 else np.empty)(shape),
                )
                return gradient
            part: Array = summed_like((w if name == "q" else -w)[:, firsts[name] : firsts[name] + shape[1]], x)
            return part

        return [sensitivity(self.names[index], saved[index]) for index in wanted]


def _merge_samples(shared: bool, pairs: Tensor) -> Tensor:
    return ops.reshape(pairs, (1, 2 * ops.shape(pairs)[0], pairs.shape[-1])) if shared else pairs
