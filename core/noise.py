"""Draws that are a function of their seed, so that they are the same on each backend and device, and in any trace."""

import math
from collections.abc import Sequence

from karush.core import ops
from karush.core.arrays import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
_DIGITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def split_mix(states: Tensor) -> Tensor:
    """The next output of SplitMix64 (Steele, Lea and Flood, 2014) from each state, in int64."""
    return _mixed(states + _GOLDEN)


def uniform(shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
    start = ops.asarray(seed, like, "int64")
    bits, digits = _mixed(_mixed(start) + ops.arange(math.prod(shape), start) * _GOLDEN), _DIGITS[ops.dtype(like)]
    return ops.reshape((ops.asarray(_shifted(bits, 64 - digits), like) + 0.5) * 2.0**-digits, shape)


def normal(shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
    return ops.ndtri(uniform(shape, seed, like))


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * factor
    return bits


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, as if unsigned. No other shift is an operator in every framework."""
    return (bits // 2**places) & (2 ** (64 - places) - 1)
