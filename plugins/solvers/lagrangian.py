"""Descent on the variables and projected ascent on the multipliers (Arrow, Hurwicz and Uzawa, 1958)."""

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.optimizer import Optimizer
from karush.core.problem import Evaluation, Problem
from karush.core.solver import SolverState
from karush.plugins.solvers.ascent import AscentSolver, as_multiplier_optimizer, ascend, initial_moments

_OPTIMIZER = Optimizer("rmsprop", 0.003)


def _as_optimizer(given: str | Optimizer) -> Optimizer:
    return as_multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class Lagrangian(AscentSolver):
    """Descends f + λ·g, while λ ascends the true violations g. An inequality's λ stays at or above 0.

    Attributes:
        optimizer: What moves λ: a name, or a `karush.Optimizer` with a name and a learning rate.
    """

    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_as_optimizer)

    def init(self, problem: Problem) -> SolverState:
        lowest = np.repeat([0, -np.inf], [len(problem.inequalities), len(problem.equalities)])
        zeros = ops.zeros(lowest.shape, problem.backend.scratch(problem.variables[0]))
        return {"multipliers": zeros, "lowest": ops.asarray(lowest, zeros), **initial_moments(self.optimizer, zeros)}

    def step(self, state: SolverState, evaluation: Evaluation) -> tuple[Tensor, SolverState]:
        violations = ops.asarray(evaluation.violations, state["multipliers"])
        constraint_weights, gradient = self.weigh(state, violations)
        change, moments = ascend(self.optimizer, state, gradient)
        multipliers = ops.maximum(state["multipliers"] + change, state["lowest"])
        weights = ops.concat([ops.ones((1,), constraint_weights), constraint_weights])
        loss = evaluation.loss(ops.asarray(weights, evaluation.violations))
        return loss, {**state, **moments, "multipliers": multipliers}

    def weigh(self, state: SolverState, violations: Tensor) -> tuple[Tensor, Tensor]:
        """The constraints' weights in the loss, and the multipliers' gradient."""
        return state["multipliers"], violations

    def multipliers(self, state: SolverState, units: Array) -> Array:
        """λ as prices: how much of the objective one more unit of each constraint would save.

        `units` holds what the objective, and then each constraint, was divided by in training.
        """
        scaled = ops.to_numpy(state["multipliers"])
        prices: Array = scaled * (units[0] / units[1:]).astype(scaled.dtype)
        return prices
