"""Arithmetic for Numba on 64 bytes of floats, which are worked on at once in vector registers.

Arithmetic, comparisons, `abs`, `ops.where` and `ops.sqrt` act on every lane, and a plain number beside lanes takes
their precision. So a formula written for tensors compiles as it is, to vector code on any processor.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from karush.core import ops
from karush.core.arrays import Array
from karush.toolkit.jit.compiling import CACHE_LINE, Vector, aligned, cached, in_each_lane, shuffle, spread

Function = TypeVar("Function")

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "arcp"}}
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    return cached(function, _OPTIONS)


def inlined(function: Function) -> Function:
    """Let kernels call a plain function."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def empty_panels(panels: int, rows: int, dtype: "np.dtype[Any]") -> Array:
    """An array of the shape (panels, rows, lanes), in which each set of lanes is one line of the cache."""
    return aligned((panels, rows, CACHE_LINE // dtype.itemsize), dtype)


def to_panels(matrix: Array) -> Array:
    """Cut a matrix into panels of as many columns as there are lanes. The last is filled up with zeros."""
    panels = empty_panels(-(-matrix.shape[1] * matrix.itemsize // CACHE_LINE), len(matrix), matrix.dtype)
    (whole, rest), lanes = divmod(matrix.shape[1], panels.shape[2]), panels.shape[2]
    panels[:whole] = matrix[:, : whole * lanes].reshape(len(matrix), whole, lanes).swapaxes(0, 1)
    if rest:
        panels[whole, :, :rest], panels[whole, :, rest:] = matrix[:, -rest:], 0
    return panels


def from_panels(panels: Array, columns: int) -> Array:
    count, rows, lanes = panels.shape
    return panels.swapaxes(0, 1).reshape(rows, count * lanes)[:, :columns]


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return spread(builder, context.cast(builder, value, given, kind.dtype), kind.count)


def _define(function: Any, emit: Callable[..., Any], *signatures: tuple[Any, ...], mask: bool = False) -> None:
    """Make `function` compile to what `emit` builds from vectors, if any argument is lanes."""

    def result(*kinds: Any) -> Vector | None:
        return next((Vector(kind.dtype, mask=mask) for kind in kinds if isinstance(kind, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = Vector(signature.return_type.dtype)
        return emit(builder, *map(partial(_as_lanes, context, builder, kind=kind), values, signature.args))

    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda _: typers[len(signatures[0]) - 1])
    for signature in signatures:
        lower_builtin(function, *signature)(lower)


def _compare(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.fcmp_ordered(sign, a, b)


_PAIRS = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), getattr(ir.IRBuilder, _instruction), *_PAIRS)
for _name, _sign in {"lt": "<", "le": "<=", "eq": "==", "gt": ">"}.items():
    _define(getattr(operator, _name), partial(_compare, _sign), *_PAIRS, mask=True)
_define(operator.neg, ir.IRBuilder.fneg, (Vector,))
_define(abs, partial(in_each_lane, "fabs"), (Vector,))
_define(ops.sqrt, partial(in_each_lane, "sqrt"), (Vector,))
_define(ops.where, ir.IRBuilder.select, (Vector, types.Any, types.Any))


def _address(context: Any, builder: Any, kind: Any, panels: Any, panel: Any, row: Any) -> Any:
    array = context.make_array(kind)(context, builder, panels)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, [panel, row, row.type(0)])
    return builder.bitcast(pointer, Vector(kind.dtype).vector.as_pointer())


@_intrinsic
def load(_: Any, panels: Any, panel: Any, row: Any) -> Any:
    """`panels[panel, row]` as lanes. As everywhere in Numba, the indices are not checked."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, panels, *values[:3]), align=1)

    return Vector(panels.dtype)(panels, types.intp, types.intp), lower


@_intrinsic
def store(_: Any, panels: Any, panel: Any, row: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, panels, *values[:3]), align=1)

    return types.void(panels, types.intp, types.intp, Vector(panels.dtype)), lower


@_intrinsic
def filled(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the dtype of an array or of other lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_lanes(context, builder, values[1], value, signature.return_type)

    return Vector(like.dtype)(like, value), lower


@_intrinsic
def lane_sum(_: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = values[0]
        for bit in range(lanes.count.bit_length() - 1):
            total = builder.fadd(total, shuffle(builder, total, total, [at ^ 1 << bit for at in range(lanes.count)]))
        return builder.extract_element(total, ir.IntType(32)(0))

    return lanes.dtype(lanes), lower


@_intrinsic
def transpose_square(_: Any, source: Any, panel: Any, row: Any, target: Any, to_panel: Any, to_row: Any) -> Any:
    """Copy as many rows as there are lanes, with rows and lanes swapped. The last row stands in for any beyond it."""
    count = Vector(source.dtype).count

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def address(array: int, step: int) -> Any:
            rows = builder.extract_value(context.make_array(source)(context, builder, values[array]).shape, 1)
            wanted, last = builder.add(values[array + 2], rows.type(step)), builder.sub(rows, rows.type(1))
            place = builder.select(builder.icmp_signed("<", wanted, last), wanted, last)
            return _address(context, builder, source, values[array], values[array + 1], place)

        square = [builder.load(address(0, step), align=1) for step in range(count)]
        for bit in range(count.bit_length() - 1):
            square = [_swap_blocks(builder, square, step, 1 << bit) for step in range(count)]
        for step, lanes in enumerate(square):
            builder.store(lanes, address(3, step), align=1)

    return types.void(source, types.intp, types.intp, source, types.intp, types.intp), lower


def _swap_blocks(builder: Any, square: list[Any], row: int, size: int) -> Any:
    """A row of `square`, once its blocks of this `size` have changed places across the diagonal in pairs."""
    count = len(square)
    picks = [lane if (lane ^ row) & size == 0 else count + (lane ^ size) for lane in range(count)]
    return shuffle(builder, square[row], square[row ^ size], picks)
