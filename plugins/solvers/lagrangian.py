"""Descent on the variables and projected ascent on the multipliers."""

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.optimizer import Optimizer
from karush.core.problem import Evaluation, Problem
from karush.plugins.solvers.ascent import ascend, multiplier_optimizer, start_ascent
from karush.toolkit.training.loop import IterativeSolver, State

_OPTIMIZER = Optimizer("rmsprop", 0.003)


def _optimizer(given: str | Optimizer) -> Optimizer:
    return multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class Lagrangian(IterativeSolver):
    """Descends f + λ·g, while λ ascends the true violations g. An inequality's λ stays at or above 0."""

    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_optimizer)

    def init(self, problem: Problem) -> State:
        lowest = np.repeat([0, -np.inf], [len(problem.inequalities), len(problem.equalities)])
        zeros = ops.zeros(lowest.shape, problem.backend.scratch(problem.variables[0]))
        return {"multipliers": zeros, "lowest": ops.asarray(lowest, zeros), **start_ascent(self.optimizer, zeros)}

    def step(self, state: State, evaluation: Evaluation) -> tuple[Tensor, State]:
        weights, gradient = self._weigh(state, ops.asarray(evaluation.violations, state["multipliers"]))
        change, moments = ascend(self.optimizer, state, gradient)
        multipliers = ops.maximum(state["multipliers"] + change, state["lowest"])
        loss = evaluation.loss(ops.asarray(ops.concat([ops.ones((1,), weights), weights]), evaluation.violations))
        return loss, {**state, **moments, "multipliers": multipliers}

    def _weigh(self, state: State, violations: Tensor) -> tuple[Tensor, Tensor]:
        """The constraints' weights in the loss, and the multipliers' gradient."""
        return state["multipliers"], violations
