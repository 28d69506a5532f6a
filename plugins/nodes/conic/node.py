"""A cvxpy problem as a node."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.node import Status
from karush.core.node_solver import NodeSolver
from karush.core.registry import create
from karush.core.storage import Record, Saveable
from karush.plugins.nodes.conic.canonical_form import ConeForm
from karush.plugins.nodes.conic.cones import CONES
from karush.plugins.nodes.conic.existence import review
from karush.plugins.nodes.conic.polish import solve_and_polish
from karush.plugins.nodes.conic.problem import ConeSizes, Rescaled
from karush.plugins.nodes.kkt.fallback import choose_solvers
from karush.plugins.nodes.kkt.solver_node import SolverNode
from karush.toolkit.nodes.batching import Batch
from karush.toolkit.nodes.host_node import Attached, Plan
from karush.toolkit.nodes.implicit import Equation, solve_by_inverse

# Polishing needs only a rough answer. The samples for which that is not enough go on to the next solver.
_DEFAULT_SOLVERS: list[dict[str, Any]] = [{"tolerance": 1e-6}, {}, {"method": "scs"}]


class Convex(SolverNode, Saveable):
    """The map from the `parameters` of a DPP cvxpy problem to its optimal `variables`: Agrawal and others (2019).

    A call takes the parameters' values in order, with any batch axes. It gives one variable, or a tuple of several.
    The problem may use linear, second-order, exponential and semidefinite cones. The multipliers are those of the
    cone program that cvxpy makes of it.
    """

    def __init__(
        self,
        problem: Any,
        parameters: Sequence[Any],
        variables: Sequence[Any],
        *,
        solver: str | NodeSolver | None = None,
        on_failure: str = "raise",
    ) -> None:
        super().__init__(solver=solver, on_failure=on_failure)
        listed = (leaves if isinstance(leaves, list | tuple) else [leaves] for leaves in (parameters, variables))
        self._form = problem if isinstance(problem, ConeForm) else ConeForm.of(problem, *listed)
        self.input_ranks = tuple(len(shape) for _, shape, _, _ in self._form.parameters)

    def to_record(self) -> Record:
        form = attrs.asdict(self._form, recurse=False) | {"cones": attrs.astuple(self._form.cones, recurse=False)}
        return {"form": form, "solver": self.solver, "on_failure": self.on_failure}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        form = ConeForm(**record["form"] | {"cones": ConeSizes(*record["form"]["cones"])})
        return cls(form, (), (), solver=record["solver"], on_failure=record["on_failure"])

    def plan(self, batch: Batch) -> Plan:
        form = self._form
        for (name, shape, _, _), found in zip(form.parameters, batch.sample_shapes, strict=True):
            if found != shape:
                raise InputError(f"The value of the parameter {name} must end in the shape {shape}, but has {found}.")
        equation = _equation(batch.backend, form)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z, inverse, cases = found
            z = equation.root(z, [inverse], [cases, _parameter_rows(inputs, z)])
            x = ops.concat([ops.zeros_like(z[:, :1]), z], -1)
            values = [ops.reshape(ops.take(x, at.ravel(), -1), (ops.shape(z)[0], *at.shape)) for at in form.outputs]
            return tuple(values) if len(values) > 1 else values[0], lambda: z[:, form.size :]

        shapes = (form.unknowns,), (form.unknowns, form.unknowns), (form.unknowns - form.size,)
        return Plan(batch.inputs, self._find, [(shape, "float64") for shape in shapes], attach)

    def _find(self, *inputs: Array) -> list[Array]:
        for described, values in zip(self._form.parameters, inputs, strict=True):
            _check_attributes(described, values)
        parameters = _parameter_rows(inputs, np.zeros((max(map(len, inputs)), 1)))
        problem = self._form.problem(parameters)
        outputs = np.setdiff1d(np.concatenate(self._form.outputs, axis=None), 0) - 1
        defaults = [create("node_solver", "cvxpy", **options) for options in _DEFAULT_SOLVERS]
        first, *others = choose_solvers(self.solver, problem, defaults)
        found = solve_and_polish(problem, first, outputs)
        doubted = found.code > Status.DEGENERATE
        for solver in others:
            if len(samples := np.flatnonzero(doubted)):
                found.replace(samples, solve_and_polish(problem.take(samples), solver, outputs))
            doubted = found.code == Status.NOT_CONVERGED
        review(problem, found)
        if self.solver is None and len(samples := np.flatnonzero(found.code == Status.NOT_CONVERGED)):
            rescaled = solve_and_polish(rest := problem.take(samples), Rescaled(defaults[1]), outputs)
            review(rest, rescaled)
            found.replace(samples, rescaled)
        return list(attrs.astuple(found, recurse=False))


@lru_cache(32)
def _equation(backend: Backend, form: ConeForm) -> Equation:
    return Equation(backend, partial(_conditions, form), solve_by_inverse).traced()


def _conditions(form: ConeForm, z: Tensor, cases: Tensor, parameters: Tensor) -> Tensor:
    size, blocks = form.size, form.cones.blocks
    linear, samples = form.apply(z, parameters), ops.shape(z)[0]
    parts, order = [linear[:, :size]], [np.arange(size)]
    for kind, rows in blocks:
        s, y = (ops.reshape(ops.take(x, size + rows.ravel(), -1), (samples, *rows.shape)) for x in (linear, z))
        equations = CONES[kind].equations(s, y, ops.expand_dims(ops.take(cases, rows[:, 0], -1)))
        parts.append(ops.reshape(equations, (samples, rows.size)))
        order.append(size + rows.ravel())
    return ops.take(ops.concat(parts, -1), np.argsort(np.concatenate(order)), -1)


def _parameter_rows(inputs: Sequence[Tensor], like: Tensor) -> Tensor:
    """(parameters, 1), with as many rows as `like`."""
    ones = ops.ones_like(like[:, :1])
    flat = (ops.reshape(x, (ops.shape(x)[0], math.prod(x.shape[1:]))) for x in inputs)
    return ops.concat([*(ops.asarray(x, like) * ones for x in flat), ones], -1)


def _check_attributes(parameter: tuple[str, tuple[int, ...], int, int], values: Array) -> None:
    """cvxpy relied on these when it compiled the problem, so without them the answer would be another problem's."""
    name, _, sign, definiteness = parameter
    if definiteness:
        values = np.nan_to_num(values, posinf=0, neginf=0)
        values = np.linalg.eigvalsh(values + values.mT)
    signed = (sign or definiteness) * values.reshape(len(values), -1)
    if (wrong := signed.min(axis=1) < -1e-6 * abs(definiteness) * np.abs(signed).max(axis=1)).any():
        what = "eigenvalue" if definiteness else "entry"
        raise InputError(f"In sample {wrong.argmax()}, the parameter {name} has an {what} against its declared sign.")
