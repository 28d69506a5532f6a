"""How many independent rows must hold a value before a model stores it, and how one individual's rows count as one."""

import numpy as np

from karush.core.arrays import Array

MIN_ROWS_TO_STORE = 5
"""A value that fewer rows hold could give one away. So a stored number is held by this many, or is a mean of them."""


def is_repeat(values: Array, individuals: Array) -> Array:
    """Which rows hold a value that an earlier row of the same individual holds. Both arguments have the shape (n,).

    Example:
        >>> is_repeat(np.array([7, 7, 8, 7]), individuals=np.array([1, 1, 1, 2])).tolist()
        [False, True, False, False]
    """
    order = np.lexsort((values, individuals))
    later = order[1:]
    earlier = order[:-1]
    repeats = np.zeros(len(values), bool)
    repeats[later] = (individuals[later] == individuals[earlier]) & (values[later] == values[earlier])
    return repeats
