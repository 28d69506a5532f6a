"""Brings a node's inputs to one batch axis, and takes its results back to the caller's shapes and types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError

Inputs: TypeAlias = Mapping[str, tuple[Any, int]]
"""Each input by name, with its rank for one sample."""
_SHORT_FLOATS = ("float32", "float16", "bfloat16")


class Batch:
    """Each of `inputs` is a tensor with a row for each sample, or with one row if it is `shared`."""

    def __init__(self, backend: Backend, inputs: Inputs) -> None:
        self.backend, self.names = backend, list(inputs)
        given = [_Input(name, *each) for name, each in inputs.items()]
        tensors = [each for each in given if each.is_tensor]
        self.from_numpy = not tensors
        floats = [each.dtype for each in tensors or given if "float" in each.dtype]
        self.dtype = max(floats, key=lambda name: name[-2:], default="float32" if tensors else "float64")
        # The names of the inputs that came with less than double precision.
        self.rounded = {name for name, each in zip(inputs, given, strict=True) if each.dtype in _SHORT_FLOATS}
        self.integral = [name for name, each in zip(inputs, given, strict=True) if "float" not in each.dtype]
        self.like = tensors[0].x if tensors else backend.tensor(0.0, self.dtype)
        self.shape = _broadcast([each.leading for each in given], self.names)
        self.sample_shapes = [each.sample for each in given]
        self.shared = [each.shared for each in given]
        self.inputs = [self._flatten(each) for each in given]

    def replaced(self, name: str, rows: Tensor) -> "Batch":
        """The flat batch of tensors, with other values for one input."""
        inputs = dict(zip(self.names, self.inputs, strict=True)) | {name: rows}
        batch = Batch(self.backend, {key: (x, len(x.shape) - 1) for key, x in inputs.items()})
        batch.rounded = self.rounded
        return batch

    def restore(self, rows: Tensor, dtype: str | None = None) -> Tensor:
        result = ops.astype(rows, dtype or self.dtype)
        result = result if len(self.shape) == 1 else ops.reshape(result, (*self.shape, *rows.shape[1:]))
        return ops.to_numpy(result) if self.from_numpy else result

    def _flatten(self, given: "_Input") -> Tensor:
        x = ops.asarray(given.x, self.like, given.dtype if given.is_tensor and "float" in given.dtype else "float64")
        if given.shared:
            return ops.reshape(x, (1, *given.sample))
        if len(self.shape) == 1 and (isinstance(given.leading[0], int) or given.leading[0] is self.shape[0]):
            return x
        return ops.reshape(ops.broadcast_to(x, (*self.shape, *given.sample)), (math.prod(self.shape), *given.sample))


class _Input:
    """A checked input, whose `leading` axes are the batch's."""

    def __init__(self, name: str, x: Any, rank: int) -> None:
        self.is_tensor = ops.is_tensor(x)
        try:
            self.x = x if self.is_tensor else np.asarray(x)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name!r} must be an array or a tensor of real numbers: {error}") from error
        self.dtype, shape = ops.dtype(self.x), tuple(self.x.shape)
        if not self.dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
            raise InputError(f"{name!r} must hold real numbers, but has the dtype {self.dtype}.")
        if (axes := len(shape) - rank) < 0:
            raise InputError(f"{name!r} must have at least {rank} axes, for one sample, but has the shape {shape}.")
        self.leading, self.sample = (ops.shape(self.x) if None in shape else shape)[:axes], shape[axes:]
        if None in self.sample:
            raise InputError(f"Only batch axes may have unknown lengths, but a sample of {name!r} has {self.sample}.")
        self.shared = shape[:axes].count(1) == axes


def _is_one(length: Any) -> bool:
    return isinstance(length, int) and length == 1


def _broadcast(shapes: Sequence[tuple[Any, ...]], names: Sequence[str]) -> tuple[Any, ...]:
    """In a TensorFlow trace a length may be a tensor, whose value is not known yet."""
    if all(isinstance(length, int) for shape in shapes for length in shape) and len(set(shapes) - {()}) < 2:
        return max(shapes)
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = [shape[axis] for shape in shapes if len(shape) >= -axis and not _is_one(shape[axis])]
        known = [length for length in lengths if isinstance(length, int)]
        if len(set(known)) > 1:
            found = ", ".join(f"{shape} for {name}" for shape, name in zip(shapes, names, strict=True))
            raise InputError(f"The batch axes of the inputs do not broadcast: {found}.")
        result.append(known[0] if known else _longest(lengths) if lengths else 1)
    return tuple(result)


def _longest(lengths: Sequence[Tensor]) -> Tensor:
    return lengths[0] if len(lengths) == 1 else ops.max(ops.stack(lengths))
