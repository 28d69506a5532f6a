"""The Lagrangian with a quadratic penalty, also called the method of multipliers.

For the objective f and the constraints g <= 0, the variables descend and the multipliers λ ascend

    f + sum(max(λ + penalty · g, 0)² - λ²) / (2 · penalty).

An equality has no max. `state["lowest"]` is that floor: 0 for an inequality, and minus infinity for an equality.
"""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.optimizer import Optimizer
from karush.core.solver import SolverState
from karush.plugins.solvers.ascent import as_multiplier_optimizer
from karush.plugins.solvers.lagrangian import Lagrangian

_OPTIMIZER = Optimizer("sgd", 0.1)


def _as_optimizer(given: str | Optimizer) -> Optimizer:
    return as_multiplier_optimizer(given, _OPTIMIZER)


@attrs.frozen
class AugmentedLagrangian(Lagrangian):
    """Weighs each constraint by max(λ + penalty · g, 0), or by λ + penalty · g for an equality.

    That is the gradient of Rockafellar's (1973) augmented Lagrangian. The penalty reacts at once to a violation,
    which damps the oscillation of plain descent and ascent, so the last iterate converges.

    Attributes:
        optimizer: What moves λ: a name, or a `karush.Optimizer` with a name and a learning rate.
        penalty: The factor of the squared violations.
    """

    optimizer: Optimizer = attrs.field(default=_OPTIMIZER, converter=_as_optimizer)
    penalty: float = 2.0

    def __attrs_post_init__(self) -> None:
        check_positive("penalty", self.penalty)

    def weigh(self, state: SolverState, violations: Tensor) -> tuple[Tensor, Tensor]:
        weights = ops.maximum(state["multipliers"] + violations * self.penalty, state["lowest"])
        gradient = (weights - state["multipliers"]) / self.penalty
        return weights, gradient
