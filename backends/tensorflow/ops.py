"""`karush.ops` for TensorFlow tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from karush.core.arrays import Array, Tensor

abs = tf.abs
acos = tf.acos
add = tf.add
argmax = tf.argmax
argmin = tf.argmin
asin = tf.asin
asinh = tf.asinh
atan = tf.atan
atan2 = tf.atan2
broadcast_to = tf.broadcast_to
concat = tf.concat
cos = tf.cos
cosh = tf.cosh
divide = tf.divide
einsum = tf.einsum
equal = tf.equal
exp = tf.exp
expand_dims = tf.expand_dims
floor = tf.floor
logical_and = tf.logical_and
logical_not = tf.logical_not
logical_or = tf.logical_or
multiply = tf.multiply
not_equal = tf.not_equal
ones_like = tf.ones_like
pow = tf.pow
reshape = tf.reshape
round = tf.round
sigmoid = tf.sigmoid
sign = tf.sign
sin = tf.sin
sinh = tf.sinh
sqrt = tf.sqrt
square = tf.square
squeeze = tf.squeeze
stack = tf.stack
stop_gradient = tf.stop_gradient
subtract = tf.subtract
tan = tf.tan
tanh = tf.tanh
where = tf.where
zeros_like = tf.zeros_like
ceil = tf.math.ceil
expm1 = tf.math.expm1
log = tf.math.log
log1p = tf.math.log1p
xlogy = tf.math.xlogy
lgamma = tf.math.lgamma
digamma = tf.math.digamma
erf = tf.math.erf
erfc = tf.math.erfc
ndtri = tf.math.ndtri
isfinite = tf.math.is_finite
isnan = tf.math.is_nan
maximum = tf.maximum
minimum = tf.minimum
relu = tf.nn.relu
softplus = tf.math.softplus
softmax = tf.nn.softmax
log_softmax = tf.nn.log_softmax
sum = tf.reduce_sum
mean = tf.reduce_mean
prod = tf.reduce_prod
max = tf.reduce_max
min = tf.reduce_min
any = tf.reduce_any
all = tf.reduce_all
logsumexp = tf.reduce_logsumexp
cumulative_sum = tf.cumsum
permute_dims = tf.transpose
matrix_transpose = tf.linalg.matrix_transpose
split = tf.split
diagonal = tf.linalg.diag_part
diag_embed = tf.linalg.diag
segment_sum = tf.math.unsorted_segment_sum
inv = tf.linalg.inv
cholesky = tf.linalg.cholesky
eigh = tf.linalg.eigh
slogdet = tf.linalg.slogdet
solve = tf.linalg.solve


def dtype(x: Tensor) -> str:
    return str(tf.as_dtype(x.dtype).name)


def shape(x: Tensor) -> list[Any]:
    return [tf.shape(x)[axis] if length is None else length for axis, length in enumerate(x.shape)]


def to_numpy(x: Tensor) -> Array:
    # A variable's own `numpy` takes twice as long.
    if isinstance(x, tf.Variable) and tf.executing_eagerly():
        x = x.value()
    return np.asarray(x.numpy())


def supported_dtype(value: Any) -> Any:
    """The dtype of a tensor, or the nearest to that which NumPy gives any other value."""
    if tf.is_tensor(value):
        return value.dtype
    found = np.asarray(value).dtype
    return np.float64 if found.type is np.longdouble else found.newbyteorder("=")


def convert(value: Any, wanted: Any) -> Tensor:
    """A tensor, a NumPy array or a number as a tensor of the dtype `wanted`."""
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
    broadcast = [a + zeros_like(b), b + zeros_like(a)]
    return logsumexp(stack(broadcast), 0)


def clip(x: Tensor, low: float | None, high: float | None) -> Tensor:
    if low is not None:
        x = maximum(x, convert(low, x.dtype))
    if high is not None:
        x = minimum(x, convert(high, x.dtype))
    return x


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
    # `gather` takes a batch of indices only along the last axis.
    last = len(x.shape) - 1
    swap = list(range(last + 1))
    swap[axis], swap[last] = swap[last], swap[axis]
    taken = tf.gather(tf.transpose(x, swap), tf.transpose(indices, swap), batch_dims=last)
    return tf.transpose(taken, swap)


def searchsorted(edges: Tensor, x: Tensor) -> Tensor:
    return reshape(tf.searchsorted(edges, reshape(x, [-1]), side="right", out_type=tf.int64), tf.shape(x))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 1:
        return sum(a * b) if len(a.shape) == 1 else tf.linalg.matvec(a, b)
    if len(a.shape) == 1:
        return tf.linalg.matvec(b, a, transpose_a=True)
    return _matrix_product(a, b)


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    # In a graph, oneDNN fuses a MatMul with the sum that follows it, and aborts the process if a side has no entries.
    # Grappler does the same to an elementwise product with an empty constant. The result is all zeros or empty then,
    # and these sums give it with its derivatives.
    if 0 in (*a.shape[-2:], *b.shape[-2:]):
        return tf.reduce_sum(a, -1, keepdims=True) + tf.reduce_sum(b, -2, keepdims=True)
    return tf.matmul(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _matrix_product(x, weight) + bias


def solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    return tf.linalg.triangular_solve(matrix, right, lower=not upper)
