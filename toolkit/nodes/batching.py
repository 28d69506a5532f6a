"""Brings a node's inputs to one batch axis, and takes its results back to the caller's shapes and types.

The last axes of an input are those of one sample, and the leading ones are batch axes, which broadcast. In a
TensorFlow trace a batch length may be unknown: it is None in a static shape, and a tensor in `ops.shape`.
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError

NodeInputs: TypeAlias = Mapping[str, tuple[Any, int]]
"""Each input by name, with its rank for one sample."""
Shape: TypeAlias = tuple[int, ...]
_Lengths: TypeAlias = tuple[int | Tensor, ...]

FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)
"""The relative error of a float32 number that took a few operations to make."""
_FLOAT_BITS = {"bfloat16": 16, "float16": 16, "float32": 32, "float64": 64}


class NodeBatch:
    """The inputs of one call, as tensors with one batch axis.

    Attributes:
        backend: The framework of the call.
        names: The name of each input.
        inputs: Each input, with a row for each sample, or with one row if it is `shared`.
        shared: Whether each input is the same for all samples.
        sample_shapes: The shape of one sample of each input.
        shape: The caller's batch axes.
        samples: Their product, or None in a trace that does not know it.
        dtype: The dtype of the results.
        from_numpy: Whether no input was a tensor, so that the results are NumPy arrays and need no derivative.
        like: A tensor on the device of the results.
        low_precision: The names of the inputs that came in floats shorter than float64.
        integral: The names of the inputs that came as integers or booleans.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> batch = NodeBatch(ks.get_backend(), {"x": (np.ones((4, 5, 3)), 1), "radius": (2.0, 0)})
        >>> batch.shape, batch.samples, batch.sample_shapes, batch.shared
        ((4, 5), 20, [(3,), ()], [False, True])
    """

    def __init__(self, backend: Backend, inputs: NodeInputs) -> None:
        values = [as_array(name, value) for name, (value, _) in inputs.items()]
        kinds = [
            (name, rank, ops.dtype(value), tuple(value.shape), not isinstance(value, np.ndarray))
            for (name, (_, rank)), value in zip(inputs.items(), values, strict=True)
        ]
        signature = _signature(*kinds)
        self.backend = backend
        self.names = list(inputs)
        self.shared = signature.shared
        self.sample_shapes = signature.sample_shapes
        self.dtype = signature.dtype
        self.low_precision = signature.low_precision
        self.integral = signature.integral
        self.from_numpy = signature.first_tensor is None
        if signature.first_tensor is None:
            self.like = backend.tensor(0.0, self.dtype)
        else:
            self.like = values[signature.first_tensor]

        batch_axes: list[_Lengths] = [each.batch_axes for each in signature.inputs]
        if signature.batch_shape is None:
            batch_axes = [ops.shape(value)[: len(axes)] for value, axes in zip(values, batch_axes, strict=True)]
            self.shape = _broadcast(batch_axes, self.names)
        else:
            self.shape = signature.batch_shape
        is_known = signature.batch_shape is not None or all(isinstance(length, int) for length in self.shape)
        self.samples = math.prod(self.shape) if is_known else None
        self.inputs = list(map(self._flatten, values, signature.inputs, batch_axes))

    def with_input(self, name: str, rows: Tensor) -> "NodeBatch":
        """The flat batch of tensors, with other values for one input."""
        inputs = dict(zip(self.names, self.inputs, strict=True)) | {name: rows}
        batch = NodeBatch(self.backend, {key: (x, len(x.shape) - 1) for key, x in inputs.items()})
        batch.low_precision = self.low_precision
        return batch

    def restore(self, rows: Tensor, dtype: str | None = None) -> Tensor:
        """A result with a row for each sample, in the caller's batch axes, kind of array and (by default) dtype."""
        result = ops.astype(rows, dtype or self.dtype)
        if len(self.shape) != 1:
            result = ops.reshape(result, (*self.shape, *rows.shape[1:]))
        return ops.to_numpy(result) if self.from_numpy else result

    def _flatten(self, value: Tensor, kind: "_InputKind", batch_axes: _Lengths) -> Tensor:
        keeps_dtype = kind.is_tensor and kind.dtype in _FLOAT_BITS
        x = ops.asarray(value, self.like, kind.dtype if keeps_dtype else "float64")
        if kind.shared:
            return ops.reshape(x, (1, *kind.sample_shape))
        if len(self.shape) == 1 and (isinstance(batch_axes[0], int) or batch_axes[0] is self.shape[0]):
            return x
        expanded = ops.broadcast_to(x, (*self.shape, *kind.sample_shape))
        return ops.reshape(expanded, (math.prod(self.shape), *kind.sample_shape))


def as_array(name: str, value: Any) -> Tensor:
    """A tensor as it is, and anything else as a NumPy array that a framework can take."""
    if ops.is_tensor(value):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} must be an array or a tensor of real numbers: {error}") from error
    # The frameworks know no extended precision, no foreign byte order and no negative stride.
    if array.dtype.type is np.longdouble:
        return array.astype(np.float64, order="C")
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array


def find_nan(inputs: Sequence[Array], samples: int) -> Array:
    """Whether each sample has a NaN in any input. An input has a row for each sample, or one that they share.

    Example:
        >>> import numpy as np
        >>> find_nan([np.array([[1.0], [np.nan]]), np.zeros((1, 3))], samples=2).tolist()
        [False, True]
    """
    has_nan = np.zeros(samples, bool)
    for x in inputs:
        # The sum of squares is a quick test that allocates nothing.
        if math.isnan(np.vdot(x, x)):
            has_nan |= np.isnan(x).any(axis=tuple(range(1, x.ndim)))
    return has_nan


def replace_samples(inputs: Sequence[Array], is_bad: Array) -> Sequence[Array]:
    """The inputs with a copy of a good sample for each bad one. A library may refuse a batch over one NaN.

    Example:
        >>> import numpy as np
        >>> replace_samples([np.array([np.nan, 2.0, 3.0])], np.array([True, False, False]))
        [array([2., 2., 3.])]
    """
    if not is_bad.any() or is_bad.all():
        return inputs
    rows = np.where(is_bad, is_bad.argmin(), np.arange(len(is_bad)))
    return [x[rows] if len(x) > 1 else x for x in inputs]


class _InputKind(NamedTuple):
    """What is known of an input without its values."""

    name: str
    dtype: str
    is_tensor: bool
    batch_axes: tuple[int | None, ...]
    sample_shape: Shape
    shared: bool


def _input_kind(name: str, rank: int, dtype: str, shape: tuple[Any, ...], is_tensor: bool) -> _InputKind:
    if dtype not in _FLOAT_BITS and not dtype.startswith(("int", "uint", "bool")):
        raise InputError(f"{name!r} must hold real numbers, but has the dtype {dtype}.")
    if len(shape) < rank:
        raise InputError(f"{name!r} must have at least {rank} axes, for one sample, but has the shape {shape}.")
    batch_axes = shape[: len(shape) - rank]
    sample_shape = shape[len(shape) - rank :]
    if None in sample_shape:
        raise InputError(f"Only batch axes may have unknown lengths, but a sample of {name!r} has {sample_shape}.")
    return _InputKind(name, dtype, is_tensor, batch_axes, sample_shape, shared=all(map(_is_one, batch_axes)))


@attrs.frozen
class _Signature:
    """All that follows from the inputs' dtypes and shapes. `batch_shape` is None if a trace does not know a length."""

    inputs: list[_InputKind]
    shared: list[bool]
    sample_shapes: list[Shape]
    batch_shape: _Lengths | None
    first_tensor: int | None
    dtype: str
    low_precision: frozenset[str]
    integral: tuple[str, ...]


# A loop calls a node with the same kinds of input each time, and a small solve takes less than working these out.
@lru_cache(256)
def _signature(*kinds: tuple[str, int, str, tuple[int | None, ...], bool]) -> _Signature:
    inputs = [_input_kind(*kind) for kind in kinds]
    tensors = [each for each in inputs if each.is_tensor]
    floats = [each.dtype for each in tensors or inputs if each.dtype in _FLOAT_BITS]
    batch_axes = [each.batch_axes for each in inputs]
    is_known = not any(None in axes for axes in batch_axes)
    _warn_of_columns(inputs)
    return _Signature(
        inputs,
        shared=[each.shared for each in inputs],
        sample_shapes=[each.sample_shape for each in inputs],
        batch_shape=_broadcast(batch_axes, [each.name for each in inputs]) if is_known else None,
        first_tensor=inputs.index(tensors[0]) if tensors else None,
        dtype=max(floats, key=_FLOAT_BITS.__getitem__, default="float32" if tensors else "float64"),
        low_precision=frozenset(each.name for each in inputs if _FLOAT_BITS.get(each.dtype, 64) < 64),
        integral=tuple(each.name for each in inputs if each.dtype not in _FLOAT_BITS),
    )


def _warn_of_columns(inputs: Sequence[_InputKind]) -> None:
    """A network gives a number for each sample as (n, 1). Beside a batch of (n,), that broadcasts to every pair."""
    for column, other in itertools.permutations(inputs, 2):
        axes = other.batch_axes
        if not column.sample_shape and not other.shared and None not in axes and column.batch_axes == (*axes, 1):
            warnings.warn(
                f"{column.name!r} is one number for a sample, so its shape {column.batch_axes} is all batch axes. With "
                f"the batch {axes} of {other.name!r}, every pair is solved. Drop its last axis, or if you want every "
                f"pair, give {other.name!r} a first axis of length 1.",
                stacklevel=1,
            )
            return


def _is_one(length: int | Tensor) -> bool:
    return isinstance(length, int) and length == 1


def _broadcast(shapes: Sequence[_Lengths], names: Sequence[str]) -> _Lengths:
    """NumPy's rule of broadcasting, where a length may be a tensor."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = [shape[axis] for shape in shapes if len(shape) >= -axis and not _is_one(shape[axis])]
        known = [length for length in lengths if isinstance(length, int)]
        if len(set(known)) > 1:
            found = ", ".join(f"{shape} for {name}" for shape, name in zip(shapes, names, strict=True))
            raise InputError(f"The batch axes of the inputs do not broadcast: {found}.")
        if known:
            result.append(known[0])
        elif len(lengths) > 1:
            result.append(ops.max(ops.stack(lengths)))
        else:
            result.append(lengths[0] if lengths else 1)
    return tuple(result)
