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
from karush.core.model import DifferentiableModel
from karush.core.module import Module
from karush.core.network import Network
from karush.core.solver import Snapshot

_swapping = threading.RLock()
"""Two threads that predict with one model must not see each other's values."""


class ModuleNetwork(Network):
    """A callable `karush.Module` as a `Network`."""

    def __init__(self, model: Any, example: Array) -> None:
        self.model = model
        self._like = _first_float_variable(model)
        # A module may declare its parameters at its first call.
        self(self.inputs(example))
        self.variables = model.parameters()
        self.buffers = model.buffers()
        if self.variables:
            self._like = self.variables[0]

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self.model(x)

    def copy(self) -> Any:
        return copy.deepcopy(self.model)

    def inputs(self, x: Array) -> Tensor:
        if self._like is None:
            return get_backend(self.model).tensor(x, "float32")
        dtype = self.model.input_dtype if isinstance(self.model, DifferentiableModel) else None
        return ops.asarray(x, self._like, dtype)


def _first_float_variable(model: Module) -> Tensor | None:
    """The variable whose dtype and device the model's inputs should have."""
    for variable in (*model.parameters(), *model.buffers()):
        if ops.dtype(variable).startswith(("float", "bfloat")):
            return variable
    return None


def as_network(model: Any, example: Array, backend: Backend, seed: int | None = None, like: Tensor = None) -> Network:
    """One view of a `karush.Module`, a `torch.nn.Module` or a Keras model.

    Args:
        model: Maps features to scores.
        example: A few rows of features, from which parameters that do not exist yet are made.
        backend: The framework of the model, or the one that a `Module` is to use.
        seed: Fixes those parameters.
        like: A tensor whose dtype and device the new parameters of a `Module` follow.
    """
    if not isinstance(model, Module):
        return backend.network(model, example, seed)
    if not callable(model):
        raise InputError(f"A model must map features to scores, but {type(model).__name__} cannot be called.")
    return ModuleNetwork(model.build(like, backend=backend, seed=seed), example)


def current_values(network: Network) -> list[Array]:
    """A NumPy copy of the network's variables, and then of its buffers."""
    return [ops.to_numpy(variable).copy() for variable in (*network.variables, *network.buffers)]


def assign_values(network: Network, values: Snapshot) -> None:
    """The inverse of `current_values`."""
    backend = get_backend(network.model)
    for variable, value in zip((*network.variables, *network.buffers), values, strict=True):
        backend.assign(variable, value)


@contextmanager
def holding(network: Network, values: Snapshot) -> Iterator[None]:
    """Give the model these values within the block, and its own again afterwards."""
    variables = [*network.variables, *network.buffers]
    with _swapping, get_backend(network.model).substituted(variables, values):
        yield
