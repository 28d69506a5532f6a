"""Safeguarded Newton's method for a batch of equations in one unknown each."""

from collections.abc import Callable

import numpy as np

from karush.core.arrays import Array

_MAX_STEPS = 200
_ROUNDING = 1e-15
"""A relative step this small changes only the last digits."""
_NARROW_BRACKET = _ROUNDING / 10
"""A bisection step this small changes no digit."""
_SMALL_VALUE = 1e-13
_CLEAR_SLOPE = 1e-3
"""With a slope above this, a small value means a small step too, even at a root of zero."""


def rising_root(
    value_and_slope: Callable[[Array], tuple[Array, Array]],
    start: Array,
    low: Array,
    high: Array,
    longest_step: float = np.inf,
) -> Array:
    """A point in the bracket where the value rises through zero. It bisects where a step would leave the bracket."""
    z = start
    done = np.zeros(z.shape, bool)
    for _ in range(_MAX_STEPS):
        value, slope = value_and_slope(z)
        low = np.where(value < 0, z, low)
        high = np.where(value > 0, z, high)
        step = np.where(value == 0, 0, -value / slope)
        # The comparisons are negated so that a NaN ends a sample's search too.
        arrived = ~(np.abs(step) > _ROUNDING * np.abs(z)) | ((np.abs(value) < _SMALL_VALUE) & (slope > _CLEAR_SLOPE))
        in_bracket = (low < z + step) & (z + step < high)
        step = np.where(arrived | in_bracket, step, (low + high) / 2 - z)
        z = np.where(done, z, z + np.clip(step, -longest_step, longest_step))
        done |= arrived | ~(np.abs(step) > _NARROW_BRACKET * np.abs(z))
        if done.all():
            break
    return z
