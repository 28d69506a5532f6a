"""Random draws that depend on a row's values alone, so that a mixture decides each row the same way every time."""

import hashlib
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.compile.columns import read_column
from karush.toolkit.data.hashing import scramble

TURNS = 8
"""A salt gives each bucket of rows one of this many turns of the unit circle."""


def key_hashes(key: Any, rows: int) -> Array:
    """64 bits for each row's key, or for one key that all rows share."""
    if key is None:
        return np.zeros(rows, np.uint64)
    if np.isscalar(key):
        return np.repeat(key_hashes([key], 1), rows)
    column = read_column("key", key, rows)
    return scramble(np.array([_key_bits(value) for value in column.values], np.uint64))[column.codes]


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
