"""Runs a network on many rows, in chunks and with no derivatives, for its scores, decisions and losses."""

import math
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import holder_of
from karush.core.errors import InputError
from karush.core.network import Network
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.train.criteria import AUCS, exact_auc, mean_loss, own_loss, require_own_loss, shape_of
from karush.toolkit.data import Values, collect_pieces, first_true, map_lazily
from karush.toolkit.training import across_workers

_MIN_CHUNK_ROWS = 16
_MAX_CHUNK_ROWS = 16384
_MAX_CHUNK_ENTRIES = 2**21
_MAX_CHUNK_WORK = 2**32
"""These bound the memory that a network's activations take in one pass. Work is rows times parameters."""


def as_scores(output: Tensor, classes: int) -> Tensor:
    """A model's output as (n,) for two classes, or else as (n, classes)."""
    shape = shape_of(output)
    row_shape = shape[1:] if shape else None
    if classes == 2 and row_shape == (2,):
        return output[:, 1] - output[:, 0]
    if classes == 2 and row_shape in ((), (1,)):
        return ops.reshape(output, (-1,))
    if row_shape == (classes,):
        return output
    wanted = "one score" if classes == 2 else f"{classes} scores, as from MLP(outputs={classes}),"
    found = type(output).__name__ if shape is None else f"the shape {shape}"
    raise InputError(f"With {classes} classes the model must give {wanted} for each row, but it gave {found}.")


def score(network: Network, x: Tensor, classes: int, chosen: Array | None = None) -> Values:
    """The scores of all rows of `x`, or of the `chosen` ones. A tensor is taken to be ready for the network."""

    def score_chunk(rows: Tensor) -> Tensor:
        inputs = rows if ops.is_tensor(rows) else network.inputs(rows)
        return as_scores(ops.to_numpy(network(inputs)), classes)

    chunks: Sequence[slice | Array]
    if chosen is None:
        chunks = _chunks(network, x, x.shape[0])
    else:
        chunks = [chosen[chunk] for chunk in _chunks(network, x, len(chosen))]
    by_chunk = (across_workers(score_chunk, x[chunk]) for chunk in chunks)
    with holder_of(network.model).no_gradients():
        scores = collect_pieces(by_chunk, x)
    require_finite(scores, chosen)
    return scores


def require_finite(scores: Values, chosen: Array | None = None) -> None:
    """`chosen` numbers the rows, if the scores are not those of all rows."""
    row = first_true(map_lazily(_has_non_finite, scores))
    if row is not None:
        raise InputError(f"The model's score for row {row if chosen is None else chosen[row]} is {scores[row]}.")


def decide(scores: Values) -> Values:
    """Each row's class: positive above 0, or else the first class with the highest score."""

    def decide_block(block: Array) -> Array:
        decisions = block > 0 if block.ndim == 1 else block.argmax(1)
        return np.asarray(decisions, np.uint8)

    return map_lazily(decide_block, scores)


def label_tensor(labels: Array, classes: int, like: Tensor) -> Tensor:
    """Labels as losses take them: floats for two classes, and else integers. An absent label becomes 0."""
    return ops.asarray(np.maximum(labels, 0), like, None if classes == 2 else "int64")


def criterion_value(criterion: Criterion, network: Network, rows: CodedRows, scores: Values) -> float:
    """An AUC's or a loss's exact value on the main data set, for the model as it is now."""
    # `own` masks out the rows of further data sets, which only constraints read.
    weights = rows.weights * rows.own
    if criterion.kind in AUCS:
        return exact_auc(criterion.kind, np.asarray(scores), np.asarray(rows.labels), np.asarray(weights))
    if criterion.kind == "loss" and criterion.function is None:
        # A file keeps only the name of a user's loss function.
        return np.nan
    like = network.variables[0]
    classes = 2 if scores.ndim == 1 else scores.shape[1]
    mean_weight = weights.mean()
    is_unweighted = (weights == weights[0]).all()
    total = 0.0
    with holder_of(like).no_gradients():
        for chunk in _chunks(network, rows.x, len(rows)):
            if not weights[chunk].any():
                continue
            labels = label_tensor(rows.labels[chunk], classes, like)
            relative_weights = ops.asarray(weights[chunk] / mean_weight, like)
            if criterion.kind == "model_loss":
                model = require_own_loss(network.model)
                inputs = network.inputs(rows.x[chunk])
                mean = own_loss(model, inputs, labels, None if is_unweighted else relative_weights)
            else:
                mean = mean_loss(criterion, ops.asarray(scores[chunk], like), labels, relative_weights)
            total += float(mean) * weights[chunk].sum()
    return float(total / weights.sum())


def _has_non_finite(scores: Array) -> Array:
    is_bad = ~np.isfinite(scores)
    return np.asarray(is_bad if scores.ndim == 1 else is_bad.any(1))


def _chunks(network: Network, x: Tensor, rows: int) -> list[slice]:
    entries_per_row = max(math.prod(x.shape[1:]), 1)
    parameters = sum(math.prod(each.shape) for each in (*network.variables, *network.buffers))
    affordable = min(_MAX_CHUNK_ENTRIES // entries_per_row, _MAX_CHUNK_WORK // max(parameters, 1), _MAX_CHUNK_ROWS)
    size = max(_MIN_CHUNK_ROWS, affordable)
    return [slice(start, start + size) for start in range(0, rows, size)]
