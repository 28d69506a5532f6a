"""Tensors, variables and optimisers on torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from karush.backends.torch import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Parameters
from karush.core.errors import InputError
from karush.core.optimizer import Extra, Optimizer, Updater


class TorchParameters(Parameters):
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if not isinstance(value, torch.Tensor):
            value = torch.as_tensor(ops.from_host(np.asarray(value, dtype)))
        return ops.asarray(value, value, dtype)

    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        # A first use may come in inference mode, whose tensors could never be trained.
        with torch.inference_mode(False):
            return torch.nn.Parameter(torch.tensor(np.array(value), device=device), trainable)

    def assign(self, variable: Tensor, value: Tensor) -> None:
        with torch.no_grad():
            variable.copy_(ops.asarray(value, variable, None))

    def updater(self, optimizer: object, variables: Sequence[Tensor]) -> Updater:
        if isinstance(optimizer, Optimizer):
            return TorchUpdater(_build(optimizer, list(variables)), list(variables), optimizer.clip_norm)
        built = optimizer(list(variables)) if callable(optimizer) else optimizer
        if not isinstance(built, torch.optim.Optimizer):
            raise InputError(
                "On torch, optimizer must be a name, a karush.Optimizer, a torch optimiser or a function from "
                f"parameters to one, but got {optimizer!r}."
            )
        held = {id(variable) for group in built.param_groups for variable in group["params"]}
        if held.isdisjoint(map(id, variables)):
            raise InputError("The optimizer holds none of the model's parameters. Pass a function that makes one.")
        return TorchUpdater(built, list(variables))


def _build(optimizer: Optimizer, variables: list[Tensor]) -> torch.optim.Optimizer:
    rate = optimizer.learning_rate
    match optimizer.name:
        case "adam":
            return torch.optim.AdamW(variables, rate, weight_decay=optimizer.weight_decay, fused=True)
        case "sgd":
            return torch.optim.SGD(variables, rate, fused=True)
        case "adagrad":
            return torch.optim.Adagrad(variables, rate)
        case _:
            return torch.optim.RMSprop(variables, rate)


class TorchUpdater(Updater):
    def __init__(
        self, optimizer: torch.optim.Optimizer, variables: list[Tensor], clip_norm: float | None = None
    ) -> None:
        self._optimizer, self._variables, self._clip_norm = optimizer, variables, clip_norm

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        with torch.enable_grad():
            value, extra = loss()
        gradients = torch.autograd.grad(value, self._variables, allow_unused=True)
        for variable, gradient in zip(self._variables, gradients, strict=True):
            # The fused kernels read memory in order, so a gradient must be laid out like its variable.
            if gradient is not None and gradient.stride() != variable.stride():
                gradient = torch.empty_like(variable).copy_(gradient)
            variable.grad = gradient
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._variables, self._clip_norm, foreach=True)
        if rate is not None:
            self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        for variable in self._variables:
            variable.grad = None
        return extra

    def state(self) -> list[Array]:
        return [ops.to_numpy(tensor).copy() for tensor in self._state_tensors()]

    def load_state(self, state: Sequence[Array]) -> None:
        # torch makes an optimiser's state in its first step, so take one and undo it.
        values = [variable.detach().clone() for variable in self._variables]
        self.descend(lambda: (sum(variable.sum() for variable in self._variables) * 0, None))
        for tensor, value in zip([*self._variables, *self._state_tensors()], [*values, *state], strict=True):
            tensor.detach().copy_(ops.asarray(value, tensor, None))

    def _state_tensors(self) -> list[Tensor]:
        slots = [self._optimizer.state.get(variable, {}) for variable in self._variables]
        return [slot[key] for slot in slots for key in sorted(slot) if isinstance(slot[key], torch.Tensor)]
