"""The map of an affine coupling, on columns that lie along the second last axis: those of a matrix or of panels."""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.bijectors.conditioner import layer_outputs
from karush.plugins.flows.bijectors.spline_bin import positive, positive_slope


def formula(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """As `spline.formula`."""
    moved, slopes = _move(columns, layer_outputs(given, weights)[-1], inverse)
    return moved, ops.sum(ops.log(slopes), 0)


def _move(columns: Tensor, raw: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """The moved columns and their slopes. `raw` has the unconstrained scales, and then the shifts."""
    raw_scale, shift = ops.split(raw, [columns.shape[-2]] * 2, -2)
    scale = ops.sqrt(positive(raw_scale))
    return ((columns - shift) / scale, 1 / scale) if inverse else (columns * scale + shift, scale)


def forward(x: Array, kept: int, raw: Array, inverse: bool) -> tuple[Array, Array]:
    """As `spline_kernel.forward`."""
    with np.errstate(all="ignore"):
        moved, slopes = _move(x[:, kept:], raw, inverse)
    return np.concatenate([x[:, :kept], moved], 1), slopes


def backward(x: Array, kept: int, raw: Array, d_x: Array, d_log_det: Array) -> Array:
    """As `spline_kernel.backward`."""
    raw_scale, d_moved = raw[:, : x.shape[1] - kept], d_x[:, kept:]
    with np.errstate(all="ignore"):
        scale = np.sqrt(positive(raw_scale))
        d_scale = d_moved * x[:, kept:] + d_log_det / scale
        d_raw = np.concatenate([d_scale * positive_slope(raw_scale) / (2 * scale), d_moved], 1)
        d_moved *= scale
    return d_raw
