"""The monotone rational-quadratic spline of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019).

The spline maps [-BOUND, BOUND] onto itself and is the identity outside. For K bins it has 3K - 1 unconstrained
parameters: K widths, K heights and the slopes at the K - 1 inner knots. All zeros give the identity.
"""

from collections.abc import Callable, Sequence
from functools import partial

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.plugins.flows.bijectors.conditioner import layer_outputs, pull_back
from karush.plugins.flows.bijectors.spline_bin import (
    BOUND,
    across_bin,
    bin_gradient,
    by_place,
    positive,
    positive_slope,
)
from karush.plugins.flows.kernels.fused import Step, run_steps


def spline(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool = False) -> Sequence[Tensor]:
    """The moved `columns`, of shape (d, n), and each row's sum of log-slopes.

    The parameters, of shape ((3K - 1) d, n), are what a conditioner with these `weights` makes of `given`.
    """
    inputs = columns, given, *weights
    return run_steps([Step(0, len(weights))], inputs, inverse, partial(formula, inverse=inverse), pullback)


def formula(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`spline` in array operations."""
    found = _find_bins(columns, layer_outputs(given, weights)[-1], inverse)
    y, slope = across_bin(*found.bin, inverse)
    log_slope = ops.where(found.inside, ops.log(slope), ops.zeros_like(y))
    return ops.where(found.inside, y, columns), ops.sum(log_slope, 0)


def pullback(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the inputs of `formula`, from those of its results. Autodiff would scatter and join."""
    (columns, given, *weights), (d_y, d_log_det) = inputs, gradients
    *layers, parameters = layer_outputs(given, weights)
    found, zeros = _find_bins(columns, parameters, inverse=False), ops.zeros_like(columns)
    d_inside = (ops.where(found.inside, each, zeros) for each in (d_y, d_log_det))
    d_x, d_widths, d_heights, d_first, d_last = bin_gradient(found.x, *found.bin, *d_inside)
    bins, rows = (found.raw.shape[0] + 1) // 3, np.arange(found.raw.shape[0])[:, None, None]
    distance = ops.asarray(rows % bins, columns) - found.index
    d_sizes = ops.where(rows < bins, by_place(distance, d_widths), by_place(distance, d_heights))
    d_slopes = ops.where(distance == 0, d_last, ops.where(distance == -1, d_first, zeros))
    d_raw = ops.where(rows < 2 * bins, d_sizes * positive_slope(found.raw), d_slopes)
    d_parameters = ops.reshape(d_raw, ops.shape(parameters))
    return [ops.where(found.inside, d_x, d_y), *pull_back(layers, weights, d_parameters)]


# Not frozen, because torch.compile cannot trace the making of a frozen record.
@attrs.define(eq=False)
class _Found:
    """`x` is 0 where a column is not `inside`. `bin` has the arguments of `across_bin` for the bin at `index`."""

    raw: Tensor
    inside: Tensor
    x: Tensor
    index: Tensor
    bin: tuple[Tensor, Sequence[Tensor], Sequence[Tensor], Tensor, Tensor]


def _find_bins(columns: Tensor, parameters: Tensor, inverse: bool) -> _Found:
    """Bins are on the leading axis, so that every operation runs along the batch."""
    bins, shape = (parameters.shape[0] // columns.shape[0] + 1) // 3, ops.shape(columns)
    raw, zeros = ops.reshape(parameters, (3 * bins - 1, *shape)), ops.zeros_like(columns)
    raw_widths, raw_heights, raw_slopes = ops.split(raw, (bins, bins, bins - 1))
    source, target = map(_knots, (raw_heights, raw_widths) if inverse else (raw_widths, raw_heights))
    inside = abs(columns) < BOUND
    x = ops.where(inside, columns, zeros)
    place = (x + BOUND) * source[bins] / (2 * BOUND)
    index = ops.sum(ops.asarray(source[1:bins] <= place, columns), 0)
    ends = _ends_of_bin(index)
    (left, right), (bottom, top) = ends(source), ends(target)
    first, last = ends(ops.concat([zeros[None], raw_slopes, zeros[None]]))
    source, target = (left, right - left, source[bins]), (bottom, top - bottom, target[bins])
    return _Found(raw, inside, x, index, (_into_unit_interval((place - left) / source[1]), source, target, first, last))


def _knots(raw: Tensor) -> Tensor:
    """Running sums from 0, as a product, which is the fastest way along a leading axis."""
    bins, count, rows = ops.shape(raw)
    running_sum = ops.asarray(np.tri(bins + 1, bins, -1), raw)
    return ops.reshape(running_sum @ ops.reshape(positive(raw), (bins, count * rows)), (bins + 1, count, rows))


def _ends_of_bin(index: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """A function that picks a table's two values around the bin of each entry."""
    shape, index = ops.shape(index), ops.astype(ops.reshape(index, (-1,)), "int64")
    count = ops.asarray(shape[0] * shape[1], index)
    start = index * count + ops.arange(shape[0] * shape[1], index)
    return lambda table: [ops.reshape(ops.take(ops.reshape(table, (-1,)), at), shape) for at in (start, start + count)]


def _into_unit_interval(share: Tensor) -> Tensor:
    # Only rounding puts a share outside, so its derivative stays.
    return share + ops.stop_gradient(ops.clip(share, 0, 1) - share)
