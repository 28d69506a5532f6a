"""Columns that are too large to hold in memory, and functions that treat them and NumPy arrays alike.

An algorithm that uses these functions, and slices by `row_blocks`, never needs to know which of the two it has.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from karush.core.arrays import Array

Where: TypeAlias = slice | Array
"""A slice with both ends, or increasing positions."""

Values: TypeAlias = Any
"""A NumPy array or a `Lazy`, with a row for each entry of the first axis."""

BLOCK_ROWS = 2**16
BLOCK_BYTES = 2**24
"""A block that is read at once stays within both of these."""

MAX_ROWS = 2**18
MAX_BYTES = 2**27
"""A table above either of these is worked on in blocks."""


class Lazy(NDArrayOperatorsMixin):
    """An array whose rows are read or computed only when asked for.

    A slice or an array of positions gives a NumPy array. Arithmetic, a choice of columns, and indexing by another
    `Lazy` give a `Lazy`. `np.asarray` reads everything.

    Args:
        shape: The shape of the whole array, with the rows first.
        dtype: Its dtype.
        read: Gives the rows at a slice, or at increasing positions.

    Example:
        >>> import numpy as np
        >>> squares = Lazy((10**9,), int, lambda rows: np.r_[rows] ** 2)
        >>> (squares + 1)[2:5].tolist()
        [5, 10, 17]
    """

    columns: tuple[str, ...] = ()
    """The names along the second axis, as in a data frame."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, read: Callable[[Where], Array]) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)
        self._read = read

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Lazy {self.dtype} {self.shape}>"

    def __getitem__(self, where: Any) -> Values:
        if isinstance(where, tuple):
            return self._select_columns(where[0], where[1:])
        if isinstance(where, slice):
            rows = range(len(self))[where]
            if rows.step == 1:
                return self._read(slice(rows.start, rows.start + len(rows)))
            return self._read_positions(np.array(rows))
        if isinstance(where, Lazy):
            return map_lazily(self.__getitem__, where)
        positions = np.asarray(where)
        if positions.dtype == bool:
            return self._read_positions(np.flatnonzero(positions))
        if positions.ndim == 0:
            row = range(len(self))[where]
            return self._read_positions(np.array([row]))[0]
        return self._read_positions(positions)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        whole = np.empty(self.shape, dtype or self.dtype)
        for block in row_blocks(self):
            whole[block] = self[block]
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Values:
        if method != "__call__" or options:
            return NotImplemented
        by_row = [index for index, each in enumerate(inputs) if isinstance(each, Lazy) or np.shape(each) == self.shape]

        def apply(*blocks: Array) -> Any:
            arguments = list(inputs)
            for index, block in zip(by_row, blocks, strict=True):
                arguments[index] = block
            return ufunc(*arguments)

        return map_lazily(apply, *(inputs[index] for index in by_row))

    def astype(self, dtype: DTypeLike) -> Values:
        return map_lazily(lambda block: block.astype(dtype, copy=False), self)

    def any(self) -> bool:
        return any(self[block].any() for block in row_blocks(self))

    def all(self) -> bool:
        return all(self[block].all() for block in row_blocks(self))

    def max(self) -> Any:
        return np.max([self[block].max() for block in row_blocks(self)])

    def min(self) -> Any:
        return np.min([self[block].min() for block in row_blocks(self)])

    def sum(self) -> Any:
        return self._sum

    def mean(self) -> Any:
        return self._sum / math.prod(self.shape)

    @cached_property
    def _sum(self) -> Any:
        return sum_blocks(np.sum, self)

    def _select_columns(self, rows: Any, columns: tuple[Any, ...]) -> Values:
        selected = map_lazily(lambda block: block[:, *columns], self)
        if isinstance(rows, slice) and rows == slice(None):
            return selected
        return selected[rows]

    def _read_positions(self, positions: Array) -> Array:
        if not len(positions):
            return self._read(slice(0, 0))
        if (positions[1:] >= positions[:-1]).all():
            return self._read(positions)
        increasing, original_order = np.unique(positions, return_inverse=True)
        return np.asarray(self._read(increasing)[original_order])


def is_lazy(*columns: object) -> bool:
    """Whether any of the columns is a `Lazy`."""
    return any(isinstance(column, Lazy) for column in columns)


def row_bytes(column: Values) -> int:
    """The size of one row."""
    return int(math.prod(column.shape[1:]) * column.dtype.itemsize)


def is_large(column: Values) -> bool:
    """Whether a column is above the size at which it is worked on in blocks."""
    rows = column.shape[0]
    return bool(rows > MAX_ROWS or rows * row_bytes(column) > MAX_BYTES)


def rows_in_memory(column: Values) -> int:
    """The most rows of this width that are not large."""
    return min(MAX_ROWS, MAX_BYTES // max(row_bytes(column), 1))


def map_lazily(function: Callable[..., Array], *columns: Values) -> Values:
    """Apply a row-wise function to columns of one length. If one is lazy, the result is computed at each read.

    Example:
        >>> import numpy as np
        >>> map_lazily(np.add, np.array([1, 2]), np.array([10, 20])).tolist()
        [11, 22]
    """
    if not is_lazy(*columns):
        return function(*columns)
    example = function(*(column[:1] for column in columns))
    shape = (len(columns[0]), *example.shape[1:])
    return Lazy(shape, example.dtype, lambda where: function(*(column[where] for column in columns)))


def row_blocks(*columns: Values) -> Iterator[slice]:
    """Slices that cover the rows, each small enough to read. NumPy arrays make one block.

    Example:
        >>> import numpy as np
        >>> list(row_blocks(np.zeros((5, 2))))
        [slice(0, 5, None)]
    """
    rows = max(len(columns[0]), 1)
    step = rows
    if is_lazy(*columns):
        width = max(sum(map(row_bytes, columns)), 1)
        step = max(1, min(BLOCK_ROWS, BLOCK_BYTES // width))
    return (slice(start, start + step) for start in range(0, rows, step))


def sum_blocks(function: Callable[..., Any], *columns: Values) -> Any:
    """The sum of `function(*blocks)` over the blocks of the columns.

    Example:
        >>> import numpy as np
        >>> float(sum_blocks(np.dot, np.array([1.0, 2.0]), np.array([3.0, 4.0])))
        11.0
    """
    results = (function(*(column[block] for column in columns)) for block in row_blocks(*columns))
    first = next(results)
    return sum(results, first)


def first_true(mask: Values) -> int | None:
    """The first row at which `mask` holds, or None."""
    for block in row_blocks(mask):
        found = mask[block]
        if found.any():
            return int(block.start + found.argmax())
    return None


def full_column(like: Values, value: float) -> Values:
    """`value` for each row of `like`. It is lazy if `like` is."""
    if not is_lazy(like):
        return np.full(np.shape(like)[0], value)
    return Lazy((len(like),), np.asarray(value).dtype, lambda where: np.full(_row_count(where), value))


def row_positions(like: Values) -> Values:
    """0, 1, 2, ... for the rows of `like`. It is lazy if `like` is."""
    if not is_lazy(like):
        return np.arange(len(like))
    return Lazy((len(like),), np.int64, lambda where: np.r_[where].astype(np.int64))


def concatenate(columns: Sequence[Values]) -> Values:
    """The rows of one column after those of another. Lazy columns are not read."""
    if len(columns) == 1:
        return columns[0]
    if not is_lazy(*columns):
        return np.concatenate(columns)
    starts = np.cumsum([0, *map(len, columns)]).tolist()
    dtype = np.result_type(*(column.dtype for column in columns))

    def read(where: Where) -> Array:
        pieces = [column[_part_within(where, starts[index], starts[index + 1])] for index, column in enumerate(columns)]
        return np.concatenate(pieces, dtype=dtype)

    return Lazy((starts[-1], *columns[0].shape[1:]), dtype, read)


def sample_positions(column: Values) -> Where:
    """As many rows as fit in memory: all of a NumPy array, or a systematic random sample of a long `Lazy`."""
    rows_in_budget = MAX_BYTES // 4 // max(row_bytes(column), 1)
    count = max(2, min(MAX_ROWS, rows_in_budget))
    if not is_lazy(column) or len(column) <= count:
        return slice(0, len(column))
    edges = np.arange(count + 1) * len(column) // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _row_count(where: Where) -> int:
    return int(where.stop - where.start) if isinstance(where, slice) else len(where)


def _part_within(where: Where, start: int, stop: int) -> Where:
    """The rows of `where` from `start` to `stop`, counted from `start`."""
    if isinstance(where, slice):
        return slice(max(where.start - start, 0), max(where.stop - start, 0))
    first, last = np.searchsorted(where, (start, stop))
    return where[first:last] - start
