"""The monotone rational-quadratic spline of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019).

The spline maps [-BOUND, BOUND] onto itself and is the identity outside. For K bins it has 3K - 1 unconstrained
parameters: K widths, K heights and the slopes at the K - 1 inner knots. All zeros give the identity.
The first three functions are plain arithmetic, so they run on tensors and also compile into `spline_kernel`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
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


def spline(x: Tensor, parameters: Tensor, inverse: bool = False) -> Sequence[Tensor]:
    """The spline's value and log-slope at `x` of shape (m,), for `parameters` of shape (3K - 1, m)."""
    if backend := backend_of(x):
        return backend.run_kernel(_kernel(inverse), x, parameters)
    return _kernel(inverse).forward(x, parameters) if x.size >= _SMALLEST_COMPILED else formula(x, parameters, inverse)


def formula(x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`spline` in array operations. Bins are on the leading axis, so that every operation runs along the batch."""
    bins = (parameters.shape[0] + 1) // 3
    raw_widths, raw_heights, raw_slopes = ops.split(parameters, (bins, bins, bins - 1))
    source, target = map(positive, (raw_heights, raw_widths) if inverse else (raw_widths, raw_heights))
    inside = abs(x) < BOUND
    source_total, target_total = ops.sum(source, 0), ops.sum(target, 0)
    place = (ops.where(inside, x, ops.zeros_like(x)) + BOUND) * (source_total / (2 * BOUND))
    before, chosen = _locate(ops.stop_gradient(source), ops.stop_gradient(place))
    source_size, target_size = ops.sum(source * chosen, 0), ops.sum(target * chosen, 0)
    first, last = (positive(ops.sum(raw_slopes * knot, 0)) for knot in (chosen[1:], chosen[:-1]))
    share = _into_unit_interval((place - ops.sum(source * before, 0)) / source_size)
    chord = target_size * source_total / (source_size * target_total)
    if inverse:
        share = run(share, 1 / chord, first, last, ops.sqrt)
        log_slope = -ops.log(rise(share, 1 / chord, first, last)[1])
    else:
        share, slope = rise(share, chord, first, last)
        log_slope = ops.log(slope)
    y = (ops.sum(target * before, 0) + share * target_size) * (2 * BOUND / target_total) - BOUND
    return ops.where(inside, y, x), ops.where(inside, log_slope, ops.zeros_like(x))


def _locate(sizes: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """Two 0-1 masks shaped like `sizes`: the bins that end before `place`, and the bin that holds it."""
    bins = sizes.shape[0]
    inner_knots = ops.matmul(ops.asarray(np.tri(bins - 1, bins), sizes), sizes)
    index = ops.sum(ops.asarray(inner_knots <= place, sizes), 0)
    ranks = ops.arange(bins, sizes)[:, None]
    return ops.asarray(ranks < index, sizes), ops.asarray(ops.equal(ranks, index), sizes)


def _into_unit_interval(share: Tensor) -> Tensor:
    # Only rounding puts a share outside, so its derivative stays.
    return share + ops.stop_gradient(ops.clip(share, 0, 1) - share)


@cache
def _kernel(inverse: bool) -> Kernel:
    def compiled(name: str, *arrays: Tensor) -> Sequence[Tensor]:
        from karush.plugins.flows import spline_kernel

        results: Sequence[Tensor] = getattr(spline_kernel, name)(*map(np.ascontiguousarray, arrays))
        return results

    if inverse:
        return Kernel(partial(formula, inverse=True), partial(compiled, "inverse"))
    return Kernel(partial(formula, inverse=False), partial(compiled, "forward"), partial(compiled, "backward"))
