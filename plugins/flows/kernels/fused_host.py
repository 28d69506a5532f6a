"""The forward and backward pass of fused layers on NumPy arrays.

The batch goes through all the layers in blocks of rows that fit in the processor's cache, on several threads. Inside a
block, arrays are packed for SIMD across the rows: see `karush.toolkit.jit.vector_math`. The blocks do not depend on
the number of threads, so neither does the result.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.bijectors import affine
from karush.plugins.flows.kernels import conditioner, spline
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind, split_weights
from karush.toolkit.jit.threads import map_blocks
from karush.toolkit.jit.vector_math import empty_packed, pack, unpack

_BLOCK_CELLS = 2**19
"""The activations of one coupling on one block: 2 MiB in float32."""
_MIN_BLOCK_ROWS = 512
_WIDEST_VECTOR = 16
_FORWARD = {LayerKind.SPLINE: spline.forward, LayerKind.AFFINE: affine.forward}
_BACKWARD = {LayerKind.SPLINE: spline.backward, LayerKind.AFFINE: affine.backward}


def forward(
    layers: Sequence[FusedLayer], inverse: bool, inputs: Sequence[Array], keep: bool
) -> tuple[list[Array], list[Array]]:
    """The new columns and the log-determinant, and if asked to `keep` them, the activations for `backward`."""
    columns, context, *weights = inputs
    conditioner.check_shapes(context.shape[1:], columns.shape[1:])
    moved = np.empty(columns.shape, columns.dtype)
    log_det = np.empty(columns.shape[1], columns.dtype)
    units = [
        conditioner.count_units(own_weights)
        for layer, own_weights in split_weights(layers, weights)
        if layer.kind is not LayerKind.LINEAR
    ]

    def run_block(rows: slice) -> list[Array]:
        x = pack(columns[:, rows])
        packed_context = pack(context[:, rows])
        # One allocation, which the couplings reuse if nothing is kept. Many would each be paged in anew.
        workspace = empty_packed(1, len(x) * (sum(units) if keep else max(units)), x.dtype)[0]
        saved = []
        slopes = []
        for layer, own_weights in split_weights(layers, weights):
            if keep:
                saved.append(x)
            if layer.kind is LayerKind.LINEAR:
                x = conditioner.multiply(own_weights[0][None], x)
                continue
            given = np.concatenate([x[:, : layer.kept], packed_context], 1)
            activations = conditioner.forward(given, own_weights, workspace)
            if keep:
                saved += activations
                workspace = workspace[len(x) * conditioner.count_units(own_weights) :]
            x, slope = _FORWARD[layer.kind](x, layer.kept, activations[-1], inverse)
            slopes.append(slope)
        count = rows.stop - rows.start
        moved[:, rows] = unpack(x, count)
        log_det[rows] = np.add.reduce(np.log(np.concatenate(slopes, 1)), 1).ravel()[:count]
        return saved

    saved_by_block = map_blocks(run_block, _blocks(layers, inputs))
    saved = [array for block in saved_by_block for array in block]
    return [moved, log_det], saved


def backward(
    layers: Sequence[FusedLayer], inputs: Sequence[Array], saved: Sequence[Array], gradients: Sequence[Array]
) -> list[Array]:
    """The gradients of the inputs of `forward`, from those of its results and the activations that it `saved`."""
    columns, context, *weights = inputs
    d_moved, d_log_det = gradients
    d_columns = np.empty(columns.shape, columns.dtype)
    d_context = np.zeros(context.shape, context.dtype)
    blocks = _blocks(layers, inputs)
    saved_per_block = len(saved) // len(blocks)

    def run_block(number: int) -> list[Array]:
        rows = blocks[number]
        count = rows.stop - rows.start
        stack = list(saved[number * saved_per_block : (number + 1) * saved_per_block])
        d_x = pack(d_moved[:, rows])
        packed_d_log_det = pack(d_log_det[None, rows])
        d_weights: list[Array] = []
        for layer, own_weights in reversed(list(split_weights(layers, weights))):
            if layer.kind is LayerKind.LINEAR:
                d_weights.insert(0, conditioner.matrix_gradient(stack.pop(), d_x))
                d_x = conditioner.multiply(own_weights[0].T[None], d_x)
                continue
            raw = stack.pop()
            layer_inputs = [stack.pop() for _ in range(layer.weight_count // 2)][::-1]
            x = stack.pop()
            d_raw = _BACKWARD[layer.kind](x, layer.kept, raw, d_x, packed_d_log_det)
            d_given, d_own_weights = conditioner.backward(layer_inputs, own_weights, d_raw)
            d_weights = d_own_weights + d_weights
            d_x[:, : layer.kept] += d_given[:, : layer.kept]
            if len(context):
                d_context[:, rows] += unpack(d_given[:, layer.kept :], count)
        d_columns[:, rows] = unpack(d_x, count)
        return d_weights

    d_weights = reduce(_add_each, map_blocks(run_block, range(len(blocks))))
    return [d_columns, d_context, *d_weights]


def _add_each(first: list[Array], second: list[Array]) -> list[Array]:
    return list(map(np.add, first, second))


def _blocks(layers: Sequence[FusedLayer], inputs: Sequence[Array]) -> list[slice]:
    """Runs of rows of about the same length. There is always one, so that an empty batch has gradients too."""
    rows = inputs[0].shape[1]
    if not rows:
        return [slice(0, 0)]
    couplings = sum(layer.kind is not LayerKind.LINEAR for layer in layers)
    # A matrix and its bias each have a row for every activation.
    cells_per_row = max(sum(map(len, inputs)) // (2 * couplings), 1)
    count = max(rows // max(_BLOCK_CELLS // cells_per_row, _MIN_BLOCK_ROWS), 1)
    size = math.ceil(rows / count / _WIDEST_VECTOR) * _WIDEST_VECTOR
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
