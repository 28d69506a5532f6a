"""Array operations with array-API names, for torch, TensorFlow and NumPy alike.

Each one runs on the framework of its arguments. Numbers and NumPy arrays beside a tensor take that tensor's dtype and
device. Dtypes are named by strings. A backend supplies the operations as a `karush.core.ops_protocol.Ops`.

Example:
    >>> import numpy as np
    >>> from karush import ops
    >>> ops.softmax(ops.log(np.array([1.0, 3.0]))).round(2).tolist()
    [0.25, 0.75]
"""

from karush.core.arrays import Axes  # noqa: I001
from karush.core.ops.conversion import asarray, astype, dtype, floating, is_tensor, shape, to_numpy
from karush.core.ops.creation import (
    arange, eye, full, ones, ones_like, stop_gradient, zeros, zeros_like,
)  # fmt: skip
from karush.core.ops.elementwise import (
    abs, acos, add, asin, asinh, atan, atan2, ceil, clip, cos, cosh, digamma, divide, equal, erf, erfc, exp, expm1,
    floor, isfinite, isnan, lgamma, log, log1p, logaddexp, logical_and, logical_not, logical_or, maximum, minimum,
    multiply, ndtri, not_equal, pow, relu, round, sigmoid, sign, silu, sin, sinh, softplus, sqrt, square, subtract,
    tan, tanh, where, xlogy,
)  # fmt: skip
from karush.core.ops.linalg import (
    cholesky, diag_embed, diagonal, eigh, einsum, inv, linear, matmul, matrix_transpose, slogdet, solve,
    solve_triangular, tril, triu, vecdot, vector_norm,
)  # fmt: skip
from karush.core.ops.manipulation import (
    broadcast_to, concat, expand_dims, flip, permute_dims, reshape, split, squeeze, stack, take, take_along_axis,
    unstack,
)  # fmt: skip
from karush.core.ops.reductions import (
    all, any, argmax, argmin, argsort, cumulative_sum, log_softmax, logsumexp, max, mean, min, prod, searchsorted,
    segment_sum, softmax, sort, sum,
)  # fmt: skip

__all__ = [
    "Axes",
    "abs", "acos", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype",
    "atan", "atan2", "broadcast_to", "ceil", "cholesky", "clip", "concat", "cos", "cosh", "cumulative_sum",
    "diag_embed", "diagonal", "digamma", "divide", "dtype", "eigh", "einsum", "equal", "erf", "erfc", "exp",
    "expand_dims", "expm1", "eye", "flip", "floating", "floor", "full", "inv", "is_tensor", "isfinite", "isnan",
    "lgamma", "linear", "log", "log1p", "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "multiply", "ndtri",
    "not_equal", "ones", "ones_like", "permute_dims", "pow", "prod", "relu", "reshape", "round", "searchsorted",
    "segment_sum", "shape", "sigmoid", "sign", "silu", "sin", "sinh", "slogdet", "softmax", "softplus", "solve",
    "solve_triangular", "sort", "split", "sqrt", "square", "squeeze", "stack", "stop_gradient", "subtract", "sum",
    "take", "take_along_axis", "tan", "tanh", "to_numpy", "tril", "triu", "unstack", "vecdot", "vector_norm", "where",
    "xlogy", "zeros", "zeros_like",
]  # fmt: skip
