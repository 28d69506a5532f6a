"""Converts data from any library to values on the host: NumPy arrays, lazy columns and Python scalars.

NumPy's own conversion silently loses things: a mask, the NaN in a list of text, and the last digits of long integers in
a column with a gap. These functions keep them. A large table becomes a `Lazy`, which is read in blocks.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import MAX_EXACT_INTEGER, Array
from karush.core.errors import InputError
from karush.toolkit.data.foreign import is_sparse
from karush.toolkit.data.lazy import Lazy, Values, is_large
from karush.toolkit.data.spool import as_lazy

Scalar: TypeAlias = str | int | float | bool | None
"""One cell as a Python value. None is a missing one."""


def as_values(data: Any) -> Values:
    """A tensor, a data frame, a sparse matrix or a list as a NumPy array, or as a `Lazy` if it is large.

    Example:
        >>> as_values([[1, 2], [3, 4]]).shape
        (2, 2)
    """
    reads_in_blocks = isinstance(data, Lazy | np.ndarray) or is_sparse(data)
    if not reads_in_blocks or isinstance(data, np.ma.MaskedArray):
        data = to_array(data)
    values = as_lazy(data) if data.shape and is_large(data) else to_array(data)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def as_vector(name: str, data: Any, rows: int | None = None) -> Values:
    """`as_values` for one value a row, from the shape (rows,) or (rows, 1). `name` is for the error message."""
    values = as_values(data)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1 or rows not in (None, len(values)):
        count = "rows" if rows is None else f"{rows} rows"
        raise InputError(f"{name} needs one value for each of the {count}, but has the shape {values.shape}.")
    return values


def to_array(data: Any) -> Array:
    """All values of a tensor, a data frame, a sparse matrix, a list or a `Lazy`. A masked cell becomes a missing one.

    Example:
        >>> import numpy as np
        >>> to_array(np.ma.array([1, 2], mask=[False, True])).tolist()
        [1.0, nan]
    """
    if type(data) is np.ndarray:
        return data
    if ops.is_tensor(data):
        return ops.to_numpy(data)
    if isinstance(data, np.ma.MaskedArray):
        return _unmask(data)
    if is_sparse(data):
        return np.asarray(data.toarray())
    # NumPy would turn a list of text and NaN into text alone.
    if isinstance(data, list | tuple) and any(isinstance(each, str) for each in data):
        return np.array(data, object)
    array = np.asarray(data)
    if _may_have_rounded_integers(array):
        return _exact_values(data, array)
    return array


def python_value(value: Any) -> Scalar:
    """The Python value that stands for a cell. Whole floats become integers, and every missing value None.

    Example:
        >>> import numpy as np
        >>> [python_value(cell) for cell in (np.float32(2), np.nan, np.str_("a"))]
        [2, None, 'a']
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return int(value) if value.is_integer() else value
    is_missing_in_pandas = type(value).__name__ in ("NAType", "NaTType")
    if value is None or is_missing_in_pandas:
        return None
    return value if type(value) in (str, int, bool) else str(value)


def _unmask(masked: "np.ma.MaskedArray[Any, Any]") -> Array:
    values = np.asarray(masked.data)
    if not np.ma.is_masked(masked):
        return values
    is_number = values.dtype.kind in "biuf"
    has_large_integers = values.dtype.kind in "iu" and np.abs(masked.compressed()).max(initial=0) > MAX_EXACT_INTEGER
    if is_number and not has_large_integers:
        return np.where(masked.mask, np.nan, values)
    objects = values.astype(object)
    objects[masked.mask] = None
    return objects


def _may_have_rounded_integers(array: Array) -> bool:
    """A column of integers with a gap reaches NumPy as floats."""
    if array.ndim != 1 or array.dtype != np.float64:
        return False
    return bool(np.isnan(array).any() and (np.abs(array) >= MAX_EXACT_INTEGER).any())


def _exact_values(column: Any, rounded: Array) -> Array:
    cells = [python_value(cell) for cell in (column.to_pylist() if hasattr(column, "to_pylist") else column)]
    is_exact = all(cell is None or cell == float(cell) for cell in cells)
    return rounded if is_exact else np.array(cells, object)
