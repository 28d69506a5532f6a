"""The splines of a coupling layer and their gradients, compiled to SIMD code across the rows of a batch.

The formulas are those of `bijectors/spline_bin.py`. Arrays are packed, with the shape (groups, features, width): see
`karush.toolkit.jit.vector_math`. With K bins and d moving columns, feature k d + j of `raw` is parameter k of column
j, in the order: K widths, K heights, K - 1 slopes.
"""

import inspect

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.bijectors import spline_bin
from karush.plugins.flows.bijectors.spline_bin import (
    BOUND,
    Span,
    bin_gradient,
    map_in_bin,
    positive,
    positive_slope,
    select_by_side,
)
from karush.plugins.flows.kernels.conditioner import check_shapes
from karush.toolkit.jit.vector_math import empty_packed, full_like, load, store, vector_inlined, vector_kernel

# Marked here, so that `spline_bin` itself need not import Numba.
for _, _formula in inspect.getmembers(spline_bin, inspect.isfunction):
    vector_inlined(_formula)


def forward(x: Array, kept: int, raw: Array, inverse: bool) -> tuple[Array, Array]:
    """`x` with all but its `kept` first features moved, and the slope of each that moved."""
    groups, features, width = x.shape
    moved = x.copy()
    slopes = np.empty((groups, features - kept, width), x.dtype)
    _forward(moved, kept, raw, inverse, slopes, _scratch_for_sizes(x, kept, raw))
    return moved, slopes


def backward(x: Array, kept: int, raw: Array, d_x: Array, d_log_det: Array) -> Array:
    """The gradient of `raw`. `d_x` changes in place, from the gradient of the result of `forward` to that of `x`."""
    d_raw = empty_packed(len(raw), raw.shape[1], raw.dtype)
    _backward(x, kept, raw, d_x, d_log_det, d_raw, _scratch_for_sizes(x, kept, raw))
    return d_raw


def _scratch_for_sizes(x: Array, kept: int, raw: Array) -> Array:
    """Room for the size of each bin on both axes."""
    moving = x.shape[1] - kept
    bins = max((raw.shape[1] // moving + 1) // 3, 1)
    check_shapes(raw.shape[1:2], ((3 * bins - 1) * moving,))
    return np.empty((2, bins, x.shape[2]), x.dtype)


@vector_inlined
def _find_bin(
    x: Tensor, raw: Array, group: int, column: int, source_axis: int, sizes: Array
) -> tuple[Tensor, Tensor, Span, Span, Tensor, Tensor]:
    """The index of the bin that holds `x`, and the arguments of `map_in_bin`. The axis is 1 for the inverse."""
    bins = sizes.shape[1]
    moving = raw.shape[1] // (3 * bins - 1)
    zero = full_like(x, 0)
    source_total = target_total = zero
    for k in range(bins):
        source_size = positive(load(raw, group, (source_axis * bins + k) * moving + column))
        target_size = positive(load(raw, group, ((1 - source_axis) * bins + k) * moving + column))
        store(sizes, 0, k, source_size)
        store(sizes, 1, k, target_size)
        source_total += source_size
        target_total += target_size
    position = (x + BOUND) * source_total / (2 * BOUND)

    # Each row is in another bin, so all bins are visited, and a row keeps the last one that starts at or before it.
    index = source_start = source_size = target_start = target_size = raw_first = raw_last = zero
    source_knot = target_knot = raw_slope = zero
    for k in range(bins):
        is_reached = source_knot <= position
        next_raw_slope = load(raw, group, (2 * bins + k) * moving + column) if k < bins - 1 else zero
        index = ops.where(is_reached, k, index)
        raw_first = ops.where(is_reached, raw_slope, raw_first)
        raw_last = ops.where(is_reached, next_raw_slope, raw_last)
        source_start = ops.where(is_reached, source_knot, source_start)
        source_size = ops.where(is_reached, load(sizes, 0, k), source_size)
        target_start = ops.where(is_reached, target_knot, target_start)
        target_size = ops.where(is_reached, load(sizes, 1, k), target_size)
        source_knot += load(sizes, 0, k)
        target_knot += load(sizes, 1, k)
        raw_slope = next_raw_slope
    share = (position - source_start) / source_size
    share = ops.where(share > 1, 1, share)
    source = (source_start, source_size, source_total)
    target = (target_start, target_size, target_total)
    return index, share, source, target, raw_first, raw_last


@vector_kernel
def _forward(columns: Array, kept: int, raw: Array, inverse: bool, slopes: Array, sizes: Array) -> None:
    for group in range(len(columns)):
        for column in range(slopes.shape[1]):
            x = load(columns, group, kept + column)
            inside = abs(x) < BOUND
            _, share, source, target, raw_first, raw_last = _find_bin(x, raw, group, column, int(inverse), sizes)
            y, slope = map_in_bin(share, source, target, raw_first, raw_last, inverse)
            store(columns, group, kept + column, ops.where(inside, y, x))
            store(slopes, group, column, ops.where(inside, slope, 1))


@vector_kernel
def _backward(
    columns: Array, kept: int, raw: Array, d_columns: Array, d_log_det: Array, d_raw: Array, sizes: Array
) -> None:
    bins = sizes.shape[1]
    moving = columns.shape[1] - kept
    for group in range(len(columns)):
        for column in range(moving):
            x = load(columns, group, kept + column)
            inside = abs(x) < BOUND
            x = ops.where(inside, x, 0)
            d_y = load(d_columns, group, kept + column)
            d_log_slope = ops.where(inside, load(d_log_det, group, 0), 0)
            index, share, source, target, raw_first, raw_last = _find_bin(x, raw, group, column, 0, sizes)
            d_x, d_widths, d_heights, d_first, d_last = bin_gradient(
                x, share, source, target, raw_first, raw_last, ops.where(inside, d_y, 0), d_log_slope
            )
            store(d_columns, group, kept + column, ops.where(inside, d_x, d_y))
            for k in range(bins):
                for feature, d_sizes in ((k * moving + column, d_widths), ((bins + k) * moving + column, d_heights)):
                    d_size = select_by_side(k - index, d_sizes)
                    store(d_raw, group, feature, d_size * positive_slope(load(raw, group, feature)))
            for k in range(bins - 1):
                d_slope = ops.where(index == k, d_last, ops.where(index == k + 1, d_first, 0))
                store(d_raw, group, (2 * bins + k) * moving + column, d_slope)
