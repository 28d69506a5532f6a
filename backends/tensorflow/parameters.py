"""Tensors, variables and optimisers on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import cluster, ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Parameters
from karush.core.errors import InputError, PluginError
from karush.core.optimizer import Combine, Extra, Optimizer, Updater

if keras.backend.backend() != "tensorflow":
    raise PluginError(f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow.")


class TensorFlowParameters(Parameters):
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        return ops.convert(value, dtype or (value if tf.is_tensor(value) else np.asarray(value)).dtype)

    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        # A first use may come inside a trace, which the variable must outlive.
        with tf.init_scope(), tf.device(device or None):
            return tf.Variable(value, trainable=trainable)

    def assign(self, variable: Tensor, value: Tensor) -> None:
        variable.assign(ops.convert(value, variable.dtype))

    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        built = _build(optimizer) if isinstance(optimizer, Optimizer) else optimizer
        built = built() if callable(built) else built
        if not isinstance(built, keras.optimizers.Optimizer):
            raise InputError(
                "On TensorFlow, optimizer must be a name, a karush.Optimizer, a Keras optimiser or a function "
                f"that makes one, but got {optimizer!r}."
            )
        return TensorFlowUpdater(built, list(map(cluster.local, variables)), combine)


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


class TensorFlowUpdater(Updater):
    def __init__(self, optimizer: Any, variables: list[Tensor], combine: Combine) -> None:
        self._optimizer, self._variables, self._combine = optimizer, variables, combine or list
        # One that was made in a strategy's scope would try to sum the gradients once more.
        optimizer._distribution_strategy = tf.distribute.get_strategy()
        if not optimizer.built:
            optimizer.build(variables)

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        with tf.GradientTape() as tape:
            value, extra = loss()
        gradients = tape.gradient(value, self._variables, unconnected_gradients="zero")
        if rate is not None:
            self._optimizer.learning_rate = ops.convert(rate, self._optimizer.learning_rate.dtype)
        self._optimizer.apply(self._combine([tf.convert_to_tensor(each) for each in gradients]), self._variables)
        return extra

    def state(self) -> list[Array]:
        return [ops.to_numpy(variable).copy() for variable in self._optimizer.variables]

    def load_state(self, state: Sequence[Array]) -> None:
        self._optimizer.set_weights(state)
