"""Finds the framework of a value, and converts values between frameworks and dtypes."""

from collections.abc import Sequence
from typing import Any

from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of, get_backend
from karush.core.ops_protocol import Ops

_PROMOTION_RANKS = {"bool": 0, "int32": 2, "int64": 3, "bfloat16": 4, "float16": 4, "float32": 5, "float64": 6}
_RANK_OF_OTHER_DTYPES = 1
_RANK_OF_NARROWEST_FLOAT = 4

_namespaces: dict[type, Ops] = {}
_is_tensor_type: dict[type, bool] = {}
"""Each is filled by its own lookup, since `torch.compile` may keep a change to one and drop that to the other."""


def namespace_of(x: Tensor) -> Ops:
    """The operations for `x`: those of its backend, or else NumPy's. Every operation calls this, so it is cached."""
    kind = type(x)
    if kind not in _namespaces:
        _add_type(x)
    return _namespaces[kind]


def _add_type(x: Tensor) -> None:
    backend = backend_of(x)
    if backend is None:
        # Imported at first use, because SciPy's special functions are slow to import.
        from karush.core import numpy_ops

        _namespaces[type(x)] = numpy_ops
    else:
        _namespaces[type(x)] = backend.ops


def is_tensor(x: object) -> bool:
    """Whether `x` belongs to a framework, and not to NumPy or Python."""
    kind = type(x)
    if kind not in _is_tensor_type:
        _is_tensor_type[kind] = backend_of(x) is not None
    return _is_tensor_type[kind]


def asarray(value: Any, like: Tensor, dtype: str | None = None) -> Tensor:
    """`value` in the framework and on the device of `like`. Derivatives pass through it within one framework.

    Args:
        value: A number, a nested list, a NumPy array or a tensor.
        like: A tensor, or a NumPy array to get one.
        dtype: The result's dtype. The default is that of `like`.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.asarray([1, 2], like=np.zeros(1, "float32"))
        array([1., 2.], dtype=float32)
    """
    namespace = namespace_of(like)
    if namespace_of(value) is not namespace and is_tensor(value):
        if is_tensor(like):
            get_backend(value, like)  # Refuses two frameworks.
        value = to_numpy(value)
    return namespace.asarray(value, like, dtype)


def astype(x: Tensor, dtype: str) -> Tensor:
    """`x` in the dtype of that name, such as "float64" or "int64"."""
    return namespace_of(x).asarray(x, x, dtype)


def floating(x: Tensor) -> Tensor:
    """`x`, as float32 if it holds integers or booleans."""
    return x if _promotion_rank(x) >= _RANK_OF_NARROWEST_FLOAT else astype(x, "float32")


def to_numpy(x: Tensor) -> Array:
    """The values of `x` on the host. They may share its memory."""
    return namespace_of(x).to_numpy(x)


def dtype(x: Tensor) -> str:
    """The name of the dtype, as NumPy spells it."""
    return namespace_of(x).dtype(x)


def shape(x: Tensor) -> tuple[Tensor, ...]:
    """The shape. In a TensorFlow trace, a length that is not yet known is a tensor."""
    return tuple(namespace_of(x).shape(x))


def as_indices(indices: Tensor, x: Tensor) -> Tensor:
    """`indices` in the framework of `x`."""
    return indices if namespace_of(indices) is namespace_of(x) else asarray(indices, x, "int64")


def promote(values: Sequence[Tensor]) -> list[Tensor]:
    """The values in one framework and dtype: that of the widest tensor, or float64 if that would round a float."""
    tensors = [value for value in values if is_tensor(value)]
    if not tensors:
        return list(values)
    namespace = namespace_of(tensors[0])
    if all(namespace_of(x) is namespace and x.dtype == tensors[0].dtype for x in values):
        return tensors
    widest = max(tensors, key=_promotion_rank)
    would_round = _promotion_rank(widest) < _RANK_OF_NARROWEST_FLOAT <= max(map(_promotion_rank, values))
    return [asarray(value, widest, "float64" if would_round else None) for value in values]


def promote_pair(a: Tensor, b: Tensor) -> Sequence[Tensor]:
    """`promote` for two values, with a short cut for the usual case in which they agree already."""
    if type(a) is type(b) and (not is_tensor(a) or a.dtype == b.dtype):
        return a, b
    return promote((a, b))


def _promotion_rank(x: Tensor) -> int:
    return _PROMOTION_RANKS.get(dtype(x), _RANK_OF_OTHER_DTYPES)
