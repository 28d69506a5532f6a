"""Runs a kernel's own source in Python for a limited time, and undoes its work if that runs out.

Nobody can tell beforehand how long a solver's loops will run. So the kernel's `range` watches the clock, and its arrays
are copied first. That is all there is to undo, since a kernel can change nothing but its arguments.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.jit.linking import FORMULAS, INTRINSICS, AnyFunction, link

_MAX_COPIED_BYTES = 32 * 2**20
"""A call with larger arrays is no job for the interpreter."""
_LONG_LOOP = 1000
"""A loop of this many turns looks at the clock in each. A shorter one looks only as it begins."""


class NeedsCompiling(Exception):
    """The interpreter did not finish a call. The arguments are as they were before it."""


class Interpreter:
    """Runs one kernel uncompiled, on one thread at a time.

    Attributes:
        seconds: The time that it has spent on all calls.
    """

    def __init__(self, function: AnyFunction) -> None:
        self.seconds = 0.0
        self._function = function
        self._deadline = 0.0
        self._linked = cache(self._link)

    def run(self, arguments: tuple[object, ...], max_seconds: float) -> Any:
        """The kernel's result, if it comes before `seconds` reaches `max_seconds`. Otherwise `NeedsCompiling`."""
        arrays = list(_writable_arrays(arguments))
        if self.seconds >= max_seconds or sum(array.nbytes for array in arrays) > _MAX_COPIED_BYTES:
            raise NeedsCompiling
        start = time.perf_counter()
        self._deadline = start + max_seconds - self.seconds
        originals = [array.copy() for array in arrays]
        try:
            with np.errstate(all="ignore"):
                return self._linked(self._function)(*arguments)
        # Python's own numbers raise the last two where machine code gives infinity or NaN.
        except (NeedsCompiling, ArithmeticError, ValueError) as error:
            for array, original in zip(arrays, originals, strict=True):
                # An input may be the user's own memory, so it is not written to.
                if array.tobytes() != original.tobytes():
                    array[...] = original
            raise NeedsCompiling from error
        finally:
            self.seconds += time.perf_counter() - start

    def _link(self, function: AnyFunction) -> AnyFunction:
        if function in INTRINSICS:
            return function
        if function in FORMULAS:
            return FORMULAS[function]
        # NumPy's floats divide by zero as machine code does, and keep their precision beside a float32.
        linked = link(function, self._linked, {"range": self._range, "float": np.float64})
        constants = [np.float64(value) if isinstance(value, float) else value for value in linked.__code__.co_consts]
        linked.__code__ = linked.__code__.replace(co_consts=tuple(constants))
        return linked

    def _range(self, *bounds: int) -> Iterable[int]:
        self._check_time()
        indices = range(*bounds)
        return indices if len(indices) < _LONG_LOOP else self._checking_time(indices)

    def _checking_time(self, indices: range) -> Iterator[int]:
        for index in indices:
            self._check_time()
            yield index

    def _check_time(self) -> None:
        if time.perf_counter() > self._deadline:
            raise NeedsCompiling


def _writable_arrays(value: object) -> Iterator[Array]:
    if isinstance(value, tuple):
        for item in value:
            yield from _writable_arrays(item)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        yield value
