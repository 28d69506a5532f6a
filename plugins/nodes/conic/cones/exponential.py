"""The exponential cone, by which cvxpy states exp, log and entropy."""

from typing import ClassVar

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.conic.cones.base import NO_MULTIPLIER, NO_SLACK, ON_BOUNDARY, Cone, Location, by_case
from karush.plugins.nodes.kkt.tolerances import CONE_KINK, FLAT_FACE, TINY


class Exponential(Cone):
    """s = (a, b, c) with b exp(a / b) <= c, and y = (p, q, w) in the dual cone.

    On the boundary, s is along (r, 1, eʳ) and y along (-1, r - 1, e⁻ʳ). The ratio r is read from whichever of them
    gives it more digits. Where b and p are both zero, the cone has a flat face.
    """

    RATIO_FROM_SLACK = ON_BOUNDARY
    RATIO_FROM_MULTIPLIER = ON_BOUNDARY + 1
    FACE_WITH_SLACK = ON_BOUNDARY + 2
    FACE_WITH_MULTIPLIER = ON_BOUNDARY + 3
    _ZERO_UNKNOWNS: ClassVar = {
        NO_SLACK: (0, 1, 2),
        NO_MULTIPLIER: (3, 4, 5),
        FACE_WITH_SLACK: (1, 3, 5),
        FACE_WITH_MULTIPLIER: (1, 3, 2),
    }

    def locate(self, s: Array, y: Array) -> Location:
        slack_size = np.abs(s).max(axis=-1)
        multiplier_size = np.abs(y).max(axis=-1)
        slack_depth = _exponential_depth(s)
        multiplier_depth = _exponential_depth(_dual_to_primal(y))
        slack_divisor = s[..., 1]
        multiplier_divisor = -y[..., 0]
        on_face = np.maximum(slack_divisor / slack_size, multiplier_divisor / multiplier_size) < FLAT_FACE
        conditions = {
            NO_SLACK: slack_size <= np.maximum(multiplier_depth, CONE_KINK),
            NO_MULTIPLIER: multiplier_size <= np.maximum(slack_depth, CONE_KINK),
            self.FACE_WITH_SLACK: on_face & (s[..., 2] > y[..., 2]),
            self.FACE_WITH_MULTIPLIER: on_face,
            self.RATIO_FROM_SLACK: slack_divisor > multiplier_divisor,
        }
        case = np.select(list(conditions.values()), list(conditions), self.RATIO_FROM_MULTIPLIER)
        violation = -np.minimum(slack_depth, multiplier_depth)
        error = np.maximum(np.abs(self.equations(s, y, case[..., None])).max(axis=-1), violation)
        margin = np.maximum(np.minimum(slack_size, multiplier_size), np.maximum(slack_depth, multiplier_depth))
        return Location(case, error, margin)

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        a, b, c = ops.unstack(s, -1)
        p, q, w = ops.unstack(y, -1)
        case = cases[..., 0]
        from_slack = case == self.RATIO_FROM_SLACK
        r, up, down = self._ratio(a, b, p, q, case)
        same_ratio = ops.where(from_slack, q - p * (1 - r), a - b * r)
        on_curve = ops.stack([c * down - b * up, p * down + w * up, same_ratio], -1)
        on_face = ops.stack([b, p, ops.where(case == self.FACE_WITH_SLACK, w, c)], -1)
        return by_case(cases, s, y, ops.where(cases < self.FACE_WITH_SLACK, on_curve, on_face))

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        # Written out, because complex steps would take a fifth of a whole call.
        a, b, c = np.moveaxis(s, -1, 0)
        p, q, w = np.moveaxis(y, -1, 0)
        case = cases[..., 0]
        from_slack = case == self.RATIO_FROM_SLACK
        r, up, down = self._ratio(a, b, p, q, case)
        zero = np.zeros_like(r)
        one = np.ones_like(r)
        # The axes are the equation, the unknown among (a, b, c, p, q, w), the sample and the cone.
        of_same_ratio = np.where(from_slack, [zero, zero, zero, r - 1, one, zero], [one, -r, zero, zero, zero, zero])
        at_fixed_ratio = np.array(
            [[zero, -up, down, zero, zero, zero], [zero, zero, zero, down, zero, up], of_same_ratio]
        )
        in_ratio = np.array([*np.where(r > 0, [-c * down, -p * down], [-b * up, w * up]), np.where(from_slack, p, -b)])
        of_ratio = np.where(
            from_slack, [1 / b, -r / b, zero, zero, zero, zero], [zero, zero, zero, (1 - r) / p, -1 / p, zero]
        )
        slopes = np.moveaxis(at_fixed_ratio + in_ratio[:, None] * of_ratio, (0, 1), (2, 3))
        # In the other cases, each equation sets one unknown to zero.
        for other, unknowns in self._ZERO_UNKNOWNS.items():
            slopes[case == other] = np.eye(6)[list(unknowns)]
        return slopes[..., :3].reshape(*r.shape, 9), slopes[..., 3:].reshape(*r.shape, 9)

    def _ratio(self, a: Tensor, b: Tensor, p: Tensor, q: Tensor, case: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """r, and eʳ as up / down. Neither of those exceeds one, so nothing overflows."""
        from_slack = case == self.RATIO_FROM_SLACK
        from_multiplier = case == self.RATIO_FROM_MULTIPLIER
        numerator = ops.where(from_slack, a, ops.where(from_multiplier, p - q, 0.0))
        r = numerator / ops.where(from_slack, b, ops.where(from_multiplier, p, 1.0))
        return r, ops.exp(ops.where(r > 0, 0.0, r)), ops.exp(ops.where(r > 0, -r, 0.0))

    def attainable_part(self, residuals: Array, y: Array) -> Array:
        # A term such as 0 * log(u) has p = 0, so p + w eʳ = 0 sends r to minus infinity, and c = b eʳ to zero.
        is_limit = (y[..., :1] == 0) & (np.arange(3) < 2)
        return np.where(is_limit, 0, residuals)


def _dual_to_primal(y: Array) -> Array:
    """A linear map from the dual of the exponential cone onto the cone."""
    return np.stack([y[..., 0] - y[..., 1], -y[..., 0], y[..., 2]], axis=-1)


def _exponential_depth(s: Array) -> Array:
    """About the distance to the boundary of the exponential cone, negative outside it."""
    a, b, c = np.moveaxis(s, -1, 0)
    positive_b = np.maximum(b, TINY)
    positive_c = np.maximum(c, TINY)
    room_in_c = c - positive_b * np.exp(a / positive_b)
    room_in_a = positive_b * np.log(positive_c / positive_b) - a
    room_in_signs = np.minimum(b, c)
    inside = np.minimum(np.minimum(room_in_c, room_in_a), room_in_signs)
    to_curve = np.minimum(np.maximum(room_in_c, room_in_a), room_in_signs)
    to_face = np.minimum(np.minimum(-np.abs(b), c), -a)
    depth: Array = np.where(inside > 0, inside, np.minimum(np.maximum(to_curve, to_face), 0))
    return depth
