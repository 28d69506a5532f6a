"""Array operations with array-API names, for torch, TensorFlow and NumPy alike.

Each one runs on the framework of its arguments. Numbers and NumPy arrays beside a tensor take that tensor's
dtype and device. Dtypes are named by strings.
"""

import builtins
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias

from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of, get_backend

Axes: TypeAlias = int | tuple[int, ...] | None

_NUMPY = "karush.core.numpy_ops"
_WIDTHS = {"bool": 0, "int32": 2, "int64": 3, "bfloat16": 4, "float16": 4, "float32": 5, "float64": 6}
_NARROWEST_FLOAT = 4
_namespaces: dict[type, ModuleType] = {}


def _of(x: Tensor) -> Any:
    kind = type(x)
    if kind not in _namespaces:
        backend = backend_of(x)
        _namespaces[kind] = backend.ops if backend else importlib.import_module(_NUMPY)
    return _namespaces[kind]


def is_tensor(x: object) -> bool:
    """Whether `x` belongs to a framework, and not to NumPy or Python."""
    return bool(_of(x).__name__ != _NUMPY)


def _alike(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """The values in one framework and dtype: that of the widest tensor, unless it would round a float."""
    if len({(_of(value), getattr(value, "dtype", None)) for value in values}) == 1:
        return values
    tensors = [value for value in values if is_tensor(value)]
    if not tensors:
        return values
    like = builtins.max(tensors, key=_width)
    rounds = _width(like) < _NARROWEST_FLOAT <= builtins.max(map(_width, values))
    return [asarray(value, like, "float64" if rounds else None) for value in values]


def _width(x: Tensor) -> int:
    return _WIDTHS.get(dtype(x), 1)


def asarray(value: Any, like: Tensor, dtype: str | None = None) -> Tensor:
    """`value` in the framework, on the device and (unless given) in the dtype of `like`. Differentiable."""
    if _of(value) is not _of(like) and is_tensor(value):
        if is_tensor(like):
            get_backend(value, like)  # Refuses two frameworks.
        value = to_numpy(value)
    return _of(like).asarray(value, like, dtype)


def floating(x: Tensor) -> Tensor:
    """`x`, as float32 if it holds integers or booleans."""
    return x if _width(x) >= _NARROWEST_FLOAT else astype(x, "float32")


def to_numpy(x: Tensor) -> Array:
    """The values of `x`, which may share its memory."""
    array: Array = _of(x).to_numpy(x)
    return array


def dtype(x: Tensor) -> str:
    return str(_of(x).dtype(x))


def shape(x: Tensor) -> tuple[Any, ...]:
    """The shape. In a TensorFlow trace, a length that is not yet known is a tensor."""
    return tuple(_of(x).shape(x))


class _Reduction(Protocol):
    def __call__(self, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor: ...


class _Along(Protocol):
    def __call__(self, x: Tensor, axis: int = -1) -> Tensor: ...


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(_of(x), name)(x)


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def operation(a: Tensor, b: Tensor) -> Tensor:
        if type(a) is not type(b) or getattr(a, "dtype", None) != getattr(b, "dtype", None):
            a, b = _alike((a, b))
        return getattr(_of(a), name)(a, b)

    return operation


def _reduction(name: str) -> _Reduction:
    return lambda x, axis=None, keepdims=False: getattr(_of(x), name)(x, axis, keepdims)


def _along(name: str) -> _Along:
    return lambda x, axis=-1: getattr(_of(x), name)(x, axis)


abs, sign, floor, ceil, round = map(_unary, ("abs", "sign", "floor", "ceil", "round"))
exp, expm1, log, log1p, sqrt, square = map(_unary, ("exp", "expm1", "log", "log1p", "sqrt", "square"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh = map(_unary, ("sinh", "cosh", "tanh", "asinh"))
sigmoid, softplus, relu, silu = map(_unary, ("sigmoid", "softplus", "relu", "silu"))
lgamma, digamma, erf, erfc, ndtri = map(_unary, ("lgamma", "digamma", "erf", "erfc", "ndtri"))
isfinite, isnan, logical_not = map(_unary, ("isfinite", "isnan", "logical_not"))
zeros_like, ones_like, stop_gradient = map(_unary, ("zeros_like", "ones_like", "stop_gradient"))
maximum, minimum, pow, atan2 = map(_binary, ("maximum", "minimum", "pow", "atan2"))
logaddexp, xlogy, equal, not_equal = map(_binary, ("logaddexp", "xlogy", "equal", "not_equal"))
add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
logical_and, logical_or = map(_binary, ("logical_and", "logical_or"))

sum, mean, max, min, logsumexp = map(_reduction, ("sum", "mean", "max", "min", "logsumexp"))
prod, any, all = map(_reduction, ("prod", "any", "all"))
argmax, argmin, sort, argsort, flip = map(_along, ("argmax", "argmin", "sort", "argsort", "flip"))
softmax, log_softmax, cumulative_sum = map(_along, ("softmax", "log_softmax", "cumulative_sum"))
expand_dims, squeeze = map(_along, ("expand_dims", "squeeze"))

# These act on the last two axes. `matmul` takes vectors too, and `solve` takes only matrices.
matrix_transpose, diagonal, tril, triu = map(_unary, ("matrix_transpose", "diagonal", "tril", "triu"))
inv, cholesky, eigh, slogdet = map(_unary, ("inv", "cholesky", "eigh", "slogdet"))
matmul, solve = map(_binary, ("matmul", "solve"))
diag_embed = _unary("diag_embed")


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` where `condition` holds, else `b`. A NaN derivative leaks from either, so make both finite."""
    if is_tensor(condition) and not is_tensor(a) and not is_tensor(b):
        a = asarray(a, condition, "float64")
    a, b = _alike((a, b))
    return _of(a).where(condition if _of(condition) is _of(a) else asarray(condition, a, "bool"), a, b)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else _of(x).clip(x, min, max)


def astype(x: Tensor, dtype: str) -> Tensor:
    return _of(x).asarray(x, x, dtype)


def full(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    return _of(like).full(shape, value, like)


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return full(shape, 0, like)


def ones(shape: Sequence[int], like: Tensor) -> Tensor:
    return full(shape, 1, like)


def arange(count: int, like: Tensor) -> Tensor:
    return _of(like).arange(count, like)


def eye(size: int, like: Tensor) -> Tensor:
    return diag_embed(ones((size,), like))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _of(x).reshape(x, shape)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _of(x).broadcast_to(x, shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _of(x).permute_dims(x, axes)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = _alike(parts)
    return _of(parts[0]).concat(parts, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = _alike(parts)
    return _of(parts[0]).stack(parts, axis)


def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    return list(_of(x).unstack(x, axis))


def split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return list(_of(x).split(x, list(sizes), axis))


def _indices(indices: Tensor, x: Tensor) -> Tensor:
    return indices if _of(indices) is _of(x) else asarray(indices, x, "int64")


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` at a vector of non-negative indices."""
    return _of(x).take(x, _indices(indices, x), axis)


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """`indices` has the shape of `x` on every axis but `axis`."""
    return _of(x).take_along_axis(x, _indices(indices, x), axis)


def segment_sum(x: Tensor, segments: Tensor, count: int) -> Tensor:
    """Sum the rows of `x` into `count` rows, each into the one that `segments` gives."""
    return _of(x).segment_sum(x, _indices(segments, x), count)


def searchsorted(edges: Tensor, x: Tensor) -> Tensor:
    """How many entries of the sorted vector `edges` are at most each entry of `x`."""
    return _of(x).searchsorted(asarray(edges, x), x)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x @ weight + bias` for matrices, fused where the framework can."""
    return _of(x).linear(x, weight, bias)


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    alike = _alike(operands)
    return _of(alike[0]).einsum(subscripts, *alike)


def solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    return _of(matrix).solve_triangular(matrix, right, upper)


def vecdot(a: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    return sum(multiply(a, b), axis)


def vector_norm(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sqrt(sum(square(x), axis, keepdims))
