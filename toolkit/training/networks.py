"""Any model as a `Network`, and a way to run it with a snapshot's values."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import holder_of
from karush.core.errors import InputError
from karush.core.model import DifferentiableModel
from karush.core.module import Module
from karush.core.network import Inputs, Network, call_model, logits_of, map_inputs
from karush.core.solver import Snapshot
from karush.toolkit.data.layout import InputLayout

_swapping = threading.RLock()
"""Two threads that predict with one model must not see each other's values."""


class ModuleNetwork(Network):
    """A callable `karush.Module` as a `Network`."""

    def __init__(self, model: Any, example: Inputs) -> None:
        self.model = model
        self._like = _first_float_variable(model)
        # A module may declare its parameters at its first call.
        self(map_inputs(self.inputs, example))
        self.variables = model.stored_parameters()
        self.buffers = model.stored_buffers()
        if self.variables:
            self._like = self.variables[0]

    def __call__(self, x: Inputs, training: bool = False) -> Tensor:
        return logits_of(call_model(self.model, self.model, x))

    def copy(self) -> Any:
        return copy.deepcopy(self.model)

    def inputs(self, x: Array) -> Tensor:
        if self._like is None:
            return holder_of(self.model).tensor(x, "float32")
        dtype = self.model.input_dtype if isinstance(self.model, DifferentiableModel) else None
        return ops.asarray(x, self._like, dtype)


class PackedNetwork(Network):
    """A network of several inputs, as one that takes them packed into a matrix."""

    def __init__(self, network: Network, layout: InputLayout, example: Inputs) -> None:
        self.model = network.model
        self.variables = network.variables
        self._network = network
        converted = map_inputs(network.inputs, example)
        parts = list(converted.values() if isinstance(converted, dict) else converted)
        # A mask stays boolean. The other inputs get the dtypes that the network takes them in.
        dtypes = [own if own == "bool" else ops.dtype(part) for own, part in zip(layout.dtypes, parts, strict=True)]
        self._layout = attrs.evolve(layout, dtypes=tuple(dtypes))

    @property
    def buffers(self) -> Sequence[Tensor]:  # type: ignore[override]
        return self._network.buffers

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self._network(self._layout.unpack(x), training)

    def inputs(self, x: Array) -> Tensor:
        on_device = self._network.inputs(x[:0])
        return ops.asarray(x, on_device, x.dtype.name)

    def copy(self) -> Any:
        return self._network.copy()

    def trainable(self) -> Sequence[Tensor]:
        return self._network.trainable()

    def penalty(self) -> Tensor | None:
        return self._network.penalty()

    def refresh(self) -> None:
        self._network.refresh()


def _first_float_variable(model: Module) -> Tensor | None:
    """The variable whose dtype and device the model's inputs should have."""
    for variable in (*model.stored_parameters(), *model.stored_buffers()):
        if ops.dtype(variable).startswith(("float", "bfloat")):
            return variable
    return None


def as_network(
    model: Any,
    example: Array,
    backend: Backend,
    seed: int | None = None,
    like: Tensor = None,
    layout: InputLayout | None = None,
) -> Network:
    """One view of a `karush.Module`, a `torch.nn.Module` or a Keras model.

    Args:
        model: Maps features to scores.
        example: A few rows of features, from which parameters that do not exist yet are made.
        backend: The framework of the model, or the one that a `Module` is to use. To predict, NumPy will do.
        seed: Fixes those parameters.
        like: A tensor whose dtype and device the new parameters of a `Module` follow.
        layout: If the model takes several inputs, how the rows pack them.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> network = as_network(ks.MLP(hidden=(), inputs=2), np.zeros((1, 2)), ks.get_backend(), seed=0)
        >>> [tuple(variable.shape) for variable in network.variables]
        [(2, 1), (1,)]
    """
    if layout is not None:
        inputs = layout.unpack(example)
        return PackedNetwork(as_network(model, inputs, backend, seed, like), layout, inputs)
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
    backend = holder_of(network.model)
    for variable, value in zip((*network.variables, *network.buffers), values, strict=True):
        backend.assign(variable, value)


@contextmanager
def holding(network: Network, values: Snapshot) -> Iterator[None]:
    """Give the model these values within the block, and its own again afterwards."""
    variables = [*network.variables, *network.buffers]
    with _swapping, holder_of(network.model).substituted(variables, values):
        yield
