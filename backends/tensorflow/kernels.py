"""Kernels on TensorFlow, which needs no host code: XLA fuses the formula itself."""

from collections.abc import Sequence

import tensorflow as tf

from karush.core.arrays import Tensor
from karush.core.kernels import Kernel, Kernels


class TensorFlowKernels(Kernels):
    def on_host(self, x: Tensor) -> bool:
        return tf.executing_eagerly() and "CPU" in getattr(x, "device", "")

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        return kernel.formula(*inputs)
