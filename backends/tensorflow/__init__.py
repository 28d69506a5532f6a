"""The TensorFlow backend, with Keras 3."""

from typing import ClassVar

from karush.backends.tensorflow import ops
from karush.backends.tensorflow.derivatives import TensorFlowDerivatives
from karush.backends.tensorflow.execution import TensorFlowExecution
from karush.backends.tensorflow.kernels import TensorFlowKernels
from karush.backends.tensorflow.layers import TensorFlowLayerSupport
from karush.backends.tensorflow.networks import TensorFlowNetworks
from karush.backends.tensorflow.parameters import TensorFlowParameters
from karush.core.ops_protocol import Ops


class TensorFlowBackend(
    TensorFlowParameters,
    TensorFlowExecution,
    TensorFlowDerivatives,
    TensorFlowNetworks,
    TensorFlowLayerSupport,
    TensorFlowKernels,
):
    """Each base class implements one part of `Backend`."""

    name = "tensorflow"
    ops: ClassVar[Ops] = ops
