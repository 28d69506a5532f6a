"""Splines on panels, as vector code from Numba. Their parameters are the rows of `raw`."""

import inspect

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.bijectors import spline_bin
from karush.plugins.flows.bijectors.spline_bin import (
    BOUND,
    across_bin,
    bin_gradient,
    by_place,
    positive,
    positive_slope,
)
from karush.plugins.flows.kernels.conditioner import check_shapes
from karush.toolkit.jit.vector_math import empty_packed, full_like, load, store, vector_inlined, vector_kernel

for _, _shared in inspect.getmembers(spline_bin, inspect.isfunction):
    vector_inlined(_shared)


def forward(x: Array, kept: int, raw: Array, inverse: bool) -> tuple[Array, Array]:
    """`x` with all but its `kept` first columns moved, and the slope of each that moved."""
    moved, slopes = x.copy(), np.empty((len(x), x.shape[1] - kept, x.shape[2]), x.dtype)
    _push_forward(moved, kept, raw, inverse, slopes, _sizes(x, kept, raw))
    return moved, slopes


def backward(x: Array, kept: int, raw: Array, d_x: Array, d_log_det: Array) -> Array:
    """The gradient of `raw`. `d_x` changes in place, from the gradient of the moved columns to that of `x`."""
    d_raw = empty_packed(len(raw), raw.shape[1], raw.dtype)
    _pull_back(x, kept, raw, d_x, d_log_det, d_raw, _sizes(x, kept, raw))
    return d_raw


def _sizes(x: Array, kept: int, raw: Array) -> Array:
    """Room for the size of each bin on both sides."""
    count = x.shape[1] - kept
    bins = max((raw.shape[1] // count + 1) // 3, 1)
    check_shapes(raw.shape[1:2], ((3 * bins - 1) * count,))
    return np.empty((2, bins, x.shape[2]), x.dtype)


@vector_inlined
def _find_bin(x: Tensor, raw: Array, panel: int, column: int, side: int, sizes: Array) -> Tensor:
    """The bin that holds `x` on one side, and what `across_bin` needs of it."""
    bins, zero = sizes.shape[1], full_like(x, 0)
    columns, source_total, target_total = raw.shape[1] // (3 * bins - 1), zero, zero
    for k in range(bins):
        width = positive(load(raw, panel, (side * bins + k) * columns + column))
        height = positive(load(raw, panel, ((1 - side) * bins + k) * columns + column))
        store(sizes, 0, k, width)
        store(sizes, 1, k, height)
        source_total, target_total = source_total + width, target_total + height
    place = (x + BOUND) * source_total / (2 * BOUND)
    index = left = bottom = width = height = first = last = knot = level = before = zero
    for k in range(bins):
        passed = knot <= place
        after = load(raw, panel, (2 * bins + k) * columns + column) if k < bins - 1 else zero
        index = ops.where(passed, k, index)
        first, last = ops.where(passed, before, first), ops.where(passed, after, last)
        left, width = ops.where(passed, knot, left), ops.where(passed, load(sizes, 0, k), width)
        bottom, height = ops.where(passed, level, bottom), ops.where(passed, load(sizes, 1, k), height)
        knot, level, before = knot + load(sizes, 0, k), level + load(sizes, 1, k), after
    share = (place - left) / width
    share = ops.where(share > 1, 1, share)
    return index, share, (left, width, source_total), (bottom, height, target_total), first, last


@vector_kernel
def _push_forward(columns: Array, kept: int, raw: Array, inverse: bool, slopes: Array, sizes: Array) -> None:
    for panel in range(len(columns)):
        for column in range(slopes.shape[1]):
            x = load(columns, panel, kept + column)
            _, share, source, target, first, last = _find_bin(x, raw, panel, column, int(inverse), sizes)
            y, slope = across_bin(share, source, target, first, last, inverse)
            store(columns, panel, kept + column, ops.where(abs(x) < BOUND, y, x))
            store(slopes, panel, column, ops.where(abs(x) < BOUND, slope, 1))


@vector_kernel
def _pull_back(
    columns: Array, kept: int, raw: Array, d_columns: Array, d_log_det: Array, d_raw: Array, sizes: Array
) -> None:
    bins, count = sizes.shape[1], columns.shape[1] - kept
    for panel in range(len(columns)):
        for column in range(count):
            x, d_y = load(columns, panel, kept + column), load(d_columns, panel, kept + column)
            inside = abs(x) < BOUND
            x, d_log_slope = ops.where(inside, x, 0), ops.where(inside, load(d_log_det, panel, 0), 0)
            index, t, source, target, first, last = _find_bin(x, raw, panel, column, 0, sizes)
            d_x, d_widths, d_heights, d_first, d_last = bin_gradient(
                x, t, source, target, first, last, ops.where(inside, d_y, 0), d_log_slope
            )
            store(d_columns, panel, kept + column, ops.where(inside, d_x, d_y))
            for k in range(bins):
                for row, d_sizes in ((k * count + column, d_widths), ((bins + k) * count + column, d_heights)):
                    store(d_raw, panel, row, by_place(k - index, d_sizes) * positive_slope(load(raw, panel, row)))
            for k in range(bins - 1):
                d_slope = ops.where(index == k, d_last, ops.where(index == k + 1, d_first, 0))
                store(d_raw, panel, (2 * bins + k) * count + column, d_slope)
