"""What the Numba kernels of flows and nodes share: their cache, their memory and their vector type."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from karush.core.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])

CACHE_LINE = 64


def cached(function: Function, options: dict[str, Any]) -> Function:
    """Compile on first use, and keep the result on disk."""
    try:
        return cast("Function", numba.njit(function, cache=True, nogil=True, **options))
    except RuntimeError:  # No folder can hold the cache.
        return cast("Function", numba.njit(function, nogil=True, **options))


def aligned(shape: Sequence[int], dtype: "np.dtype[Any]", make: Callable[..., Array] = np.empty) -> Array:
    """An array that begins on a line of the cache."""
    memory = make(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE)


class Vector(types.Type):
    """`count` floats in vector registers, by default a line of the cache, or a `mask` with a truth value for each."""

    def __init__(self, dtype: Any, count: int | None = None, mask: bool = False) -> None:
        self.dtype, self.count, self.mask = dtype, count or 8 * CACHE_LINE // dtype.bitwidth, mask
        super().__init__(f"{'Mask' if mask else 'Vector'}({dtype}, {self.count})")

    @property
    def vector(self) -> Any:
        element = ir.IntType(1) if self.mask else ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return ir.VectorType(element, self.count)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def in_each_lane(name: str, builder: Any, *vectors: Any) -> Any:
    kind = vectors[0].type
    return call_llvm(builder, f"{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *vectors)


def shuffle(builder: Any, first: Any, second: Any, places: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(places))(list(places)))


def spread(builder: Any, x: Any, count: int) -> Any:
    """A number in every lane. A vector stays as it is."""
    if isinstance(x.type, ir.VectorType):
        return x
    first = builder.insert_element(ir.VectorType(x.type, count)(ir.Undefined), x, ir.IntType(32)(0))
    return shuffle(builder, first, first, [0] * count)
