"""The SPO+ loss: Elmachtoub and Grigas, "Smart 'predict, then optimize'" (2022).

The regret of acting on predicted costs is constant between jumps, so it has no useful gradient. SPO+ is a convex upper
bound on it, whose subgradient takes one call of the oracle.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.linear.oracle import Decisions, Oracle, OracleNode
from karush.toolkit.nodes import ADVICE, ForwardResult, Shape

_ZERO_DECISION = 1e-6
"""A solver's rounding may leave this much in an entry of a decision that should be zero."""


class SPOPlus(OracleNode):
    """A loss for each sample that bounds the regret of deciding by predicted costs p when the true ones are c.

    With the minimiser w(c) = argmin of cᵀw over one feasible set, the loss is (2 p - c)ᵀ (w(c) - w(2 p - c)), and its
    gradient in p is 2 (w(c) - w(2 p - c)). Call it as `SPOPlus(oracle)(predicted_costs, true_costs)`, each of the shape
    (n,) after any batch axes. `true_decisions=` gives w(c) where it is known, which halves the oracle's work. To
    maximise, negate both costs. Elmachtoub and Grigas (2022).

    Args:
        oracle: From a NumPy array of costs (rows, n) to a minimiser for each row, or to a `Solution` of them. It must
            take negative costs too.
        batched: False for an oracle that takes one vector (n,) at a time.
        tolerance: How far from optimal the oracle may be, as a share of its objective's terms. A loss that is negative
            by more shows that it does not minimise, and its sample fails as `not_a_minimum`. 1 allows any heuristic.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> def cheapest(costs):
        ...     return np.eye(costs.shape[1])[costs.argmin(axis=1)]
        >>> nodes.SPOPlus(cheapest)([[1.0, 3.0], [3.0, 1.0]], [1.0, 2.0])
        array([0., 5.])
    """

    input_ranks = (1, 1, 1)

    advice = ADVICE | {
        Status.NOT_A_MINIMUM: (
            "the oracle does not minimise: another decision, its own or one in true_decisions, costs less than its "
            "answer. If it maximises, give it negated costs. If it is approximate, raise tolerance"
        ),
    }

    def __init__(
        self, oracle: Oracle, *, batched: bool = True, tolerance: float = 0.01, on_failure: str = "raise"
    ) -> None:
        super().__init__(oracle, batched, on_failure)
        check_positive("tolerance", tolerance, or_zero=True)
        self.tolerance = tolerance

    def value_shape(self, predicted_costs: Shape, true_costs: Shape, true_decisions: Shape | None) -> Shape:
        if predicted_costs == (0,) or true_costs != predicted_costs or true_decisions not in (None, true_costs):
            shapes = [shape for shape in (predicted_costs, true_costs, true_decisions) if shape is not None]
            raise InputError(f"The costs and decisions need the same entries on the last axis, but have {shapes}.")
        return ()

    def saved_shapes(self, predicted_costs: Shape, *_: Shape | None) -> Sequence[Shape]:
        return [predicted_costs]

    def forward(self, predicted_costs: Array, true_costs: Array, true_decisions: Array | None = None) -> ForwardResult:
        reflected_costs = 2 * predicted_costs - true_costs
        if true_decisions is None:
            # One call for both, because an oracle has a cost for each call as well as for each row.
            both = self.decide(np.concatenate([reflected_costs, true_costs]))
            reflected, true = map(Decisions, np.split(both.value, 2), np.split(both.code, 2))
        else:
            reflected = self.decide(reflected_costs)
            true = Decisions(true_decisions, reflected.code)
        gap = true.value - reflected.value
        code = np.where(reflected.code == Status.OPTIMAL, true.code, reflected.code)
        loss = np.vecdot(reflected_costs, gap)
        if (loss < 0).any():
            slack = self.tolerance * (np.abs(true.value) + np.abs(reflected.value)) + _ZERO_DECISION
            is_beaten = loss < -np.vecdot(np.abs(reflected_costs), slack)
            code = np.where(is_beaten & (code == Status.OPTIMAL), Status.NOT_A_MINIMUM, code)
        return ForwardResult(loss, code, saved=[gap])

    def vjp(
        self,
        predicted_costs: Tensor,
        true_costs: Tensor,
        true_decisions: Tensor | None,
        loss: Tensor,
        gap: Tensor,
        cotangent: Tensor,
    ) -> list[Tensor | None]:
        weights = ops.expand_dims(cotangent)
        if true_decisions is None:
            return [2 * weights * gap, -weights * gap, None]
        # This changes no value, but lets a second derivative see that the gap moves with the decisions.
        gap = gap + (true_decisions - ops.stop_gradient(true_decisions))
        return [2 * weights * gap, -weights * gap, weights * (2 * predicted_costs - true_costs)]
