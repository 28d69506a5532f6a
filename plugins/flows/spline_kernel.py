"""The spline's formulas compiled into loops by Numba, with their analytic derivative.

Entries go in chunks. Work on all the bins runs along a chunk, which vectorises, and work on the chosen bin is scalar.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows import spline
from karush.plugins.flows.spline import BOUND, KNEE, REACH

_CHUNK = 256


def _compiled(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "arcp"}}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # There is no folder that can hold the cache.
        return numba.njit(function, **options)


_positive, _rise, _run = _compiled(spline.positive), _compiled(spline.rise), _compiled(spline.run)


def forward(columns: Array, parameters: Array) -> tuple[Array, Array]:
    return _transform(columns, parameters, side=0)


def inverse(columns: Array, parameters: Array) -> tuple[Array, Array]:
    return _transform(columns, parameters, side=1)


def backward(columns: Array, parameters: Array, d_moved: Array, d_log_det: Array) -> tuple[Array, Array]:
    """The gradients of the arguments of `forward`, from those of its results."""
    x, raw = _flat(columns, parameters)
    d_x, d_raw, d_log_slope = np.empty_like(x), np.empty_like(raw), np.empty(columns.shape, x.dtype)
    d_log_slope[:] = d_log_det
    _pull_back(x, raw, d_moved.ravel(), d_log_slope.ravel(), d_x, d_raw, *_scratch(raw))
    return d_x.reshape(columns.shape), d_raw.reshape(parameters.shape)


def _transform(columns: Array, parameters: Array, side: int) -> tuple[Array, Array]:
    x, raw = _flat(columns, parameters)
    y, slope = np.empty_like(x), np.empty_like(x)
    _push_forward(x, raw, side, y, slope, *_scratch(raw)[:-1])
    return y.reshape(columns.shape), np.log(slope, out=slope).reshape(columns.shape).sum(0)


def _flat(columns: Array, parameters: Array) -> tuple[Array, Array]:
    return columns.ravel(), parameters.ravel().reshape(len(parameters) // len(columns), columns.size)


def _scratch(parameters: Array) -> tuple[Array, ...]:
    """Constants in the data's dtype, then room for a chunk's knots, bin indices and partial derivatives."""
    dtype, bins = parameters.dtype, (len(parameters) + 1) // 3
    constants = np.array([KNEE, REACH, BOUND], dtype)
    return (
        constants,
        np.zeros((2, bins + 1, _CHUNK), dtype),
        np.empty(_CHUNK, np.int32),
        np.empty((2, 3, _CHUNK), dtype),
    )


@_compiled
def _locate(x: Array, parameters: Array, start: int, side: int, constants: Array, knots: Array, index: Array) -> None:
    """Fill `knots` with running sums of widths and heights, and `index` with the bin of each `x` on one side."""
    bins, count = knots.shape[1] - 1, len(x)
    knee, reach, bound = constants[0], constants[1], constants[2]
    for row in range(2 * bins):
        axis, k = divmod(row, bins)
        raw, left, right = parameters[row, start : start + count], knots[axis, k], knots[axis, k + 1]
        for i in range(count):
            right[i] = left[i] + _positive(raw[i], knee, reach)
    total = knots[side, bins]
    for i in range(count):
        index[i] = 0
    for k in range(1, bins):
        knot = knots[side, k]
        for i in range(count):
            index[i] += knot[i] * (bound + bound) <= (x[i] + bound) * total[i]


@_compiled
def _push_forward(
    x: Array, parameters: Array, side: int, y: Array, slope: Array, constants: Array, knots: Array, index: Array
) -> None:
    """`side` is 0 to map widths to heights, and 1 for the inverse."""
    bins = knots.shape[1] - 1
    source, target = knots[side], knots[1 - side]
    for start in range(0, len(x), _CHUNK):
        chunk = x[start : start + _CHUNK]
        _locate(chunk, parameters, start, side, constants, knots, index)
        for i in range(len(chunk)):
            j, k = start + i, index[i]
            if not abs(x[j]) < BOUND:
                y[j], slope[j] = x[j], 1
                continue
            first = _positive(parameters[2 * bins + k - 1, j] * (1.0 if k else 0.0), KNEE, REACH)
            last = _positive(parameters[2 * bins + min(k, bins - 2), j] * (1.0 if k < bins - 1 else 0.0), KNEE, REACH)
            source_size, target_size = source[k + 1, i] - source[k, i], target[k + 1, i] - target[k, i]
            share = min(max(((x[j] + BOUND) * source[bins, i] / (2 * BOUND) - source[k, i]) / source_size, 0.0), 1.0)
            across, along = target_size * source[bins, i], source_size * target[bins, i]
            if side:
                share = _run(share, along / across, first, last, math.sqrt)
                slope[j] = 1 / _rise(share, along / across, first, last)[1]
            else:
                share, slope[j] = _rise(share, across / along, first, last)
            y[j] = (target[k, i] + share * target_size) * (2 * BOUND) / target[bins, i] - BOUND


@_compiled
def _positive_slope(raw: float, knee: float, reach: float) -> float:
    base, lean = knee + abs(raw), reach * raw
    below = base - lean
    return (knee + knee) * (reach + reach) * (base + lean) / (below * below * below)


@_compiled
def _rise_gradient(
    t: float, chord: float, first: float, last: float, d_share: float, d_log_slope: float
) -> tuple[float, float, float, float]:
    """The gradients of the arguments of `rise`, from those of its share and of the log of its slope."""
    u = 1 - t
    share = _rise(t, chord, first, last)[0]
    scale = 1 / (chord * (t * t + u * u) + (first + last) * t * u)
    d_below, d_above = (d_share * (1 - share) - 2 * d_log_slope) * scale, (-d_share * share - 2 * d_log_slope) * scale
    d_top = d_log_slope / (last * t * t + 2 * chord * t * u + first * u * u)
    d_t = d_below * (2 * chord * t + first * (u - t)) + d_above * (last * (u - t) - 2 * chord * u)
    d_t += 2 * d_top * (last * t + chord * (u - t) - first * u)
    d_chord = d_below * t * t + d_above * u * u + 2 * (d_top * t * u + d_log_slope / chord)
    return d_t, d_chord, (d_below * t + d_top * u) * u, (d_above * u + d_top * t) * t


@_compiled
def _pull_back(
    x: Array,
    parameters: Array,
    d_y: Array,
    d_log_slope: Array,
    d_x: Array,
    d_parameters: Array,
    constants: Array,
    knots: Array,
    index: Array,
    d_sizes: Array,
) -> None:
    """`d_sizes` gets the gradient of a width or height that lies before, at and after the chosen bin."""
    bins = knots.shape[1] - 1
    for start in range(0, len(x), _CHUNK):
        chunk = x[start : start + _CHUNK]
        _locate(chunk, parameters, start, 0, constants, knots, index)
        for row in range(2 * bins, 3 * bins - 1):
            d_raw = d_parameters[row, start : start + _CHUNK]
            for i in range(len(d_raw)):
                d_raw[i] = 0
        for i in range(len(chunk)):
            j, k = start + i, index[i]
            if not abs(x[j]) < BOUND:
                d_x[j] = d_y[j]
                for case in range(3):
                    d_sizes[0, case, i] = d_sizes[1, case, i] = 0
                continue
            raw_first = parameters[2 * bins + k - 1, j] * (1.0 if k else 0.0)
            raw_last = parameters[2 * bins + min(k, bins - 2), j] * (1.0 if k < bins - 1 else 0.0)
            first, last = _positive(raw_first, KNEE, REACH), _positive(raw_last, KNEE, REACH)
            left, bottom, widths, heights = knots[0, k, i], knots[1, k, i], knots[0, bins, i], knots[1, bins, i]
            width, height, place = knots[0, k + 1, i] - left, knots[1, k + 1, i] - bottom, (x[j] + BOUND) / (2 * BOUND)
            t, chord = min(max((place * widths - left) / width, 0.0), 1.0), height * widths / (width * heights)
            share, d_bottom = _rise(t, chord, first, last)[0], 2 * BOUND * d_y[j] / heights
            d_t, d_chord, d_first, d_last = _rise_gradient(t, chord, first, last, d_bottom * height, d_log_slope[j])
            d_left, d_log_chord = -d_t / width, d_chord * chord
            d_widths = d_log_chord / widths - d_left * place
            d_heights = -(d_log_chord + d_bottom * (bottom + share * height)) / heights
            d_x[j] = -d_left * widths / (2 * BOUND)
            d_sizes[0, 0, i], d_sizes[0, 2, i] = d_widths + d_left, d_widths
            d_sizes[1, 0, i], d_sizes[1, 2, i] = d_heights + d_bottom, d_heights
            d_sizes[0, 1, i] = d_widths + d_left * t - d_log_chord / width
            d_sizes[1, 1, i] = d_heights + d_bottom * share + d_log_chord / height
            if k:
                d_parameters[2 * bins + k - 1, j] = d_first * _positive_slope(raw_first, KNEE, REACH)
            if k < bins - 1:
                d_parameters[2 * bins + k, j] = d_last * _positive_slope(raw_last, KNEE, REACH)
        _spread(parameters, start, bins, constants, index, d_sizes, d_parameters)


@_compiled
def _spread(
    parameters: Array, start: int, bins: int, constants: Array, index: Array, d_sizes: Array, d_parameters: Array
) -> None:
    """Give each raw width and height of a chunk its gradient."""
    knee, reach = constants[0], constants[1]
    for row in range(2 * bins):
        axis, k = divmod(row, bins)
        raw, d_raw = parameters[row, start : start + _CHUNK], d_parameters[row, start : start + _CHUNK]
        d_before, d_at, d_after = d_sizes[axis, 0], d_sizes[axis, 1], d_sizes[axis, 2]
        for i in range(len(raw)):
            before, at, after = d_before[i], d_at[i], d_after[i]
            d_size = before if k < index[i] else at if k == index[i] else after
            d_raw[i] = d_size * _positive_slope(raw[i], knee, reach)
