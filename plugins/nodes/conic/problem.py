"""The problem that a `Convex` node hands to its solver."""

import attrs
import numpy as np

from karush.core.node_solver import Attempt, ConeProblem, ConeSizes, NodeSolver

__all__ = ["ConeProblem", "ConeSizes", "Rescaled"]  # ALIAS


@attrs.frozen
class Rescaled(NodeSolver):
    """`solver`, with x measured in units of the farthest limit. Conic solvers expect an answer of about unit size."""

    solver: NodeSolver

    def supports(self, problem: object) -> bool:
        return isinstance(problem, ConeProblem)

    def solve(self, problem: ConeProblem) -> Attempt:
        reach = np.abs(problem.b / problem.units[1]).max(axis=1, keepdims=True, initial=1)
        found = self.solver.solve(attrs.evolve(problem, P=problem.P * reach[..., None], b=problem.b / reach))
        return attrs.evolve(found, value=found.value * reach)
