"""Any model as a `Network`, and a way to run it with a snapshot's values."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.module import Module
from karush.core.network import Network
from karush.core.solver import Snapshot

_swapping = threading.RLock()


class ModuleNetwork(Network):
    def __init__(self, model: Any, example: Array) -> None:
        self.model = model
        floats = (each for each in model.variables().values() if "float" in ops.dtype(each))
        self._like = next(iter(model.parameters()), next(floats, None))
        self(self.inputs(example))  # A module may declare its parameters at its first call.
        self.variables, self.buffers = model.parameters(), model.buffers()
        self._like = next(iter(self.variables), self._like)

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self.model(x)

    def copy(self) -> Any:
        return copy.deepcopy(self.model)

    def inputs(self, x: Array) -> Tensor:
        return get_backend(self.model).tensor(x, "float32") if self._like is None else ops.asarray(x, self._like)


def as_network(model: Any, example: Array, backend: Backend, seed: int | None = None, like: Tensor = None) -> Network:
    """`seed` fixes the parameters that do not exist yet. Those of a `Module` follow the tensor `like`."""
    if not isinstance(model, Module):
        return backend.network(model, example, seed)
    if not callable(model):
        raise InputError(f"A model must map features to scores, but {type(model).__name__} cannot be called.")
    return ModuleNetwork(model.build(like, backend=backend, seed=seed), example)


def current_values(network: Network) -> list[Array]:
    return [ops.to_numpy(variable).copy() for variable in (*network.variables, *network.buffers)]


def assign_values(network: Network, values: Snapshot) -> None:
    backend = get_backend(network.model)
    for variable, value in zip((*network.variables, *network.buffers), values, strict=True):
        backend.assign(variable, value)


@contextmanager
def holding(network: Network, values: Snapshot) -> Iterator[None]:
    """Give the model these values within the block, and its own again afterwards."""
    with _swapping:
        before = current_values(network)
        try:
            assign_values(network, values)
            yield
        finally:
            assign_values(network, before)
