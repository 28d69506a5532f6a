"""Random draws that depend on a row's values alone, so that a mixture decides each row the same way every time."""

import hashlib
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.columns import read_column

TURNS = 8
"""A salt gives each bucket of rows one of this many turns of the unit circle."""

_BLOCK = 2**16


def row_hashes(x: Array, keys: Array) -> Array:
    """64 bits for each row. Values are rounded to float32 first, so their dtype does not matter."""
    width = x[:1].size
    factors = _scramble(np.arange(width, dtype=np.uint64)) | np.uint64(1)
    hashes, step = keys.copy(), max(1, _BLOCK // max(width, 1))
    for start in range(0, len(x), step):
        with np.errstate(over="ignore"):
            block = x[start : start + step].astype(np.float32, order="C")
        block += 0  # Turns -0.0 into 0.0.
        hashes[start : start + step] += block.reshape(len(block), width).view(np.uint32).astype(np.uint64) @ factors
    return _scramble(hashes)


def key_hashes(key: Any, rows: int) -> Array:
    """64 bits for each row's key, or for one key that all rows share."""
    if key is None:
        return np.zeros(rows, np.uint64)
    if np.isscalar(key):
        return np.repeat(key_hashes([key], 1), rows)
    column = read_column("key", key, rows)
    return _scramble(np.array([_key_bits(value) for value in column.values], np.uint64))[column.codes]


def buckets(hashes: Array, count: int) -> Array:
    return (hashes % np.uint64(count)).astype(np.int64)


def draw(hashes: Array, turns: Array | int, weights: Array) -> Array:
    """An index for each hash, distributed as `weights` whatever the turns are."""
    uniform = ((hashes >> np.uint64(11)) * 2.0**-53 + np.asarray(turns) / TURNS) % 1
    return np.asarray(np.searchsorted(np.cumsum(weights)[:-1], uniform, side="right"))


def _key_bits(value: object) -> int:
    if isinstance(value, int):
        return value % 2**64
    return int.from_bytes(hashlib.blake2b(str(value).encode(errors="replace"), digest_size=8).digest())


def _scramble(bits: Array) -> Array:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
