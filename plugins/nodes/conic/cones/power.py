"""The power cone of three dimensions, by which cvxpy states exact powers, p-norms and geometric means."""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.conic.cones.base import NO_MULTIPLIER, NO_SLACK, ON_BOUNDARY, Cone, Location, by_case
from karush.plugins.nodes.kkt.tolerances import CONE_KINK, NEGLIGIBLE, TINY

_HELD_AT_ZERO = 1e-6
"""A c below this share of what its equation asks for is taken to be held there by another constraint."""


class PowerCone(Cone):
    """s = (a, b, c) with a^t b^(1 - t) >= |c|, and y = (p, q, w) in the dual cone. `exponents` has each cone's t.

    With k = 1 / t, on the boundary s is along (|r|^k, 1, r) and y along (1, (k - 1) |r|^k, -k r |r|^(k - 2)). These
    are smooth in r = c / b if k >= 2, and otherwise in the ratio -w / (k p). They cover all the boundary but b = 0,
    so where b is the smaller the first two entries swap roles.

    If k < 2 and another constraint holds c at zero, as a bound does to |u|^1.5, then w = 0 is a multiple root, which
    Newton's method never reaches. The cases on that edge solve w = 0 itself.
    """

    SWAPPED = ON_BOUNDARY + 1
    ON_EDGE = ON_BOUNDARY + 2
    SWAPPED_ON_EDGE = ON_BOUNDARY + 3

    def __init__(self, exponents: Array) -> None:
        self.exponents = exponents

    def locate(self, s: Array, y: Array) -> Location:
        alpha = self.exponents
        slack_size = np.abs(s).max(axis=-1)
        multiplier_size = np.abs(y).max(axis=-1)
        slack_depth = _power_depth(s, alpha)
        multiplier_depth = _power_depth(y / np.stack([alpha, 1 - alpha, np.ones_like(alpha)], -1), alpha)
        conditions = {
            NO_SLACK: slack_size <= np.maximum(multiplier_depth, CONE_KINK),
            NO_MULTIPLIER: multiplier_size <= np.maximum(slack_depth, CONE_KINK),
            self.SWAPPED: s[..., 0] * y[..., 1] > s[..., 1] * y[..., 0],
        }
        case = np.select(list(conditions.values()), list(conditions), ON_BOUNDARY)
        own_exponent = np.where(case == self.SWAPPED, 1 - alpha, alpha)
        shortfall = np.abs(self.equations(s, y, case[..., None])[..., 2])
        on_edge = (case >= ON_BOUNDARY) & (own_exponent > 0.5) & (np.abs(s[..., 2]) < _HELD_AT_ZERO * shortfall)
        case[on_edge] += self.ON_EDGE - ON_BOUNDARY
        violation = -np.minimum(slack_depth, multiplier_depth)
        error = np.maximum(np.abs(self.equations(s, y, case[..., None])).max(axis=-1), violation)
        margin = np.maximum(np.minimum(slack_size, multiplier_size), np.maximum(slack_depth, multiplier_depth))
        return Location(case, error, np.where(on_edge, 0, margin))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        swapped = (cases == self.SWAPPED) | (cases == self.SWAPPED_ON_EDGE)
        a, b, c = ops.unstack(ops.where(swapped, ops.take(s, np.array([1, 0, 2]), -1), s), -1)
        p, q, w = ops.unstack(ops.where(swapped, ops.take(y, np.array([1, 0, 2]), -1), y), -1)
        alpha = ops.asarray(self.exponents, cases, "float64")
        k = 1 / ops.where(swapped[..., 0], 1 - alpha, alpha)
        from_slack = k >= 2
        on_boundary = cases[..., 0] >= ON_BOUNDARY
        numerator = ops.where(on_boundary, ops.where(from_slack, c, -w), 0.0)
        ratio = numerator / ops.where(on_boundary, ops.where(from_slack, b, k * p), 1.0)
        exponent = ops.where(from_slack, k, k / (k - 1))
        # A ratio of zero gets a stand-in, since the slope of the logarithm would make NaN of every derivative.
        magnitude = ops.where(ratio > NEGLIGIBLE, ratio, ops.where(ratio < -NEGLIGIBLE, -ratio, NEGLIGIBLE))
        odd_power = ratio * ops.exp((exponent - 2) * ops.log(magnitude))
        even_power = ratio * odd_power
        same_ratio = ops.where(from_slack, w + k * p * odd_power, c - b * odd_power)
        same_ratio = ops.where(cases[..., 0] >= self.ON_EDGE, w, same_ratio)
        return by_case(cases, s, y, ops.stack([a - b * even_power, q - (k - 1) * p * even_power, same_ratio], -1))


def _power_depth(s: Array, alpha: Array) -> Array:
    """About the distance to the boundary of the power cone, negative outside it."""
    a, b, c = np.moveaxis(s, -1, 0)
    positive_a = np.maximum(a, TINY)
    positive_b = np.maximum(b, TINY)
    room_in_a = a - (np.abs(c) / positive_b ** (1 - alpha)) ** (1 / alpha)
    room_in_b = b - (np.abs(c) / positive_a**alpha) ** (1 / (1 - alpha))
    room_in_c = positive_a**alpha * positive_b ** (1 - alpha) - np.abs(c)
    rooms = np.stack([room_in_a, room_in_b, room_in_c])
    inside = rooms.min(axis=0)
    outside = np.minimum(np.minimum(rooms.max(axis=0), 0), np.minimum(a, b))
    depth: Array = np.where(inside > 0, inside, outside)
    return depth
