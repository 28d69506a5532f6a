"""The machine code of the functions in `vector_rows`, which says what they do.

Each function here is a Numba intrinsic: it takes the types of its arguments, and returns a signature and a function
that emits LLVM code.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from karush.toolkit.jit.llvm import (
    Builder,
    Context,
    NumbaType,
    Value,
    Vector,
    broadcast,
    call_elementwise,
    call_intrinsic,
    intrinsic,
    shuffle,
)
from karush.toolkit.jit.vector_rows import WIDE, WIDTH

_DOUBLE = ir.DoubleType()
_INT64 = ir.IntType(64)
_INT32 = ir.IntType(32)
_ALIGNMENT = 8
_ROW = types.Array(types.float64, 1, "C")
_READ_ONLY_ROW = types.Array(types.float64, 1, "C", readonly=True)
_VECTOR = Vector(types.float64, WIDTH)


def _locate(builder: Builder, data: Value, start: Value, stop: Value, width: int) -> tuple[Value, Value, Value]:
    """The address of `width` entries, whether they all lie before `stop`, and a mask of those that do."""
    address = builder.bitcast(builder.gep(data, [start]), ir.VectorType(_DOUBLE, width).as_pointer())
    remaining = builder.sub(stop, start)
    offsets = ir.VectorType(_INT64, width)(list(range(width)))
    mask = builder.icmp_signed("<", offsets, broadcast(builder, remaining, width))
    is_whole = builder.icmp_signed(">=", remaining, _INT64(width))
    return address, is_whole, mask


def _define_load(width: int) -> Callable[..., Any]:
    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        row, start, stop = arguments
        data = context.make_array(signature.args[0])(context, builder, row).data
        address, is_whole, mask = _locate(builder, data, start, stop, width)
        kind = ir.VectorType(_DOUBLE, width)
        result = cgutils.alloca_once(builder, kind)
        with builder.if_else(is_whole) as (plain, masked):
            with plain:
                builder.store(builder.load(address, align=_ALIGNMENT), result)
            with masked:
                name = f"masked.load.v{width}f64.p0"
                loaded = call_intrinsic(builder, name, kind, address, _INT32(_ALIGNMENT), mask, kind(None))
                builder.store(loaded, result)
        return builder.load(result)

    def load(_: Context, row: NumbaType, start: NumbaType, stop: NumbaType) -> object:
        if row not in (_ROW, _READ_ONLY_ROW):
            return None
        return Vector(types.float64, width)(row, types.int64, types.int64), emit

    return intrinsic(load)


load = _define_load(WIDTH)
load_wide = _define_load(WIDE)


@intrinsic
def store(_: Context, row: NumbaType, start: NumbaType, stop: NumbaType, vector: NumbaType) -> object:
    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> None:
        array, first, last, values = arguments
        data = context.make_array(row)(context, builder, array).data
        # A masked store is slow on some processors, so at most one register takes it.
        for offset in range(0, vector.count, WIDTH):
            part = shuffle(builder, values, values, range(offset, offset + WIDTH))
            position = builder.add(first, _INT64(offset))
            address, is_whole, mask = _locate(builder, data, position, last, WIDTH)
            with builder.if_else(is_whole) as (plain, masked):
                with plain:
                    builder.store(part, address, align=_ALIGNMENT)
                with masked, builder.if_then(builder.icmp_signed("<", position, last)):
                    name = f"masked.store.v{WIDTH}f64.p0"
                    call_intrinsic(builder, name, ir.VoidType(), part, address, _INT32(_ALIGNMENT), mask)

    if row != _ROW:
        return None
    return types.void(row, types.int64, types.int64, vector), emit


@intrinsic
def multiply_add(_: Context, a: NumbaType, b: NumbaType, c: NumbaType) -> object:
    vector = next(kind for kind in (a, b, c) if isinstance(kind, Vector))

    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        return call_elementwise("fmuladd", builder, *(broadcast(builder, x, vector.count) for x in arguments))

    return vector(*(kind if kind == vector else types.float64 for kind in (a, b, c))), emit


@intrinsic
def zeros(_: Context) -> object:
    return _VECTOR(), lambda *_: ir.VectorType(_DOUBLE, WIDTH)(None)


@intrinsic
def absolute(_: Context, vector: NumbaType) -> object:
    return vector(vector), lambda _, builder, __, arguments: call_elementwise("fabs", builder, *arguments)


@intrinsic
def greater(_: Context, a: NumbaType, b: NumbaType) -> object:
    return a(a, a), lambda _, builder, __, arguments: _emit_greater(builder, *arguments)


@intrinsic
def total(_: Context, vector: NumbaType) -> object:
    return types.float64(_VECTOR), lambda _, builder, __, arguments: _reduce(ir.IRBuilder.fadd, builder, *arguments)


@intrinsic
def greatest(_: Context, vector: NumbaType) -> object:
    return types.float64(_VECTOR), lambda _, builder, __, arguments: _reduce(_emit_greater, builder, *arguments)


@intrinsic
def totals(_: Context, a: NumbaType, b: NumbaType, c: NumbaType, d: NumbaType) -> object:
    def emit(context: Context, builder: Builder, signature: NumbaType, arguments: Sequence[Value]) -> Value:
        first = _add_neighbours(builder, *arguments[:2])
        second = _add_neighbours(builder, *arguments[2:])
        low_halves = shuffle(builder, first, second, (0, 1, 4, 5))
        high_halves = shuffle(builder, first, second, (2, 3, 6, 7))
        return builder.fadd(low_halves, high_halves)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR, _VECTOR), emit


def _emit_greater(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _add_neighbours(builder: Builder, a: Value, b: Value) -> Value:
    """(a0 + a1, b0 + b1, a2 + a3, b2 + b3)."""
    return builder.fadd(shuffle(builder, a, b, (0, 4, 2, 6)), shuffle(builder, a, b, (1, 5, 3, 7)))


def _reduce(combine: Callable[[Builder, Value, Value], Value], builder: Builder, x: Value) -> Value:
    pair = combine(builder, shuffle(builder, x, x, (0, 1)), shuffle(builder, x, x, (2, 3)))
    return combine(builder, builder.extract_element(pair, _INT32(0)), builder.extract_element(pair, _INT32(1)))
