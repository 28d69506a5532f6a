"""Columns that take less room than an array of their cells: dictionary-coded text, and sparse numbers."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeAlias

import attrs
import numpy as np
import pyarrow as pa

from karush.core.arrays import Array
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.lazy import Lazy, Where


@attrs.frozen(eq=False)
class CodedText:
    """Text as each row's position among the distinct `values`, so that no Python object is made for a row.

    Example:
        >>> import numpy as np
        >>> np.asarray(CodedText(values=np.array(["no", "yes"], object), codes=np.array([1, 1, 0]))).tolist()
        ['yes', 'yes', 'no']
    """

    values: Array
    codes: Array
    dtype: ClassVar["np.dtype[Any]"] = np.dtype(object)

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> Self:
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        encoded = column.dictionary_encode()
        values = np.fromiter([*encoded.dictionary.to_pylist(), None], object)
        codes = encoded.indices.cast(pa.int32()).fill_null(len(values) - 1)
        return cls(values, codes.to_numpy())

    def __getitem__(self, rows: Array | slice) -> "CodedText":
        return CodedText(self.values, self.codes[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.values[self.codes], dtype)


TableColumn: TypeAlias = Array | CodedText | Lazy


def distinct(column: TableColumn) -> tuple[Array, Array]:
    """The values that some row has, and each row's position among them."""
    if isinstance(column, CodedText):
        is_used = np.bincount(column.codes, minlength=len(column.values)) > 0
        new_codes = np.cumsum(is_used) - 1
        return column.values[is_used], new_codes[column.codes]
    cells = np.asarray(column)
    if cells.dtype.kind != "O":
        return np.unique(cells, return_inverse=True)
    dictionary: dict[Any, int] = {}
    codes = dictionary_codes(cells, dictionary)
    return np.fromiter(dictionary, object), codes


def concatenate(columns: Sequence[TableColumn]) -> TableColumn:
    """One column after another. Where their types differ, each cell keeps its own."""
    if all(isinstance(column, CodedText) for column in columns):
        return _concatenate_text(columns)
    arrays = [np.asarray(column) for column in columns]
    if len({array.dtype.kind for array in arrays}) > 1:
        arrays = [as_objects(array) for array in arrays]
    return np.concatenate(arrays)


def as_objects(array: Array) -> Array:
    # NumPy would turn a time in nanoseconds into an integer.
    return (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).astype(object)


def _concatenate_text(columns: Sequence[TableColumn]) -> CodedText:
    dictionary: dict[Any, int] = {}
    codes = []
    for column in columns:
        values, positions = distinct(column)
        codes.append(dictionary_codes(values, dictionary)[positions])
    return CodedText(np.fromiter(dictionary, object), np.concatenate(codes))


def sparse_columns(matrix: Any) -> list[Lazy]:
    """The columns of a SciPy matrix in CSC form, whose zeros are filled in only for the rows that are read."""
    if not matrix.has_canonical_format:
        matrix = matrix.tocoo().tocsc()
    rows = matrix.shape[0]
    columns = []
    for start, stop in pairwise(matrix.indptr.tolist()):
        read = partial(_read_sparse, matrix.indices[start:stop], matrix.data[start:stop], rows)
        columns.append(Lazy((rows,), matrix.dtype, read))
    return columns


def _read_sparse(indices: Array, values: Array, rows: int, where: Where) -> Array:
    if not isinstance(where, slice):
        return np.asarray(_read_sparse(indices, values, rows, slice(0, rows))[where])
    first, last = indices.searchsorted((where.start, where.stop))
    column = np.zeros(where.stop - where.start, values.dtype)
    column[indices[first:last] - where.start] = values[first:last]
    return column
