"""A node that the user states as an objective and constraints.

The methods are recorded, a node solver finds each sample's minimiser, and the derivative comes from the KKT conditions
by implicit differentiation: Gould, Hartley and Campbell, "Deep declarative networks" (2019).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.node import Status
from karush.core.node_solver import NO_BOUNDS, NodeSolver
from karush.plugins.nodes.declarative.layout import Layout, Unknowns
from karush.plugins.nodes.declarative.method import Method
from karush.plugins.nodes.declarative.objective import objective_at
from karush.plugins.nodes.declarative.recorded import RecordedProblem, kkt_equation
from karush.plugins.nodes.declarative.statement import Statement
from karush.plugins.nodes.kkt.solver_node import SolverNode
from karush.toolkit.nodes import Attached, NodeBatch, NodeInputs, Plan, find_nan, replace_samples, replay


class DeclarativeNode(SolverNode):
    """y(x) = argmin over u of `objective(x, u)`, with `equalities(x, u)` = 0 and `inequalities(x, u)` <= 0.

    The methods see one sample, and are written with `karush.ops` or the framework's own operations. With several
    inputs they take them all before u, and `input_ranks` gives each one's rank. A call may add leading batch axes,
    which broadcast. Gould, Hartley and Campbell, "Deep declarative networks" (2019).

    A large problem in which each term and constraint involves few variables, as in optimal control, is solved on sparse
    matrices, at a cost in proportion to its size. The node finds that out by itself.

    Args:
        solver: A node solver or its name. The default retries failed samples with others.
        starts: How many starts to try. The first is `start(x)`, and the others are drawn around it.
        seed: The seed of those draws.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> from karush import nodes, ops
        >>> class MinKL(nodes.DeclarativeNode):
        ...     def objective(self, x, u):
        ...         return -ops.sum(x * ops.log(u))
        ...     def equalities(self, x, u):
        ...         return ops.sum(u) - 1
        ...     def start(self, x):
        ...         return ops.ones_like(x) / x.shape[0]
        >>> MinKL()([1.0, 3.0]).round(6)
        array([0.25, 0.75])
    """

    starts: int = 1
    seed: int = 0

    objective: Callable[..., Tensor] | None = None
    """`objective(*inputs, u)` gives one number."""
    start: Callable[..., Unknowns] | None = None
    """`start(*inputs)` gives the first guess. u has its structure: an array, or a tuple of arrays."""
    equalities: Callable[..., Tensor] | None = None
    """Optional. `equalities(*inputs, u)` gives an array or a list of arrays, which must be zero."""
    inequalities: Callable[..., Tensor] | None = None
    """Optional. The same, for what must be at most zero."""
    bounds: Callable[..., Tensor] | None = None
    """Optional. `bounds(*inputs)` gives (lower, upper) for u. Either may be None, a number or hold infinities."""
    minimizer: Callable[..., Unknowns] | None = None
    """Optional. `minimizer(*inputs)` solves one sample in NumPy. Its answer is checked, polished and differentiated."""

    def __init__(
        self, *, solver: str | NodeSolver | None = None, starts: int = 1, seed: int = 0, on_failure: str = "raise"
    ) -> None:
        super().__init__(solver=solver, on_failure=on_failure)
        check_count("starts", starts)
        check_count("seed", seed, least=0)
        # A subclass may have set these on the class, and an argument that is left at its default must not hide that.
        for name, value in (("starts", starts), ("seed", seed), ("solver", solver), ("on_failure", on_failure)):
            vars(self).pop(name, None)
            if value != getattr(DeclarativeNode, name):
                setattr(self, name, value)

    def arguments(self, *inputs: Any, start: Unknowns | None = None) -> tuple[NodeInputs, dict[str, Any]]:
        """A call may give a warm `start` with the structure of the value, such as the answer for similar inputs."""
        named, _ = super().arguments(*inputs)
        return named, {"warm_start": start}

    def plan(self, batch: NodeBatch, warm_start: Unknowns | None = None) -> Plan:
        statement = Statement.of(self, batch)
        layout = statement.layout
        method = Method(layout.size, self.solver, self.starts, self.seed, bool(batch.low_precision))
        solve = method.linear_solve(batch.backend)
        equation = kkt_equation(statement.terms, layout.size, (True, *batch.shared), solve)
        differentiable = [statement.captured, *batch.inputs]
        for_the_start = [statement.captured_by_start]
        if warm_start is not None:
            for_the_start.append(layout.warm_start(warm_start, batch))

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z, *factors = found
            z = equation.root(z, factors, [ops.astype(x, "float64") for x in inputs[: len(differentiable)]])
            return layout.unflatten(z[:, : layout.size]), lambda: z[:, layout.size :]

        find = partial(self._find, statement, (True, *batch.shared), method)

        def objective(inputs: Sequence[Tensor], value: Unknowns) -> Tensor:
            parts = zip(layout.parts(value), layout.shapes, strict=True)
            u = ops.concat([ops.reshape(part, (-1, math.prod(shape))) for part, shape in parts if all(shape)], -1)
            given = [ops.astype(x, "float64") for x in inputs[: len(differentiable)]]
            return objective_at(statement.terms, (True, *batch.shared), u, given)

        outputs = method.outputs(statement.constraints)
        return Plan([*differentiable, *for_the_start], find, outputs, attach, objective)

    def _find(self, statement: Statement, shared: Sequence[bool], method: Method, *arrays: Array) -> list[Array]:
        samples = max(map(len, arrays))
        captured, *given = arrays[: len(shared)]
        captured_by_start, *warm_start = arrays[len(shared) :]
        has_nan = find_nan(given, samples)
        inputs = replace_samples(given, has_nan)
        vectors = 1 if self.bounds is None else 3
        shapes = [(statement.layout.size,)] * vectors
        start, *bounds = statement.start.on_host(replay, shared, [captured_by_start, *inputs], shapes)()
        lower, upper = bounds or NO_BOUNDS
        start = np.clip(warm_start[0] if warm_start else start, lower, upper, out=np.empty((samples, start.shape[1])))
        problem = RecordedProblem(
            start,
            lower,
            upper,
            statement.constraints,
            statement.equalities,
            terms=statement.terms,
            inputs=[captured, *inputs],
            shared=shared,
        )
        if self.minimizer is not None and self.solver is None:
            each_sample = ([x[row % len(x)] for x in inputs] for row in range(samples))
            answers = np.stack([_minimize(self.minimizer, statement.layout, sample) for sample in each_sample])
            code, residual, *found = method.verify(attrs.evolve(problem, start=answers))
        else:
            code, residual, *found = method.solve(problem, is_warm=bool(warm_start))
        code[has_nan] = Status.NOT_FINITE
        residual[has_nan] = np.inf
        return [code, residual, *found]


def _minimize(minimizer: Callable[..., Unknowns], layout: Layout, sample: Sequence[Array]) -> Array:
    """The user's own answer for one sample, as a vector."""
    if any(np.isnan(x).any() for x in sample):
        return np.full(layout.size, np.nan)
    answer = minimizer(*(np.array(x) for x in sample))
    shapes = Layout.of(answer).shapes
    if shapes != layout.shapes:
        raise InputError(f"minimizer must give the shapes {layout.shapes} of u, but gave {shapes}.")
    return np.concatenate([np.ravel(part).astype(float) for part in layout.parts(answer)])
