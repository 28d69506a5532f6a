"""SIMD across a batch: a kernel works on a cache line of samples at once, 16 in float32 or 8 in float64.

Arithmetic, comparisons, `abs`, `ops.where` and `ops.sqrt` act on each element of a vector, and a plain number beside
a vector takes its precision. So a formula written for tensors compiles as it is, to vector code on any processor.

The data are *packed*, as in a BLAS kernel: a matrix of shape (features, samples) is cut into groups of `width` samples
and held as (groups, features, width), so that one feature of one group is one vector. This layout is also known as an
array of structures of arrays.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, register_jitable, type_callable

from karush.core import ops
from karush.core.arrays import Array
from karush.toolkit.jit.cache import compile_with_cache
from karush.toolkit.jit.kernels import CACHE_LINE, Function, allocate_aligned
from karush.toolkit.jit.llvm import (
    Builder,
    Context,
    NumbaType,
    Value,
    Vector,
    broadcast,
    call_elementwise,
    intrinsic,
    shuffle,
)

__all__ = [
    "empty_packed",
    "full_like",
    "load",
    "pack",
    "reduce_sum",
    "store",
    "transpose_square",
    "unpack",
    "vector_inlined",
    "vector_kernel",
]

_OPTIONS = {"no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy", "fastmath": {"contract", "arcp"}}
"""Leaving out a wrapper for C and the counting of references makes compiling a fifth quicker."""


def vector_kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it. Unlike a `kernel`, it is never interpreted.

    It may divide by reciprocals, keeps the order of sums, and may not allocate.
    """
    return compile_with_cache(function, _OPTIONS)


def vector_inlined(function: Function) -> Function:
    """Let vector kernels call a plain function, which Python can still call on tensors."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def empty_packed(groups: int, features: int, dtype: np.dtype[np.generic]) -> Array:
    """An uninitialised array of shape (groups, features, width), in which each vector is one cache line."""
    return allocate_aligned((groups, features, CACHE_LINE // dtype.itemsize), dtype)


def pack(matrix: Array) -> Array:
    """Pack a matrix for vector kernels.

    Args:
        matrix: Shape (features, samples), in float32 or float64.

    Returns:
        Shape (groups, features, width). The last group is filled up with zeros.

    Example:
        >>> import numpy as np
        >>> from karush.toolkit.jit.vector_math import pack, unpack
        >>> packed = pack(np.ones((3, 10)))
        >>> packed.shape, unpack(packed, 10).shape
        ((2, 3, 8), (3, 10))
    """
    features, samples = matrix.shape
    width = CACHE_LINE // matrix.itemsize
    packed = empty_packed(math.ceil(samples / width), features, matrix.dtype)
    whole, rest = divmod(samples, width)
    packed[:whole] = matrix[:, : whole * width].reshape(features, whole, width).swapaxes(0, 1)
    if rest:
        packed[whole, :, :rest] = matrix[:, -rest:]
        packed[whole, :, rest:] = 0
    return packed


def unpack(packed: Array, samples: int) -> Array:
    """The matrix of shape (features, samples) that `pack` was given."""
    groups, features, width = packed.shape
    return packed.swapaxes(0, 1).reshape(features, groups * width)[:, :samples]


@intrinsic
def load(_: Context, packed: NumbaType, group: NumbaType, feature: NumbaType) -> object:
    """`packed[group, feature]` as a vector. As everywhere in Numba, the indices are not checked."""

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        return builder.load(_address(context, builder, packed, *arguments), align=1)

    return Vector(packed.dtype)(packed, types.intp, types.intp), emit


@intrinsic
def store(_: Context, packed: NumbaType, group: NumbaType, feature: NumbaType, vector: NumbaType) -> object:
    """`packed[group, feature] = vector`."""

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> None:
        builder.store(arguments[3], _address(context, builder, packed, *arguments[:3]), align=1)

    return types.void(packed, types.intp, types.intp, Vector(packed.dtype)), emit


@intrinsic
def full_like(_: Context, like: NumbaType, value: NumbaType) -> object:
    """A vector of copies of `value`, in the dtype of an array or of another vector."""

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        return _as_vector(context, builder, arguments[1], value, signature.return_type)

    return Vector(like.dtype)(like, value), emit


@intrinsic
def reduce_sum(_: Context, vector: NumbaType) -> object:
    """The sum of a vector's elements."""

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        sums = arguments[0]
        for distance in _powers_of_two_below(vector.count):
            partners = [index ^ distance for index in range(vector.count)]
            sums = builder.fadd(sums, shuffle(builder, sums, sums, partners))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return vector.dtype(vector), emit


@intrinsic
def transpose_square(
    _: Context,
    source: NumbaType,
    source_group: NumbaType,
    source_feature: NumbaType,
    target: NumbaType,
    target_group: NumbaType,
    target_feature: NumbaType,
) -> object:
    """Copy `width` vectors as a square matrix, transposed. An array's last feature stands in for any beyond it."""
    width = Vector(source.dtype).count

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> None:
        def address(array: Value, group: Value, first: Value, offset: int) -> Value:
            features = builder.extract_value(context.make_array(source)(context, builder, array).shape, 1)
            wanted = builder.add(first, features.type(offset))
            last = builder.sub(features, features.type(1))
            feature = builder.select(builder.icmp_signed("<", wanted, last), wanted, last)
            return _address(context, builder, source, array, group, feature)

        square = [builder.load(address(arguments[0], arguments[1], arguments[2], row), align=1) for row in range(width)]
        for size in _powers_of_two_below(width):
            square = [_swap_blocks(builder, square, row, size) for row in range(width)]
        for row, vector in enumerate(square):
            builder.store(vector, address(arguments[3], arguments[4], arguments[5], row), align=1)

    return types.void(source, types.intp, types.intp, source, types.intp, types.intp), emit


def _swap_blocks(builder: Builder, square: Sequence[Value], row: int, size: int) -> Value:
    """A row of `square`, once its blocks of this `size` have changed places across the diagonal in pairs."""
    width = len(square)
    indices = [column if (column ^ row) & size == 0 else width + (column ^ size) for column in range(width)]
    return shuffle(builder, square[row], square[row ^ size], indices)


def _powers_of_two_below(limit: int) -> list[int]:
    return [2**power for power in range(limit.bit_length() - 1)]


def _address(context: Context, builder: Builder, kind: NumbaType, packed: Value, group: Value, feature: Value) -> Value:
    array = context.make_array(kind)(context, builder, packed)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, [group, feature, feature.type(0)])
    return builder.bitcast(pointer, Vector(kind.dtype).llvm_type.as_pointer())


def _as_vector(context: Context, builder: Builder, value: Value, kind: NumbaType, wanted: Vector) -> Value:
    if isinstance(kind, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, kind, wanted.dtype), wanted.count)


def _define_elementwise(
    function: Callable[..., Any], instruction: Callable[..., Value], *signatures: tuple[object, ...], mask: bool = False
) -> None:
    """Make `function` compile to `instruction(builder, *vectors)` whenever one of its arguments is a vector."""

    def result_type(*kinds: NumbaType) -> Vector | None:
        return next((Vector(kind.dtype, mask=mask) for kind in kinds if isinstance(kind, Vector)), None)

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        wanted = Vector(signature.return_type.dtype)
        pairs = zip(arguments, signature.args, strict=True)
        return instruction(builder, *(_as_vector(context, builder, value, kind, wanted) for value, kind in pairs))

    # Numba reads the number of arguments from the typer's own signature.
    typers = {1: lambda a: result_type(a), 2: lambda a, b: result_type(a, b), 3: lambda a, b, c: result_type(a, b, c)}
    type_callable(function)(lambda _: typers[len(signatures[0])])
    for signature in signatures:
        lower_builtin(function, *signature)(emit)


def _compare(sign: str, builder: Builder, a: Value, b: Value) -> Value:
    return builder.fcmp_ordered(sign, a, b)


def _define_operators() -> None:
    binary = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for plain, in_place, instruction in [
        (operator.add, operator.iadd, ir.IRBuilder.fadd),
        (operator.sub, operator.isub, ir.IRBuilder.fsub),
        (operator.mul, operator.imul, ir.IRBuilder.fmul),
        (operator.truediv, operator.itruediv, ir.IRBuilder.fdiv),
    ]:
        _define_elementwise(plain, instruction, *binary)
        _define_elementwise(in_place, instruction, *binary)
    for comparison, sign in [(operator.lt, "<"), (operator.le, "<="), (operator.eq, "=="), (operator.gt, ">")]:
        _define_elementwise(comparison, partial(_compare, sign), *binary, mask=True)
    _define_elementwise(operator.neg, ir.IRBuilder.fneg, (Vector,))
    _define_elementwise(abs, partial(call_elementwise, "fabs"), (Vector,))
    _define_elementwise(ops.sqrt, partial(call_elementwise, "sqrt"), (Vector,))
    _define_elementwise(ops.where, ir.IRBuilder.select, (Vector, types.Any, types.Any))


_define_operators()
