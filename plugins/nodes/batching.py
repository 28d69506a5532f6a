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
        given = [_checked(x, rank, name) for name, (x, rank) in inputs.items()]
        ranks = [rank for _, rank in inputs.values()]
        tensors = [x for x in given if ops.is_tensor(x)]
        self.from_numpy = not tensors
        floats = [ops.dtype(x) for x in tensors or given if "float" in ops.dtype(x)]
        self.dtype = max(floats, key=lambda name: name[-2:], default="float32" if tensors else "float64")
        # The names of the inputs that came with less than double precision.
        self.rounded = {name for name, x in zip(inputs, given, strict=True) if ops.dtype(x) in _SHORT_FLOATS}
        self.like = tensors[0] if tensors else backend.tensor(0.0, self.dtype)
        leading = [ops.shape(x)[: len(x.shape) - rank] for x, rank in zip(given, ranks, strict=True)]
        self.shape = _broadcast(leading, self.names)
        self.sample_shapes = [tuple(x.shape[len(axes) :]) for x, axes in zip(given, leading, strict=True)]
        if any(None in shape for shape in self.sample_shapes):
            raise InputError(f"Only batch axes may have unknown lengths, but the samples have {self.sample_shapes}.")
        self.shared = [all(map(_is_one, axes)) for axes in leading]
        self.inputs = [self._flatten(*each) for each in zip(given, leading, self.sample_shapes, strict=True)]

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

    def _flatten(self, x: Tensor, leading: tuple[Any, ...], sample: tuple[int, ...]) -> Tensor:
        x = ops.asarray(x, self.like, ops.dtype(x) if ops.is_tensor(x) and "float" in ops.dtype(x) else "float64")
        if all(map(_is_one, leading)):
            return ops.reshape(x, (1, *sample))
        if len(self.shape) == 1 and leading[0] is self.shape[0]:
            return x
        return ops.reshape(ops.broadcast_to(x, (*self.shape, *sample)), (math.prod(self.shape), *sample))


def _checked(x: Any, rank: int, name: str) -> Tensor:
    try:
        x = x if ops.is_tensor(x) else np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} must be an array or a tensor of real numbers: {error}") from error
    if not ops.dtype(x).startswith(("float", "bfloat", "int", "uint", "bool")):
        raise InputError(f"{name!r} must hold real numbers, but has the dtype {ops.dtype(x)}.")
    if len(x.shape) < rank:
        raise InputError(
            f"{name!r} must have at least {rank} axes, for one sample, but has the shape {tuple(x.shape)}."
        )
    return x


def _is_one(length: Any) -> bool:
    return isinstance(length, int) and length == 1


def _broadcast(shapes: Sequence[tuple[Any, ...]], names: Sequence[str]) -> tuple[Any, ...]:
    """In a TensorFlow trace a length may be a tensor, whose value is not known yet."""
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
