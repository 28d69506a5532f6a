"""A node that the user states as an objective and constraints."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.node import Status
from karush.core.node_solver import NO_BOUNDS, Attempt, NodeSolver
from karush.plugins.nodes.declarative.recorded import RecordedProblem, results
from karush.plugins.nodes.declarative.statement import Layout, Statement
from karush.plugins.nodes.kkt.fallback import diagnose, search
from karush.plugins.nodes.kkt.solver_node import SolverNode, kkt_findings, report
from karush.plugins.nodes.kkt.verification import verify
from karush.toolkit.nodes.batching import Batch, Inputs
from karush.toolkit.nodes.host_node import Attached, Plan


class DeclarativeNode(SolverNode):
    """y(x) = argmin over u of `objective(x, u)`, with `equalities(x, u)` = 0 and `inequalities(x, u)` <= 0.

    The methods see one sample, and are written with `karush.ops` or the framework's own operations. With several
    inputs they take them all before u, and `input_ranks` gives each one's rank. A call may add leading batch axes,
    which broadcast. Gould, Hartley and Campbell, "Deep declarative networks" (2019).

    `starts` is the number of starts to try, of which the first is `start(x)` and the others are drawn from `seed`.
    """

    starts: int = 1
    seed: int = 0

    objective: Callable[..., Tensor]
    """`objective(*inputs, u)` gives one number."""
    start: Callable[..., Any]
    """`start(*inputs)` gives the first guess. u has its structure: an array, or a tuple of arrays."""
    equalities: Callable[..., Any]
    """Optional. `equalities(*inputs, u)` gives an array or a list of arrays, which must be zero."""
    inequalities: Callable[..., Any]
    """Optional. The same, for what must be at most zero."""
    bounds: Callable[..., Any]
    """Optional. `bounds(*inputs)` gives (lower, upper) for u. Either may be None, a number or hold infinities."""
    minimizer: Callable[..., Any]
    """Optional. `minimizer(*inputs)` solves one sample in NumPy. Its answer is checked, polished and differentiated."""

    def __init__(
        self, *, solver: str | NodeSolver | None = None, starts: int = 1, seed: int = 0, on_failure: str = "raise"
    ) -> None:
        super().__init__(solver=solver, on_failure=on_failure)
        check_count("starts", starts)
        check_count("seed", seed, least=0)
        # A subclass may have set these on the class.
        for name, value in (("starts", starts), ("seed", seed), ("solver", solver), ("on_failure", on_failure)):
            vars(self).pop(name, None)
            if value != getattr(DeclarativeNode, name):
                setattr(self, name, value)

    def arguments(self, *inputs: Any, start: Any = None) -> tuple[Inputs, dict[str, Any]]:
        """A call may give a warm `start` with the structure of the value, such as the answer for similar inputs."""
        return super().arguments(*inputs)[0], {"warm": start}

    def plan(self, batch: Batch, warm: Any = None) -> Plan:
        statement = Statement.of(self, batch)
        layout, count = statement.layout, len(batch.inputs)
        equation = statement.terms.equation(layout.size, [True, *batch.shared])
        guesses = [] if warm is None else [layout.warm_start(warm, batch)]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z = equation.root(found[0], found[1:], [ops.astype(x, "float64") for x in inputs[: count + 1]])
            return layout.unflatten(z[:, : layout.size]), lambda: z[:, layout.size :]

        find = partial(self._find, statement, batch.shared, bool(batch.rounded))
        inputs = [statement.captured, *batch.inputs, statement.captured_by_start, *guesses]
        return Plan(inputs, find, kkt_findings(layout.size, statement.constraints), attach)

    def _find(self, statement: Statement, shared: Sequence[bool], rounded: bool, *arrays: Array) -> list[Array]:
        samples, count = max(map(len, arrays)), len(shared)
        captured, inputs, (captured_by_start, *guesses) = arrays[0], arrays[1 : count + 1], arrays[count + 1 :]
        spoilt = np.zeros(samples, bool)
        for x in inputs:
            spoilt |= np.isnan(x).any(axis=tuple(range(1, x.ndim)))
        if spoilt.any() and not spoilt.all():
            # A framework may refuse a whole batch over one NaN.
            inputs = tuple(
                x[np.where(spoilt, spoilt.argmin(), np.arange(samples))] if len(x) > 1 else x for x in inputs
            )
        start, *bounds = statement.start.on_host(results, [True, *shared], [captured_by_start, *inputs])()
        lower, upper = bounds or NO_BOUNDS
        start = np.clip(guesses[0] if guesses else start, lower, upper, out=np.empty((samples, start.shape[1])))
        sizes = statement.constraints, statement.equalities
        problem = RecordedProblem(start, lower, upper, *sizes, statement.terms, [captured, *inputs], [True, *shared])
        if hasattr(self, "minimizer") and self.solver is None:
            answers = [self._minimize(statement.layout, [x[row % len(x)] for x in inputs]) for row in range(samples)]
            problem = attrs.evolve(problem, start=np.stack(answers))
            found = diagnose(problem, verify(problem, Attempt(problem.start)))
        else:
            found = search(problem, self.solver, self.starts, self.seed, rounded)
        found.code[spoilt], found.residual[spoilt] = Status.NOT_FINITE, np.inf
        return report(found)

    def _minimize(self, layout: Layout, sample: Sequence[Array]) -> Array:
        if any(np.isnan(x).any() for x in sample):
            return np.full(layout.size, np.nan)
        answer = self.minimizer(*(np.array(x) for x in sample))
        if (found := Layout.of(answer)).shapes != layout.shapes:
            raise InputError(f"minimizer must give the shapes {layout.shapes} of u, but gave {found.shapes}.")
        return np.concatenate([np.ravel(part).astype(float) for part in layout.parts(answer)])
