"""The proxy-Lagrangian game of Cotter, Jiang and Sridharan (2019)."""

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_choice
from karush.core.optimizer import Optimizer
from karush.core.problem import Evaluation, Problem
from karush.plugins.solvers.ascent import ascend, multiplier_optimizer, start_ascent
from karush.toolkit.training.loop import IterativeSolver, State

MAX_SWAP_CONSTRAINTS = 32

_OPTIMIZER = Optimizer("rmsprop", 0.02)
_FIRST_SHARE = 0.1
"""The weight that the constraints share at the start."""
_MIN_SHARE = 1e-5
"""The weight spread evenly at each step, so that a slack constraint which starts to fail is soon felt."""
_ADDITIVE_SCALE = 0.05
"""An additive step is this much of a multiplicative one, so that the two match at a typical weight."""


def _optimizer(given: str | Optimizer) -> Optimizer:
    return multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class ProxyLagrangian(IterativeSolver):
    """The variables descend λ·(objective, proxies), for a λ on the simplex that follows the true violations g.

    With `regret="swap"`, λ is the stationary vector of a column-stochastic matrix, which each step moves along
    (0, g) λᵀ. With "external", λ itself moves along (0, g). The matrix costs m² for m constraints, so "auto" means
    swap up to 32 of them. An equality counts as two inequalities.
    """

    regret: str = "auto"
    update: str = "multiplicative"
    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_optimizer)

    def __attrs_post_init__(self) -> None:
        check_choice("regret", self.regret, ("auto", "swap", "external"))
        check_choice("update", self.update, ("multiplicative", "additive"))

    def init(self, problem: Problem) -> State:
        count = len(problem.inequalities) + 2 * len(problem.equalities)
        like = problem.backend.scratch(problem.variables[0])
        weights = np.array([1 - _FIRST_SHARE * bool(count), *np.full(count, _FIRST_SHARE / max(count, 1))])
        # Player 0 is the objective, and the last ones are the equalities again, turned around.
        own = np.arange(len(problem.constraints))
        sources, signs = (
            np.r_[0, own, own[len(problem.inequalities) :]],
            np.r_[0, np.where(np.arange(count) < len(own), 1, -1)],
        )
        state = {
            "multipliers": ops.asarray(weights, like),
            "sources": ops.asarray(sources, like, "int64"),
            "signs": ops.asarray(signs, like),
            "ones": ops.ones((count + 1, 1), like),
        }
        if self.regret == "swap" or (self.regret == "auto" and count <= MAX_SWAP_CONSTRAINTS):
            # Stored transposed, so that each distribution lies along the last axis.
            state["transitions"] = ops.asarray(np.tile(weights, (count + 1, 1)), like)
        return {**state, **start_ascent(self.optimizer, ops.zeros((count + 1,), like))}

    def step(self, state: State, evaluation: Evaluation) -> tuple[Tensor, State]:
        weights, count = state["multipliers"], evaluation.violations.shape[0]
        if not count:
            return evaluation.loss(ops.asarray(weights, evaluation.violations)), state
        gradient = ops.take(ops.asarray(evaluation.violations, weights), state["sources"]) * state["signs"]
        if equalities := weights.shape[0] - 1 - count:
            signed = weights[-2 * equalities : -equalities] - weights[-equalities:]
            weights = ops.concat([weights[: -2 * equalities], signed])
        change, moments = ascend(self.optimizer, state, gradient)
        played = self._play(state, change)
        return evaluation.loss(ops.asarray(weights, evaluation.violations)), {**state, **moments, **played}

    def _play(self, state: State, change: Tensor) -> State:
        # On small arrays, a product with ones costs less than a sum.
        weights, ones = state["multipliers"], state["ones"]
        if "transitions" not in state:
            return {"multipliers": self._move(weights, change, ones)}
        transitions = self._move(state["transitions"], weights[:, None] * change, ones)
        # The matrix moves little in a step, so one power iteration for each step tracks its stationary vector.
        weights = ops.matmul(weights, transitions)
        return {"multipliers": weights / ops.matmul(weights, ones), "transitions": transitions}

    def _move(self, distributions: Tensor, change: Tensor, ones: Tensor) -> Tensor:
        if self.update == "additive":
            return _onto_simplex(distributions + change * _ADDITIVE_SCALE)
        grown = distributions * ops.exp(change) + _MIN_SHARE / distributions.shape[-1]
        return grown / ops.matmul(grown, ones)


def _onto_simplex(points: Tensor) -> Tensor:
    """The Euclidean projection along the last axis: the shift is the largest (sum of the top j, less 1) / j."""
    sums = ops.cumulative_sum(-ops.sort(-points))
    shifts = (sums - 1) / (ops.arange(points.shape[-1], points) + 1)
    return ops.relu(points - ops.max(shifts, -1, keepdims=True))
