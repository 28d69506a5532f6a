"""The monotone rational-quadratic spline of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019).

The spline maps [-BOUND, BOUND] onto itself and is the identity outside. For K bins it has 3K - 1 unconstrained
parameters: K widths, K heights and the slopes at the K - 1 inner knots. All zeros give the identity.
The first four functions are plain arithmetic, so they run on tensors and also compile into `spline_kernel`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.dispatch import backend_of
from karush.core.kernels import Kernel
from karush.plugins.flows.conditioner import network

BOUND = 4.0
REACH = 5 / 7
KNEE = 4 * REACH
_SMALLEST_COMPILED = 2048
"""Fewer entries than this do not repay the loading of Numba."""


def positive(raw: Tensor, knee: float = KNEE, reach: float = REACH) -> Tensor:
    """Like exp near 0, but cheaper, and bounded by 1/36 and 36 so that no bin or slope can degenerate."""
    base, lean = knee + abs(raw), reach * raw
    ratio = (base + lean) / (base - lean)
    return ratio * ratio


def rise(t: Tensor, chord: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """The share of a bin's height reached at the share `t` of its width, and the slope there.

    `chord` is the bin's height over its width, and `first` and `last` are the slopes at its ends.
    """
    u = 1 - t
    below, above = t * (chord * t + first * u), u * (chord * u + last * t)
    scale = 1 / (below + above)
    relative = chord * scale
    return below * scale, relative * relative * (last * t * t + 2 * chord * t * u + first * u * u)


def run(share: Tensor, chord: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """The `t` at which `rise` reaches `share`: the root of a quadratic, in a form with no cancellation."""
    rest = 1 - share
    tilt, spread = rest * first - share * last, 4 * share * rest * chord * chord
    lead = 2 * share * chord
    return lead / (lead + (tilt + abs(tilt)) + spread / (abs(tilt) + ops.sqrt(tilt * tilt + spread)))


def across_bin(
    share: Tensor, source: Sequence[Tensor], target: Sequence[Tensor], first: Tensor, last: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """The image of the point at a `share` of its bin, and the slope there. `first` and `last` are still raw.

    `source` and `target` hold the bin's start and size on that side, and the total size of all bins.
    """
    first, last = positive(first, KNEE, REACH), positive(last, KNEE, REACH)
    across, along = target[1] * source[2], source[1] * target[2]
    chord = along / across if inverse else across / along
    t = run(share, chord, first, last) if inverse else share
    share, slope = rise(t, chord, first, last)
    y = (target[0] + (t if inverse else share) * target[1]) * (2 * BOUND) / target[2] - BOUND
    return y, 1 / slope if inverse else slope


def spline(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool = False) -> Sequence[Tensor]:
    """The moved `columns`, of shape (d, n), and each row's sum of log-slopes.

    The parameters, of shape ((3K - 1) d, n), are what a conditioner with these `weights` makes of `given`.
    """
    inputs = columns, given, *weights
    if backend := backend_of(columns):
        return backend.run_kernel(_kernel(inverse), *inputs)
    if columns.size < _SMALLEST_COMPILED:
        return formula(*inputs, inverse=inverse)
    return _kernel(inverse).forward(inputs, False)[0]


def formula(columns: Tensor, given: Tensor, *weights: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`spline` in array operations. Bins are on the leading axis, so that every operation runs along the batch."""
    parameters, shape = network(given, weights), ops.shape(columns)
    bins = (parameters.shape[0] // columns.shape[0] + 1) // 3
    x, raw = ops.reshape(columns, (-1,)), ops.reshape(parameters, (3 * bins - 1, shape[0] * shape[1]))
    raw_widths, raw_heights, raw_slopes = ops.split(raw, (bins, bins, bins - 1))
    running_sum, zeros = ops.asarray(np.tri(bins + 1, bins, -1), x), ops.zeros_like(x)
    source, target = (running_sum @ positive(sizes) for sizes in (raw_widths, raw_heights))
    source, target = (target, source) if inverse else (source, target)
    inside, source_total = abs(x) < BOUND, source[bins]
    place = (ops.where(inside, x, zeros) + BOUND) * source_total / (2 * BOUND)
    ends = _ends_of_bin(source[1:bins] <= place)
    (left, right), (bottom, top) = ends(source), ends(target)
    first, last = ends(ops.concat([zeros[None], raw_slopes, zeros[None]]))
    source, target = (left, right - left, source_total), (bottom, top - bottom, target[bins])
    y, slope = across_bin(_into_unit_interval((place - left) / source[1]), source, target, first, last, inverse)
    log_slope = ops.where(inside, ops.log(slope), zeros)
    return ops.reshape(ops.where(inside, y, x), shape), ops.sum(ops.reshape(log_slope, shape), 0)


def _ends_of_bin(passed: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """From the inner knots that each entry has `passed`, a function that picks a table's two values around it."""
    count, index = ops.shape(passed)[1], ops.sum(ops.astype(passed, "int64"), 0)
    start = index * ops.asarray(count, index) + ops.arange(count, index)
    both = ops.concat([start, start + ops.asarray(count, index)])
    return lambda table: ops.unstack(ops.reshape(ops.take(ops.reshape(table, (-1,)), both), (2, count)))


def _into_unit_interval(share: Tensor) -> Tensor:
    # Only rounding puts a share outside, so its derivative stays.
    return share + ops.stop_gradient(ops.clip(share, 0, 1) - share)


@cache
def _kernel(inverse: bool) -> Kernel:
    def compiled(name: str, *arguments: Any) -> Any:
        # Imported late, because Numba is slow to load and a few rows never need it.
        import karush.plugins.flows.spline_kernel as kernel

        return getattr(kernel, name)(*arguments)

    if inverse:
        return Kernel(partial(formula, inverse=True), partial(compiled, "inverse"))
    return Kernel(partial(formula, inverse=False), partial(compiled, "forward"), partial(compiled, "backward"))
