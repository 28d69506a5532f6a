"""The monotone rational-quadratic spline of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019).

The spline maps [-BOUND, BOUND] onto itself and is the identity outside. For K bins it has 3K - 1 unconstrained
parameters: K widths, K heights and the slopes at the K - 1 inner knots. All zeros give the identity.
The first three functions are plain arithmetic, so they run on tensors and also compile into `spline_kernel`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of
from karush.core.kernels import Kernel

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


def run(share: Tensor, chord: Tensor, first: Tensor, last: Tensor, sqrt: Callable[[Tensor], Tensor]) -> Tensor:
    """The `t` at which `rise` reaches `share`: the root of a quadratic, in a form with no cancellation."""
    rest = 1 - share
    tilt, spread = rest * first - share * last, 4 * share * rest * chord * chord
    lead = 2 * share * chord
    return lead / (lead + (tilt + abs(tilt)) + spread / (abs(tilt) + sqrt(tilt * tilt + spread)))


def spline(columns: Tensor, parameters: Tensor, inverse: bool = False) -> Sequence[Tensor]:
    """The moved `columns`, of shape (d, n), and each row's sum of log-slopes. `parameters` is ((3K - 1) d, n)."""
    if backend := backend_of(columns):
        return backend.run_kernel(_kernel(inverse), columns, parameters)
    kernel = _kernel(inverse)
    return (kernel.forward if columns.size >= _SMALLEST_COMPILED else kernel.formula)(columns, parameters)


def formula(columns: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`spline` in array operations. Bins are on the leading axis, so that every operation runs along the batch."""
    bins, shape = (parameters.shape[0] // columns.shape[0] + 1) // 3, ops.shape(columns)
    x, raw = ops.reshape(columns, (-1,)), ops.reshape(parameters, (3 * bins - 1, shape[0] * shape[1]))
    raw_widths, raw_heights, raw_slopes = ops.split(raw, (bins, bins, bins - 1))
    running_sum, zeros = ops.asarray(np.tri(bins + 1, bins, -1), x), ops.zeros_like(x)
    source, target = (running_sum @ positive(sizes) for sizes in (raw_widths, raw_heights))
    source, target = (target, source) if inverse else (source, target)
    inside, source_total, target_total = abs(x) < BOUND, source[bins], target[bins]
    place = (ops.where(inside, x, zeros) + BOUND) * source_total / (2 * BOUND)
    ends = _ends_of_bin(source[1:bins] <= place)
    (left, right), (bottom, top) = ends(source), ends(target)
    first, last = map(positive, ends(ops.concat([zeros[None], raw_slopes, zeros[None]])))
    share = _into_unit_interval((place - left) / (right - left))
    chord = (top - bottom) * source_total / ((right - left) * target_total)
    if inverse:
        share = run(share, 1 / chord, first, last, ops.sqrt)
        log_slope = -ops.log(rise(share, 1 / chord, first, last)[1])
    else:
        share, slope = rise(share, chord, first, last)
        log_slope = ops.log(slope)
    y = ops.where(inside, (bottom + share * (top - bottom)) * (2 * BOUND) / target_total - BOUND, x)
    return ops.reshape(y, shape), ops.sum(ops.reshape(ops.where(inside, log_slope, zeros), shape), 0)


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
    def compiled(name: str, *arrays: Array) -> Sequence[Array]:
        # Imported late, because Numba is slow to load and TensorFlow's training never needs it.
        import karush.plugins.flows.spline_kernel as kernel

        results: Sequence[Array] = getattr(kernel, name)(*arrays)
        return results

    if inverse:
        return Kernel(partial(formula, inverse=True), partial(compiled, "inverse"))
    return Kernel(partial(formula, inverse=False), partial(compiled, "forward"), partial(compiled, "backward"))
