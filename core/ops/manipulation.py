"""Operations that rearrange, join or select entries, and compute nothing."""

from collections.abc import Sequence

from karush.core.arrays import Tensor
from karush.core.ops.conversion import as_indices, namespace_of, promote


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The entries of `x`, in row-major order, in another shape. One length may be -1, to be worked out."""
    return namespace_of(x).reshape(x, shape)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes and axes of length 1. The result may be a view, so do not write to it."""
    return namespace_of(x).broadcast_to(x, shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with its axes reordered: axis i of the result is axis `axes[i]` of `x`."""
    return namespace_of(x).permute_dims(x, tuple(axes))


def flip(x: Tensor, axis: int = -1) -> Tensor:
    """`x` in reverse order along `axis`."""
    return namespace_of(x).flip(x, axis)


def expand_dims(x: Tensor, axis: int = -1) -> Tensor:
    """`x` with a new axis of length 1, which is the result's axis `axis`."""
    return namespace_of(x).expand_dims(x, axis)


def squeeze(x: Tensor, axis: int = -1) -> Tensor:
    """`x` without the axis `axis`, whose length must be 1."""
    return namespace_of(x).squeeze(x, axis)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The parts joined along an axis that they have, and promoted to one dtype."""
    parts = promote(parts)
    return namespace_of(parts[0]).concat(parts, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Parts of one shape joined along a new axis, and promoted to one dtype."""
    parts = promote(parts)
    return namespace_of(parts[0]).stack(parts, axis)


def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    """The slices of `x` along `axis`, each without that axis."""
    return list(namespace_of(x).unstack(x, axis))


def split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis` into parts of the lengths `sizes`. NumPy's function takes the places to cut instead.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> [part.tolist() for part in ops.split(np.arange(3), [1, 2])]
        [[0], [1, 2]]
    """
    return list(namespace_of(x).split(x, list(sizes), axis))


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` along `axis` at a vector of non-negative indices."""
    return namespace_of(x).take(x, as_indices(indices, x), axis)


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """The entries of `x` at `indices`, which has the shape of `x` on every axis but `axis`.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.take_along_axis(np.array([[1, 2], [3, 4]]), np.array([[1], [0]])).tolist()
        [[2], [3]]
    """
    return namespace_of(x).take_along_axis(x, as_indices(indices, x), axis)
