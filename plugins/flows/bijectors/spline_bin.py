"""A rational-quadratic spline inside one bin, its inverse, and its analytic derivative.

With the bin scaled to the unit square, t the input, u = 1 - t, s the slope of the chord, and d0 and d1 the slopes at
its ends, the output is

    t (s t + d0 u) / (t (s t + d0 u) + u (s u + d1 t))

This is equation 4 of Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019), with no subtraction left.
The functions are plain arithmetic, so they run on tensors and also compile into `kernels/spline.py`. A name that
begins with `d_` is the gradient of the loss with respect to the rest of the name.
"""

from typing import TypeAlias

from karush.core import ops
from karush.core.arrays import Tensor

Span: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""A bin along one axis: its start, its size and the total size of all bins, before they are scaled to the range."""
BySide: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""A gradient for the size of any bin before the chosen one, of that one, and of any after it."""

BOUND = 4.0
_SATURATION = 5 / 7
"""Sets the limit of `positive`: ((1 + 5/7) / (1 - 5/7))^2 = 36."""
_KNEE = 4 * _SATURATION
"""Gives `positive` the slope 1 at 0."""


def positive(raw: Tensor) -> Tensor:
    """Like exp near 0, but cheaper, and bounded by 1/36 and 36 so that no bin or slope can degenerate."""
    even = _KNEE + abs(raw)
    odd = _SATURATION * raw
    ratio = (even + odd) / (even - odd)
    return ratio * ratio


def positive_slope(raw: Tensor) -> Tensor:
    """The derivative of `positive`."""
    even = _KNEE + abs(raw)
    odd = _SATURATION * raw
    denominator = even - odd
    return 4 * _KNEE * _SATURATION * (even + odd) / (denominator * denominator * denominator)


def rational_quadratic(t: Tensor, chord: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """The share of a bin's height that is reached at the share `t` of its width, and the slope there.

    `chord` is the bin's height over its width, and `first` and `last` are the slopes at its ends.
    """
    u = 1 - t
    below = t * (chord * t + first * u)
    above = u * (chord * u + last * t)
    scale = 1 / (below + above)
    relative_chord = chord * scale
    return below * scale, relative_chord * relative_chord * (last * t * t + 2 * chord * t * u + first * u * u)


def invert_rational_quadratic(share: Tensor, chord: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """The `t` at which `rational_quadratic` gives `share`: the root of a quadratic, in a form with no cancellation."""
    rest = 1 - share
    b = rest * first - share * last
    minus_4ac = 4 * share * rest * chord * chord
    numerator = 2 * share * chord
    return numerator / (numerator + (b + abs(b)) + minus_4ac / (abs(b) + ops.sqrt(b * b + minus_4ac)))


def map_in_bin(
    share: Tensor, source: Span, target: Span, raw_first: Tensor, raw_last: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """The image of the point at a `share` of its bin on the `source` axis, and the slope of that map there."""
    _, source_size, source_total = source
    target_start, target_size, target_total = target
    first = positive(raw_first)
    last = positive(raw_last)
    rise = target_size * source_total
    run = source_size * target_total
    if inverse:
        chord = run / rise
        target_share = invert_rational_quadratic(share, chord, first, last)
        slope = 1 / rational_quadratic(target_share, chord, first, last)[1]
    else:
        target_share, slope = rational_quadratic(share, rise / run, first, last)
    return (target_start + target_share * target_size) * (2 * BOUND) / target_total - BOUND, slope


def bin_gradient(
    x: Tensor,
    t: Tensor,
    source: Span,
    target: Span,
    raw_first: Tensor,
    raw_last: Tensor,
    d_y: Tensor,
    d_log_slope: Tensor,
) -> tuple[Tensor, BySide, BySide, Tensor, Tensor]:
    """The gradients of `x`, the widths, the heights and the two raw slopes, for the forward `map_in_bin`."""
    _, width, total_width = source
    bottom, height, total_height = target
    first = positive(raw_first)
    last = positive(raw_last)
    chord = height * total_width / (width * total_height)
    share = rational_quadratic(t, chord, first, last)[0]
    d_bottom = 2 * BOUND * d_y / total_height
    d_t, d_chord, d_first, d_last = rational_quadratic_gradient(
        t, share, chord, first, last, d_bottom * height, d_log_slope
    )
    d_left = -d_t / width
    d_log_chord = d_chord * chord
    d_total_width = d_log_chord / total_width - d_left * (x + BOUND) / (2 * BOUND)
    d_total_height = -(d_log_chord + d_bottom * (bottom + share * height)) / total_height
    return (
        -d_left * total_width / (2 * BOUND),
        (d_total_width + d_left, d_total_width + d_left * t - d_log_chord / width, d_total_width),
        (d_total_height + d_bottom, d_total_height + d_bottom * share + d_log_chord / height, d_total_height),
        d_first * positive_slope(raw_first),
        d_last * positive_slope(raw_last),
    )


def rational_quadratic_gradient(
    t: Tensor, share: Tensor, chord: Tensor, first: Tensor, last: Tensor, d_share: Tensor, d_log_slope: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the arguments of `rational_quadratic`, from those of its `share` and of its slope's log."""
    u = 1 - t
    scale = 1 / (chord * (t * t + u * u) + (first + last) * t * u)
    d_below = (d_share * (1 - share) - 2 * d_log_slope) * scale
    d_above = (-d_share * share - 2 * d_log_slope) * scale
    d_numerator = d_log_slope / (last * t * t + 2 * chord * t * u + first * u * u)
    d_t = d_below * (2 * chord * t + first * (u - t)) + d_above * (last * (u - t) - 2 * chord * u)
    d_t += 2 * d_numerator * (last * t + chord * (u - t) - first * u)
    d_chord = d_below * t * t + d_above * u * u + 2 * (d_numerator * t * u + d_log_slope / chord)
    d_first = (d_below * t + d_numerator * u) * u
    d_last = (d_above * u + d_numerator * t) * t
    return d_t, d_chord, d_first, d_last


def select_by_side(distance: Tensor, gradients: BySide) -> Tensor:
    """The gradient for a bin at this signed `distance` from the chosen one."""
    before, own, after = gradients
    return ops.where(distance < 0, before, ops.where(distance > 0, after, own))
