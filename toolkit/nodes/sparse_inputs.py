"""Takes a sparse matrix of SciPy or of a framework apart, into a constant pattern and differentiable entries."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.dispatch import backend_of
from karush.core.errors import InputError
from karush.core.node_solver import Pattern


def split_sparse(name: str, matrix: Any) -> tuple[Pattern | None, Tensor]:
    """The pattern of a sparse matrix and its stored entries, or None and the argument itself if it is not sparse.

    Args:
        name: For an error message.
        matrix: A SciPy matrix or array, or a framework's sparse tensor. It may have batch axes.

    Returns:
        The entries have the shape (*batch, entries). The pattern has every place that any sample stores.

    Example:
        >>> from scipy import sparse
        >>> from karush.toolkit.nodes import split_sparse
        >>> pattern, entries = split_sparse("A", sparse.csr_array([[0.0, 2.0], [3.0, 0.0]]))
        >>> pattern.columns.tolist(), entries.tolist()
        ([1, 0], [2.0, 3.0])
    """
    if isinstance(matrix, np.ndarray):
        return None, matrix
    backend = backend_of(matrix)
    if backend is not None:
        indices, entries = backend.stored_entries(matrix)
    elif sparse.issparse(matrix):
        stored = matrix.tocoo()
        indices = np.array(stored.coords)
        entries = stored.data
    else:
        return None, matrix
    if indices is None:
        return None, entries

    shape = tuple(matrix.shape)
    if len(shape) < 2:
        raise InputError(f"{name!r} must have at least 2 axes, for one sample, but has the shape {shape}.")
    if indices.size and (indices.min() < 0 or (indices.max(axis=1) >= shape).any()):
        raise InputError(f"{name!r} stores an entry outside its shape, {shape}.")
    *batch_shape, height, width = shape
    *batch_indices, rows, columns = indices.astype(np.int64, copy=False)
    if not batch_shape:
        return Pattern(rows, columns, (height, width)), entries
    places, ranks = np.unique(rows * width + columns, return_inverse=True)
    targets = np.ravel_multi_index(batch_indices, batch_shape) * len(places) + ranks
    scattered = ops.segment_sum(entries, targets, math.prod(batch_shape) * len(places))
    pattern = Pattern(places // width, places % width, (height, width))
    return pattern, ops.reshape(scattered, (*batch_shape, len(places)))
