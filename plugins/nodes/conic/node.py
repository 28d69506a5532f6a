"""A cvxpy problem as a node: Agrawal and others, "Differentiable convex optimization layers" (2019).

cvxpy compiles the problem once, into a cone program whose data are affine in the parameters. Each call solves that
program, polishes the answer, and differentiates its optimality conditions.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.node_solver import NodeSolver
from karush.core.storage import Record, Saveable
from karush.plugins.nodes.conic.canonical_form import ConeForm
from karush.plugins.nodes.conic.compiling import compile_problem
from karush.plugins.nodes.conic.cones import CONES
from karush.plugins.nodes.conic.solve import solve_conic
from karush.plugins.nodes.kkt.solver_node import SolverNode
from karush.toolkit.nodes import Attached, Equation, NodeBatch, Plan, solve_by_inverse


class Convex(SolverNode, Saveable):
    """The map from the `parameters` of a cvxpy problem to its optimal `variables`.

    A call takes the parameters' values in order, each with any batch axes before its own shape. It gives one variable,
    of the shape (*batch, *variable.shape), or a tuple of several. The multipliers are those of the cone program that
    cvxpy makes of the problem. An upper limit of infinity, or a lower one of minus infinity, turns its row off.

    Args:
        problem: A `cvxpy.Problem` that is DPP, with linear, second-order, exponential and semidefinite cones.
        parameters: All of its parameters. A value must have the sign and the zeros that its parameter declares.
        variables: Those of its variables to return.
        solver: A node solver or its name. The default is Clarabel, with SCS for the samples that it fails.
        on_failure: "raise", or "mask" to give zeros for a sample that has no verified answer.

    Example:
        >>> import cvxpy as cp
        >>> from karush import nodes
        >>> x, u = cp.Parameter(2), cp.Variable(2)
        >>> problem = cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1])
        >>> nodes.Convex(problem, [x], [u])([3.0, 4.0]).round(6)
        array([0.6, 0.8])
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
        if isinstance(problem, ConeForm):  # From a file.
            self._form = problem
        else:
            self._form = compile_problem(problem, _as_list(parameters), _as_list(variables))
        self.input_ranks = tuple(len(parameter.shape) for parameter in self._form.parameters)

    def to_record(self) -> Record:
        """The compiled problem, so that loading needs no cvxpy object."""
        return {"form": self._form.to_record(), "solver": self.solver, "on_failure": self.on_failure}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """The node that `to_record` describes."""
        form = ConeForm.from_record(record["form"])
        return cls(form, (), (), solver=record["solver"], on_failure=record["on_failure"])

    def plan(self, batch: NodeBatch) -> Plan:
        """Solve on the host, and attach the answer as a root of the optimality conditions."""
        form = self._form
        for parameter, shape in zip(form.parameters, batch.sample_shapes, strict=True):
            if shape != parameter.shape:
                raise InputError(
                    f"The value of the parameter {parameter.name} must end in the shape {parameter.shape}, "
                    f"but has {shape}."
                )
        equation = _equation(batch.backend, form)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z, inverse, cases = found
            inputs = list(inputs)
            for index in form.linear_costs:
                inputs[index] = self.watch_linear_cost(batch.backend, inputs[index])
            z = equation.root(z, [inverse], [cases, _parameter_rows(inputs, z)])
            padded = ops.concat([ops.zeros_like(z[:, :1]), z], -1)
            values = [
                ops.reshape(ops.take(padded, places.ravel(), -1), (ops.shape(z)[0], *places.shape))
                for places in form.outputs
            ]
            return tuple(values) if len(values) > 1 else values[0], lambda: z[:, form.size :]

        shapes = (form.unknowns,), (form.unknowns, form.unknowns), (form.unknowns - form.size,)
        return Plan(batch.inputs, self._find, [(shape, "float64") for shape in shapes], attach)

    def _find(self, *inputs: Array) -> list[Array]:
        form = self._form
        for parameter, values in zip(form.parameters, inputs, strict=True):
            parameter.check(values)
        samples = max(map(len, inputs))
        problem = form.make_problem(_parameter_rows(inputs, np.zeros((samples, 1))))
        return solve_conic(problem, self.solver, form.output_entries).to_arrays()


def _as_list(leaves: Any) -> Sequence[Any]:
    return leaves if isinstance(leaves, list | tuple) else [leaves]


@lru_cache(32)
def _equation(backend: Backend, form: ConeForm) -> Equation:
    return Equation(backend, partial(_conditions, form), solve_by_inverse).with_traced_vjp()


def _conditions(form: ConeForm, z: Tensor, cases: Tensor, parameters: Tensor) -> Tensor:
    """The equations of `ConeConditions`, on tensors and as functions of the parameters."""
    size = form.size
    samples = ops.shape(z)[0]
    gradient_and_slacks = form.apply(z, parameters)
    parts = [gradient_and_slacks[:, :size]]
    places = [np.arange(size)]
    for kind, rows in form.cones.blocks:
        block = size + rows.ravel()
        s = ops.reshape(ops.take(gradient_and_slacks, block, -1), (samples, *rows.shape))
        y = ops.reshape(ops.take(z, block, -1), (samples, *rows.shape))
        equations = CONES[kind].equations(s, y, ops.expand_dims(ops.take(cases, rows[:, 0], -1)))
        parts.append(ops.reshape(equations, (samples, rows.size)))
        places.append(block)
    return ops.take(ops.concat(parts, -1), np.argsort(np.concatenate(places)), -1)


def _parameter_rows(inputs: Sequence[Tensor], like: Tensor) -> Tensor:
    """Each sample's flattened parameters and then a one, with as many rows as `like`."""
    ones = ops.ones_like(like[:, :1])
    flat = (ops.reshape(x, (ops.shape(x)[0], math.prod(x.shape[1:]))) for x in inputs)
    return ops.concat([*(ops.asarray(x, like) * ones for x in flat), ones], -1)
