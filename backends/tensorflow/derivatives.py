"""Derivatives, batching and host calls on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import recording, tracing
from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Derivatives, Program, Pullback


class TensorFlowDerivatives(Derivatives):
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with tf.GradientTape() as tape:
            value = loss()
        gradients = tape.gradient(value, list(variables), unconnected_gradients="zero")
        return value, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        tape, value, watched = _watch(function, inputs)
        gradients = tape.gradient(value, watched, cotangent, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients]

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            value = function(x)
        return value, accumulator.jvp(value, unconnected_gradients="zero")

    def linearize(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        # Outside a trace, vectorising the backward pass would trace it at every call.
        eager = tf.executing_eagerly()
        tape, value, (watched,) = _watch(function, [x], persistent=eager)
        return value, tape.jacobian(value, watched, unconnected_gradients="zero", experimental_use_pfor=not eager)

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: tf.vectorized_map(lambda sample: function(*sample), arguments, warn=False)

    def with_pullback(
        self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback, constants: Sequence[Tensor]
    ) -> Tensor:
        def attach(*_: Tensor) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
            def gradient(cotangent: Tensor) -> Sequence[Tensor]:
                output = self.with_pullback(value, inputs, pullback, constants)
                return pullback(output, tf.convert_to_tensor(cotangent), [*inputs, *constants], range(len(inputs)))

            return tf.stop_gradient(value), gradient

        return tf.custom_gradient(attach)(*inputs)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        return recording.record(function, inputs)

    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        return tracing.Trace(function)

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        untouched: Callable[..., Any] = tf.autograph.experimental.do_not_convert(function)
        return untouched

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
        results = tf.numpy_function(
            tracing.callback()(typed), list(map(tf.stop_gradient, inputs)), [dtype for _, dtype in outputs]
        )
        results = zip(tf.nest.flatten(results), outputs, strict=True)
        return [tf.ensure_shape(tf.stop_gradient(result), shape) for result, (shape, _) in results]


def _watch(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], persistent: bool = False
) -> tuple[Any, Tensor, list[Tensor]]:
    # Copies, in case the function reaches the same tensors in another way.
    watched = [tf.identity(x) for x in inputs]
    with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
        tape.watch(watched)
        value = function(*watched)
    return tape, value, watched
