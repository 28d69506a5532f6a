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

_BUILT_IN: dict[str, Any] = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rmsprop": torch.optim.RMSprop}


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
        if isinstance(variable, np.ndarray):
            variable[...] = value
            return
        with torch.no_grad():
            variable.copy_(ops.asarray(value, variable, None))

    def updater(self, optimizer: object, variables: Sequence[Tensor]) -> Updater:
        if isinstance(optimizer, Optimizer):
            if optimizer.name == "adam":
                return FusedAdam(optimizer, list(variables))
            built = _BUILT_IN[optimizer.name](list(variables), optimizer.learning_rate)
            return TorchUpdater(built, list(variables), optimizer.clip_norm)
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


def _gradients(
    loss: Callable[[], tuple[Tensor, Extra]], variables: list[Tensor], clip_norm: float | None
) -> tuple[list[Tensor], Extra]:
    with torch.enable_grad():
        value, extra = loss()
    if not value.requires_grad:
        raise InputError("The loss does not depend on any of the variables being trained.")
    found = torch.autograd.grad(value, variables, materialize_grads=True)
    # The fused kernels read memory in order, so a gradient must be laid out like its variable.
    gradients = [
        gradient if _laid_out_alike(gradient, variable) else torch.empty_like(variable).copy_(gradient.to_dense())
        for gradient, variable in zip(found, variables, strict=True)
    ]
    if clip_norm:
        scale = (clip_norm / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
        gradients = list(torch._foreach_mul(gradients, scale))
    return gradients, extra


def _laid_out_alike(gradient: Tensor, variable: Tensor) -> bool:
    return not gradient.is_sparse and gradient.stride() == variable.stride()


class FusedAdam(Updater):
    """Calls the kernel behind `torch.optim.AdamW(fused=True)`, whose wrapper costs more than a small model's step."""

    def __init__(self, optimizer: Optimizer, variables: list[Tensor]) -> None:
        self._optimizer, self._variables = optimizer, variables
        self._plain = [variable.detach() for variable in variables]
        self._means, self._squares = ([torch.zeros_like(each) for each in self._plain] for _ in range(2))
        self._count = torch.zeros((), dtype=torch.float32, device=variables[0].device)

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        gradients, extra = _gradients(loss, self._variables, self._optimizer.clip_norm)
        torch._fused_adamw_(
            self._plain,
            gradients,
            self._means,
            self._squares,
            [],
            [self._count.add_(1)] * len(gradients),
            lr=self._optimizer.learning_rate if rate is None else rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._optimizer.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        return extra

    def state(self) -> list[Array]:
        return [ops.to_numpy(tensor).copy() for tensor in (self._count, *self._means, *self._squares)]

    def load_state(self, state: Sequence[Array]) -> None:
        for tensor, value in zip((self._count, *self._means, *self._squares), state, strict=True):
            tensor.copy_(ops.asarray(value, tensor, None))


class TorchUpdater(Updater):
    def __init__(
        self, optimizer: torch.optim.Optimizer, variables: list[Tensor], clip_norm: float | None = None
    ) -> None:
        self._optimizer, self._variables, self._clip_norm = optimizer, variables, clip_norm

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        gradients, extra = _gradients(loss, self._variables, self._clip_norm)
        for variable, gradient in zip(self._variables, gradients, strict=True):
            variable.grad = gradient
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
