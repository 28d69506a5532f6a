"""64 bits that depend on a row's values alone."""

import numpy as np

from karush.core.arrays import Array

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
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
