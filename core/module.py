"""`Module`: parameters that belong to no framework until they are first needed.

A model declares its parameters with NumPy initial values. They become variables of torch or TensorFlow at its first
call, or in `build`. So one definition serves both frameworks, and a seed gives the same start on each.

A model from a file keeps its variables in NumPy, where it predicts with no framework. They move to one when the model
is given a tensor, is built, or is asked for them.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeAlias, cast

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, holder_of, warn_of_overlooked_framework
from karush.core.errors import InputError, check_choice
from karush.core.numpy_backend import NUMPY, NumPyBackend

Initial: TypeAlias = Array | float | Callable[[np.random.Generator], Array]
"""A parameter's first value, or a function that draws it from a seeded generator."""

MAX_LAYER_WEIGHTS = 2**26
"""Half a gigabyte in float64. A larger layer is taken for a mistake."""

parameter_budget: ContextVar[float] = ContextVar("karush_parameter_budget", default=math.inf)
"""How many more parameter values may be made. Loading sets it, so that a small file cannot ask for a huge model."""

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, dict, set})
"""These hold no part of a module. Each call of a node looks for its parts, so they are passed over quickly."""
_BOOKKEEPING = frozenset({"_pending", "_variables", "_buffers", "_weight_matrices", "_is_network", "_placement"})
_moving = threading.Lock()
"""Two threads may be the first to give a loaded model a tensor."""


def check_layer(inputs: int, outputs: int) -> None:
    """Refuse a dense layer that is too large, before anything is allocated for it.

    While a file loads, the layer also counts against `parameter_budget`. So a constructor calls this before it makes an
    array, or runs a loop, of a size that its arguments give.
    """
    weights = max(inputs, 1) * max(outputs, 1)
    if weights > MAX_LAYER_WEIGHTS:
        raise InputError(f"A layer of {inputs:,} by {outputs:,} is above the limit of {MAX_LAYER_WEIGHTS:,} weights.")
    _spend_budget(weights)


def _spend_budget(values: int) -> None:
    remaining = parameter_budget.get() - values
    # A NaN, which a forged size can give, is refused too.
    if not remaining >= 0:
        raise InputError("it describes a model with more parameters than it holds.")
    parameter_budget.set(remaining)


@attrs.frozen
class _Placement:
    """Where and how a module's variables are made."""

    backend: Backend
    dtype: str
    random: np.random.Generator
    device: str | None

    @property
    def is_in_numpy(self) -> bool:
        return isinstance(self.backend, NumPyBackend)


class Module:
    """The base of models, flows, families and nodes.

    Declare values with `add_parameter`, `add_weight_matrix` and `add_buffer`, and get them with `read`. Modules held
    in attributes, or in lists or tuples there, are part of this one.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> class Scale(ks.Module):
        ...     def __init__(self):
        ...         self.add_parameter("factor", 2.0)
        ...
        ...     def __call__(self, x):
        ...         return x * self.read("factor", x)
        >>> Scale().on_host()(np.array([1.0, 3.0]))
        array([2., 6.])
    """

    _pending: dict[str, Initial]
    _variables: dict[str, Tensor]
    _buffers: set[str]
    _weight_matrices: set[str]
    _is_network: bool
    _placement: _Placement | None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Set here, so that a subclass works whether or not it calls `super().__init__`.
        self = super().__new__(cls)
        self._pending = {}
        self._variables = {}
        self._buffers = set()
        self._weight_matrices = set()
        self._is_network = False
        self._placement = None
        return self

    @property
    def backend(self) -> Backend | None:
        """The framework that holds the parameters, once there is one. A loaded model has none until it needs one."""
        for _, module in self.named_modules():
            if module._placement and not module._placement.is_in_numpy:
                return module._placement.backend
        return None

    @property
    def unbuilt(self) -> bool:
        """Whether a declared parameter has not been made in a framework yet."""
        return any(module._pending or module._is_in_numpy for _, module in self.named_modules())

    @property
    def is_placed(self) -> bool:
        """Whether it or a part has been built or loaded, and so holds variables in a framework or in NumPy."""
        return any(module._placement for _, module in self.named_modules())

    def add_parameter(self, name: str, initial: Initial) -> None:
        """Declare a trainable value. A function as `initial` gets a seeded NumPy generator."""
        self._pending[name] = initial
        self._make_pending()

    def add_weight_matrix(self, name: str, initial: Initial) -> None:
        """Declare a parameter that holds a layer's weights, which the `penalty` of a fit keeps small."""
        self._weight_matrices.add(name)
        self.add_parameter(name, initial)

    def add_buffer(self, name: str, initial: Initial) -> None:
        """Declare a value that is saved but not trained. It keeps its own dtype."""
        self._buffers.add(name)
        self.add_parameter(name, initial)

    def mark_as_network(self) -> Self:
        """Have every parameter with two axes count as a weight matrix, in each part that declares none itself."""
        for _, module in self.named_modules():
            module._is_network = True
        return self

    def build(
        self,
        like: Tensor = None,
        *,
        backend: str | Backend | None = None,
        dtype: str | None = None,
        seed: int | None = None,
    ) -> Self:
        """Make the parameters that do not exist yet, and move any that are in NumPy to the framework.

        Args:
            like: A tensor whose framework, device and precision the parameters follow. Without one they are float32.
            backend: The framework, if `like` does not settle it.
            dtype: "float32" or "float64", in place of the precision of `like`.
            seed: Fixes the initial values that are random.

        Returns:
            The module itself.
        """
        chosen = get_backend(self, like, backend=backend)
        has_example = ops.is_tensor(like) or (chosen is NUMPY and like is not None)
        device = str(like.device) if has_example else None
        if not dtype:
            dtype = "float64" if has_example and ops.dtype(like) == "float64" else "float32"
        check_choice("dtype", dtype, ("float32", "float64"))
        modules = [module for _, module in self.named_modules()]
        generators = np.random.default_rng(seed).spawn(len(modules))
        for module, random in zip(modules, generators, strict=True):
            if module._placement is None:
                module._placement = _Placement(chosen, dtype, random, device)
            elif module._is_in_numpy and chosen is not NUMPY:
                module._move_out_of_numpy(chosen, device)
            module._make_pending()
        return self

    def read(self, name: str, like: Tensor) -> Tensor:
        """A parameter or buffer in the framework and float dtype of `like`, differentiable if that is a tensor."""
        if name not in self._variables:
            check_choice("parameter", name, [*self._variables, *self._pending])
            self.build(like)
        elif self._is_in_numpy and ops.is_tensor(like):
            self.build(like)
        return ops.asarray(self._variables[name], ops.floating(like))

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module and all of its parts, each once, with the prefix of its variables' names, such as "layers.0."."""
        return self._descend("", set())

    def attributes(self) -> dict[str, Any]:
        """What the subclass keeps in attributes of its own, without the declared parameters and buffers."""
        return {name: value for name, value in vars(self).items() if name not in _BOOKKEEPING}

    def variables(self) -> dict[str, Tensor]:
        """The framework's variable for every parameter and buffer, by dotted name."""
        self._require_framework()
        return self.stored_variables()

    def parameters(self) -> list[Tensor]:
        """The trainable variables, for an optimiser of the framework."""
        self._require_framework()
        return self.stored_parameters()

    def weight_matrices(self) -> list[Tensor]:
        """The parameters that a penalty keeps small. See `add_weight_matrix` and `mark_as_network`."""
        self._require_framework()
        return [module._variables[name] for _, module, name in self._slots() if module._is_weight_matrix(name)]

    def buffers(self) -> list[Tensor]:
        """The variables that are saved but not trained."""
        self._require_framework()
        return self.stored_buffers()

    def stored_variables(self) -> dict[str, Tensor]:
        """`variables`, without moving those of a loaded model out of NumPy."""
        return {path: module._variables[name] for path, module, name in self._slots()}

    def stored_parameters(self) -> list[Tensor]:
        """`parameters`, without moving those of a loaded model out of NumPy."""
        return [module._variables[name] for _, module, name in self._slots() if name not in module._buffers]

    def stored_buffers(self) -> list[Tensor]:
        """`buffers`, without moving those of a loaded model out of NumPy."""
        return [module._variables[name] for _, module, name in self._slots() if name in module._buffers]

    def state(self) -> dict[str, Array]:
        """A NumPy copy of `variables`, which `load_state` takes on either backend."""
        return {path: ops.to_numpy(variable).copy() for path, variable in self.stored_variables().items()}

    def load_state(self, state: Mapping[str, Array]) -> Self:
        """Assign the named values. If one does not fit, none is assigned."""
        variables = self.stored_variables()
        for path, value in state.items():
            check_choice("parameter", path, variables)
            expected = tuple(variables[path].shape)
            if np.shape(value) != expected:
                raise InputError(f"{path!r} has the shape {expected}, but got {np.shape(value)}.")
        for path, value in state.items():
            holder_of(variables[path]).assign(variables[path], value)
        return self

    def extra_state(self) -> Mapping[str, Any]:
        """What a fit has taught this module and its parts that is not a variable, as a record for a model file.

        A layer from `as_layer` saves it along with its weights. The default is empty.
        """
        return {}

    def load_extra_state(self, record: Mapping[str, Any]) -> None:
        """Take on what `extra_state` gave. This may make new parts and variables, so it comes before their values."""

    def on_host(self, state: Mapping[str, Array] | None = None) -> Self:
        """A copy that needs no framework: its variables are NumPy arrays, with the values in `state` if given."""
        given = state or {}
        parts = list(self.named_modules())
        copies = {id(part): copy.copy(part) for _, part in parts}
        for prefix, part in parts:
            clone = copies[id(part)]
            clone._variables = {
                name: np.array(given.get(prefix + name, value), float) for name, value in part._host_values().items()
            }
            clone._pending = {}
            clone._buffers = set(part._buffers)
            clone._weight_matrices = set(part._weight_matrices)
            clone._placement = None
            if len(parts) > 1:
                vars(clone).update({name: _replace_parts(value, copies) for name, value in part.attributes().items()})
        return cast(Self, copies[id(self)])

    def replace_variables(self, tensors: Mapping[str, Tensor]) -> None:
        """Hold `tensors` from now on, in place of the variables of the same names. The others stay."""
        for path, module, name in self._slots():
            if path in tensors:
                module._variables[name] = tensors[path]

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

    @property
    def _is_in_numpy(self) -> bool:
        return self._placement is not None and self._placement.is_in_numpy

    def _require_framework(self) -> None:
        if self.unbuilt:
            self.build()

    def _move_out_of_numpy(self, backend: Backend, device: str | None) -> None:
        """Make this module's own variables again in a framework, with their values and dtypes."""
        with _moving:
            if self._placement is None or not self._placement.is_in_numpy:
                return
            self._variables = {
                name: backend.variable(value, name not in self._buffers, device)
                for name, value in self._variables.items()
            }
            self._placement = attrs.evolve(self._placement, backend=backend, device=device)

    def _is_weight_matrix(self, name: str) -> bool:
        if self._weight_matrices:
            return name in self._weight_matrices
        return self._is_network and name not in self._buffers and len(self._variables[name].shape) == 2

    def _host_values(self) -> dict[str, Array | float]:
        """This module's own values in NumPy, with the initial value of each that is not made yet."""
        values: dict[str, Array | float] = {name: ops.to_numpy(value) for name, value in self._variables.items()}
        if self._pending:
            random = np.random.default_rng(0)
            for name, initial in self._pending.items():
                values[name] = initial(random) if callable(initial) else initial
        return values

    def _make_pending(self) -> None:
        placement = self._placement
        if placement is None:
            return
        for name in list(self._pending):
            initial = self._pending.pop(name)
            is_trainable = name not in self._buffers
            value = initial(placement.random) if callable(initial) else initial
            array = np.asarray(value, placement.dtype if is_trainable else None)
            _spend_budget(array.size)
            self._variables[name] = placement.backend.variable(array, is_trainable, placement.device)

    def _slots(self) -> list[tuple[str, "Module", str]]:
        """For each variable: its dotted name, the module that holds it, and its name there."""
        if any(module._pending for _, module in self.named_modules()):
            self.build()
        return [(prefix + name, module, name) for prefix, module in self.named_modules() for name in module._variables]

    def _descend(self, prefix: str, seen: set[int]) -> Iterator[tuple[str, "Module"]]:
        seen.add(id(self))
        yield prefix, self
        for name, value in vars(self).items():
            if type(value) in _PLAIN_TYPES:
                continue
            if isinstance(value, Module) and id(value) not in seen:
                yield from value._descend(f"{prefix}{name}.", seen)
            elif isinstance(value, list | tuple):
                for index, item in enumerate(value):
                    if isinstance(item, Module) and id(item) not in seen:
                        yield from item._descend(f"{prefix}{name}.{index}.", seen)


def _replace_parts(value: Any, copies: Mapping[int, Module]) -> Any:
    """An attribute's value, with each module in it replaced by its copy."""
    if isinstance(value, list | tuple) and any(id(item) in copies for item in value):
        items = [copies.get(id(item), item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return copies.get(id(value), value)


def as_layer(module: Module, *, backend: str | Backend | None = None) -> Any:
    """A node, flow or model as a layer of the framework.

    Args:
        module: What the layer calls. The two share their parameters.
        backend: The framework, unless the module has one already or one is the default.

    Returns:
        A `torch.nn.Module` or a Keras layer.

    Example:
        >>> import karush as ks
        >>> from karush import nodes, ops
        >>> layer = ks.as_layer(nodes.Sparsemax())
        >>> ops.to_numpy(layer(ks.get_backend().tensor([[2.0, 0.0]]))).tolist()
        [[1.0, 0.0]]
    """
    if backend is None and module.backend is None:
        warn_of_overlooked_framework()
    return get_backend(module, backend=backend).layer(module)
