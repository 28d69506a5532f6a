"""The Numba type of a SIMD vector, and the LLVM instructions that `row_intrinsics` and `vector_math` both emit.

LLVM splits a vector into as many registers as the processor needs, so the same code serves AVX-512, AVX2 and NEON.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

from karush.toolkit.jit.kernels import CACHE_LINE

# Neither llvmlite nor Numba's internals are typed, so these names only tell the reader what is passed.
Builder = Any
Context = Any
Value = Any
"""A value in LLVM's intermediate representation."""
NumbaType = Any
intrinsic: Callable[[Callable[..., object]], Callable[..., Any]] = extending.intrinsic


class Vector(types.Type):
    """`count` floats in vector registers, by default a cache line of them. A `mask` has a truth value for each."""

    def __init__(self, dtype: NumbaType, count: int | None = None, mask: bool = False) -> None:
        self.dtype = dtype
        self.count = count or 8 * CACHE_LINE // dtype.bitwidth
        self.mask = mask
        super().__init__(f"{'Mask' if mask else 'Vector'}({dtype}, {self.count})")

    @property
    def llvm_type(self) -> ir.VectorType:
        if self.mask:
            return ir.VectorType(ir.IntType(1), self.count)
        element = ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return ir.VectorType(element, self.count)


extending.register_model(Vector)(lambda manager, kind: extending.models.PrimitiveModel(manager, kind, kind.llvm_type))


def call_intrinsic(builder: Builder, name: str, result_type: ir.Type, *arguments: Value) -> Value:
    """Call `llvm.<name>`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)


def call_elementwise(name: str, builder: Builder, *vectors: Value) -> Value:
    """Call the version of `llvm.<name>` for these vectors, such as `llvm.sqrt.v8f64`."""
    kind = vectors[0].type
    return call_intrinsic(builder, f"{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *vectors)


def shuffle(builder: Builder, first: Value, second: Value, indices: Sequence[int]) -> Value:
    """The elements at `indices` of the two vectors joined end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))


def broadcast(builder: Builder, x: Value, count: int) -> Value:
    """A vector of `count` copies of a number. A vector stays as it is."""
    if isinstance(x.type, ir.VectorType):
        return x
    first = builder.insert_element(ir.VectorType(x.type, count)(ir.Undefined), x, ir.IntType(32)(0))
    return shuffle(builder, first, first, [0] * count)
