"""Columns that are too large to hold, and functions that treat them and plain arrays alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from karush.core.arrays import Array

Where: TypeAlias = slice | Array
"""A slice with both ends, or rising positions."""

Values: TypeAlias = Any
"""A NumPy array or a `Lazy`, with a row for each entry of the first axis."""

BLOCK_ROWS, BLOCK_BYTES = 2**16, 2**24
MAX_ROWS, MAX_BYTES = 2**18, 2**27
"""A table above either of these is worked on in blocks."""


class Lazy(NDArrayOperatorsMixin):
    """Rows that are read or computed only when asked for.

    A slice or an array of positions gives a NumPy array. Arithmetic, a choice of columns, and indexing by another
    `Lazy` give a `Lazy`. `np.asarray` reads everything.
    """

    columns: tuple[str, ...] = ()
    """The names along the second axis, as in a data frame."""

    def __init__(self, shape: Sequence[int], dtype: Any, read: Callable[[Where], Array]) -> None:
        self.shape, self.dtype, self.ndim, self._read = tuple(shape), np.dtype(dtype), len(shape), read

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Lazy {self.dtype} {self.shape}>"

    def __getitem__(self, where: Any) -> Values:
        if isinstance(where, tuple):
            chosen = lazily(lambda block: block[:, *where[1:]], self)
            return chosen if isinstance(where[0], slice) and where[0] == slice(None) else chosen[where[0]]
        if isinstance(where, slice):
            rows = range(len(self))[where]
            return self._read(slice(rows.start, rows.start + len(rows))) if rows.step == 1 else self[np.array(rows)]
        if isinstance(where, Lazy):
            return lazily(self.__getitem__, where)
        places = np.asarray(where)
        places = np.flatnonzero(places) if places.dtype == bool else places
        if not places.ndim or not len(places):
            return self[[range(len(self))[where]]][0] if places.size else self._read(slice(0, 0))
        if (places[1:] >= places[:-1]).all():
            return self._read(places)
        rising, back = np.unique(places, return_inverse=True)
        return self._read(rising)[back]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        whole = np.empty(self.shape, dtype or self.dtype)
        for part in blocks(self):
            whole[part] = self[part]
        return whole

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Values:
        if method != "__call__" or options:
            return NotImplemented
        by_row = [isinstance(each, Lazy) or np.shape(each) == self.shape for each in inputs]

        def apply(*found: Array) -> Any:
            rest = iter(found)
            return ufunc(*(next(rest) if varies else each for each, varies in zip(inputs, by_row, strict=True)))

        return lazily(apply, *(each for each, varies in zip(inputs, by_row, strict=True) if varies))

    def astype(self, dtype: Any) -> Values:
        return lazily(lambda block: block.astype(dtype, copy=False), self)

    def any(self) -> bool:
        return any(self[part].any() for part in blocks(self))

    def all(self) -> bool:
        return all(self[part].all() for part in blocks(self))

    def sum(self) -> Any:
        return self._sum

    def mean(self) -> Any:
        return self._sum / math.prod(self.shape)

    @cached_property
    def _sum(self) -> Any:
        return total(np.sum, self)


def lazily(function: Callable[..., Array], *columns: Values) -> Values:
    """A row-wise function of the columns. If one of them is lazy, it is computed anew for each read."""
    if not is_lazy(*columns):
        return function(*columns)
    example = function(*(column[:1] for column in columns))
    shape = len(columns[0]), *example.shape[1:]
    return Lazy(shape, example.dtype, lambda where: function(*(column[where] for column in columns)))


def is_lazy(*columns: object) -> bool:
    return any(isinstance(column, Lazy) for column in columns)


def row_bytes(column: Values) -> int:
    return int(math.prod(column.shape[1:]) * column.dtype.itemsize)


def is_large(column: Values) -> bool:
    return bool(column.shape[0] > MAX_ROWS or column.shape[0] * row_bytes(column) > MAX_BYTES)


def blocks(*columns: Values) -> Iterator[slice]:
    """Slices that cover the rows, each small enough to read. Plain arrays make one block."""
    rows = max(len(columns[0]), 1)
    width = max(sum(map(row_bytes, columns)), 1)
    step = max(1, min(BLOCK_ROWS, BLOCK_BYTES // width)) if is_lazy(*columns) else rows
    return (slice(start, start + step) for start in range(0, rows, step))


def total(function: Callable[..., Any], *columns: Values) -> Any:
    """The sum of a function over the blocks of the columns."""
    results = (function(*(column[part] for column in columns)) for part in blocks(*columns))
    first = next(results)
    return sum(results, first)


def first_true(mask: Values) -> int | None:
    return next((part.start + int(found.argmax()) for part in blocks(mask) if (found := mask[part]).any()), None)


def first_not_finite(values: Values) -> tuple[list[int], Any] | None:
    """The position along each axis of the first NaN or infinity, and its value."""
    for part in blocks(values):
        if not (finite := np.isfinite(block := values[part])).all():
            row, *rest = map(int, np.unravel_index(finite.argmin(), block.shape))
            return [part.start + row, *rest], block[row, *rest]
    return None


def filled(like: Values, value: Any) -> Values:
    """`value` for each row of `like`."""
    if not is_lazy(like):
        return np.full(len(like), value)
    return Lazy((len(like),), np.asarray(value).dtype, lambda where: np.full(_count(where), value))


def joined(columns: Sequence[Values]) -> Values:
    """One column after another."""
    if len(columns) == 1 or not is_lazy(*columns):
        return columns[0] if len(columns) == 1 else np.concatenate(columns)
    ends = np.cumsum([0, *map(len, columns)]).tolist()
    dtype = np.result_type(*(column.dtype for column in columns))

    def read(where: Where) -> Array:
        pieces = [column[_within(where, *ends[at : at + 2])] for at, column in enumerate(columns)]
        return np.concatenate(pieces, dtype=dtype)

    return Lazy((ends[-1], *columns[0].shape[1:]), dtype, read)


def sample_of(column: Values) -> Where:
    """All rows of a plain array, or else as many as fit in memory: one at random from each of equal stretches."""
    count = max(2, min(MAX_ROWS, MAX_BYTES // 4 // max(row_bytes(column), 1)))
    if not is_lazy(column) or len(column) <= count:
        return slice(0, len(column))
    edges = np.arange(count + 1) * len(column) // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _count(where: Where) -> int:
    return int(where.stop - where.start) if isinstance(where, slice) else len(where)


def _within(where: Where, start: int, stop: int) -> Where:
    if isinstance(where, slice):
        return slice(max(where.start - start, 0), max(where.stop - start, 0))
    return where[slice(*np.searchsorted(where, (start, stop)))] - start
