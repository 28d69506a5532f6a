"""A conditioner's layers on panels, whose lanes are rows of the batch.

BLAS would copy both factors of each small product, and leave the bias and the ReLU to further passes over memory.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.lanes import (
    empty_panels,
    filled,
    from_panels,
    inlined,
    kernel,
    lane_sum,
    load,
    store,
    transpose_square,
)

_TILE = 6
"""Rows of a product that are summed at once. With AVX2 or NEON they fill three quarters of the registers."""
_PLAIN, _RELU, _GATED = range(3)


def forward(given: Array, weights: Sequence[Array]) -> list[Array]:
    """`given`, and each layer's output. `weights` has a matrix and a bias for each layer."""
    outputs = [given]
    for at in range(0, len(weights), 2):
        mode = _RELU if at + 2 < len(weights) else _PLAIN
        outputs.append(_multiply(weights[at][None], outputs[-1], weights[at + 1].ravel(), mode))
    return outputs


def backward(inputs: Sequence[Array], weights: Sequence[Array], d_output: Array) -> tuple[Array, list[Array]]:
    """The gradients of the first of the layers' `inputs`, and of the `weights`."""
    d_weights: list[Array] = []
    for layer in reversed(range(len(weights) // 2)):
        weight, (panels, rows, lanes) = weights[2 * layer], inputs[layer].shape
        turned = empty_panels(-(-rows // lanes), panels * lanes, weight.dtype)
        _transpose(inputs[layer], turned)
        d_weights[:0] = from_panels(_multiply(d_output, turned), rows), _row_sums(d_output)
        d_output = _multiply(weight.T[None], d_output, None, _GATED if layer else _PLAIN, inputs[layer])
    return d_output, d_weights


def _multiply(
    left: Array, right: Array, bias: Array | None = None, mode: int = _PLAIN, gate: Array | None = None
) -> Array:
    product = empty_panels(len(right), left.shape[1], right.dtype)
    bias = np.zeros(left.shape[1], right.dtype) if bias is None else bias
    _product(np.ascontiguousarray(left), right, bias, mode, product if gate is None else gate, product)
    return product


def _row_sums(panels: Array) -> Array:
    sums = np.empty((panels.shape[1], 1), panels.dtype)
    _sum_rows(panels, sums)
    return sums


@kernel
def _sum_rows(panels: Array, sums: Array) -> None:
    for row in range(len(sums)):
        total = filled(sums, 0)
        for panel in range(len(panels)):
            total += load(panels, panel, row)
        sums[row, 0] = lane_sum(total)


@kernel
def _product(left: Array, right: Array, bias: Array, mode: int, gate: Array, product: Array) -> None:
    """`left` is a matrix in strips of any width. A tile that overhangs it repeats its last row."""
    strips, rows, width = left.shape
    last = np.uintp(rows - 1)
    for panel in range(len(right)):
        for row in range(0, rows, _TILE):
            r0, r1, r2 = np.uintp(row), min(np.uintp(row + 1), last), min(np.uintp(row + 2), last)
            r3, r4, r5 = min(np.uintp(row + 3), last), min(np.uintp(row + 4), last), min(np.uintp(row + 5), last)
            s0, s1, s2 = filled(bias, bias[r0]), filled(bias, bias[r1]), filled(bias, bias[r2])
            s3, s4, s5 = filled(bias, bias[r3]), filled(bias, bias[r4]), filled(bias, bias[r5])
            for strip in range(strips):
                for k in range(width):
                    lanes = load(right, panel, strip * width + k)
                    s0 += left[strip, r0, k] * lanes
                    s1 += left[strip, r1, k] * lanes
                    s2 += left[strip, r2, k] * lanes
                    s3 += left[strip, r3, k] * lanes
                    s4 += left[strip, r4, k] * lanes
                    s5 += left[strip, r5, k] * lanes
            store(product, panel, r0, _activated(s0, mode, load(gate, panel, r0)))
            store(product, panel, r1, _activated(s1, mode, load(gate, panel, r1)))
            store(product, panel, r2, _activated(s2, mode, load(gate, panel, r2)))
            store(product, panel, r3, _activated(s3, mode, load(gate, panel, r3)))
            store(product, panel, r4, _activated(s4, mode, load(gate, panel, r4)))
            store(product, panel, r5, _activated(s5, mode, load(gate, panel, r5)))


@inlined
def _activated(total: Tensor, mode: int, gate: Tensor) -> Tensor:
    if mode == _PLAIN:
        return total
    return ops.where((total if mode == _RELU else gate) <= 0, 0, total)


@kernel
def _transpose(panels: Array, turned: Array) -> None:
    lanes = panels.shape[2]
    for panel in range(len(panels)):
        for block in range(len(turned)):
            transpose_square(panels, panel, block * lanes, turned, block, panel * lanes)
