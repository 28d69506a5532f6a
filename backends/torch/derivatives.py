"""Derivatives, batching and host calls on torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from karush.backends.torch import ops
from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Derivatives


class TorchDerivatives(Derivatives):
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            value = loss()
        return value, list(torch.autograd.grad(value, variables, create_graph=True, materialize_grads=True))

    def grad(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        return torch.func.grad(function, argument)

    def jacobian(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        return torch.func.jacrev(function, argument)

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        value, derivative, *_ = torch.func.jvp(function, (x,), (tangent,))
        return value, derivative

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.func.vmap(function)

    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        results = zip(function(*map(ops.to_numpy, inputs)), outputs, strict=True)
        return [ops.asarray(np.asarray(result), inputs[0], dtype) for result, (_, dtype) in results]
