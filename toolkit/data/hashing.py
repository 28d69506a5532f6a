"""64 bits that depend on a row's values alone."""

import numpy as np

from karush.core.arrays import Array
from karush.core.noise import split_mix

_BLOCK = 2**16


def row_hashes(x: Array, keys: Array) -> Array:
    """64 bits for each row. Values are rounded to float32 first, so their dtype does not matter."""
    width = x[:1].size
    factors = scramble(np.arange(width, dtype=np.uint64)) | np.uint64(1)
    hashes, step = keys.copy(), max(1, _BLOCK // max(width, 1))
    for start in range(0, len(x), step):
        with np.errstate(over="ignore"):
            block = x[start : start + step].astype(np.float32, order="C")
        block += 0  # Turns -0.0 into 0.0.
        hashes[start : start + step] += block.reshape(len(block), width).view(np.uint32).astype(np.uint64) @ factors
    return scramble(hashes)


def scramble(bits: Array) -> Array:
    """Unsigned bits that look unrelated to these."""
    return np.asarray(split_mix(bits.view(np.int64))).view(np.uint64)
