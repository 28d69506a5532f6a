"""Data from any library, as NumPy arrays, lazy columns and Python values."""

import math
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.toolkit.data.lazy import Lazy, Values, is_large
from karush.toolkit.data.spool import viewed


def opened(x: Any) -> Values:
    """The values of a tensor, a data frame, a sparse matrix or a list: a `Lazy` if they are large, or else an array."""
    if not isinstance(x, Lazy | np.ndarray) and not hasattr(x, "tocsr"):
        x = host_array(x)
    x = viewed(x) if x.shape and is_large(x) else host_array(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())


def host_array(data: Any) -> Array:
    """All values of a tensor, a data frame, a sparse matrix, a list or a `Lazy`."""
    if ops.is_tensor(data):
        return ops.to_numpy(data)
    # NumPy would turn a list of text and NaN into text alone.
    if isinstance(data, list | tuple) and any(isinstance(each, str) for each in data):
        return np.array(data, object)
    return np.asarray(data.toarray() if hasattr(data, "toarray") else data)


def plain(value: Any) -> str | int | float | bool | None:
    """The Python value that stands for `value`. Every kind of missing value becomes None."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if type(value) in (str, int, bool) else str(value)
