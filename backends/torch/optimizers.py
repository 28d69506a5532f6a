"""Optimisers on torch: Adam by its fused kernel, and any other through `torch.optim`."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from karush.backends.torch import ops, private
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.optimizer import Combine, Extra, Optimizer, Updater

_BUILT_IN: dict[str, Any] = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rmsprop": torch.optim.RMSprop}


def bind(optimizer: object, variables: list[Tensor], combine: Combine) -> Updater:
    """An updater for an `Optimizer` record, a torch optimiser or a function that makes one."""
    if not isinstance(optimizer, Optimizer):
        built = optimizer(list(variables)) if callable(optimizer) else optimizer
        return TorchUpdater(_require_usable(built, variables), variables, _Gradients(variables, None, combine))
    gradients = _Gradients(variables, optimizer.clip_norm, combine)
    if optimizer.name == "adam":
        return FusedAdam(optimizer, variables, gradients)
    return TorchUpdater(_BUILT_IN[optimizer.name](variables, optimizer.learning_rate), variables, gradients)


def _require_usable(optimizer: object, variables: list[Tensor]) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            "On torch, optimizer must be a name, a karush.Optimizer, a torch optimiser or a function from "
            f"parameters to one, but got {optimizer!r}."
        )
    held = {id(variable) for group in optimizer.param_groups for variable in group["params"]}
    if held.isdisjoint(map(id, variables)):
        raise InputError("The optimizer holds none of the model's parameters. Pass a function that makes one.")
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(
            f"{name} evaluates one fixed loss several times in a step, but a fit's loss changes with each batch and "
            "with the multipliers. Use an optimiser that takes one gradient for a step, such as Adam."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError(f"{name} needs sparse gradients, but a fit makes all gradients dense. Use Adam.")
    return optimizer


class _Gradients:
    """Computes the gradients to descend: combined over the workers, clipped, and laid out like their variables."""

    def __init__(self, variables: Sequence[Tensor], clip_norm: float | None, combine: Combine) -> None:
        self._variables = tuple(variables)
        self._clip_norm = clip_norm
        self._combine = combine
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
        found = private.gradients(value, self._ones[value.dtype], self._variables)
        gradients = list(map(_match_layout, found, self._variables, self._strides))
        if self._combine:
            gradients = list(map(_match_layout, self._combine(gradients), self._variables, self._strides))
        if self._clip_norm:
            scale = (self._clip_norm / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
            gradients = [gradient * scale for gradient in gradients]
        return gradients, extra


def _match_layout(gradient: Tensor, variable: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The fused kernels read memory in order, so a gradient must be laid out like its variable."""
    if gradient is None:
        return torch.zeros_like(variable)
    if gradient.is_sparse or gradient.stride() != strides:
        return torch.empty_like(variable).copy_(gradient.to_dense())
    return gradient


class FusedAdam(Updater):
    """`torch.optim.AdamW(fused=True)` without its wrapper, which would add a third to a small model's step."""

    def __init__(self, optimizer: Optimizer, variables: list[Tensor], gradients: _Gradients) -> None:
        self._learning_rate = optimizer.learning_rate
        self._weight_decay = optimizer.weight_decay
        self._gradients = gradients
        self._variables = variables
        self._means = [torch.zeros_like(variable) for variable in variables]
        self._squares = [torch.zeros_like(variable) for variable in variables]
        self._count = torch.zeros((), dtype=torch.float32, device=variables[0].device)
        # NumPy adds to a scalar sooner than torch does.
        self._count_view = self._count.numpy() if self._count.is_cpu else self._count

    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        gradients, extra = self._gradients(loss)
        if rate is None:
            rate = self._learning_rate
        elif isinstance(rate, torch.Tensor):
            rate = rate.float()
        self._count_view += 1
        with torch.no_grad():
            private.adamw_step(
                self._variables,
                gradients,
                self._means,
                self._squares,
                self._count,
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=self._weight_decay,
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
    """Hands the gradients to a `torch.optim.Optimizer`."""

    def __init__(self, optimizer: torch.optim.Optimizer, variables: list[Tensor], gradients: _Gradients) -> None:
        self._optimizer = optimizer
        self._variables = variables
        self._gradients = gradients
        self._description = _describe(optimizer, variables)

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

    def describe(self) -> str:
        return self._description

    def state(self) -> list[Array]:
        values = [slots[name] for slots, name in self._state_entries()]
        return [np.array(ops.to_numpy(value) if isinstance(value, torch.Tensor) else value) for value in values]

    def load_state(self, state: Sequence[Array]) -> None:
        # torch makes an optimiser's state in its first step, so take one and undo it.
        originals = [variable.detach().clone() for variable in self._variables]
        self.descend(lambda: (sum(variable.sum() for variable in self._variables) * 0, None))
        for variable, original in zip(self._variables, originals, strict=True):
            variable.detach().copy_(original)
        for (slots, name), value in zip(self._state_entries(), state, strict=True):
            if isinstance(slots[name], torch.Tensor):
                slots[name].detach().copy_(ops.asarray(value, slots[name], None))
            else:
                slots[name] = value.item()

    def _state_entries(self) -> list[tuple[dict[str, Any], str]]:
        """Each moment and counter, as the dictionary that holds it and its name there."""
        dictionaries = [self._optimizer.state.get(variable, {}) for variable in self._variables]
        return [
            (slots, name)
            for slots in dictionaries
            for name in sorted(slots)
            if isinstance(slots[name], torch.Tensor | int | float)
        ]


def _describe(optimizer: torch.optim.Optimizer, variables: list[Tensor]) -> str:
    def as_json(value: object) -> object:
        return value.tolist() if isinstance(value, torch.Tensor | np.generic) else type(value).__qualname__

    positions = {id(variable): position for position, variable in enumerate(variables)}
    groups = [
        group | {"params": [positions.get(id(variable)) for variable in group["params"]]}
        for group in optimizer.param_groups
    ]
    return json.dumps([type(optimizer).__qualname__, groups], sort_keys=True, default=as_json)
