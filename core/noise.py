"""Counter-based random numbers: SplitMix64 (Steele, Lea and Flood, 2014), in integer arithmetic on tensors.

A draw is a function of its seed and its position. So it is the same on each backend and device, and a trace or a
CUDA graph can hold it. The constants are written as signed, because not every framework computes in uint64.
"""

import math
from collections.abc import Sequence

from karush.core.arrays import Tensor
from karush.core.ops_protocol import Ops

_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def split_mix(states: Tensor) -> Tensor:
    """The next output of the generator from each state, in int64."""
    return _mix(states + _INCREMENT)


def uniform(ops: Ops, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
    """Draws from (0, 1), in the dtype and on the device of `like`."""
    # As a vector, because NumPy warns when the product of two scalars wraps around.
    seed = ops.reshape(ops.asarray(seed, like, "int64"), (1,))
    states = _mix(seed) + ops.arange(math.prod(shape), seed) * _INCREMENT
    fraction_bits = _FRACTION_BITS[ops.dtype(like)]
    leading_bits = _shift_right(_mix(states), 64 - fraction_bits)
    # The middle of each step, so that no draw is 0 or 1.
    draws = (ops.asarray(leading_bits, like, None) + 0.5) * 2.0**-fraction_bits
    return ops.reshape(draws, shape)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ _shift_right(bits, 27)) * _SECOND_MULTIPLIER
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """A logical shift. It is written as a division, because TensorFlow's tensors have no operator `>>`."""
    return (bits // 2**places) & (2 ** (64 - places) - 1)
