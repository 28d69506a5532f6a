"""The optimiser by which Lagrange multipliers ascend their constraints' violations, as a pure function of its state.

It takes the usual step of SGD, AdaGrad, RMSProp or Adam. The frameworks' own optimisers keep their state in variables.
These run on a few numbers in NumPy or inside a trace, and their state goes into a checkpoint with the solver's.
"""

from typing import Self

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.core.optimizer import Optimizer
from karush.core.solver import SolverState
from karush.toolkit.training import IterativeSolver

_BETA_1 = 0.9
_BETA_2 = 0.99
"""The decay of the running mean and of the running mean square, as in Adam."""
_EPSILON = 1e-16
"""Keeps the inverse root of a mean square finite."""
_MAX_STEP = 50.0
"""Keeps a multiplicative update finite in float32."""
_RELATIVE_LEARNING_RATES = {"sgd": 20.0, "adagrad": 10.0, "rmsprop": 1.0, "adam": 1.0}
"""Learning rates that take steps of about one size, for violations of a few hundredths."""
_MOMENTS = {"sgd": (), "adagrad": ("square",), "rmsprop": ("square",), "adam": ("mean", "square", "count")}


@attrs.frozen
class AscentSolver(IterativeSolver):
    """A solver with a field `optimizer`, by which its multipliers ascend the violations."""

    optimizer: Optimizer

    def multiplier_optimizer(self) -> Optimizer:
        return self.optimizer

    def with_multiplier_optimizer(self, optimizer: str | Optimizer) -> Self:
        return attrs.evolve(self, optimizer=optimizer)  # type: ignore[arg-type]  # The field converts a name.


def as_multiplier_optimizer(given: object, default: Optimizer) -> Optimizer:
    """Check `given`. A name gets the learning rate that moves about as fast as `default` does."""
    if isinstance(given, str):
        named = Optimizer(given)
        rate = default.learning_rate * _RELATIVE_LEARNING_RATES[given] / _RELATIVE_LEARNING_RATES[default.name]
        return attrs.evolve(named, learning_rate=rate)
    if not isinstance(given, Optimizer) or given != Optimizer(given.name, given.learning_rate):
        raise InputError(
            "The multipliers' optimizer must be a name, or a karush.Optimizer with only a name and a learning rate, "
            f"but got {given!r}."
        )
    return given


def initial_moments(optimizer: Optimizer, zeros: Tensor) -> SolverState:
    """The optimiser's part of the solver's state, for multipliers shaped like `zeros`."""
    return dict.fromkeys(_MOMENTS[optimizer.name], zeros)


def ascend(optimizer: Optimizer, state: SolverState, gradient: Tensor) -> tuple[Tensor, SolverState]:
    """The step up `gradient`, and the next moments."""
    rate = optimizer.learning_rate
    if optimizer.name == "sgd":
        return ops.clip(gradient * rate, -_MAX_STEP, _MAX_STEP), {}
    if optimizer.name == "adagrad":
        square = state["square"] + gradient * gradient
        return gradient * (square + _EPSILON) ** -0.5 * rate, {"square": square}

    # This is the mean square divided by 1 - β₂, which saves an operation.
    square = state["square"] * _BETA_2 + gradient * gradient
    scale = (square + _EPSILON) ** -0.5 * (rate / (1 - _BETA_2) ** 0.5)
    if optimizer.name == "rmsprop":
        return gradient * scale, {"square": square}

    mean = state["mean"] * _BETA_1 + gradient * (1 - _BETA_1)
    count = state["count"] + 1
    bias_correction = ops.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)
    return mean * scale * bias_correction, {"mean": mean, "square": square, "count": count}
