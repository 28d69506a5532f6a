"""A spline inside one bin, and its analytic derivative.

These functions are plain arithmetic, so they run on tensors and also compile into `spline_kernel`.
"""

from collections.abc import Sequence

from karush.core import ops
from karush.core.arrays import Tensor

BOUND = 4.0
_REACH = 5 / 7
_KNEE = 4 * _REACH


def positive(raw: Tensor) -> Tensor:
    """Like exp near 0, but cheaper, and bounded by 1/36 and 36 so that no bin or slope can degenerate."""
    base, lean = _KNEE + abs(raw), _REACH * raw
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
    first, last = positive(first), positive(last)
    across, along = target[1] * source[2], source[1] * target[2]
    chord = along / across if inverse else across / along
    t = run(share, chord, first, last) if inverse else share
    share, slope = rise(t, chord, first, last)
    y = (target[0] + (t if inverse else share) * target[1]) * (2 * BOUND) / target[2] - BOUND
    return y, 1 / slope if inverse else slope


def positive_slope(raw: Tensor) -> Tensor:
    base, lean = _KNEE + abs(raw), _REACH * raw
    below = base - lean
    return 4 * _KNEE * _REACH * (base + lean) / (below * below * below)


def bin_gradient(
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
    first, last = positive(raw_first), positive(raw_last)
    chord, d_bottom = height * widths / (width * heights), 2 * BOUND * d_y / heights
    share = rise(t, chord, first, last)[0]
    d_t, d_chord, d_first, d_last = rise_gradient(t, share, chord, first, last, d_bottom * height, d_log_slope)
    d_left, d_log_chord = -d_t / width, d_chord * chord
    d_widths = d_log_chord / widths - d_left * (x + BOUND) / (2 * BOUND)
    d_heights = -(d_log_chord + d_bottom * (bottom + share * height)) / heights
    return (
        -d_left * widths / (2 * BOUND),
        (d_widths + d_left, d_widths + d_left * t - d_log_chord / width, d_widths),
        (d_heights + d_bottom, d_heights + d_bottom * share + d_log_chord / height, d_heights),
        d_first * positive_slope(raw_first),
        d_last * positive_slope(raw_last),
    )


def rise_gradient(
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


def by_place(distance: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """One of three `gradients`, for a bin at this `distance` before, at or after the chosen one."""
    return ops.where(distance < 0, gradients[0], ops.where(distance > 0, gradients[2], gradients[1]))
