"""`karush.ops` for TensorFlow tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import (
    abs, acos, add, argmax, argmin, asin, asinh, atan, atan2, broadcast_to, concat, cos, cosh, divide, einsum, equal,
    exp, expand_dims, floor, logical_and, logical_not, logical_or, multiply, not_equal, ones_like, pow, reshape,
    round, sigmoid, sign, sin, sinh, sqrt, square, squeeze, stack, stop_gradient, subtract, tan, tanh, where,
    zeros_like,
)  # fmt: skip

from karush.core.arrays import Array, Tensor

ceil, expm1, log, log1p, xlogy = tf.math.ceil, tf.math.expm1, tf.math.log, tf.math.log1p, tf.math.xlogy
lgamma, digamma, erf, erfc, ndtri = tf.math.lgamma, tf.math.digamma, tf.math.erf, tf.math.erfc, tf.math.ndtri
isfinite, isnan, maximum, minimum = tf.math.is_finite, tf.math.is_nan, tf.maximum, tf.minimum
relu, softplus, softmax, log_softmax = tf.nn.relu, tf.math.softplus, tf.nn.softmax, tf.nn.log_softmax
sum, mean, prod, max, min = tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min
any, all, logsumexp, cumulative_sum = tf.reduce_any, tf.reduce_all, tf.reduce_logsumexp, tf.cumsum
permute_dims, matrix_transpose, split = tf.transpose, tf.linalg.matrix_transpose, tf.split
diagonal, diag_embed, segment_sum = tf.linalg.diag_part, tf.linalg.diag, tf.math.unsorted_segment_sum
inv, cholesky, eigh = tf.linalg.inv, tf.linalg.cholesky, tf.linalg.eigh
slogdet, solve = tf.linalg.slogdet, tf.linalg.solve


def dtype(x: Tensor) -> str:
    return str(tf.as_dtype(x.dtype).name)


def shape(x: Tensor) -> list[Any]:
    return [tf.shape(x)[axis] if length is None else length for axis, length in enumerate(x.shape)]


def to_numpy(x: Tensor) -> Array:
    # A variable's own `numpy` takes twice as long.
    return np.asarray((x.value() if isinstance(x, tf.Variable) and tf.executing_eagerly() else x).numpy())


def convert(value: Any, wanted: Any) -> Tensor:
    if tf.is_tensor(value):
        return tf.cast(tf.convert_to_tensor(value), wanted)
    # `tf.cast` would take a Python float through float32.
    return tf.convert_to_tensor(np.asarray(value, tf.as_dtype(wanted).as_numpy_dtype))


def asarray(value: Any, like: Tensor, name: str | None) -> Tensor:
    return convert(value, name or like.dtype)


def full(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    return tf.broadcast_to(convert(value, like.dtype), tf.cast(shape, tf.int32))


def arange(count: int, like: Tensor) -> Tensor:
    return tf.cast(tf.range(count), like.dtype)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return logsumexp(stack([a + zeros_like(b), b + zeros_like(a)]), 0)


def clip(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else maximum(x, convert(low, x.dtype))
    return x if high is None else minimum(x, convert(high, x.dtype))


def argsort(x: Tensor, axis: int) -> Tensor:
    return tf.cast(tf.argsort(x, axis, stable=True), tf.int64)


def sort(x: Tensor, axis: int) -> Tensor:
    return tf.sort(x, axis)


def flip(x: Tensor, axis: int) -> Tensor:
    return tf.reverse(x, [axis])


def unstack(x: Tensor, axis: int) -> Tensor:
    return tf.unstack(x, axis=axis)


def tril(x: Tensor) -> Tensor:
    return tf.linalg.band_part(x, -1, 0)


def triu(x: Tensor) -> Tensor:
    return tf.linalg.band_part(x, 0, -1)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return tf.gather(x, indices, axis=axis % len(x.shape))


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    last = len(x.shape) - 1
    swap = list(range(last + 1))
    swap[axis], swap[last] = last, axis % (last + 1)
    return tf.transpose(tf.gather(tf.transpose(x, swap), tf.transpose(indices, swap), batch_dims=last), swap)


def searchsorted(edges: Tensor, x: Tensor) -> Tensor:
    return reshape(tf.searchsorted(edges, reshape(x, [-1]), side="right", out_type=tf.int64), tf.shape(x))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 1:
        return sum(a * b) if len(a.shape) == 1 else tf.linalg.matvec(a, b)
    if len(a.shape) == 1:
        return tf.linalg.matvec(b, a, transpose_a=True)
    return _matrix_product(a, b)


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    # In a graph, oneDNN fuses a MatMul with the sum that follows it, and aborts the process if `b` has no entries.
    # Written as a sum of products, the same result costs nothing then, and keeps its derivatives.
    if 0 in b.shape[-2:]:
        return tf.reduce_sum(a[..., None] * b[..., None, :, :], axis=-2)
    return tf.matmul(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _matrix_product(x, weight) + bias


def solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    return tf.linalg.triangular_solve(matrix, right, lower=not upper)
