"""`karush.ops` for NumPy arrays, so that a formula written for training also serves on the host."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy import (
    abs, acos, add, argmax, argmin, asin, asinh, atan, atan2, broadcast_to, ceil, clip, concat, cos, cosh, divide,
    einsum, equal, exp, expand_dims, expm1, flip, floor, isfinite, isnan, log, log1p, logaddexp, logical_and,
    logical_not, logical_or, matmul, matrix_transpose, maximum, minimum, multiply, not_equal, ones_like, permute_dims,
    pow, reshape, round, sign, sin, sinh, sort, sqrt, square, squeeze, stack, subtract, take, take_along_axis, tan,
    tanh, tril, triu, where, zeros_like,
)  # fmt: skip
from numpy.linalg import cholesky, diagonal, eigh, inv, slogdet, solve
from scipy import special
from scipy.special import digamma, erf, erfc, log_softmax, ndtri, softmax, xlogy

from karush.core.arrays import Array, Axes, Tensor

to_numpy = np.asarray
stop_gradient = np.asarray
shape = np.shape
cumulative_sum = np.cumsum
sigmoid = special.expit
lgamma = special.gammaln


def _reduction(function: Callable[..., Tensor]) -> Callable[[Tensor, Axes, bool], Tensor]:
    return lambda x, axis, keepdims: function(x, axis=axis, keepdims=keepdims)


sum = _reduction(np.sum)
mean = _reduction(np.mean)
prod = _reduction(np.prod)
max = _reduction(np.max)
min = _reduction(np.min)
any = _reduction(np.any)
all = _reduction(np.all)
logsumexp = _reduction(special.logsumexp)


@cache
def _dtype_name(kind: "np.dtype[Any]") -> str:
    """NumPy works the name out in Python at each request, which takes longer than a small operation."""
    return kind.name


def dtype(x: Tensor) -> str:
    return _dtype_name(np.asarray(x).dtype)


def asarray(value: Any, like: Tensor, name: str | None) -> Array:
    return np.asarray(value, name or np.asarray(like).dtype)


def full(shape: Sequence[int], value: float, like: Tensor) -> Array:
    return np.full(shape, value, dtype(like))


def arange(count: int, like: Tensor) -> Array:
    return np.arange(count, dtype=dtype(like))


def relu(x: Array) -> Tensor:
    # Against a scalar, NumPy does not vectorise.
    return np.maximum(x, np.zeros(np.shape(x)[-1:], np.result_type(x)))


def silu(x: Array) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Array) -> Tensor:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def argsort(x: Array, axis: int) -> Array:
    return np.argsort(x, axis, stable=True)


def unstack(x: Array, axis: int) -> Array:
    return np.moveaxis(x, axis, 0)


def split(x: Array, sizes: list[int], axis: int) -> list[Array]:
    return np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)


def segment_sum(x: Array, segments: Array, count: int) -> Array:
    total = np.zeros((count, *x.shape[1:]), x.dtype)
    np.add.at(total, segments, x)
    return total


def searchsorted(edges: Array, x: Array) -> Array:
    return np.searchsorted(edges, x, side="right")


def diag_embed(x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0)


def linear(x: Array, weight: Array, bias: Array) -> Tensor:
    product = np.dot(x, weight)
    product += bias
    return product


def solve_triangular(matrix: Array, right: Array, upper: bool) -> Array:
    return solve(triu(matrix) if upper else tril(matrix), right)
