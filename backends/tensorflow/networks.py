"""A `keras.Model` as a `Network`."""

from typing import Any

from karush.core.arrays import Tensor
from karush.core.network import Network, Networks


class TensorFlowNetworks(Networks):
    def network(self, model: Any, example: Tensor, seed: int) -> Network:
        model(example)
        return KerasNetwork(model)


class KerasNetwork(Network):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.variables = list(model.trainable_variables)
        self.buffers = list(model.non_trainable_variables)

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self.model(x, training=training)
