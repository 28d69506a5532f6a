"""A conditioner's dense layers on packed arrays, by a register-tiled matrix product with the bias and ReLU fused in.

BLAS would copy both factors of each small product, and leave the bias and the ReLU to further passes over memory. A
packed array has the shape (groups, features, width): see `karush.toolkit.jit.vector_math`.
"""

import math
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

# What is applied to a product before it is stored.
_IDENTITY = 0
_RELU = 1
_RELU_GRADIENT = 2


def count_units(weights: Sequence[Array]) -> int:
    """The total width of the layers' outputs. `weights` has a matrix and a bias for each layer."""
    return sum(map(len, weights[::2]))


def forward(given: Array, weights: Sequence[Array], workspace: Array) -> list[Array]:
    """`given`, and each layer's output. Those lie in `workspace`, which has `count_units` vectors for each group."""
    groups, _, width = given.shape
    outputs = [given]
    depth = len(weights) // 2
    for layer in range(depth):
        activation = _IDENTITY if layer == depth - 1 else _RELU
        matrix = weights[2 * layer]
        product = workspace[: groups * len(matrix)].reshape(groups, len(matrix), width)
        workspace = workspace[groups * len(matrix) :]
        outputs.append(multiply(matrix[None], outputs[-1], weights[2 * layer + 1].ravel(), activation, out=product))
    return outputs


def backward(layer_inputs: Sequence[Array], weights: Sequence[Array], d_output: Array) -> tuple[Array, list[Array]]:
    """The gradients of the conditioner's input and of its `weights`, from that of its output."""
    d_weights: list[Array] = []
    for layer in reversed(range(len(weights) // 2)):
        given = layer_inputs[layer]
        d_weights = [matrix_gradient(given, d_output), _bias_gradient(d_output), *d_weights]
        activation = _RELU_GRADIENT if layer > 0 else _IDENTITY
        d_output = multiply(weights[2 * layer].T[None], d_output, None, activation, gate=given)
    return d_output, d_weights


def matrix_gradient(factor: Array, d_product: Array) -> Array:
    """The gradient of a matrix, from the packed `factor` that it multiplied and the gradient of the product."""
    groups, features, width = factor.shape
    transposed = empty_packed(math.ceil(features / width), groups * width, factor.dtype)
    _transpose(factor, transposed)
    return unpack(multiply(d_product, transposed), features)


def multiply(
    left: Array,
    right: Array,
    bias: Array | None = None,
    activation: int = _IDENTITY,
    gate: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(left @ right + bias)`, packed.

    Args:
        left: A matrix as strips that lie side by side, (strips, rows, columns of a strip). A plain matrix is one strip,
            and a packed one has a strip for each group.
        right: Packed.
        bias: Shape (rows,).
        activation: One of the constants above.
        gate: For the gradient of a ReLU, that ReLU's output.
        out: Where the result goes.
    """
    strips, rows, strip_width = left.shape
    if bias is None:
        bias = np.zeros(rows, right.dtype)
    check_shapes((strips * strip_width, rows), (right.shape[1], len(bias)))
    product = empty_packed(len(right), rows, right.dtype) if out is None else out
    _multiply(np.ascontiguousarray(left), right, bias, activation, product if gate is None else gate, product)
    return product


def check_shapes(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """The kernels check no index, and a conditioner or its weights may be the user's own."""
    if found != wanted:
        raise InputError(f"A conditioner does not fit its layer: it has the lengths {found} in place of {wanted}.")


def _bias_gradient(d_output: Array) -> Array:
    sums = np.zeros((1, *d_output.shape[1:]), d_output.dtype)
    _sum_over_samples(d_output, sums)
    return sums[0, :, :1].copy()


@vector_kernel
def _sum_over_samples(packed: Array, sums: Array) -> None:
    """Each feature's sum goes into `sums[0, feature, 0]`."""
    for group in range(len(packed)):
        for feature in range(packed.shape[1]):
            store(sums, 0, feature, load(sums, 0, feature) + load(packed, group, feature))
    for feature in range(packed.shape[1]):
        sums[0, feature, 0] = reduce_sum(load(sums, 0, feature))


@vector_kernel
def _multiply(left: Array, right: Array, bias: Array, activation: int, gate: Array, product: Array) -> None:
    """The tile is written out so that its six sums stay in registers. One that overhangs repeats the last row."""
    strips, rows, strip_width = left.shape
    last = np.uintp(rows - 1)
    tiles = (rows + _TILE - 1) // _TILE
    for task in range(len(right) * tiles):
        # The outer loop runs over the factor that holds the batch, so that each part of it is fetched once.
        if strips == 1:
            group = task // tiles
            first = task % tiles * _TILE
        else:
            group = task % len(right)
            first = task // len(right) * _TILE
        # Unsigned indices spare Numba its test for negative ones.
        row0 = np.uintp(first)
        row1 = min(np.uintp(first + 1), last)
        row2 = min(np.uintp(first + 2), last)
        row3 = min(np.uintp(first + 3), last)
        row4 = min(np.uintp(first + 4), last)
        row5 = min(np.uintp(first + 5), last)
        sum0 = full_like(bias, bias[row0])
        sum1 = full_like(bias, bias[row1])
        sum2 = full_like(bias, bias[row2])
        sum3 = full_like(bias, bias[row3])
        sum4 = full_like(bias, bias[row4])
        sum5 = full_like(bias, bias[row5])
        for strip in range(strips):
            for k in range(strip_width):
                vector = load(right, group, strip * strip_width + k)
                sum0 += left[strip, row0, k] * vector
                sum1 += left[strip, row1, k] * vector
                sum2 += left[strip, row2, k] * vector
                sum3 += left[strip, row3, k] * vector
                sum4 += left[strip, row4, k] * vector
                sum5 += left[strip, row5, k] * vector
        store(product, group, row0, _activate(sum0, activation, load(gate, group, row0)))
        store(product, group, row1, _activate(sum1, activation, load(gate, group, row1)))
        store(product, group, row2, _activate(sum2, activation, load(gate, group, row2)))
        store(product, group, row3, _activate(sum3, activation, load(gate, group, row3)))
        store(product, group, row4, _activate(sum4, activation, load(gate, group, row4)))
        store(product, group, row5, _activate(sum5, activation, load(gate, group, row5)))


@vector_inlined
def _activate(total: Tensor, activation: int, gate: Tensor) -> Tensor:
    if activation == _IDENTITY:
        return total
    switch = total if activation == _RELU else gate
    return ops.where(switch <= 0, 0, total)


@vector_kernel
def _transpose(packed: Array, transposed: Array) -> None:
    width = packed.shape[2]
    for group in range(len(packed)):
        for block in range(len(transposed)):
            transpose_square(packed, group, block * width, transposed, block, group * width)
