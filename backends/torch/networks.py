"""A `torch.nn.Module` as a `Network`."""

import copy
from itertools import chain
from typing import Any

import torch

from karush.backends.torch import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.network import Inputs, Network, call_model, logits_of, map_inputs


class TorchNetworks(Backend):
    def network(self, model: Any, example: Inputs, seed: int | None) -> Network:
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"On torch, a model must be a karush.Module or a torch.nn.Module, but got {model!r}.")
        # The fit sums the gradients itself, and the wrapper would wait for its own turn to do that.
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        with self.seeded(seed or 0), torch.no_grad():
            return TorchNetwork(model, example)


class TorchNetwork(Network):
    def __init__(self, model: torch.nn.Module, example: Inputs) -> None:
        self.model = model
        self._layers = list(model.modules())
        self._has_embedding = any(isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag) for each in self._layers)
        self(map_inputs(self.inputs, example))  # Lazy modules make their parameters here.
        self.variables = self.trainable()
        self._frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]

    @property
    def buffers(self) -> list[Tensor]:  # type: ignore[override]
        # Moving a model keeps its parameters, but replaces its buffers.
        return [*self._frozen, *self.model.buffers()]

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def __call__(self, x: Inputs, training: bool = False) -> Tensor:
        # A model that is in training mode keeps any part that its owner put in evaluation mode.
        if training and self.model.training:
            return self._logits(x)
        modes = [module.training for module in self._layers]
        try:
            self.model.train(training)
            return self._logits(x)
        finally:
            for module, mode in zip(self._layers, modes, strict=True):
                module.training = mode

    def _logits(self, x: Inputs) -> Tensor:
        return logits_of(call_model(self.model, self.model.forward, x))

    def copy(self) -> Any:
        return copy.deepcopy(self.model).eval()

    def inputs(self, x: Array) -> Tensor:
        floats = (each for each in chain(self.model.parameters(), self.model.buffers()) if each.is_floating_point())
        like = next(floats, torch.zeros(()))
        holds_indices = self._has_embedding and x.dtype.kind in "iu"
        return ops.asarray(x, like, "int64" if holds_indices else None)
