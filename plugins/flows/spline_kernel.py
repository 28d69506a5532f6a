"""A spline and its conditioner as vector code from Numba, with their analytic derivative.

The batch goes in blocks that fit in the cache, and each block in panels: see `lanes`.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows import network_kernel
from karush.plugins.flows.lanes import empty_panels, filled, from_panels, inlined, kernel, load, store, to_panels
from karush.plugins.flows.spline import BOUND, KNEE, REACH, across_bin, positive, rise, run
from karush.plugins.threads import map_blocks

_BLOCK_CELLS = 2**18
_FEWEST_BLOCK_ROWS = 256
_FEWEST_BLOCKS_FOR_THREADS = 3

for _shared in (positive, rise, run, across_bin):
    inlined(_shared)

# Once glibc has freed a chunk this large it keeps its heap, and stops paging in each step's arrays anew.
np.empty(2**25 - 2**16, np.uint8)


def forward(inputs: Sequence[Array], keep: bool, inverse: bool = False) -> tuple[list[Array], list[Array]]:
    """The results of `spline.spline(*inputs)`, and if asked to `keep` them, each block's panels for `backward`."""
    columns, given, *weights = inputs
    results = np.empty((2 * len(columns), columns.shape[1]), columns.dtype)

    def block(rows: slice) -> list[Array]:
        x, layers = to_panels(columns[:, rows]), network_kernel.forward(to_panels(given[:, rows]), weights)
        panels = empty_panels(len(x), len(results), x.dtype)
        _push_forward(x, layers[-1], inverse, panels, _sizes(x, layers[-1]))
        results[:, rows] = from_panels(panels, rows.stop - rows.start)
        return [x, *layers] if keep else []

    kept = [panels for each in map_blocks(block, _blocks(inputs), _FEWEST_BLOCKS_FOR_THREADS) for panels in each]
    return [results[: len(columns)], np.add.reduce(np.log(results[len(columns) :]))], kept


def backward(inputs: Sequence[Array], kept: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
    """The gradients of the inputs of `forward`, from those of its results."""
    (columns, given, *weights), d_results = inputs, np.concatenate([gradients[0], gradients[1][None]])
    d_columns, d_given = np.empty(columns.shape, columns.dtype), np.empty(given.shape, given.dtype)
    blocks, each = _blocks(inputs), len(weights) // 2 + 2

    def block(number: int) -> list[Array]:
        (x, *layers, raw), rows = kept[number * each : (number + 1) * each], blocks[number]
        d_x, d_raw = np.empty_like(x), empty_panels(*raw.shape[:2], x.dtype)
        _pull_back(x, raw, to_panels(d_results[:, rows]), d_x, d_raw, _sizes(x, raw))
        d_first, d_weights = network_kernel.backward(layers, weights, d_raw)
        count = rows.stop - rows.start
        d_columns[:, rows], d_given[:, rows] = from_panels(d_x, count), from_panels(d_first, count)
        return d_weights

    shares = map_blocks(block, range(len(blocks)), _FEWEST_BLOCKS_FOR_THREADS)
    return [d_columns, d_given, *reduce(lambda total, share: list(map(np.add, total, share)), shares)]


inverse = partial(forward, inverse=True)


def _blocks(inputs: Sequence[Array]) -> list[slice]:
    """Runs of rows. There is always one, so that an empty batch has gradients too."""
    rows, height = inputs[0].shape[1], sum(map(len, inputs[1::2]))
    size = (_BLOCK_CELLS // (height * _FEWEST_BLOCK_ROWS) + 1) * _FEWEST_BLOCK_ROWS
    return [slice(at, min(at + size, rows)) for at in range(0, rows or 1, size)]


def _sizes(x: Array, raw: Array) -> Array:
    """Room for the width and the height of each bin."""
    return np.empty((2, (raw.shape[1] // x.shape[1] + 1) // 3, x.shape[2]), x.dtype)


@inlined
def _find_bin(x: Tensor, raw: Array, panel: int, column: int, side: int, sizes: Array) -> Tensor:
    """The bin that holds `x` on one side, and what `across_bin` needs of it."""
    bins, zero = sizes.shape[1], filled(x, 0)
    columns, source_total, target_total = raw.shape[1] // (3 * bins - 1), zero, zero
    for k in range(bins):
        width = positive(load(raw, panel, (side * bins + k) * columns + column), KNEE, REACH)
        height = positive(load(raw, panel, ((1 - side) * bins + k) * columns + column), KNEE, REACH)
        store(sizes, 0, k, width)
        store(sizes, 1, k, height)
        source_total, target_total = source_total + width, target_total + height
    place = (x + BOUND) * source_total / (2 * BOUND)
    index = left = bottom = width = height = first = last = knot = level = before = zero
    for k in range(bins):
        passed = knot <= place
        after = load(raw, panel, (2 * bins + k) * columns + column) if k < bins - 1 else zero
        index, first, last = ops.where(passed, k, index), ops.where(passed, before, first), ops.where(passed, after, last)
        left, width = ops.where(passed, knot, left), ops.where(passed, load(sizes, 0, k), width)
        bottom, height = ops.where(passed, level, bottom), ops.where(passed, load(sizes, 1, k), height)
        knot, level, before = knot + load(sizes, 0, k), level + load(sizes, 1, k), after
    share = (place - left) / width
    share = ops.where(share > 1, 1, share)
    return index, share, (left, width, source_total), (bottom, height, target_total), first, last


@kernel
def _push_forward(columns: Array, raw: Array, inverse: bool, results: Array, sizes: Array) -> None:
    """`results` gets the moved columns, and then their slopes."""
    for panel in range(len(columns)):
        for column in range(columns.shape[1]):
            x = load(columns, panel, column)
            _, share, source, target, first, last = _find_bin(x, raw, panel, column, int(inverse), sizes)
            y, slope = across_bin(share, source, target, first, last, inverse)
            store(results, panel, column, ops.where(abs(x) < BOUND, y, x))
            store(results, panel, columns.shape[1] + column, ops.where(abs(x) < BOUND, slope, 1))


@kernel
def _pull_back(columns: Array, raw: Array, d_results: Array, d_columns: Array, d_raw: Array, sizes: Array) -> None:
    """`d_results` has the gradients of the moved columns, and then that of the log-determinant."""
    bins, count = sizes.shape[1], columns.shape[1]
    for panel in range(len(columns)):
        for column in range(count):
            x, d_y = load(columns, panel, column), load(d_results, panel, column)
            inside = abs(x) < BOUND
            x, d_log_slope = ops.where(inside, x, 0), ops.where(inside, load(d_results, panel, count), 0)
            index, t, source, target, first, last = _find_bin(x, raw, panel, column, 0, sizes)
            d_x, d_widths, d_heights, d_first, d_last = _bin_gradient(
                x, t, source, target, first, last, ops.where(inside, d_y, 0), d_log_slope
            )
            store(d_columns, panel, column, ops.where(inside, d_x, d_y))
            for k in range(bins):
                _spread(raw, panel, k * count + column, k - index, d_widths, d_raw)
                _spread(raw, panel, (bins + k) * count + column, k - index, d_heights, d_raw)
            for k in range(bins - 1):
                d_slope = ops.where(index == k, d_last, ops.where(index == k + 1, d_first, 0))
                store(d_raw, panel, (2 * bins + k) * count + column, d_slope)


@inlined
def _spread(raw: Array, panel: int, row: int, distance: Tensor, d_sizes: Tensor, d_raw: Array) -> None:
    """Give a raw width or height its gradient, by whether it lies before, at or after the chosen bin."""
    d_size = ops.where(distance < 0, d_sizes[0], ops.where(distance > 0, d_sizes[2], d_sizes[1]))
    store(d_raw, panel, row, d_size * _positive_slope(load(raw, panel, row)))


@inlined
def _positive_slope(raw: Tensor) -> Tensor:
    base, lean = KNEE + abs(raw), REACH * raw
    below = base - lean
    return 4 * KNEE * REACH * (base + lean) / (below * below * below)


@inlined
def _bin_gradient(
    x: Tensor,
    t: Tensor,
    source: Tensor,
    target: Tensor,
    raw_first: Tensor,
    raw_last: Tensor,
    d_y: Tensor,
    d_log_slope: Tensor,
) -> Tensor:
    """The gradients of `x`, of the widths and the heights before, at and after its bin, and of the two raw slopes."""
    (_, width, widths), (bottom, height, heights) = source, target
    first, last = positive(raw_first, KNEE, REACH), positive(raw_last, KNEE, REACH)
    chord, d_bottom = height * widths / (width * heights), 2 * BOUND * d_y / heights
    share = rise(t, chord, first, last)[0]
    d_t, d_chord, d_first, d_last = _rise_gradient(t, share, chord, first, last, d_bottom * height, d_log_slope)
    d_left, d_log_chord = -d_t / width, d_chord * chord
    d_widths = d_log_chord / widths - d_left * (x + BOUND) / (2 * BOUND)
    d_heights = -(d_log_chord + d_bottom * (bottom + share * height)) / heights
    return (
        -d_left * widths / (2 * BOUND),
        (d_widths + d_left, d_widths + d_left * t - d_log_chord / width, d_widths),
        (d_heights + d_bottom, d_heights + d_bottom * share + d_log_chord / height, d_heights),
        d_first * _positive_slope(raw_first),
        d_last * _positive_slope(raw_last),
    )


@inlined
def _rise_gradient(
    t: Tensor, share: Tensor, chord: Tensor, first: Tensor, last: Tensor, d_share: Tensor, d_log_slope: Tensor
) -> Tensor:
    """The gradients of the arguments of `rise`, from those of its `share` and of the log of its slope."""
    u = 1 - t
    scale = 1 / (chord * (t * t + u * u) + (first + last) * t * u)
    d_below, d_above = (d_share * (1 - share) - 2 * d_log_slope) * scale, (-d_share * share - 2 * d_log_slope) * scale
    d_top = d_log_slope / (last * t * t + 2 * chord * t * u + first * u * u)
    d_t = d_below * (2 * chord * t + first * (u - t)) + d_above * (last * (u - t) - 2 * chord * u)
    d_t += 2 * d_top * (last * t + chord * (u - t) - first * u)
    d_chord = d_below * t * t + d_above * u * u + 2 * (d_top * t * u + d_log_slope / chord)
    return d_t, d_chord, (d_below * t + d_top * u) * u, (d_above * u + d_top * t) * t
