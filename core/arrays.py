"""Type names for arrays and their axes, and the limits of their dtypes."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array."""

Tensor: TypeAlias = Any
"""An array of any backend, or of NumPy. The frameworks share no static type."""

Axes: TypeAlias = int | tuple[int, ...] | None
"""One axis, several, or None for all."""

HALF_PRECISION = ("float16", "bfloat16")
"""The dtypes with too few digits to count rows or to solve equations in."""

MAX_EXACT_INTEGER = 2**53
"""Above this, float64 rounds neighbouring integers to one value."""
