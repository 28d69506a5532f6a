"""A `torch.nn.Module` as a `Network`."""

from typing import Any

import torch

from karush.core.arrays import Tensor
from karush.core.network import Network, Networks


class TorchNetworks(Networks):
    def network(self, model: Any, example: Tensor, seed: int) -> Network:
        return TorchNetwork(model)


class TorchNetwork(Network):
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.variables = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.buffers = list(model.buffers())

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self.model.train(training)(x)
