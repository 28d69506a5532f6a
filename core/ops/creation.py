"""Operations that make constants. Each result takes its framework, dtype and device from a tensor that is given."""

from collections.abc import Sequence

from karush.core.arrays import Tensor
from karush.core.ops.conversion import namespace_of


def full(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    """`value` in every entry, in the framework and dtype of `like`, and on its device.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.full((2,), 0.5, like=np.zeros(1, "float32"))
        array([0.5, 0.5], dtype=float32)
    """
    return namespace_of(like).full(shape, value, like)


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    """Zeros, placed as by `full`."""
    return full(shape, 0, like)


def ones(shape: Sequence[int], like: Tensor) -> Tensor:
    """Ones, placed as by `full`."""
    return full(shape, 1, like)


def arange(count: int, like: Tensor) -> Tensor:
    """The vector 0, 1, ..., `count` - 1, placed as by `full`."""
    return namespace_of(like).arange(count, like)


def eye(size: int, like: Tensor) -> Tensor:
    """The identity matrix of the shape (size, size), placed as by `full`."""
    return namespace_of(like).diag_embed(ones((size,), like))


def zeros_like(x: Tensor) -> Tensor:
    """Zeros in the shape and dtype of `x`, and on its device."""
    return namespace_of(x).zeros_like(x)


def ones_like(x: Tensor) -> Tensor:
    """Ones in the shape and dtype of `x`, and on its device."""
    return namespace_of(x).ones_like(x)


def stop_gradient(x: Tensor) -> Tensor:
    """The value of `x`, as a constant that no derivative passes through."""
    return namespace_of(x).stop_gradient(x)
