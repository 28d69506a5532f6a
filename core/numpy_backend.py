"""NumPy in the place of a framework, which holds a loaded model's variables until something needs a real one.

It can predict, but it cannot differentiate. So it is not registered, and `get_backend` never chooses it.
"""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.ops_protocol import Ops


class NumPyBackend(Backend):
    """Its tensors and its variables are NumPy arrays."""

    name = "numpy"

    @property
    def ops(self) -> Ops:  # type: ignore[override]
        # Imported at first use, because SciPy's special functions are slow to import.
        from karush.core import numpy_ops

        return numpy_ops

    def tensor(self, value: Any, dtype: str | None = None) -> Array:
        return np.asarray(value, dtype)

    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Array:
        return np.array(value)

    def assign(self, variable: Array, value: Array) -> None:
        variable[...] = value

    def with_pullback(self, value: Array, *_: Any, **__: Any) -> Array:
        # An array carries no derivative, so there is nothing to attach.
        return value

    def no_gradients(self) -> AbstractContextManager[Any]:
        # The frameworks overflow in silence, and callers check for results that are not finite.
        return np.errstate(all="ignore")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("NumPy cannot differentiate. Use torch or TensorFlow.")

    gradients = _refuse
    vjp = _refuse
    updater = _refuse


NUMPY = NumPyBackend()
