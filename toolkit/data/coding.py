"""Dictionary coding, for columns of text and other objects, which NumPy cannot sort."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from karush.core.arrays import Array


def dictionary_codes(column: Array, dictionary: dict[Any, int]) -> Array:
    """Each entry's position in `dictionary`, which gains the new ones in the order that they first occur."""
    # One pass, because the objects of a column lie far apart in memory.
    positions: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    entries = column.flat if column.dtype == object else column.ravel().tolist()
    codes = np.fromiter(map(positions.__getitem__, entries), np.int64, column.size)
    in_dictionary = np.array([dictionary.setdefault(entry, len(dictionary)) for entry in positions], np.int64)
    return in_dictionary[codes].reshape(column.shape)
