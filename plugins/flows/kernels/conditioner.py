"""A conditioner's layers on panels, whose lanes are rows of the batch.

BLAS would copy both factors of each small product, and leave the bias and the ReLU to further passes over memory.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.toolkit.jit.vector_math import (
    empty_packed,
    full_like,
    load,
    reduce_sum,
    store,
    transpose_square,
    unpack,
    vector_inlined,
    vector_kernel,
)

_TILE = 6
"""Rows of a product that are summed at once. With AVX2 or NEON they fill three quarters of the registers."""
_PLAIN, _RELU, _GATED = range(3)


def forward(given: Array, weights: Sequence[Array]) -> list[Array]:
    """`given`, and each layer's output. `weights` has a matrix and a bias for each layer."""
    outputs = [given]
    for at in range(0, len(weights), 2):
        mode = _RELU if at + 2 < len(weights) else _PLAIN
        outputs.append(multiply(weights[at][None], outputs[-1], weights[at + 1].ravel(), mode))
    return outputs


def backward(inputs: Sequence[Array], weights: Sequence[Array], d_output: Array) -> tuple[Array, list[Array]]:
    """The gradients of the first of the layers' `inputs`, and of the `weights`."""
    d_weights: list[Array] = []
    for layer in reversed(range(len(weights) // 2)):
        d_weights[:0] = matrix_gradient(inputs[layer], d_output), _row_sums(d_output)
        d_output = multiply(weights[2 * layer].T[None], d_output, None, _GATED if layer else _PLAIN, inputs[layer])
    return d_output, d_weights


def matrix_gradient(factor: Array, d_product: Array) -> Array:
    """The gradient of a matrix, from the panels that it multiplied and the gradient of the product."""
    panels, rows, lanes = factor.shape
    turned = empty_packed(-(-rows // lanes), panels * lanes, factor.dtype)
    _transpose(factor, turned)
    return unpack(multiply(d_product, turned), rows)


def multiply(
    left: Array, right: Array, bias: Array | None = None, mode: int = _PLAIN, gate: Array | None = None
) -> Array:
    """`left` is a matrix in strips that lie side by side, and `right` is in panels."""
    strips, rows, width = left.shape
    bias, product = np.zeros(rows, right.dtype) if bias is None else bias, empty_packed(len(right), rows, right.dtype)
    check_shapes((strips * width, rows), (right.shape[1], len(bias)))
    _product(np.ascontiguousarray(left), right, bias, mode, product if gate is None else gate, product)
    return product


def check_shapes(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """The kernels check no index, and a conditioner or its weights may be the user's own."""
    if found != wanted:
        raise InputError(f"A conditioner does not fit its layer: it has the lengths {found} in place of {wanted}.")


def _row_sums(panels: Array) -> Array:
    sums = np.zeros((1, *panels.shape[1:]), panels.dtype)
    _sum_rows(panels, sums)
    return sums[0, :, :1].copy()


@vector_kernel
def _sum_rows(panels: Array, sums: Array) -> None:
    """Each row's sum goes into its first lane of the one panel `sums`."""
    for panel in range(len(panels)):
        for row in range(panels.shape[1]):
            store(sums, 0, row, load(sums, 0, row) + load(panels, panel, row))
    for row in range(panels.shape[1]):
        sums[0, row, 0] = reduce_sum(load(sums, 0, row))


@vector_kernel
def _product(left: Array, right: Array, bias: Array, mode: int, gate: Array, product: Array) -> None:
    """A tile that overhangs `left` repeats its last row."""
    strips, rows, width = left.shape
    last, tiles = np.uintp(rows - 1), (rows + _TILE - 1) // _TILE
    for at in range(len(right) * tiles):
        # The outer loop runs over the factor that holds the batch, so that each part of it is fetched once.
        panel, row = (at // tiles, at % tiles * _TILE) if strips == 1 else (at % len(right), at // len(right) * _TILE)
        r0, r1, r2 = np.uintp(row), min(np.uintp(row + 1), last), min(np.uintp(row + 2), last)
        r3, r4, r5 = min(np.uintp(row + 3), last), min(np.uintp(row + 4), last), min(np.uintp(row + 5), last)
        s0, s1, s2 = full_like(bias, bias[r0]), full_like(bias, bias[r1]), full_like(bias, bias[r2])
        s3, s4, s5 = full_like(bias, bias[r3]), full_like(bias, bias[r4]), full_like(bias, bias[r5])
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


@vector_inlined
def _activated(total: Tensor, mode: int, gate: Tensor) -> Tensor:
    if mode == _PLAIN:
        return total
    return ops.where((total if mode == _RELU else gate) <= 0, 0, total)


@vector_kernel
def _transpose(panels: Array, turned: Array) -> None:
    lanes = panels.shape[2]
    for panel in range(len(panels)):
        for block in range(len(turned)):
            transpose_square(panels, panel, block * lanes, turned, block, panel * lanes)
