"""Tensors and variables on TensorFlow."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from karush.backends.tensorflow import ops, optimizers
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import PluginError
from karush.core.optimizer import Combine, Updater

if keras.backend.backend() != "tensorflow":
    raise PluginError(f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow.")


class TensorFlowParameters(Backend):
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        return ops.convert(value, dtype or ops.supported_dtype(value))

    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        # A first use may come inside a trace, which the variable must outlive.
        with tf.init_scope(), tf.device(device or None):
            return tf.Variable(value, trainable=trainable)

    def assign(self, variable: Tensor, value: Tensor) -> None:
        variable.assign(ops.convert(value, variable.dtype))

    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        return optimizers.bind(optimizer, variables, combine)
