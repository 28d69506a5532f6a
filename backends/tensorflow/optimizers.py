"""Optimisers on TensorFlow, all of which are Keras's."""

import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from karush.backends.tensorflow import cluster, ops, private
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.optimizer import Combine, Extra, Optimizer, Updater

_constraints: dict[int, Callable[[Tensor], Tensor]] = {}
"""By the `id` of a live TensorFlow variable, the projection that its Keras variable declares."""


def bind(optimizer: object, variables: Sequence[Tensor], combine: Combine) -> Updater:
    """An updater for an `Optimizer` record, a Keras optimiser or a function that makes one."""
    if isinstance(optimizer, Optimizer):
        built = _build(optimizer)
    elif callable(optimizer):
        built = optimizer()
    else:
        built = optimizer
    if not isinstance(built, keras.optimizers.Optimizer):
        raise InputError(
            "On TensorFlow, optimizer must be a name, a karush.Optimizer, a Keras optimiser or a function "
            f"that makes one, but got {optimizer!r}."
        )
    return KerasUpdater(built, list(map(cluster.local, variables)), combine)


def note_constraint(weight: keras.Variable) -> None:
    """Have updaters keep to a weight's constraint. They get only the TensorFlow variable inside, which lacks it."""
    variable = cluster.local(weight.value)
    if weight.constraint is None:
        _constraints.pop(id(variable), None)
    else:
        _constraints[id(variable)] = weight.constraint
        weakref.finalize(variable, _constraints.pop, id(variable), None)


def _build(optimizer: Optimizer) -> Any:
    # The constants are torch's defaults, so that a name means the same on both.
    shared = {"learning_rate": optimizer.learning_rate, "global_clipnorm": optimizer.clip_norm}
    match optimizer.name:
        case "adam":
            return keras.optimizers.Adam(epsilon=1e-8, weight_decay=optimizer.weight_decay or None, **shared)
        case "sgd":
            return keras.optimizers.SGD(**shared)
        case "adagrad":
            return keras.optimizers.Adagrad(initial_accumulator_value=0.0, epsilon=1e-20, **shared)
        case _:
            return keras.optimizers.RMSprop(rho=0.99, epsilon=1e-16, **shared)


class KerasUpdater(Updater):
    def __init__(self, optimizer: Any, variables: list[Tensor], combine: Combine) -> None:
        self._optimizer = optimizer
        self._variables = variables
        self._combine = combine or list
        private.use_current_strategy(optimizer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            private.use_current_strategy(optimizer.inner_optimizer)
        if not optimizer.built:
            optimizer.build(variables)
        self._description = _describe(optimizer)

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        with tf.GradientTape() as tape:
            value, extra = loss()
            # An optimiser for mixed precision divides the gradients by the factor that it applies here.
            scaled = self._optimizer.scale_loss(value)
        gradients = tape.gradient(scaled, self._variables, unconnected_gradients="zero")
        if rate is not None:
            self._optimizer.learning_rate = ops.convert(rate, self._optimizer.learning_rate.dtype)
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
        self._optimizer.apply(self._combine(dense), self._variables)
        for variable in self._variables:
            if id(variable) in _constraints:
                variable.assign(_constraints[id(variable)](variable))
        return extra

    def describe(self) -> str:
        return self._description

    def state(self) -> list[Array]:
        return [ops.to_numpy(variable).copy() for variable in self._optimizer.variables]

    def load_state(self, state: Sequence[Array]) -> None:
        self._optimizer.set_weights(state)


def _describe(optimizer: Any) -> str:
    def without_names(config: Any) -> Any:
        # Keras numbers the names of the objects that a process makes.
        if isinstance(config, dict):
            return {
                key: without_names(value) for key, value in config.items() if key not in ("name", "shared_object_id")
            }
        return config

    content = [type(optimizer).__qualname__, without_names(optimizer.get_config())]
    return json.dumps(content, sort_keys=True, default=lambda value: type(value).__qualname__)
