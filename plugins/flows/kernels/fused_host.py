"""`steps` on the host, with their derivative.

The batch goes through all the steps in blocks that fit in the cache, and each block is laid out in panels: see `lanes`.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.bijectors import affine
from karush.plugins.flows.kernels import conditioner as network_kernel
from karush.plugins.flows.kernels import spline as spline_kernel
from karush.plugins.flows.kernels.fused import Step, with_weights
from karush.toolkit.jit.threads import map_blocks
from karush.toolkit.jit.vector_math import pack, unpack

_BLOCK_CELLS = 2**19
_MIN_BLOCK_ROWS = 512
_WHOLE_PANELS = 16


def forward(
    steps: Sequence[Step], inverse: bool, inputs: Sequence[Array], keep: bool
) -> tuple[list[Array], list[Array]]:
    """The new columns and the log-determinant, and if asked to `keep` them, each block's panels for `backward`."""
    columns, context, *weights = inputs
    network_kernel.check_shapes(context.shape[1:], columns.shape[1:])
    moved, log_det = np.empty(columns.shape, columns.dtype), np.empty(columns.shape[1], columns.dtype)

    def block(rows: slice) -> list[Array]:
        x, extra, saved, slopes = pack(columns[:, rows]), pack(context[:, rows]), [], []
        for (kept, _, is_affine), own in with_weights(steps, weights):
            layers = [] if kept is None else network_kernel.forward(np.concatenate([x[:, :kept], extra], 1), own)
            saved += [x, *layers] if keep else []
            if kept is None:
                x = network_kernel.multiply(own[0][None], x)
            else:
                x, slope = (affine if is_affine else spline_kernel).forward(x, kept, layers[-1], inverse)
                slopes.append(slope)
        moved[:, rows] = unpack(x, count := rows.stop - rows.start)
        log_det[rows] = np.add.reduce(np.log(np.concatenate(slopes, 1)), 1).ravel()[:count]
        return saved

    return [moved, log_det], [panels for saved in map_blocks(block, _blocks(steps, inputs)) for panels in saved]


def backward(
    steps: Sequence[Step], inputs: Sequence[Array], saved: Sequence[Array], gradients: Sequence[Array]
) -> list[Array]:
    """The gradients of the inputs of `forward`, from those of its results."""
    (columns, context, *weights), blocks = inputs, _blocks(steps, inputs)
    d_columns, d_context = np.empty(columns.shape, columns.dtype), np.zeros(context.shape, context.dtype)
    each = len(saved) // len(blocks)

    def block(number: int) -> list[Array]:
        rows, stack = blocks[number], list(saved[number * each : (number + 1) * each])
        d_x, d_log_det, count = (
            pack(gradients[0][:, rows]),
            pack(gradients[1][None, rows]),
            rows.stop - rows.start,
        )
        d_weights: list[Array] = []
        for (kept, _, is_affine), own in reversed(list(with_weights(steps, weights))):
            if kept is None:
                d_weights.insert(0, network_kernel.matrix_gradient(stack.pop(), d_x))
                d_x = network_kernel.multiply(own[0].T[None], d_x)
                continue
            raw, *layers, x = [stack.pop() for _ in range(len(own) // 2 + 2)]
            d_raw = (affine if is_affine else spline_kernel).backward(x, kept, raw, d_x, d_log_det)
            d_given, d_weights[:0] = network_kernel.backward(layers[::-1], own, d_raw)
            d_x[:, :kept] += d_given[:, :kept]
            if len(context):
                d_context[:, rows] += unpack(d_given[:, kept:], count)
        d_columns[:, rows] = unpack(d_x, count)
        return d_weights

    shares = map_blocks(block, range(len(blocks)))
    return [d_columns, d_context, *reduce(lambda total, share: list(map(np.add, total, share)), shares)]


def _blocks(steps: Sequence[Step], inputs: Sequence[Array]) -> list[slice]:
    """Runs of rows of about the same length. There is always one, so that an empty batch has gradients too."""
    rows, splines = inputs[0].shape[1], sum(step.kept is not None for step in steps)
    height = sum(map(len, inputs)) // (2 * splines)
    count = rows // max(_BLOCK_CELLS // max(height, 1), _MIN_BLOCK_ROWS) or 1
    size = math.ceil(rows / count / _WHOLE_PANELS) * _WHOLE_PANELS
    return [slice(at, min(at + size, rows)) for at in range(0, rows or 1, size or 1)]
