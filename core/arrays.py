"""Names for the two kinds of array."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array."""

Tensor: TypeAlias = Any
"""An array of any backend, or of NumPy. The frameworks share no static type."""
