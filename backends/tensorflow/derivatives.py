"""Derivatives, batching and host calls on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Derivatives


class TensorFlowDerivatives(Derivatives):
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with tf.GradientTape() as tape:
            value = loss()
        gradients = tape.gradient(value, list(variables), unconnected_gradients="zero")
        return value, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def grad(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        def gradient(*arguments: Tensor) -> Tensor:
            tape, value, x = _record(function, arguments, argument)
            return tf.convert_to_tensor(tape.gradient(value, x, unconnected_gradients="zero"))

        return gradient

    def jacobian(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        def jacobian(*arguments: Tensor) -> Tensor:
            tape, value, x = _record(function, arguments, argument)
            return tape.jacobian(value, x, unconnected_gradients="zero")

        return jacobian

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            value = function(x)
        return value, accumulator.jvp(value, unconnected_gradients="zero")

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: tf.vectorized_map(lambda sample: function(*sample), arguments)

    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        def typed(*arrays: Array) -> list[Array]:
            return [np.asarray(each, dtype) for each, (_, dtype) in zip(function(*arrays), outputs, strict=True)]

        if tf.executing_eagerly():
            return [tf.convert_to_tensor(each) for each in typed(*map(np.asarray, inputs))]
        results = tf.numpy_function(typed, list(map(tf.stop_gradient, inputs)), [dtype for _, dtype in outputs])
        results = zip(tf.nest.flatten(results), outputs, strict=True)
        return [tf.ensure_shape(tf.stop_gradient(result), shape) for result, (shape, _) in results]


def _record(function: Callable[..., Tensor], arguments: Sequence[Tensor], argument: int) -> tuple[Any, Any, Any]:
    # A copy, in case the same tensor is also another argument.
    x = tf.identity(arguments[argument])
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value = function(*arguments[:argument], x, *arguments[argument + 1 :])
    return tape, value, x
