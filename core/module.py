"""Parameters that belong to no framework until they are first needed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_choice

Initial: TypeAlias = Array | float | Callable[[np.random.Generator], Array]

MAX_LAYER_WEIGHTS = 2**26
allowance: ContextVar[float] = ContextVar("karush_allowance", default=math.inf)
"""How many more parameter values may be made. Loading sets it, so that a small file cannot ask for a huge model."""


def check_layer(inputs: int, outputs: int) -> None:
    if inputs * outputs > MAX_LAYER_WEIGHTS or outputs > MAX_LAYER_WEIGHTS:
        raise InputError(f"A layer of {inputs:,} by {outputs:,} is above the limit of {MAX_LAYER_WEIGHTS:,} weights.")


@attrs.frozen
class _Placement:
    backend: Backend
    dtype: str
    random: np.random.Generator
    device: str | None


class Module:
    """The base of models, flows, families and nodes.

    Declare values with `add_parameter` and `add_buffer`, and get them with `read`. Modules held in
    attributes, or in lists or tuples there, are part of this one.
    """

    _pending: dict[str, Initial]
    _variables: dict[str, Tensor]
    _buffers: set[str]
    _placement: _Placement | None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Set here, so that a subclass works whether or not it calls `super().__init__`.
        self = super().__new__(cls)
        self._pending, self._variables, self._buffers, self._placement = {}, {}, set(), None
        return self

    @property
    def backend(self) -> Backend | None:
        """The backend that holds the parameters, once there is one."""
        return next((module._placement.backend for _, module in self._walk() if module._placement), None)

    @property
    def unbuilt(self) -> bool:
        """Whether a declared parameter has not been made yet."""
        return any(module._pending for _, module in self._walk())

    def add_parameter(self, name: str, initial: Initial) -> None:
        """Declare a trainable value. A function as `initial` gets a seeded NumPy generator."""
        self._pending[name] = initial
        self._make_pending()

    def add_buffer(self, name: str, initial: Initial) -> None:
        """Declare a value that is saved but not trained. It keeps its own dtype."""
        self._buffers.add(name)
        self.add_parameter(name, initial)

    def build(
        self,
        like: Tensor = None,
        *,
        backend: str | Backend | None = None,
        dtype: str | None = None,
        seed: int | None = None,
    ) -> Self:
        """Make the parameters that do not exist yet. They follow a tensor `like`, or else are float32."""
        chosen = get_backend(self, like, backend=backend)
        follows = ops.is_tensor(like)
        device = str(like.device) if follows else None
        dtype = dtype or ("float64" if follows and ops.dtype(like) == "float64" else "float32")
        check_choice("dtype", dtype, ("float32", "float64"))
        modules = [module for _, module in self._walk()]
        for module, random in zip(modules, np.random.default_rng(seed).spawn(len(modules)), strict=True):
            module._placement = module._placement or _Placement(chosen, dtype, random, device)
            module._make_pending()
        return self

    def read(self, name: str, like: Tensor) -> Tensor:
        """A parameter or buffer in the framework and float dtype of `like`, differentiable if that is a tensor."""
        if name not in self._variables:
            check_choice("parameter", name, [*self._variables, *self._pending])
            self.build(like)
        return ops.asarray(self._variables[name], ops.floating(like))

    def variables(self) -> dict[str, Tensor]:
        """The framework's variable for every parameter and buffer, by dotted name."""
        return {path: module._variables[name] for path, module, name in self._slots()}

    def parameters(self) -> list[Tensor]:
        """The trainable variables, for an optimiser of the framework."""
        return [module._variables[name] for _, module, name in self._slots() if name not in module._buffers]

    def buffers(self) -> list[Tensor]:
        return [module._variables[name] for _, module, name in self._slots() if name in module._buffers]

    def state(self) -> dict[str, Array]:
        """A NumPy copy of `variables`, which `load_state` takes on either backend."""
        return {path: ops.to_numpy(variable).copy() for path, variable in self.variables().items()}

    def load_state(self, state: Mapping[str, Array]) -> Self:
        """Assign the named values. If one does not fit, none is assigned."""
        variables = self.variables()
        for path, value in state.items():
            check_choice("parameter", path, variables)
            if np.shape(value) != (expected := tuple(variables[path].shape)):
                raise InputError(f"{path!r} has the shape {expected}, but got {np.shape(value)}.")
        for path, value in state.items():
            get_backend(self).assign(variables[path], value)
        return self

    @contextmanager
    def substituted(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Read `tensors` in place of the variables of the same names, within the block."""
        slots = [(path, module, name, module._variables[name]) for path, module, name in self._slots()]
        try:
            for path, module, name, original in slots:
                module._variables[name] = tensors.get(path, original)
            yield
        finally:
            for _, module, name, original in slots:
                module._variables[name] = original

    def _make_pending(self) -> None:
        while self._placement and self._pending:
            name, place = next(iter(self._pending)), self._placement
            initial, trainable = self._pending.pop(name), name not in self._buffers
            value = initial(place.random) if callable(initial) else initial
            array = np.asarray(value, place.dtype if trainable else None)
            allowance.set(allowance.get() - array.size)
            if allowance.get() < 0:
                raise InputError("it describes a model with more parameters than it holds.")
            self._variables[name] = place.backend.variable(array, trainable, place.device)

    def _slots(self) -> list[tuple[str, "Module", str]]:
        if self.unbuilt:
            self.build()
        return [(prefix + name, module, name) for prefix, module in self._walk() for name in module._variables]

    def _walk(self, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, "Module"]]:
        seen = set() if seen is None else seen
        seen.add(id(self))
        yield prefix, self
        for name, value in vars(self).items():
            if isinstance(value, Module) and id(value) not in seen:
                yield from value._walk(f"{prefix}{name}.", seen)
            elif isinstance(value, list | tuple):
                for index, item in enumerate(value):
                    if isinstance(item, Module) and id(item) not in seen:
                        yield from item._walk(f"{prefix}{name}.{index}.", seen)


def as_layer(module: Module, *, backend: str | Backend | None = None) -> Any:
    """A node, flow or model as a `torch.nn.Module` or a Keras layer that shares its parameters."""
    return get_backend(module, backend=backend).layer(module)
