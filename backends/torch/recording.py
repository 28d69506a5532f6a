"""Notes the torch calls that a function makes on its inputs, so that they can be compared and replayed."""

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
_Step: TypeAlias = tuple[Callable[..., Any], _Template]

_SEQUENCES, _PLAIN = (tuple, list), {bool, int, float, str, type(None)}
_READS_VALUES = {"__array__", "__bool__", "__float__", "__index__", "__int__", "allclose", "equal", "is_nonzero"}
_READS_VALUES |= {"item", "numpy", "tensor", "tolist"}
_OPERATORS: dict[str, Any] = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div}
_OPERATORS |= {"matmul": torch.matmul, "power": torch.pow}


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
    samples = [_marked(x.detach().to(torch.float64, copy=True)) for x in inputs]
    with _Recorder(samples) as recorder:
        results = function(*samples)
    outputs = recorder.describe(list(results))
    captured = [x.to(samples[0]).reshape(-1) for x in recorder.captured]
    key = (tuple(recorder.steps), outputs, tuple(x.shape for x in recorder.captured))
    vector = torch.cat(captured) if captured else torch.zeros(0, dtype=torch.float64, device=samples[0].device)
    return Program(partial(_replay, *key), vector, (*key, *(x.shape for x in samples)))


class _Recorded(Tensor):
    """A tensor that an input reaches. Unlike a plain one, it may stand to the right of a NumPy array."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _OPERATORS or method != "__call__" or options:
            raise InputError(f"{NEEDS_VALUES} This one calls numpy.{ufunc.__name__} on a tensor.")
        tensors = (
            x if isinstance(x, Tensor) else torch.tensor(np.array(x, float), device=self.device) for x in operands
        )
        return _OPERATORS[ufunc.__name__](*tensors)


class _Recorder(TorchFunctionMode):
    """A call that no input reaches just runs. Its result is captured if a later call mixes it with an input."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.steps: list[_Step] = []
        self.captured: list[Tensor] = []
        self._values, self._inputs = list(inputs), len(inputs)
        self._places = {id(x): index for index, x in enumerate(inputs)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        if not self._depends(args) and not (kwargs and self._depends(list(kwargs.values()))):
            return func(*args, **arguments[1])
        if func.__name__ in _READS_VALUES:
            raise InputError(f"{NEEDS_VALUES} This one calls {func.__name__} on a tensor.")
        if _writes(func.__name__) and args and not any(args[0] is x for x in self._values[self._inputs :]):
            raise InputError(
                f"A node's methods cannot change an input or a constant in place, but this one calls {func.__name__}. "
                "Write a = a + b for a += b, and use ops.stack or ops.concat to build a vector."
            )
        func = Tensor.double if func is Tensor.float else func
        template = self.describe(arguments)
        args, kwargs = _rebuild(template, self._values, self.captured)
        result = func(*args, **kwargs)
        self.steps.append((func, template))
        for tensor in _tensors(result):
            self._places[id(tensor)] = len(self._values)
            self._values.append(_marked(tensor))
        return result

    def describe(self, value: Any) -> _Template:
        if id(value) in self._places:
            return "value", self._places[id(value)]
        if type(value) in _PLAIN:
            return type(value), value
        if isinstance(value, _SEQUENCES):
            return (list if isinstance(value, list) else tuple), tuple(map(self.describe, value))
        if isinstance(value, np.ndarray | np.generic):
            return self.describe(
                torch.tensor(value.copy(), device=self._values[0].device) if value.ndim else value.item()
            )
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
        if not tensor.is_floating_point():
            return "indices", (tuple(tensor.reshape(-1).tolist()), tensor.dtype, tensor.shape)
        self.captured.append(tensor.to(self._values[0].device, torch.float64, copy=True))
        return "captured", len(self.captured) - 1

    def _depends(self, value: Any) -> bool:
        return any(map(self._depends, value)) if isinstance(value, _SEQUENCES) else id(value) in self._places


def _writes(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _marked(tensor: Tensor) -> Tensor:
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
            return torch.tensor(content[0], dtype=content[1], device=values[0].device).reshape(content[2])
    return content


def _replay(
    steps: Sequence[_Step], outputs: _Template, shapes: Sequence[torch.Size], vector: Tensor, *inputs: Tensor
) -> Any:
    parts = vector.split([shape.numel() for shape in shapes]) if shapes else ()
    values, captured = list(inputs), [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    for func, template in steps:
        args, kwargs = _rebuild(template, values, captured)
        values += _tensors(func(*args, **kwargs))
    return _rebuild(outputs, values, captured)
