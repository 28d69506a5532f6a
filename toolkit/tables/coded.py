"""Columns that are held in less room than an array of their cells."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import attrs
import numpy as np
import pyarrow as pa

from karush.core.arrays import Array
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.lazy import Lazy, Where


@attrs.frozen(eq=False)
class Coded:
    """Text as each row's position among the distinct `values`, so that no Python object is made for a row."""

    values: Array
    codes: Array
    dtype: ClassVar["np.dtype[Any]"] = np.dtype(object)

    @classmethod
    def of(cls, column: Any) -> Self | None:
        """From an Arrow column. None unless it holds text."""
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        coded = column.dictionary_encode()
        values = np.fromiter([*coded.dictionary.to_pylist(), None], object)
        codes = coded.indices.cast(pa.int32()).fill_null(len(values) - 1) if coded.null_count else coded.indices
        return cls(values, codes.to_numpy()) if isinstance(values[0], str) else None

    def __getitem__(self, rows: Array | slice) -> "Coded":
        return Coded(self.values, self.codes[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.values[self.codes], dtype)

    def distinct(self) -> tuple[Array, Array]:
        """The values that some row has, and each row's position among them."""
        used = np.bincount(self.codes, minlength=len(self.values)) > 0
        return self.values[used], (np.cumsum(used) - 1)[self.codes]


def distinct(column: Any) -> tuple[Array, Array]:
    """The values in any column, and each row's position among them."""
    if isinstance(column, Coded):
        return column.distinct()
    if column.dtype.kind != "O":
        values = np.unique(column := np.asarray(column))
        return values, np.searchsorted(values, column)
    seen: dict[Any, int] = {}
    codes = dictionary_codes(column, seen)
    return np.fromiter(seen, object), codes


def concatenate(columns: Sequence[Any]) -> Any:
    if not all(isinstance(column, Coded) for column in columns):
        # NumPy would turn a date beside other objects into a count of nanoseconds.
        is_mixed = any(column.dtype.kind == "O" for column in columns)
        return np.concatenate(
            [each.astype("M8[us]") if is_mixed and each.dtype.kind == "M" else each for each in columns]
        )
    parts = [column.distinct() for column in columns]
    values, places = distinct(np.concatenate([own for own, _ in parts]))
    starts = np.cumsum([0, *(len(own) for own, _ in parts[:-1])])
    return Coded(
        values, np.concatenate([places[start + codes] for start, (_, codes) in zip(starts, parts, strict=True)])
    )


def sparse_columns(matrix: Any) -> list[Lazy]:
    """The columns of a SciPy matrix in CSC form, whose zeros are filled in only for the rows that are read."""
    matrix = matrix if matrix.has_canonical_format else matrix.tocoo().tocsc()
    spans = map(slice, matrix.indptr[:-1].tolist(), matrix.indptr[1:].tolist())
    rows = matrix.shape[0]
    return [Lazy((rows,), matrix.dtype, partial(_filled, matrix.indices[at], matrix.data[at], rows)) for at in spans]


def _filled(places: Array, values: Array, rows: int, where: Where) -> Array:
    if not isinstance(where, slice):
        return np.asarray(_filled(places, values, rows, slice(0, rows))[where])
    first, last = places.searchsorted((where.start, where.stop))
    column = np.zeros(where.stop - where.start, values.dtype)
    column[places[first:last] - where.start] = values[first:last]
    return column
