"""Plain descent, for problems with no constraints."""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.problem import Evaluation, Problem
from karush.core.solver import SolverState
from karush.toolkit.training import IterativeSolver


@attrs.frozen
class Gradient(IterativeSolver):
    """Hands the objective to the optimiser with a weight of 1."""

    def supports(self, problem: Problem) -> bool:
        return not problem.constraints

    def init(self, problem: Problem) -> SolverState:
        return {"weights": ops.ones((1,), problem.variables[0])}

    def step(self, state: SolverState, evaluation: Evaluation) -> tuple[Tensor, SolverState]:
        return evaluation.loss(state["weights"]), state
