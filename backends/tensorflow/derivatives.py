"""Derivatives, batching and host calls on TensorFlow."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import layers, private, recording, tracing
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.derivatives import CANNOT_EXPORT, Program, Pullback
from karush.core.errors import InputError
from karush.core.layers import refuse_hidden_parameters


class TensorFlowDerivatives(Backend):
    def stored_entries(self, x: Tensor) -> tuple[Array | None, Tensor]:
        if not isinstance(x, tf.SparseTensor):
            return None, x
        indices = tf.get_static_value(x.indices)
        if indices is None or not x.shape.is_fully_defined():  # The pattern is an argument of a trace.
            return None, tf.ensure_shape(tf.scatter_nd(x.indices, x.values, x.dense_shape), x.shape)
        return indices.T, x.values

    def cannot_factor(self, error: Exception) -> bool:
        if not isinstance(error, tf.errors.InvalidArgumentError):
            return False
        return "not invertible" in error.message or "decomposition was not successful" in error.message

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
        def mapped(*arguments: Tensor) -> Any:
            if not tf.executing_eagerly():
                return tf.vectorized_map(lambda sample: function(*sample), arguments, warn=False)
            # Vectorising would trace anew at every call and for every order of derivative.
            samples = [function(*sample) for sample in zip(*map(tf.unstack, arguments), strict=True)]
            return tf.nest.map_structure(lambda *parts: tf.stack(parts), *samples)

        return mapped

    def with_pullback(
        self,
        value: Tensor,
        inputs: Sequence[Tensor],
        pullback: Pullback,
        constants: Sequence[Tensor],
        on_host: Pullback | None = None,
    ) -> Tensor:
        saved = [*inputs, *constants]
        wanted = range(len(inputs))

        def gradient(cotangent: Tensor) -> Any:
            # Only forward mode asks for the gradient before the result exists.
            if not is_attached:
                return self._transposable(value, inputs, pullback, constants)(cotangent)
            cotangent = tf.convert_to_tensor(cotangent)
            if on_host and _is_final_derivative(value):
                arrays = [np.asarray(x) for x in saved]
                gradients = on_host(np.asarray(value), np.asarray(cotangent), arrays, wanted)
                return list(map(tf.convert_to_tensor, gradients))
            # A graph's gradient may be built for an outer forward mode, during which no tape would record.
            with nullcontext() if tf.executing_eagerly() else private.tapes_recording():
                output = self.with_pullback(value, inputs, pullback, constants)
                return pullback(output, cotangent, saved, wanted)

        is_attached = False
        result = tf.custom_gradient(lambda *_: (tf.stop_gradient(value), gradient))(*inputs)
        is_attached = True
        return result

    def _transposable(
        self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback, constants: Sequence[Tensor]
    ) -> Any:
        """A stand-in for the pullback, whose gradient is the forward derivative.

        Forward mode would transpose the pullback itself, but no tape records meanwhile, so that would give zeros.
        """
        if not tf.executing_eagerly() or private.may_have_tangents(inputs):
            raise InputError(
                "On TensorFlow, forward mode reaches through a node only in eager calls, and cannot be nested. "
                "Use a GradientTape for the inner derivative."
            )

        def push_forward(
            tangents: Sequence[Tensor], value: Tensor, inputs: Sequence[Tensor], fixed: Sequence[Tensor]
        ) -> Tensor:
            output = self.with_pullback(value, inputs, pullback, fixed)

            def paired(cotangent: Tensor) -> Tensor:
                pulled = pullback(output, cotangent, [*inputs, *fixed], range(len(inputs)))
                return tf.add_n([tf.reduce_sum(x * tangent) for x, tangent in zip(pulled, tangents, strict=True)])

            return self.vjp(paired, [tf.zeros_like(value)], tf.ones((), value.dtype))[0]

        def transposed(*tangents: Tensor) -> Tensor:
            arguments = list(tangents), value, list(inputs), list(constants)
            with private.tapes_recording():
                traced = tf.function(push_forward, autograph=False).get_concrete_function(*arguments)
            return traced(*arguments)

        return tf.custom_gradient(lambda _: ([tf.zeros_like(x) for x in inputs], transposed))

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        program = recording.record(function, inputs)
        if program.captured.shape[0]:
            refuse_hidden_parameters(keras.Layer, layers.trainable_in)
        return program

    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        return tracing.TensorFlowTrace(function)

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
        if tf.inside_function():
            # A SavedModel would hold only a token for the Python function, and fail in any other process.
            tf.compat.v1.get_default_graph().mark_as_unsaveable(CANNOT_EXPORT)
        constants = list(map(tf.stop_gradient, inputs))
        results = tf.numpy_function(tracing.callback()(typed), constants, [dtype for _, dtype in outputs])
        pairs = zip(tf.nest.flatten(results), outputs, strict=True)
        return [tf.ensure_shape(tf.stop_gradient(result), shape) for result, (shape, _) in pairs]


def _is_final_derivative(value: Tensor) -> bool:
    """Whether a backward pass runs eagerly on the CPU, with no tape or accumulator to differentiate it in turn."""
    is_plain = tf.executing_eagerly() and value.dtype in (tf.float32, tf.float64) and "CPU" in value.device
    return is_plain and not private.may_record()


def _watch(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], persistent: bool = False
) -> tuple[Any, Tensor, list[Tensor]]:
    """Call `function` under a new tape. Returns the tape, the value, and the inputs that the tape watches."""
    # Copies, in case the function reaches the same tensors in another way.
    watched = [tf.identity(x) for x in inputs]
    with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
        tape.watch(watched)
        value = function(*watched)
    return tape, value, watched
