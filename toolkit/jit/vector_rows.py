"""A few float64 numbers in one vector register, for Numba.

LLVM vectorises a loop sixteen entries at a time and does the rest one by one, which in a small matrix is all of it.
These loads and stores end at any entry. They take contiguous vectors only, and touch nothing from `stop` on.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from karush.toolkit.jit.compiling import Vector, call_llvm, in_each_lane, shuffle, spread

WIDTH, WIDE = 4, 16

_DOUBLE, _INDEX, _SMALL = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_CONTIGUOUS = types.Array(types.float64, 1, "C"), types.Array(types.float64, 1, "C", readonly=True)


def _lanes(width: int) -> Vector:
    return Vector(types.float64, width)


def _span(context: Any, builder: Any, kind: Any, vector: Any, start: Any, stop: Any, width: int) -> tuple[Any, ...]:
    """The address of some lanes, whether they all lie before `stop`, and which of them do."""
    address = builder.gep(context.make_array(kind)(context, builder, vector).data, [start])
    left = builder.sub(stop, start)
    mask = builder.icmp_signed("<", ir.VectorType(_INDEX, width)(list(range(width))), spread(builder, left, width))
    whole = builder.icmp_signed(">=", left, _INDEX(width))
    return builder.bitcast(address, ir.VectorType(_DOUBLE, width).as_pointer()), whole, mask


def _loader(width: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, whole, mask = _span(context, builder, signature.args[0], *arguments, width)  # type: ignore[call-arg]
        kind = ir.VectorType(_DOUBLE, width)
        result = cgutils.alloca_once(builder, kind)
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(builder.load(address, align=8), result)
            with masked:
                name = f"masked.load.v{width}f64.p0"
                builder.store(call_llvm(builder, name, kind, address, _SMALL(8), mask, kind(None)), result)
        return builder.load(result)

    def load(_: Any, vector: Any, start: Any, stop: Any) -> Any:
        """The entries from `start`, with zeros for those from `stop` on."""
        return (_lanes(width)(vector, types.int64, types.int64), generate) if vector in _CONTIGUOUS else None

    return intrinsic(load)


load, load_wide = _loader(WIDTH), _loader(WIDE)


def _store(_: Any, vector: Any, start: Any, stop: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, first, last, values = arguments
        # A masked store is slow on some processors, so at most one register takes it.
        for offset in range(0, lanes.count, WIDTH):
            part, at = (
                shuffle(builder, values, values, range(offset, offset + WIDTH)),
                builder.add(first, _INDEX(offset)),
            )
            address, whole, mask = _span(context, builder, vector, array, at, last, WIDTH)
            with builder.if_else(whole) as (plain, masked):
                with plain:
                    builder.store(part, address, align=8)
                with masked, builder.if_then(builder.icmp_signed("<", at, last)):
                    call_llvm(builder, f"masked.store.v{WIDTH}f64.p0", ir.VoidType(), part, address, _SMALL(8), mask)

    return (types.void(vector, types.int64, types.int64, lanes), generate) if vector == _CONTIGUOUS[0] else None


def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c. A number stands for itself in every lane."""
    lanes = next(each for each in (a, b, c) if isinstance(each, Vector))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return in_each_lane("fmuladd", builder, *(spread(builder, x, lanes.count) for x in arguments))

    return lanes(*(each if each == lanes else types.float64 for each in (a, b, c))), generate


def _zeros(_: Any) -> Any:
    return _lanes(WIDTH)(), lambda *_: ir.VectorType(_DOUBLE, WIDTH)(None)


def _absolute(_: Any, lanes: Any) -> Any:
    return lanes(lanes), lambda _, builder, __, x: in_each_lane("fabs", builder, *x)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _greater(_: Any, a: Any, b: Any) -> Any:
    """In each lane, a if it is above b, and otherwise b."""
    return a(a, a), lambda _, builder, __, pair: _larger(builder, *pair)


def _add_neighbours(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(shuffle(builder, a, b, (0, 4, 2, 6)), shuffle(builder, a, b, (1, 5, 3, 7)))


def _reduction(combine: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = arguments[0]
        halves = combine(builder, shuffle(builder, x, x, (0, 1)), shuffle(builder, x, x, (2, 3)))
        return combine(builder, *(builder.extract_element(halves, _SMALL(index)) for index in (0, 1)))

    return intrinsic(lambda _, lanes: (types.float64(_lanes(WIDTH)), generate))


def _totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The total of each of the four, in one register."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = _add_neighbours(builder, *arguments[:2]), _add_neighbours(builder, *arguments[2:])
        return builder.fadd(
            shuffle(builder, first, second, (0, 1, 4, 5)), shuffle(builder, first, second, (2, 3, 6, 7))
        )

    return _lanes(WIDTH)(*[_lanes(WIDTH)] * 4), generate


store, multiply_add, zeros = map(intrinsic, (_store, _multiply_add, _zeros))
absolute, greater, totals = map(intrinsic, (_absolute, _greater, _totals))
total, greatest = _reduction(ir.IRBuilder.fadd), _reduction(_larger)
