"""Tensors and variables on torch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from karush.backends.torch import modes, ops, optimizers
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.optimizer import Combine, Updater


class TorchParameters(Backend):
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, torch.Tensor):
            return ops.asarray(value, value, dtype)
        return torch.from_numpy(ops.shareable(np.asarray(value, dtype)))

    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        if modes.are_plain([]):
            return _parameter(value, trainable, device)
        return torch.compiler.disable(_parameter_outside_transforms)(value, trainable, device)

    def assign(self, variable: Tensor, value: Tensor) -> None:
        if isinstance(variable, np.ndarray):  # A view from `scratch`.
            variable[...] = value
            return
        with torch.no_grad():
            variable.copy_(ops.asarray(value, variable, None))
        torch.clear_autocast_cache()

    @contextmanager
    def substituted(self, variables: Sequence[Tensor], values: Sequence[Array]) -> Iterator[None]:
        # A pending backward pass refuses a variable that was written to, even if it was then restored. So the
        # variables point to other memory for a while.
        originals = [variable.data for variable in variables]
        try:
            for variable, value in zip(variables, values, strict=True):
                with torch.inference_mode(variable.is_inference()):
                    variable.data = torch.empty_like(variable).copy_(ops.asarray(value, variable, None))
            torch.clear_autocast_cache()
            yield
        finally:
            for variable, original in zip(variables, originals, strict=True):
                variable.data = original
            torch.clear_autocast_cache()

    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        return optimizers.bind(optimizer, list(variables), combine)


def _parameter(value: Array, trainable: bool, device: str | torch.device | None) -> Tensor:
    # A first use may come in inference mode, whose tensors could never be trained.
    with torch.inference_mode(False):
        return torch.nn.Parameter(torch.tensor(ops.shareable(np.asarray(value)), device=device), trainable)


def _parameter_outside_transforms(value: Array, trainable: bool, device: str | None) -> Tensor:
    """A first use may come in a transform or a trace, which the variable must outlive. Those belong to one thread."""
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(_parameter, value, trainable, device or torch.get_default_device()).result()
