"""Kernels on TensorFlow. Eager calls on the CPU run the host code, and traces get the formula, for XLA to fuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import private
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.kernels import Kernel


class TensorFlowKernels(Backend):
    def on_host(self, x: Tensor) -> bool:
        # A Keras variable or symbolic tensor has no device.
        return tf.executing_eagerly() and "CPU" in getattr(x, "device", "")

    def can_read(self, x: Tensor) -> bool:
        return bool(tf.executing_eagerly())

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        if private.may_have_tangents(inputs):
            return kernel.formula(*inputs)
        has_one_float_dtype = {x.dtype for x in inputs} in ({tf.float32}, {tf.float64})
        can_use_host = has_one_float_dtype and all(map(self.on_host, inputs))
        if can_use_host and not private.may_be_watched(inputs):
            outputs, _ = kernel.forward(_arrays(inputs), False)
            return _tensors(outputs)
        backward = kernel.backward
        pullback = kernel.pullback
        if backward is None or pullback is None:
            return kernel.formula(*inputs)

        def run(*inputs: Tensor) -> Any:
            kept: Sequence[Array] = ()
            if can_use_host:
                outputs, kept = kernel.forward(_arrays(inputs), True)
            else:
                outputs = kernel.formula(*inputs)

            def gradient(*cotangents: Tensor) -> Sequence[Tensor]:
                dense = _tensors(cotangents)
                # A tape records during a backward pass only when a higher derivative is wanted.
                if can_use_host and tf.executing_eagerly() and not private.may_record():
                    return _tensors(backward(_arrays(inputs), kept, _arrays(dense)))
                return pullback(inputs, dense)

            return _tensors(outputs), gradient

        attached: Sequence[Tensor] = tf.custom_gradient(run)(*inputs)
        return attached


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return list(map(np.asarray, tensors))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return list(map(tf.convert_to_tensor, values))
