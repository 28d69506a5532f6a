"""Dictionary coding, for columns of text and other objects, which NumPy cannot sort."""

from typing import Any

import numpy as np

from karush.core.arrays import Array


def dictionary_codes(column: Array, dictionary: dict[Any, int]) -> Array:
    """Each entry's position in `dictionary`, which gains the new ones in the order that they first occur."""
    entries = column.ravel().tolist()
    for entry in dict.fromkeys(entries):
        dictionary.setdefault(entry, len(dictionary))
    return np.fromiter(map(dictionary.__getitem__, entries), np.int64, len(entries)).reshape(column.shape)
