"""How the nodes' kernels are compiled and spread over cores."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import numba
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.jit.compiling import Function, aligned, cached
from karush.toolkit.jit.threads import map_blocks

_OPERATIONS_WORTH_A_THREAD = 2_000_000
_BYTES_WORTH_ALIGNING = 100_000
# Nothing compiled may allocate, so nothing counts references, which would cost more than the sums.
_OPTIONS = {"no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}, "_nrt": False}


def kernel(function: Function) -> Function:
    """A function that Python calls. Sums may be reordered, but NaN keeps its meaning."""
    return cached(function, _OPTIONS)


def inner(function: Function) -> Function:
    """A part of a kernel."""
    return cast("Function", numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A part so short that passing its arrays would cost more than its work."""
    return cast("Function", numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def for_kernels(array: Array, dtype: Any = float) -> Array:
    """Contiguous, aligned and writable. Numba would compile anew for any other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.carray else array.copy()


def allocate(shape: Sequence[int], dtype: Any = float, make: Callable[..., Array] = np.empty) -> Array:
    """An array for the framework. A large one begins on a cache line, because TensorFlow copies any other."""
    kind = np.dtype(dtype)
    return make(shape, kind) if math.prod(shape) * kind.itemsize < _BYTES_WORTH_ALIGNING else aligned(shape, kind, make)


def on_all_cores(
    function: Callable[..., object], samples: int, operations: int, *arguments: Any, scratch: Sequence[Any] = ()
) -> None:
    """Call `function(first, last, *arguments)` on ranges that cover the samples, which cost `operations` each.

    After the arguments, each call gets an array of its own for each shape in `scratch`.
    """

    def run(first: int, last: int) -> None:
        function(first, last, *arguments, *map(np.empty, scratch))

    threads = min(numba.config.NUMBA_NUM_THREADS, samples, samples * operations // _OPERATIONS_WORTH_A_THREAD)
    if threads < 2:
        run(0, samples)
        return
    ranges = list(pairwise(samples * part // threads for part in range(threads + 1)))
    list(map_blocks(lambda each: run(*each), ranges, threads))
