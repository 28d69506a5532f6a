"""`karush.ops` for NumPy arrays, so that a formula written for training also serves on the host."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from karush.core.arrays import Array, Axes, Tensor

abs = np.abs
acos = np.acos
add = np.add
argmax = np.argmax
argmin = np.argmin
asin = np.asin
asinh = np.asinh
atan = np.atan
atan2 = np.atan2
broadcast_to = np.broadcast_to
ceil = np.ceil
cholesky = np.linalg.cholesky
clip = np.clip
concat = np.concat
cos = np.cos
cosh = np.cosh
diagonal = np.linalg.diagonal
digamma = special.digamma
divide = np.divide
eigh = np.linalg.eigh
einsum = np.einsum
equal = np.equal
erf = special.erf
erfc = special.erfc
exp = np.exp
expand_dims = np.expand_dims
expm1 = np.expm1
flip = np.flip
floor = np.floor
inv = np.linalg.inv
isfinite = np.isfinite
isnan = np.isnan
log = np.log
log1p = np.log1p
log_softmax = special.log_softmax
logaddexp = np.logaddexp
logical_and = np.logical_and
logical_not = np.logical_not
logical_or = np.logical_or
matmul = np.matmul
matrix_transpose = np.matrix_transpose
maximum = np.maximum
minimum = np.minimum
multiply = np.multiply
ndtri = special.ndtri
not_equal = np.not_equal
ones_like = np.ones_like
permute_dims = np.permute_dims
pow = np.pow
reshape = np.reshape
round = np.round
sign = np.sign
sin = np.sin
sinh = np.sinh
slogdet = np.linalg.slogdet
softmax = special.softmax
solve = np.linalg.solve
sort = np.sort
sqrt = np.sqrt
square = np.square
squeeze = np.squeeze
stack = np.stack
subtract = np.subtract
take_along_axis = np.take_along_axis
tan = np.tan
tanh = np.tanh
tril = np.tril
triu = np.triu
where = np.where
xlogy = special.xlogy
zeros_like = np.zeros_like
to_numpy = np.asarray
stop_gradient = np.asarray
shape = np.shape
cumulative_sum = np.cumsum
sigmoid = special.expit
lgamma = special.gammaln


def _reduction(function: Callable[..., Tensor]) -> Callable[[Tensor, Axes, bool], Tensor]:
    return lambda x, axis, keepdims: function(x, axis=axis, keepdims=keepdims)


# On a small array, `np.sum` and its kin take longer to reach their ufunc than that takes to run.
sum = _reduction(np.add.reduce)
mean = _reduction(np.mean)
prod = _reduction(np.multiply.reduce)
max = _reduction(np.maximum.reduce)
min = _reduction(np.minimum.reduce)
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


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return np.asarray(x).take(indices, axis)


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
