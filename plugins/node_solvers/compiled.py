"""How the Numba kernels are compiled and spread over cores, and the dense linear algebra that they share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from karush.core.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])

_OPERATIONS_WORTH_A_THREAD = 2_000_000
_OPTIONS = {"no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: Function) -> Function:
    """Compile on first use. Sums may be reordered, which vectorises them, but NaN keeps its meaning."""
    return cast("Function", numba.njit(cache=True, nogil=True, **_OPTIONS)(function))


def inner(function: Function) -> Function:
    """A part of a kernel. It may not allocate, so it need not count references, which would cost more than its sums."""
    return cast("Function", numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function))


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def on_all_cores(function: Callable[..., object], samples: int, operations: int, *arguments: Any) -> None:
    """Call `function(first, last, *arguments)` on ranges that cover the samples, which cost `operations` each."""
    threads = min(numba.config.NUMBA_NUM_THREADS, samples, samples * operations // _OPERATIONS_WORTH_A_THREAD)
    if threads < 2:
        function(0, samples, *arguments)
        return
    ranges = pairwise(samples * part // threads for part in range(threads + 1))
    with _thread_pools().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(function, *each, *arguments) for each in ranges]:
            future.result()


@inner
def dot(a: Array, b: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += a[i] * b[i]
    return total


@inner
def add_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(count):
        target[i] += factor * source[i]


@inner
def set_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(count):
        target[i] = factor * source[i]


@inner
def scale(target: Array, factor: float, count: int) -> None:
    for i in range(count):
        target[i] *= factor


@inner
def clear(target: Array) -> None:
    for i in range(len(target)):
        target[i] = 0.0


@inner
def largest_diagonal(matrix: Array) -> float:
    result = 0.0
    for i in range(len(matrix)):
        result = max(result, abs(matrix[i, i]))
    return result


@inner
def largest(vector: Array) -> float:
    result = 0.0
    for i in range(len(vector)):
        result = max(result, abs(vector[i]))
    return result


@inner
def forward_substitute(lower: Array, x: Array, count: int) -> None:
    """x <- L⁻¹ x, for the leading `count` rows."""
    for i in range(count):
        x[i] = (x[i] - dot(lower[i], x, i)) / lower[i, i]


@inner
def back_substitute(lower: Array, x: Array, count: int) -> None:
    """x <- L⁻ᵀ x, for the leading `count` rows."""
    for i in range(count - 1, -1, -1):
        x[i] /= lower[i, i]
        add_multiple(x, -x[i], lower[i], i)


@inner
def invert_triangle(lower: Array, count: int, inverse: Array) -> None:
    """Write L⁻¹ into a matrix of zeros."""
    for i in range(count):
        row = inverse[i]
        for j in range(i):
            add_multiple(row, -lower[i, j], inverse[j], j + 1)
        row[i] = 1.0
        scale(row, 1 / lower[i, i], i + 1)


@inner
def factor(hessian: Array, jacobian: Array, penalties: Array, shift: float, floor: float, lower: Array) -> bool:
    """The Cholesky factor of H + Jᵀ diag(penalties) J + shift I, if every pivot is above `floor` and rounding."""
    penalized = largest(penalties) > 0
    for i in range(len(hessian)):
        row = lower[i]
        set_multiple(row, 1.0, hessian[i], i + 1)
        for j in range(len(penalties) if penalized else 0):
            if penalties[j] != 0:
                add_multiple(row, penalties[j] * jacobian[j, i], jacobian[j], i + 1)
        forward_substitute(lower, row, i)
        pivot = row[i] + shift - dot(row, row, i)
        if not pivot > max(floor, 1e-10 * (row[i] + shift)):
            return False
        row[i] = np.sqrt(pivot)
    return True


@inner
def orthogonalize(vector: Array, basis: Array, count: int, coordinates: Array) -> float:
    """Take the parts along `count` orthonormal rows out of `vector`. Its remaining length, or 0 if that is noise."""
    size = len(vector)
    before = after = dot(vector, vector, size)
    for j in range(count):
        coordinates[j] = 0.0
    for _ in range(2):
        for j in range(count):
            part = dot(basis[j], vector, size)
            coordinates[j] += part
            add_multiple(vector, -part, basis[j], size)
        after = dot(vector, vector, size)
        if after > 0.05 * before:
            break
    return float(np.sqrt(after)) if count < size and after > 1e-22 * before else 0.0
