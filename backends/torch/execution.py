"""Loops and randomness on torch. Nothing uses `torch.compile`, which costs more than a short fit."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from karush.backends.torch import cluster
from karush.backends.torch.loops import GraphLoop, run_eagerly
from karush.core.arrays import Tensor
from karush.core.backend import Backend, Carry, Step
from karush.core.workers import Workers

_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64)


class TorchExecution(Backend):
    def repeat(
        self,
        step: Step[Carry],
        capacity: int,
        total: int | None = None,
        like: Tensor = None,
        components: Sequence[object] | None = None,
    ) -> Step[Carry]:
        if like is not None and like.is_cuda:
            return GraphLoop(step, capacity, like.device, components)
        return partial(run_eagerly, step, None if like is None else like.device)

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
