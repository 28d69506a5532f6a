"""The multipliers' optimiser, as a pure function of explicit state."""

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.core.optimizer import Optimizer
from karush.toolkit.training.loop import State

_MOMENTUM, _MEMORY, _TINY = 0.9, 0.99, 1e-16
_LARGEST_STEP = 50.0
"""Keeps a multiplicative update finite in float32."""
_GAINS = {"sgd": 20.0, "adagrad": 10.0, "rmsprop": 1.0, "adam": 1.0}
"""Learning rates that take steps of about one size, for violations of a few hundredths."""


def multiplier_optimizer(given: object, default: Optimizer) -> Optimizer:
    """Check `given`. A name gets the learning rate that moves about as fast as `default` does."""
    if isinstance(given, str):
        named = Optimizer(given)
        return attrs.evolve(named, learning_rate=default.learning_rate * _GAINS[given] / _GAINS[default.name])
    if not isinstance(given, Optimizer) or given != Optimizer(given.name, given.learning_rate):
        raise InputError(
            "The multipliers' optimizer must be a name, or a karush.Optimizer with only a name and a learning rate, "
            f"but got {given!r}."
        )
    return given


def start_ascent(optimizer: Optimizer, zeros: Tensor) -> State:
    names = {"sgd": (), "adam": ("mean", "square", "count")}.get(optimizer.name, ("square",))
    return dict.fromkeys(names, zeros)


def ascend(optimizer: Optimizer, state: State, gradient: Tensor) -> tuple[Tensor, State]:
    """The step up `gradient`, and the next moments."""
    rate = optimizer.learning_rate
    if optimizer.name == "sgd":
        return ops.clip(gradient * rate, -_LARGEST_STEP, _LARGEST_STEP), {}
    if optimizer.name == "adagrad":
        square = state["square"] + gradient * gradient
        return gradient * (square + _TINY) ** -0.5 * rate, {"square": square}
    # This is the mean square divided by 1 - _MEMORY, which saves an operation.
    square = state["square"] * _MEMORY + gradient * gradient
    scale = (square + _TINY) ** -0.5 * (rate / (1 - _MEMORY) ** 0.5)
    if optimizer.name == "rmsprop":
        return gradient * scale, {"square": square}
    mean, count = state["mean"] * _MOMENTUM + gradient * (1 - _MOMENTUM), state["count"] + 1
    unbiasing = ops.sqrt(1 - _MEMORY**count) / (1 - _MOMENTUM**count)
    return mean * scale * unbiasing, {"mean": mean, "square": square, "count": count}
