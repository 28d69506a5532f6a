"""Tensors, variables and optimisers on torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import _engine_run_backward

from karush.backends.torch import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Parameters
from karush.core.errors import InputError
from karush.core.optimizer import Combine, Extra, Optimizer, Updater

_BUILT_IN: dict[str, Any] = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rmsprop": torch.optim.RMSprop}


class TorchParameters(Parameters):
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, torch.Tensor):
            return ops.asarray(value, value, dtype)
        return torch.from_numpy(ops.from_host(np.asarray(value, dtype)))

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
        torch.clear_autocast_cache()

    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        gradients = _Gradients(variables, optimizer.clip_norm if isinstance(optimizer, Optimizer) else None, combine)
        if isinstance(optimizer, Optimizer):
            if optimizer.name == "adam":
                return FusedAdam(optimizer, list(variables), gradients)
            built = _BUILT_IN[optimizer.name](list(variables), optimizer.learning_rate)
            return TorchUpdater(built, list(variables), gradients)
        built = optimizer(list(variables)) if callable(optimizer) else optimizer
        if not isinstance(built, torch.optim.Optimizer):
            raise InputError(
                "On torch, optimizer must be a name, a karush.Optimizer, a torch optimiser or a function from "
                f"parameters to one, but got {optimizer!r}."
            )
        held = {id(variable) for group in built.param_groups for variable in group["params"]}
        if held.isdisjoint(map(id, variables)):
            raise InputError("The optimizer holds none of the model's parameters. Pass a function that makes one.")
        return TorchUpdater(built, list(variables), gradients)


class _Gradients:
    def __init__(self, variables: Sequence[Tensor], clip_norm: float | None, combine: Combine) -> None:
        self._variables, self._clip_norm, self._combine = tuple(variables), clip_norm, combine
        self._strides = [variable.stride() for variable in variables]
        self._ones: dict[torch.dtype, Tensor] = {}

    def __call__(self, loss: Callable[[], tuple[Tensor, Extra]]) -> tuple[list[Tensor], Extra]:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self(loss)
        # Autocast would go on using its casts of the weights as they were when its block began.
        torch.clear_autocast_cache()
        value, extra = loss()
        torch.clear_autocast_cache()
        if value.ndim or not value.requires_grad:
            raise InputError("The loss must be one number that depends on the variables being trained.")
        if value.dtype not in self._ones:
            self._ones[value.dtype] = torch.ones_like(value)
        # This is `torch.autograd.grad` without its checks, which cost a tenth of a small model's step.
        found = _engine_run_backward((value,), (self._ones[value.dtype],), False, False, self._variables, True, False)
        gradients = list(map(_laid_out, found, self._variables, self._strides))
        if self._combine:
            gradients = list(map(_laid_out, self._combine(gradients), self._variables, self._strides))
        if self._clip_norm:
            scale = (self._clip_norm / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
            gradients = list(torch._foreach_mul(gradients, scale))
        return gradients, extra


def _laid_out(gradient: Tensor, variable: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The fused kernels read memory in order, so a gradient must be laid out like its variable."""
    if gradient is None:
        return torch.zeros_like(variable)
    if gradient.is_sparse or gradient.stride() != strides:
        return torch.empty_like(variable).copy_(gradient.to_dense())
    return gradient


class FusedAdam(Updater):
    """Calls the kernel behind `torch.optim.AdamW(fused=True)`, whose wrapper costs more than a small model's step."""

    def __init__(self, optimizer: Optimizer, variables: list[Tensor], gradients: _Gradients) -> None:
        self._optimizer, self._gradients = optimizer, gradients
        self._variables = variables
        self._means, self._squares = ([torch.zeros_like(each) for each in variables] for _ in range(2))
        self._count = torch.zeros((), dtype=torch.float32, device=variables[0].device)
        self._counter = self._count.numpy() if self._count.is_cpu else self._count

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        gradients, extra = self._gradients(loss)
        self._counter += 1
        with torch.no_grad():
            torch._fused_adamw_(
                self._variables,
                gradients,
                self._means,
                self._squares,
                [],
                [self._count] * len(gradients),
                lr=self._optimizer.learning_rate if rate is None else _in_float32(rate),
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


def _in_float32(rate: Tensor) -> Tensor:
    return rate.float() if isinstance(rate, torch.Tensor) else rate


class TorchUpdater(Updater):
    def __init__(self, optimizer: torch.optim.Optimizer, variables: list[Tensor], gradients: _Gradients) -> None:
        self._optimizer, self._variables, self._gradients = optimizer, variables, gradients

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        gradients, extra = self._gradients(loss)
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
