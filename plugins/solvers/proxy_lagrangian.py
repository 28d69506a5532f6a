"""The proxy-Lagrangian game.

One player moves the variables down smooth proxies of the constraints. The other weighs the objective against the
constraints by their true violations, which need no derivative. See Cotter, Jiang and Sridharan, "Two-player games for
efficient non-convex constrained optimization" (2019), Algorithm 2.
"""

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import check_choice
from karush.core.optimizer import Optimizer
from karush.core.problem import Evaluation, Problem
from karush.core.solver import SolverState
from karush.plugins.solvers.ascent import AscentSolver, as_multiplier_optimizer, ascend, initial_moments

MAX_SWAP_CONSTRAINTS = 32
"""Above this, the matrix for swap regret costs more than the rest of a small model's step."""

_OPTIMIZER = Optimizer("rmsprop", 0.02)
_INITIAL_SHARE = 0.1
"""The weight that the constraints share at the start."""
_MIN_SHARE = 1e-5
"""The weight spread evenly at each step, so that a slack constraint which starts to fail is soon felt."""
_ADDITIVE_SCALE = 0.05
"""An additive step is this much of a multiplicative one, so that the two match at a typical weight."""


def _as_optimizer(given: str | Optimizer) -> Optimizer:
    return as_multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class ProxyLagrangian(AscentSolver):
    """The variables descend λ·(objective, proxies), for a λ on the simplex that follows the true violations g.

    An equality h = 0 counts as the two inequalities h <= 0 and -h <= 0. So λ has an entry for the objective, each
    inequality, each equality, and each equality negated, in that order.

    Attributes:
        regret: With "swap", λ is the stationary vector of a column-stochastic matrix, which each step moves along
            (0, g) λᵀ. With "external", λ itself moves along (0, g). The matrix costs m² for m constraints, so "auto"
            means swap up to 32 of them.
        update: "multiplicative" for exponentiated gradient, or "additive" for a step and a Euclidean projection.
        optimizer: What scales those steps: a name, or a `karush.Optimizer` with a name and a learning rate.
    """

    regret: str = "auto"
    update: str = "multiplicative"
    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_as_optimizer)

    def __attrs_post_init__(self) -> None:
        check_choice("regret", self.regret, ("auto", "swap", "external"))
        check_choice("update", self.update, ("multiplicative", "additive"))

    def init(self, problem: Problem) -> SolverState:
        like = problem.backend.scratch(problem.variables[0])
        constraints = np.arange(len(problem.constraints))
        equalities = constraints[len(problem.inequalities) :]
        # The gradient of λ is violations[sources] * signs. The objective's entry has the sign 0.
        sources = np.concatenate([[0], constraints, equalities])
        signs = np.concatenate([[0], np.ones(len(constraints)), -np.ones(len(equalities))])
        size = len(signs)
        weights = _initial_weights(size - 1)
        state = {
            "multipliers": ops.asarray(weights, like),
            "sources": ops.asarray(sources, like, "int64"),
            "signs": ops.asarray(signs, like),
            "ones": ops.ones((size, 1), like),
        }
        if self.regret == "swap" or (self.regret == "auto" and size - 1 <= MAX_SWAP_CONSTRAINTS):
            # Stored transposed, so that each distribution lies along the last axis.
            state["transitions"] = ops.asarray(np.tile(weights, (size, 1)), like)
        return {**state, **initial_moments(self.optimizer, ops.zeros((size,), like))}

    def step(self, state: SolverState, evaluation: Evaluation) -> tuple[Tensor, SolverState]:
        weights = state["multipliers"]
        constraints = evaluation.violations.shape[0]
        if not constraints:
            return evaluation.loss(ops.asarray(weights, evaluation.violations)), state

        gradient = ops.take(ops.asarray(evaluation.violations, weights), state["sources"]) * state["signs"]
        change, moments = ascend(self.optimizer, state, gradient)
        next_state = {**state, **moments, **self._next_multipliers(state, change)}

        equalities = weights.shape[0] - 1 - constraints
        if equalities:
            net_weights = weights[-2 * equalities : -equalities] - weights[-equalities:]
            weights = ops.concat([weights[: -2 * equalities], net_weights])
        return evaluation.loss(ops.asarray(weights, evaluation.violations)), next_state

    def _next_multipliers(self, state: SolverState, change: Tensor) -> SolverState:
        weights = state["multipliers"]
        # On small arrays, a product with ones costs less than a sum.
        ones = state["ones"]
        if "transitions" not in state:
            return {"multipliers": self._step_on_simplex(weights, change, ones)}
        transitions = self._step_on_simplex(state["transitions"], weights[:, None] * change, ones)
        # The matrix moves little in a step, so one power iteration for each step tracks its stationary vector.
        weights = ops.matmul(weights, transitions)
        return {"multipliers": weights / ops.matmul(weights, ones), "transitions": transitions}

    def _step_on_simplex(self, distributions: Tensor, change: Tensor, ones: Tensor) -> Tensor:
        if self.update == "additive":
            return _project_onto_simplex(distributions + change * _ADDITIVE_SCALE)
        grown = distributions * ops.exp(change) + _MIN_SHARE / distributions.shape[-1]
        return grown / ops.matmul(grown, ones)


def _initial_weights(inequalities: int) -> Array:
    if not inequalities:
        return np.ones(1)
    return np.concatenate([[1 - _INITIAL_SHARE], np.full(inequalities, _INITIAL_SHARE / inequalities)])


def _project_onto_simplex(points: Tensor) -> Tensor:
    """The Euclidean projection along the last axis: the shift is the largest (sum of the top j, less 1) / j."""
    descending = -ops.sort(-points)
    shifts = (ops.cumulative_sum(descending) - 1) / (ops.arange(points.shape[-1], points) + 1)
    return ops.relu(points - ops.max(shifts, -1, keepdims=True))
