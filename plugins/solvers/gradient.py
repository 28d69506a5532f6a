"""Plain descent, for problems with no constraints."""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.problem import Evaluation, Problem
from karush.toolkit.training.loop import IterativeSolver, State


@attrs.frozen
class Gradient(IterativeSolver):
    def supports(self, problem: Problem) -> bool:
        return not problem.constraints

    def init(self, problem: Problem) -> State:
        return {"weights": ops.ones((1,), problem.variables[0])}

    def step(self, state: State, evaluation: Evaluation) -> tuple[Tensor, State]:
        return evaluation.loss(state["weights"]), state
