"""Operations that reduce, accumulate or order the entries along axes."""

from karush.core.arrays import Axes, Tensor
from karush.core.ops.conversion import as_indices, asarray, namespace_of


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`. The other reductions take the same arguments.

    Args:
        x: Any shape.
        axis: One axis, a tuple of axes, or None for all.
        keepdims: Keep each reduced axis, with a length of 1.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.sum(np.ones((2, 3)), axis=1, keepdims=True).tolist()
        [[3.0], [3.0]]
    """
    return namespace_of(x).sum(x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`."""
    return namespace_of(x).mean(x, axis, keepdims)


def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`."""
    return namespace_of(x).prod(x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry over `axis`."""
    return namespace_of(x).max(x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest entry over `axis`."""
    return namespace_of(x).min(x, axis, keepdims)


def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over `axis`, without overflow."""
    return namespace_of(x).logsumexp(x, axis, keepdims)


def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any boolean over `axis` holds."""
    return namespace_of(x).any(x, axis, keepdims)


def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every boolean over `axis` holds."""
    return namespace_of(x).all(x, axis, keepdims)


def argmax(x: Tensor, axis: int = -1) -> Tensor:
    """The position of the largest entry along `axis`, in int64."""
    return namespace_of(x).argmax(x, axis)


def argmin(x: Tensor, axis: int = -1) -> Tensor:
    """The position of the smallest entry along `axis`, in int64."""
    return namespace_of(x).argmin(x, axis)


def sort(x: Tensor, axis: int = -1) -> Tensor:
    """The entries along `axis` in ascending order."""
    return namespace_of(x).sort(x, axis)


def argsort(x: Tensor, axis: int = -1) -> Tensor:
    """The positions that sort `x` along `axis`, in int64. Equal entries keep their order."""
    return namespace_of(x).argsort(x, axis)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`, without overflow."""
    return namespace_of(x).softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return namespace_of(x).log_softmax(x, axis)


def cumulative_sum(x: Tensor, axis: int = -1) -> Tensor:
    """The running sum along `axis`."""
    return namespace_of(x).cumulative_sum(x, axis)


def segment_sum(x: Tensor, segments: Tensor, count: int) -> Tensor:
    """Sum the rows of `x` by segment.

    Args:
        x: The shape (n, ...).
        segments: For each row, a whole number from 0 to `count` - 1. The shape is (n,).
        count: The number of segments.

    Returns:
        The shape (count, ...), with zeros for an empty segment.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.segment_sum(np.array([1.0, 2.0, 4.0]), np.array([2, 0, 2]), 3).tolist()
        [2.0, 0.0, 5.0]
    """
    return namespace_of(x).segment_sum(x, as_indices(segments, x), count)


def searchsorted(edges: Tensor, x: Tensor) -> Tensor:
    """How many entries of the sorted vector `edges` are at most each entry of `x`, in int64.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.searchsorted([0.0, 1.0], np.array([-3.0, 0.0, 5.0])).tolist()
        [0, 1, 2]
    """
    return namespace_of(x).searchsorted(asarray(edges, x), x)
