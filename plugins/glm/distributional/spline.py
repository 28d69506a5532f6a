"""A flow in one dimension whose map to the uniform distribution is a quadratic spline.

The density is the spline's slope: linear between evenly spaced knots, and exponential beyond the outer two. See
Müller, McWilliams, Rousselle, Gross and Novák, "Neural importance sampling" (2019). Unlike a rational-quadratic spline
it has moments in closed form, so a family can hold its mean fixed while the shape changes.

Between the outer knots the density is a sum of hat functions, each scaled by the height at its knot.
"""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor

KNOTS = 21
TAIL_SCALE = 2.0
"""Over this distance a tail falls by a factor of e. It is long, so that an outlier is not ruled out."""

_BOUND = 4.0
_PLACES = np.linspace(-_BOUND, _BOUND, KNOTS)
_GAP = 2 * _BOUND / (KNOTS - 1)
_STARTING_FLOOR = 1e-3
"""Added to the normal curve that the heights start from, whose peak is 1, so that the tails hold some mass."""
_STARTING_LOG_HEIGHTS = np.log(np.exp(-(_PLACES**2) / 2) + _STARTING_FLOOR)
_MAX_LOG_CHANGE = 15.0
_HAS_LEFT_HALF = np.r_[0.0, np.ones(KNOTS - 1)]
_HAS_RIGHT_HALF = _HAS_LEFT_HALF[::-1].copy()
_HAT_AREAS = (_HAS_LEFT_HALF + _HAS_RIGHT_HALF) * _GAP / 2
_HAT_SKEWS = (_HAS_RIGHT_HALF - _HAS_LEFT_HALF) * _GAP**2 / 6
"""Each hat's first moment about its own knot, which is 0 but for the two halves at the ends."""
_HAT_FIRST_MOMENTS = _HAT_AREAS * _PLACES + _HAT_SKEWS
_HAT_SECOND_MOMENTS = _HAT_AREAS * (_PLACES**2 + _GAP**2 / 6) + 2 * _PLACES * _HAT_SKEWS


class QuadraticSpline:
    """A distribution for each of n rows. Every argument and result is (n,), in float64.

    Args:
        log_changes: The logarithm of each knot's height, relative to a standard normal curve: (n, KNOTS).
        right_scale: The right tail's counterpart of `TAIL_SCALE`.
    """

    def __init__(self, log_changes: Tensor, right_scale: Tensor = TAIL_SCALE) -> None:
        bounded = ops.clip(log_changes, -_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)
        # The heights are not normalised. Each result is divided by `_total` instead, which is less work.
        self._heights = ops.exp(bounded + ops.asarray(_STARTING_LOG_HEIGHTS, bounded))
        self._right_scale = right_scale
        self._left_mass = self._heights[:, 0] * TAIL_SCALE
        self._right_mass = self._heights[:, -1] * right_scale
        self._total = self._sum_over_hats(_HAT_AREAS) + self._left_mass + self._right_mass

    def log_density(self, value: Tensor) -> Tensor:
        hats = ops.relu(1 - ops.abs(_gaps_from_knots(value)))
        height = ops.sum(self._heights * hats, 1)
        return ops.log(height / self._total) - self._left_decay(value) - self._right_decay(value)

    def probability(self, low: Tensor, high: Tensor) -> Tensor:
        """Of a value from `low` to `high`. Each part is subtracted by itself, which keeps the digits of a far tail."""
        between_knots = ops.sum(self._heights * (_hat_integrals(high) - _hat_integrals(low)), 1)
        left = self._left_mass * (ops.exp(-self._left_decay(high)) - ops.exp(-self._left_decay(low)))
        right = self._right_mass * (ops.exp(-self._right_decay(low)) - ops.exp(-self._right_decay(high)))
        return (between_knots + left + right) / self._total

    def mean(self) -> Tensor:
        tails = self._right_mass * (_BOUND + self._right_scale) - self._left_mass * (_BOUND + TAIL_SCALE)
        return (self._sum_over_hats(_HAT_FIRST_MOMENTS) + tails) / self._total

    def variance(self) -> Tensor:
        left = self._left_mass * ((_BOUND + TAIL_SCALE) ** 2 + TAIL_SCALE**2)
        right = self._right_mass * ((_BOUND + self._right_scale) ** 2 + self._right_scale**2)
        return (self._sum_over_hats(_HAT_SECOND_MOMENTS) + left + right) / self._total - ops.square(self.mean())

    def exponential_moment(self, rate: Tensor) -> Tensor:
        """E[exp(rate · value)], for a rate above 0 and below 1 / `right_scale`."""
        scaled = self._heights * ops.exp(rate[:, None] * ops.asarray(_PLACES, rate))
        left_halves = ops.matmul(scaled, ops.asarray(_HAS_LEFT_HALF, rate)) * _half_hat_moment(-rate * _GAP)
        right_halves = ops.matmul(scaled, ops.asarray(_HAS_RIGHT_HALF, rate)) * _half_hat_moment(rate * _GAP)
        left_tail = self._left_mass * ops.exp(-_BOUND * rate) / (1 + rate * TAIL_SCALE)
        right_tail = self._right_mass * ops.exp(_BOUND * rate) / (1 - rate * self._right_scale)
        return (left_halves + right_halves + left_tail + right_tail) / self._total

    def quantile(self, level: Array) -> Array:
        """The inverse of the spline, in NumPy."""
        heights = self._heights
        mass_below = level * self._total
        mass_above = (1 - level) * self._total
        bin_masses = (heights[:, :-1] + heights[:, 1:]) * _GAP / 2
        mass_before_bins = self._left_mass[:, None] + np.cumsum(bin_masses, 1) - bin_masses
        bins = np.sum(mass_before_bins[:, 1:] <= mass_below[:, None], 1)
        rows = np.arange(len(heights))
        height = heights[rows, bins]
        slope = (heights[rows, bins + 1] - height) / _GAP
        wanted = np.clip(mass_below - mass_before_bins[rows, bins], 0, bin_masses[rows, bins])
        # The root of height · t + slope · t² / 2 = wanted, in the form that holds for a slope of 0.
        inside = _PLACES[bins] + 2 * wanted / (height + np.sqrt(np.maximum(height**2 + 2 * slope * wanted, 0)))
        with np.errstate(divide="ignore"):
            left = TAIL_SCALE * np.log(np.minimum(mass_below / self._left_mass, 1))
            right = self._right_scale * np.log(np.minimum(mass_above / self._right_mass, 1))
        return np.asarray(inside + left - right)

    def _sum_over_hats(self, values: Array) -> Tensor:
        return ops.matmul(self._heights, ops.asarray(values, self._heights))

    def _left_decay(self, value: Tensor) -> Tensor:
        return ops.relu(-_BOUND - value) / TAIL_SCALE

    def _right_decay(self, value: Tensor) -> Tensor:
        return ops.relu(value - _BOUND) / self._right_scale


def _gaps_from_knots(value: Tensor) -> Tensor:
    """How far each value lies right of each knot, in gaps: (n, KNOTS). A value in a tail counts as the outer knot."""
    return (ops.clip(value, -_BOUND, _BOUND) / _GAP)[:, None] - ops.asarray(_PLACES / _GAP, value)


def _hat_integrals(value: Tensor) -> Tensor:
    """The integral of each hat from its knot to the value, (n, KNOTS)."""
    distance = ops.clip(_gaps_from_knots(value), -1.0, 1.0)
    return distance * (_GAP - _GAP / 2 * ops.abs(distance))


def _half_hat_moment(growth: Tensor) -> Tensor:
    """The integral of (1 - t) exp(growth · t) over one gap, in which t runs from 0 to 1."""
    return _GAP * (ops.expm1(growth) - growth) / ops.square(growth)
