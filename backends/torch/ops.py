"""`karush.ops` for torch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import (
    Tensor, abs, acos, add, argmax, argmin, asin, asinh, atan, atan2, broadcast_to, ceil, cos, cosh, diag_embed,
    digamma, einsum, erf, erfc, exp, expm1, floor, isfinite, isnan, lgamma, log, log1p, log_softmax, logaddexp,
    logical_and, logical_not, logical_or, matmul, maximum, minimum, ones_like, pow, relu, reshape, round, sigmoid,
    sign, sin, sinh, softmax, split, sqrt, square, squeeze, stack, tan, tanh, tril, triu, where, xlogy, zeros_like,
)  # fmt: skip
from torch.linalg import cholesky, diagonal, eigh, inv, slogdet
from torch.nn.functional import silu
from torch.special import ndtri

from karush.backends.torch.executables import sent as _sent
from karush.core.arrays import Array

equal, cumulative_sum, stop_gradient, shape = torch.eq, torch.cumsum, torch.detach, Tensor.size
# Aliases such as `torch.multiply` lack some batching rules.
multiply, divide, subtract, not_equal, clip = torch.mul, torch.div, torch.sub, torch.ne, torch.clamp
expand_dims, permute_dims, unstack, concat = torch.unsqueeze, torch.permute, torch.unbind, torch.cat


def _reduction(function: Any) -> Any:
    return lambda x, axis, keepdims: function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)


sum, mean, max, min = map(_reduction, (torch.sum, torch.mean, torch.amax, torch.amin))
any, all, logsumexp = map(_reduction, (torch.any, torch.all, torch.logsumexp))


def prod(x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    for each in sorted((each % x.ndim for each in axes), reverse=True):
        x = torch.prod(x, each, keepdims)
    return x


def dtype(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def to_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)


def from_host(value: Any) -> Any:
    """torch shares memory only with arrays that are writable and have no negative stride."""
    shareable = not isinstance(value, np.ndarray) or (value.flags.writeable and value.flags.c_contiguous)
    return value if shareable else np.array(value, order="C")


def asarray(value: Any, like: Tensor, name: str | None) -> Tensor:
    wanted = getattr(torch, name) if name else like.dtype
    if type(value) is np.ndarray and value.dtype.kind == "f" and like.is_cpu:
        value = torch.from_numpy(from_host(value))
    if isinstance(value, Tensor):
        return value if value.dtype is wanted and value.device == like.device else value.to(like.device, wanted)
    if like.is_cuda:
        return _sent(torch.as_tensor(from_host(value), dtype=wanted, device="cpu"), like.device)
    return torch.as_tensor(from_host(value), dtype=wanted, device=like.device)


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
