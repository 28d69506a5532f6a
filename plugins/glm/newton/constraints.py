"""Constraints that are linear in a GLM's coefficients and in its mean predictions, with their derivatives."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.plugins.glm.newton.constrained_step import LinearConstraints
from karush.plugins.glm.newton.design import Design

_RELATIVE_STEP = 1e-5
"""The step of the finite differences of the mean. It leaves the slope ten digits, and the curvature five."""


@attrs.frozen(eq=False)
class CoefficientConstraints:
    """constants + on_coefficients @ coefficients + on_means @ mean predictions is at most 0, or exactly 0."""

    owners: tuple[str, ...]
    """The text of the requirement that each constraint comes from."""
    is_equality: Array
    constants: Array
    on_coefficients: Array
    """(constraints, coefficients)"""
    on_means: Array
    """(constraints, groups)"""
    group_shares: Array
    """(groups, rows): each row's share in a group's mean prediction."""

    @classmethod
    def none(cls, size: int) -> "CoefficientConstraints":
        return cls((), np.zeros(0, bool), np.zeros(0), np.zeros((0, size)), np.zeros((0, 0)), np.zeros((0, 0)))

    @property
    def has_means(self) -> Array:
        """Which constraints involve predictions, and so are not linear in the coefficients."""
        return np.asarray(self.on_means.any(1))

    def linearise(
        self, design: Design, family: GLM, coefficients: Array, eta: Array, eta_spread: float
    ) -> LinearConstraints:
        """The constraints to first order around `coefficients`, whose linear predictor is `eta`."""
        values = self.constants + self.on_coefficients @ coefficients
        if not self.has_means.any():
            return LinearConstraints(values, self.on_coefficients, self.is_equality)
        step = _RELATIVE_STEP * eta_spread
        slopes = (family.mean(eta + step) - family.mean(eta - step)) / (2 * step)
        values += self.on_means @ (self.group_shares @ family.mean(eta))
        jacobian = self.on_coefficients + self.on_means @ design.weighted_sums(self.group_shares * slopes)
        return LinearConstraints(values, jacobian, self.is_equality)

    def curvature(self, design: Design, family: GLM, eta: Array, eta_spread: float, multipliers: Array) -> Array:
        """The Hessian of multipliers @ constraints in the coefficients."""
        step = _RELATIVE_STEP * eta_spread
        second_derivatives = (family.mean(eta + step) - 2 * family.mean(eta) + family.mean(eta - step)) / step**2
        weights = multipliers @ self.on_means @ self.group_shares * second_derivatives
        return design.outer_product_sum(lambda rows: weights[None, None, rows])
