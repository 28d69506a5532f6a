"""The objective terms that depend on a model's scores, and not only on its decisions."""

from collections.abc import Callable

from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import Criterion


def roc_auc() -> Criterion:
    """The area under the ROC curve of the scores, as an objective to maximise.

    Example:
        >>> from karush import rates
        >>> rates.RateProblem(maximize=rates.roc_auc()).goal
        'maximize roc_auc()'
    """
    return Criterion("roc_auc")


def pr_auc() -> Criterion:
    """The area under the precision-recall curve (average precision), as an objective to maximise.

    Example:
        >>> from karush import rates
        >>> rates.RateProblem(maximize=rates.pr_auc()).goal
        'maximize pr_auc()'
    """
    return Criterion("pr_auc")


def cross_entropy() -> Criterion:
    """The mean negative log-likelihood of the labels, with the scores as logits.

    Example:
        >>> from karush import rates
        >>> rates.RateProblem(minimize=rates.cross_entropy()).goal
        'minimize cross_entropy()'
    """
    return Criterion("cross_entropy")


def model_loss() -> Criterion:
    """The model's own `loss(x, y)`, where y holds each label's position among the classes.

    Example:
        >>> from karush import rates
        >>> rates.RateProblem(minimize=rates.model_loss()).goal
        'minimize model_loss()'
    """
    return Criterion("model_loss")


def loss(function: Callable[[Tensor, Tensor], Tensor] | str) -> Criterion:
    """The mean of `function(scores, labels)`, which gives a differentiable loss for each row.

    Args:
        function: For two classes, it gets two tensors of shape (n,), and the labels are 0.0 or 1.0. For more, the
            scores are (n, classes) and the labels are integers. Text and files keep only the function's name, whose
            value is then NaN.

    Example:
        >>> from karush import ops, rates
        >>> def brier(scores, labels):
        ...     return (ops.sigmoid(scores) - labels) ** 2
        >>> rates.loss(brier)
        loss('brier')
    """
    if isinstance(function, str):
        return Criterion("loss", function)
    if not callable(function):
        raise InputError(f"loss takes a function of scores and labels, but got {function!r}.")
    return Criterion("loss", getattr(function, "__name__", type(function).__name__), function)
