"""Draws that depend on a row's hash alone, so that a stochastic classifier decides a row the same way every time.

The hash gives a point on the unit circle, which is divided among the members by their weights. It also puts the row in
a bucket, and each bucket's points can be rotated. A rotation changes the draws, and not their probabilities.
"""

import numpy as np

from karush.core.arrays import Array

ROTATIONS = 8
"""How many evenly spaced rotations a bucket can have."""
_FLOAT_BITS = 53
"""A float64 holds this many bits of a hash exactly."""


def bucket_of(hashes: Array, buckets: int) -> Array:
    """Each row's bucket, from 0 to `buckets` - 1."""
    return (hashes % np.uint64(buckets)).astype(np.int64)


def draw_members(hashes: Array, rotations: Array | int, weights: Array) -> Array:
    """A member for each hash, distributed as `weights` whatever the rotations are."""
    uniform = (hashes >> np.uint64(64 - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS
    rotated = (uniform + np.asarray(rotations) / ROTATIONS) % 1
    return np.asarray(np.searchsorted(np.cumsum(weights)[:-1], rotated, side="right"))
