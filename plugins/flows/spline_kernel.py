"""A spline and its conditioner as vector code from Numba, with their analytic derivative.

The batch goes in blocks that fit in the cache, and each block in panels: see `lanes`.
"""

import inspect
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.flows import network_kernel, spline_bin
from karush.plugins.flows.lanes import empty_panels, filled, from_panels, inlined, kernel, load, store, to_panels
from karush.plugins.flows.spline_bin import BOUND, across_bin, bin_gradient, by_place, positive, positive_slope
from karush.plugins.threads import map_blocks

_BLOCK_CELLS = 2**18
_FEWEST_BLOCK_ROWS = 256
_FEWEST_BLOCKS_FOR_THREADS = 3

for _, _shared in inspect.getmembers(spline_bin, inspect.isfunction):
    inlined(_shared)


def forward(inputs: Sequence[Array], keep: bool, inverse: bool = False) -> tuple[list[Array], list[Array]]:
    """The results of `spline.spline(*inputs)`, and if asked to `keep` them, each block's panels for `backward`."""
    columns, given, *weights = _checked(inputs)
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
        d_x, d_raw = np.empty_like(x), empty_panels(len(raw), raw.shape[1], x.dtype)
        _pull_back(x, raw, to_panels(d_results[:, rows]), d_x, d_raw, _sizes(x, raw))
        d_first, d_weights = network_kernel.backward(layers, weights, d_raw)
        count = rows.stop - rows.start
        d_columns[:, rows], d_given[:, rows] = from_panels(d_x, count), from_panels(d_first, count)
        return d_weights

    shares = map_blocks(block, range(len(blocks)), _FEWEST_BLOCKS_FOR_THREADS)
    return [d_columns, d_given, *reduce(lambda total, share: list(map(np.add, total, share)), shares)]


inverse = partial(forward, inverse=True)


def _checked(inputs: Sequence[Array]) -> Sequence[Array]:
    """The kernels check no index, and a conditioner may be the user's own."""
    columns, given, *weights = inputs
    widths = [len(each) for each in inputs[1::2]]
    shapes = [shape for before, after in pairwise(widths) for shape in ((after, before), (after, 1))]
    chained = [weight.shape for weight in weights] == shapes and given.shape[1:] == columns.shape[1:]
    if not chained or widths[-1] % (3 * len(columns)) != 2 * len(columns):
        raise InputError(
            f"A spline of K bins needs (3K - 1) x {len(columns)} parameters for each of {columns.shape[1]} rows, but "
            f"the shapes in its conditioner are {[each.shape[::-1] for each in inputs[1:]]}."
        )
    return inputs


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
        index, first, last = (
            ops.where(passed, k, index),
            ops.where(passed, before, first),
            ops.where(passed, after, last),
        )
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
            d_x, d_widths, d_heights, d_first, d_last = bin_gradient(
                x, t, source, target, first, last, ops.where(inside, d_y, 0), d_log_slope
            )
            store(d_columns, panel, column, ops.where(inside, d_x, d_y))
            for k in range(bins):
                for row, d_sizes in ((k * count + column, d_widths), ((bins + k) * count + column, d_heights)):
                    store(d_raw, panel, row, by_place(k - index, d_sizes) * positive_slope(load(raw, panel, row)))
            for k in range(bins - 1):
                d_slope = ops.where(index == k, d_last, ops.where(index == k + 1, d_first, 0))
                store(d_raw, panel, (2 * bins + k) * count + column, d_slope)
