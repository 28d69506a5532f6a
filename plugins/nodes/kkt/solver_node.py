"""The base of the nodes that hand a problem to a node solver, and the warning that linear programs share."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.node import Status
from karush.core.node_solver import NodeSolver
from karush.plugins.nodes.kkt.fallback import resolve_solver
from karush.toolkit.nodes.host_node import HostNode

MAX_UNKNOWNS = 4096
"""The dense factors of one sample take memory as the square of this, and time as its cube."""


class SolverNode(HostNode):
    """`solver` is a node solver or its name. The default chooses one, and retries failed samples with others."""

    solver: str | NodeSolver | None = None
    _has_warned_of_linear_cost = False

    def __init__(self, *, solver: str | NodeSolver | None = None, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        if solver is not None:
            resolve_solver(solver)
        self.solver = solver

    def explain_failure(self, status: Status, inputs: Mapping[str, Array]) -> str:
        """Bounds that cross are named."""
        if status == Status.INFEASIBLE and "lower" in inputs and "upper" in inputs:
            crossed = np.flatnonzero(inputs["lower"] > inputs["upper"])
            if len(crossed):
                return f"it is infeasible: lower is above upper for variable {crossed[0]}"
        return super().explain_failure(status, inputs)

    def watch_linear_cost(self, backend: Backend, cost: Tensor) -> Tensor:
        """The cost of a linear program, unchanged. The first backward pass that reaches it warns that it gets zero."""
        if self._has_warned_of_linear_cost:
            return cost

        def warn(_: Tensor, cotangent: Tensor, *__: Sequence[object]) -> list[Tensor]:
            if not self._has_warned_of_linear_cost:
                self._has_warned_of_linear_cost = True
                warnings.warn(
                    f"This {type(self).__name__} is a linear program, whose minimiser does not move with small changes "
                    "of its cost. The gradient in the cost is zero, so nothing before it can learn. Add a small "
                    "quadratic term, such as Q = 0.1 * I or 0.1 * cp.sum_squares(u), or learn the cost with "
                    "nodes.SPOPlus or nodes.Perturbed.",
                    stacklevel=1,
                )
            return [cotangent]

        return backend.with_pullback(cost, [cost], warn, [])


def column_advice(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """A sentence for an error about shapes, if one of these vectors has a single entry for a sample."""
    for name, shape in shapes.items():
        if shape == (1,):
            return f" If {name} is a column, drop its last axis: it is read as a batch of vectors with one entry."
    return ""
