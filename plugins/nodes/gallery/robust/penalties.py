"""The penalties p(r) of robust estimation. Each is r² / 2 near zero, and grows more slowly beyond r = 1.

For a vector error, r is its length. A length has no derivative at zero, so the functions that serve vectors take the
square r². All are written in `karush.ops`, and serve the solve on the host and its derivative alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_choice

FARTHEST = 1e50
"""Every penalty's slope is constant long before this distance, whose powers do not overflow."""


class Penalty(ABC):
    is_convex = True
    has_kink = False
    """Whether the curvature jumps at r = 1."""

    @abstractmethod
    def value(self, square: Tensor) -> Tensor:
        """p(r)"""

    @abstractmethod
    def weight(self, square: Tensor) -> Tensor:
        """p'(r) / r, the weight in iteratively reweighted least squares."""

    @abstractmethod
    def weight_slope(self, square: Tensor) -> Tensor:
        """The derivative of `weight` in r²."""

    def slope(self, r: Tensor) -> Tensor:
        """p'(r), for a signed r."""
        return r * self.weight(r * r)

    def curvature(self, r: Tensor) -> Tensor:
        """p''(r), for a signed r. A penalty overrides this where the two terms cancel."""
        return self.weight(r * r) + 2 * r * r * self.weight_slope(r * r)


class Quadratic(Penalty):
    """r² / 2"""

    def value(self, square: Tensor) -> Tensor:
        return square / 2

    def weight(self, square: Tensor) -> Tensor:
        return ops.ones_like(square)

    def weight_slope(self, square: Tensor) -> Tensor:
        return ops.zeros_like(square)


class Huber(Penalty):
    """r² / 2 up to r = 1, and r - 1/2 beyond."""

    has_kink = True

    def value(self, square: Tensor) -> Tensor:
        return ops.where(square <= 1, square / 2, ops.sqrt(ops.clip(square, 1.0)) - 0.5)

    def weight(self, square: Tensor) -> Tensor:
        return 1 / ops.sqrt(ops.clip(square, 1.0))

    def weight_slope(self, square: Tensor) -> Tensor:
        return ops.where(square <= 1, 0.0, -0.5 * self.weight(square) ** 3)

    def slope(self, r: Tensor) -> Tensor:
        return ops.clip(r, -1.0, 1.0)

    def curvature(self, r: Tensor) -> Tensor:
        return _within_one(r * r)


class PseudoHuber(Penalty):
    """sqrt(1 + r²) - 1"""

    def value(self, square: Tensor) -> Tensor:
        return square / (ops.sqrt(1 + square) + 1)

    def weight(self, square: Tensor) -> Tensor:
        return 1 / ops.sqrt(1 + square)

    def weight_slope(self, square: Tensor) -> Tensor:
        return -0.5 * self.weight(square) / (1 + square)

    def slope(self, r: Tensor) -> Tensor:
        return r / ops.sqrt(1 + r * r)

    def curvature(self, r: Tensor) -> Tensor:
        return self.weight(r * r) / (1 + r * r)


class Welsch(Penalty):
    """1 - exp(-r² / 2)"""

    is_convex = False

    def value(self, square: Tensor) -> Tensor:
        return -ops.expm1(-square / 2)

    def weight(self, square: Tensor) -> Tensor:
        return ops.exp(-square / 2)

    def weight_slope(self, square: Tensor) -> Tensor:
        return -0.5 * self.weight(square)


class TruncatedQuadratic(Penalty):
    """min(r², 1) / 2"""

    is_convex = False
    has_kink = True

    def value(self, square: Tensor) -> Tensor:
        return ops.clip(square, None, 1.0) / 2

    def weight(self, square: Tensor) -> Tensor:
        return _within_one(square)

    def weight_slope(self, square: Tensor) -> Tensor:
        return ops.zeros_like(square)


_PENALTIES: Mapping[str, Penalty] = {
    "quadratic": Quadratic(),
    "huber": Huber(),
    "pseudo_huber": PseudoHuber(),
    "welsch": Welsch(),
    "truncated_quadratic": TruncatedQuadratic(),
}


def penalty_named(name: str) -> Penalty:
    check_choice("penalty", name, _PENALTIES)
    return _PENALTIES[name]


def _within_one(square: Tensor) -> Tensor:
    return ops.astype(square <= 1, ops.dtype(square))
