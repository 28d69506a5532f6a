"""Differentiable stand-ins for a wrong decision, and the loss that they make of per-row costs."""

import math

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.surrogate import Surrogate

_LOWEST = -1e30


@attrs.frozen
class Logistic(Surrogate):
    """log(1 + exp(lead + margin)).

    With no margin this is the cross-entropy. A margin makes it a smooth hinge, which spends less of the model on rows
    that are far from the threshold.
    """

    margin: float = attrs.field(
        default=1.5, validator=lambda _, __, value: check_positive("margin", value, or_zero=True)
    )

    def __call__(self, lead: Tensor) -> Tensor:
        return ops.softplus(lead + self.margin)

    def slope(self, lead: Tensor) -> Tensor:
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
    """1 / (1 + exp(-lead)). It is bounded, so far outliers stop pulling, but it is not convex."""

    def __call__(self, lead: Tensor) -> Tensor:
        return ops.sigmoid(lead)

    def slope(self, lead: Tensor) -> Tensor:
        return (1 - ops.tanh(lead * 0.5) ** 2) * 0.25


def surrogate_loss(surrogate: Surrogate, scores: Tensor, costs: Tensor) -> Tensor:
    """A bound on the total cost of the decisions above that of the cheapest ones, times `surrogate(0)`.

    For two classes, `scores` and `costs` are (n,), and a cost is that of a positive decision less that of a negative
    one. For k classes, both are (n, k) and the costs are `centred`. The cheapest class is charged what it would save
    whenever it is not chosen, and a costly one its cost whenever it is.
    """
    if len(scores.shape) == 1:
        return ops.matmul(ops.asarray(abs(costs), scores), surrogate(ops.asarray(ops.sign(costs), scores) * scores))
    # A chosen class may trail the log-sum-exp of its k - 1 rivals by log(k - 1).
    allowance = ops.asarray(costs > 0, costs) * math.log(scores.shape[1] - 1)
    leads = ops.asarray(ops.sign(costs), scores) * (scores - _rivals(scores)) + ops.asarray(allowance, scores)
    return ops.sum(ops.asarray(abs(costs), scores) * surrogate(leads))


def centred(costs: Tensor) -> Tensor:
    """Each row's costs of k classes, less its second lowest.

    Then only the cheapest class is pulled up, so a model that always chooses it firmly has no loss left.
    """
    return costs if len(costs.shape) == 1 else costs - ops.sort(costs)[:, 1:2]


def surrogate_gradient(surrogate: Surrogate, scores: Tensor, costs: Tensor) -> Tensor | None:
    """The gradient of `surrogate_loss` in the scores, where a formula for it is at hand."""
    slope = surrogate.slope(ops.sign(costs) * scores) if len(scores.shape) == 1 else None
    return None if slope is None else ops.stop_gradient(costs * slope)


def indicators(scores: Tensor) -> Tensor:
    """The decision rule, as 0 and 1: positive above 0, or else the first class with the highest score."""
    if len(scores.shape) == 1:
        return ops.asarray(scores > 0, scores)
    chosen = ops.expand_dims(ops.argmax(scores))
    return ops.asarray(ops.equal(chosen, ops.arange(scores.shape[1], chosen)), scores)


def _rivals(scores: Tensor) -> Tensor:
    """For each class, the log-sum-exp of the other classes' scores."""
    is_top, total = indicators(scores), ops.logsumexp(scores, 1, keepdims=True)
    # Taking the top class out of the total would cancel to nothing, so its rivals are summed afresh.
    without_top = ops.where(is_top > 0, _LOWEST, scores)
    without_own = total + ops.log1p(-ops.exp(without_top - total))
    return ops.where(is_top > 0, ops.logsumexp(without_top, 1, keepdims=True), without_own)
