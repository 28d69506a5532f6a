"""The cost-sensitive loss that a model descends: a surrogate bound on the total cost of its decisions.

For two classes, `scores` and `costs` are (n,), and a cost is that of a positive decision less that of a negative one.
For k classes, both are (n, k). With two classes and the surrogate S, the loss is

    sum over the rows of |cost| · S(sign(cost) · score).

The argument of S is the lead: how far the score lies on the side of the costlier decision. With k classes, a class's
score is taken relative to the log-sum-exp of the others.
"""

import math

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.surrogate import Surrogate

_LOWEST_SCORE = -1e30
"""Takes a class out of a log-sum-exp. Minus infinity would give NaN gradients."""


def surrogate_loss(surrogate: Surrogate, scores: Tensor, costs: Tensor) -> Tensor:
    """A bound on the total cost of the decisions above that of the cheapest ones, times `surrogate(0)`.

    The costs of k classes come from `centre_costs`. The cheapest class is charged what it would save whenever it is
    not chosen, and a costly one its cost whenever it is.
    """
    signs = ops.asarray(ops.sign(costs), scores)
    sizes = ops.asarray(abs(costs), scores)
    if len(scores.shape) == 1:
        return ops.matmul(sizes, surrogate(signs * scores))
    # A chosen class may trail the log-sum-exp of its k - 1 rivals by log(k - 1).
    allowance = ops.asarray(costs > 0, costs) * math.log(scores.shape[1] - 1)
    leads = signs * (scores - _rival_scores(scores)) + ops.asarray(allowance, scores)
    return ops.sum(sizes * surrogate(leads))


def surrogate_gradient(surrogate: Surrogate, scores: Tensor, costs: Tensor) -> Tensor | None:
    """The gradient of `surrogate_loss` in the scores, where a formula for it is at hand."""
    if len(scores.shape) > 1:
        return None
    slope = surrogate.slope(ops.sign(costs) * scores)
    return None if slope is None else ops.stop_gradient(costs * slope)


def centre_costs(costs: Tensor) -> Tensor:
    """Each row's costs of k classes, less its second lowest.

    Then only the cheapest class is pushed up, so a model that always chooses it firmly has no loss left.
    """
    if len(costs.shape) == 1:
        return costs
    return costs - ops.sort(costs)[:, 1:2]


def decision_indicators(scores: Tensor) -> Tensor:
    """The decision rule, as 0 and 1: positive above 0, or else the first class with the highest score."""
    if len(scores.shape) == 1:
        return ops.asarray(scores > 0, scores)
    chosen = ops.expand_dims(ops.argmax(scores))
    return ops.asarray(ops.equal(chosen, ops.arange(scores.shape[1], chosen)), scores)


def _rival_scores(scores: Tensor) -> Tensor:
    """For each class, the log-sum-exp of the other classes' scores."""
    is_top = decision_indicators(scores) > 0
    total = ops.logsumexp(scores, 1, keepdims=True)
    # Taking the top class out of the total would cancel to nothing, so its rivals are summed afresh.
    without_top = ops.where(is_top, _LOWEST_SCORE, scores)
    without_own = total + ops.log1p(-ops.exp(without_top - total))
    return ops.where(is_top, ops.logsumexp(without_top, 1, keepdims=True), without_own)
