"""Columns of labels and group values, from any library, as codes."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import Value
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.host import opened, plain
from karush.toolkit.data.lazy import Values, blocks, is_lazy, joined, lazily
from karush.toolkit.data.spool import computed

ABSENT = -1
"""The code for a row of a data set that lacks the column."""


@attrs.frozen(eq=False)
class Column:
    """Row i holds `values[codes[i]]`. The values are sorted, so row order does not affect them."""

    codes: Values
    values: tuple[Value, ...]

    def recoded(self, values: Sequence[Value]) -> Values:
        """Each row's position in `values`, or ABSENT."""
        positions = {value: position for position, value in enumerate(values)}
        return lazily(np.array([*(positions.get(value, ABSENT) for value in self.values), ABSENT]).take, self.codes)

    def take(self, rows: Values) -> "Column":
        return Column(self.codes[rows], self.values)


def vector(name: str, data: Any, rows: int | None) -> Values:
    array = opened(data)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or rows not in (None, len(array)):
        count = "rows" if rows is None else f"{rows} rows"
        raise InputError(f"{name} needs one value for each of the {count}, but has the shape {array.shape}.")
    return array


def read_column(name: str, data: Any, rows: int) -> Column:
    seen: dict[Value, int] = {}

    def numbered(block: Array) -> Array:
        distinct, codes = _distinct(name, block)
        return np.array([seen.setdefault(plain(each), len(seen)) for each in distinct], np.int32)[codes]

    unsorted = Column(computed(numbered, vector(name, data, rows)), tuple(seen))
    values = in_order(unsorted.values)
    return Column(unsorted.recoded(values), values)


def _distinct(name: str, array: Array) -> tuple[Iterable[Any], Array]:
    if array.dtype.kind in "biuf":
        return np.unique(array, return_inverse=True)
    seen: dict[Any, int] = {}
    try:
        return seen, dictionary_codes(array.astype("datetime64[us]") if array.dtype.kind == "M" else array, seen)
    except TypeError as error:
        raise InputError(f"{name} must hold single values, such as text or numbers ({error}).") from error


def in_order(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(sorted(set(values), key=lambda value: (value is None, isinstance(value, str), value)))


def join(columns: Sequence[Column]) -> Column:
    values = in_order([value for column in columns for value in column.values])
    return Column(joined([column.recoded(values) for column in columns]), values)


def combinations(codes: Sequence[Values]) -> tuple[Values, Array]:
    """Number the distinct combinations of codes. Returns each row's number, and one row for each number."""
    if not is_lazy(*codes):
        return _combinations(codes)
    examples, known = np.zeros(0, np.int64), np.zeros((len(codes), 0), np.int64)
    for part in blocks(*codes):
        both = np.hstack([known, [column[part] for column in codes]])
        found = _combinations(list(both))[1]
        examples, known = (
            np.append(examples, part.start + np.arange(both.shape[1] - len(examples)))[found],
            both[:, found],
        )

    def numbers(*block: Array) -> Array:
        return _combinations(list(np.hstack([known, block])))[0][len(examples) :].astype(np.int32)

    return computed(numbers, *codes), examples


def _combinations(codes: Sequence[Array]) -> tuple[Array, Array]:
    numbers = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        numbers = numbers * (int(column.max(initial=0)) + 2) + column + 1
        if numbers.max(initial=0) > 4 * len(numbers):
            numbers = np.unique(numbers, return_inverse=True)[1]
    numbers = (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]
    examples = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    examples[numbers] = np.arange(len(numbers))
    return numbers, examples
