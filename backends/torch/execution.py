"""Loops and randomness on torch, which runs eagerly: `torch.compile` costs more than a short fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from karush.backends.torch import cluster
from karush.core.arrays import Array, Tensor
from karush.core.backend import Carry, Execution, Step
from karush.core.workers import Workers

_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64)


class TorchExecution(Execution):
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def repeat(self, step: Step[Carry], capacity: int, total: int | None = None, like: Tensor = None) -> Step[Carry]:
        device = None if like is None else like.device

        def run(carry: Carry, inputs: Mapping[str, Array]) -> Carry:
            columns = [
                each.tolist() if each.ndim == 1 else torch.as_tensor(each, device=device) for each in inputs.values()
            ]
            for row in zip(*columns, strict=True):
                carry = step(carry, dict(zip(inputs, row, strict=True)))
            return carry

        return run

    def uniform(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        return torch.rand(tuple(shape), **_drawing(seed, like))

    def normal(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        return torch.randn(tuple(shape), **_drawing(seed, like))

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield

    def workers(self, launch: bool = False) -> AbstractContextManager[Workers]:
        return cluster.workers(launch)

    def scratch(self, tensor: Tensor) -> Tensor:
        # On small arrays, a NumPy operation costs a third of a torch one.
        plain = tensor.detach() if tensor.requires_grad else tensor
        return plain.numpy() if plain.is_cpu and plain.dtype in _NUMPY_DTYPES else plain

    def no_gradients(self) -> AbstractContextManager[Any]:
        return torch.no_grad()


def _drawing(seed: Tensor, like: Tensor) -> dict[str, Any]:
    generator = torch.Generator(like.device).manual_seed(int(seed))
    return {"generator": generator, "dtype": like.dtype, "device": like.device}
