"""The monotone rational-quadratic spline of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019).

The spline maps [-BOUND, BOUND] onto itself and is the identity outside. For K bins it has 3K - 1 unconstrained, or
raw, parameters: K widths, K heights and the slopes at the K - 1 inner knots. All zeros give the identity. This file
finds each value's bin with tensor operations, and `spline_bin` has the formula inside one.
"""

from collections.abc import Callable, Sequence
from functools import partial

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.plugins.flows.bijectors.conditioner import activations, backpropagate
from karush.plugins.flows.bijectors.spline_bin import (
    BOUND,
    Span,
    bin_gradient,
    map_in_bin,
    positive,
    positive_slope,
    select_by_side,
)
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind, run_fused


def spline(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool = False) -> Sequence[Tensor]:
    """The moved `columns`, of shape (d, n), and each row's sum of log-slopes, by the backend's fastest route.

    The raw parameters, of shape ((3K - 1) d, n), are what a conditioner with these `weights` makes of `given`.
    """
    layer = FusedLayer(LayerKind.SPLINE, kept=0, weight_count=len(weights))
    return run_fused([layer], (columns, given, *weights), inverse, partial(formula, inverse=inverse), pullback)


def formula(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`spline` in tensor operations."""
    found = _find_bins(columns, activations(given, weights)[-1], inverse)
    y, slope = map_in_bin(found.share, found.source, found.target, found.raw_first, found.raw_last, inverse)
    log_slope = ops.where(found.inside, ops.log(slope), ops.zeros_like(y))
    return ops.where(found.inside, y, columns), ops.sum(log_slope, 0)


def pullback(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the inputs of `formula`, from those of its results, without the scatters of autodiff."""
    columns, given, *weights = inputs
    d_y, d_log_det = gradients
    *layer_inputs, parameters = activations(given, weights)
    found = _find_bins(columns, parameters, inverse=False)
    zeros = ops.zeros_like(columns)
    d_x, d_widths, d_heights, d_first, d_last = bin_gradient(
        found.x,
        found.share,
        found.source,
        found.target,
        found.raw_first,
        found.raw_last,
        ops.where(found.inside, d_y, zeros),
        ops.where(found.inside, d_log_det, zeros),
    )
    bins = (found.raw.shape[0] + 1) // 3
    parameter = np.arange(found.raw.shape[0])[:, None, None]
    distance = ops.asarray(parameter % bins, columns) - found.index
    d_sizes = ops.where(parameter < bins, select_by_side(distance, d_widths), select_by_side(distance, d_heights))
    d_slopes = ops.where(distance == 0, d_last, ops.where(distance == -1, d_first, zeros))
    d_raw = ops.where(parameter < 2 * bins, d_sizes * positive_slope(found.raw), d_slopes)
    d_parameters = ops.reshape(d_raw, ops.shape(parameters))
    return [ops.where(found.inside, d_x, d_y), *backpropagate(layer_inputs, weights, d_parameters)]


# Not frozen, because torch.compile cannot trace the making of a frozen record.
@attrs.define(eq=False)
class _FoundBins:
    """The bin of each value, by its `index`. The fields from `share` on are the arguments of `map_in_bin`."""

    raw: Tensor
    inside: Tensor
    x: Tensor
    """The values, with 0 for those that are not `inside` the spline's range."""
    index: Tensor
    share: Tensor
    source: Span
    target: Span
    raw_first: Tensor
    raw_last: Tensor


def _find_bins(columns: Tensor, parameters: Tensor, inverse: bool) -> _FoundBins:
    """Bins are on the leading axis, so that every operation runs along the batch."""
    bins = (parameters.shape[0] // columns.shape[0] + 1) // 3
    raw = ops.reshape(parameters, (3 * bins - 1, *ops.shape(columns)))
    raw_widths, raw_heights, raw_slopes = ops.split(raw, (bins, bins, bins - 1))
    source_knots = _knots(raw_heights if inverse else raw_widths)
    target_knots = _knots(raw_widths if inverse else raw_heights)
    zeros = ops.zeros_like(columns)
    inside = abs(columns) < BOUND
    x = ops.where(inside, columns, zeros)
    position = (x + BOUND) * source_knots[bins] / (2 * BOUND)
    index = ops.sum(ops.asarray(source_knots[1:bins] <= position, columns), 0)
    gather_ends = _make_gather(index)
    left, right = gather_ends(source_knots)
    bottom, top = gather_ends(target_knots)
    raw_first, raw_last = gather_ends(ops.concat([zeros[None], raw_slopes, zeros[None]]))
    width = right - left
    source = (left, width, source_knots[bins])
    target = (bottom, top - bottom, target_knots[bins])
    share = _clip_to_unit_interval((position - left) / width)
    return _FoundBins(raw, inside, x, index, share, source, target, raw_first, raw_last)


def _knots(raw_sizes: Tensor) -> Tensor:
    """Cumulative sums from 0, as a matrix product, which is the fastest way along a leading axis."""
    bins, features, rows = ops.shape(raw_sizes)
    cumulative_sum = ops.asarray(np.tri(bins + 1, bins, -1), raw_sizes)
    sizes = ops.reshape(positive(raw_sizes), (bins, features * rows))
    return ops.reshape(cumulative_sum @ sizes, (bins + 1, features, rows))


def _make_gather(index: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """A function that takes, from values at the knots, the two at the ends of the bin at each `index`."""
    shape = ops.shape(index)
    index = ops.astype(ops.reshape(index, (-1,)), "int64")
    stride = ops.asarray(shape[0] * shape[1], index)
    first = index * stride + ops.arange(shape[0] * shape[1], index)

    def gather_ends(at_knots: Tensor) -> list[Tensor]:
        flat = ops.reshape(at_knots, (-1,))
        return [ops.reshape(ops.take(flat, positions), shape) for positions in (first, first + stride)]

    return gather_ends


def _clip_to_unit_interval(share: Tensor) -> Tensor:
    # Only rounding puts a share outside, so its derivative stays.
    return share + ops.stop_gradient(ops.clip(share, 0, 1) - share)
