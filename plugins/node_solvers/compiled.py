"""How the Numba kernels are compiled and spread over cores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np

from karush.core.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])

_OPERATIONS_WORTH_A_THREAD = 2_000_000
_BYTES_WORTH_ALIGNING = 100_000
# Nothing compiled may allocate, so nothing counts references, which would cost more than the sums.
_OPTIONS = {"no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the result on disk. Sums may be reordered, but NaN keeps its meaning."""
    try:
        return cast("Function", numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder can hold the cache.
        return cast("Function", numba.njit(nogil=True, **_OPTIONS)(function))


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
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) < _BYTES_WORTH_ALIGNING:
        return make(shape, dtype)
    memory = make(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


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
    ranges = pairwise(samples * part // threads for part in range(threads + 1))
    with ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(run, *each) for each in ranges]:
            future.result()
