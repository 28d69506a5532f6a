"""Objectives that read the scores themselves, and not the decisions: AUCs and differentiable losses.

An AUC has no derivative, so the model descends a pairwise ranking loss, in which a pair of a positive and a negative
row weighs what the AUC would gain if they changed places, as in LambdaRank (Burges, Ragno and Le, 2006). Scores, labels
and weights are each (n,), except that the scores of k > 2 classes are (n, k).
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.model import SupportsLoss
from karush.core.surrogate import Surrogate
from karush.plugins.rates.language.expressions import Criterion

AUCS = ("roc_auc", "pr_auc")

_BINS = 32
"""Comparing rows with this many bins makes an AUC's proxy linear in the rows, where pairs would be quadratic."""
_CROSS_ENTROPY_WEIGHT = 0.01
"""An AUC ignores the threshold, so this much cross-entropy is added to place it."""
_TINY = 1e-12
"""Keeps a denominator above 0 when a batch or a bin has no row of a class."""


def ignores_threshold(criteria: Sequence[Criterion]) -> bool:
    """Whether one of them keeps its value when a number is added to every score."""
    return any(each.kind in (*AUCS, "model_loss") for each in criteria)


def exact_auc(kind: str, scores: Array, labels: Array, weights: Array) -> float:
    """Tied scores count half for ROC, and share one threshold for average precision."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    positives = np.bincount(ranks, weights * labels)
    negatives = np.bincount(ranks, weights * (1 - labels))
    return float(_auc(kind, positives, negatives))


def auc_and_proxy(
    kind: str, surrogate: Surrogate, scores: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """An estimate of the AUC, and a loss whose descent raises it.

    The rows are put in bins by score. Each row is then compared with the other class's bins, not with each of its
    rows, and a pair weighs what the AUC would gain if the two changed places.
    """
    total = ops.sum(weights) + _TINY
    positives = weights * labels / total
    negatives = weights * (1 - labels) / total
    balanced = positives / (ops.sum(positives) + _TINY) + negatives / (ops.sum(negatives) + _TINY)

    centred = scores - ops.mean(scores)
    fixed = ops.stop_gradient(centred)
    bins = _quantile_bins(fixed, balanced)
    bin_positives = ops.segment_sum(positives, bins, _BINS)
    bin_negatives = ops.segment_sum(negatives, bins, _BINS)
    bin_scores = ops.segment_sum(balanced * fixed, bins, _BINS) / (ops.segment_sum(balanced, bins, _BINS) + _TINY)

    leads = ops.expand_dims(centred) - bin_scores
    penalties = surrogate(ops.expand_dims(1 - 2 * labels) * leads)
    negatives_above = ops.stop_gradient(ops.matmul(negatives, penalties)) / surrogate(ops.zeros((), scores))
    gains = _swap_gains(kind, bin_positives, bin_negatives, negatives_above)
    negative_pairs = ops.expand_dims(negatives) * (gains * bin_positives)
    positive_pairs = ops.expand_dims(positives * ops.take(gains, bins)) * bin_negatives
    ranking_loss = ops.sum((negative_pairs + positive_pairs) * penalties) / 2

    cross_entropy = ops.matmul(positives + negatives, _cross_entropy(scores, labels))
    return _auc(kind, bin_positives, bin_negatives), ranking_loss + _CROSS_ENTROPY_WEIGHT * cross_entropy


def mean_loss(criterion: Criterion, scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of the cross-entropy, or of the user's loss function."""
    function = criterion.function or _cross_entropy
    losses = function(scores, labels)
    rows = scores.shape[0]
    shape = shape_of(losses)
    if shape not in ((), (rows,), (rows, 1)):
        found = type(losses).__name__ if shape is None else shape
        raise InputError(f"{criterion} must give a tensor with one loss for each of {rows} rows, but gave {found}.")
    return ops.sum(ops.reshape(losses, (-1,)) * weights) / (ops.sum(weights) + _TINY)


def require_own_loss(model: object) -> SupportsLoss:
    """`model`, if it can serve the objective `model_loss()`."""
    # A Keras model always has the attribute, for the loss that `compile` gives it.
    if not isinstance(model, SupportsLoss) or not callable(model.loss):
        raise InputError(f"model_loss() needs a model with a method loss(x, y), but got {type(model).__name__}.")
    return model


def own_loss(model: SupportsLoss, x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The value of `model_loss()` on a batch. `weights` is None where they are all equal."""
    if weights is None:
        return ops.mean(model.loss(x, labels))
    return ops.mean(model.loss(x, labels, weights=weights))


def shape_of(result: object) -> tuple[int, ...] | None:
    """The shape of what a user's code returned, or None if that is neither an array nor a tensor."""
    if isinstance(result, np.ndarray | np.generic) or ops.is_tensor(result):
        tensor: Tensor = result
        return tuple(tensor.shape)
    return None


def _cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    if len(scores.shape) == 1:
        return ops.softplus((1 - 2 * labels) * scores)
    return -ops.take_along_axis(ops.log_softmax(scores), ops.expand_dims(labels))[:, 0]


def _quantile_bins(scores: Tensor, weights: Tensor) -> Tensor:
    """Each row's bin, from the highest scores down. The bins share the `weights`, which sum to 2, evenly."""
    order = ops.argsort(-scores)
    ranked_weights = ops.take(weights, order)
    midpoints = ops.cumulative_sum(ranked_weights) - ranked_weights / 2
    ranked_bins = ops.astype(ops.clip(midpoints * (_BINS / 2), 0, _BINS - 1), "int64")
    return ops.segment_sum(ranked_bins, order, scores.shape[0])


def _auc(kind: str, positives: Tensor, negatives: Tensor) -> Tensor:
    """From the weight of positive and of negative rows at each score, highest first."""
    true_positives = ops.cumulative_sum(positives)
    all_positives = ops.clip(ops.sum(positives), _TINY)
    if kind == "roc_auc":
        ordered_pairs = ops.sum(negatives * (true_positives - positives / 2))
        return ordered_pairs / all_positives / ops.clip(ops.sum(negatives), _TINY)
    selected = ops.clip(true_positives + ops.cumulative_sum(negatives), _TINY)
    return ops.sum(positives * true_positives / selected) / all_positives


def _swap_gains(kind: str, positives: Tensor, negatives: Tensor, negatives_above: Tensor) -> Tensor:
    """For each bin, what the AUC gains when one of its positive rows passes a negative one."""
    if kind == "roc_auc":
        return ops.ones_like(positives) / (ops.sum(positives) * ops.sum(negatives) + _TINY)
    true_positives = ops.cumulative_sum(positives)
    return true_positives / (ops.square(true_positives + negatives_above) * ops.sum(positives) + _TINY)
