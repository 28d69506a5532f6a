"""The torch backend."""

from typing import ClassVar

from karush.backends.torch import ops
from karush.backends.torch.derivatives import TorchDerivatives
from karush.backends.torch.execution import TorchExecution
from karush.backends.torch.kernels import TorchKernels
from karush.backends.torch.layers import TorchLayerSupport
from karush.backends.torch.networks import TorchNetworks
from karush.backends.torch.parameters import TorchParameters
from karush.core.ops_protocol import Ops


class TorchBackend(TorchParameters, TorchExecution, TorchDerivatives, TorchNetworks, TorchLayerSupport, TorchKernels):
    """Each base class implements one part of `Backend`."""

    name = "torch"
    ops: ClassVar[Ops] = ops
