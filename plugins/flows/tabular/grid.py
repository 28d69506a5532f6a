"""The grid that a column's numbers lie on: cents, halves, thousands, or the seconds of a date that is kept in days."""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data import MIN_ROWS_TO_STORE

_SECONDS_PER_DAY = 86_400
_DENOMINATORS = (*(10**decimals for decimals in range(13)), _SECONDS_PER_DAY)
_MAX_TICKS = 1e13
"""Any float is this near to a grid that is fine enough. Below this many ticks, that is no accident."""
_MAX_TICKS_IN_FLOAT32 = 2e6
_TOLERANCE = 4 * np.finfo(float).eps
"""A sum of a few amounts is off its grid by this share of the largest of them."""
_MIN_VALUES_FOR_MULTIPLES = 10
"""Fewer distinct values may have a common divisor by accident."""
_ROWS_PER_EXCEPTION = 100
_ROWS_TRIED_FIRST = 64


@attrs.frozen
class DecimalGrid:
    """The multiples of numerator / denominator. Dividing whole numbers gives the very floats that 0.1 and 0.3 are."""

    numerator: int
    denominator: int

    @classmethod
    def find(cls, values: Array) -> Self | None:
        """The coarsest grid that the finite `values` lie on, if any. A few rows with more digits do not count."""
        exceptions = min(MIN_ROWS_TO_STORE - 1, len(values) // _ROWS_PER_EXCEPTION)
        size = float(np.abs(values).max(initial=0))
        with np.errstate(over="ignore"):
            is_float32 = bool((values.astype(np.float32) == values).all())
        for denominator in _DENOMINATORS:
            if size * denominator > (_MAX_TICKS if denominator > 1 else 1 / np.finfo(float).eps):
                continue
            allows_float32 = is_float32 and size * denominator < _MAX_TICKS_IN_FLOAT32
            if (~_lies_on(values[:_ROWS_TRIED_FIRST], denominator, size, allows_float32)).sum() > exceptions:
                continue
            is_on_grid = _lies_on(values, denominator, size, allows_float32)
            if (~is_on_grid).sum() <= exceptions:
                ticks = np.unique(np.round(values[is_on_grid] * denominator).astype(np.int64))
                numerator = int(np.gcd.reduce(ticks)) if len(ticks) >= _MIN_VALUES_FOR_MULTIPLES else 1
                return cls(numerator, denominator)
        return None

    @property
    def step(self) -> float:
        return self.numerator / self.denominator

    def round(self, values: Array) -> Array:
        """The nearest points. Adding zero turns -0.0 into 0.0."""
        return np.asarray(np.round(values / self.step) * self.numerator / self.denominator + 0.0)


def _lies_on(values: Array, denominator: int, size: float, allows_float32: bool) -> Array:
    nearest = np.round(values * denominator) / denominator
    if allows_float32:
        return np.asarray(nearest.astype(np.float32) == values)
    return np.asarray(np.abs(nearest - values) <= _TOLERANCE * size)
