"""SIMD along one row of a small float64 matrix, for use inside kernels.

LLVM vectorises a loop sixteen entries at a time and does the rest one by one, which in a small matrix is all of it.
These loads and stores are masked, so a row may end at any entry. They take contiguous one-dimensional arrays only, and
touch nothing from `stop` on. A dot product is

    sums = zeros()
    for i in range(0, size, WIDTH):
        sums = multiply_add(load(a, i, size), load(b, i, size), sums)
    return total(sums)

Here a vector is a short NumPy array, as in a kernel that is not compiled yet. `row_intrinsics` has the machine code.
"""

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.jit.kernels import compiled_from

__all__ = [
    "WIDE",
    "WIDTH",
    "absolute",
    "greater",
    "greatest",
    "load",
    "load_wide",
    "multiply_add",
    "store",
    "total",
    "totals",
    "zeros",
]

WIDTH = 4
"""Entries in a vector from `load`: one AVX2 register."""
WIDE = 16
"""Entries in a vector from `load_wide`: four registers, whose sums do not wait for each other."""

_instruction = compiled_from("karush.toolkit.jit.row_intrinsics")


@_instruction
def load(row: Array, start: int, stop: int) -> Array:
    """`WIDTH` entries of `row` from `start`, with zeros for those from `stop` on."""
    return _padded(row[start:stop], WIDTH)


@_instruction
def load_wide(row: Array, start: int, stop: int) -> Array:
    """Like `load`, for `WIDE` entries."""
    return _padded(row[start:stop], WIDE)


@_instruction
def store(row: Array, start: int, stop: int, vector: Array) -> None:
    """Write `vector` into `row` from `start`, and leave out the entries from `stop` on."""
    entries = row[start:stop][: len(vector)]
    entries[:] = vector[: len(entries)]


@_instruction
def multiply_add(a: Array | float, b: Array | float, c: Array | float) -> Array:
    """a * b + c, fused where the processor can. Any two of them may be plain numbers."""
    return np.asarray(a * b + c)


@_instruction
def zeros() -> Array:
    """A vector of `WIDTH` zeros."""
    return np.zeros(WIDTH)


@_instruction
def absolute(vector: Array) -> Array:
    """The absolute value of each entry."""
    return abs(vector)


@_instruction
def greater(a: Array, b: Array) -> Array:
    """For each entry, a if it is above b, and otherwise b."""
    return np.where(a > b, a, b)


@_instruction
def total(vector: Array) -> float:
    """The sum of a vector's `WIDTH` entries."""
    result: float = vector.sum()
    return result


@_instruction
def greatest(vector: Array) -> float:
    """The largest of a vector's `WIDTH` entries, none of which may be NaN."""
    result: float = vector.max()
    return result


@_instruction
def totals(a: Array, b: Array, c: Array, d: Array) -> Array:
    """A vector that holds the `total` of each of the four."""
    return np.array([a.sum(), b.sum(), c.sum(), d.sum()])


def _padded(entries: Array, width: int) -> Array:
    if len(entries) >= width:
        return entries[:width].copy()
    vector = np.zeros(width)
    vector[: len(entries)] = entries
    return vector
