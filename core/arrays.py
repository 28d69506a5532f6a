"""Type names for arrays and their axes."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array."""

Tensor: TypeAlias = Any
"""An array of any backend, or of NumPy. The frameworks share no static type."""

Axes: TypeAlias = int | tuple[int, ...] | None
"""One axis, several, or None for all."""
