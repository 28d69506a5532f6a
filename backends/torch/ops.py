"""`karush.ops` for torch tensors."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from karush.backends.torch.executables import send_constant
from karush.core.arrays import Array, Axes

abs = torch.abs
acos = torch.acos
add = torch.add
argmax = torch.argmax
argmin = torch.argmin
asin = torch.asin
asinh = torch.asinh
atan = torch.atan
atan2 = torch.atan2
broadcast_to = torch.broadcast_to
ceil = torch.ceil
cholesky = torch.linalg.cholesky
cos = torch.cos
cosh = torch.cosh
diag_embed = torch.diag_embed
diagonal = torch.linalg.diagonal
digamma = torch.digamma
eigh = torch.linalg.eigh
einsum = torch.einsum
erf = torch.erf
erfc = torch.erfc
exp = torch.exp
expm1 = torch.expm1
floor = torch.floor
inv = torch.linalg.inv
isfinite = torch.isfinite
isnan = torch.isnan
lgamma = torch.lgamma
log = torch.log
log1p = torch.log1p
log_softmax = torch.log_softmax
logaddexp = torch.logaddexp
logical_and = torch.logical_and
logical_not = torch.logical_not
logical_or = torch.logical_or
matmul = torch.matmul
maximum = torch.maximum
minimum = torch.minimum
ndtri = torch.special.ndtri
ones_like = torch.ones_like
pow = torch.pow
relu = torch.relu
reshape = torch.reshape
round = torch.round
sigmoid = torch.sigmoid
sign = torch.sign
silu = torch.nn.functional.silu
sin = torch.sin
sinh = torch.sinh
slogdet = torch.linalg.slogdet
softmax = torch.softmax
split = torch.split
sqrt = torch.sqrt
square = torch.square
squeeze = torch.squeeze
stack = torch.stack
tan = torch.tan
tanh = torch.tanh
tril = torch.tril
triu = torch.triu
where = torch.where
xlogy = torch.xlogy
zeros_like = torch.zeros_like
equal = torch.eq
cumulative_sum = torch.cumsum
stop_gradient = torch.detach
expand_dims = torch.unsqueeze
permute_dims = torch.permute
unstack = torch.unbind
concat = torch.cat
# torch has these under the array API's names too, but those aliases lack some batching rules.
multiply = torch.mul
divide = torch.div
subtract = torch.sub
not_equal = torch.ne
clip = torch.clamp


def _reduction(function: Callable[..., Tensor]) -> Callable[[Tensor, Axes, bool], Tensor]:
    return lambda x, axis, keepdims: function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)


sum = _reduction(torch.sum)
mean = _reduction(torch.mean)
max = _reduction(torch.amax)
min = _reduction(torch.amin)
any = _reduction(torch.any)
all = _reduction(torch.all)
logsumexp = _reduction(torch.logsumexp)


def prod(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    # torch multiplies along one axis at a time. The last goes first, so that the others keep their numbers.
    if axis is None:
        axis = tuple(range(x.ndim))
    elif isinstance(axis, int):
        axis = (axis,)
    for each in sorted((each % x.ndim for each in axis), reverse=True):
        x = torch.prod(x, each, keepdims)
    return x


def shape(x: Tensor) -> Sequence[int]:
    return x.size()


def dtype(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def to_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)


def shareable(value: Any) -> Any:
    """`value`, or a copy if it is an array whose memory torch cannot share.

    That needs it to be writable, in this machine's byte order, no wider than float64, and without a negative stride.
    """
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.type is np.longdouble:
        return value.astype(np.float64, order="C")
    flags = value.flags
    # An axis of length 1 may have a negative stride, and still count as contiguous.
    if flags.writeable and flags.c_contiguous and value.dtype.isnative and _is_forward(value):
        return value
    return np.array(value, value.dtype.newbyteorder("="), order="C")


def _is_forward(array: Array) -> bool:
    return builtins.min(array.strides, default=0) >= 0


def asarray(value: Any, like: Tensor, name: str | None) -> Tensor:
    wanted = getattr(torch, name) if name else like.dtype
    if type(value) is np.ndarray and value.dtype.kind == "f" and like.is_cpu:
        value = torch.from_numpy(shareable(value))
    if isinstance(value, Tensor):
        return value if value.dtype is wanted and value.device == like.device else value.to(like.device, wanted)
    if like.is_cuda:
        return send_constant(torch.as_tensor(shareable(value), dtype=wanted, device="cpu"), like.device)
    return torch.as_tensor(shareable(value), dtype=wanted, device=like.device)


def full(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    return torch.full(tuple(shape), value, dtype=like.dtype, device=like.device)


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def softplus(x: Tensor) -> Tensor:
    # The default threshold of 20 is off by 2e-9, which shows in float64.
    return torch.nn.functional.softplus(x, threshold=40)


def sort(x: Tensor, axis: int) -> Tensor:
    return torch.sort(x, axis).values


def argsort(x: Tensor, axis: int) -> Tensor:
    return torch.argsort(x, dim=axis, stable=True)


def flip(x: Tensor, axis: int) -> Tensor:
    return torch.flip(x, (axis,))


def matrix_transpose(x: Tensor) -> Tensor:
    return x.mT


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return torch.index_select(x, axis, indices)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return torch.gather(x, axis, indices)


def segment_sum(x: Tensor, segments: Tensor, count: int) -> Tensor:
    return x.new_zeros((count, *x.shape[1:])).index_add(0, segments, x)


def searchsorted(edges: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(edges, x.contiguous(), right=True)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


def solve(matrix: Tensor, right: Tensor) -> Any:
    # `solve_ex` does not wait on the device to learn whether the matrix was singular.
    return torch.linalg.solve_ex(matrix, right).result


def solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Any:
    return torch.linalg.solve_triangular(matrix, right, upper=upper)
