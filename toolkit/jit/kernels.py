"""Decorators that compile loops over NumPy arrays with Numba, and a way to run them on all cores.

Compiled code may not allocate: the caller passes in its results and its scratch space. So it counts no references,
which would cost more than the arithmetic on a small matrix. Named tuples of arrays may be passed.

A kernel is plain Python too, and runs as such until compiling pays: see `tiers`. Only then is Numba imported.
"""

import ctypes
import math
import os
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from karush.core.arrays import Array
from karush.toolkit.jit.linking import COMPILER_OPTIONS, FORMULAS, INTRINSICS
from karush.toolkit.jit.threads import map_blocks
from karush.toolkit.jit.tiers import TieredKernel

__all__ = [
    "allocate",
    "allocate_aligned",
    "as_kernel_array",
    "compiled_from",
    "inlined",
    "inner",
    "kernel",
    "run_on_all_cores",
    "with_formula",
]

Function = TypeVar("Function", bound=Callable[..., Any])

CACHE_LINE = 64
"""Bytes in a line of the processor's cache, and in the widest vector register."""
_OPERATIONS_WORTH_A_THREAD = 2_000_000
_BYTES_WORTH_ALIGNING = 100_000


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, once that pays, and cache its machine code on disk.

    Compiled, it releases the GIL. Sums may be reordered, but NaN and infinity keep their meaning, and division by
    zero gives them as in NumPy. Indices are not checked. A call that takes too long uncompiled is undone and made
    again, so meanwhile no other code may write to its arrays.

    Args:
        function: Numba's subset of Python. It may call functions marked `inner` or `inlined`.

    Returns:
        A function that takes the same arguments, by position.

    Example:
        >>> import numpy as np
        >>> from karush.toolkit.jit.kernels import kernel
        >>> @kernel
        ... def double(x):
        ...     for i in range(len(x)):
        ...         x[i] *= 2
        >>> x = np.arange(3.0)
        >>> double(x)
        >>> x
        array([0., 2., 4.])
    """
    return cast("Function", TieredKernel(function))


def inner(function: Function) -> Function:
    """Compile a function that only kernels call."""
    COMPILER_OPTIONS[function] = {}
    return function


def inlined(function: Function) -> Function:
    """Like `inner`, for a function so short that passing its arrays would cost more than its work."""
    COMPILER_OPTIONS[function] = {"forceinline": True}
    return function


def with_formula(formula: Function) -> Callable[[Function], Function]:
    """Run `formula`, which does the same in NumPy, in place of a function's loops until they are compiled.

    It goes beneath `kernel`, `inner` or `inlined`.
    """

    def note(function: Function) -> Function:
        FORMULAS[function] = formula
        return function

    return note


def compiled_from(module: str) -> Callable[[Function], Function]:
    """Let kernels call a Python function, for which compiled code takes the Numba intrinsic of its name in `module`."""

    def note(function: Function) -> Function:
        INTRINSICS[function] = module
        return function

    return note


def as_kernel_array(array: Array, dtype: DTypeLike = float) -> Array:
    """`array`, copied unless it is contiguous, aligned and writable. Numba would compile anew for any other kind."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.carray else array.copy()


def allocate(shape: Sequence[int], dtype: DTypeLike = float, make: Callable[..., Array] = np.empty) -> Array:
    """`make(shape, dtype)` for a result that goes to a framework. TensorFlow copies a large one that is not aligned."""
    dtype = np.dtype(dtype)
    if math.prod(shape) * dtype.itemsize < _BYTES_WORTH_ALIGNING:
        return make(shape, dtype)
    return allocate_aligned(shape, dtype, make)


def allocate_aligned(shape: Sequence[int], dtype: np.dtype[np.generic], make: Callable[..., Array] = np.empty) -> Array:
    """`make(shape, dtype)`, at an address where a cache line begins."""
    memory = make(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, dtype, memory, offset=-address % CACHE_LINE)


def run_on_all_cores(
    function: Callable[..., object],
    samples: int,
    operations: int,
    *arguments: object,
    scratch: Sequence[int | Sequence[int]] = (),
) -> None:
    """Call `function(first, last, *arguments, *scratch_arrays)` on ranges that cover the samples.

    It uses up to `NUMBA_NUM_THREADS` threads, and fewer if the work would not repay them.

    Args:
        function: A kernel, or any function that releases the GIL. It writes its results into arrays in `arguments`.
        samples: The size of the batch.
        operations: Roughly how many floating-point operations one sample costs.
        *arguments: Shared by all threads.
        scratch: Shapes. Each thread gets an uninitialised float64 array of its own for each.

    Example:
        >>> import numpy as np
        >>> from karush.toolkit.jit.kernels import run_on_all_cores
        >>> def square(first, last, x):
        ...     x[first:last] **= 2
        >>> x = np.arange(4.0)
        >>> run_on_all_cores(square, len(x), 1, x)
        >>> x
        array([0., 1., 4., 9.])
    """

    def run(first: int, last: int) -> None:
        function(first, last, *arguments, *map(np.empty, scratch))

    threads = min(samples, samples * operations // _OPERATIONS_WORTH_A_THREAD)
    if threads >= 2:
        threads = min(threads, _max_threads())
    if threads < 2:
        run(0, samples)
        return
    ranges = list(pairwise(samples * part // threads for part in range(threads + 1)))
    list(map_blocks(lambda bounds: run(*bounds), ranges, threads))


def _max_threads() -> int:
    """As Numba counts them, which is slow to import."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return int(os.environ.get("NUMBA_NUM_THREADS") or cores or 1)
