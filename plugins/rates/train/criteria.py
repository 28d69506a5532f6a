"""Objectives that read the scores themselves: AUCs and differentiable losses."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.train.surrogates import Surrogate

AUCS = ("roc_auc", "pr_auc")

_BINS = 32
_CALIBRATION = 0.01
"""An AUC ignores the threshold, so this much cross-entropy is added to place it."""
_TINY = 1e-12


def ignores_threshold(criteria: Sequence[Criterion]) -> bool:
    return any(each.kind in (*AUCS, "model_loss") for each in criteria)


def area(kind: str, scores: Array, labels: Array, weights: Array) -> float:
    """The exact AUC. Tied scores count half for ROC, and share one threshold for average precision."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return float(_area(kind, np.bincount(ranks, weights * labels), np.bincount(ranks, weights * (1 - labels))))


def area_and_proxy(
    kind: str, surrogate: Surrogate, scores: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """An estimate of the AUC, and a loss whose descent raises it.

    The rows are put in bins by score. Each row is then compared with the other class's bins, not with each of its
    rows, and a pair weighs what the AUC would gain if the two changed places.
    """
    positives, negatives = (each / (ops.sum(weights) + _TINY) for each in (weights * labels, weights * (1 - labels)))
    centred = scores - ops.mean(scores)
    fixed = ops.stop_gradient(centred)
    balanced = positives / (ops.sum(positives) + _TINY) + negatives / (ops.sum(negatives) + _TINY)
    order = ops.argsort(-fixed)
    places = ops.cumulative_sum(ops.take(balanced, order)) - ops.take(balanced, order) / 2
    ranked_bins = ops.astype(ops.clip(places * (_BINS / 2), 0, _BINS - 1), "int64")
    bins = ops.segment_sum(ranked_bins, order, scores.shape[0])
    hits, misses, mass, moment = (
        ops.segment_sum(x, bins, _BINS) for x in (positives, negatives, balanced, balanced * fixed)
    )
    leads = ops.expand_dims(centred) - moment / (mass + _TINY)
    penalties = surrogate(ops.expand_dims(1 - 2 * labels) * leads)
    above = ops.stop_gradient(ops.matmul(negatives, penalties)) / surrogate(ops.zeros((), scores))
    worth = _pair_worth(kind, hits, misses, above)
    pairs = ops.expand_dims(negatives) * (worth * hits) + ops.expand_dims(positives * ops.take(worth, bins)) * misses
    calibration = ops.matmul(positives + negatives, _cross_entropy(scores, labels))
    return _area(kind, hits, misses), ops.sum(pairs * penalties) / 2 + _CALIBRATION * calibration


def mean_loss(criterion: Criterion, scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    losses = (criterion.function or _cross_entropy)(scores, labels)
    if not hasattr(losses, "shape") or tuple(losses.shape) not in ((), (scores.shape[0],), (scores.shape[0], 1)):
        found = getattr(losses, "shape", type(losses).__name__)
        raise InputError(
            f"{criterion} must give a tensor with one loss for each of {scores.shape[0]} rows, but gave {found}."
        )
    return ops.sum(ops.reshape(losses, (-1,)) * weights) / (ops.sum(weights) + _TINY)


def _cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    if len(scores.shape) == 1:
        return ops.softplus((1 - 2 * labels) * scores)
    return -ops.take_along_axis(ops.log_softmax(scores), ops.expand_dims(labels))[:, 0]


def _area(kind: str, hits: Tensor, misses: Tensor) -> Tensor:
    """From the weight of positive and of negative rows at each score, highest first."""
    found, total = ops.cumulative_sum(hits), ops.clip(ops.sum(hits), _TINY)
    if kind == "roc_auc":
        return ops.sum(misses * (found - hits / 2)) / total / ops.clip(ops.sum(misses), _TINY)
    return ops.sum(hits * found / ops.clip(found + ops.cumulative_sum(misses), _TINY)) / total


def _pair_worth(kind: str, hits: Tensor, misses: Tensor, above: Tensor) -> Tensor:
    """`above` is the surrogate's count of the negative rows above each bin."""
    if kind == "roc_auc":
        return ops.ones_like(hits) / (ops.sum(hits) * ops.sum(misses) + _TINY)
    found = ops.cumulative_sum(hits)
    return found / (ops.square(found + above) * ops.sum(hits) + _TINY)
