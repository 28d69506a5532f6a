"""64-bit hashes that depend on a row's values alone: a multilinear hash of its words, finished by SplitMix64.

    hash = SplitMix64(key + sum of factor[i] · word[i], modulo 2^64)

The words are the row's floats, cut into 32 bits each, and the factors are fixed odd numbers. So a row has the same hash
in any batch, order or process, and can be recognised again without being stored. The hash is not cryptographic.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from karush.core.arrays import Array
from karush.core.noise import split_mix
from karush.toolkit.data.categorical import CodedColumn

_BLOCK_CELLS = 2**16
"""A block of this many cells stays in the processor's cache while it is cast and multiplied."""


def row_hashes(x: Array, keys: Array, precision: DTypeLike = np.float32) -> Array:
    """Hash each row of numbers.

    Args:
        x: Numbers of the shape (n, ...).
        keys: An earlier hash of each row to chain on, or zeros: (n,) in uint64.
        precision: The float dtype that values are rounded to. With float32, their own dtype does not matter.

    Returns:
        (n,) in uint64.

    Example:
        >>> import numpy as np
        >>> hashes = row_hashes(np.array([[1, 2], [2, 1], [1, 2]]), np.zeros(3, np.uint64))
        >>> bool(hashes[0] == hashes[2] != hashes[1])
        True
    """
    cells = x[:1].size
    words_per_row = cells * np.dtype(precision).itemsize // np.dtype(np.uint32).itemsize
    odd_factors = scramble(np.arange(words_per_row, dtype=np.uint64)) | np.uint64(1)
    hashes = keys.copy()
    step = max(1, _BLOCK_CELLS // max(cells, 1))
    for start in range(0, len(x), step):
        with np.errstate(over="ignore"):
            block = x[start : start + step].astype(precision, order="C")
        block += 0  # Turns -0.0 into 0.0.
        words = block.reshape(len(block), cells).view(np.uint32)
        hashes[start : start + step] += words.astype(np.uint64) @ odd_factors
    return scramble(hashes)


def key_hashes(key: Any, rows: int) -> Array:
    """Hash a key for each of the `rows`, or one key that all share. None gives zeros."""
    if key is None:
        return np.zeros(rows, np.uint64)
    if np.isscalar(key):
        return np.repeat(key_hashes([key], 1), rows)
    column = CodedColumn.of("key", key, rows)
    bits = np.array([_key_bits(value) for value in column.values], np.uint64)
    return np.asarray(scramble(bits)[column.codes])


def scramble(bits: Array) -> Array:
    """A bijection of uint64 whose outputs look unrelated to its inputs."""
    return np.asarray(split_mix(bits.view(np.int64))).view(np.uint64)


def _key_bits(value: object) -> int:
    if isinstance(value, int):
        return value % 2**64
    return int.from_bytes(hashlib.blake2b(str(value).encode(errors="replace"), digest_size=8).digest())
