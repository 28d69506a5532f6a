"""Brings a node's inputs to one batch axis, and takes its results back to the caller's shapes and types."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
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
        values = [_as_array(name, x) for name, (x, _) in inputs.items()]
        pairs = zip(inputs.items(), values, strict=True)
        form = _form(
            *[(name, rank, ops.dtype(x), tuple(x.shape), type(x) is not np.ndarray) for (name, (_, rank)), x in pairs]
        )
        self.dtype, self.rounded, self.integral = form.dtype, form.rounded, form.integral
        self.sample_shapes, self.shared = form.sample_shapes, form.shared
        self.from_numpy = form.first_tensor is None
        self.like = backend.tensor(0.0, self.dtype) if form.first_tensor is None else values[form.first_tensor]
        leading = form.leading
        if form.shape is None:
            leading = [ops.shape(x)[: len(axes)] for x, axes in zip(values, leading, strict=True)]
        self.shape = _broadcast(leading, self.names) if form.shape is None else form.shape
        self.inputs = list(map(self._flatten, values, form.inputs, leading))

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

    def _flatten(self, value: Tensor, given: "_Input", leading: tuple[Any, ...]) -> Tensor:
        x = ops.asarray(value, self.like, given.dtype if given.is_tensor and "float" in given.dtype else "float64")
        if given.shared:
            return ops.reshape(x, (1, *given.sample))
        if len(self.shape) == 1 and (isinstance(leading[0], int) or leading[0] is self.shape[0]):
            return x
        return ops.reshape(ops.broadcast_to(x, (*self.shape, *given.sample)), (math.prod(self.shape), *given.sample))


def _as_array(name: str, x: Any) -> Tensor:
    try:
        return x if ops.is_tensor(x) else np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} must be an array or a tensor of real numbers: {error}") from error


class _Input:
    """A checked kind of input, whose `leading` axes are the batch's."""

    def __init__(self, name: str, rank: int, dtype: str, shape: tuple[int | None, ...], is_tensor: bool) -> None:
        self.name, self.dtype, self.is_tensor = name, dtype, is_tensor
        if not dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
            raise InputError(f"{name!r} must hold real numbers, but has the dtype {dtype}.")
        if (axes := len(shape) - rank) < 0:
            raise InputError(f"{name!r} must have at least {rank} axes, for one sample, but has the shape {shape}.")
        self.leading: tuple[Any, ...] = shape[:axes]
        self.sample: tuple[Any, ...] = shape[axes:]
        if None in self.sample:
            raise InputError(f"Only batch axes may have unknown lengths, but a sample of {name!r} has {self.sample}.")
        self.shared = self.leading.count(1) == axes


class _Form:
    """All that follows from the inputs' dtypes and shapes. `shape` is None if a trace does not know a length."""

    def __init__(self, *kinds: tuple[Any, ...]) -> None:
        self.inputs = given = [_Input(*kind) for kind in kinds]
        tensors = [each for each in given if each.is_tensor]
        self.first_tensor = given.index(tensors[0]) if tensors else None
        floats = [each.dtype for each in tensors or given if "float" in each.dtype]
        self.dtype = max(floats, key=lambda name: name[-2:], default="float32" if tensors else "float64")
        # The names of the inputs that came with less than double precision.
        self.rounded = frozenset(each.name for each in given if each.dtype in _SHORT_FLOATS)
        self.integral = tuple(each.name for each in given if "float" not in each.dtype)
        self.sample_shapes, self.shared = [each.sample for each in given], [each.shared for each in given]
        self.leading = [each.leading for each in given]
        is_known = not any(None in axes for axes in self.leading)
        self.shape = _broadcast(self.leading, [each.name for each in given]) if is_known else None


# A loop calls a node with the same kinds of input each time, and a small solve takes less than working these out.
_form = lru_cache(256)(_Form)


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
