"""The Lagrangian with a quadratic penalty."""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.optimizer import Optimizer
from karush.plugins.solvers.ascent import multiplier_optimizer
from karush.plugins.solvers.lagrangian import Lagrangian
from karush.toolkit.training.loop import State

_OPTIMIZER = Optimizer("sgd", 0.1)


def _optimizer(given: str | Optimizer) -> Optimizer:
    return multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class AugmentedLagrangian(Lagrangian):
    """Weighs each constraint by max(λ + penalty · g, 0), or by λ + penalty · g for an equality.

    That is the gradient of Rockafellar's (1973) augmented Lagrangian. The penalty reacts at once to a violation,
    which damps the oscillation of plain descent and ascent, so the last iterate converges.
    """

    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_optimizer)
    penalty: float = attrs.field(default=2.0, validator=lambda _, __, value: check_positive("penalty", value))

    def _weigh(self, state: State, violations: Tensor) -> tuple[Tensor, Tensor]:
        weights = ops.maximum(state["multipliers"] + violations * self.penalty, state["lowest"])
        return weights, (weights - state["multipliers"]) / self.penalty
