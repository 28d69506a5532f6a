"""Columns of labels and group values, from any library, as codes."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.expressions import Value

ABSENT = -1
"""The code for a row of a data set that lacks the column."""


@attrs.frozen(eq=False)
class Column:
    """Row i holds `values[codes[i]]`. The values are sorted, so row order does not affect them."""

    codes: Array
    values: tuple[Value, ...]

    def recoded(self, values: Sequence[Value]) -> Array:
        """Each row's position in `values`, or ABSENT."""
        positions = {value: position for position, value in enumerate(values)}
        return np.array([*(positions.get(value, ABSENT) for value in self.values), ABSENT])[self.codes]

    def take(self, rows: Array) -> "Column":
        return Column(self.codes[rows], self.values)


def plain(value: Any) -> Value:
    """The Python value that stands for `value`. Every kind of missing value becomes None."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if type(value) in (str, int, bool) else str(value)


def host_array(data: Any) -> Array:
    """The values of a tensor, a data frame, a sparse matrix or a list."""
    if ops.is_tensor(data):
        return ops.to_numpy(data)
    return np.asarray(data.toarray() if hasattr(data, "toarray") else data)


def vector(name: str, data: Any, rows: int | None) -> Array:
    # NumPy would turn a list of text and NaN into text alone.
    mixed = isinstance(data, list | tuple) and any(isinstance(each, str) for each in data)
    array = np.array(data, object) if mixed else host_array(data)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or rows not in (None, len(array)):
        count = "rows" if rows is None else f"{rows} rows"
        raise InputError(f"{name} needs one value for each of the {count}, but has the shape {array.shape}.")
    return array


def read_column(name: str, data: Any, rows: int) -> Column:
    array = vector(name, data, rows)
    if array.dtype.kind in "biuf":
        distinct, codes = np.unique(array, return_inverse=True)
        return Column(codes, tuple(map(plain, distinct)))
    entries = (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).tolist()
    try:
        seen = {entry: code for code, entry in enumerate(dict.fromkeys(entries))}
    except TypeError as error:
        raise InputError(f"{name} must hold single values, such as text or numbers ({error}).") from error
    unsorted = Column(np.fromiter(map(seen.__getitem__, entries), np.int64, rows), tuple(map(plain, seen)))
    values = in_order(unsorted.values)
    return Column(unsorted.recoded(values), values)


def in_order(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(sorted(set(values), key=lambda value: (value is None, isinstance(value, str), value)))


def join(columns: Sequence[Column]) -> Column:
    values = in_order([value for column in columns for value in column.values])
    return Column(np.concatenate([column.recoded(values) for column in columns]), values)


def combinations(codes: Sequence[Array]) -> tuple[Array, Array]:
    """Number the distinct combinations of codes. Returns each row's number, and one row for each number."""
    numbers = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        numbers = numbers * (int(column.max(initial=0)) + 2) + column + 1
        if numbers.max(initial=0) > 4 * len(numbers):
            numbers = np.unique(numbers, return_inverse=True)[1]
    numbers = (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]
    examples = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    examples[numbers] = np.arange(len(numbers))
    return numbers, examples
