"""The TensorFlow backend, with Keras 3."""

from types import ModuleType
from typing import ClassVar

from karush.backends.tensorflow import ops
from karush.backends.tensorflow.derivatives import TensorFlowDerivatives
from karush.backends.tensorflow.execution import TensorFlowExecution
from karush.backends.tensorflow.kernels import TensorFlowKernels
from karush.backends.tensorflow.layers import TensorFlowLayers
from karush.backends.tensorflow.networks import TensorFlowNetworks
from karush.backends.tensorflow.parameters import TensorFlowParameters
from karush.core.backend import Backend


class TensorFlowBackend(
    TensorFlowParameters,
    TensorFlowExecution,
    TensorFlowDerivatives,
    TensorFlowNetworks,
    TensorFlowLayers,
    TensorFlowKernels,
    Backend,
):
    name = "tensorflow"
    ops: ClassVar[ModuleType] = ops
