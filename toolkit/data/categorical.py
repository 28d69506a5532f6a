"""Columns of labels and group values as integer codes.

A column of any type becomes its sorted distinct values and, for each row, a position among them. Counting by group is
then a `bincount`. A column is `Values`: a NumPy array, or a lazy one that is read in blocks.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.host import Scalar, as_vector, python_value
from karush.toolkit.data.lazy import Values, concatenate, is_lazy, map_lazily, row_blocks
from karush.toolkit.data.spool import map_once

ABSENT = -1
"""The code for a row of a data set that lacks the column."""

_MAX_SPARSENESS = 4
"""Combined codes are renumbered once their range exceeds the rows this many times, so that they cannot overflow."""


@attrs.frozen(eq=False)
class CodedColumn:
    """A dictionary-encoded column: row i holds `values[codes[i]]`.

    The values are sorted, with None for missing cells last, so the order of the rows does not affect the codes.

    Example:
        >>> column = CodedColumn.of("town", ["York", "Bath", "York", None])
        >>> column.values, column.codes.tolist()
        (('Bath', 'York', None), [1, 0, 1, 2])
    """

    codes: Values
    values: tuple[Scalar, ...]

    @classmethod
    def of(cls, name: str, data: Any, rows: int | None = None) -> Self:
        """Encode a column from any library, which must have `rows` entries. `name` is for error messages."""
        seen: dict[Scalar, int] = {}

        def codes_in_order_seen(block: Array) -> Array:
            distinct, codes = _distinct_values(name, block)
            numbers = [seen.setdefault(python_value(value), len(seen)) for value in distinct]
            return np.array(numbers, np.int32)[codes]

        unsorted = cls(map_once(codes_in_order_seen, as_vector(name, data, rows)), tuple(seen))
        values = sort_values(unsorted.values)
        return cls(unsorted.codes_in(values), values)

    @classmethod
    def concatenate(cls, columns: Sequence["CodedColumn"]) -> Self:
        """The rows of one column after those of another."""
        values = sort_values(value for column in columns for value in column.values)
        return cls(concatenate([column.codes_in(values) for column in columns]), values)

    def codes_in(self, values: Sequence[Scalar]) -> Values:
        """Each row's position in another list of values, or ABSENT."""
        positions = {value: position for position, value in enumerate(values)}
        # The last entry serves the code ABSENT, which is -1.
        new_codes = np.array([*(positions.get(value, ABSENT) for value in self.values), ABSENT])
        return map_lazily(new_codes.take, self.codes)

    def take(self, rows: Values) -> Self:
        """Some of the rows, with all of the values."""
        return type(self)(self.codes[rows], self.values)


def sort_values(values: Iterable[Scalar]) -> tuple[Scalar, ...]:
    """The distinct values: numbers, then text, then None."""
    return tuple(sorted(set(values), key=lambda value: (value is None, isinstance(value, str), value)))


def number_combinations(codes: Sequence[Values]) -> tuple[Values, Array]:
    """Number the distinct combinations of several columns of codes, in lexicographic order.

    Args:
        codes: Columns of integers of at least ABSENT, each of the shape (n,).

    Returns:
        Each row's number, (n,), and for each number the position of one row that has it.

    Example:
        >>> import numpy as np
        >>> number_combinations([np.array([1, 0, 1]), np.array([5, 5, 5])])[0].tolist()
        [1, 0, 1]
    """
    if not is_lazy(*codes):
        return _number_in_memory(codes)
    # The first pass gathers the distinct combinations as the columns of `known`. The second numbers each block.
    example_rows = np.zeros(0, np.int64)
    known = np.zeros((len(codes), 0), np.int64)
    for block in row_blocks(*codes):
        new = np.array([column[block] for column in codes])
        candidates = np.hstack([known, new])
        candidate_rows = np.append(example_rows, block.start + np.arange(new.shape[1]))
        distinct = _number_in_memory(list(candidates))[1]
        example_rows = candidate_rows[distinct]
        known = candidates[:, distinct]

    def number_block(*block: Array) -> Array:
        numbers = _number_in_memory(list(np.hstack([known, block])))[0]
        return numbers[len(example_rows) :].astype(np.int32)

    return map_once(number_block, *codes), example_rows


def _number_in_memory(codes: Sequence[Array]) -> tuple[Array, Array]:
    """Reads each row's codes as the digits of one mixed-radix number, and then closes the gaps between those."""
    numbers = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        radix = int(column.max(initial=0)) + 1 - ABSENT
        numbers = numbers * radix + (column - ABSENT)
        if numbers.max(initial=0) > _MAX_SPARSENESS * len(numbers):
            numbers = np.unique(numbers, return_inverse=True)[1]
    is_used = np.bincount(numbers) > 0
    numbers = (np.cumsum(is_used) - 1)[numbers]
    example_rows = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    example_rows[numbers] = np.arange(len(numbers))
    return numbers, example_rows


def _distinct_values(name: str, array: Array) -> tuple[Iterable[Any], Array]:
    if array.dtype.kind in "biuf":
        return np.unique(array, return_inverse=True)
    if array.dtype.kind == "M":
        # In nanoseconds, NumPy would give Python an integer in place of a time.
        array = array.astype("datetime64[us]")
    seen: dict[Any, int] = {}
    try:
        return seen, dictionary_codes(array, seen)
    except TypeError as error:
        raise InputError(f"{name} must hold single values, such as text or numbers ({error}).") from error
