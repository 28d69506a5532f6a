"""A cvxpy problem as a node: Agrawal and others, "Differentiable convex optimization layers" (2019).

cvxpy compiles the problem once, into a cone program whose data are affine in the parameters. Each call solves that
program, as a QP if it is one, verifies the answer, and differentiates its optimality conditions.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.node import Solution
from karush.core.node_solver import NodeSolver
from karush.core.storage import Record, Saveable
from karush.plugins.nodes.conic.canonical_form import ConeForm
from karush.plugins.nodes.conic.compiling import compile_problem
from karush.plugins.nodes.conic.derivative import ConeDerivative
from karush.plugins.nodes.conic.factors import ConeFactors
from karush.plugins.nodes.conic.methods import solve_form
from karush.plugins.nodes.kkt.solver_node import SolverNode
from karush.plugins.nodes.kkt.verified import Verified
from karush.toolkit.nodes import Attached, NodeBatch, NodeInputs, Plan, as_array


class Convex(SolverNode, Saveable):
    """The map from the `parameters` of a cvxpy problem to its optimal `variables`.

    A call takes the parameters' values in order, each with any batch axes before its own shape. It gives one variable,
    of the shape (*batch, *variable.shape), or a tuple of several. The multipliers are those of the cone program that
    cvxpy makes of the problem. An upper limit of infinity, or a lower one of minus infinity, turns its row off.

    A call may give a warm `start`: the value for similar inputs, or better their `Solution`. It speeds up a quadratic
    program. Other cones are solved by an interior-point method, which has no use for it.

    Args:
        problem: A `cvxpy.Problem` that is DPP, with linear, second-order, exponential, power and semidefinite cones.
        parameters: All of its parameters. A value must have the sign and the zeros that its parameter declares.
        variables: Those of its variables to return, and any of its constraints' `dual_variables`.
        gp: Whether it is a geometric program, as in cvxpy's `solve(gp=True)`.
        solver: A node solver or its name. By default a QP is solved as by `QP`, and another problem by Clarabel.
        on_failure: "raise", or "mask" to give zeros for a sample that has no verified answer.

    Example:
        >>> import cvxpy as cp
        >>> from karush import nodes
        >>> x, u = cp.Parameter(2), cp.Variable(2)
        >>> problem = cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1])
        >>> nodes.Convex(problem, [x], [u])([3.0, 4.0]).round(6)
        array([0.6, 0.8])
    """

    quick_start = True

    def __init__(
        self,
        problem: Any,
        parameters: Sequence[Any],
        variables: Sequence[Any],
        *,
        gp: bool = False,
        solver: str | NodeSolver | None = None,
        on_failure: str = "raise",
    ) -> None:
        super().__init__(solver=solver, on_failure=on_failure)
        if isinstance(problem, ConeForm):  # From a file.
            self._form = problem
        else:
            self._form = compile_problem(problem, _as_list(parameters), _as_list(variables), gp)
        self.input_ranks = tuple(
            len(parameter.shape) for parameter in self._form.parameters if parameter.logarithm_of is None
        )

    def to_record(self) -> Record:
        """The compiled problem, so that loading needs no cvxpy object."""
        return {"form": self._form.to_record(), "solver": self.solver, "on_failure": self.on_failure}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """The node that `to_record` describes."""
        form = ConeForm.from_record(record["form"])
        return cls(form, (), (), solver=record["solver"], on_failure=record["on_failure"])

    def arguments(self, *inputs: Any, start: Any = None) -> tuple[NodeInputs, dict[str, Any]]:
        """The parameters' values, and any warm `start`."""
        named, _ = super().arguments(*inputs)
        return named, {"start": start}

    def plan(self, batch: NodeBatch, start: Any = None) -> Plan:
        """Solve on the host, and attach the answer as a root of the optimality conditions."""
        form = self._form
        for parameter, shape in zip(form.parameters, batch.sample_shapes, strict=False):
            if shape != parameter.shape:
                raise InputError(
                    f"The value of the parameter {parameter.name} must end in the shape {parameter.shape}, "
                    f"but has {shape}."
                )
        derivative = ConeDerivative(batch.backend, form, self._find, batch.like)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            parameters = self._with_logarithms([ops.astype(x, "float64") for x in inputs[: len(batch.inputs)]])
            for index in form.linear_costs:
                parameters[index] = self.watch_linear_cost(batch.backend, parameters[index])
            z = derivative.root(found, parameters, inputs)
            values = form.read_outputs(z)
            return tuple(values) if len(values) > 1 else values[0], lambda: z[:, form.size :]

        inputs = batch.inputs if start is None else [*batch.inputs, *self._start_rows(start, batch)]
        return Plan(inputs, derivative.search, derivative.outputs, attach)

    def _find(self, *inputs: Array) -> Verified[ConeFactors]:
        form = self._form
        given = len(self.input_ranks)
        for parameter, values in zip(form.parameters, inputs[:given], strict=False):
            parameter.check(values)
        problem = form.make_problem(self._with_logarithms(inputs[:given]), max(map(len, inputs)))
        start = form.guess_point(inputs[given:]) if len(inputs) > given else None
        return solve_form(form, problem, self.solver, start)

    def _with_logarithms(self, given: Sequence[Tensor]) -> list[Tensor]:
        """The values of all the form's parameters."""
        sources = [parameter.logarithm_of for parameter in self._form.parameters]
        return [*given, *(ops.log(given[source]) for source in sources if source is not None)]

    def _start_rows(self, start: Any, batch: NodeBatch) -> list[Tensor]:
        """Each variable of a warm start, and then any multipliers, with a row for each sample."""
        value = start.value if isinstance(start, Solution) else start
        shapes = [places.shape for places in self._form.outputs]
        parts = list(_as_list(value)) if len(shapes) > 1 else [value]
        if isinstance(start, Solution):
            shapes.append((self._form.cones.rows,))
            parts.append(start.multipliers)
        parts = [ops.asarray(as_array("start", part), batch.like, "float64") for part in parts]
        try:
            parts = [ops.broadcast_to(x, (*batch.shape, *shape)) for x, shape in zip(parts, shapes, strict=True)]
        except Exception as error:  # Each framework has an error of its own for this.
            found = [tuple(part.shape) for part in parts]
            raise InputError(
                f"start must have the shapes {shapes}, with or without the batch axes, but has {found}."
            ) from error
        samples = math.prod(batch.shape)
        return [
            ops.stop_gradient(ops.reshape(x, (samples, math.prod(shape))))
            for x, shape in zip(parts, shapes, strict=True)
        ]


def _as_list(leaves: Any) -> Sequence[Any]:
    return leaves if isinstance(leaves, list | tuple) else [leaves]
