"""The elementwise map of an affine coupling, y = scale x + shift, as a formula and for the fused kernel.

Features lie along the second last axis, so the same code serves a matrix of columns and packed arrays.
"""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.bijectors.conditioner import activations
from karush.plugins.flows.bijectors.spline_bin import positive, positive_slope


def formula(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """The moved `columns`, (d, n), and each row's sum of log-slopes, for a conditioner with `weights` on `given`."""
    moved, slopes = _move(columns, activations(given, weights)[-1], inverse)
    return moved, ops.sum(ops.log(slopes), 0)


def forward(x: Array, kept: int, raw: Array, inverse: bool) -> tuple[Array, Array]:
    """The packed `x` with all but its `kept` first features moved, and the slope of each that moved."""
    with np.errstate(all="ignore"):
        moved, slopes = _move(x[:, kept:], raw, inverse)
    return np.concatenate([x[:, :kept], moved], 1), slopes


def backward(x: Array, kept: int, raw: Array, d_x: Array, d_log_det: Array) -> Array:
    """The gradient of `raw`. `d_x` changes in place, from the gradient of the result of `forward` to that of `x`."""
    raw_scale = raw[:, : x.shape[1] - kept]
    d_moved = d_x[:, kept:]
    with np.errstate(all="ignore"):
        scale = np.sqrt(positive(raw_scale))
        d_scale = d_moved * x[:, kept:] + d_log_det / scale
        d_raw = np.concatenate([d_scale * positive_slope(raw_scale) / (2 * scale), d_moved], 1)
        d_moved *= scale
    return d_raw


def _move(columns: Tensor, raw: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """The moved columns and their slopes. `raw` has the unconstrained scales, and then the shifts."""
    raw_scale, shift = ops.split(raw, [columns.shape[-2]] * 2, -2)
    scale = ops.sqrt(positive(raw_scale))
    if inverse:
        return (columns - shift) / scale, 1 / scale
    return columns * scale + shift, scale
