"""Kernels on TensorFlow. Eager calls on the CPU run the host code, and traces get the formula, for XLA to fuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from karush.core.arrays import Array, Tensor
from karush.core.kernels import Kernel, Kernels


class TensorFlowKernels(Kernels):
    def on_host(self, x: Tensor) -> bool:
        return tf.executing_eagerly() and "CPU" in getattr(x, "device", "")

    def can_read(self, x: Tensor) -> bool:
        return bool(tf.executing_eagerly())

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        if forwardprop_util.pack_tangents(list(inputs)).tangents:
            return kernel.formula(*inputs)
        plain = {x.dtype for x in inputs} in ({tf.float32}, {tf.float64}) and all(map(self.on_host, inputs))
        if plain and not record.should_record_backprop(inputs):
            return _tensors(kernel.forward(_arrays(inputs), False)[0])
        if not (kernel.backward and kernel.pullback):
            return kernel.formula(*inputs)
        backward, pullback = kernel.backward, kernel.pullback

        def run(*inputs: Tensor) -> Any:
            outputs, kept = kernel.forward(_arrays(inputs), True) if plain else (kernel.formula(*inputs), ())

            def gradient(*given: Tensor) -> Sequence[Tensor]:
                gradients = _tensors(given)
                # A tape records during a backward pass only when a higher derivative is wanted.
                if plain and tf.executing_eagerly() and not record.could_possibly_record():
                    return _tensors(backward(_arrays(inputs), kept, _arrays(gradients)))
                return pullback(inputs, gradients)

            return _tensors(outputs), gradient

        outputs: Sequence[Tensor] = tf.custom_gradient(run)(*inputs)
        return outputs


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return list(map(np.asarray, tensors))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return list(map(tf.convert_to_tensor, values))
