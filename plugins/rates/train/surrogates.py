"""The built-in surrogates: differentiable upper bounds on the 0-1 loss.

Each is a function of the lead, which is how far a row's score lies on the side of the wrong decision.
"""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.surrogate import Surrogate


@attrs.frozen
class Logistic(Surrogate):
    """log(1 + exp(lead + margin)).

    With no margin this is the cross-entropy. A margin makes it a smooth hinge, which spends less of the model on rows
    that are far from the threshold.
    """

    margin: float = 1.5

    def __attrs_post_init__(self) -> None:
        check_positive("margin", self.margin, or_zero=True)

    def __call__(self, lead: Tensor) -> Tensor:
        return ops.softplus(lead + self.margin)

    def slope(self, lead: Tensor) -> Tensor:
        # This is the sigmoid. On NumPy arrays, tanh is the faster way to it.
        return ops.tanh((lead + self.margin) * 0.5) * 0.5 + 0.5


@attrs.frozen
class Hinge(Surrogate):
    """max(1 + lead, 0)."""

    def __call__(self, lead: Tensor) -> Tensor:
        return ops.relu(lead + 1)

    def slope(self, lead: Tensor) -> Tensor:
        return ops.asarray(lead > -1, lead)


@attrs.frozen
class Sigmoid(Surrogate):
    """1 / (1 + exp(-lead)). It is bounded, so far outliers have no influence, but it is not convex."""

    def __call__(self, lead: Tensor) -> Tensor:
        return ops.sigmoid(lead)

    def slope(self, lead: Tensor) -> Tensor:
        return (1 - ops.tanh(lead * 0.5) ** 2) * 0.25
