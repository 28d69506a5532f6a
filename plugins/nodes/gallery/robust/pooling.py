"""Robust pooling of numbers, an M-estimate of location: Gould, Hartley and Campbell (2019).

The answer is a root of the sum of the penalty's slopes. So it moves by the mean change of the entries, weighted by the
penalty's curvature at each.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.gallery.projections import KINK
from karush.plugins.nodes.gallery.robust.mean_shift import find_best_start
from karush.plugins.nodes.gallery.robust.penalties import FARTHEST, penalty_named
from karush.plugins.nodes.gallery.scalar_roots import rising_root
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.toolkit.nodes import ClosedFormNode, ForwardResult, Shape


class RobustPoolBase(ClosedFormNode):
    """The settings that the pools of numbers and of vectors share."""

    def __init__(self, penalty: str = "huber", scale: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        penalty_named(penalty)
        check_positive("scale", scale)
        self.penalty = penalty
        self.scale = scale


class RobustPool(RobustPoolBase):
    """A mean of the last axis that resists outliers: argmin over u of the sum of penalty((u - x) / scale).

    Args:
        penalty: "huber" is r² / 2 up to |r| = 1 and linear beyond, "pseudo_huber" is sqrt(1 + r²) - 1, "welsch" is
            1 - exp(-r² / 2), "truncated_quadratic" is min(r², 1) / 2, and "quadratic" gives the plain mean. Welsch's
            and the truncated one are not convex, so their search begins at the best of up to 33 order statistics.
        scale: The distance beyond which an entry counts as an outlier.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> float(nodes.RobustPool("welsch")([0.9, 1.0, 1.1, 50.0]).round(6))
        1.0
    """

    def value_shape(self, x: Shape) -> Shape:
        check_positive("scale", self.scale)
        if x == (0,):
            raise InputError("RobustPool needs at least one entry on the last axis.")
        return (1,)

    def saved_shapes(self, x: Shape) -> Sequence[Shape]:
        return [x]

    def forward(self, x: Array) -> ForwardResult:
        penalty = penalty_named(self.penalty)
        scale = float(self.scale)

        def slope_and_curvature(u: Array) -> tuple[Array, Array]:
            distances = self._distances(x, u)
            return _total(penalty.slope(distances)), _total(penalty.curvature(distances)) / scale

        lowest = x.min(axis=1, keepdims=True)
        highest = x.max(axis=1, keepdims=True)
        if penalty.is_convex:
            u = rising_root(slope_and_curvature, np.median(x, axis=1, keepdims=True), lowest, highest)
        else:
            start = find_best_start(np.sort(x, axis=1)[..., None], penalty, scale)
            # Short steps stay in the start's valley.
            u = rising_root(slope_and_curvature, start, lowest, highest, scale / 2)

        slope, curvature = slope_and_curvature(u)
        distances = self._distances(x, u)
        slope_terms = _total(np.abs(penalty.slope(distances)))
        residual = np.abs(slope) / (slope_terms + curvature * (np.abs(u) + scale))
        is_flat = np.abs(curvature) * scale <= (0 if penalty.is_convex else KKT_TOLERANCE * slope_terms)
        on_kink = penalty.has_kink & (np.abs(np.abs(distances) - 1) < KINK).any(axis=1, keepdims=True)
        code = np.select(
            [~np.isfinite(highest - lowest), ~(residual <= KKT_TOLERANCE), is_flat | on_kink, curvature < 0],
            [Status.NOT_FINITE, Status.NOT_CONVERGED, Status.DEGENERATE, Status.NOT_A_MINIMUM],
            Status.OPTIMAL,
        )
        return ForwardResult(u, code[:, 0], residual[:, 0], saved=[_flat_derivative(x - u, is_flat)])

    def vjp(self, x: Tensor, u: Tensor, flat_derivative: Tensor, cotangent: Tensor) -> Tensor:
        is_flat = _total(flat_derivative) > 0
        curvatures = penalty_named(self.penalty).curvature(self._distances(x, u))
        shares = curvatures / ops.where(is_flat, 1.0, _total(curvatures))
        return cotangent * ops.where(is_flat, flat_derivative, shares)

    def output(self, x: Tensor, u: Tensor, flat_derivative: Tensor) -> Tensor:
        return u[:, 0]

    def _distances(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.clip((u - x) / float(self.scale), -FARTHEST, FARTHEST)


def _flat_derivative(offsets: Array, is_flat: Array) -> Array:
    """Where the objective is flat, the answer stays midway between the nearest entries on each side. Elsewhere 0."""
    derivative = np.zeros_like(offsets)
    if not is_flat.any():
        return derivative
    for on_one_side in (offsets, -offsets):
        gaps = np.where(on_one_side > 0, on_one_side, np.inf)
        is_nearest = gaps == gaps.min(axis=1, keepdims=True)
        ties = np.count_nonzero(is_nearest, axis=1, keepdims=True)
        derivative += np.where(is_flat & is_nearest, 0.5 / ties, 0.0)
    return derivative


def _total(x: Tensor) -> Tensor:
    return ops.sum(x, -1, keepdims=True)
