"""A Numba type for 64 bytes of floats that are worked on at once, in vector registers.

Arithmetic, comparisons, `abs`, `ops.where` and `ops.sqrt` act on every lane, and a plain number beside lanes takes
their precision. So a formula written for tensors compiles as it is, to vector code on any processor.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from karush.core import ops
from karush.core.arrays import Array

Function = TypeVar("Function")

BYTES = 64
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "arcp"}}
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep it on disk."""
    try:
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # There is no folder that can hold the cache.
        return numba.njit(function, nogil=True, **_OPTIONS)


def inlined(function: Function) -> Function:
    """Let kernels call a plain function."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def empty_panels(panels: int, rows: int, dtype: "np.dtype[Any]") -> Array:
    """An array of the shape (panels, rows, lanes), in which each set of lanes is one line of the cache."""
    memory = np.empty((panels * rows + 1) * BYTES, np.uint8)
    skipped = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % BYTES
    return np.ndarray((panels, rows, BYTES // dtype.itemsize), dtype, memory, skipped)


def to_panels(matrix: Array) -> Array:
    """Cut a matrix into panels of as many columns as there are lanes. The last is filled up with zeros."""
    panels = empty_panels(-(-matrix.shape[1] * matrix.itemsize // BYTES), len(matrix), matrix.dtype)
    (whole, rest), lanes = divmod(matrix.shape[1], panels.shape[2]), panels.shape[2]
    panels[:whole] = matrix[:, : whole * lanes].reshape(len(matrix), whole, lanes).swapaxes(0, 1)
    if rest:
        panels[whole, :, :rest], panels[whole, :, rest:] = matrix[:, -rest:], 0
    return panels


def from_panels(panels: Array, columns: int) -> Array:
    count, rows, lanes = panels.shape
    return panels.swapaxes(0, 1).reshape(rows, count * lanes)[:, :columns]


class _Lanes(types.Type):
    """Floats of this `dtype`, or a `mask` with a truth value for each of them."""

    def __init__(self, dtype: Any, mask: bool = False) -> None:
        self.dtype, self.mask, self.count = dtype, mask, 8 * BYTES // dtype.bitwidth
        super().__init__(f"{'Mask' if mask else 'Lanes'}({dtype})")

    @property
    def vector(self) -> Any:
        element = ir.IntType(1) if self.mask else ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return ir.VectorType(element, self.count)


register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, kind: _Lanes) -> Any:
    if isinstance(given, _Lanes):
        return value
    one = builder.insert_element(kind.vector(None), context.cast(builder, value, given, kind.dtype), ir.IntType(32)(0))
    return _shuffle(builder, one, one, [0] * kind.count)


def _define(function: Any, emit: Callable[..., Any], *signatures: tuple[Any, ...], mask: bool = False) -> None:
    """Make `function` compile to what `emit` builds from vectors, if any argument is lanes."""

    def result(*kinds: Any) -> _Lanes | None:
        return next((_Lanes(kind.dtype, mask) for kind in kinds if isinstance(kind, _Lanes)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _Lanes(signature.return_type.dtype)
        return emit(builder, *map(partial(_as_lanes, context, builder, kind=kind), values, signature.args))

    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda _: typers[len(signatures[0]) - 1])
    for signature in signatures:
        lower_builtin(function, *signature)(lower)


def _call(name: str, builder: Any, value: Any) -> Any:
    suffix = f"v{value.type.count}f{8 * BYTES // value.type.count}"
    kind = ir.FunctionType(value.type, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}"), [value])


def _compare(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.fcmp_ordered(sign, a, b)


_PAIRS = (_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), getattr(ir.IRBuilder, _instruction), *_PAIRS)
for _name, _sign in {"lt": "<", "le": "<=", "eq": "==", "gt": ">"}.items():
    _define(getattr(operator, _name), partial(_compare, _sign), *_PAIRS, mask=True)
_define(operator.neg, ir.IRBuilder.fneg, (_Lanes,))
_define(abs, partial(_call, "fabs"), (_Lanes,))
_define(ops.sqrt, partial(_call, "sqrt"), (_Lanes,))
_define(ops.where, ir.IRBuilder.select, (_Lanes, types.Any, types.Any))


def _address(context: Any, builder: Any, kind: Any, panels: Any, panel: Any, row: Any) -> Any:
    array = context.make_array(kind)(context, builder, panels)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, [panel, row, row.type(0)])
    return builder.bitcast(pointer, _Lanes(kind.dtype).vector.as_pointer())


@_intrinsic
def load(_: Any, panels: Any, panel: Any, row: Any) -> Any:
    """`panels[panel, row]` as lanes. As everywhere in Numba, the indices are not checked."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, panels, *values[:3]), align=1)

    return _Lanes(panels.dtype)(panels, types.intp, types.intp), lower


@_intrinsic
def store(_: Any, panels: Any, panel: Any, row: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, panels, *values[:3]), align=1)

    return types.void(panels, types.intp, types.intp, _Lanes(panels.dtype)), lower


@_intrinsic
def filled(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the dtype of an array or of other lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_lanes(context, builder, values[1], value, signature.return_type)

    return _Lanes(like.dtype)(like, value), lower


@_intrinsic
def lane_sum(_: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = values[0]
        for bit in range(lanes.count.bit_length() - 1):
            total = builder.fadd(total, _shuffle(builder, total, total, [at ^ 1 << bit for at in range(lanes.count)]))
        return builder.extract_element(total, ir.IntType(32)(0))

    return lanes.dtype(lanes), lower


@_intrinsic
def transpose_square(_: Any, source: Any, panel: Any, row: Any, target: Any, to_panel: Any, to_row: Any) -> Any:
    """Copy as many rows as there are lanes, with rows and lanes swapped. The last row stands in for any beyond it."""
    count = _Lanes(source.dtype).count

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
    return _shuffle(builder, square[row], square[row ^ size], picks)


def _shuffle(builder: Any, one: Any, other: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(picks))(picks))
