"""Notes the torch calls that a function makes on its inputs, so that they can be compared and replayed.

Every other tensor that takes part, such as a layer's weight, is lifted into one differentiable vector. The calls then
make a pure function, and two recordings with the same calls can share their traced derivatives. All floats are float64.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from karush.core.derivatives import NEEDS_VALUES, Program
from karush.core.errors import InputError

_Template: TypeAlias = tuple[Any, Any]
"""An argument in hashable form: its kind, and what it takes to rebuild it."""
_Call: TypeAlias = tuple[Callable[..., Any], _Template]

_SEQUENCES = (tuple, list)
_LITERAL_TYPES = {bool, int, float, str, type(None)}
_READS_VALUES = {"__array__", "__bool__", "__float__", "__index__", "__int__", "allclose", "equal", "is_nonzero"}
_READS_VALUES |= {"item", "numpy", "tensor", "tolist"}
_OPERATORS: dict[str, Any] = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div}
_OPERATORS |= {"matmul": torch.matmul, "power": torch.pow}


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
    samples = [_mark_as_recorded(x.detach().to(torch.float64, copy=True)) for x in inputs]
    with _CallRecorder(samples) as recorder:
        results = function(*samples)
    outputs = recorder.describe(list(results))
    steps = tuple(recorder.steps)
    captured_shapes = tuple(x.shape for x in recorder.captured)
    parts = [x.reshape(-1) for x in recorder.captured]
    vector = torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device=inputs[0].device)
    key = (steps, outputs, captured_shapes, *(x.shape for x in inputs))
    return Program(partial(_replay, steps, outputs, captured_shapes), vector, key)


class _Recorded(Tensor):
    """A tensor that an input reaches. Unlike a plain one, it may stand to the right of a NumPy array."""

    # As a parameter does, it behaves as a plain tensor, and its results do not take its class.
    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _OPERATORS or method != "__call__" or options:
            raise InputError(f"{NEEDS_VALUES} This one calls numpy.{ufunc.__name__} on a tensor.")
        tensors = (
            x if isinstance(x, Tensor) else torch.tensor(np.array(x, float), device=self.device) for x in operands
        )
        return _OPERATORS[ufunc.__name__](*tensors)


class _CallRecorder(TorchFunctionMode):
    """A call that no input reaches just runs. Its result is captured if a later call mixes it with an input."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.steps: list[_Call] = []
        self.captured: list[Tensor] = []
        self._values = list(inputs)
        self._input_count = len(inputs)
        self._device = inputs[0].device
        self._positions = {id(x): index for index, x in enumerate(inputs)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__":
            # A property such as `shape` gives no tensor, and needs no step.
            attribute = func(*args)
            if not isinstance(attribute, Tensor):
                return attribute
        if not self._depends_on_input(args) and not self._depends_on_input(tuple(kwargs.values())):
            return func(*args, **kwargs)
        if name in _READS_VALUES:
            raise InputError(f"{NEEDS_VALUES} This one calls {name} on a tensor.")
        if _writes_in_place(name) and args and not self._is_intermediate(args[0]):
            raise InputError(
                f"A node's methods cannot change an input or a constant in place, but this one calls {name}. "
                "Write a = a + b for a += b, and use ops.stack or ops.concat to build a vector."
            )
        if func is Tensor.float:
            func = Tensor.double
        template = self.describe((args, kwargs))
        args, kwargs = _rebuild(template, self._values, self.captured)
        try:
            result = func(*args, **kwargs)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # Only the shapes matter here, and the sample that is recorded may be one that fails.
            result = func(*map(_identity_if_matrix, args), **kwargs)
        self.steps.append((func, template))
        for tensor in _tensors(result):
            self._positions[id(tensor)] = len(self._values)
            self._values.append(_mark_as_recorded(tensor))
        return result

    def describe(self, value: Any) -> _Template:
        """The template of an argument. A float tensor that no input reaches is captured on the way."""
        if id(value) in self._positions:
            return "value", self._positions[id(value)]
        if type(value) in _LITERAL_TYPES:
            return type(value), value
        if isinstance(value, _SEQUENCES):
            return (list if isinstance(value, list) else tuple), tuple(map(self.describe, value))
        if isinstance(value, np.ndarray | np.generic):
            return self.describe(torch.tensor(value.copy(), device=self._device) if value.ndim else value.item())
        if isinstance(value, Tensor):
            return self._capture(value)
        if isinstance(value, torch.device):
            return "device", None
        if isinstance(value, dict):
            return dict, tuple(map(self.describe, value.items()))
        if isinstance(value, slice):
            return "slice", self.describe((value.start, value.stop, value.step))
        return type(value), torch.float64 if value is torch.float32 else value

    def _capture(self, tensor: Tensor) -> _Template:
        # Indices and masks have no derivative, and may decide a shape, so they are part of the program.
        if not tensor.is_floating_point():
            return "indices", (_entries(tensor), tensor.dtype, tensor.shape)
        self.captured.append(tensor.to(self._device, torch.float64, copy=True))
        return "captured", len(self.captured) - 1

    def _is_intermediate(self, value: Any) -> bool:
        return any(value is result for result in self._values[self._input_count :])

    def _depends_on_input(self, value: Any) -> bool:
        return (
            any(map(self._depends_on_input, value)) if isinstance(value, _SEQUENCES) else id(value) in self._positions
        )


def _identity_if_matrix(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.ndim < 2:
        return value
    return torch.eye(*value.shape[-2:], dtype=value.dtype, device=value.device).expand(value.shape)


def _writes_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _entries(tensor: Tensor) -> tuple[int, ...]:
    flat = tensor.reshape(-1)
    try:
        return tuple(flat.tolist())
    except RuntimeError:
        # Under a torch.func transform, torch 2.6 gives up a tensor's values only one at a time.
        return tuple(int(entry) for entry in flat)


def _mark_as_recorded(tensor: Tensor) -> Tensor:
    tensor.__class__ = _Recorded
    return tensor


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, _SEQUENCES) else [result]) if isinstance(x, Tensor)]


def _rebuild(template: _Template, values: Sequence[Tensor], captured: Sequence[Tensor]) -> Any:
    kind, content = template
    if kind in (tuple, list, dict):
        return kind([_rebuild(part, values, captured) for part in content])
    match kind:
        case "value":
            return values[content]
        case "captured":
            return captured[content]
        case "device":
            return values[0].device
        case "slice":
            return slice(*_rebuild(content, values, captured))
        case "indices":
            entries, dtype, shape = content
            return torch.tensor(entries, dtype=dtype, device=values[0].device).reshape(shape)
    return content


def _replay(
    steps: Sequence[_Call], outputs: _Template, shapes: Sequence[torch.Size], vector: Tensor, *inputs: Tensor
) -> Any:
    parts = vector.split([shape.numel() for shape in shapes]) if shapes else ()
    captured = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    values = list(inputs)
    for func, template in steps:
        args, kwargs = _rebuild(template, values, captured)
        values += _tensors(func(*args, **kwargs))
    return _rebuild(outputs, values, captured)
