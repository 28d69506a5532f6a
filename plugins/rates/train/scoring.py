"""Runs a network on many rows, and finds out what kind of scores it gives."""

import math
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.network import Network
from karush.plugins.rates.compile.rows import Rows
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.train.criteria import AUCS, area, mean_loss
from karush.toolkit.data.lazy import Values, first_not_finite, is_lazy, lazily
from karush.toolkit.data.spool import stored
from karush.toolkit.training.networks import current_values, holding
from karush.toolkit.training.workers import across_workers

_CHUNK_ROWS, _CHUNK_ENTRIES = 16384, 2**21
_PROBES = 6


def as_scores(output: Tensor, classes: int) -> Tensor:
    """A model's output as (n,) for two classes, or else as (n, classes)."""
    shape = tuple(output.shape[1:]) if hasattr(output, "shape") and len(output.shape) else None
    if classes == 2 and shape in ((), (1,), (2,)):
        return output[:, 1] - output[:, 0] if shape == (2,) else ops.reshape(output, (-1,))
    if shape != (classes,):
        wanted = "one score" if classes == 2 else f"{classes} scores, as from MLP(outputs={classes}),"
        found = f"the shape {tuple(output.shape)}" if hasattr(output, "shape") else type(output).__name__
        raise InputError(f"With {classes} classes the model must give {wanted} for each row, but it gave {found}.")
    return output


def chunks(x: Tensor, count: int | None = None) -> list[slice]:
    step = max(16, min(_CHUNK_ENTRIES // max(math.prod(x.shape[1:]), 1), _CHUNK_ROWS))
    return [slice(start, start + step) for start in range(0, x.shape[0] if count is None else count, step)]


def score(network: Network, x: Tensor, classes: int, chosen: Array | None = None) -> Values:
    """The scores of all rows of `x`, or of the `chosen` ones. A tensor is taken to be ready for the network."""

    def run(rows: Tensor) -> Tensor:
        return as_scores(ops.to_numpy(network(rows if ops.is_tensor(rows) else network.inputs(rows))), classes)

    parts = chunks(x) if chosen is None else [chosen[part] for part in chunks(x, len(chosen))]
    pieces = (across_workers(run, x[part]) for part in parts)
    with get_backend(network.model).no_gradients():
        scores = stored(pieces) if is_lazy(x) else np.concatenate([*pieces])
    if found := first_not_finite(scores):
        row = found[0][0]
        raise InputError(f"The model's score for row {row if chosen is None else chosen[row]} is {scores[row]}.")
    return scores


def decide(scores: Values) -> Values:
    return lazily(lambda block: (block > 0 if block.ndim == 1 else block.argmax(1)).astype(np.uint8), scores)


def label_tensor(labels: Array, classes: int, like: Tensor) -> Tensor:
    return ops.asarray(np.maximum(labels, 0), like, None if classes == 2 else "int64")


def criterion_value(criterion: Criterion, network: Network, rows: Rows, scores: Values) -> float:
    """The exact value on the main data set, for the model as it is now."""
    weights, like = rows.weights * rows.own, network.variables[0]
    if criterion.kind in AUCS:
        return area(criterion.kind, *map(np.asarray, (scores, rows.labels, weights)))
    if criterion.kind == "loss" and criterion.function is None:
        return np.nan
    total, classes = 0.0, 2 if scores.ndim == 1 else scores.shape[1]
    usual, is_even = weights.mean(), (weights == weights[0]).all()
    with get_backend(like).no_gradients():
        for part in chunks(rows.x):
            labels, shares = label_tensor(rows.labels[part], classes, like), ops.asarray(weights[part] / usual, like)
            if criterion.kind == "model_loss":
                mean = model_loss(network, network.inputs(rows.x[part]), labels, None if is_even else shares)
            else:
                mean = mean_loss(criterion, ops.asarray(scores[part], like), labels, shares)
            total += float(mean) * weights[part].sum() if weights[part].any() else 0
    return float(total / weights.sum())


def model_loss(network: Network, x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    loss = getattr(network.model, "loss", None)
    if not callable(loss):
        raise InputError(
            f"model_loss() needs a model with a method loss(x, y), but got {type(network.model).__name__}."
        )
    return ops.mean(loss(x, labels) if weights is None else loss(x, labels, weights=weights))


def find_bias(network: Network, example: Array) -> int | None:
    """The position of a variable that is simply added to the outputs, if there is one."""
    # The weight of a constant feature could pass for a bias, so rows of zeros are tried as well.
    values, example = current_values(network), np.concatenate([example, np.zeros_like(example[:1])])
    before = output_with(network, values, example)
    fitting = [index for index in range(len(network.variables)) if values[index].size == before[0].size]

    def adds(index: int, shift: float) -> bool:
        after = output_with(network, [*values[:index], values[index] + shift, *values[index + 1 :]], example)
        scale = np.abs(before).max() + 1
        return bool(np.allclose(after - before, shift, rtol=0, atol=1e-3 + 1e-5 * scale))

    return next((index for index in reversed(fitting[-3:]) if adds(index, 3.0) and adds(index, -7.0)), None)


def require_logits(network: Network, example: Array) -> None:
    """Refuse a model whose outputs stay in [0, 1] whatever its parameters are."""
    values, random, count = current_values(network), np.random.default_rng(0), len(network.variables)
    for _ in range(_PROBES):
        drawn = [
            np.asarray(random.normal(0, 3 / max(each.size, 1) ** 0.25, each.shape), each.dtype)
            for each in values[:count]
        ]
        for trial in (drawn, [-each for each in drawn]):
            output = output_with(network, [*trial, *values[count:]], example)
            if ((output < 0) | (output > 1)).any() or np.isnan(output).all():
                return
    raise InputError(
        "The model's outputs are always between 0 and 1, so it seems to end in a sigmoid or a softmax. "
        "Pass a model that gives logits: a decision is positive when the score is above 0."
    )


def output_with(network: Network, values: Sequence[Array], example: Array) -> Array:
    with holding(network, values), get_backend(network.model).no_gradients():
        return ops.to_numpy(network(network.inputs(example))).astype(float)
